"""Allocates the arrays of a set of rows, and runs the parts of a loss that only Python can."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import cast

import numpy as np

from stagewise.backends.cpu.gradients import GradientBuffers, summarise_gradients
from stagewise.backends.cpu.partition import RowBlocks, RowPartition
from stagewise.data.binned import BinnedRows
from stagewise.jit import Array, address_of
from stagewise.losses import BaseLoss, LeafAssignment, ScoredTargets
from stagewise.losses.base import Objective, RowLoss, RowObjective
from stagewise.losses.groups import Groups, group_by_leaf
from stagewise.threads import Threads, blocks

_BLOCK_ROWS, _MIN_BLOCK_ROWS = 2**16, 2048
_BLOCKS_PER_THREAD, _MIN_STOLEN_ROWS = 4, 2**13
"""With several blocks each, a thread that is ahead can take over some of another's."""
_MAX_BOUNDS = 2**22


class ScoredRows:
    """Training or held-out rows: their bins, targets, scores, gradients and partition."""

    def __init__(
        self,
        binned: BinnedRows,
        sample: ScoredTargets,
        loss: BaseLoss,
        threads: Threads,
        max_nodes: int,
        subsample: float = 1.0,
        sketched: bool = False,
        runs: Sequence[range] = (),
        objective: Objective | None = None,
    ) -> None:
        """If the rows are only some of the dataset's, `runs` gives their positions in it."""
        self.sample, self.threads, n_rows = sample, threads, binned.n_rows
        self.objective = objective or loss.bind(sample.targets, sample.weights)
        size = _choose_block_size(n_rows, threads.size, max_nodes)
        ranges = [run[rows] for run in runs or [range(n_rows)] for rows in blocks(len(run), size)]
        bounds = np.empty((len(ranges), max_nodes, 1 + (subsample < 1), 2), np.int32)
        self._gradients = gradients = _new_gradient_buffers(loss, sample, threads.size, sketched)
        self.blocks = RowBlocks(
            binned=binned,
            partition=RowPartition(np.empty(n_rows, np.uint32), bounds),
            starts=np.cumsum([0, *map(len, ranges)], dtype=np.int64),
            dataset_starts=np.array([rows.start for rows in ranges], np.int64),
            scores=sample.scores,
            gradients=gradients,
            subsample=subsample,
        )
        self.has_loss_kernel = gradients.loss_kernel != 0
        self.max_abs = gradients.max_abs.view(np.float64)
        shape = len(gradients.derivatives), n_rows, 1 + gradients.paired
        self._derivatives = gradients.derivatives.reshape(shape)

    def reset(self, sketch: Array | None) -> None:
        """Prepare to compute new gradients: zero `max_abs`, and store any `sketch` weights."""
        self._gradients.max_abs.fill(0)
        if sketch is not None:
            self._gradients.sketch[:] = sketch

    def compute_gradients(self) -> float:
        """Compute the gradients and any sketch of them, and return the mean loss."""
        scores, derivatives = self.sample.scores, self._derivatives
        return self.objective.differentiate(scores, derivatives, self.threads, self._summarise)

    def sum_losses(self) -> Array:
        """Do as `compute_gradients` does, but return an accumulator of the weighted losses."""
        objective, scores = cast("RowObjective", self.objective), self.sample.scores
        return objective.accumulate(scores, self._derivatives, self.threads, self._summarise)

    def search_step(self, output: int, values: Array) -> float:
        """Return the multiple of the nodes' `values` that minimises the sampled rows' loss."""
        leaf_ids, (targets, scores, weights) = self.blocks.partition.order, self.sample
        rows = np.flatnonzero(leaf_ids & 1 == 0) if self.blocks.subsample < 1 else slice(None)
        weights = None if weights is None else weights[rows]
        sample = ScoredTargets(targets[rows], scores[:, rows], weights)
        return self.objective.loss.best_step(sample, output, values[leaf_ids[rows] >> 1])

    def fit_leaves(self, output: int, steps: Array, shares: Array) -> Array:
        """Return the loss's best value for each leaf of the last tree, in place of Newton `steps`.

        `shares` is the part of each that the penalties leave. All have shape (n_nodes,).
        """
        return self.objective.loss.fit_leaves(self.sample, output, self._assign(steps, shares))

    def group_residuals(self, output: int, n_nodes: int) -> Groups:
        """Return the sampled rows' residuals in each node of the last tree."""
        sample, unused = self.objective.loss.for_output(self.sample, output), np.empty(n_nodes)
        return group_by_leaf(sample, self._assign(unused, unused))

    def _assign(self, steps: Array, shares: Array) -> LeafAssignment:
        leaf_ids = self.blocks.partition.order
        return LeafAssignment(leaf_ids, steps, shares, self._refit_buffer, self.threads)

    @cached_property
    def _refit_buffer(self) -> Array:
        return np.empty((2, self.blocks.binned.n_rows * self.objective.loss.refit_needs_rows))

    def _summarise(self, rows: slice, worker: int) -> None:
        summarise_gradients(self._gradients, rows.start, rows.stop, worker)


def _choose_block_size(n_rows: int, n_threads: int, max_nodes: int) -> int:
    """Blocks fit the cache and divide evenly among threads, unless a huge tree allows only few."""
    max_blocks = max(1, _MAX_BOUNDS // max_nodes)  # Each block stores bounds for every node.
    n_threads = max(1, min(n_threads, n_rows // _MIN_BLOCK_ROWS, max_blocks))
    n_balanced = min(_BLOCKS_PER_THREAD * n_threads, n_rows // _MIN_STOLEN_ROWS) * (n_threads > 1)
    n_blocks = min(max(math.ceil(n_rows / _BLOCK_ROWS), n_balanced), max_blocks)
    n_blocks = max(1, math.ceil(n_blocks / n_threads)) * n_threads
    return max(1, math.ceil(n_rows / n_blocks))


def _new_gradient_buffers(
    loss: BaseLoss, sample: ScoredTargets, n_threads: int, sketched: bool
) -> GradientBuffers:
    n_gradients, paired = loss.n_outputs + sketched, not loss.has_constant_hessian
    formula, targets = loss.formula() if isinstance(loss, RowLoss) else None, sample.targets
    address, vector, matrix = 0, np.empty(0), np.empty((0, 0))
    if formula is not None:
        outputs = (vector, vector) if loss.n_outputs == 1 else (matrix, matrix, 0)
        address = address_of(formula.kernel, vector, *outputs, vector, vector)
    are_bytes = targets.dtype == np.uint8
    return GradientBuffers(
        loss_kernel=address,
        constants=vector if formula is None else formula.constants,
        float_targets=_read_only(targets if address and not are_bytes else vector, np.float64),
        byte_targets=_read_only(targets if address and are_bytes else vector, np.uint8),
        weights=vector if sample.weights is None else sample.weights,
        derivatives=np.empty((n_gradients, len(targets) << paired)),
        paired=paired,
        sketch=np.zeros(loss.n_outputs * sketched),
        max_abs=np.zeros((n_threads, n_gradients, 2), np.int64),
    )


def _read_only(values: Array, dtype: type) -> Array:
    """Give the kernel one type of array, without copying those that cannot be written to."""
    view = np.require(values, dtype, ["C", "A"]).view()
    view.flags.writeable = False
    return view
