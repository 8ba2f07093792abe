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

from stagewise.jit import Array, inline, routine
from stagewise.jit.intrinsics import atomic_add, bits_of, nearest, prefetch
from stagewise.tree.nodes import Scales

COUNT_BITS = 12
"""A packed cell holds up to 4,095 rows, so each of its fields has this many spare bits."""
WEIGHT_SCALE = 2.0**22
_FINE_BITS, _LEAF_BITS, _CENSUS_BITS = 50, 61, 20
_COARSE_BITS = (14, 13), (27, 0)
_COARSE_FROM_ROWS = 2**16
_RESOLVED_BITS = 5
_SMALLEST_SIZE = 1e-270
_UNRESOLVED, SAMPLED = 2, 3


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


@inline
def whole_weight(weight: float) -> int:
    """Return what a row adds to its leaf's weight, which `WEIGHT_SCALE` multiplies."""
    return int(weight * WEIGHT_SCALE + 0.5)


@routine
def find_largest(values: Array, paired: bool, start: int, stop: int, max_abs: Array) -> None:
    """Raise `max_abs[output]` to the sizes of that output's derivatives in some rows.

    It holds float64 viewed as int64: sizes order as their bits do, and integers vectorise.
    """
    for output in range(len(values)):
        own, gradients, hessians = values[output], max_abs[output, 0], max_abs[output, 1]
        for row in range(start, stop):
            gradient, hessian = read_row(own, paired, row)
            gradients = max(gradients, bits_of(abs(gradient)))
            hessians = max(hessians, bits_of(abs(hessian)))
        if (
            gradients > max_abs[output, 0] or hessians > max_abs[output, 1]
        ):  # Others share its line.
            max_abs[output, 0], max_abs[output, 1] = gradients, hessians


class Quantizer(NamedTuple):
    """What decides each tree's scales: the largest derivatives, and a census of the rest."""

    max_abs: Array
    """By thread and source, the largest gradient and hessian that it met."""
    totals: Array
    """Bounds on both summed sizes, the weight that is poorly resolved, and the rows sampled."""
    scales: Array
    """Both scales and the `gradient_shift`: for finding splits, and for the leaves' sums."""
    total_weight: float
    are_counts: bool
    is_weighted: bool
    least_squares: tuple[bool, bool]
    """For splits, and for leaves."""


@inline
def read_scales(quantizer: Quantizer, for_leaves: bool) -> tuple[Scales, int]:
    """Return the present tree's scales, and the `gradient_shift` that goes with them."""
    own = quantizer.scales[int(for_leaves)]
    return Scales(own[0], own[1], quantizer.least_squares[int(for_leaves)]), int(own[2])


@routine
def _size(max_abs: Array, first: int, last: int, part: int) -> float:
    size = _SMALLEST_SIZE
    for worker in range(len(max_abs)):
        for gradient_index in range(first, last):
            size = max(size, max_abs[worker, gradient_index, part])
    return size


@inline
def _coarse_bits(least_squares: bool, part: int) -> int:
    return _COARSE_BITS[int(least_squares)][part]


@inline
def census_units(quantizer: Quantizer, gradient_index: int) -> tuple[float, float, float, float]:
    """Return what `count_row` multiplies both sizes by, and below what each is poorly resolved."""
    least_squares, top = quantizer.least_squares[0], 1 << _CENSUS_BITS
    return (
        top / _size(quantizer.max_abs, gradient_index, gradient_index + 1, 0),
        top / _size(quantizer.max_abs, gradient_index, gradient_index + 1, 1),
        (top << _RESOLVED_BITS) / (1 << _coarse_bits(least_squares, 0)),
        0.0 if least_squares else float(top << _RESOLVED_BITS >> _coarse_bits(False, 1)),
    )


@inline
def count_row(
    units: tuple[float, float, float, float], values: Array, paired: bool, weights: Array, row: int
) -> tuple[int, int, int]:
    """Return what one row adds to the first three counts of the census."""
    weight = weights[row] if len(weights) else 1.0
    gradient, hessian = read_row(values, paired, row)
    gradient, hessian = abs(gradient) * units[0], hessian * units[1]
    poor = ((gradient > 0) & (gradient < units[2])) | (hessian < units[3])
    sizes = int(np.ceil(np.ceil(gradient) * weight)), int(np.ceil(np.ceil(hessian) * weight))
    return sizes[0], sizes[1], int(weight) * poor


@routine
def take_census(
    quantizer: Quantizer, gradient_index: int, values: Array, paired: bool, weights: Array
) -> None:
    """Add some rows to the census."""
    units = census_units(quantizer, gradient_index)
    gradients = hessians = unresolved = 0
    for row in range(len(values) >> paired):
        own = count_row(units, values, paired, weights, row)
        gradients, hessians, unresolved = gradients + own[0], hessians + own[1], unresolved + own[2]
    atomic_add(quantizer.totals, 0, gradients)
    atomic_add(quantizer.totals, 1, hessians)
    atomic_add(quantizer.totals, _UNRESOLVED, unresolved)


@routine
def choose_scales(quantizer: Quantizer, gradient_index: int, output: int) -> int:
    """Set a tree's scales from its census, clear that, and return the count of sampled rows."""
    totals, total = quantizer.totals, quantizer.total_weight
    plenty = quantizer.are_counts and total >= _COARSE_FROM_ROWS
    coarse = plenty and totals[_UNRESOLVED] <= total / 4
    for use in range(2):
        # The leaves of a mixture's tree sum every output, of which no census was taken.
        mixed = use == 1 and gradient_index != output
        for part in range(2):
            is_one = part == 1 and quantizer.least_squares[use]
            mass = math.ceil(total) << _CENSUS_BITS if is_one or mixed else totals[part]
            bits = (_LEAF_BITS if use else _FINE_BITS) + _CENSUS_BITS
            while mass:  # As many bits for the largest as leave room for any sum.
                mass, bits = mass >> 1, bits - 1
            if coarse and not use:
                bits = min(bits, _coarse_bits(quantizer.least_squares[0], part))
            size = _size(
                quantizer.max_abs,
                output if mixed else gradient_index,
                gradient_index + 1 - mixed,
                part,
            )
            quantizer.scales[use, part] = math.ldexp(1.0, bits) / (1.0 if is_one else size)
    # Counted rows round as their copies would, but their sums need the larger cells.
    shift = 2 * COUNT_BITS + _coarse_bits(quantizer.least_squares[0], 1)
    quantizer.scales[0, 2] = shift if coarse and not quantizer.is_weighted else 0
    count = totals[SAMPLED]
    totals[0] = totals[1] = totals[_UNRESOLVED] = totals[SAMPLED] = 0
    return count
