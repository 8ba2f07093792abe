"""Holds a set of rows with their scores, and computes their loss and derivatives."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from stagewise.backends.cpu.mixing import mix_outputs
from stagewise.backends.cpu.partition import Partition
from stagewise.backends.cpu.shards import Gradients, Shards
from stagewise.backends.rounding import find_largest, new_rounding
from stagewise.data.binned import BinnedRows
from stagewise.data.weights import Weights
from stagewise.jit import Array
from stagewise.losses import BaseLoss, Leaves, Sample
from stagewise.losses.base import Visit
from stagewise.losses.rowwise import RowObjective
from stagewise.threads import Threads, blocks

_SHARD_ROWS = 2**16
_SHARED_FROM_ROWS = 4096
_MOST_BOUNDS = 2**22


class ScoredRows:
    """Rows that trees are added to."""

    def __init__(
        self,
        binned: BinnedRows,
        sample: Sample,
        loss: BaseLoss,
        threads: Threads,
        most_nodes: int,
        n_segments: int = 1,
        runs: Sequence[range] = (),
    ) -> None:
        """If the rows are not all the examples, `runs` gives their positions among those."""
        self.sample, self.threads, n_rows = sample, threads, binned.n_rows
        self.objective = loss.bind(sample.targets, sample.weights)
        # Cache-sized shards, in even shares, unless a huge tree's bounds would outweigh the rows.
        n_shards = min(math.ceil(n_rows / _SHARD_ROWS), _MOST_BOUNDS // most_nodes)
        n_sharing = threads.size if n_rows >= _SHARED_FROM_ROWS else 1
        n_shards = max(1, math.ceil(n_shards / n_sharing)) * n_sharing
        size = max(1, math.ceil(n_rows / n_shards))
        cuts = [run[rows] for run in runs or [range(n_rows)] for rows in blocks(len(run), size)]
        starts = np.cumsum([0, *map(len, cuts)], dtype=np.int64)
        origins = np.array([cut.start for cut in cuts], np.int64)
        bounds = np.empty((most_nodes, len(starts) - 1, n_segments, 2), np.int32)
        partition = Partition(np.empty(n_rows, np.uint32), bounds)
        self.shards = Shards(binned, partition, starts, origins, sample.scores)

    def mean_loss(self) -> float:
        """Return the mean loss at the present scores."""
        return self.objective.mean_loss(self.sample.scores, self.threads)

    def add_up(self) -> Array:
        """Return a ledger of the weighted losses, to which other rows' can be added."""
        objective = cast("RowObjective", self.objective)
        return objective.add_up(self.sample.scores, objective.spare, self.threads)


class TrainingRows:
    """Rows that trees are also fitted to."""

    def __init__(
        self,
        rows: ScoredRows,
        weights: Weights,
        subsample: float,
        least_squares: tuple[bool, bool],
        mixes: bool,
    ) -> None:
        self._rows, self._loss, self.shards = rows, rows.objective.loss, rows.shards
        n_sources, paired = self._loss.n_outputs + mixes, not self._loss.has_constant_hessian
        self._derivatives = np.empty((n_sources, self.shards.binned.n_rows, 1 + paired))
        self._largest = np.zeros((rows.threads.size, n_sources, 2), np.int64)
        self._room = np.empty((2, self.shards.binned.n_rows * self._loss.leaves_need_rows))
        self.gradients = Gradients(
            values=self._derivatives.reshape(n_sources, -1),
            paired=paired,
            weights=np.empty(0) if weights.values is None else weights.values,
            subsample=subsample,
            rounding=new_rounding(self._largest.view(np.float64), weights, *least_squares),
        )

    def differentiate(self, mixture: Array | None) -> float:
        """Compute the derivatives, and any mixture of them, and return the mean loss."""
        own, visit = self._rows, self._start_visits(mixture)
        return own.objective.differentiate(own.sample.scores, self._derivatives, own.threads, visit)

    def add_up(self, mixture: Array | None) -> Array:
        """Do as `differentiate` does, but return a ledger of the weighted losses."""
        own, visit = self._rows, self._start_visits(mixture)
        objective = cast("RowObjective", own.objective)
        return objective.add_up(own.sample.scores, self._derivatives, own.threads, visit)

    def search_step(self, output: int, values: Array) -> float:
        """Return the multiple of these leaf values that minimises the sampled rows' loss."""
        labels, (targets, scores, weights) = self.shards.partition.order, self._rows.sample
        rows = np.flatnonzero(labels & 1 == 0) if self.gradients.subsample < 1 else slice(None)
        sample = Sample(targets[rows], scores[:, rows], None if weights is None else weights[rows])
        return self._loss.best_step(sample, output, values[labels[rows] >> 1])

    def fit_leaves(self, output: int, steps: Array, kept: Array) -> Array:
        """Return the loss's own values for the leaves of the tree that the rows are labelled by."""
        leaves = Leaves(self.shards.partition.order, steps, kept, self._room, self._rows.threads)
        return self._loss.fit_leaves(self._rows.sample, output, leaves)

    def _start_visits(self, mixture: Array | None) -> Visit:
        values, paired, *_ = self.gradients

        def visit(rows: slice, worker: int) -> None:
            if mixture is not None:
                mix_outputs(values, paired, mixture, rows.start, rows.stop)
            find_largest(values, paired, rows.start, rows.stop, self._largest[worker])

        self._largest.fill(0)
        return visit
