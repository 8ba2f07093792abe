"""Turns a fit's settings into the rules and the buffers by which its trees grow.

Kernels never allocate, so all of a tree's state is allocated here, once for each fit. A new tree
parameter goes from `Settings` into `SplitRules` or `GrowthRules` in this file.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stagewise.data.binned import Features
from stagewise.data.weights import Weights
from stagewise.jit import Array
from stagewise.jit.vectors import LANES
from stagewise.losses import BaseLoss
from stagewise.params.settings import Settings
from stagewise.tree import grower
from stagewise.tree.grower import GrowerState, GrowthRules, HistogramPool
from stagewise.tree.leaf_values import FINISHED_NODE, LeafBuffers, LeafRefit
from stagewise.tree.nodes import BIN_SIZE, NODE, SPLIT, GrowingTree, LeafSums
from stagewise.tree.quantization import Quantizer
from stagewise.tree.splitting import MIN_HESSIAN, SplitRules

_MIN_SLOTS = 4


@dataclass(frozen=True)
class Method:
    """One way of turning a round's gradients and hessians into a tree."""

    least_squares_splits: bool
    """Whether splits fit the gradients by least squares, ignoring the hessians."""
    line_search: bool
    """Whether leaves are mean gradients times one searched step, instead of Newton steps."""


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
    """Whether each feature offers a random split instead of its best, as in Extra-Trees."""
    vector_leaves: bool
    """Whether one tree serves all outputs. It is split by a gradient sketch, as in SketchBoost."""
    symmetric: bool = False
    """Whether a level's nodes share one split. It takes no constraint or limit on leaves."""
    derivative_units: Array | float = 1.0
    """What `BaseLoss.rescaled` multiplies each output's derivatives by. Unlike the L2 penalty, the
    L1 penalty and `min_hessian_leaf` are given in the units from before that, as in XGBoost."""

    @property
    def max_nodes(self) -> int:
        return 2 * _max_leaves(self.settings, self.n_rows) - 1

    @cached_property
    def split_rules(self) -> SplitRules:
        settings, weights = self.settings, self.weights
        return SplitRules(
            l1=settings.l1_regularization / weights.unit,
            l2=settings.l2_regularization / weights.unit,
            min_samples_split=max(settings.min_samples_split, 2 * settings.min_samples_leaf),
            min_samples_leaf=float(settings.min_samples_leaf),
            min_hessian=0.0 if self._least_squares_splits else MIN_HESSIAN,
            min_hessian_leaf=settings.min_hessian_leaf / weights.unit,
            min_gain=settings.min_impurity_decrease * weights.total * settings.subsample,
            splits_without_gain=self._line_search,
            random_cuts=self.random_cuts,
        )

    @property
    def growth_rules(self) -> GrowthRules:
        settings = self.settings
        max_leaves = _max_leaves(settings, self.n_rows)
        n_sampled = settings.features_per_node(len(self.features.columns))
        return GrowthRules(
            max_depth=min(settings.max_depth or max_leaves, max_leaves),
            max_leaves=max_leaves,
            # A limit on leaves that cannot bind gives the same tree as batches, which are faster.
            leaf_wise=max_leaves < _max_leaves(settings.replace(max_leaf_nodes=None), self.n_rows),
            features_per_tree=settings.features_per_tree(len(self.features.columns)),
            features_per_node=0 if self.symmetric else n_sampled,
            random_cuts=self.random_cuts,
            features_per_level=n_sampled if self.symmetric else 0,
        )

    def new_quantizer(self, max_abs: Array) -> Quantizer:
        """Allocate the state of gradient quantization around the back end's `max_abs` array."""
        return Quantizer(
            max_abs=max_abs,
            totals=np.zeros(4, np.int64),
            scales=np.ones((2, 3)),
            total_weight=float(self.weights.total),
            are_counts=self.weights.are_counts,
            is_weighted=self.weights.values is not None,
            least_squares=(self._least_squares_splits, self._line_search),
        )

    def new_leaf_buffers(self) -> LeafBuffers:
        """Allocate the arrays in which a tree gets its values."""
        n_outputs, max_nodes = self.loss.n_outputs if self.vector_leaves else 1, self.max_nodes
        return LeafBuffers(
            nodes=np.zeros(max_nodes, FINISHED_NODE),
            values=np.zeros((n_outputs, max_nodes)),
            sums=LeafSums(
                derivatives=np.zeros((n_outputs, max_nodes, 2), np.int64),
                weights=np.zeros(0 if self.weights.values is None else max_nodes, np.int64),
                lock=np.zeros(1, np.int64),
            ),
            units=np.full(self.loss.n_outputs, self.derivative_units),
            l1=self.split_rules.l1,
            l2=self.split_rules.l2,
            # Splits see only the sketch's hessians, so one output's sum may be next to zero.
            min_hessian=MIN_HESSIAN if n_outputs > 1 else 0.0,
            shrinkage=1.0 if self._needs_refit else self.settings.learning_rate,
            is_subsampled=self.settings.subsample < 1,
            needs_refit=self._needs_refit,
        )

    def leaf_refit(
        self,
        fit_leaves: Callable[[int, Array, Array], Array],
        search_step: Callable[[int, Array], float] | None = None,
    ) -> LeafRefit | None:
        """Return what replaces the Newton steps, if anything does. It may call both functions."""
        if not self._needs_refit:
            return None
        return LeafRefit(
            learning_rate=self.settings.learning_rate,
            l1=self.split_rules.l1,
            l2=self.split_rules.l2,
            directions=self.features.directions,
            fit_leaves=fit_leaves if self.loss.refits_leaves and not self._line_search else None,
            search_step=search_step if self._line_search else None,
        )

    @property
    def _line_search(self) -> bool:
        return METHODS[self.settings.method].line_search

    @property
    def _least_squares_splits(self) -> bool:
        return METHODS[self.settings.method].least_squares_splits or self.loss.has_constant_hessian

    @property
    def _needs_refit(self) -> bool:
        return self._line_search or self.loss.refits_leaves or len(self.features.directions) > 0


def histogram_size(features: Features) -> int:
    """Return the length of a node's histogram over `features`."""
    return max(1, int(features.group_starts[-1])) * BIN_SIZE


def new_grower(config: TreeConfig, pool: HistogramPool, max_spans: int) -> GrowerState:
    """Allocate a grower, for a back end that searches a node's features in `max_spans` pieces."""
    rules, features, max_nodes = config.growth_rules, config.features, config.max_nodes
    pool = pool._replace(slots_per_batch=max(2, pool.slots_per_batch))
    usable = np.zeros((grower.MAX_SEARCHES, (len(features.group_starts) - 1) * LANES), np.int8)
    usable[:, : len(features.columns)] = 1
    return GrowerState(
        tree=GrowingTree(np.zeros(max_nodes, NODE), np.zeros(max_nodes, SPLIT)),
        rules=rules,
        pool=pool,
        counters=np.zeros(1, grower.COUNTERS),
        heap=np.zeros(rules.max_leaves, np.int64),
        free_slots=np.zeros(_count_slots(rules, pool, config.n_rows), np.int64),
        batch=np.zeros(grower.BATCH_NODES, np.int64),
        requests=np.zeros(grower.MAX_SEARCHES, np.int64),
        in_tree=np.ones(len(features.columns), np.int8),
        usable=usable,
        interactions=features.interactions,
        open_interactions=np.empty((max_nodes, len(features.interactions)), np.int64),
        candidates=np.zeros((grower.MAX_SEARCHES, max_spans), SPLIT),
    )


def _max_leaves(settings: Settings, n_rows: int) -> int:
    by_depth = 2 ** min(settings.max_depth or 32, 32)
    by_rows = max(1, n_rows // settings.min_samples_leaf)
    return min(by_depth, by_rows, settings.max_leaf_nodes or by_rows)


def _count_slots(rules: GrowthRules, pool: HistogramPool, n_rows: int) -> int:
    if rules.features_per_level:
        return 2 + 2 ** (rules.max_depth - 1)
    if n_rows < pool.min_rows_to_keep:
        return 0
    # Nodes that hold a slot share no rows, but each node of a batch may briefly hold its parent's.
    wanted = min(n_rows // pool.min_rows_to_keep + grower.BATCH_NODES, rules.max_leaves)
    if not rules.leaf_wise:
        by_depth = (rules.max_depth - 1) * pool.slots_per_batch
        wanted = min(wanted, (rules.max_leaves + 1) // 2, by_depth)
    return 2 + min(wanted, max(_MIN_SLOTS, pool.max_slots))
