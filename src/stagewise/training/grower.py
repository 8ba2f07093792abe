"""Sets aside the memory in which a fit's trees grow, and runs the threads that grow them."""

import math
from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.backend import ScoredRows, TrainingRows
from stagewise.backends.cpu.histograms import CHUNK_ROWS, PASS_GROUPS, SLAB_GROUPS, new_chunk
from stagewise.backends.cpu.leaves import STEP_ROWS, Tally
from stagewise.backends.cpu.partition import SIDES_ROWS
from stagewise.backends.cpu.ranking import new_ranking
from stagewise.backends.records import BIN_SIZE, NODE, SPLIT, GrowingTree
from stagewise.data.binned import BinnedRows, Features
from stagewise.jit import bypass_dispatch, tickets
from stagewise.jit.vectors import LANES, aligned_zeros
from stagewise.params.settings import Settings
from stagewise.threads import Threads
from stagewise.training import tasks
from stagewise.training.finishing import FinishedTree, Finishing
from stagewise.training.growth import BATCH_NODES, COUNTERS, MOST_SEARCHES, Growth, Limits
from stagewise.training.levels import SORTED_SHAPE
from stagewise.training.splits import SplitRules
from stagewise.training.team import START, VALUED, Order, work
from stagewise.training.valuing import Valuer

_ROWS_PER_BIN_TO_KEEP = 2.5
_BATCH_BYTES, _POOL_BYTES = 2**19, 2**28
_LEAST_SLOTS, _PART_ROWS = 4, 2**12
_PARALLEL_FROM_CELLS = 50_000


def most_leaves(settings: Settings, n_rows: int) -> int:
    """Return the most leaves that a tree on these rows can have."""
    by_depth = 2 ** min(settings.max_depth or 32, 32)
    by_rows = max(1, n_rows // settings.min_samples_leaf)
    return min(by_depth, by_rows, settings.max_leaf_nodes or by_rows)


class Grower:
    """Fits one tree after another in the same memory, and adds each to the rows' scores."""

    def __init__(
        self,
        features: Features,
        rows: TrainingRows,
        held_out: ScoredRows | None,
        settings: Settings,
        rules: SplitRules,
        finishing: Finishing,
        threads: Threads,
    ) -> None:
        local, binned = rows.shards, rows.shards.binned
        others = local._replace(starts=local.starts[:1]) if held_out is None else held_out.shards
        layout = _describe(features, binned)
        limits = _choose_limits(settings, rules.random_cuts, features, binned, layout)
        n_slots = _count_slots(limits, binned.n_rows, layout.histogram_size)
        growth = _new_growth(limits, features, layout.most_spans, n_slots)
        size = len(finishing.sums)
        self._team = team = _new_team(size, layout, n_slots)
        self._threads, self._finishing, self._n_nodes = threads, finishing, growth.counters["nodes"]
        self._boards = {phase: tickets.new_board(size, phase) for phase in (START, VALUED)}
        spare_size = SIDES_ROWS + (max(np.diff(local.starts)[0], others.starts[:2][-1]) | 15) + 1
        shared = local, others, rows.gradients, growth, rules, features, finishing, team
        self._arguments = [
            (*shared, _new_scratch(worker, layout, spare_size, finishing)) for worker in range(size)
        ]
        tickets.abandon(team.board)  # With no task to take, a call only loads the kernel.
        work(Order(0, 0, 0, 0), *self._arguments[0])
        self._work = bypass_dispatch(work)

    def fit_tree(self, order: Order, valuer: Valuer | None) -> FinishedTree:
        """Grow a tree, let any `valuer` replace its Newton steps, and add it to the scores."""
        self._run(order, START)
        size = self._n_nodes[0]
        nodes, values = self._finishing.nodes[:size], self._finishing.values[:, :size]
        if valuer is not None:
            valuer.revalue(order.output, nodes, values[0])
            self._run(order, VALUED)
        return FinishedTree(nodes.data.tobytes(), values.copy())

    def _run(self, order: Order, phase: int) -> None:
        board = self._team.board
        board[:] = self._boards[phase]

        def take_part(worker: int) -> None:
            while self._work(order, *self._arguments[worker]):
                pass

        self._threads.run(take_part, lambda: tickets.abandon(board), self._team.size)


def count_workers(features: Features, n_rows: int, threads: Threads) -> int:
    """Return how many threads a tree on these rows can keep busy."""
    return 1 if n_rows * len(features.columns) < _PARALLEL_FROM_CELLS else threads.size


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
        histogram_size=max(1, int(starts[-1])) * BIN_SIZE,
        spans=spans,
        most_spans=math.ceil((len(starts) - 1) / spans[0]),
        span_size=span_bins * BIN_SIZE,
        part_rows=max(_PART_ROWS, int(per_entry)),
    )


def _choose_limits(
    settings: Settings, random_cuts: bool, features: Features, binned: BinnedRows, layout: _Layout
) -> Limits:
    n_rows = binned.n_rows
    leaves = most_leaves(settings, n_rows)
    # Sparse rows are always summed into a slot, which may then as well be kept.
    rows_to_keep = math.ceil(_ROWS_PER_BIN_TO_KEEP * layout.most_bins) if binned.width else 1
    return Limits(
        depth=min(settings.max_depth or leaves, leaves),
        leaves=leaves,
        # A limit on leaves that cannot bind gives the same tree as whole levels, which are faster.
        best_first=leaves < most_leaves(settings.replace(max_leaf_nodes=None), n_rows),
        features_per_node=settings.features_per_node(len(features.columns)),
        random_cuts=random_cuts,
        rows_to_keep=rows_to_keep,
        rows_to_share=max(CHUNK_ROWS + 1, rows_to_keep) if binned.width else 1,
        slots_per_batch=max(2, max(_BATCH_BYTES, n_rows // 2) // (8 * layout.histogram_size)),
    )


def _count_slots(limits: Limits, n_rows: int, histogram_size: int) -> int:
    if n_rows < limits.rows_to_keep:
        return 0
    # Nodes that hold a slot share no rows; one more a batch may hold its parent's for a moment.
    wanted = min(n_rows // limits.rows_to_keep + BATCH_NODES, limits.leaves)
    if not limits.best_first:
        wanted = min(wanted, (limits.leaves + 1) // 2, (limits.depth - 1) * limits.slots_per_batch)
    return 2 + min(wanted, max(_LEAST_SLOTS, _POOL_BYTES // (8 * histogram_size)))


def _new_growth(limits: Limits, features: Features, most_spans: int, n_slots: int) -> Growth:
    n_nodes, n_features = 2 * limits.leaves - 1, len(features.columns)
    usable = np.zeros((MOST_SEARCHES, (len(features.group_starts) - 1) * LANES), np.int8)
    usable[:, :n_features] = 1
    return Growth(
        tree=GrowingTree(np.zeros(n_nodes, NODE), np.zeros(n_nodes, SPLIT)),
        limits=limits,
        counters=np.zeros(1, COUNTERS),
        queue=np.zeros(limits.leaves, np.int64),
        free_slots=np.zeros(n_slots, np.int64),
        batch=np.zeros(BATCH_NODES, np.int64),
        jobs=np.zeros(MOST_SEARCHES, np.int64),
        usable=usable,
        groups=features.groups,
        open_groups=np.empty((n_nodes, len(features.groups)), np.int64),
        candidates=np.zeros((MOST_SEARCHES, most_spans), SPLIT),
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
