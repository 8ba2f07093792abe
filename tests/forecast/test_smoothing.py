"""The smoother of levels, and trees that are built from curves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tables import estimator, make_table

from stagewise.data.table import DenseTable
from stagewise.forecast.smoothing import KNOTS, N_PERIODS, PRESENT, fit_curves
from stagewise.model.predict.predictor import Predictor
from stagewise.model.tree_building import make_step_function, restrict_forest

TIMES, NEAR = KNOTS[1:PRESENT], (KNOTS > 0) & (KNOTS < 0.4)


def smooth(means, precision=100.0):
    return fit_curves(means[np.newaxis], np.full((1, N_PERIODS), 1.0) * precision)[0]


def test_a_line_goes_on_and_is_damped():
    curve = smooth(7 + 10 * TIMES)
    assert_allclose(curve[NEAR], 7 + 10 * KNOTS[NEAR], atol=0.35)
    assert curve[-1] < 7 + 7 * KNOTS[-1]


def test_noise_is_not_extrapolated():
    curves = [smooth(np.random.default_rng(seed).normal(size=N_PERIODS), 1.0) for seed in range(30)]
    assert np.sqrt(np.mean(np.array(curves)[:, NEAR] ** 2)) < 0.4


def test_it_follows_shifts_and_scales_and_skips_empty_periods():
    means = np.random.default_rng(0).normal(size=N_PERIODS).cumsum()
    assert_allclose(smooth(5 - 1e6 * means, 1e-10), 5 - 1e6 * smooth(means), rtol=1e-6)
    precisions = np.where(np.arange(N_PERIODS) % 3, 100.0, 0.0)
    assert_allclose(smooth(np.where(precisions, means, 1e9), precisions), smooth(means, precisions))


def score(forest, X):
    table = DenseTable([X], [(0, at) for at in range(X.shape[1])])
    return Predictor(forest).scores(table, None, forest.n_rounds, 1)


@pytest.mark.parametrize("n_classes", [0, 3])
def test_built_trees_score_as_their_formulas(n_classes):
    X, y = make_table(n_classes=n_classes)
    forest, X = estimator(n_classes).fit(X, y).forest_, np.array(X, np.float64)
    X[::7, 0], edge = np.nan, float(np.nanmedian(X[:, 0]))
    for is_above in True, False:
        expected = score(forest, X) * ((X[:, 0] >= edge) == is_above)
        assert_allclose(score(restrict_forest(forest, 0, edge, is_above), X), expected, atol=1e-12)
    thresholds = np.nanquantile(X[:, 0], np.linspace(0.1, 0.9, 10))
    values = np.random.default_rng(0).normal(size=(11, forest.n_outputs))
    steps = np.searchsorted(thresholds, np.nan_to_num(X[:, 0], nan=-np.inf), "right")
    assert_allclose(score(make_step_function(forest, 0, thresholds, values), X), values[steps].T)
