"""The engine for rows in this process."""

import math
from typing import Any

import numpy as np

from stagewise.backends.base import Backend
from stagewise.backends.cpu.histogram import CHUNK_ROWS
from stagewise.backends.cpu.partition import Partition
from stagewise.backends.cpu.rows import ScoredRows, TrainingRows
from stagewise.backends.cpu.shards import Drawing, Shards
from stagewise.backends.cpu.workspace import (
    POOL_BYTES,
    Crew,
    Layout,
    count_members,
    describe_layout,
)
from stagewise.backends.job import TrainingJob
from stagewise.data.binned import BinnedRows, bin_rows
from stagewise.data.partitioned import AnyTable
from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.jit.sums import total
from stagewise.losses import BaseLoss, ScoredTargets
from stagewise.threads import Threads
from stagewise.tree.buffers import Keeping, new_growth
from stagewise.tree.config import TreeConfig
from stagewise.tree.leaf_values import FinishedTree
from stagewise.tree.nodes import TreeSpec

_ROWS_PER_BIN_TO_KEEP = 2.5
_BATCH_BYTES_A_THREAD = 2**18
_LEAST_SOLO_CELLS, _MOST_SOLO_CELLS = 2**16, 2**22


class CpuBackend(Backend):
    """Fits one tree after another in the same memory, each in one compiled call a thread."""

    def __init__(self, job: TrainingJob, threads: Threads) -> None:
        settings, features, loss = job.config.settings, job.config.features, job.config.loss
        (dataset, table), others = job.rows, job.held_out_rows

        def hold(dataset: Dataset, table: AnyTable, loss: BaseLoss, *fitting: Any) -> ScoredRows:
            binned = bin_rows(table, job.bins, features, threads)
            scores = job.first_scores(dataset, table, threads)
            sample = ScoredTargets(dataset.targets, scores, dataset.weights.values)
            return ScoredRows(binned, sample, loss, threads, job.config.most_nodes, *fitting)

        fitting = 1 + (settings.subsample < 1), job.config.shares_trees
        self._scored = scored = hold(dataset, table, job.training_loss, *fitting)
        rows = TrainingRows(scored, dataset.weights, settings.subsample, job.config.least_squares)
        self._held_out = held_out = others and hold(*others, loss)
        self._valuer = job.config.valuer(rows.fit_leaves, rows.search_step)
        own = rows.shards, rows.drawing, None if held_out is None else held_out.shards
        self._threads = threads
        self._crew = _new_crew(job.config, *own, threads)
        self._soloists = []
        if self._valuer is None and _suits_soloists(job.config, threads.size):
            self._soloists = [_new_soloist(job.config, *own) for _ in range(threads.size)]

    def differentiate(self, mixture: Array | None) -> float:
        rows = self._scored
        rows.prepare(mixture)
        return self._mean_loss(rows) if rows.scoring.address else rows.differentiate()

    def fit_tree(self, order: TreeSpec) -> FinishedTree:
        return self._crew.fit_tree(order, self._valuer)

    def fit_trees(self, orders: list[TreeSpec]) -> list[FinishedTree]:
        """Give the threads a tree each, as far as that comes out even, and share the rest."""
        if not (soloists := self._soloists):
            return super().fit_trees(orders)
        even = len(orders) - len(orders) % len(soloists)
        trees = self._threads.map(
            lambda order, at: soloists[at].fit_tree(order, None), orders[:even]
        )
        return trees + super().fit_trees(orders[even:])

    def held_out_loss(self) -> float:
        rows = self._held_out
        assert rows is not None
        return self._mean_loss(rows) if rows.scoring.address else rows.mean_loss()

    def held_out_scores(self) -> Array:
        assert self._held_out is not None
        return self._held_out.shards.scores

    def close(self) -> None:
        self._crew.dismiss()

    def _mean_loss(self, rows: ScoredRows) -> float:
        return total(self._crew.add_up(rows)) / rows.objective.total_weight


def _new_crew(
    config: TreeConfig, local: Shards, drawing: Drawing, held_out: Shards | None, threads: Threads
) -> Crew:
    layout = describe_layout(config.features, local.binned)
    keeping = _choose_keeping(local.binned, layout, count_members(local.binned, threads))
    growth = new_growth(config, keeping, layout.most_spans)
    return Crew(config, local, drawing, held_out, growth, layout, threads)


def _suits_soloists(config: TreeConfig, n_threads: int) -> bool:
    """Say whether a round has trees for all threads, each too small to be shared well."""
    n_trees = 1 if config.shares_trees else config.loss.n_outputs
    n_cells = config.n_rows * len(config.features.columns)
    is_small = n_cells <= _MOST_SOLO_CELLS and config.n_rows * n_threads <= _MOST_SOLO_CELLS
    return 1 < n_threads <= n_trees and is_small and n_cells * n_trees >= _LEAST_SOLO_CELLS


def _new_soloist(
    config: TreeConfig, local: Shards, drawing: Drawing, held_out: Shards | None
) -> Crew:
    """Return a crew of one thread, which shares with others only what no two trees both write."""

    def apart(shards: Shards) -> Shards:
        return shards._replace(partition=Partition(*map(np.empty_like, shards.partition)))

    rounding = drawing.rounding
    rounding = rounding._replace(census=rounding.census.copy(), chosen=rounding.chosen.copy())
    own = apart(local), drawing._replace(rounding=rounding), held_out and apart(held_out)
    return _new_crew(config, *own, Threads(1))


def _choose_keeping(binned: BinnedRows, layout: Layout, n_threads: int) -> Keeping:
    batch_bytes = max(_BATCH_BYTES_A_THREAD * max(2, n_threads), binned.n_rows // 2)
    if binned.width:
        rows_to_keep = math.ceil(layout.most_bins * _ROWS_PER_BIN_TO_KEEP)
        rows_to_share = max(CHUNK_ROWS + 1, rows_to_keep)
    else:  # A sparse row adds so little that a node is seldom worth a pass over cold memory.
        rows_to_keep = layout.part_rows // 2
        rows_to_share = 2 * layout.part_rows * layout.most_spans
    return Keeping(
        rows_to_keep=rows_to_keep,
        rows_to_share=rows_to_share,
        slots_per_batch=batch_bytes // (8 * layout.histogram_size),
        most_slots=POOL_BYTES // (8 * layout.histogram_size),
    )
