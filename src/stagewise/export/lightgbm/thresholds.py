"""An input's thresholds as LightGBM's, which send `x <= threshold` left.

LightGBM compares float64 values, and reads any of size 1e-35 or less as zero. Here the numbers that
it can tell apart are counted from zero by *rank*. Where two of our thresholds would have one rank,
as they may near zero or among huge integers, they are moved apart, and values are moved with them.
"""

import numpy as np

from stagewise.data.bin_mapper import BinMapper
from stagewise.jit import Array

_ZERO_BITS = np.float64(np.float32(1e-35)).view(np.int64)
"""Those of LightGBM's `kZeroThreshold`."""
_TOP_RANK = np.float64(np.inf).view(np.int64) - _ZERO_BITS


def upper_bounds(thresholds: Array) -> Array:
    """Return for each of the ascending `thresholds` the highest value that goes left, or NaN."""
    return _at_rank(_separate(thresholds) - 1)


def as_lightgbm_values(values: Array, thresholds: Array) -> Array:
    """Return an input's `values` as floats that pass `upper_bounds` as they pass `thresholds`."""
    floats = np.ma.filled(values.astype(np.float64, copy=False), np.nan)
    ranks = _separate(thresholds)
    is_unmoved = thresholds.dtype.kind == "f" and np.array_equal(_at_rank(ranks), thresholds)
    if is_unmoved and np.abs(ranks).min(initial=2) > 1:
        return floats
    coder = BinMapper([0], [thresholds])
    bins = np.maximum(coder.encode_entries(np.zeros(len(values)), np.asarray(values)), 1) - 1
    lowest, highest = np.append(-np.inf, _at_rank(ranks)), np.append(_at_rank(ranks - 1), np.inf)
    return floats.clip(lowest[bins], highest[bins])


def _separate(thresholds: Array) -> Array:
    """Return the rank of the lowest value that goes right of each. Zero keeps its side of all."""
    floats = thresholds.astype(np.float64)
    sizes = np.maximum(np.abs(floats).view(np.int64) - _ZERO_BITS, floats > 0)
    below, above = sizes[floats <= 0][::-1], sizes[floats > 0]
    ranks = np.concatenate([-_make_rising(below)[::-1], _make_rising(above)])
    # TL2cgen and JPMML misread a bound of minus infinity, so the next number goes left too.
    is_finite = ranks > -_TOP_RANK
    ranks[is_finite] = _make_rising(np.maximum(ranks[is_finite], 2 - _TOP_RANK))
    return ranks


def _make_rising(numbers: Array) -> Array:
    steps = np.arange(len(numbers))
    return np.maximum.accumulate(numbers - steps) + steps


def _at_rank(ranks: Array) -> Array:
    """Return the numbers of some `ranks`, or NaN beyond the infinities."""
    return np.where(ranks, np.copysign((np.abs(ranks) + _ZERO_BITS).view(np.float64), ranks), 0.0)
