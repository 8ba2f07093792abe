"""One worker's rows, and each step of a tree as far as they go."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from stagewise.backends.cpu import tree_loop as team
from stagewise.backends.cpu.rows import ScoredRows, TrainingRows
from stagewise.backends.cpu.workspace import POOL_BYTES, Crew, describe_layout
from stagewise.backends.dask.routes import Addition, read_routes, read_tree
from stagewise.backends.dask.shards import Bale
from stagewise.data.binned import lay_out
from stagewise.jit import Array
from stagewise.jit.sums import new_accumulator
from stagewise.losses import BaseLoss, ScoredTargets
from stagewise.losses.base import RowObjective
from stagewise.threads import Threads
from stagewise.tree.buffers import Keeping, histogram_size, new_growth
from stagewise.tree.config import TreeConfig
from stagewise.tree.grower import MOST_SEARCHES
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

        def hold(bale: Bale, loss: BaseLoss, n_segments: int, mixes: bool) -> ScoredRows:
            targets, scores, weights = bale.sample
            weights = None if weights is None else np.require(weights, None, ["C", "W", "A"])
            sample = ScoredTargets(targets, np.array(scores, order="C"), weights)
            binned = lay_out(bale.codes, threads)
            size = config.most_nodes, n_segments, mixes
            scored = ScoredRows(binned, sample, loss, threads, *size, bale.runs)
            cast("RowObjective", scored.objective).block_rows = _BLOCK_ROWS
            return scored

        scored = hold(training, briefing.training_loss, 1 + (subsample < 1), config.shares_trees)
        weights = replace(config.weights, values=scored.sample.weights)
        self.rows = rows = TrainingRows(scored, weights, subsample, config.least_squares)
        self._held_out = None if held_out is None else hold(held_out, config.loss, 1, False)
        self._held_out_runs = [] if held_out is None else held_out.runs
        self.layout = layout = describe_layout(features, rows.shards.binned)
        # Every node is summed into a slot, even one that has no rows here.
        keeping = Keeping(1, 0, MOST_SEARCHES, POOL_BYTES // (8 * histogram_size(features)))
        self._growth = new_growth(config, keeping, 0)
        others = None if self._held_out is None else self._held_out.shards
        self._crew = Crew(config, rows.shards, rows.drawing, others, self._growth, layout, threads)
        self._rounding = rows.drawing.rounding

    def differentiate(self, mixture: Array | None) -> tuple[Array, Array]:
        """Return accumulators of the training and held-out losses, and the largest derivatives."""
        held_out = (
            new_accumulator() if self._held_out is None else self._crew.add_up(self._held_out)
        )
        self.rows.scored.prepare(mixture)
        accumulators = np.stack([self._crew.add_up(self.rows.scored), held_out])
        return accumulators, self._rounding.largest.max(axis=0)

    def plant(self, order: TreeSpec, largest: Array) -> Array:
        """Return these rows' census, given the largest derivatives of all the rows."""
        self._rounding.largest[:] = largest
        self._rounding.census.fill(0)
        self._crew.run_only(order, team.PLANT)
        return self._rounding.census.copy()

    def sum_nodes(self, order: TreeSpec, scales: Array, routes: bytes, nodes: Array) -> Array:
        """Make some splits, and return some nodes' histograms, which the next call overwrites."""
        growth, self._rounding.chosen[:] = self._growth, scales
        batch = read_routes(growth.tree, routes)
        growth.batch[: len(batch)], growth.jobs[: 2 * len(nodes) : 2] = batch, nodes
        growth.counters["batch"], growth.counters["jobs"] = len(batch), len(nodes)
        growth.tree.nodes["slot"][nodes] = np.arange(len(nodes))
        self._crew.run_only(order, team.PARTITION)
        return self._crew.histograms[: len(nodes)]

    def sum_leaves(self, order: TreeSpec, scales: Array, routes: bytes) -> tuple[Array, Array]:
        """Label the rows by a grown tree. Return its nodes' sums and weights, of sampled rows."""
        own, self._rounding.chosen[:] = self._crew.finishing.sums, scales
        size = self._take_tree(routes)
        self._crew.run_only(order, team.LEAVES)
        sums, weights = own.derivatives[:, :size], own.weights[:size]
        totals = sums.copy(), weights.copy()
        sums[:] = weights[:] = 0
        return totals

    def add_trees(self, additions: Iterable[Addition], phase: int) -> None:
        """`ADD` the tree that the training rows are labelled by, or `REPLAY` any others."""
        for output, routes, values in additions:
            self.threads.heed_stop()
            self._crew.finishing.values[:, : self._take_tree(routes)] = values
            self._crew.run_only(TreeSpec(0, output, 0, 0), phase)

    def held_out_scores(self) -> list[tuple[int, Array]]:
        """Return the first position and the scores of each run of held-out rows."""
        if self._held_out is None:
            return []
        ends = np.cumsum([len(run) for run in self._held_out_runs])
        scores = np.split(self._held_out.shards.scores, ends[:-1], axis=1)
        return [(run.start, own) for run, own in zip(self._held_out_runs, scores, strict=True)]

    def _take_tree(self, routes: bytes) -> int:
        self._growth.counters["nodes"] = size = read_tree(self._growth.tree, routes)
        return size
