"""One worker's rows, and each step of a tree as far as they go."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np

from stagewise.backends.cpu import tree_loop as team
from stagewise.backends.cpu.rows import ScoredRows
from stagewise.backends.cpu.workspace import POOL_BYTES, Workspace, histogram_layout
from stagewise.backends.dask.routes import Addition, read_routes, read_tree
from stagewise.backends.dask.shards import Bale
from stagewise.data.binned import add_row_major
from stagewise.jit import Array
from stagewise.jit.sums import new_accumulator
from stagewise.losses import BaseLoss, ScoredTargets
from stagewise.losses.base import RowObjective
from stagewise.threads import Threads
from stagewise.tree.config import HistogramPool, TreeConfig, histogram_size, new_grower
from stagewise.tree.grower import MAX_SEARCHES
from stagewise.tree.nodes import TreeSpec

_BLOCK_ROWS = 7 * 2**10
"""Dask has a worker's allocator return freed memory to the system at once. With larger blocks, the
loss would spend two thirds of its time on faulting in its temporary arrays."""


@dataclass(frozen=True)
class Briefing:
    """What every worker is told before it starts."""

    config: TreeConfig
    training_loss: BaseLoss
    total_weights: tuple[float, float]
    """What the summed losses of the training rows and of the held-out ones are divided by."""


class WorkerState:
    """Some training rows and held-out ones, with their scores."""

    def __init__(
        self, briefing: Briefing, training: Bale, held_out: Bale | None, threads: Threads
    ) -> None:
        config, features = briefing.config, briefing.config.features
        subsample, self.threads = config.settings.subsample, threads

        def hold(bale: Bale, loss: BaseLoss, subsample: float, mixes: bool) -> ScoredRows:
            targets, scores, weights = bale.sample
            weights = None if weights is None else np.require(weights, None, ["C", "W", "A"])
            sample = ScoredTargets(targets, np.array(scores, order="C"), weights)
            binned = add_row_major(bale.codes, threads)
            size = config.max_nodes, subsample, mixes
            scored = ScoredRows(binned, sample, loss, threads, *size, bale.runs)
            cast("RowObjective", scored.objective).block_rows = _BLOCK_ROWS
            return scored

        self.rows = rows = hold(training, briefing.training_loss, subsample, config.vector_leaves)
        self.quantizer = config.new_quantizer(rows.max_abs)
        self._held_out = None if held_out is None else hold(held_out, config.loss, 1.0, False)
        self._held_out_runs = [] if held_out is None else held_out.runs
        self.layout = layout = histogram_layout(features, rows.blocks.binned)
        # Every node is summed into a slot, even one that has no rows here.
        keeping = HistogramPool(1, 0, MAX_SEARCHES, POOL_BYTES // (8 * histogram_size(features)))
        self._growth = new_grower(config, keeping, 0)
        others = None if self._held_out is None else self._held_out.blocks
        self._crew = Workspace(
            config, rows.blocks, self.quantizer, others, self._growth, layout, threads
        )

    def differentiate(self, mixture: Array | None) -> tuple[Array, Array]:
        """Return accumulators of the training and held-out losses, and the largest derivatives."""
        held_out = (
            new_accumulator() if self._held_out is None else self._crew.sum_losses(self._held_out)
        )
        self.rows.reset(mixture)
        accumulators = np.stack([self._crew.sum_losses(self.rows), held_out])
        return accumulators, self.quantizer.max_abs.max(axis=0)

    def plant(self, order: TreeSpec, largest: Array) -> Array:
        """Return these rows' census, given the largest derivatives of all the rows."""
        self.quantizer.max_abs[:] = largest
        self.quantizer.totals.fill(0)
        self._crew.run_phase(order, team.INIT_ROOT)
        return self.quantizer.totals.copy()

    def sum_nodes(self, order: TreeSpec, scales: Array, routes: bytes, nodes: Array) -> Array:
        """Make some splits, and return some nodes' histograms, which the next call overwrites."""
        grower, self.quantizer.scales[:] = self._growth, scales
        batch = read_routes(grower.tree, routes)
        grower.batch[: len(batch)], grower.requests[: 2 * len(nodes) : 2] = batch, nodes
        grower.counters["batch"], grower.counters["requests"] = len(batch), len(nodes)
        grower.tree.nodes["slot"][nodes] = np.arange(len(nodes))
        self._crew.run_phase(order, team.PARTITION)
        return self._crew.histograms[: len(nodes)]

    def sum_leaves(self, order: TreeSpec, scales: Array, routes: bytes) -> tuple[Array, Array]:
        """Label the rows by a grown tree. Return its nodes' sums and weights, of sampled rows."""
        own, self.quantizer.scales[:] = self._crew.leaf_buffers.sums, scales
        size = self._take_tree(routes)
        self._crew.run_phase(order, team.LEAVES)
        sums, weights = own.derivatives[:, :size], own.weights[:size]
        totals = sums.copy(), weights.copy()
        sums[:] = weights[:] = 0
        return totals

    def add_trees(self, additions: Iterable[Addition], phase: int) -> None:
        """`ADD` the tree that the training rows are labelled by, or `REPLAY` any others."""
        for output, routes, values in additions:
            self.threads.raise_if_stopped()
            self._crew.leaf_buffers.values[:, : self._take_tree(routes)] = values
            self._crew.run_phase(TreeSpec(0, output, 0, 0), phase)

    def held_out_scores(self) -> list[tuple[int, Array]]:
        """Return the first position and the scores of each run of held-out rows."""
        if self._held_out is None:
            return []
        ends = np.cumsum([len(run) for run in self._held_out_runs])
        scores = np.split(self._held_out.blocks.scores, ends[:-1], axis=1)
        return [(run.start, own) for run, own in zip(self._held_out_runs, scores, strict=True)]

    def _take_tree(self, routes: bytes) -> int:
        self._growth.counters["nodes"] = size = read_tree(self._growth.tree, routes)
        return size
