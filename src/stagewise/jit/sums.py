"""Sums of floats that are the same, bit for bit, in any order and however they are shared out.

Each value is written in base `2**32`, with digits at fixed places, and digits add up as whole
numbers. Only the three places from the largest value's first are kept, which is at least 63 bits.
An *accumulator* is an int64 array that holds such a sum, and accumulators merge by addition.
This is reproducible summation by binning, after Demmel and Nguyen's ReproBLAS.
"""

import math

import numpy as np

from stagewise.jit import Array, inline, kernel
from stagewise.jit.intrinsics import ANCHOR, atomic_add, bits_of, from_bits

_BASE, _ANCHOR_BITS = 2.0**32, int(np.float64(ANCHOR).view(np.int64))
_INFINITY_BITS = int(np.float64(np.inf).view(np.int64))
_LOWEST, _INFINITE, _UNDEFINED = 2, 66, 67
_SHAPE = 2, _UNDEFINED + 1
"""For each place: the sum of its digits, and how many calls of `add_values` began there."""


def new_accumulator(*shape: int) -> Array:
    """Return an accumulator of zero, or an array of such accumulators in the given `shape`."""
    return np.zeros((*shape, *_SHAPE), np.int64)


def accumulate(values: Array, weights: Array | None = None) -> Array:
    """Return an accumulator of `values`, each multiplied by its weight if `weights` are given."""
    accumulator, terms = new_accumulator(), values if weights is None else values * weights
    add_values(accumulator, np.require(terms, np.float64, ["C", "W", "A"]))
    return accumulator


@inline
def _first_place(largest_bits: int) -> int:
    """Return the highest place that a value can need, given the bits of its absolute value."""
    if largest_bits >= _INFINITY_BITS:
        return _INFINITE + (largest_bits > _INFINITY_BITS)
    return _LOWEST + (largest_bits >> 57)  # The exponent's top six bits.


@inline
def _unit_exponent(place: int) -> int:
    return 32 * (place - _LOWEST) - 1022


@inline
def _digits_of(value: float, place: int) -> tuple[int, int, int]:
    """Return the digits of `value` at `place` and the next two, each rounded to the nearest."""
    rest = value * from_bits((1023 - _unit_exponent(min(place, _INFINITE - 1))) << 52)
    high = rest + ANCHOR
    rest = rest - (high - ANCHOR)
    middle = rest + ANCHOR / _BASE
    low = rest - (middle - ANCHOR / _BASE) + ANCHOR / _BASE / _BASE
    return (
        bits_of(high) - _ANCHOR_BITS,
        bits_of(middle) - (_ANCHOR_BITS - (32 << 52)),
        bits_of(low) - (_ANCHOR_BITS - (64 << 52)),
    )


@kernel
def add_values(accumulator: Array, values: Array) -> None:
    """Add the float64 `values` to `accumulator`."""
    largest = high = middle = low = 0
    for row in range(len(values)):
        largest = max(largest, bits_of(abs(values[row])))
    place = _first_place(largest)
    for row in range(len(values)):
        digits = _digits_of(values[row], place)
        high, middle, low = high + digits[0], middle + digits[1], low + digits[2]
    accumulator[1, place] += 1
    accumulator[0, place] += high
    accumulator[0, place - 1] += middle
    accumulator[0, place - 2] += low


@inline
def move_accumulator(source: Array, shared: Array) -> None:
    """Add `source` to `shared`, which other threads add to as well, and zero `source`."""
    for row in range(_SHAPE[0]):
        for place in range(_SHAPE[1]):
            if source[row, place]:
                atomic_add(shared[row], place, source[row, place])
                source[row, place] = 0


@kernel
def total(accumulator: Array) -> float:
    """Return an accumulator's sum. Any infinite value makes it infinity."""
    place = _UNDEFINED
    while place > _LOWEST and not accumulator[1, place]:
        place -= 1
    if place >= _INFINITE:
        return math.inf if place == _INFINITE else math.nan
    low = accumulator[0, place - 2]
    middle = accumulator[0, place - 1] + (low >> 32)
    high = accumulator[0, place] + (middle >> 32)
    sign = -1 if high < 0 else 1  # Digits of one sign cancel nothing.
    low = sign * (low & 0xFFFFFFFF)
    middle = sign * (middle & 0xFFFFFFFF) + (low >> 32)
    high = sign * high + (middle >> 32)
    digits = high + ((middle & 0xFFFFFFFF) + (low & 0xFFFFFFFF) / _BASE) / _BASE
    return math.ldexp(sign * digits, _unit_exponent(place))
