"""The order and the limits of growth, against a naive leaf-wise grower."""

import numpy as np
import pytest
from engine import SUBTRACTING, Engine, naive_split, newton_steps, random_problem
from numpy.testing import assert_allclose, assert_array_equal

from stagewise.tree.grower import HistogramPool


def naive_leaves(
    X, gradients, hessians, max_depth, max_leaf_nodes=None, min_samples_leaf=1, min_samples_split=2
):
    """Split the leaf with the highest gain until a limit is met, and return each leaf's rows."""

    def leaf(rows, depth):
        may_split = len(rows) >= min_samples_split and depth < (max_depth or len(X))
        data = X[rows], gradients[rows], hessians[rows]
        return rows, depth, may_split and naive_split(*data, min_samples_leaf=min_samples_leaf)

    leaves = [leaf(np.arange(len(X)), 0)]
    while len(leaves) < (max_leaf_nodes or len(X)) and any(split for *_, split in leaves):
        rows, depth, split = leaves.pop(np.argmax([s.gain if s else 0 for *_, s in leaves]))
        leaves += leaf(rows[split.goes_left], depth + 1), leaf(rows[~split.goes_left], depth + 1)
    return [rows for rows, *_ in leaves]


@pytest.mark.parametrize(
    "limits",
    [
        *({"max_depth": None, "max_leaf_nodes": n_leaves} for n_leaves in (2, 3, 4, 5, 9, 30)),
        {"max_depth": 4},
        {"max_depth": 4, "max_leaf_nodes": 11},
        {"max_depth": None, "min_samples_leaf": 12},
        {"max_depth": None, "min_samples_split": 60},
    ],
    ids=str,
)
def test_trees_match_the_naive_grower(limits):
    X, gradients, hessians = random_problem(300, 4, missing=0.1)
    engine = Engine(X, gradients, hessians, **limits)
    tree, leaves = engine.fit_tree(), naive_leaves(X, gradients, hessians, **limits)
    assert sorted(tree.rows[tree.left == 0]) == sorted(map(len, leaves))
    assert_allclose(engine.scores, newton_steps(leaves, gradients, hessians), rtol=1e-9)


@pytest.mark.parametrize("max_leaf_nodes", [None, 40])
@pytest.mark.parametrize("max_bins", [255, None])
@pytest.mark.parametrize(
    "pool",
    [
        HistogramPool(
            min_rows_to_keep=9999, min_rows_to_share=9999, slots_per_batch=2, max_slots=0
        ),
        HistogramPool(min_rows_to_keep=1, min_rows_to_share=1, slots_per_batch=2, max_slots=0),
        HistogramPool(min_rows_to_keep=50, min_rows_to_share=900, slots_per_batch=99, max_slots=99),
    ],
    ids=["no subtraction", "too few slots", "large nodes only"],
)
def test_the_histogram_pool_does_not_change_the_tree(pool, max_bins, max_leaf_nodes):
    problem = random_problem(1500, 10, n_values=400, missing=0.1)
    settings = {"max_depth": 12, "max_leaf_nodes": max_leaf_nodes, "max_bins": max_bins}
    found, expected = (Engine(*problem, pool=one, **settings) for one in (pool, SUBTRACTING))
    assert_array_equal(found.fit_tree().gain, expected.fit_tree().gain)
    assert_array_equal(found.scores, expected.scores)


def test_each_node_samples_exactly_max_features():
    engine = Engine(*random_problem(500, 20), max_depth=4, max_features=7)
    engine.fit_tree()
    usable = engine.grower.usable[:2, :20] > 0  # The last two siblings that were searched.
    assert_array_equal(usable.sum(axis=1), [7, 7])
    assert (usable[0] != usable[1]).any()
