"""Target statistics, which stand in for a column with too many levels to split on directly.

A level's statistic is the mean residual of its rows, shrunk towards zero. So that no training row
sees its own target, rows are dealt into buckets at random and each sees only earlier buckets.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stagewise.jit import Array, kernel, routine
from stagewise.jit.hashing import random_fractions

_BUCKETS = 64
_PRIOR_WEIGHT = 1.0
_MOST_STATISTICS = 32
LEAST_EVIDENCE = 3.5
"""In standard deviations above chance."""
_TRUSTED_LEVELS, _TRUSTED_ROWS_PER_LEVEL = 255, 100


@dataclass(frozen=True)
class Evidence:
    """What the training rows say about the target."""

    find_residuals: Callable[[], Array]
    """Returns the residuals before any tree, in the shape `(outputs, rows)`."""
    weights: Array | None
    key: int

    @cached_property
    def weighted_residuals(self) -> Array:
        residuals = self.find_residuals()
        return np.ascontiguousarray(residuals if self.weights is None else residuals * self.weights)

    @cached_property
    def buckets(self) -> tuple[Array, Array]:
        """The rows in the order of their buckets, and where each bucket starts."""
        n_rows = self.weighted_residuals.shape[1]
        dealt = (random_fractions(self.key, n_rows) * _BUCKETS).astype(np.uint8)
        starts = np.cumsum([0, *np.bincount(dealt, minlength=_BUCKETS)])
        return np.argsort(dealt, kind="stable"), starts


def choose_outputs(codes: Array, size: int, evidence: Evidence) -> list[int]:
    """Return the outputs that deserve a statistic. A column that gets none is a mere id.

    Levels with plenty of rows are always kept, since they may matter only beside other columns.
    """
    residuals = evidence.weighted_residuals
    trusted = size <= _TRUSTED_LEVELS and len(codes) >= _TRUSTED_ROWS_PER_LEVEL * size
    if trusted and len(residuals) <= _MOST_STATISTICS:
        return list(range(len(residuals)))
    scores = measure_agreement(codes, size, evidence)
    strongest = np.argsort(-scores, kind="stable")[:_MOST_STATISTICS].tolist()
    return sorted(output for output in strongest if trusted or scores[output] > LEAST_EVIDENCE)


def measure_agreement(codes: Array, size: int, evidence: Evidence) -> Array:
    """Return for each output how alike the residuals within levels are, in standard deviations."""
    totals = np.bincount(codes, evidence.weights, size)
    return np.array([_agreement(codes, totals, own) for own in evidence.weighted_residuals])


def _agreement(codes: Array, totals: Array, residuals: Array) -> float:
    """Add up the products of residuals of different rows of a level, which is zero by chance.

    The sum is taken twice: with all levels counting alike, and with large levels counting more.
    """
    powers = np.zeros((len(totals), 3))
    _sum_powers(codes, residuals, 1 / max(residuals.max(), -residuals.min(), 1e-300), powers)
    first, second, fourth = powers.T
    products, variances = first * first - second, 2 * np.maximum(second * second - fourth, 0)
    scores = [
        (emphasis * products).sum() / np.sqrt((emphasis**2 * variances).sum() or np.inf)
        for emphasis in (1 / np.maximum(totals, _PRIOR_WEIGHT), np.ones(len(totals)))
    ]
    return max(scores)


def fit_statistics(
    codes: Array, size: int, outputs: list[int], evidence: Evidence, window: int = 0
) -> tuple[Array, Array]:
    """Return each level's count and statistics, and what each training row may see of those.

    With a `window`, the buckets form a ring, and a row sees that many before its own. It then sees
    nearly as much as a new row will, but trees can fit the gap, so held-out rows must stop them.
    """
    tables, seen = np.zeros((1 + len(outputs), size)), np.empty((1 + len(outputs), len(codes)))
    weights = np.empty(0) if evidence.weights is None else evidence.weights
    for place, output in enumerate(outputs, 1):
        sums, residuals = np.zeros((size, 3)), evidence.weighted_residuals[output]
        _walk_buckets(codes, residuals, weights, *evidence.buckets, window, sums, seen[place])
        tables[place] = sums[:, 0] / (sums[:, 1] + _PRIOR_WEIGHT)
    # Rows, not weight: a row's weight often follows its class, and would give that away.
    tables[0] = np.bincount(codes, minlength=size)
    np.take(tables[0], codes, out=seen[0], mode="clip")
    return tables, seen


@kernel
def _sum_powers(codes: Array, residuals: Array, scale: float, powers: Array) -> None:
    for row in range(len(codes)):
        value, own = residuals[row] * scale, powers[codes[row]]
        own[0] += value
        own[1] += value * value
        own[2] += (value * value) * (value * value)


@kernel
def _walk_buckets(
    codes: Array,
    residuals: Array,
    weights: Array,
    order: Array,
    starts: Array,
    window: int,
    sums: Array,
    seen: Array,
) -> None:
    _add_rows(codes, residuals, weights, order[starts[_BUCKETS - window] :], 1.0, sums)
    for bucket in range(_BUCKETS):
        rows, oldest = order[starts[bucket] : starts[bucket + 1]], (bucket - window) % _BUCKETS
        for row in rows:
            seen[row] = sums[codes[row], 0] / (sums[codes[row], 1] + _PRIOR_WEIGHT)
        _add_rows(codes, residuals, weights, rows, 1.0, sums)
        if window:
            leaving = order[starts[oldest] : starts[oldest + 1]]
            _add_rows(codes, residuals, weights, leaving, -1.0, sums)
    _add_rows(
        codes, residuals, weights, order[: starts[_BUCKETS - window] if window else 0], 1.0, sums
    )


@routine
def _add_rows(
    codes: Array, residuals: Array, weights: Array, rows: Array, sign: float, sums: Array
) -> None:
    for row in rows:
        own = sums[codes[row]]
        own[0] += sign * residuals[row]
        own[1] += sign * (weights[row] if len(weights) else 1.0)
        own[2] += sign
        if not own[2]:  # What rounding leaves behind would betray the targets that have left.
            own[0] = own[1] = 0.0
