"""Gradient quantization: the choice of precision, and sums that are exact."""

import numpy as np
import pytest
from engine import Engine, random_problem
from numpy.testing import assert_allclose, assert_array_equal

MANY_ROWS = 2**16


def grown(X, gradients, hessians=None, **options):
    engine = Engine(X, gradients, hessians, **options)
    engine.fit_tree()
    return engine


@pytest.mark.parametrize("n_rows", [100, MANY_ROWS])
def test_the_roots_sums_are_those_of_rounded_then_weighted_rows(n_rows):
    X, gradients, hessians = random_problem(n_rows, 2)
    weights = 1.0 + np.arange(n_rows) % 3
    engine = grown(X, gradients, hessians, weights=weights)
    root, scales = engine.grower.tree.nodes[0], engine.quantizer.scales[0]
    assert root["gradient"] == np.rint(gradients * scales[0]) @ weights
    assert root["hessian"] == np.rint(hessians * scales[1]) @ weights


@pytest.mark.parametrize("magnitude", [1e-30, 1.0, 1e30])
def test_fine_precision_nearly_fills_its_bits_and_never_overflows(magnitude):
    X, gradients, hessians = random_problem(1000, 2)
    scales = grown(X, magnitude * gradients, hessians).quantizer.scales
    sums = np.abs(magnitude * gradients).sum(), hessians.sum()
    assert_array_equal(np.ceil(np.log2(scales[:, :2] * sums)), [[50, 50], [61, 61]])
    assert scales[0, 2] == 0


@pytest.mark.parametrize(("paired", "bits"), [(True, 14), (False, 27)])
def test_many_rows_take_coarse_precision_in_one_word(paired, bits):
    X, gradients, hessians = random_problem(MANY_ROWS, 2)
    scales = grown(X, gradients, hessians if paired else None).quantizer.scales[0]
    assert scales[0] * np.abs(gradients).max() == pytest.approx(2**bits)
    assert scales[2] > 0


def test_an_outlier_that_would_round_the_other_rows_away_keeps_precision_fine():
    X, gradients, hessians = random_problem(MANY_ROWS, 2)
    gradients[0] = 1e5
    scales = grown(X, gradients, hessians).quantizer.scales[0]
    assert scales[0] > 2**20
    assert scales[2] == 0


def test_leaf_values_stay_accurate_under_coarse_precision():
    X, gradients, hessians = random_problem(MANY_ROWS, 1, n_values=2)
    gradients += X[:, 0]
    engine = grown(X, gradients, hessians)
    for rows in X[:, 0] == 0, X[:, 0] == 1:
        step = -gradients[rows].sum() / (hessians[rows].sum() + 1)
        assert_allclose(engine.scores[rows], step, rtol=1e-10)


def test_the_order_of_the_rows_changes_no_bit():
    X, gradients, hessians = random_problem(400, 4)
    order = np.random.default_rng(0).permutation(400)
    shuffled = grown(X[order], gradients[order], hessians[order], max_depth=3)
    assert_array_equal(shuffled.scores, grown(X, gradients, hessians, max_depth=3).scores[order])


def test_whole_weights_split_exactly_as_copies_do():
    X, gradients, hessians = random_problem(400, 4)
    weights = 1 + np.arange(400) % 3
    copies = np.repeat(np.arange(400), weights)
    weighted = Engine(X, gradients, hessians, weights=weights * 1.0, max_depth=3)
    copied = Engine(X[copies], gradients[copies], hessians[copies], max_depth=3)
    assert_array_equal(weighted.fit_tree().gain, copied.fit_tree().gain)
    # In a leaf's sum, a weighted row can need more bits than a float64 has.
    assert_allclose(weighted.scores[copies], copied.scores, rtol=1e-14)
