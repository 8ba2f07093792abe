"""Target statistics, which stand in for a column with too many levels to split on directly.

A level's statistic is the mean residual of its rows, shrunk towards zero. So that no training row
sees its own target, rows are dealt into buckets at random and each sees only earlier buckets.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stagewise.jit import Array
from stagewise.jit.hashing import random_fractions

_BUCKETS = 64
_PRIOR_WEIGHT = 1.0
_MOST_STATISTICS = 32
_LEAST_EVIDENCE = 3.5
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
        return residuals if self.weights is None else residuals * self.weights

    @cached_property
    def buckets(self) -> list[Array]:
        n_rows = self.weighted_residuals.shape[1]
        dealt = (random_fractions(self.key, n_rows) * _BUCKETS).astype(np.uint8)
        ends = np.cumsum(np.bincount(dealt, minlength=_BUCKETS))
        return np.split(np.argsort(dealt, kind="stable"), ends[:-1])


def choose_outputs(codes: Array, size: int, evidence: Evidence) -> list[int]:
    """Return the outputs that deserve a statistic. A column that gets none is a mere id.

    Levels with plenty of rows are always kept, since they may matter only beside other columns.
    """
    totals = np.bincount(codes, evidence.weights, size)
    scores = np.array([_agreement(codes, totals, own) for own in evidence.weighted_residuals])
    trusted = size <= _TRUSTED_LEVELS and len(codes) >= _TRUSTED_ROWS_PER_LEVEL * size
    strongest = np.argsort(-scores, kind="stable")[:_MOST_STATISTICS].tolist()
    return sorted(output for output in strongest if trusted or scores[output] > _LEAST_EVIDENCE)


def _agreement(codes: Array, totals: Array, residuals: Array) -> float:
    """Measure how alike the residuals of different rows of one level are, in standard deviations.

    By chance, their products sum to zero. The sum is taken twice: with all levels counting alike,
    and with large levels counting more.
    """
    residuals = residuals / (np.abs(residuals).max() or 1.0)
    squares = residuals * residuals
    first, second, fourth = (
        np.bincount(codes, powers, len(totals))
        for powers in (residuals, squares, squares * squares)
    )
    products, variances = first * first - second, 2 * np.maximum(second * second - fourth, 0)
    scores = [
        (emphasis * products).sum() / np.sqrt((emphasis**2 * variances).sum() or np.inf)
        for emphasis in (1 / np.maximum(totals, _PRIOR_WEIGHT), np.ones(len(totals)))
    ]
    return max(scores)


def fit_statistics(
    codes: Array, size: int, outputs: list[int], evidence: Evidence
) -> tuple[Array, Array]:
    """Return each level's weight and statistics, and what each training row may see of those."""
    tables, seen = np.zeros((1 + len(outputs), size)), np.empty((1 + len(outputs), len(codes)))
    totals, weights = tables[0], evidence.weights
    for rows in evidence.buckets:
        own = codes[rows]
        shares = totals[own] + _PRIOR_WEIGHT
        for place, output in enumerate(outputs, 1):
            seen[place, rows] = tables[place, own] / shares
            np.add.at(tables[place], own, evidence.weighted_residuals[output, rows])
        np.add.at(totals, own, 1.0 if weights is None else weights[rows])
    tables[1:] /= totals + _PRIOR_WEIGHT
    seen[0] = totals[codes]
    return tables, seen
