"""Sets aside the memory in which a fit's trees grow, and runs the threads that grow them."""

import math

import numpy as np

from stagewise.backends.cpu.histograms import (
    CHUNK_ROWS,
    SLAB_GROUPS,
    Rows,
    new_chunk,
)
from stagewise.backends.cpu.ranking import new_ranking
from stagewise.backends.records import BIN_SIZE, NODE, SPLIT, GrowingTree
from stagewise.data.binned import Features
from stagewise.jit import Array, tickets
from stagewise.jit.vectors import LANES, aligned_zeros
from stagewise.params.settings import Settings
from stagewise.threads import Threads
from stagewise.training import tasks
from stagewise.training.growth import BATCH_NODES, COUNTERS, MOST_SEARCHES, Growth, Limits
from stagewise.training.splits import SplitRules
from stagewise.training.team import START, work

_ROWS_PER_BIN_TO_KEEP = 2.5
_BATCH_BYTES, _POOL_BYTES = 2**19, 2**28
_PARALLEL_FROM_CELLS = 20_000


def most_leaves(settings: Settings, n_rows: int) -> int:
    """Return the most leaves that a tree on these rows can have."""
    by_depth = 2 ** min(settings.max_depth or 32, 32)
    by_rows = max(1, n_rows // settings.min_samples_leaf)
    return min(by_depth, by_rows, settings.max_leaf_nodes or by_rows)


class Grower:
    """Grows one tree after another in the same memory."""

    def __init__(
        self, features: Features, settings: Settings, n_rows: int, threads: Threads, spares: Array
    ) -> None:
        self._features, self._threads = features, threads
        starts, n_features = features.group_starts, len(features.columns)
        n_groups, most_bins = len(starts) - 1, int(np.diff(starts).max(initial=1))
        histogram_size = max(1, int(starts[-1])) * BIN_SIZE
        limits = _choose_limits(settings, n_rows, n_features, most_bins, 8 * histogram_size)
        n_slots = _count_slots(limits, n_rows, 8 * histogram_size)
        n_nodes = 2 * limits.leaves - 1
        usable = np.zeros((MOST_SEARCHES, n_groups * LANES), np.int8)
        usable[:, :n_features] = 1
        self.tree = GrowingTree(np.zeros(n_nodes, NODE), np.zeros(n_nodes, SPLIT))
        self._slots = np.arange(n_slots, dtype=np.int64)[::-1]
        self._growth = Growth(
            tree=self.tree,
            limits=limits,
            counters=np.zeros(1, COUNTERS),
            queue=np.zeros(limits.leaves, np.int64),
            free_slots=self._slots.copy(),
            batch=np.zeros(BATCH_NODES, np.int64),
            jobs=np.zeros(MOST_SEARCHES, np.int64),
            usable=usable,
            candidates=np.zeros((MOST_SEARCHES, n_groups), SPLIT),
        )
        size = threads.size if n_rows * n_features >= _PARALLEL_FROM_CELLS else 1
        self._board = tickets.new_board(size, START)
        histograms = aligned_zeros(n_slots * histogram_size, np.float64)
        self._team = tasks.Team(
            size=size,
            board=self._board.copy(),
            histograms=histograms.reshape(n_slots, histogram_size),
            plan=np.zeros(1, tasks.PLAN),
            turns=np.zeros((MOST_SEARCHES, n_groups), np.int64),
        )
        own_bins = most_bins * (SLAB_GROUPS if most_bins <= 256 else 1)  # The longest span's.
        self._scratches = [
            tasks.Scratch(
                worker,
                new_chunk(),
                new_ranking(most_bins),
                aligned_zeros(own_bins * BIN_SIZE, np.float64),
                spare,
            )
            for worker, spare in enumerate(spares[:size])
        ]

    def grow(self, rows: Rows, count: int, rules: SplitRules, key: int) -> int:
        """Grow `self.tree` from a root of `count` rows, and return its number of nodes."""
        growth, team = self._growth, self._team
        self.tree.nodes[0] = (0.0, 0.0, count, key, 0, 0, -1, True, False)
        if count < rules.rows_to_split or not len(self._features.columns):
            return 1
        growth.counters[0] = (1, 0, len(self._slots), 0, 0)
        growth.free_slots[:] = self._slots
        team.board[:] = self._board

        def take_part(worker: int) -> None:
            while work(rows, growth, rules, self._features, team, self._scratches[worker]):
                pass

        self._threads.run(take_part, lambda: tickets.abandon(team.board), team.size)
        return int(growth.counters[0]["nodes"])


def _choose_limits(
    settings: Settings, n_rows: int, n_features: int, most_bins: int, histogram_bytes: int
) -> Limits:
    leaves = most_leaves(settings, n_rows)
    rows_to_keep = math.ceil(_ROWS_PER_BIN_TO_KEEP * most_bins)
    return Limits(
        depth=min(settings.max_depth or leaves, leaves),
        leaves=leaves,
        # A limit on leaves that cannot bind gives the same tree as whole levels, which are faster.
        best_first=leaves < most_leaves(settings.replace(max_leaf_nodes=None), n_rows),
        features_per_node=settings.features_per_node(n_features),
        rows_to_keep=rows_to_keep,
        rows_to_share=max(CHUNK_ROWS + 1, rows_to_keep),
        slots_per_batch=max(2, max(_BATCH_BYTES, n_rows // 2) // histogram_bytes),
    )


def _count_slots(limits: Limits, n_rows: int, histogram_bytes: int) -> int:
    if n_rows < limits.rows_to_keep:
        return 0
    # Nodes that hold a slot share no rows; one more a batch may hold its parent's for a moment.
    wanted = min(n_rows // limits.rows_to_keep + BATCH_NODES, limits.leaves)
    if not limits.best_first:
        wanted = min(wanted, (limits.leaves + 1) // 2, (limits.depth - 1) * limits.slots_per_batch)
    return 2 + min(wanted, max(2, _POOL_BYTES // histogram_bytes))
