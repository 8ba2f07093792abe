"""Target statistics and the search for them, on plain arrays against slow and obvious loops."""

from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stagewise.data.level_effects import LevelSample
from stagewise.data.level_interactions import find_contrasts
from stagewise.data.target_encoding import (
    Cells,
    Terms,
    assign_buckets,
    encode_training_rows,
    fit_encodings,
    merge_cells,
)
from stagewise.data.weights import on_grid

N_ROWS, N_LEVELS, N_BUCKETS, PRIOR, KEY = 900, 40, 64, 1.5, 7


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def rows(random):
    """Return codes, terms and units. Level 0 is common, and no row holds the last level."""
    codes = random.integers(1, N_LEVELS - 1, N_ROWS) * (random.random(N_ROWS) < 0.6)
    parts = random.normal(size=N_ROWS), random.uniform(0.5, 2, N_ROWS)
    terms = Terms(*(on_grid(part, np.abs(part).sum()) for part in parts))
    return codes, terms, random.integers(400, size=N_ROWS)


def make_cells(codes, terms, units):
    return Cells(N_LEVELS, codes, assign_buckets(KEY, units), [terms])


def encode(codes, terms, units, window):
    cells = make_cells(codes, terms, units)
    statistics = fit_encodings(cells, [PRIOR])
    return statistics, encode_training_rows(statistics, codes, cells.buckets, window)[0]


@pytest.mark.parametrize("window", [0, 1, 48, 63])
def test_statistics_equal_a_loop_over_the_rows(rows, window):
    codes, terms, units = rows
    order, starts = assign_buckets(KEY, units)
    buckets = np.repeat(np.arange(N_BUCKETS), np.diff(starts))[np.argsort(order)]

    def shrunken_mean(chosen):
        return terms.numerators[chosen].sum() / (terms.denominators[chosen].sum() + PRIOR)

    def seen_by(row):
        is_before = buckets < buckets[row]
        if window:
            is_before = np.isin((buckets[row] - buckets) % N_BUCKETS, np.arange(1, window + 1))
        return shrunken_mean((codes == codes[row]) & (is_before | (codes[row] == 0)))

    statistics, seen = encode(*rows, window)
    assert np.flatnonzero(statistics.is_common).tolist() == [0]
    assert_allclose(statistics.values[0], [shrunken_mean(codes == at) for at in range(N_LEVELS)])
    assert_allclose(seen, list(map(seen_by, range(N_ROWS))))


@pytest.mark.parametrize("window", [0, 63])
def test_a_row_of_an_uncommon_level_never_sees_its_own_units_targets(rows, window):
    codes, terms, units = rows
    before, n_moved = encode(*rows, window)[1], 0
    for unit in range(30):
        changed = terms._replace(numerators=terms.numerators + 8.0 * (units == unit))
        has_moved = (encode(codes, changed, units, window)[1] != before) & (codes > 0)
        assert not has_moved[units == unit].any()
        n_moved += has_moved.sum()
    assert n_moved > 100


@pytest.mark.parametrize("window", [0, 48])
def test_parts_merge_exactly_in_any_order(rows, window):
    codes, terms, units = rows
    parts = np.split(np.arange(N_ROWS), [1, 300, 300, 700])
    cells = [make_cells(codes[at], Terms(*(one[at] for one in terms)), units[at]) for at in parts]
    whole, seen = encode(*rows, window)
    for ordered in cells, cells[::-1]:
        merged = fit_encodings(reduce(merge_cells, ordered), [PRIOR])
        assert_array_equal(merged.values, whole.values)
        pieces = [encode_training_rows(merged, one.codes, one.buckets, window)[0] for one in cells]
        assert_array_equal(np.concatenate(pieces), seen)


@pytest.mark.parametrize("ratio", [0.1, 1, 10])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_prior_is_the_variance_of_the_noise_over_that_of_the_effects(random, ratio, scale):
    codes, weights = random.integers(2000, size=40_000), random.uniform(1, 5, 40_000)
    y = random.normal(size=2000)[codes] + random.normal(0, np.sqrt(ratio / weights))
    found = LevelSample(codes, 2000, None).measure(Terms(scale * weights * y, weights))
    assert found.prior == pytest.approx(ratio, rel=0.15)
    assert found.z_score > 10


def test_copies_are_no_evidence_that_levels_differ(random):
    units = np.tile(np.arange(1000), 3)
    codes = random.integers(200, size=1000)[units]
    terms = Terms(random.normal(size=1000)[units], np.ones(3000))
    assert LevelSample(codes, 200, None).measure(terms).z_score > 5
    assert LevelSample(codes, 200, units).measure(terms).z_score < 3


def search(random, shape):
    """Return the contrasts among five binned columns, where levels differ in a `shape` of one."""
    codes, bins = random.integers(100, size=6000), random.integers(8, size=(6000, 5), dtype="u1")
    y = random.normal(size=100)[codes] * shape[bins[:, 3]] + random.standard_t(4, 6000)
    halves = random.integers(2, size=6000, dtype="u1")
    return find_contrasts(codes, halves, Terms(y, np.ones(6000)), bins)


@pytest.mark.parametrize("power", [1, 2])
def test_a_planted_contrast_is_found(random, power):
    shape = np.linspace(-1, 1, 8) ** power
    shape = (shape - shape.mean()) / shape.std()
    [found] = search(random, shape)
    assert found.column == 3
    assert abs(np.mean(found.values * shape)) == pytest.approx(1, abs=0.03)


def test_noise_has_no_contrast(random):
    assert not any(search(random, np.zeros(8)) for _ in range(20))
