"""The CPU back end: bins the rows, sizes the histogram pool, and shares trees among threads."""

import math

import numpy as np

from stagewise.backends.base import Backend
from stagewise.backends.cpu.histogram import CHUNK_ROWS
from stagewise.backends.cpu.histogram_tasks import HistogramLayout
from stagewise.backends.cpu.partition import RowBlocks, RowPartition
from stagewise.backends.cpu.rows import ScoredRows
from stagewise.backends.cpu.workspace import POOL_BYTES, Workspace, count_threads, histogram_layout
from stagewise.backends.job import TrainingJob
from stagewise.data.binned import BinnedRows, bin_rows
from stagewise.data.partitioned import AnyTable
from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.jit.sums import total
from stagewise.losses import ScoredTargets
from stagewise.threads import Threads
from stagewise.tree.config import TreeConfig, new_grower
from stagewise.tree.grower import BATCH_NODES, HistogramPool
from stagewise.tree.leaf_values import FinishedTree
from stagewise.tree.nodes import TreeSpec
from stagewise.tree.quantization import Quantizer

_ROWS_PER_BIN_TO_KEEP = 2.5
_BATCH_BYTES_PER_THREAD = 2**18
_MIN_TREE_PARALLEL_CELLS, _MAX_TREE_PARALLEL_CELLS = 2**16, 2**22


class CpuBackend(Backend):
    """Fits one tree after another in the same memory, each in one compiled call per thread."""

    def __init__(self, job: TrainingJob, threads: Threads) -> None:
        config, data, self._threads = job.config, job.data, threads
        self._training = _load_rows(job, data.dataset, data.table, threads, is_training=True)
        self._held_out = None
        if job.held_out is not None:
            self._held_out = _load_rows(job, job.held_out.dataset, job.held_out.table, threads)
        self._refit = config.leaf_refit(self._training.fit_leaves, self._training.search_step)
        quantizer = config.new_quantizer(self._training.max_abs)
        training = self._training.blocks
        held_out = None if self._held_out is None else self._held_out.blocks
        self._workspace = _new_workspace(config, training, quantizer, held_out, threads)
        is_fused = config.loss.n_outputs == 1 and self._training.has_loss_kernel
        self._fused_losses = self._workspace.fuse_gradients() if is_fused else None
        self._next_loss: float | None = None
        self._thread_workspaces = []
        if self._refit is None and _suits_tree_parallelism(config, threads.size):
            self._thread_workspaces = [
                _new_thread_workspace(config, training, quantizer, held_out)
                for _ in range(threads.size)
            ]

    def compute_gradients(self, sketch: Array | None) -> float:
        if self._next_loss is not None:
            return self._next_loss
        rows = self._training
        rows.reset(sketch)
        return self._compiled_loss(rows) if rows.has_loss_kernel else rows.compute_gradients()

    def fit_tree(self, spec: TreeSpec) -> FinishedTree:
        tree = self._workspace.fit_tree(spec, self._refit)
        if self._fused_losses is not None:
            self._next_loss = total(self._fused_losses) / self._training.objective.total_weight
        return tree

    def fit_trees(self, specs: list[TreeSpec]) -> list[FinishedTree]:
        """Give each thread whole trees, as far as they divide evenly, and share the rest."""
        if not (workspaces := self._thread_workspaces):
            return [self.fit_tree(spec) for spec in specs]
        n_even = len(specs) - len(specs) % len(workspaces)
        trees = self._threads.map(
            lambda spec, worker: workspaces[worker].fit_tree(spec, None), specs[:n_even]
        )
        return trees + [self.fit_tree(spec) for spec in specs[n_even:]]

    def held_out_loss(self) -> float:
        rows = self._held_out
        assert rows is not None
        if rows.has_loss_kernel:
            return self._compiled_loss(rows)
        return rows.objective.mean_loss(rows.sample.scores, self._threads)

    def held_out_scores(self) -> Array:
        assert self._held_out is not None
        return self._held_out.blocks.scores

    def close(self) -> None:
        self._threads.withdraw()  # Waiting threads would keep the rows in memory.

    def _compiled_loss(self, rows: ScoredRows) -> float:
        return total(self._workspace.sum_losses(rows)) / rows.objective.total_weight


def _load_rows(
    job: TrainingJob, dataset: Dataset, table: AnyTable, threads: Threads, is_training: bool = False
) -> ScoredRows:
    config = job.config
    binned = bin_rows(table, job.bins, config.features, threads)
    scores = job.initial_scores(dataset, table, threads.size)
    return ScoredRows(
        binned=binned,
        sample=ScoredTargets(dataset.targets, scores, dataset.weights.values),
        loss=job.training_loss if is_training else config.loss,
        threads=threads,
        max_nodes=config.max_nodes,
        subsample=config.settings.subsample if is_training else 1.0,
        sketched=is_training and config.vector_leaves,
    )


def _new_workspace(
    config: TreeConfig,
    training: RowBlocks,
    quantizer: Quantizer,
    held_out: RowBlocks | None,
    threads: Threads,
) -> Workspace:
    layout = histogram_layout(config.features, training.binned)
    pool = _size_pool(training.binned, layout, count_threads(training.binned, threads))
    if config.symmetric:
        pool = pool._replace(min_rows_to_keep=1, slots_per_batch=2 * BATCH_NODES)
    grower = new_grower(config, pool, layout.max_spans)
    return Workspace(config, training, quantizer, held_out, grower, layout, threads)


def _new_thread_workspace(
    config: TreeConfig, training: RowBlocks, quantizer: Quantizer, held_out: RowBlocks | None
) -> Workspace:
    """Return a workspace for one thread, with a copy of each array that two trees would write."""

    def copy(blocks: RowBlocks) -> RowBlocks:
        return blocks._replace(partition=RowPartition(*map(np.empty_like, blocks.partition)))

    quantizer = quantizer._replace(totals=quantizer.totals.copy(), scales=quantizer.scales.copy())
    return _new_workspace(
        config, copy(training), quantizer, held_out and copy(held_out), Threads(1)
    )


def _suits_tree_parallelism(config: TreeConfig, n_threads: int) -> bool:
    """Say whether a round has a tree for every thread, each too small to be shared well."""
    n_trees = 1 if config.vector_leaves else config.loss.n_outputs
    n_cells = config.n_rows * len(config.features.columns)
    is_small = max(n_cells, config.n_rows * n_threads) <= _MAX_TREE_PARALLEL_CELLS
    return 1 < n_threads <= n_trees and is_small and n_cells * n_trees >= _MIN_TREE_PARALLEL_CELLS


def _size_pool(binned: BinnedRows, layout: HistogramLayout, n_threads: int) -> HistogramPool:
    batch_bytes = max(_BATCH_BYTES_PER_THREAD * max(2, n_threads), binned.n_rows // 2)
    if binned.code_bytes:
        min_rows_to_keep = math.ceil(layout.max_bins * _ROWS_PER_BIN_TO_KEEP)
        min_rows_to_share = max(CHUNK_ROWS + 1, min_rows_to_keep)
    else:  # A sparse row adds so little that a node is seldom worth a pass over cold memory.
        min_rows_to_keep = layout.min_part_rows // 2
        min_rows_to_share = 2 * layout.min_part_rows * layout.max_spans
    return HistogramPool(
        min_rows_to_keep=min_rows_to_keep,
        min_rows_to_share=min_rows_to_share,
        slots_per_batch=batch_bytes // (8 * layout.histogram_size),
        max_slots=POOL_BYTES // (8 * layout.histogram_size),
    )
