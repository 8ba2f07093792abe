"""Holds the training rows, and answers the boosting loop's requests about them."""

import math
from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu import leaves
from stagewise.backends.cpu.histograms import Rows
from stagewise.backends.cpu.partition import SIDES_ROWS, Partition, plant_shard
from stagewise.backends.cpu.rounding import Derivatives, Rounding, find_largest
from stagewise.backends.records import GrowingTree, Scales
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
_PARALLEL_FROM_ROWS = 50_000, 200_000
"""From where waking threads pays: for passes that compute, and for those that only read."""


class LeafSums(NamedTuple):
    """The sums over each leaf's sampled rows, by node."""

    sums: Array
    """Pairs of gradient and hessian."""
    scales: Scales
    weights: Array
    """Empty where every row weighs one."""


class LocalBackend:
    """The rows of one fit, with their scores and derivatives."""

    def __init__(
        self,
        binned: BinnedRows,
        sample: Sample,
        weights: Weights,
        loss: Loss,
        threads: Threads,
        most_nodes: int,
        subsample: float,
    ) -> None:
        self.weights, self.threads = weights, threads
        self.binned, self._targets, self._scores = binned, sample.targets, sample.scores
        self._loss, self._subsample = loss, subsample
        n_rows = binned.n_rows
        self._parallel, self._all_parallel = (n_rows >= least for least in _PARALLEL_FROM_ROWS)
        # Cache-sized shards, in even shares, unless a huge tree's bounds would outweigh the rows.
        n_shards = min(math.ceil(n_rows / _SHARD_ROWS), _MOST_BOUNDS // most_nodes)
        n_sharing = threads.size if n_rows >= _SHARED_FROM_ROWS else 1
        n_shards = max(1, math.ceil(n_shards / n_sharing)) * n_sharing
        self._shards = list(enumerate(blocks(n_rows, math.ceil(n_rows / n_shards))))
        self._loss_blocks = blocks(n_rows, _LOSS_ROWS)
        self._partition = Partition(
            order=np.empty(n_rows, np.uint32),
            bounds=np.empty((most_nodes, len(self._shards), 1 + (subsample < 1), 2), np.int32),
        )
        self.spares = np.empty(
            (threads.size, SIDES_ROWS + (self._shards[0][1].stop | 15) + 1), np.uint32
        )
        self._row_weights = np.empty(0) if weights.values is None else weights.values
        self._derivatives = loss.new_derivatives(n_rows)
        self._values = self._derivatives.reshape(loss.n_outputs, -1)
        self._paired = not loss.has_constant_hessian

    def differentiate(self) -> float:
        """Compute the derivatives at the present scores, and return the mean loss."""
        largest = np.zeros((self.threads.size, self._loss.n_outputs, 2), np.int64)

        def differentiate(rows: slice, worker: int) -> float:
            targets = np.array(self._targets[rows], np.float64)
            losses = self._loss.differentiate(targets, self._scores, rows.start, self._derivatives)
            find_largest(self._values, self._paired, rows.start, rows.stop, largest[worker])
            if len(self._row_weights):
                losses *= self._row_weights[rows]
            return float(losses.sum())

        totals = self.threads.map(differentiate, self._loss_blocks, self._parallel)
        self._largest = largest.max(axis=0).view(np.float64).tolist()
        return sum(totals) / self.weights.total

    def plant_root(self, output: int, least_squares: bool, key: int) -> tuple[Rows, int]:
        """Sample the rows for one output's tree. Return them, ready to sum, and their count."""
        self._rounding = rounding = Rounding(self._largest[output], self.weights, least_squares)

        def plant(item: tuple[int, slice], worker: int) -> tuple[int, ...]:
            shard, rows = item
            own = self._derivatives[output, rows]
            count = plant_shard(self._partition, shard, rows.start, rows.stop, key, self._subsample)
            return *rounding.take_census(own, self._row_weights[rows]), count

        found = self.threads.map(plant, self._shards, self._all_parallel)
        *self._census, count = map(sum, zip(*found, strict=True))
        derivatives = self._describe(output, *rounding.for_histograms(self._census))
        return Rows(self.binned, self._partition, derivatives), count

    def sum_leaves(
        self, output: int, tree: GrowingTree, size: int, least_squares: bool
    ) -> LeafSums:
        """Find every row's leaf among the tree's first `size` nodes, and sum each leaf's rows."""
        scales = self._rounding.for_leaves(self._census, least_squares)
        derivatives = self._describe(output, scales, 0)
        sums = np.zeros((self.threads.size, 2 * size, 2), np.int64)
        weights = np.zeros((self.threads.size, 2 * size if len(self._row_weights) else 0), np.int64)
        binned, partition = self.binned, self._partition

        def add_up(item: tuple[int, slice], worker: int) -> None:
            shard, rows = item[0], (item[1].start, item[1].stop)
            leaves.label_rows(binned, partition, tree, size, shard, *rows, self.spares[worker])
            leaves.sum_leaves(
                derivatives,
                partition.order,
                *rows,
                self.spares[worker, :SIDES_ROWS].view(np.int64),
                sums[worker],
                weights[worker],
            )

        self.threads.map(add_up, self._shards, self._parallel)
        by_leaf = (
            weights[:, ::2].sum(0) / leaves.WEIGHT_SCALE if weights.size else self._row_weights
        )
        return LeafSums(sums[:, ::2].sum(0), scales, by_leaf)

    def find_leaves(self, tree: GrowingTree, size: int) -> None:
        """Find every row's leaf in a tree that was grown on other rows."""
        where = self.binned, self._partition, tree, size

        def follow(item: tuple[int, slice], worker: int) -> None:
            shard, rows = item[0], (item[1].start, item[1].stop)
            plant_shard(self._partition, shard, *rows, 0, 1.0)
            leaves.split_rows(*where, shard, self.spares[worker])
            leaves.label_rows(*where, shard, *rows, self.spares[worker])

        self.threads.map(follow, self._shards, self._parallel)

    def search_step(self, output: int, values: Array) -> float:
        """Return the multiple of these leaf values that minimises the sampled rows' loss."""
        labels = self._partition.order
        rows = np.flatnonzero(labels & 1 == 0) if self._subsample < 1 else slice(None)
        weights = None if self.weights.values is None else self.weights.values[rows]
        sample = Sample(self._targets[rows], self._scores[:, rows], weights)
        return self._loss.best_step(sample, output, values[labels[rows] >> 1])

    def add_tree(self, output: int, values: Array) -> None:
        """Add to every row's score the value of its leaf."""
        labels, scores = self._partition.order, self._scores[output]

        def add(item: tuple[int, slice], worker: int) -> None:
            leaves.add_leaves(labels[item[1]], values, scores[item[1]])

        self.threads.map(add, self._shards, self._all_parallel)

    def _describe(self, output: int, scales: Scales, shift: int) -> Derivatives:
        return Derivatives(self._values[output], self._paired, self._row_weights, scales, shift)
