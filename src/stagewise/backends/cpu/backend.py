"""The engine for rows in this process."""

import math
from typing import Any

import numpy as np

from stagewise.backends.base import Backend
from stagewise.backends.cpu.histogram import CHUNK_ROWS
from stagewise.backends.cpu.partition import Partition
from stagewise.backends.cpu.row_blocks import RowBlocks
from stagewise.backends.cpu.rows import ScoredRows
from stagewise.backends.cpu.workspace import (
    POOL_BYTES,
    HistogramLayout,
    Workspace,
    count_members,
    histogram_layout,
)
from stagewise.backends.job import TrainingJob
from stagewise.data.binned import BinnedRows, bin_rows
from stagewise.data.partitioned import AnyTable
from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.jit.sums import total
from stagewise.losses import BaseLoss, ScoredTargets
from stagewise.threads import Threads
from stagewise.tree.config import HistogramPool, TreeConfig, new_grower
from stagewise.tree.leaf_values import FinishedTree
from stagewise.tree.nodes import TreeSpec
from stagewise.tree.quantization import Quantizer

_ROWS_PER_BIN_TO_KEEP = 2.5
_BATCH_BYTES_A_THREAD = 2**18
_LEAST_SOLO_CELLS, _MOST_SOLO_CELLS = 2**16, 2**22


class CpuBackend(Backend):
    """Fits one tree after another in the same memory, each in one compiled call a thread."""

    def __init__(self, job: TrainingJob, threads: Threads) -> None:
        settings, features, loss = job.config.settings, job.config.features, job.config.loss
        (dataset, table), others = (job.data.dataset, job.data.table), job.held_out

        def hold(dataset: Dataset, table: AnyTable, loss: BaseLoss, *fitting: Any) -> ScoredRows:
            binned = bin_rows(table, job.bins, features, threads)
            scores = job.initial_scores(dataset, table, threads.size)
            sample = ScoredTargets(dataset.targets, scores, dataset.weights.values)
            return ScoredRows(binned, sample, loss, threads, job.config.max_nodes, *fitting)

        fitting = settings.subsample, job.config.vector_leaves
        self._scored = rows = hold(dataset, table, job.training_loss, *fitting)
        self._held_out = held_out = others and hold(*others, loss)
        self._valuer = job.config.valuer(rows.fit_leaves, rows.search_step)
        own = (
            rows.blocks,
            job.config.new_quantizer(rows.max_abs),
            None if held_out is None else held_out.blocks,
        )
        self._threads = threads
        self._crew = _new_crew(job.config, *own, threads)
        self._soloists = []
        if self._valuer is None and _suits_soloists(job.config, threads.size):
            self._soloists = [_new_soloist(job.config, *own) for _ in range(threads.size)]

    def compute_gradients(self, sketch: Array | None) -> float:
        rows = self._scored
        rows.reset(sketch)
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
        return self._held_out.blocks.scores

    def close(self) -> None:
        self._crew.dismiss()

    def _mean_loss(self, rows: ScoredRows) -> float:
        return total(self._crew.sum_losses(rows)) / rows.objective.total_weight


def _new_crew(
    config: TreeConfig,
    local: RowBlocks,
    quantizer: Quantizer,
    held_out: RowBlocks | None,
    threads: Threads,
) -> Workspace:
    layout = histogram_layout(config.features, local.binned)
    keeping = _choose_keeping(local.binned, layout, count_members(local.binned, threads))
    grower = new_grower(config, keeping, layout.max_spans)
    return Workspace(config, local, quantizer, held_out, grower, layout, threads)


def _suits_soloists(config: TreeConfig, n_threads: int) -> bool:
    """Say whether a round has trees for all threads, each too small to be shared well."""
    n_trees = 1 if config.vector_leaves else config.loss.n_outputs
    n_cells = config.n_rows * len(config.features.columns)
    is_small = n_cells <= _MOST_SOLO_CELLS and config.n_rows * n_threads <= _MOST_SOLO_CELLS
    return 1 < n_threads <= n_trees and is_small and n_cells * n_trees >= _LEAST_SOLO_CELLS


def _new_soloist(
    config: TreeConfig, local: RowBlocks, quantizer: Quantizer, held_out: RowBlocks | None
) -> Workspace:
    """Return a crew of one thread, which shares with others only what no two trees both write."""

    def apart(blocks: RowBlocks) -> RowBlocks:
        return blocks._replace(partition=Partition(*map(np.empty_like, blocks.partition)))

    quantizer = quantizer._replace(totals=quantizer.totals.copy(), scales=quantizer.scales.copy())
    own = apart(local), quantizer, held_out and apart(held_out)
    return _new_crew(config, *own, Threads(1))


def _choose_keeping(binned: BinnedRows, layout: HistogramLayout, n_threads: int) -> HistogramPool:
    batch_bytes = max(_BATCH_BYTES_A_THREAD * max(2, n_threads), binned.n_rows // 2)
    if binned.width:
        min_rows_to_keep = math.ceil(layout.most_bins * _ROWS_PER_BIN_TO_KEEP)
        min_rows_to_share = max(CHUNK_ROWS + 1, min_rows_to_keep)
    else:  # A sparse row adds so little that a node is seldom worth a pass over cold memory.
        min_rows_to_keep = layout.part_rows // 2
        min_rows_to_share = 2 * layout.part_rows * layout.max_spans
    return HistogramPool(
        min_rows_to_keep=min_rows_to_keep,
        min_rows_to_share=min_rows_to_share,
        slots_per_batch=batch_bytes // (8 * layout.histogram_size),
        max_slots=POOL_BYTES // (8 * layout.histogram_size),
    )
