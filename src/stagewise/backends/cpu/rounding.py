"""Rounds derivatives to whole numbers, whose sums do not depend on the order of the rows.

A row's derivatives are rounded before its weight is applied, so a row of weight 3 adds exactly
what three copies would. Each tree takes one of two precisions:

- *Fine* spends 50 bits on the sum of all sizes. That is as accurate as adding float64 values, and
  a row takes two 64-bit words.
- *Coarse* gives the largest gradient 14 bits and the largest hessian 13, or the gradient 27 where
  hessians are all one, so a row takes one word. It is used only on many rows, and only while
  three in four of them are still resolved to five bits or better.

Either way, leaf values come from sums of their own with 61 bits.
"""

import math
from typing import NamedTuple

import numpy as np

from stagewise.backends.records import Scales
from stagewise.data.weights import Weights
from stagewise.jit import Array, inline, kernel
from stagewise.jit.intrinsics import bits_of, nearest, prefetch

COUNT_BITS = 12
"""A packed cell holds up to 4,095 rows, so each of its fields has this many spare bits."""
_FINE_BITS, _LEAF_BITS, _CENSUS_BITS = 50, 61, 20
_COARSE_BITS = {False: (14, 13), True: (27, 0)}
_COARSE_FROM_ROWS = 2**16
_RESOLVED_BITS = 5
_SMALLEST_SIZE = 1e-270


class Derivatives(NamedTuple):
    """One output's derivatives, and how to round and pack them."""

    values: Array
    """Each row's gradient, followed by its hessian if they are `paired`."""
    paired: bool
    weights: Array
    """Empty where every row weighs one."""
    scales: Scales
    gradient_shift: int
    """Where the gradient starts in a one-word cell, or 0 for cells of two words."""


@inline
def read_row(values: Array, paired: bool, row: int) -> tuple[float, float]:
    """Return a row's gradient and hessian."""
    if paired:
        return values[np.uint64(2 * row)], values[np.uint64(2 * row + 1)]
    return values[np.uint64(row)], 1.0


@inline
def fetch_row(derivatives: Derivatives, row: int) -> None:
    """Start fetching what `rounded` will read."""
    prefetch(derivatives.values, row << derivatives.paired)
    if len(derivatives.weights):
        prefetch(derivatives.weights, row)


@inline
def rounded(derivatives: Derivatives, row: int) -> tuple[float, float]:
    """Return a row's weighted gradient and hessian as whole numbers."""
    scales = derivatives.scales
    gradient, hessian = read_row(derivatives.values, derivatives.paired, row)
    gradient = nearest(gradient * scales.gradient)
    hessian = scales.hessian if scales.least_squares else nearest(hessian * scales.hessian)
    if len(derivatives.weights):
        weight = derivatives.weights[np.uint64(row)]
        return nearest(gradient * weight), nearest(hessian * weight)
    return gradient, hessian


@kernel
def find_largest(values: Array, paired: bool, start: int, stop: int, largest: Array) -> None:
    """Raise `largest[output]` to the sizes of that output's derivatives in some rows.

    It holds float64 viewed as int64: sizes order as their bits do, and integers vectorise.
    """
    for output in range(len(values)):
        own, gradients, hessians = values[output], largest[output, 0], largest[output, 1]
        for row in range(start, stop):
            gradient, hessian = read_row(own, paired, row)
            gradients = max(gradients, bits_of(abs(gradient)))
            hessians = max(hessians, bits_of(abs(hessian)))
        largest[output, 0], largest[output, 1] = gradients, hessians


class Rounding:
    """Chooses one tree's scales, from the largest derivatives and a census of the rest."""

    def __init__(self, largest: list[float], weights: Weights, least_squares: bool) -> None:
        self._largest = [max(size, _SMALLEST_SIZE) for size in largest]
        self._weights, self._least_squares = weights, least_squares
        self._coarse_bits = _COARSE_BITS[least_squares]

    def take_census(self, values: Array, weights: Array) -> tuple[int, int, int]:
        """Return, for some rows, bounds on their summed sizes and the weight poorly resolved."""
        units = [2.0**_CENSUS_BITS / size for size in self._largest]
        floors = [2.0 ** (_CENSUS_BITS + _RESOLVED_BITS - bits) for bits in self._coarse_bits]
        hessian_floor = 0.0 if self._least_squares else floors[1]
        return _census(
            values.ravel(),
            values.shape[1] == 2,
            weights,
            units[0],
            units[1],
            floors[0],
            hessian_floor,
        )

    def for_histograms(self, census: list[int]) -> tuple[Scales, int]:
        """Return the scales for finding splits, and the `gradient_shift` that goes with them."""
        fine = self._bits(census, _FINE_BITS, self._least_squares)
        weights = self._weights
        plenty = weights.are_counts and weights.total >= _COARSE_FROM_ROWS
        if not plenty or census[2] > weights.total / 4:
            return self._scales(fine, self._least_squares), 0
        coarse = list(map(min, self._coarse_bits, fine))
        # Counted rows round as their copies would, but their sums need the larger cells.
        shift = 2 * COUNT_BITS + self._coarse_bits[1] if weights.values is None else 0
        return self._scales(coarse, self._least_squares), shift

    def for_leaves(self, census: list[int], least_squares: bool) -> Scales:
        """Return the scales for the sums that give leaf values."""
        return self._scales(self._bits(census, _LEAF_BITS, least_squares), least_squares)

    def _bits(self, census: list[int], total_bits: int, least_squares: bool) -> list[int]:
        """Return the most bits the largest derivatives can have while any sum fits `total_bits`."""
        ones = math.ceil(self._weights.total) << _CENSUS_BITS
        masses = census[0], ones if least_squares else census[1]
        return [total_bits + _CENSUS_BITS - mass.bit_length() for mass in masses]

    def _scales(self, bits: list[int], least_squares: bool) -> Scales:
        hessian = 1.0 if least_squares else self._largest[1]
        return Scales(2.0 ** bits[0] / self._largest[0], 2.0 ** bits[1] / hessian, least_squares)


@kernel
def _census(
    values: Array,
    paired: bool,
    weights: Array,
    gradient_unit: float,
    hessian_unit: float,
    gradient_floor: float,
    hessian_floor: float,
) -> tuple[int, int, int]:
    gradients = hessians = unresolved = 0
    for row in range(len(values) >> paired):
        weight = weights[row] if len(weights) else 1.0
        gradient, hessian = read_row(values, paired, row)
        gradient, hessian = abs(gradient) * gradient_unit, hessian * hessian_unit
        gradients += int(np.ceil(np.ceil(gradient) * weight))
        hessians += int(np.ceil(np.ceil(hessian) * weight))
        poor = ((gradient > 0) & (gradient < gradient_floor)) | (hessian < hessian_floor)
        unresolved += int(weight) * poor
    return gradients, hessians, unresolved
