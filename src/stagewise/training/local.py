"""The engine for rows in this process: it sets memory aside, and runs the threads' loop."""

import math
from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.backend import ScoredRows, TrainingRows
from stagewise.backends.cpu.histograms import CHUNK_ROWS, PASS_GROUPS, SLAB_GROUPS, new_chunk
from stagewise.backends.cpu.leaves import STEP_ROWS, Tally
from stagewise.backends.cpu.partition import SIDES_ROWS
from stagewise.backends.cpu.ranking import new_ranking
from stagewise.backends.records import BIN_SIZE, Order
from stagewise.data.binned import BinnedRows, Features, bin_rows
from stagewise.data.table import Table
from stagewise.jit import Array, bypass_dispatch, tickets
from stagewise.jit.vectors import LANES, aligned_zeros
from stagewise.losses import BaseLoss, Sample
from stagewise.threads import Threads
from stagewise.training import tasks
from stagewise.training.engine import Assignment, Engine
from stagewise.training.examples import Examples
from stagewise.training.finishing import FinishedTree, Finishing, copy_finished
from stagewise.training.growth import MOST_SEARCHES
from stagewise.training.levels import SORTED_SHAPE
from stagewise.training.room import Keeping, histogram_size, new_growth
from stagewise.training.team import START, VALUED, work

_ROWS_PER_BIN_TO_KEEP = 2.5
_BATCH_BYTES, _POOL_BYTES, _PART_ROWS = 2**19, 2**28, 2**12
_PARALLEL_FROM_CELLS = 50_000


class LocalEngine(Engine):
    """Fits one tree after another in the same memory, each in one compiled call a thread."""

    def __init__(self, assignment: Assignment, threads: Threads) -> None:
        data, settings, features = assignment.data, assignment.settings, assignment.features
        examples, loss = data.examples, assignment.loss

        def hold(examples: Examples, table: Table, loss: BaseLoss, n_segments: int) -> ScoredRows:
            scores = assignment.first_scores(examples, table, threads)
            binned = bin_rows(table, assignment.bins, features, threads)
            sample = Sample(examples.targets, scores, examples.weights.values)
            return ScoredRows(binned, sample, loss, threads, assignment.most_nodes, n_segments)

        rescaled = loss.rescaled(examples.targets, examples.weights.values)
        fitting = settings.subsample, assignment.least_squares, assignment.shares_trees
        scored = hold(examples, data.table, rescaled, 1 + (settings.subsample < 1))
        self._rows = rows = TrainingRows(scored, examples.weights, *fitting)
        self._held_out = held_out = assignment.held_out and hold(*assignment.held_out, loss, 1)
        self._valuer = assignment.valuer(rows.fit_leaves, rows.search_step)
        size = 1 if len(examples) * len(features.columns) < _PARALLEL_FROM_CELLS else threads.size
        self._finishing = finishing = assignment.finishing(size)
        local, binned = rows.shards, rows.shards.binned
        others = local._replace(starts=local.starts[:1]) if held_out is None else held_out.shards
        layout = _describe(features, binned)
        growth = new_growth(assignment, _choose_keeping(binned, layout), layout.most_spans)
        self._team = team = _new_team(size, layout, len(growth.free_slots))
        self._threads, self._n_nodes = threads, growth.counters["nodes"]
        self._boards = {phase: tickets.new_board(size, phase) for phase in (START, VALUED)}
        spare_size = SIDES_ROWS + (max(np.diff(local.starts)[0], others.starts[:2][-1]) | 15) + 1
        shared = local, others, rows.gradients, growth, assignment.rules, features, finishing, team
        self._arguments = [
            (*shared, _new_scratch(worker, layout, spare_size, finishing)) for worker in range(size)
        ]
        tickets.abandon(team.board)  # With no task to take, a call only loads the kernel.
        work(Order(0, 0, 0, 0), *self._arguments[0])
        self._work = bypass_dispatch(work)

    def differentiate(self, mixture: Array | None) -> float:
        return self._rows.differentiate(mixture)

    def fit_tree(self, order: Order) -> FinishedTree:
        self._run(order, START)
        size, finishing = self._n_nodes[0], self._finishing
        if self._valuer is not None:
            self._valuer.revalue(order.output, finishing.nodes[:size], finishing.values[0, :size])
            self._run(order, VALUED)
        return copy_finished(finishing, size)

    def held_out_loss(self) -> float:
        assert self._held_out is not None
        return self._held_out.mean_loss()

    def held_out_scores(self) -> Array:
        assert self._held_out is not None
        return self._held_out.shards.scores

    def _run(self, order: Order, phase: int) -> None:
        board = self._team.board
        board[:] = self._boards[phase]

        def take_part(worker: int) -> None:
            while self._work(order, *self._arguments[worker]):
                pass

        self._threads.run(take_part, lambda: tickets.abandon(board), self._team.size)


class _Layout(NamedTuple):
    """The sizes that follow from how the rows are binned."""

    most_bins: int
    histogram_size: int
    spans: tuple[int, int]
    most_spans: int
    span_size: int
    part_rows: int


def _describe(features: Features, binned: BinnedRows) -> _Layout:
    starts, stripe = features.group_starts, binned.sparse.stripe_groups
    spans = {0: (stripe, stripe), 1: (PASS_GROUPS, SLAB_GROUPS)}.get(binned.width, (1, 1))
    span_bins = int(np.diff([*starts[:: spans[1]], starts[-1]]).max())
    # A sparse row adds little, so it takes more of them to outweigh a pass over the histogram.
    per_entry = starts[-1] * LANES * binned.n_rows // (len(binned.sparse.codes) or math.inf)
    return _Layout(
        most_bins=int(np.diff(starts).max(initial=1)),
        histogram_size=histogram_size(features),
        spans=spans,
        most_spans=math.ceil((len(starts) - 1) / spans[0]),
        span_size=span_bins * BIN_SIZE,
        part_rows=max(_PART_ROWS, int(per_entry)),
    )


def _choose_keeping(binned: BinnedRows, layout: _Layout) -> Keeping:
    # Sparse rows are always summed into a slot, which may then as well be kept.
    rows_to_keep = math.ceil(_ROWS_PER_BIN_TO_KEEP * layout.most_bins) if binned.width else 1
    return Keeping(
        rows_to_keep=rows_to_keep,
        rows_to_share=max(CHUNK_ROWS + 1, rows_to_keep) if binned.width else 1,
        slots_per_batch=max(_BATCH_BYTES, binned.n_rows // 2) // (8 * layout.histogram_size),
        most_slots=_POOL_BYTES // (8 * layout.histogram_size),
    )


def _new_team(size: int, layout: _Layout, n_slots: int) -> tasks.Team:
    histograms = aligned_zeros(n_slots * layout.histogram_size, np.float64)
    return tasks.Team(
        size=size,
        part_rows=layout.part_rows,
        board=tickets.new_board(size, START),
        histograms=histograms.reshape(n_slots, layout.histogram_size),
        plan=np.zeros(1, tasks.PLAN),
        spans=layout.spans,
        turns=np.zeros((MOST_SEARCHES, layout.most_spans), np.int64),
    )


def _new_scratch(
    worker: int, layout: _Layout, spare_size: int, finishing: Finishing
) -> tasks.Scratch:
    pairs = np.zeros(2 * STEP_ROWS, np.int64)
    return tasks.Scratch(
        worker=worker,
        chunk=new_chunk(),
        ranking=new_ranking(layout.most_bins),
        histogram=aligned_zeros(layout.span_size, np.float64),
        levels=np.zeros(SORTED_SHAPE),
        spare=np.empty(spare_size, np.uint32),
        tally=Tally(finishing.sums[worker], finishing.weights[worker], pairs),
    )
