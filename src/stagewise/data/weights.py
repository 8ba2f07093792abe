"""Sample weights, in the form that training needs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from stagewise.data.targets import as_numbers
from stagewise.jit import Array
from stagewise.jit.sums import accumulate, total

_LARGEST_COUNT, _ROWS_IN_CAP = 256, 5


@dataclass(frozen=True)
class Weights:
    """The positive weights of the rows that take part in a fit."""

    values: Array | None
    """`None` where every row weighs one, and empty where the rows are on a cluster."""
    total: float
    unit: float = 1.0
    """What a value of one is worth, where large weights were scaled down."""
    are_counts: bool = True
    """Whether rows stand for a few copies of themselves, and are treated exactly like copies."""

    def on_grid(self) -> Array | None:
        """Return any values, rounded just so far that all their sums are exact."""
        return None if self.values is None else on_grid(self.values, self.total)


@dataclass(frozen=True)
class Scale:
    """What decides the form of some positive weights. Those of partitions add up to the whole's."""

    count: int
    least: float = 1.0
    largest: float = 1.0
    are_whole: bool = True
    accumulator: Array | None = None
    """Of their sum, unless none were given."""

    @classmethod
    def of(cls, weights: Array | None, n_rows: int) -> Self:
        """Measure any `weights` of `n_rows`."""
        if weights is None:
            return cls(n_rows)
        ends = float(weights.min(initial=np.inf)), float(weights.max(initial=0.0))
        return cls(n_rows, *ends, np.array_equal(weights, np.rint(weights)), accumulate(weights))

    def __add__(self, other: Self) -> Self:
        first, second = self.accumulator, other.accumulator
        return type(self)(
            self.count + other.count,
            min(self.least, other.least),
            max(self.largest, other.largest),
            self.are_whole and other.are_whole,
            None if first is None or second is None else first + second,
        )

    @cached_property
    def given_total(self) -> float:
        return self.count if self.accumulator is None else total(self.accumulator)

    def apply(self, weights: Array | None) -> Weights:
        """Put any of these weights in the form to train with."""
        if weights is None or self.least == self.largest <= 1:
            return Weights(None, self.count)
        values = np.require(weights, np.float64, ["C", "W", "A"])
        if self.largest <= _LARGEST_COUNT and self.are_whole:
            return Weights(values, self.given_total)
        mean = self.given_total / self.count
        # Weights that average below one would drown in the L2 penalty, so they count as one.
        return Weights(values / mean, self.count, max(1.0, mean), are_counts=False)


def read_weights(given: Any, n_rows: int) -> tuple[Array | None, Array | slice]:
    """Return any positive weights, at their given scale, and the rows that they belong to."""
    weights, rows = keep_positive(given, n_rows)
    require_weight(n_rows if weights is None else len(weights), n_rows)
    return weights, rows


def keep_positive(given: Any, n_rows: int) -> tuple[Array | None, Array | slice]:
    """Do as `read_weights` does for one partition of a table, in which all may be zero."""
    if given is None:
        return None, slice(None)
    weights = np.asarray(as_numbers("sample_weight", given, (n_rows,)), np.float64)
    if negative := np.count_nonzero(weights < 0):
        raise ValueError(f"sample_weight has {negative:,} negative values. Weights must be >= 0.")
    rows = slice(None) if weights.all() else np.flatnonzero(weights)
    return weights[rows], rows


def require_weight(n_positive: int, n_rows: int) -> None:
    """Refuse a table in which no row has weight."""
    if not n_positive:
        raise ValueError(f"All {n_rows:,} sample weights are zero. At least one must be positive.")


def scale_weights(weights: Array | None, n_rows: int) -> Weights:
    """Put positive weights in the form to train with."""
    return Scale.of(weights, n_rows).apply(weights)


def cap_weights(weights: Array, share: float) -> Array:
    """Lower the largest weights until none is above a `share` of the total, or five mean rows'."""
    share, ascending = max(share, _ROWS_IN_CAP / len(weights)), np.sort(weights)
    # For each weight, the total if it were the cap.
    totals = np.cumsum(ascending) + ascending * np.arange(len(weights) - 1, -1, -1)
    n_kept = np.count_nonzero(ascending <= share * totals)
    if n_kept == len(weights):
        return weights
    cap = share * ascending[:n_kept].sum() / (1 - share * (len(weights) - n_kept))
    return np.minimum(weights, cap)


def find_anchor(total: float) -> float:
    """Return the number that puts a value `on_grid` when it is added and then taken away."""
    return math.ldexp(3.0, math.frexp(total)[1])


def on_grid(values: Any, total: float) -> Array:
    """Round values whose sizes add up to `total`, just so far that all their sums are exact."""
    anchor = find_anchor(total)
    rounded: Array = values + anchor
    rounded -= anchor
    return rounded
