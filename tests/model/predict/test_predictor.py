"""Each prediction kernel against a naive traversal, on forests that no training made."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stagewise.data.table import DenseTable
from stagewise.model.forest import NODE_FIELDS, Forest
from stagewise.model.predict.bit_vector import MAX_SUBTREES
from stagewise.model.predict.predictor import Predictor

N_LEVELS, CATEGORY = 20, 2


def random_tree(rng, n_leaves, n_thresholds, is_chain):
    n_nodes = 2 * n_leaves - 1
    nodes = {name: np.zeros(n_nodes, dtype) for name, dtype in NODE_FIELDS.items()}
    nodes["column"][:], leaves = -1, [0]
    for left in range(1, n_nodes, 2):
        node = leaves.pop(-1 if is_chain else rng.integers(len(leaves)))
        leaves += [left, left + 1]
        nodes["left"][node], nodes["column"][node] = left, rng.integers(3)
        nodes["missing_left"][node] = missing_left = rng.integers(2)
        if nodes["column"][node] == CATEGORY:
            nodes["left_levels"][node] = 2 * rng.integers(1, 2**N_LEVELS) + missing_left
        else:
            nodes["cut"][node] = rng.integers(1 - missing_left, n_thresholds + 1)
    return nodes


def random_forest(
    n_leaves, n_rounds=3, n_outputs=1, vector_leaves=False, n_thresholds=40, is_chain=False
):
    rng, per_round = np.random.default_rng(n_leaves), 1 if vector_leaves else n_outputs
    trees = [
        random_tree(rng, n_leaves, n_thresholds, is_chain) for _ in range(n_rounds * per_round)
    ]
    nodes = {name: np.concatenate([tree[name] for tree in trees]) for name in NODE_FIELDS}
    n_nodes, thresholds = len(nodes["left"]), np.linspace(-2, 2, n_thresholds)
    nodes["value"] = rng.normal(size=(n_nodes, n_outputs) if vector_leaves else n_nodes)
    return Forest(
        intercept=rng.normal(size=n_outputs),
        thresholds=(thresholds, thresholds / 2, np.arange(1, N_LEVELS) - 0.5),
        round_starts=np.arange(n_rounds + 1) * per_round,
        tree_starts=np.arange(len(trees) + 1) * (2 * n_leaves - 1),
        **nodes,
    )


def random_rows(forest, n_rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 3))
    X[:, CATEGORY] = rng.integers(N_LEVELS, size=n_rows)
    X[::3, 0] = rng.choice([*forest.thresholds[0], -np.inf, np.inf], len(X[::3]))
    X[rng.random(X.shape) < 0.1] = np.nan
    return X


def as_table(X):
    return DenseTable([X], [(0, column) for column in range(X.shape[1])])


def goes_left(forest, node, value):
    if np.isnan(value):
        return forest.missing_left[node]
    if forest.left_levels[node]:
        return forest.left_levels[node] >> int(value) + 1 & 1
    cut = forest.cut[node]
    return cut > 0 and value < forest.thresholds[forest.column[node]][cut - 1]


def naive_scores(forest, X, n_rounds):
    scores = np.tile(forest.intercept, (len(X), 1))
    for tree, root in enumerate(forest.tree_starts[: forest.round_starts[n_rounds]]):
        outputs = slice(None) if forest.value.ndim == 2 else tree % forest.n_outputs
        for row, row_scores in zip(X, scores, strict=True):
            node = root
            while forest.left[node]:
                is_right = not goes_left(forest, node, row[forest.column[node]])
                node = root + forest.left[node] + is_right
            row_scores[outputs] += forest.value[node]
    return scores.T


FORESTS = [
    *({"n_leaves": n_leaves} for n_leaves in (1, 2, 3, 4, 5, 31, 400)),
    {"n_leaves": 40, "is_chain": True},
    {"n_leaves": 6, "n_rounds": 23, "n_outputs": 3},
    {"n_leaves": 12, "n_outputs": 9, "vector_leaves": True},
    {"n_leaves": 400, "n_outputs": 2, "vector_leaves": True},
    {"n_leaves": 60, "n_thresholds": 700},
]


@pytest.mark.parametrize("shape", FORESTS, ids=str)
def test_bit_vectors_and_single_rows(shape):
    forest = random_forest(**shape)
    X, predictor = random_rows(forest, 515), Predictor(forest)
    for n_rounds in 1, forest.n_rounds:
        expected = naive_scores(forest, X, n_rounds)
        assert_array_equal(predictor.scores(as_table(X), None, n_rounds, 1), expected)
        assert_array_equal(predictor.score_rows(X, n_rounds), expected)


@pytest.mark.parametrize("vector_leaves", [False, True])
def test_trees_too_large_for_bit_vectors(vector_leaves):
    # A subtree has at most four leaves.
    forest = random_forest(4 * MAX_SUBTREES + 1, 1, 2, vector_leaves)
    X = random_rows(forest, 259)
    found = Predictor(forest).scores(as_table(X), None, 1, 1)
    assert_array_equal(found, naive_scores(forest, X, 1))


def test_staged_scores_start_from_the_offsets():
    forest = random_forest(7, n_outputs=2)
    X, offsets = random_rows(forest, 30), np.arange(60.0).reshape(2, 30)
    stages = list(Predictor(forest).staged_scores(as_table(X), offsets, 3))
    expected = [naive_scores(forest, X, n_rounds) + offsets for n_rounds in (1, 2, 3)]
    np.testing.assert_allclose(stages, expected, atol=1e-12)
