"""Sets aside the memory in which a fit's trees grow, whatever holds the rows."""

from typing import NamedTuple

import numpy as np

from stagewise.data.binned import Features
from stagewise.jit.vectors import LANES
from stagewise.tree.config import TreeConfig, most_leaves
from stagewise.tree.grower import BATCH_NODES, COUNTERS, MOST_SEARCHES, Growth, Limits
from stagewise.tree.nodes import BIN_SIZE, NODE, SPLIT, GrowingTree

_LEAST_SLOTS = 4


class Keeping(NamedTuple):
    """Which nodes' histograms an engine keeps in slots, as in `Limits`. No tree depends on it."""

    rows_to_keep: int
    rows_to_share: int
    slots_per_batch: int
    most_slots: int


def histogram_size(features: Features) -> int:
    """Return how many numbers a node's histogram has."""
    return max(1, int(features.group_starts[-1])) * BIN_SIZE


def new_growth(config: TreeConfig, keeping: Keeping, most_spans: int) -> Growth:
    """Allocate a tree's state, for searches that each offer up to `most_spans` candidates."""
    limits, features = _choose_limits(config, keeping), config.features
    n_slots = _count_slots(limits, config.n_rows, keeping.most_slots)
    n_nodes, n_features = config.most_nodes, len(features.columns)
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


def _choose_limits(config: TreeConfig, keeping: Keeping) -> Limits:
    settings, n_rows = config.settings, config.n_rows
    leaves = most_leaves(settings, n_rows)
    return Limits(
        depth=min(settings.max_depth or leaves, leaves),
        leaves=leaves,
        # A limit on leaves that cannot bind gives the same tree as whole levels, which are faster.
        best_first=leaves < most_leaves(settings.replace(max_leaf_nodes=None), n_rows),
        features_per_node=settings.features_per_node(len(config.features.columns)),
        random_cuts=config.random_cuts,
        rows_to_keep=keeping.rows_to_keep,
        rows_to_share=keeping.rows_to_share,
        slots_per_batch=max(2, keeping.slots_per_batch),
    )


def _count_slots(limits: Limits, n_rows: int, most_slots: int) -> int:
    if n_rows < limits.rows_to_keep:
        return 0
    # Nodes that hold a slot share no rows; one more a batch may hold its parent's for a moment.
    wanted = min(n_rows // limits.rows_to_keep + BATCH_NODES, limits.leaves)
    if not limits.best_first:
        wanted = min(wanted, (limits.leaves + 1) // 2, (limits.depth - 1) * limits.slots_per_batch)
    return 2 + min(wanted, max(_LEAST_SLOTS, most_slots))
