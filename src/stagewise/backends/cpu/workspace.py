"""Sets aside the threads' working memory, and runs their compiled loop."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu import histogram_tasks as tasks
from stagewise.backends.cpu.gradients import ROOM
from stagewise.backends.cpu.histogram import PASS_GROUPS, SLAB_GROUPS, new_chunk
from stagewise.backends.cpu.leaves import new_tally
from stagewise.backends.cpu.partition import SIDES_ROWS
from stagewise.backends.cpu.row_blocks import RowBlocks
from stagewise.backends.cpu.rows import ScoredRows
from stagewise.backends.cpu.sparse_histogram import find_stripe_kernel
from stagewise.backends.cpu.tree_loop import JOIN, JUDGE, SCORE, START, VALUED, work
from stagewise.backends.cpu.wide_histogram import new_ranking
from stagewise.data.binned import BinnedRows, Features
from stagewise.jit import Array, bypass_dispatch, task_queue
from stagewise.jit.sums import new_accumulator
from stagewise.jit.vectors import LANES, aligned_zeros
from stagewise.threads import Offer, Threads
from stagewise.tree.categorical_splitting import SORTED_SHAPE
from stagewise.tree.config import TreeConfig, histogram_size
from stagewise.tree.grower import MAX_SEARCHES, GrowerState
from stagewise.tree.leaf_refit import Valuer
from stagewise.tree.leaf_values import FinishedTree, copy_finished
from stagewise.tree.nodes import BIN_SIZE, TreeSpec
from stagewise.tree.quantization import Quantizer

POOL_BYTES = 2**28
_PART_ROWS, _CELLS_A_THREAD, _MOST_STRETCHES = 2**12, 25_000, 16


class HistogramLayout(NamedTuple):
    """The sizes that follow from how the rows are binned."""

    most_bins: int
    histogram_size: int
    spans: tuple[int, int]
    max_spans: int
    span_size: int
    part_rows: int


def histogram_layout(features: Features, binned: BinnedRows) -> HistogramLayout:
    """Work out the sizes for some binned rows."""
    starts, stripe = features.group_starts, binned.sparse.stripe_groups
    spans = {0: (stripe, stripe), 1: (PASS_GROUPS, SLAB_GROUPS)}.get(binned.width, (1, 1))
    span_bins = int(np.diff([*starts[:: spans[1]], starts[-1]]).max())
    # A sparse row adds little, so it takes more of them to outweigh a pass over the histogram.
    per_entry = starts[-1] * LANES * binned.n_rows // (len(binned.sparse.codes) or math.inf)
    return HistogramLayout(
        most_bins=int(np.diff(starts).max(initial=1)),
        histogram_size=histogram_size(features),
        spans=spans,
        max_spans=math.ceil((len(starts) - 1) / spans[0]),
        span_size=span_bins * BIN_SIZE,
        part_rows=max(_PART_ROWS, int(per_entry)),
    )


def count_members(binned: BinnedRows, threads: Threads) -> int:
    """Return how many threads would have more to do than to wait for one another."""
    n_features = len(binned.starts) + len(binned.sparse.zero_codes)
    return max(1, min(threads.size, binned.n_rows * n_features // _CELLS_A_THREAD))


class Workspace:
    """Some threads, and all that they need to run `team.work` on a tree."""

    def __init__(
        self,
        config: TreeConfig,
        local: RowBlocks,
        quantizer: Quantizer,
        held_out: RowBlocks | None,
        grower: GrowerState,
        layout: HistogramLayout,
        threads: Threads,
    ) -> None:
        features, size = config.features, count_members(local.binned, threads)
        self.leaf_buffers = leaf_buffers = config.new_leaf_buffers()
        self._team = team = _new_team(size, local, layout, len(grower.free_slots))
        self.histograms, self._threads = team.histograms, threads
        self._local, self._n_nodes = local, grower.counters["nodes"]
        others = local._replace(starts=local.starts[:1]) if held_out is None else held_out
        most_rows = max(np.diff(own.starts).max(initial=0) for own in (local, others))
        spare_size, max_nodes = SIDES_ROWS + (most_rows | 15) + 1, config.max_nodes
        shared = local, others, quantizer, grower, config.rules, features, leaf_buffers, team
        arguments = [
            (*shared, _new_scratch(worker, layout, spare_size, max_nodes)) for worker in range(size)
        ]
        work(JOIN, *arguments[0])  # With no task to take, a call only loads the kernel.
        self._work, self._arguments = (compiled := bypass_dispatch(work)), arguments[0]
        dismiss = partial(task_queue.dismiss, team.board)
        self._errors = errors = list[IndexError]()

        def join(worker: int) -> None:
            try:
                compiled(JOIN, *arguments[worker])
            except IndexError as error:  # Under NUMBA_BOUNDSCHECK, the others would wait for ever.
                errors.append(error)
                task_queue.abort(team.board)

        self._offer = Offer(join, dismiss, size)

    def fit_tree(self, order: TreeSpec, valuer: Valuer | None) -> FinishedTree:
        """Grow a tree, give it its values, and add it to the scores."""
        self._team.order[:] = order
        self._open(START)
        size, leaf_buffers = self._n_nodes[0], self.leaf_buffers
        if valuer is not None:
            valuer.revalue(order.output, leaf_buffers.nodes[:size], leaf_buffers.values[0, :size])
            self._open(VALUED)
        return copy_finished(leaf_buffers, size)

    def run_phase(self, order: TreeSpec, phase: int) -> None:
        """Run one phase. From then on, this crew fits no whole tree."""
        self._team.order[:], self._team.plan["asked"] = order, phase
        self._open(START)

    def sum_losses(self, rows: ScoredRows) -> Array:
        """Differentiate the training or held-out `rows`, and accumulate their losses."""
        if not rows.scoring.address:
            return rows.add_up()
        self._team.accumulator.fill(0)
        self._open(SCORE if rows.blocks is self._local else JUDGE)
        return self._team.accumulator.copy()

    def dismiss(self) -> None:
        """Let the threads go, and with them their hold on the rows."""
        self._threads.withdraw()

    def _open(self, phase: int) -> None:
        self._threads.raise_if_stopped()
        self._threads.invite(self._offer)
        while self._work(phase, *self._arguments):
            self._threads.raise_if_stopped()
            phase = JOIN
        if self._errors:
            raise self._errors[0]


def _new_team(size: int, local: RowBlocks, layout: HistogramLayout, n_slots: int) -> tasks.Team:
    histograms = aligned_zeros(n_slots * layout.histogram_size, np.float64)
    n_stretches = min(_MOST_STRETCHES, math.ceil(size / max(1, layout.max_spans)))
    return tasks.Team(
        size=size,
        part_rows=layout.part_rows,
        board=task_queue.new_board(size),
        order=np.zeros(len(TreeSpec._fields), np.int64),
        accumulator=new_accumulator(),
        sum_stripe=0 if local.binned.width else find_stripe_kernel(local.binned, local.partition),
        histograms=histograms.reshape(n_slots, layout.histogram_size),
        plan=np.zeros(1, tasks.PLAN),
        spans=layout.spans,
        turns=np.zeros((MAX_SEARCHES // 2, layout.max_spans, n_stretches, LANES), np.int64),
    )


def _new_scratch(
    worker: int, layout: HistogramLayout, spare_size: int, max_nodes: int
) -> tasks.Scratch:
    return tasks.Scratch(
        worker=worker,
        chunk=new_chunk(),
        ranking=new_ranking(layout.most_bins),
        histogram=aligned_zeros(layout.span_size, np.float64),
        levels=np.zeros(SORTED_SHAPE),
        spare=np.empty(spare_size, np.uint32),
        tally=new_tally(max_nodes),
        accumulator=new_accumulator(),
        room=aligned_zeros(ROOM, np.float64),
    )
