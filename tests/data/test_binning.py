"""Choosing thresholds, and mapping values to bins."""

import numpy as np
import pytest
from engine import as_table, naive_codes
from numpy.testing import assert_array_equal
from scipy import sparse

from stagewise.data.bin_mapper import BinMapper
from stagewise.data.binned import arrange_features, bin_rows
from stagewise.data.binning import choose_bins
from stagewise.data.weights import Weights
from stagewise.threads import Threads


def bins_of(X, max_bins, weights=None):
    total = Weights(weights, X.shape[0] if weights is None else weights.sum())
    return choose_bins(as_table(X), total, max_bins, Threads(1))


def thresholds_of(values, max_bins, weights=None):
    return bins_of(np.array(values, float)[:, np.newaxis], max_bins, weights)[0].thresholds


def encode(values, thresholds):
    mapper, table = BinMapper([0], [thresholds]), as_table(values[:, np.newaxis])
    codes = np.empty((1, len(values)), mapper.dtype)
    mapper.encode(table, mapper.plan(table), slice(0, len(values)), codes, 0)
    return codes[0]


@pytest.mark.parametrize("max_bins", [4, 255, None])
def test_few_distinct_values_are_cut_at_their_midpoints(max_bins):
    assert_array_equal(thresholds_of([7, 1, np.nan, 2, 2, 4, 1], max_bins), [1.5, 3, 5.5])


@pytest.mark.parametrize("max_bins", [2, 10, 250])
def test_many_distinct_values_are_cut_into_equal_counts(max_bins):
    values = np.random.default_rng(0).lognormal(size=1000)
    counts = np.bincount(naive_codes(values, thresholds_of(values, max_bins)))
    assert_array_equal(counts, [0] + [1000 // max_bins] * max_bins)


def test_a_frequent_value_takes_only_one_bin():
    values = np.r_[np.zeros(910), np.arange(1, 91)]
    counts = np.bincount(naive_codes(values, thresholds_of(values, 10)))
    assert_array_equal(counts, [0, 910] + [10] * 9)


def test_weights_cut_as_repeated_rows_do():
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=300), rng.integers(1, 6, 300)
    expected = thresholds_of(np.repeat(values, weights), 16)
    assert_array_equal(thresholds_of(values, 16, weights.astype(float)), expected)


def test_a_sparse_matrix_is_cut_as_its_dense_copy_is():
    X = sparse.random_array((400, 3), density=0.2, random_state=0)
    for found, expected in zip(bins_of(X, 16), bins_of(X.toarray(), 16), strict=True):
        assert_array_equal(found.thresholds, expected.thresholds)


def test_only_columns_that_vary_become_features():
    X = np.array([[1, np.nan, 1, 1], [1, np.nan, np.nan, 2]])
    assert sorted(arrange_features(bins_of(X, 255)).columns) == [2, 3]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_thresholds", [0, 1, 15, 16, 48, 49, 254, 255, 256, 5000])
def test_a_code_counts_the_thresholds_reached(n_thresholds, dtype):
    rng = np.random.default_rng(0)
    thresholds = np.sort(rng.normal(size=n_thresholds))
    near = thresholds[:100].astype(dtype)
    edges = near, np.nextafter(near, dtype(9)), np.nextafter(near, dtype(-9))
    values = np.r_[np.nan, np.inf, -np.inf, *edges, rng.normal(size=300), np.nan].astype(dtype)
    assert_array_equal(encode(values, thresholds), naive_codes(values, thresholds))


def test_integers_that_floats_cannot_tell_apart_get_separate_bins():
    values = 2**60 + np.array([2, 0, 1, 2])
    [bins] = bins_of(values[:, np.newaxis], 255)
    assert_array_equal(encode(values, bins.thresholds), [3, 1, 2, 3])


@pytest.mark.parametrize(("n_columns", "max_bins"), [(3, 255), (70, 255), (11, 1000)])
def test_both_copies_of_the_binned_rows_hold_the_codes(n_columns, max_bins):
    X = np.random.default_rng(0).normal(size=(600, n_columns))
    X[::7, 1] = np.nan
    bins = bins_of(X, max_bins)
    features = arrange_features(bins)
    binned = bin_rows(as_table(X), bins, features, Threads(1))
    expected = np.array([naive_codes(X[:, at], bins[at].thresholds) for at in features.columns])
    dtype, size = f"u{binned.code_bytes}", binned.code_bytes
    assert_array_equal(binned.by_column.view(dtype)[: expected.size], expected.ravel())
    offsets = binned.starts[:, np.newaxis] + binned.strides[:, np.newaxis] * np.arange(600)
    assert_array_equal(binned.by_row.view(dtype)[offsets // size], expected)
