"""Reconstructs each column's distribution in training from what a model holds.

A model keeps no rows. But a split near a root tells what share of the rows lie below its threshold,
thresholds are quantiles, a target encoding counts its keys, a sum keeps its columns' means, and a
difference keeps its dates' quantiles.
"""

from typing import NamedTuple

import numpy as np
from scipy.stats import qmc
from sklearn.isotonic import isotonic_regression

from stagewise.data.columns import DateColumn, LevelColumn, TargetEncodedColumn
from stagewise.data.derived import Difference, Lookup, Sum
from stagewise.data.text.column import TextColumn
from stagewise.explain.baseline import find_branches
from stagewise.jit import Array
from stagewise.jit.hashing import random_fractions
from stagewise.model.hybrids import CodedRows, HybridScorer

_LEAST_COVERAGE = 0.95
"""A split counts if it sees this share of the rows that the largest split of its input sees."""
_LEVEL_ITERATIONS, _SOBOL_DIMENSIONS = 200, 256


class Distribution(NamedTuple):
    """Some values, and their weights."""

    values: Array
    weights: Array

    def quantiles(self, fractions: Array) -> Array:
        """Return the value at each of `fractions` of the total weight."""
        ends = np.cumsum(self.weights)
        return self.values.take(np.searchsorted(ends, fractions * ends[-1]), mode="clip")


class Marginals:
    """Draws synthetic rows, whose columns are independent and distributed as in training."""

    def __init__(self, scorer: HybridScorer) -> None:
        self._scorer, self._origins = scorer, scorer.schema.input_origins()
        self._bins = _weigh_bins(scorer)
        self._columns = [self._find_distribution(column) for column in scorer.combined_columns]

    def draw(self, n_rows: int, key: int) -> CodedRows:
        """Return a Latin hypercube sample of `n_rows`, a power of two. `key` chooses which."""
        scorer, coder, n_columns = self._scorer, self._scorer.predictor.coder, len(self._columns)
        fractions = _sobol_points(n_columns + len(scorer.feature_columns), n_rows, key)
        values = [column.quantiles(fractions[at]) for at, column in enumerate(self._columns)]
        drawn = dict(zip(scorer.combined_columns, values, strict=True))
        codes = np.empty((len(scorer.feature_columns), n_rows), coder.dtype)
        for feature, position in enumerate(coder.columns):
            origin, part = self._origins[position]
            column = scorer.schema.column(origin) if isinstance(origin, int) else None
            # A few quantiles of a date would misstate its calendar parts.
            is_calendar_part = isinstance(column, DateColumn) and part > 0
            # Nor does a level tell the words of the cells that have none.
            is_apart = is_calendar_part or (isinstance(column, TextColumn) and part > 0)
            if isinstance(origin, int) and origin in drawn and not is_apart:
                inputs = drawn[origin]
                if isinstance(column, LevelColumn):
                    inputs = column.entry_inputs[part, inputs.astype(np.intp)]
                codes[feature] = coder.encode_entries(np.full(n_rows, feature), inputs)
            else:
                codes[feature] = self._bins[position].quantiles(fractions[n_columns + feature])
        for group in scorer.groups:
            if group.columns[0] in drawn:
                codes[group.features] = group.encode(drawn.__getitem__)
        return CodedRows(codes, np.array(values))

    def _find_distribution(self, position: int) -> Distribution:
        """Return the distribution of the column at `position`, as derived inputs read it."""
        schema = self._scorer.schema
        column = schema.column(position)
        sources = [d for d in schema.derived if position in d.columns]
        lookups = [derived for derived in sources if isinstance(derived, Lookup)]
        if isinstance(column, TargetEncodedColumn):
            # In order of the first statistic, so that evenly spaced draws meet its whole range.
            order = np.argsort(column.tables[:2][-1], kind="stable")
            return Distribution(order.astype(np.float64), column.tables[0, order])
        if differences := [derived for derived in sources if isinstance(derived, Difference)]:
            quantiles = differences[0].quantiles[differences[0].columns == position][0]
            return Distribution(quantiles, np.ones(len(quantiles)))
        if lookups:
            has_missing = position in self._bins and self._bins[position].weights[0] > 0
            # A missing level has an entry, and so is among the keys.
            return _count_keys(lookups[0], position, has_missing and not column.is_categorical)
        sums = [derived for derived in sources if isinstance(derived, Sum)]
        mean = float(sums[0].fills[sums[0].columns == position][0]) if sums else None
        thresholds = self._scorer.forest.thresholds[position].astype(np.float64)
        if not np.isfinite(thresholds).any():
            return Distribution(np.array([1.0 if mean is None else mean]), np.ones(1))
        weights = self._bins[position].weights
        return Distribution(np.append(np.nan, _fill_bins(thresholds, weights[1:], mean)), weights)


def _sobol_points(n_dimensions: int, n_points: int, key: int) -> Array:
    """Return digitally shifted Sobol points, of shape `(n_dimensions, n_points)`."""
    points = qmc.Sobol(min(n_dimensions, _SOBOL_DIMENSIONS), scramble=False).random(n_points).T
    cells = np.resize(points * n_points, (n_dimensions, n_points)).astype(np.int64)
    shifts = (random_fractions(key, n_dimensions) * n_points).astype(np.int64)
    return ((cells ^ shifts[:, np.newaxis]) + 0.5) / n_points


def _count_keys(lookup: Lookup, position: int, has_missing: bool) -> Distribution:
    """Return the distribution of the column at `position`, from `lookup`'s row counts."""
    in_keys = lookup.split_keys()[lookup.columns.tolist().index(position)]
    values, places = np.unique(in_keys, return_inverse=True)
    counts, n_others = np.bincount(places, lookup.tables[0, :-1]), lookup.tables[0, -1]
    if has_missing:
        return Distribution(np.append(values, np.nan), np.append(counts, n_others))
    return Distribution(values, counts)


def _fill_bins(thresholds: Array, weights: Array, mean: float | None) -> Array:
    """Return a typical value for each bin between and beyond `thresholds`."""
    finite = thresholds[np.isfinite(thresholds)]
    edges = thresholds.clip(finite[0], finite[-1])
    gaps = np.diff(finite) if len(finite) > 1 else np.ones(1)
    lowest = edges[0] - gaps[0] / 2
    if edges[0] > 0:  # A ratio must not change its sign.
        lowest = max(lowest, 0.0)
    values = np.hstack([lowest, edges[:-1] / 2 + edges[1:] / 2, edges[-1] + gaps[-1] / 2])
    if mean is not None:
        # The outer bins have no bound, so they make up any difference from the known mean.
        lacking = (weights * (mean - values)).sum()
        if weights[end := -1 if lacking > 0 else 0]:
            values[end] += lacking / weights[end]
    return values


def _weigh_bins(scorer: HybridScorer) -> dict[int, Distribution]:
    """Return the distribution of the codes of each input that is split. Code 0 is for missing."""
    forest, splits = scorer.forest, np.flatnonzero(scorer.forest.left)
    splits = splits[np.argsort(forest.column[splits], kind="stable")]
    roots = forest.tree_starts[np.searchsorted(forest.tree_starts, splits, "right") - 1]
    left_shares = find_branches(forest, splits, roots)[1][:, 0]
    coverage = forest.rows[splits] / forest.rows[roots].clip(1)
    inputs, firsts = np.unique(forest.column[splits], return_index=True)
    found, groups = {}, np.split(np.arange(len(splits)), firsts[1:])
    for position, group in zip(inputs.tolist(), groups, strict=True):
        large = group[coverage[group] >= _LEAST_COVERAGE * coverage[group].max()]
        nodes, shares = splits[large], left_shares[large]
        if position in scorer.schema.level_counts:
            codes = np.arange(scorer.schema.level_counts[position] + 1)
            weights = _weigh_levels(forest.left_levels[nodes, np.newaxis] >> codes & 1, shares)
        else:
            # With nothing missing in training, missing values follow the larger branch.
            to_smaller = forest.missing_left[splits[group]] != (left_shares[group] > 0.5)
            has_missing = (to_smaller & (np.abs(left_shares[group] - 0.5) > 0.25)).any()
            sides, n_cuts = forest.missing_left[nodes], len(forest.thresholds[position])
            weights = _weigh_ordered(forest.cut[nodes], sides & has_missing, shares, n_cuts)
        found[position] = Distribution(np.arange(len(weights)), weights)
    return found


def _weigh_levels(goes_left: Array, left_shares: Array) -> Array:
    """Fit the levels' shares to the splits' by EM. `goes_left` has shape (n_splits, n_levels)."""
    branches = np.vstack([goes_left, 1 - goes_left]).astype(np.float64)
    observed, weights = np.hstack([left_shares, 1 - left_shares]), np.ones(branches.shape[1])
    for _ in range(_LEVEL_ITERATIONS):
        ratios = observed / np.einsum("bl,l->b", branches, weights).clip(1e-12)
        weights *= np.einsum("bl,b->l", branches, ratios) / len(left_shares)
    return weights


def _weigh_ordered(cuts: Array, missing_left: Array, left_shares: Array, n_cuts: int) -> Array:
    """Return the share of missing values and then of each bin, from some splits of one input."""
    missing = 0.0
    if missing_left.any():
        # Splits that send missing values left exceed the others by the share of those values.
        others = ~missing_left
        knots = _fit_cumulative(cuts[others], left_shares[others], n_cuts, 1.0)
        excess = left_shares[missing_left] - knots[cuts[missing_left]]
        is_direct = cuts[missing_left] == 0
        missing = float(np.median(excess[is_direct] if is_direct.any() else excess).clip(0, 0.99))
    below = _fit_cumulative(cuts, left_shares - missing * missing_left, n_cuts, 1 - missing)
    return np.append(missing, np.diff(below))


def _fit_cumulative(cuts: Array, shares: Array, n_cuts: int, total: float) -> Array:
    """Return the share of the rows below each cut from 0 to `n_cuts + 1`, rising to `total`."""
    counts = np.bincount(cuts, minlength=1)
    seen, fitted = 1 + np.flatnonzero(counts[1:]), np.empty(0)
    if len(seen):
        means = np.bincount(cuts, shares)[seen] / counts[seen]
        fitted = isotonic_regression(means, sample_weight=counts[seen], y_min=0, y_max=total)
    # Thresholds are quantiles, so the bins between those that were seen are about equally full.
    return np.interp(np.arange(n_cuts + 2), [0, *seen, n_cuts + 1], [0, *fitted, total])
