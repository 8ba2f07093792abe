"""Copies, units, wild targets and heavy weights: rows that must not count as ordinary ones."""

from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from stagewise.auto.outliers import clip_wild_targets
from stagewise.data.duplicates import LabelledRows, find_coincidences, number_copies
from stagewise.data.schema import Schema
from stagewise.data.source import SourceRows, open_source
from stagewise.data.units import KeyCounts, count_keys, number_units
from stagewise.data.weights import cap_weights
from stagewise.dataset import Dataset
from stagewise.losses.squared import SquaredError


@pytest.fixture
def random():
    return np.random.default_rng(0)


def find_units(X, y, n_parts=1):
    """Return a number for each set of copies, in order of appearance, or None if there are none."""
    source, schema = open_source(X), Schema(X.shape[1], None, {})
    whole = LabelledRows(SourceRows(source, None), y, None, 0)
    if (coincidences := find_coincidences(schema, whole, len(y), 0.0)) is None:
        return None
    parts = [
        LabelledRows(SourceRows(source, rows), y[rows], None, rows[0])
        for rows in np.array_split(np.arange(len(y)), n_parts)
    ]
    return number_units(np.concatenate([number_copies(schema, one, coincidences) for one in parts]))


@pytest.mark.parametrize("n_parts", [1, 3])
@pytest.mark.parametrize("wrap", [np.asarray, sparse.csr_array])
def test_copies_are_the_rows_with_equal_inputs_and_target(random, wrap, n_parts):
    rows = random.integers(200, size=500)
    X, y = random.normal(size=(200, 4)).clip(0), random.normal(size=200)
    X[:20, 0], X[30] = np.nan, X[31]
    assert_array_equal(find_units(wrap(X[rows]), y[rows], n_parts), number_units(rows))


@pytest.mark.parametrize(("n_rows", "n_copies"), [(25, 4), (100, 30)])
def test_measurements_are_copies_however_few_or_often_repeated(random, n_rows, n_copies):
    rows = np.repeat(np.arange(n_rows), n_copies)
    X, y = random.normal(size=(n_rows, 5)), random.normal(size=n_rows)
    assert_array_equal(find_units(X[rows], y[rows]), rows)


def test_a_discrete_table_that_was_repeated_whole_has_copies(random):
    X = random.integers(4, size=(150, 4))
    y, rows = 1.0 * (X[:, 0] > X[:, 1]), np.tile(np.arange(150), 3)
    patterns = np.unique(X, axis=0, return_inverse=True)[1].ravel()
    assert_array_equal(find_units(X[rows], y[rows]), number_units(patterns[rows]))
    assert find_units(rows[:, np.newaxis], y[rows]) is None  # One column says it all: a lookup.


def test_an_oversampled_class_is_found(random):
    X, y = random.normal(size=(500, 4)), np.arange(500) < 20
    rows = np.r_[:500, random.integers(20, size=460)]
    assert_array_equal(find_units(X[rows], y[rows].astype(float)), rows)


@pytest.mark.parametrize("n_columns", [2, 7, 10])
@pytest.mark.parametrize("noise", [0, 0.3])
def test_rows_that_coincide_by_chance_are_no_copies(random, n_columns, noise):
    X = random.integers(2, size=(1000, n_columns))
    assert find_units(X, 1.0 * (X[:, 0] ^ (random.random(1000) < noise))) is None


def test_keys_that_several_units_hold_are_kept_from_any_parts(random):
    values, units = random.integers(150, size=400) / 2, random.integers(5, size=400)
    values[:9] = np.nan
    sizes = {key: len(set(units[values == key])) for key in np.unique(values[9:])}
    parts = map(count_keys, np.array_split(values, 3), np.array_split(units, 3))
    kept = dict(zip(*reduce(KeyCounts.join, parts).shared(), strict=True))
    assert kept == {key: size for key, size in sizes.items() if size > 1}


@pytest.mark.parametrize("n_heavy", [1, 3])
def test_capped_weights_equal_those_of_repeated_lowering(random, n_heavy):
    weights = random.permutation(np.r_[10.0 ** np.arange(4, 4 + n_heavy), random.random(900)])
    expected = weights
    for _ in range(100):
        expected = np.minimum(expected, 0.02 * expected.sum())
    assert_allclose(cap_weights(weights, 0.02), expected)


@pytest.mark.parametrize("n_rows", [1, 4, 20, 1000])
def test_ordinary_weights_are_not_capped(random, n_rows):
    weights = random.uniform(0.5, 2, n_rows)
    assert_array_equal(cap_weights(weights, 0.02), weights)


def clip(y, units=None):
    examples = Dataset(open_source(np.zeros((len(y), 1))), None, y, None, None, units)
    clipped, changes = clip_wild_targets(examples, SquaredError())
    return clipped.targets, changes


def test_a_wild_target_becomes_the_nearest_other(random):
    y = random.normal(size=(200, 2))
    y[5, 1], lowest = -9999, np.delete(y[:, 1], 5).min()
    clipped, changes = clip(y)
    assert changes == [(-9999, lowest)]
    assert_array_equal(clipped, np.where(y == -9999, lowest, y))


def test_two_wild_targets_stay_unless_they_are_one_unit(random):
    y = np.r_[9999, 9999, random.normal(size=200)]
    assert_array_equal(clip(y)[0], y)
    assert clip(y, np.r_[0, :201])[0].max() == y[2:].max()


def test_ordinary_heavy_tails_and_a_single_event_are_not_clipped(random):
    tails = [random.lognormal(0, 1, 500) for _ in range(30)]
    tails += [random.standard_t(3, 500) for _ in range(30)]
    assert not any(clip(y)[1] for y in [*tails, np.r_[50.0, np.zeros(99)]])
