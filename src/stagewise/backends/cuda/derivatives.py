"""Computes losses and derivatives on the GPU, by running the CPU's kernels on a row a thread."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from stagewise.backends.cpu.mixing import mix_outputs
from stagewise.backends.cuda.arguments import DeviceArray, shared
from stagewise.backends.cuda.blocks import THREADS, Place, own_items, pool_largest, pool_sum
from stagewise.backends.cuda.gpu import Gpu
from stagewise.backends.rounding import read_row
from stagewise.jit import Array, inline, routine
from stagewise.jit.intrinsics import bits_of
from stagewise.jit.sums import LEDGER_SHAPE, digits_of, first_place, total
from stagewise.losses import Sample
from stagewise.losses.rowwise import RowLoss


@functools.cache
def _as_routine(kernel: Any) -> Any:
    """Return a kernel's source again, since its own code is tuned to the CPU."""
    return inline(kernel.py_func)


_mix_outputs = _as_routine(mix_outputs)


class Differentiator:
    """Holds some rows' targets, scores and derivatives."""

    def __init__(self, gpu: Gpu, loss: RowLoss, sample: Sample, mixes: bool) -> None:
        self._gpu, n_rows, n_sources = gpu, len(sample.targets), loss.n_outputs + mixes
        self.paired = not loss.has_constant_hessian
        self.scores = gpu.put(sample.scores)
        self.weights = gpu.put(np.empty(0) if sample.weights is None else sample.weights)
        self.values = gpu.empty(np.float64, n_sources, n_rows << self.paired)
        self._total_weight = loss.bind(sample.targets, sample.weights).total_weight
        self._mixture = gpu.empty(np.float64, loss.n_outputs * mixes)
        kinds = [("largest", "i8", (1, n_sources, 2)), ("loss", "i8", (1,))]
        self._found = np.zeros(1, [*kinds, ("ledger", "i8", LEDGER_SHAPE)])
        self._findings = gpu.put(self._found)
        largest, loss_size, ledger = map(self._findings.field, ("largest", "loss", "ledger"))
        self.largest = largest.view(np.float64)
        """`Rounding.largest`."""
        losses, room = gpu.empty(np.float64, n_rows), shared(np.int64, THREADS)
        derivatives = self.values, self.paired, self._mixture, largest[0]
        self._launches = [
            *self._bind_terms(loss, sample.targets, losses),
            gpu.bind(survey, *derivatives, losses, loss.share, self.weights, loss_size, room),
            gpu.bind(enter_losses, losses, loss_size, ledger, room),
        ]
        self._n_blocks = gpu.count_blocks(n_rows)

    def differentiate(self, mixture: Array | None = None) -> tuple[float, Array]:
        """Return the mean loss, and `Rounding.largest`."""
        self._gpu.clear(self._findings)
        if mixture is not None:
            self._gpu.send(self._mixture, mixture)
        for launch in self._launches:
            launch(self._n_blocks)
        self._gpu.fetch(self._found, self._findings)
        loss = total(self._found["ledger"][0]) / self._total_weight
        return loss, self._found["largest"][0].view(np.float64)

    def _bind_terms(self, loss: RowLoss, targets: Array, losses: DeviceArray) -> list[Any]:
        gpu, launches = self._gpu, []
        for output, (term, own) in enumerate(loss.terms(targets)):
            assert term.formula is not None
            kernel, constants, spans_outputs = term.formula
            # Small whole numbers, such as classes, are read several times faster as they are.
            kept = gpu.put(own if own.dtype == np.uint8 else np.asarray(own, np.float64))
            common = _as_routine(kernel), kept, losses, shared(np.float64, THREADS, 4)
            if spans_outputs:
                pairs = self.values.view(shape=(term.n_outputs, len(own), 2))
                launches.append(gpu.bind(fill_outputs, *common, self.scores, pairs))
            else:
                arrays = self.scores[output], self.values[output]
                launches.append(gpu.bind(fill_output, *common, *arrays, output > 0, constants))
        return launches


@routine
def fill_output(
    at: Place,
    fill: Callable[..., None],
    targets: Array,
    losses: Array,
    room: Array,
    scores: Array,
    derivatives: Array,
    adds: bool,
    constants: tuple[float, ...],
) -> None:
    """Apply the formula of one output. If it `adds`, its losses join those of earlier outputs."""
    target, loss, width = room[at.thread, :1], room[at.thread, 1:2], len(derivatives) // len(scores)
    for row in own_items(at, len(scores)):
        target[0] = targets[row]
        fill(target, scores[row:], derivatives[row * width :], loss, *constants)
        losses[row] = losses[row] + loss[0] if adds else loss[0]


@routine
def fill_outputs(
    at: Place,
    fill: Callable[..., None],
    targets: Array,
    losses: Array,
    room: Array,
    scores: Array,
    derivatives: Array,
) -> None:
    """Apply a formula that spans the outputs."""
    target, spare = room[at.thread, :1], room[at.thread : at.thread + 1, 1:3].T
    for row in own_items(at, len(losses)):
        target[0] = targets[row]
        fill(target, scores, row, derivatives, losses[row:], spare)


@routine
def survey(
    at: Place,
    values: Array,
    paired: bool,
    mixture: Array,
    largest: Array,
    losses: Array,
    share: float,
    weights: Array,
    loss_size: Array,
    room: Array,
) -> None:
    """Mix the derivatives and weigh the losses, and find the largest of each, as bits."""
    size = 0
    for row in own_items(at, len(losses)):
        if len(mixture):
            _mix_outputs(values, paired, mixture, row, row + 1)
        if share != 1.0 or len(weights):
            losses[row] = losses[row] * share * (weights[row] if len(weights) else 1.0)
        size = max(size, bits_of(abs(losses[row])))
    pool_largest(at, room, loss_size, 0, size)
    for source in range(len(values)):
        gradients = hessians = 0
        for row in own_items(at, len(losses)):
            gradient, hessian = read_row(values[source], paired, row)
            gradients = max(gradients, bits_of(abs(gradient)))
            hessians = max(hessians, bits_of(abs(hessian)))
        pool_largest(at, room, largest[source], 0, gradients)
        pool_largest(at, room, largest[source], 1, hessians)


@routine
def enter_losses(at: Place, losses: Array, loss_size: Array, ledger: Array, room: Array) -> None:
    """Add the losses to an empty ledger."""
    place = first_place(loss_size[0])
    high = middle = low = 0
    for row in own_items(at, len(losses)):
        digits = digits_of(losses[row], place)
        high, middle, low = high + digits[0], middle + digits[1], low + digits[2]
    pool_sum(at, room, ledger[0], place, high)
    pool_sum(at, room, ledger[0], place - 1, middle)
    pool_sum(at, room, ledger[0], place - 2, low)
    if not at.thread:
        ledger[1, place] = 1
