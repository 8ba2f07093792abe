"""Symmetric trees, against a naive grower that tries every split on every level."""

import numpy as np
import pytest
from engine import SUBTRACTING, Engine, newton_steps, random_problem
from numpy.testing import assert_allclose
from scipy import sparse

from stagewise.data.table import DenseTable
from stagewise.model.predict.predictor import Predictor

WHOLE_LEVEL = SUBTRACTING._replace(slots_per_batch=128)


def list_questions(X, levels):
    for at, values in enumerate(X.T):
        missing, distinct = np.isnan(values), np.unique(values[~np.isnan(values)])
        yield missing
        if at in levels:
            yield from (values == level for level in distinct)
        else:
            yield from (values <= value for value in distinct[:-1])
            yield from ((values <= value) | missing for value in distinct[:-1])


def naive_leaves(X, gradients, hessians, max_depth, min_samples_leaf, levels):
    def score(rows):
        return gradients[rows].sum() ** 2 / (hessians[rows].sum() + 1)

    def divide(rows, answers):
        sides = [rows[answers[rows]], rows[~answers[rows]]]
        return sides if min(map(len, sides)) >= min_samples_leaf else [rows]

    def gain(rows, answers):
        return sum(map(score, divide(rows, answers))) - score(rows)

    leaves = [np.arange(len(X))]
    for _ in range(max_depth):
        best = max(list_questions(X, levels), key=lambda one: sum(gain(at, one) for at in leaves))
        leaves = [side for rows in leaves for side in divide(rows, best)]
    return leaves


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("max_depth", "min_samples_leaf"), [(1, 1), (4, 1), (6, 12)])
@pytest.mark.parametrize(("missing", "levels"), [(0.0, {}), (0.15, {}), (0.15, {1: 6, 9: 6})])
def test_every_level_takes_the_split_with_the_best_total_gain(
    seed, max_depth, min_samples_leaf, missing, levels
):
    X, gradients, hessians = random_problem(600, 10, n_values=6, missing=missing, seed=seed)
    limits = {"max_depth": max_depth, "min_samples_leaf": min_samples_leaf}
    engine = Engine(
        X, gradients, hessians, levels=levels, pool=WHOLE_LEVEL, symmetric=True, **limits
    )
    forest = engine.fit_tree()
    leaves = naive_leaves(X, gradients, hessians, levels=levels, **limits)
    assert_allclose(engine.scores, newton_steps(leaves, gradients, hessians), atol=1e-4)
    table = DenseTable([X], [(0, at) for at in range(10)], levels)
    assert_allclose(Predictor(forest).scores(table, None, 1, 1)[0], engine.scores)


def test_sparse_rows_give_the_tree_of_dense_ones():
    X, gradients, _ = random_problem(900, 20)
    X[X < 11] = 0
    dense, stored = (
        Engine(rows, gradients, pool=WHOLE_LEVEL, symmetric=True, max_depth=5)
        for rows in (X, sparse.csr_array(X))
    )
    dense.fit_tree(), stored.fit_tree()
    assert not stored.binned.code_bytes
    assert_allclose(stored.scores, dense.scores)
