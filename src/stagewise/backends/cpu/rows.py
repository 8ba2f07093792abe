"""Holds a set of rows with their scores, and computes their loss and derivatives."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import cast

import numpy as np

from stagewise.backends.cpu.gradients import new_scoring, note_derivatives
from stagewise.backends.cpu.partition import Partition
from stagewise.backends.cpu.row_blocks import RowBlocks
from stagewise.data.binned import BinnedRows
from stagewise.jit import Array
from stagewise.losses import BaseLoss, LeafAssignment, ScoredTargets
from stagewise.losses.base import RowObjective
from stagewise.threads import Threads, blocks

_SHARD_ROWS = 2**16
_LEAST_SHARD_ROWS = 2048
_MOST_BOUNDS = 2**22


class ScoredRows:
    """Rows that trees are added to."""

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
    ) -> None:
        """If the rows are not all the examples, `runs` gives their positions among those."""
        self.sample, self.threads, n_rows = sample, threads, binned.n_rows
        self.objective = loss.bind(sample.targets, sample.weights)
        # Cache-sized shards, in even shares, unless a huge tree's bounds would outweigh the rows.
        most_shards = max(1, _MOST_BOUNDS // max_nodes)
        n_sharing = max(1, min(threads.size, n_rows // _LEAST_SHARD_ROWS, most_shards))
        n_shards = min(math.ceil(n_rows / _SHARD_ROWS), most_shards)
        n_shards = max(1, math.ceil(n_shards / n_sharing)) * n_sharing
        size = max(1, math.ceil(n_rows / n_shards))
        cuts = [run[rows] for run in runs or [range(n_rows)] for rows in blocks(len(run), size)]
        starts = np.cumsum([0, *map(len, cuts)], dtype=np.int64)
        origins = np.array([cut.start for cut in cuts], np.int64)
        bounds = np.empty((len(starts) - 1, max_nodes, 1 + (subsample < 1), 2), np.int32)
        partition = Partition(np.empty(n_rows, np.uint32), bounds)
        self.scoring = new_scoring(loss, sample, threads.size, sketched)
        self.max_abs = self.scoring.max_abs.view(np.float64)
        self.blocks = RowBlocks(
            binned, partition, starts, origins, sample.scores, self.scoring, subsample
        )
        derivatives = self.scoring.derivatives
        by_row = derivatives.reshape(len(derivatives), n_rows, 1 + self.scoring.paired)
        self._arguments = sample.scores, by_row, threads

    def reset(self, sketch: Array | None) -> None:
        """Forget the last derivatives' sizes, and take any mixture for the next."""
        self.scoring.max_abs.fill(0)
        if sketch is not None:
            self.scoring.sketch[:] = sketch

    def mean_loss(self) -> float:
        """Return the mean loss at the present scores, from Python."""
        return self.objective.mean_loss(self.sample.scores, self.threads)

    def differentiate(self) -> float:
        """Compute the derivatives and any mixture of them from Python. Return the mean loss."""
        return self.objective.differentiate(*self._arguments, self._visit)

    def add_up(self) -> Array:
        """Do likewise, but return an accumulator of the weighted losses."""
        return cast("RowObjective", self.objective).accumulate(*self._arguments, self._visit)

    def _visit(self, rows: slice, worker: int) -> None:
        note_derivatives(self.scoring, rows.start, rows.stop, worker)

    def search_step(self, output: int, values: Array) -> float:
        """Return the multiple of these leaf values that minimises the sampled rows' loss."""
        labels, (targets, scores, weights) = self.blocks.partition.order, self.sample
        rows = np.flatnonzero(labels & 1 == 0) if self.blocks.subsample < 1 else slice(None)
        sample = ScoredTargets(
            targets[rows], scores[:, rows], None if weights is None else weights[rows]
        )
        return self.objective.loss.best_step(sample, output, values[labels[rows] >> 1])

    def fit_leaves(self, output: int, steps: Array, kept: Array) -> Array:
        """Return the loss's own values for the leaves of the tree that the rows are labelled by."""
        leaves = LeafAssignment(
            self.blocks.partition.order, steps, kept, self._refit_buffer, self.threads
        )
        return self.objective.loss.fit_leaves(self.sample, output, leaves)

    @cached_property
    def _refit_buffer(self) -> Array:
        return np.empty((2, self.blocks.binned.n_rows * self.objective.loss.refit_needs_rows))
