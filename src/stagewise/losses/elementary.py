"""`exp` and `log` in plain arithmetic, which vectorises and gives the same bits on any machine."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from stagewise.jit import Array, inline, kernel
from stagewise.jit.intrinsics import ANCHOR, bits_of, from_bits, multiply_add

SMALLEST = float(np.finfo(np.float64).tiny)
LN2, _LN2_REMAINDER = math.log(2), 2.3190468138462996e-17
_ANCHOR_BITS = int(np.float64(ANCHOR).view(np.int64))
_ROOT_HALF_BITS = int(np.sqrt(np.float64(0.5)).view(np.int64))
_EXP_SERIES = np.array([1 / math.factorial(power) for power in range(13, -1, -1)])
_LOG_SERIES = np.array([2 / power for power in range(19, 0, -2)])


@inline
def polynomial(coefficients: Array, value: float) -> float:
    """Sum an even number of terms, highest first, as two chains that can run side by side."""
    odd, even, square = coefficients[0], coefficients[1], value * value
    for term in range(2, len(coefficients), 2):
        odd = multiply_add(odd, square, coefficients[term])
        even = multiply_add(even, square, coefficients[term + 1])
    return multiply_add(odd, value, even)


@inline
def exp(value: float) -> float:
    """Return `exp(value)`, kept between `exp(-700)` and `exp(700)`."""
    value = value if value > -700.0 else -700.0
    value = value if value < 700.0 else 700.0
    anchored = value * (1 / LN2) + ANCHOR
    halvings = ANCHOR - anchored
    rest = multiply_add(halvings, _LN2_REMAINDER, multiply_add(halvings, LN2, value))
    return from_bits(bits_of(polynomial(_EXP_SERIES, rest)) + (bits_of(anchored) << 52))


@inline
def log(value: float) -> float:
    """Return `log(value)` for a finite `value >= SMALLEST`."""
    doublings = (bits_of(value) - _ROOT_HALF_BITS) >> 52
    rest = from_bits(bits_of(value) - (doublings << 52))
    ratio = (rest - 1.0) / (rest + 1.0)
    whole = (from_bits(_ANCHOR_BITS + doublings) - ANCHOR) * LN2
    return multiply_add(ratio, polynomial(_LOG_SERIES, ratio * ratio), whole)


def portable_exp(values: ArrayLike) -> Array:
    """Return `np.exp(values)` as float64, with last bits that do not depend on the processor."""
    return _apply(_exp_in_place, values)


def portable_log(values: ArrayLike) -> Array:
    """Return `np.log(values)` in the same way."""
    return _apply(_log_in_place, values)


def portable_log1p(values: Array) -> Array:
    """Return `np.log1p(values)` in the same way, for finite `values > -1`."""
    sums = 1.0 + values
    # Goldberg's correction: the ratio undoes the rounding of the sum.
    ratios = np.divide(values, sums - 1.0, out=np.ones_like(sums), where=sums != 1.0)
    return np.where(sums == 1.0, values, portable_log(sums) * ratios)


def portable_expm1(values: Array) -> Array:
    """Return `np.expm1(values)` in the same way, for `values` up to 700."""
    powers = portable_exp(np.maximum(values, -40.0))
    # Kahan's correction: the ratio undoes the rounding of a power that is near one.
    is_near = (powers != 1.0) & (values > -1.0)
    ratios = np.divide(values, portable_log(powers), out=np.ones_like(powers), where=is_near)
    return np.where(powers == 1.0, values, (powers - 1.0) * ratios)


def _apply(function: Callable[[Array], None], values: ArrayLike) -> Array:
    result = np.array(values, np.float64, order="C")
    function(result.reshape(-1))
    return result


@kernel
def _exp_in_place(values: Array) -> None:
    for at in range(len(values)):
        value = values[at]
        is_extreme = abs(value) > 700.0  # It is then the square of one that `exp` can give.
        power = exp(value / 2 if is_extreme else value)
        values[at] = value if value != value else power * power if is_extreme else power


@kernel
def _log_in_place(values: Array) -> None:
    for at in range(len(values)):
        value = values[at]
        if SMALLEST <= value < np.inf:
            values[at] = log(value)
        elif 0.0 < value < SMALLEST:
            values[at] = log(value * 2.0**64) - 64 * LN2
        elif value <= 0.0:
            values[at] = np.nan if value else -np.inf
