"""Computes rows' losses and derivatives inside the compiled loop, if the loss has a `Formula`."""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.gradient_sketch import mix_outputs
from stagewise.jit import Array, address_of, inline, kernel, routine
from stagewise.jit.intrinsics import call_at
from stagewise.jit.sums import add_values
from stagewise.losses import BaseLoss, ScoredTargets
from stagewise.losses.base import RowLoss
from stagewise.tree.quantization import find_largest

_STEP_ROWS = 512
ROOM = 4 * _STEP_ROWS
"""How many spare numbers a thread needs."""


class Scoring(NamedTuple):
    """A loss on some rows, and where its results go."""

    address: int
    """That of the formula's kernel, or 0 if Python has to do the work."""
    constants: Array
    numbers: Array
    codes: Array
    """The targets if they are bytes, in which case there are no `numbers`."""
    weights: Array
    derivatives: Array
    """`Derivatives.values` for each output, and then for their mixture if there is one."""
    paired: bool
    sketch: Array
    max_abs: Array
    """By thread and source, the bits of the largest gradient and hessian that it met."""


def new_scoring(loss: BaseLoss, sample: ScoredTargets, n_threads: int, mixes: bool) -> Scoring:
    """Allocate room for the derivatives, and find the loss's kernel."""
    n_sources, paired = loss.n_outputs + mixes, not loss.has_constant_hessian
    formula, targets = loss.formula() if isinstance(loss, RowLoss) else None, sample.targets
    address, flat, table = 0, np.empty(0), np.empty((0, 0))
    if formula is not None:
        outputs = (flat, flat) if loss.n_outputs == 1 else (table, table, 0)
        address = address_of(formula.kernel, flat, *outputs, flat, flat)
    has_codes = targets.dtype == np.uint8
    return Scoring(
        address=address,
        constants=flat if formula is None else formula.constants,
        numbers=_read_only(targets if address and not has_codes else flat, np.float64),
        codes=_read_only(targets if address and has_codes else flat, np.uint8),
        weights=flat if sample.weights is None else sample.weights,
        derivatives=np.empty((n_sources, len(targets) << paired)),
        paired=paired,
        sketch=np.zeros(loss.n_outputs * mixes),
        max_abs=np.zeros((n_threads, n_sources, 2), np.int64),
    )


def _read_only(values: Array, kind: type) -> Array:
    """Give the kernel one type of array, without copying those that cannot be written to."""
    view = np.require(values, kind, ["C", "A"]).view()
    view.flags.writeable = False
    return view


@inline
def _note(scoring: Scoring, start: int, stop: int, worker: int) -> None:
    if len(scoring.sketch):
        mix_outputs(scoring.derivatives, scoring.paired, scoring.sketch, start, stop)
    find_largest(scoring.derivatives, scoring.paired, start, stop, scoring.max_abs[worker])


@kernel
def note_derivatives(scoring: Scoring, start: int, stop: int, worker: int) -> None:
    """Mix and measure some rows' derivatives, which Python has computed."""
    _note(scoring, start, stop, worker)


@routine
def score_rows(
    scoring: Scoring,
    scores: Array,
    span: tuple[int, int],
    worker: int,
    accumulator: Array,
    room: Array,
) -> None:
    """Differentiate some rows in steps that stay in the cache, and enter their weighted losses."""
    derivatives, paired, spare = scoring.derivatives, scoring.paired, room[2 * _STEP_ROWS :]
    for start in range(span[0], span[1], _STEP_ROWS):
        size = min(_STEP_ROWS, span[1] - start)
        targets, losses = room[:size], room[_STEP_ROWS : _STEP_ROWS + size]
        numbers, codes = scoring.numbers[start:], scoring.codes[start:]
        for row in range(size):
            targets[row] = codes[row] if len(codes) else numbers[row]
        if len(scores) == 1:
            own = derivatives[0, start << paired :]
            call_at(scoring.address, targets, scores[0, start:], own, losses, scoring.constants)
        else:
            call_at(scoring.address, targets, scores, derivatives, start, losses, spare)
        _note(scoring, start, start + size, worker)
        weights = scoring.weights[start : start + size]
        for row in range(len(weights)):
            losses[row] *= weights[row]
        add_values(accumulator, losses)
