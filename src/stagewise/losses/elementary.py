"""`exp` and `log` in plain arithmetic, which vectorises and gives the same bits on any machine."""

import math

import numpy as np

from stagewise.jit import inline
from stagewise.jit.intrinsics import bits_of, from_bits, multiply_add

_LN2, _LN2_REMAINDER = math.log(2), 2.3190468138462996e-17
_ANCHOR = 1.5 * 2.0**52  # Adding this rounds to a whole number, left in the lowest bits.
_ANCHOR_BITS = int(np.float64(_ANCHOR).view(np.int64))
_ROOT_HALF_BITS = int(np.sqrt(np.float64(0.5)).view(np.int64))
_EXP_SERIES = np.array([1 / math.factorial(power) for power in range(12, -1, -1)])
_LOG_SERIES = np.array([2 / power for power in range(19, 0, -2)])


@inline
def exp_of_negative(value: float) -> float:
    """Return `exp(value)` for `value <= 0`, never below `exp(-700)`."""
    value = value if value > -700.0 else -700.0  # noqa: FURB136 - `max` would not vectorise
    anchored = value * (1 / _LN2) + _ANCHOR
    halvings = _ANCHOR - anchored
    rest = multiply_add(halvings, _LN2_REMAINDER, multiply_add(halvings, _LN2, value))
    series = _EXP_SERIES[0]
    for term in range(1, 13):
        series = multiply_add(series, rest, _EXP_SERIES[term])
    result: float = from_bits(bits_of(series) + (bits_of(anchored) << 52))
    return result


@inline
def log_of_positive(value: float) -> float:
    """Return `log(value)` for a finite `value >= 1`."""
    doublings = (bits_of(value) - _ROOT_HALF_BITS) >> 52
    rest = from_bits(bits_of(value) - (doublings << 52))
    ratio = (rest - 1.0) / (rest + 1.0)
    series = _LOG_SERIES[0]
    for term in range(1, 10):
        series = multiply_add(series, ratio * ratio, _LOG_SERIES[term])
    result: float = (from_bits(_ANCHOR_BITS + doublings) - _ANCHOR) * _LN2 + ratio * series
    return result
