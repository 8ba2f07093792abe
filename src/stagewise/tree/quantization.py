"""Gradient quantization: derivatives become integers, whose sums do not depend on the rows' order.

LightGBM's quantized training rounds stochastically to a few bits. We round to the nearest, keep
many more bits, and do it before a row's weight is applied, so that a row of weight 3 adds to a
histogram exactly what three copies would. Each tree takes one of two precisions:

- *Fine* spends 50 bits on the sum of all absolute values. That is as accurate as adding float64
  values, and a row takes two 64-bit words.
- *Coarse* gives the largest gradient 14 bits and the largest hessian 13, or the gradient 27 where
  hessians are all one, so a row takes one word. It is used only on many rows, and only while
  three in four of them are still resolved to five bits or better.

Either way, leaf values come from separate sums with 61 bits. For each tree a back end calls
`update_max_abs` and then `add_to_totals` on all its rows, and then `choose_scales`.
"""

import math
from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, by_reference, inline, routine
from stagewise.jit.intrinsics import atomic_add, bits_of, nearest, prefetch
from stagewise.tree.nodes import Scales

COUNT_BITS = 12
"""A packed histogram cell holds up to 4,095 rows, so each field has this many spare bits."""
WEIGHT_SCALE = 2.0**22
"""The scale at which row weights are quantized, to sum each leaf's weight."""
_FINE_BITS, _LEAF_BITS, _TOTAL_BITS = 50, 61, 20
_COARSE_BITS = (14, 13), (27, 0)  # Of the gradient and hessian; and the same for least squares.
_COARSE_FROM_ROWS = 2**16
_RESOLVED_BITS = 5
_SMALLEST_MAX_ABS = 1e-270
_UNRESOLVED, N_SAMPLED = 2, 3


class Derivatives(NamedTuple):
    """One output's gradients and hessians, and how to quantize and pack them."""

    values: Array
    """(n_rows,) of gradients, or if `paired` (2 * n_rows,) of gradients and hessians in turn."""
    paired: bool
    weights: Array
    """(n_rows,), or empty if the rows are unweighted."""
    scales: Scales
    gradient_shift: int
    """The gradient's lowest bit in a one-word histogram cell, or 0 for cells of two words."""


@by_reference
class Quantizer(NamedTuple):
    """The statistics from which each tree's scales are chosen, and the present tree's scales."""

    max_abs: Array
    """(n_threads, n_gradients, 2): the largest absolute gradient and hessian that each met."""
    totals: Array
    """(4,): bounds on the sums of |gradient| and hessian, poorly resolved weight, sampled rows."""
    scales: Array
    """(2, 3): for splits and then for leaves, the two scales and the `gradient_shift`."""
    total_weight: float
    are_counts: bool
    """Whether the weights are small whole numbers, which stand for copies of rows."""
    is_weighted: bool
    least_squares: tuple[bool, bool]
    """Whether every hessian counts as one: for splits, and for leaves."""


@inline
def quantize(derivatives: Derivatives, row: int) -> tuple[float, float]:
    """Return the weighted gradient and hessian of `row`, as whole numbers."""
    scales = derivatives.scales
    gradient, hessian = _read_row(derivatives.values, derivatives.paired, row)
    gradient = nearest(gradient * scales.gradient)
    hessian = scales.hessian if scales.least_squares else nearest(hessian * scales.hessian)
    if len(derivatives.weights):
        weight = derivatives.weights[np.uint64(row)]
        return nearest(gradient * weight), nearest(hessian * weight)
    return gradient, hessian


@inline
def prefetch_row(derivatives: Derivatives, row: int) -> None:
    """Start fetching what `quantize` will read for `row`."""
    prefetch(derivatives.values, row << derivatives.paired)
    if len(derivatives.weights):
        prefetch(derivatives.weights, row)


@routine
def update_max_abs(values: Array, paired: bool, start: int, stop: int, max_abs: Array) -> None:
    """Raise `max_abs`, of shape (n_gradients, 2), to cover rows `start` to `stop` of `values`.

    `max_abs` holds float64 viewed as int64: absolute values order as their bits do, and integer
    comparisons vectorise.
    """
    for index in range(len(values)):
        derivatives, gradients, hessians = values[index], max_abs[index, 0], max_abs[index, 1]
        for row in range(start, stop):
            gradient, hessian = _read_row(derivatives, paired, row)
            gradients = max(gradients, bits_of(abs(gradient)))
            hessians = max(hessians, bits_of(abs(hessian)))
        # Other threads share this cache line, so it is written only when it changes.
        if gradients > max_abs[index, 0] or hessians > max_abs[index, 1]:
            max_abs[index, 0], max_abs[index, 1] = gradients, hessians


@routine
def add_to_totals(
    quantizer: Quantizer, gradient_index: int, values: Array, paired: bool, weights: Array
) -> None:
    """Add some rows to `quantizer.totals`. `values` and `weights` are as in `Derivatives`."""
    least_squares, top = quantizer.least_squares[0], 1 << _TOTAL_BITS
    gradient_scale = top / _largest(quantizer.max_abs, gradient_index, gradient_index + 1, 0)
    hessian_scale = top / _largest(quantizer.max_abs, gradient_index, gradient_index + 1, 1)
    # Below these, coarse precision would leave a derivative fewer than `_RESOLVED_BITS`.
    min_gradient = (top << _RESOLVED_BITS) / (1 << _COARSE_BITS[int(least_squares)][0])
    min_hessian = 0.0 if least_squares else float(top << _RESOLVED_BITS >> _COARSE_BITS[0][1])
    gradients = hessians = unresolved = 0
    for row in range(len(values) >> paired):
        weight = weights[row] if len(weights) else 1.0
        gradient, hessian = _read_row(values, paired, row)
        gradient, hessian = abs(gradient) * gradient_scale, hessian * hessian_scale
        is_unresolved = ((gradient > 0) & (gradient < min_gradient)) | (hessian < min_hessian)
        gradients += int(np.ceil(np.ceil(gradient) * weight))
        hessians += int(np.ceil(np.ceil(hessian) * weight))
        unresolved += int(weight) * is_unresolved
    atomic_add(quantizer.totals, 0, gradients)
    atomic_add(quantizer.totals, 1, hessians)
    atomic_add(quantizer.totals, _UNRESOLVED, unresolved)


@routine
def choose_scales(quantizer: Quantizer, gradient_index: int, output: int) -> int:
    """Set `quantizer.scales` from its totals, zero those, and return the number of sampled rows."""
    totals, total_weight = quantizer.totals, quantizer.total_weight
    max_total = math.ceil(total_weight) << _TOTAL_BITS
    has_many_rows = quantizer.are_counts and total_weight >= _COARSE_FROM_ROWS
    is_coarse = has_many_rows and totals[_UNRESOLVED] <= total_weight / 4
    coarse_bits = _COARSE_BITS[int(quantizer.least_squares[0])]
    for for_leaves in range(2):
        # The totals are the gradient sketch's, but vector leaves sum every output.
        all_outputs = for_leaves == 1 and gradient_index != output
        first, stop = output if all_outputs else gradient_index, gradient_index + 1 - all_outputs
        for field in range(2):  # The gradient, then the hessian.
            is_one = field == 1 and quantizer.least_squares[for_leaves]
            bound = max_total if is_one or all_outputs else totals[field]
            bits = (_LEAF_BITS if for_leaves else _FINE_BITS) + _TOTAL_BITS
            while bound:  # The largest value gets as many bits as let no sum overflow.
                bound, bits = bound >> 1, bits - 1
            if is_coarse and not for_leaves:
                bits = min(bits, coarse_bits[field])
            largest = 1.0 if is_one else _largest(quantizer.max_abs, first, stop, field)
            quantizer.scales[for_leaves, field] = math.ldexp(1.0, bits) / largest
    # Weighted rows round as their copies would, but their sums need cells of two words.
    shift = 2 * COUNT_BITS + coarse_bits[1]
    quantizer.scales[0, 2] = shift if is_coarse and not quantizer.is_weighted else 0
    n_sampled = totals[N_SAMPLED]
    totals[0] = totals[1] = totals[_UNRESOLVED] = totals[N_SAMPLED] = 0
    return n_sampled


@inline
def read_scales(quantizer: Quantizer, for_leaves: bool) -> tuple[Scales, int]:
    """Return the present tree's scales, and the `gradient_shift` that goes with them."""
    row = quantizer.scales[int(for_leaves)]
    return Scales(row[0], row[1], quantizer.least_squares[int(for_leaves)]), int(row[2])


@inline
def _read_row(values: Array, paired: bool, row: int) -> tuple[float, float]:
    if paired:
        return values[np.uint64(2 * row)], values[np.uint64(2 * row + 1)]
    return values[np.uint64(row)], 1.0


@routine
def _largest(max_abs: Array, first: int, stop: int, field: int) -> float:
    largest = _SMALLEST_MAX_ABS
    for worker in range(len(max_abs)):
        for gradient_index in range(first, stop):
            largest = max(largest, max_abs[worker, gradient_index, field])
    return largest
