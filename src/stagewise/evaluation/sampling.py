"""Sampling error, by the delta method, for rows that were drawn independently.

A metric's *influence* is, for each row, the metric's derivative in that row's weight, times the
total weight. For a mean it is the row's value less the mean, and for the AUC it gives DeLong's
variance. It costs one pass over the rows, where a bootstrap would cost hundreds.
"""

import math
from typing import NamedTuple

import numpy as np

from stagewise.data.weights import scale_weights
from stagewise.jit import Array

_NORMAL_95 = 1.959963984540054
UNDEFINED = math.nan, math.nan


class Estimate(NamedTuple):
    """A metric's value, and what its standard error follows from."""

    value: float
    influence: Array | None = None
    """Of shape (n_rows,), or None if the error is undefined."""
    strata: Array | None = None
    """Each row's class from 0, if the influence was centred within classes."""


def estimate_mean(values: Array, weights: Array | None) -> Estimate:
    """Return the weighted mean of `values`, which has one for each row."""
    mean = float(np.average(values, weights=weights))
    return Estimate(mean, values - mean if math.isfinite(mean) else None)


def estimate_ratio(parts: Array, wholes: Array, weights: Array | None) -> Estimate:
    """Return the weighted total of `parts` over that of `wholes`, or NaN unless that is above 0."""
    whole = float(np.average(wholes, weights=weights))
    if not 0 < whole < math.inf:
        return Estimate(math.nan)
    ratio = float(np.average(parts, weights=weights)) / whole
    return Estimate(ratio, (parts - ratio * wholes) / whole if math.isfinite(ratio) else None)


class Sample:
    """Rows with any positive `weights`. As in a fit, small whole weights stand for copies."""

    def __init__(self, weights: Array | None, n_rows: int) -> None:
        scaled = scale_weights(weights, n_rows)
        self.are_counts, self._total = scaled.are_counts, scaled.total
        self._copies = scaled.values if self.are_counts else None
        self._multipliers = scaled.values
        if scaled.values is not None and not self.are_counts:
            self._multipliers = scaled.values**2

    def standard_error(self, estimate: Estimate) -> float:
        """Return that of an `estimate` on these rows, or NaN if they are too few."""
        if estimate.influence is None or self._total < 2:
            return math.nan
        size = float(np.abs(estimate.influence).max())  # Squares of large amounts could overflow.
        if not 0 < size < math.inf:
            return math.nan if size else 0.0
        squares = (estimate.influence / size) ** 2
        if self._multipliers is not None:
            squares *= self._multipliers
        sums, counts = np.asarray(squares.sum()), np.asarray(self._total)
        if estimate.strata is not None:
            sums = np.bincount(estimate.strata, squares)
            counts = np.bincount(estimate.strata, self._copies)
            if np.count_nonzero(counts > 1) < 2:
                return math.nan
        return size * math.sqrt(np.sum(sums * counts / np.maximum(counts - 1, 1))) / self._total


def find_interval(value: float, error: float, scale: str) -> tuple[float, float]:
    """Return a 95% interval that is symmetric on a `scale`: "logit", "log", "r2" or "linear".

    It then stays within the metric's range. An error of zero, as of an AUC of 1, shows only that
    the rows are too few to vary, so it gives no interval.
    """
    if not error > 0:
        return UNDEFINED
    steps = np.array([-_NORMAL_95, _NORMAL_95]) * error
    with np.errstate(over="ignore"):
        if scale == "logit" and 0 < value < 1:
            ends = value / (value + (1 - value) * np.exp(-steps / (value * (1 - value))))
        elif scale == "log" and value > 0:
            ends = value * np.exp(steps / value)
        elif scale == "r2" and value < 1:
            ends = 1 - (1 - value) * np.exp(-steps / (1 - value))
        elif scale == "logit":  # Only rounding gave it an error.
            return UNDEFINED
        else:
            ends = value + steps
    return float(ends[0]), float(ends[1])
