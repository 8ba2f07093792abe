"""All that decides how a model's trees grow, apart from the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stagewise.data.binned import Features
from stagewise.data.weights import Weights
from stagewise.jit import Array
from stagewise.jit.vectors import LANES
from stagewise.losses import BaseLoss
from stagewise.params.settings import Settings
from stagewise.tree.grower import BATCH_NODES, COUNTERS, MAX_SEARCHES, GrowerState, Limits
from stagewise.tree.leaf_refit import Valuer
from stagewise.tree.leaf_values import LeafBuffers, new_finishing
from stagewise.tree.nodes import BIN_SIZE, NODE, SPLIT, GrowingTree
from stagewise.tree.quantization import Quantizer
from stagewise.tree.splitting import LEAST_CURVATURE, SplitRules


@dataclass(frozen=True)
class Method:
    """One way of turning a round's derivatives into a tree."""

    least_squares_splits: bool
    """Whether splits fit the gradients by least squares, ignoring the loss's curvature."""
    line_search: bool
    """Whether leaves are mean gradients under one searched step, or each its own Newton step."""


METHODS = {
    "newton": Method(least_squares_splits=False, line_search=False),
    "friedman": Method(least_squares_splits=True, line_search=False),
    "line_search": Method(least_squares_splits=True, line_search=True),
}


@dataclass(frozen=True)
class TreeConfig:
    """All that decides how a model's trees grow, apart from the rows."""

    n_rows: int
    weights: Weights
    loss: BaseLoss
    settings: Settings
    features: Features
    random_cuts: bool
    vector_leaves: bool

    @property
    def max_nodes(self) -> int:
        return 2 * most_leaves(self.settings, self.n_rows) - 1

    @property
    def line_search(self) -> bool:
        return METHODS[self.settings.method].line_search

    @property
    def least_squares(self) -> tuple[bool, bool]:
        """Whether every hessian counts as one: for splits, and for leaves."""
        for_splits = METHODS[self.settings.method].least_squares_splits
        return for_splits or self.loss.has_constant_hessian, self.line_search

    @cached_property
    def rules(self) -> SplitRules:
        settings, weights = self.settings, self.weights
        return SplitRules(
            l2=settings.l2_regularization / weights.unit,
            rows_to_split=max(settings.min_samples_split, 2 * settings.min_samples_leaf),
            least_rows=float(settings.min_samples_leaf),
            least_hessian=0.0 if self.least_squares[0] else LEAST_CURVATURE,
            least_gain=settings.min_impurity_decrease * weights.total * settings.subsample,
            splits_without_gain=self.line_search,
            random_cuts=self.random_cuts,
        )

    def valuer(
        self,
        fit_leaves: Callable[[int, Array, Array], Array],
        search_step: Callable[[int, Array], float] | None = None,
    ) -> Valuer | None:
        """Return what replaces the Newton steps, if anything does, given the ways to ask rows."""
        if not self._awaits_values:
            return None
        refits = self.loss.refits_leaves and not self.line_search
        asking = fit_leaves if refits else None, search_step if self.line_search else None
        return Valuer(self.settings.learning_rate, self.rules.l2, self.features.directions, *asking)

    def new_quantizer(self, max_abs: Array) -> Quantizer:
        """Allocate the state of gradient quantization around the rows' `max_abs` array."""
        return Quantizer(
            max_abs=max_abs,
            totals=np.zeros(4, np.int64),
            scales=np.ones((2, 3)),
            total_weight=float(self.weights.total),
            are_counts=self.weights.are_counts,
            is_weighted=self.weights.values is not None,
            least_squares=self.least_squares,
        )

    def new_leaf_buffers(self) -> LeafBuffers:
        """Allocate room for the leaves."""
        shape = self.loss.n_outputs if self.vector_leaves else 1, self.max_nodes
        return new_finishing(self.settings, self.weights, self._awaits_values, *shape)

    @property
    def _awaits_values(self) -> bool:
        return self.line_search or self.loss.refits_leaves or len(self.features.directions) > 0


def most_leaves(settings: Settings, n_rows: int) -> int:
    """Return the most leaves that a tree on these rows can have."""
    by_depth = 2 ** min(settings.max_depth or 32, 32)
    by_rows = max(1, n_rows // settings.min_samples_leaf)
    return min(by_depth, by_rows, settings.max_leaf_nodes or by_rows)


_LEAST_SLOTS = 4


class HistogramPool(NamedTuple):
    """Which nodes' histograms an engine keeps in slots, as in `Limits`. No tree depends on it."""

    min_rows_to_keep: int
    min_rows_to_share: int
    slots_per_batch: int
    max_slots: int


def histogram_size(features: Features) -> int:
    """Return how many numbers a node's histogram has."""
    return max(1, int(features.group_starts[-1])) * BIN_SIZE


def new_grower(config: TreeConfig, keeping: HistogramPool, max_spans: int) -> GrowerState:
    """Allocate a tree's state, for searches that each offer up to `max_spans` candidates."""
    limits, features = _choose_limits(config, keeping), config.features
    n_slots = _count_slots(limits, config.n_rows, keeping.max_slots)
    n_nodes, n_features = config.max_nodes, len(features.columns)
    usable = np.zeros((MAX_SEARCHES, (len(features.group_starts) - 1) * LANES), np.int8)
    usable[:, :n_features] = 1
    return GrowerState(
        tree=GrowingTree(np.zeros(n_nodes, NODE), np.zeros(n_nodes, SPLIT)),
        limits=limits,
        counters=np.zeros(1, COUNTERS),
        queue=np.zeros(limits.leaves, np.int64),
        free_slots=np.zeros(n_slots, np.int64),
        batch=np.zeros(BATCH_NODES, np.int64),
        requests=np.zeros(MAX_SEARCHES, np.int64),
        usable=usable,
        groups=features.groups,
        open_groups=np.empty((n_nodes, len(features.groups)), np.int64),
        candidates=np.zeros((MAX_SEARCHES, max_spans), SPLIT),
    )


def _choose_limits(config: TreeConfig, keeping: HistogramPool) -> Limits:
    settings, n_rows = config.settings, config.n_rows
    leaves = most_leaves(settings, n_rows)
    return Limits(
        depth=min(settings.max_depth or leaves, leaves),
        leaves=leaves,
        # A limit on leaves that cannot bind gives the same tree as whole levels, which are faster.
        best_first=leaves < most_leaves(settings.replace(max_leaf_nodes=None), n_rows),
        features_per_node=settings.features_per_node(len(config.features.columns)),
        random_cuts=config.random_cuts,
        min_rows_to_keep=keeping.min_rows_to_keep,
        min_rows_to_share=keeping.min_rows_to_share,
        slots_per_batch=max(2, keeping.slots_per_batch),
    )


def _count_slots(limits: Limits, n_rows: int, max_slots: int) -> int:
    if n_rows < limits.min_rows_to_keep:
        return 0
    # Nodes that hold a slot share no rows; one more a batch may hold its parent's for a moment.
    wanted = min(n_rows // limits.min_rows_to_keep + BATCH_NODES, limits.leaves)
    if not limits.best_first:
        wanted = min(wanted, (limits.leaves + 1) // 2, (limits.depth - 1) * limits.slots_per_batch)
    return 2 + min(wanted, max(_LEAST_SLOTS, max_slots))
