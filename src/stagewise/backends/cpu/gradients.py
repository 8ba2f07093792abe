"""Computes rows' losses, gradients and hessians in compiled code, if the loss has a kernel.

A tree with vector leaves is split by a *gradient sketch*, as in SketchBoost: one projection of all
the outputs' derivatives, so that its histograms cost no more than those of one output.
"""

from typing import NamedTuple

from stagewise.jit import Array, by_reference, inline, kernel, routine
from stagewise.jit.intrinsics import call_at
from stagewise.jit.sums import add_values
from stagewise.tree.quantization import update_max_abs

_STEP_ROWS = 512
LOSS_BUFFER_SIZE = 4 * _STEP_ROWS


@by_reference
class GradientBuffers(NamedTuple):
    """A loss's kernel, with its inputs and outputs for some rows."""

    loss_kernel: int
    """The address of `Formula.kernel`, or 0 if Python computes the derivatives."""
    constants: Array
    float_targets: Array
    byte_targets: Array
    """(n_rows,) if the targets are bytes, in which case `float_targets` is empty."""
    weights: Array
    """(n_rows,), or empty if the rows are unweighted."""
    derivatives: Array
    """(n_gradients, n_rows << paired): `Derivatives.values` of each output, then of any sketch."""
    paired: bool
    sketch: Array
    """(n_outputs,): each output's weight in the gradient sketch. Empty if there is none."""
    max_abs: Array
    """`Quantizer.max_abs`, viewed as int64."""


@routine
def compute_gradients(
    gradients: GradientBuffers,
    scores: Array,
    rows: tuple[int, int],
    worker: int,
    accumulator: Array,
    buffer: Array,
) -> None:
    """Fill `gradients` for a range of `rows`, and add their weighted losses to `accumulator`.

    `scores` has shape (n_outputs, n_rows), and `buffer` holds `LOSS_BUFFER_SIZE` floats.
    """
    derivatives, paired, spare = gradients.derivatives, gradients.paired, buffer[2 * _STEP_ROWS :]
    for start in range(rows[0], rows[1], _STEP_ROWS):  # A step's rows stay in the cache.
        size = min(_STEP_ROWS, rows[1] - start)
        targets, losses = buffer[:size], buffer[_STEP_ROWS : _STEP_ROWS + size]
        floats, codes = gradients.float_targets[start:], gradients.byte_targets[start:]
        for row in range(size):
            targets[row] = codes[row] if len(codes) else floats[row]
        if len(scores) == 1:
            out, constants = derivatives[0, start << paired :], gradients.constants
            call_at(gradients.loss_kernel, targets, scores[0, start:], out, losses, constants)
        else:
            call_at(gradients.loss_kernel, targets, scores, derivatives, start, losses, spare)
        _summarise(gradients, start, start + size, worker)
        weights = gradients.weights[start : start + size]
        for row in range(len(weights)):
            losses[row] *= weights[row]
        add_values(accumulator, losses)


@inline
def clear_max_abs(gradients: GradientBuffers) -> None:
    """Forget the largest derivatives of a loss with one output."""
    for worker in range(len(gradients.max_abs)):
        gradients.max_abs[worker, 0, 0] = gradients.max_abs[worker, 0, 1] = 0


@kernel
def summarise_gradients(gradients: GradientBuffers, start: int, stop: int, worker: int) -> None:
    """Update the sketch and `max_abs` for rows `start` to `stop`, which Python has computed."""
    _summarise(gradients, start, stop, worker)


@inline
def _summarise(gradients: GradientBuffers, start: int, stop: int, worker: int) -> None:
    if len(gradients.sketch):
        _write_sketch(gradients.derivatives, gradients.paired, gradients.sketch, start, stop)
    update_max_abs(gradients.derivatives, gradients.paired, start, stop, gradients.max_abs[worker])


@routine
def _write_sketch(derivatives: Array, paired: bool, sketch: Array, start: int, stop: int) -> None:
    out = derivatives[len(sketch), start << paired : stop << paired]
    for index in range(len(out)):
        out[index] = 0.0
    for output in range(len(sketch)):
        values, weight = derivatives[output, start << paired : stop << paired], sketch[output]
        for index in range(len(out)):
            out[index] += values[index] * (weight * weight if index & paired else weight)
