"""Holds a set of rows with their scores, and computes their loss and derivatives."""

import math

import numpy as np

from stagewise.backends.cpu.mixing import mix_outputs
from stagewise.backends.cpu.partition import Partition
from stagewise.backends.cpu.rounding import find_largest, new_rounding
from stagewise.backends.cpu.shards import Gradients, Shards
from stagewise.data.binned import BinnedRows
from stagewise.data.weights import Weights
from stagewise.jit import Array
from stagewise.losses import Loss, Sample
from stagewise.threads import Threads, blocks

_LOSS_ROWS = 2**15
"""Fixed, so that the loss is added up in the same order on any number of threads."""
_SHARD_ROWS = 2**16
_SHARED_FROM_ROWS = 4096
_MOST_BOUNDS = 2**22
_PARALLEL_FROM_SCORES = 50_000


class ScoredRows:
    """Rows that trees are added to."""

    def __init__(
        self,
        binned: BinnedRows,
        sample: Sample,
        weights: Weights,
        loss: Loss,
        threads: Threads,
        most_nodes: int,
        n_segments: int = 1,
    ) -> None:
        self._sample, self._weights, self._loss, self._threads = sample, weights, loss, threads
        n_rows = binned.n_rows
        # Cache-sized shards, in even shares, unless a huge tree's bounds would outweigh the rows.
        n_shards = min(math.ceil(n_rows / _SHARD_ROWS), _MOST_BOUNDS // most_nodes)
        n_sharing = threads.size if n_rows >= _SHARED_FROM_ROWS else 1
        n_shards = max(1, math.ceil(n_shards / n_sharing)) * n_sharing
        starts = np.array([*range(0, n_rows, math.ceil(n_rows / n_shards)), n_rows], np.int64)
        bounds = np.empty((most_nodes, len(starts) - 1, n_segments, 2), np.int32)
        partition = Partition(np.empty(n_rows, np.uint32), bounds)
        self.shards = Shards(binned, partition, starts, sample.scores)
        self._blocks = blocks(n_rows, _LOSS_ROWS)
        self._parallel = sample.scores.size >= _PARALLEL_FROM_SCORES
        self._derivatives = loss.new_derivatives(n_rows)

    def mean_loss(self) -> float:
        """Return the mean loss at the present scores."""
        return (
            sum(self._threads.map(self._visit, self._blocks, self._parallel)) / self._weights.total
        )

    def _visit(self, rows: slice, worker: int) -> float:
        targets, scores, weights = self._sample
        own = np.array(targets[rows], np.float64)
        losses = self._loss.differentiate(own, scores, rows.start, self._derivatives)
        if weights is not None:
            losses *= weights[rows]
        return float(losses.sum())


class TrainingRows(ScoredRows):
    """Rows that trees are also fitted to."""

    def __init__(
        self,
        binned: BinnedRows,
        sample: Sample,
        weights: Weights,
        loss: Loss,
        threads: Threads,
        most_nodes: int,
        subsample: float,
        least_squares: tuple[bool, bool],
        mixes: bool,
    ) -> None:
        super().__init__(binned, sample, weights, loss, threads, most_nodes, 1 + (subsample < 1))
        n_sources = loss.n_outputs + mixes
        self._derivatives = np.empty((n_sources, *self._derivatives.shape[1:]))
        self._largest = np.zeros((threads.size, n_sources, 2), np.int64)
        self.gradients = Gradients(
            values=self._derivatives.reshape(n_sources, -1),
            paired=not loss.has_constant_hessian,
            weights=np.empty(0) if weights.values is None else weights.values,
            subsample=subsample,
            rounding=new_rounding(self._largest.view(np.float64), weights, *least_squares),
        )

    def differentiate(self, mixture: Array | None) -> float:
        """Compute the derivatives, and any mixture of them, and return the mean loss."""
        self._largest.fill(0)
        self._mixture = mixture
        return self.mean_loss()

    def search_step(self, output: int, values: Array) -> float:
        """Return the multiple of these leaf values that minimises the sampled rows' loss."""
        labels, (targets, scores, weights) = self.shards.partition.order, self._sample
        rows = np.flatnonzero(labels & 1 == 0) if self.gradients.subsample < 1 else slice(None)
        sample = Sample(targets[rows], scores[:, rows], None if weights is None else weights[rows])
        return self._loss.best_step(sample, output, values[labels[rows] >> 1])

    def _visit(self, rows: slice, worker: int) -> float:
        total, (values, paired, *_) = super()._visit(rows, worker), self.gradients
        if self._mixture is not None:
            mix_outputs(values, paired, self._mixture, rows.start, rows.stop)
        find_largest(values, paired, rows.start, rows.stop, self._largest[worker])
        return total
