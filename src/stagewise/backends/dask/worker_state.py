"""One worker's rows, and its part of each step of growing a tree."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagewise.backends.cpu import tree_loop
from stagewise.backends.cpu.rows import ScoredRows
from stagewise.backends.cpu.workspace import POOL_BYTES, Workspace, histogram_layout
from stagewise.backends.dask.halo import Halo, HaloObjective
from stagewise.backends.dask.messages import TreeUpdate, decode_splits, decode_tree
from stagewise.backends.dask.shards import Shard
from stagewise.data.binned import add_row_major
from stagewise.jit import Array
from stagewise.jit.sums import new_accumulator
from stagewise.losses import BaseLoss, ScoredTargets
from stagewise.losses.groups import Groups
from stagewise.threads import Threads
from stagewise.tree.config import TreeConfig, histogram_size, new_grower
from stagewise.tree.grower import MAX_SEARCHES, HistogramPool
from stagewise.tree.nodes import TreeSpec

_BLOCK_ROWS = 7 * 2**10
"""Dask has a worker's allocator return freed memory to the system at once. With larger blocks, the
loss would spend two thirds of its time on faulting in its temporary arrays."""


@dataclass(frozen=True, eq=False)
class WorkerConfig:
    """What a worker is told before it starts."""

    config: TreeConfig
    training_loss: BaseLoss
    halos: tuple[Halo | None, Halo | None] = None, None
    """Those of this worker's training and held-out rows, for a ranking loss."""


class WorkerState:
    """A shard of training rows and any of held-out rows, with their current scores."""

    def __init__(
        self, worker_config: WorkerConfig, training: Shard, held_out: Shard | None, threads: Threads
    ) -> None:
        config, features = worker_config.config, worker_config.config.features
        self.threads = threads

        def load(shard: Shard, is_training: bool) -> ScoredRows:
            loss = worker_config.training_loss if is_training else config.loss
            targets, scores, weights = shard.sample
            weights = None if weights is None else np.require(weights, None, ["C", "W", "A"])
            sample = ScoredTargets(targets, np.array(scores, order="C"), weights)
            halo = worker_config.halos[not is_training]
            scored = ScoredRows(
                binned=add_row_major(shard.codes, threads),
                sample=sample,
                loss=loss,
                threads=threads,
                max_nodes=config.max_nodes,
                subsample=config.settings.subsample if is_training else 1.0,
                sketched=is_training and config.vector_leaves,
                runs=shard.ranges,
                objective=halo and HaloObjective(loss, sample, shard.ranges, halo),
            )
            scored.objective.block_rows = _BLOCK_ROWS
            return scored

        self.rows = rows = load(training, True)
        self._residuals: dict[int, Groups] = {}
        self.quantizer = config.new_quantizer(rows.max_abs)
        self._held_out = None if held_out is None else load(held_out, False)
        self._held_out_ranges = [] if held_out is None else held_out.ranges
        self.layout = layout = histogram_layout(features, rows.blocks.binned)
        # Every node is summed into a slot, even one that has no rows here.
        pool = HistogramPool(1, 0, MAX_SEARCHES, POOL_BYTES // (8 * histogram_size(features)))
        self._grower = new_grower(config, pool, 0)
        others = None if self._held_out is None else self._held_out.blocks
        self._workspace = Workspace(
            config, rows.blocks, self.quantizer, others, self._grower, layout, threads
        )

    def sum_weights(self) -> Array:
        """Return exact sums of what the training and held-out losses are divided by."""
        held_out = self._held_out
        other = new_accumulator() if held_out is None else held_out.objective.accumulate_weights()
        return np.stack([self.rows.objective.accumulate_weights(), other])

    def export_scores(self) -> dict[int, Array]:
        """Return `HaloObjective.export_scores` of the training rows, 0, and the held-out, 1."""
        return {at: one.export_scores(rows.sample.scores) for at, rows, one in self._list_halos()}

    def compute_gradients(
        self, sketch: Array | None, shared: dict[int, Array]
    ) -> tuple[Array, Array]:
        """Return exact sums of the training and held-out losses, and `Quantizer.max_abs`.

        `shared` has the sums of all the workers' `export_scores`.
        """
        for at, _, objective in self._list_halos():
            objective.import_scores(shared[at])
        sum_losses = self._workspace.sum_losses
        held_out = new_accumulator() if self._held_out is None else sum_losses(self._held_out)
        self.rows.reset(sketch)
        accumulators = np.stack([sum_losses(self.rows), held_out])
        return accumulators, self.quantizer.max_abs.max(axis=0)

    def init_root(self, spec: TreeSpec, max_abs: Array) -> Array:
        """Subsample the rows and return `Quantizer.totals`. `max_abs` is over all workers."""
        self.quantizer.max_abs[:] = max_abs
        self.quantizer.totals.fill(0)
        self._workspace.run_phase(spec, tree_loop.INIT_ROOT)
        return self.quantizer.totals.copy()

    def build_histograms(self, spec: TreeSpec, scales: Array, splits: bytes, nodes: Array) -> Array:
        """Apply `splits`, and return the histograms of `nodes`. The next call overwrites them."""
        grower, self.quantizer.scales[:] = self._grower, scales
        batch = decode_splits(grower.tree, splits)
        grower.batch[: len(batch)], grower.requests[: 2 * len(nodes) : 2] = batch, nodes
        grower.counters["batch"], grower.counters["requests"] = len(batch), len(nodes)
        grower.tree.nodes["slot"][nodes] = np.arange(len(nodes))
        self._workspace.run_phase(spec, tree_loop.PARTITION)
        return self._workspace.histograms[: len(nodes)]

    def sum_leaves(self, spec: TreeSpec, scales: Array, splits: bytes) -> tuple[Array, Array]:
        """Send the rows down the tree `splits`. Return each node's sampled sums and weight."""
        buffers, self.quantizer.scales[:] = self._workspace.leaf_buffers.sums, scales
        size = self._load_tree(splits)
        self._workspace.run_phase(spec, tree_loop.LEAVES)
        sums, weights = buffers.derivatives[:, :size], buffers.weights[:size]
        totals = sums.copy(), weights.copy()
        sums[:] = weights[:] = 0
        self._residuals = {}
        return totals

    def read_residuals(self, output: int, n_nodes: int, step: Callable[[Groups], Any]) -> Any:
        """Return what a `step` makes of the residuals in the leaves that `sum_leaves` found."""
        if output not in self._residuals:  # All the outputs use one buffer in turn.
            self._residuals = {output: self.rows.group_residuals(output, n_nodes)}
        return step(self._residuals[output])

    def add_trees(self, updates: Iterable[TreeUpdate], phase: int) -> None:
        """Add trees to the scores. `phase` is `ADD` right after `sum_leaves`, else `REPLAY`."""
        for output, splits, values in updates:
            self.threads.raise_if_stopped()
            self._workspace.leaf_buffers.values[:, : self._load_tree(splits)] = values
            self._workspace.run_phase(TreeSpec(0, output, 0, 0), phase)

    def held_out_scores(self) -> list[tuple[int, Array]]:
        """Return the first position and the scores of each range of held-out rows."""
        if self._held_out is None:
            return []
        ranges = self._held_out_ranges
        scores = np.split(self._held_out.blocks.scores, np.cumsum([*map(len, ranges)])[:-1], axis=1)
        return [(rows.start, block) for rows, block in zip(ranges, scores, strict=True)]

    def _list_halos(self) -> Iterator[tuple[int, ScoredRows, HaloObjective]]:
        for at, rows in enumerate([self.rows, self._held_out]):
            if rows is not None and isinstance(rows.objective, HaloObjective):
                yield at, rows, rows.objective

    def _load_tree(self, splits: bytes) -> int:
        self._grower.counters["nodes"] = size = decode_tree(self._grower.tree, splits)
        return size
