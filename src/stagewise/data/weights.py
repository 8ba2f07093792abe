"""Sample weights, in the form that training needs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagewise.data.targets import as_numbers
from stagewise.jit import Array

_LARGEST_COUNT = 256


@dataclass(frozen=True)
class Weights:
    """The positive weights of the rows that take part in a fit."""

    values: Array | None
    """`None` where every row weighs one."""
    total: float
    unit: float = 1.0
    """What a value of one is worth, where large weights were scaled down."""
    are_counts: bool = True
    """Whether rows stand for a few copies of themselves, and are treated exactly like copies."""


def read_weights(given: Any, n_rows: int) -> tuple[Array | None, Array | slice]:
    """Return any positive weights, at their given scale, and the rows that they belong to."""
    if given is None:
        return None, slice(None)
    weights = np.asarray(as_numbers("sample_weight", given, (n_rows,)), np.float64)
    if negative := np.count_nonzero(weights < 0):
        raise ValueError(f"sample_weight has {negative:,} negative values. Weights must be >= 0.")
    if not weights.any():
        raise ValueError(f"All {n_rows:,} sample weights are zero. At least one must be positive.")
    rows = slice(None) if weights.all() else np.flatnonzero(weights)
    return weights[rows], rows


def scale_weights(weights: Array | None, n_rows: int) -> Weights:
    """Put positive weights in the form to train with."""
    if weights is None:
        return Weights(None, n_rows)
    values = np.require(weights, np.float64, ["C", "W", "A"])
    largest = float(values.max())
    if values.min() == largest <= 1:
        return Weights(None, len(values))
    if largest <= _LARGEST_COUNT and np.array_equal(values, np.rint(values)):
        return Weights(values, float(values.sum()))
    values = values / largest
    mean = math.fsum(values) / len(values)
    values /= mean
    # Weights that average below one would drown in the L2 penalty, so they count as averaging one.
    return Weights(values, len(values), max(1.0, mean * largest), are_counts=False)
