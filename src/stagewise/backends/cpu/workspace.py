"""Allocates the threads' working memory, since kernels never do, and runs the tree loop on it."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from stagewise.backends.cpu import histogram, histogram_tasks, tree_loop
from stagewise.backends.cpu.gradients import LOSS_BUFFER_SIZE
from stagewise.backends.cpu.histogram_tasks import HistogramLayout, SharedBuffers, ThreadBuffers
from stagewise.backends.cpu.leaves import COPIED_NODES, LEAF_STEP_ROWS, ThreadLeafSums
from stagewise.backends.cpu.partition import SIDES_ROWS, RowBlocks
from stagewise.backends.cpu.rows import ScoredRows
from stagewise.backends.cpu.sparse_histogram import sparse_kernel_address
from stagewise.backends.cpu.wide_histogram import BinRanks, wide_kernel_address
from stagewise.data.binned import BinnedRows, Features
from stagewise.jit import Array, address_of, specialise, task_queue
from stagewise.jit.compiler import Kernel
from stagewise.jit.parallel import compiling_aside
from stagewise.jit.sums import new_accumulator
from stagewise.jit.vectors import LANES, aligned_zeros
from stagewise.threads import OptionalJob, Threads
from stagewise.tree.config import TreeConfig, histogram_size
from stagewise.tree.grower import MAX_SEARCHES, GrowerState
from stagewise.tree.leaf_values import FinishedTree, LeafRefit, copy_tree
from stagewise.tree.nodes import BIN_SIZE, TreeSpec
from stagewise.tree.quantization import Quantizer
from stagewise.tree.splitting import SORT_BUFFER_SIZE
from stagewise.tree.symmetric import queue_level

POOL_BYTES = 2**28
_MIN_PART_ROWS, _CELLS_PER_THREAD, _MAX_SECTIONS = 2**11, 20_000, 16


def histogram_layout(features: Features, binned: BinnedRows) -> HistogramLayout:
    """Work out the layout for the `features` of `binned`."""
    starts, stripe = features.group_starts, binned.sparse.stripe_groups
    dense_spans = histogram.PASS_GROUPS, histogram.SLAB_GROUPS
    spans = {0: (stripe, stripe), 1: dense_spans}.get(binned.code_bytes, (1, 1))
    span_bins = int(np.diff([*starts[:: spans[1]], starts[-1]]).max())
    # A sparse row adds little, so it takes more of them to outweigh a pass over the histogram.
    break_even = starts[-1] * LANES * binned.n_rows // (len(binned.sparse.codes) or math.inf)
    return HistogramLayout(
        max_bins=int(np.diff(starts).max(initial=1)),
        histogram_size=histogram_size(features),
        spans=spans,
        max_spans=math.ceil((len(starts) - 1) / spans[0]),
        span_size=span_bins * BIN_SIZE,
        min_part_rows=max(_MIN_PART_ROWS, int(break_even)),
    )


def count_threads(binned: BinnedRows, threads: Threads) -> int:
    """Return how many of `threads` would do more on `binned` than wait for one another."""
    n_features = len(binned.starts) + len(binned.sparse.zero_codes)
    return max(1, min(threads.size, binned.n_rows * n_features // _CELLS_PER_THREAD))


class Workspace:
    """Some threads, and all the memory that they need to run `tree_loop.run_tasks`."""

    def __init__(
        self,
        config: TreeConfig,
        training: RowBlocks,
        quantizer: Quantizer,
        held_out: RowBlocks | None,
        grower: GrowerState,
        layout: HistogramLayout,
        threads: Threads,
    ) -> None:
        n_threads = count_threads(training.binned, threads)
        shared = _new_shared(n_threads, training, config.features, layout, len(grower.free_slots))
        if config.symmetric:
            examples = grower, shared.histograms, config.split_rules, config.features, np.empty(0)
            shared = shared._replace(level_kernel=address_of(queue_level, *examples))
        self._shared = shared
        self.leaf_buffers, self.histograms = config.new_leaf_buffers(), shared.histograms
        self._threads, self._training, self._n_nodes = threads, training, grower.counters["nodes"]
        if held_out is None:  # Rows with no blocks let one compiled loop serve both cases.
            held_out = training._replace(starts=training.starts[:1])
        block_rows = max(np.diff(rows.starts).max(initial=0) for rows in (training, held_out))
        state = training, held_out, quantizer, grower, config.split_rules, config.features
        arguments = [
            (*state, self.leaf_buffers, shared, _new_local(worker, layout, block_rows, config))
            for worker in range(n_threads)
        ]
        run_tasks, shared.schedule["histogram_kernel"] = _compile(arguments[0], threads)
        self._run_tasks = run_tasks
        self._arguments = arguments[0]
        self._errors = errors = list[IndexError]()

        def join(worker: int) -> None:
            try:
                run_tasks(tree_loop.JOIN, *arguments[worker])
            except IndexError as error:  # Under NUMBA_BOUNDSCHECK, the others would wait for ever.
                errors.append(error)
                task_queue.abort(shared.task_queue)

        self._job = OptionalJob(join, partial(task_queue.dismiss, shared.task_queue), n_threads)

    def fit_tree(self, spec: TreeSpec, refit: LeafRefit | None) -> FinishedTree:
        """Grow a tree, give it its values, and add it to the scores."""
        self._shared.spec[:] = spec
        self._shared.accumulator.fill(0)
        self._run(tree_loop.START)
        if refit is not None:
            refit.apply(self.leaf_buffers, self._n_nodes[0], spec.output)
            self._run(tree_loop.REFITTED)
        return copy_tree(self.leaf_buffers, self._n_nodes[0])

    def fuse_gradients(self) -> Array:
        """Have `fit_tree` compute the next gradients. Return the accumulator of their losses."""
        self._shared.schedule["with_gradients"] = True
        return self._shared.accumulator

    def run_phase(self, spec: TreeSpec, phase: int) -> None:
        """Run only `phase` of the tree loop. After this, the workspace cannot `fit_tree`."""
        self._shared.spec[:], self._shared.schedule["only_phase"] = spec, phase
        self._run(tree_loop.START)

    def sum_losses(self, rows: ScoredRows) -> Array:
        """Compute the gradients of the training or held-out `rows`. Accumulate their losses."""
        if not rows.has_loss_kernel:
            return rows.sum_losses()
        self._shared.accumulator.fill(0)
        is_training = rows.blocks is self._training
        self._run(tree_loop.TRAINING_LOSS if is_training else tree_loop.HELD_OUT_LOSS)
        return self._shared.accumulator.copy()

    def _run(self, phase: int) -> None:
        self._threads.raise_if_stopped()
        self._threads.offer(self._job)
        while self._run_tasks(phase, *self._arguments):
            self._threads.raise_if_stopped()
            phase = tree_loop.JOIN
        if self._errors:
            raise self._errors[0]


def _compile(arguments: tuple[Any, ...], threads: Threads) -> tuple[Callable[..., bool], int]:
    """Return the tree loop, compiled for its `arguments`, and the histogram kernel's address."""
    training, _, *state = arguments
    task: Any = histogram_tasks.run_histogram_task, False, 0, training, *state
    is_first = not cast("Kernel", tree_loop.run_tasks).overloads
    with compiling_aside(*task) if is_first and threads.size > 1 else contextlib.nullcontext():
        run_tasks = specialise(tree_loop.run_tasks, tree_loop.JOIN, *arguments)
    return run_tasks, address_of(*task)


def _compile_builder(training: RowBlocks, features: Features) -> int:
    if training.binned.code_bytes == 4:
        return wide_kernel_address(training, _new_ranks(features, 0))
    return 0 if training.binned.code_bytes else sparse_kernel_address(training)


def _new_ranks(features: Features, max_bins: int) -> BinRanks:
    return BinRanks(
        first_rank=int(np.diff(features.position_starts)[features.is_categorical].max(initial=1)),
        n_ranks=np.zeros(1, np.int64),
        touched=np.zeros((LANES, (max_bins >> 6) + 1), np.int64),
        touched_words=np.zeros((LANES, (max_bins >> 12) + 1), np.int64),
        ranks=np.zeros((LANES, max_bins), np.uint32),
        codes=np.zeros((LANES, max_bins), np.uint32),
        row_bins=np.empty((histogram.CHUNK_ROWS, LANES), np.uint32),
    )


def _new_shared(
    n_threads: int, training: RowBlocks, features: Features, layout: HistogramLayout, n_slots: int
) -> SharedBuffers:
    histograms = aligned_zeros(n_slots * layout.histogram_size, np.float64)
    n_sections = min(_MAX_SECTIONS, math.ceil(n_threads / max(1, layout.max_spans)))
    return SharedBuffers(
        n_threads=n_threads,
        layout=layout,
        task_queue=task_queue.new_task_queue(n_threads),
        spec=np.zeros(len(TreeSpec._fields), np.int64),
        accumulator=new_accumulator(),
        build_kernel=_compile_builder(training, features),
        level_kernel=0,
        histograms=histograms.reshape(n_slots, layout.histogram_size),
        schedule=np.zeros(1, histogram_tasks.SCHEDULE),
        merge_locks=np.zeros((MAX_SEARCHES // 2, layout.max_spans, n_sections, 8), np.int64),
    )


def _new_local(
    worker: int, layout: HistogramLayout, block_rows: int, config: TreeConfig
) -> ThreadBuffers:
    n_leaf_ids, step_rows = 2 * max(config.max_nodes, COPIED_NODES), histogram.STEP_ROWS
    return ThreadBuffers(
        worker=worker,
        n_handled=aligned_zeros(1, np.int64),
        chunk=histogram.ChunkBuffers(
            rows=np.zeros(histogram.CHUNK_ROWS + step_rows, np.uint32),
            codes=aligned_zeros(histogram.STEP_BYTES, np.uint8),
            unranked=aligned_zeros(histogram.STEP_BYTES, np.uint8),
            values=aligned_zeros(2 * step_rows, np.float64),
            weights=aligned_zeros(step_rows, np.float64),
            packed=aligned_zeros(2 * step_rows, np.int64),
            cells=aligned_zeros(2 * histogram.SLAB_GROUPS * histogram.GROUP_CELLS, np.int64),
        ),
        ranks=_new_ranks(config.features, layout.max_bins),
        histogram=aligned_zeros(layout.span_size, np.float64),
        sort_buffer=aligned_zeros(SORT_BUFFER_SIZE, np.float64),
        row_buffer=np.empty(SIDES_ROWS + (block_rows | 15) + 1, np.uint32),
        leaf_sums=ThreadLeafSums(
            derivatives=aligned_zeros(2 * n_leaf_ids, np.int64),
            weights=aligned_zeros(n_leaf_ids, np.int64),
            quantized=aligned_zeros(2 * LEAF_STEP_ROWS, np.int64),
        ),
        accumulator=new_accumulator(),
        loss_buffer=aligned_zeros(LOSS_BUFFER_SIZE, np.float64),
    )
