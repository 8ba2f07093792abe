"""The loop over one tree for rows that are elsewhere, which are asked once for each batch of nodes.

It takes the same steps as `team.work`, but from Python, since each is a message or a launch.
"""

from abc import abstractmethod

import numpy as np

from stagewise.backends.base import Backend
from stagewise.data.binned import Features
from stagewise.jit import kernel, specialise
from stagewise.losses import BaseLoss
from stagewise.params.settings import Settings
from stagewise.tree.config import METHODS, HistogramPool, TreeConfig, histogram_size, new_grower
from stagewise.tree.grower import BATCH_NODES, GrowerState, next_batch, plant_root, queue_splits
from stagewise.tree.leaf_values import FinishedTree, LeafBuffers, copy_finished, finish_tree
from stagewise.tree.nodes import TreeSpec
from stagewise.tree.quantization import Quantizer, choose_scales, read_scales
from stagewise.tree.splitting import SplitRules, scale_rules


def require_steppable(loss: BaseLoss, loss_name: str, settings: Settings, place: str) -> None:
    """Refuse a fit that needs all of a leaf's rows together, which cannot be had in some place."""
    if not loss.is_rowwise or loss.refit_needs_rows or "newton" not in loss.methods:
        raise ValueError(
            f"loss={loss_name!r} cannot be trained {place}, since it needs more than sums of rows."
        )
    if METHODS[settings.method].line_search:
        raise ValueError(
            f"method={settings.method!r} cannot be trained {place}. Use 'newton' or 'friedman'."
        )


class SteppedBackend(Backend):
    """An engine whose subclass answers four requests a tree, by filling in the state kept here.

    Every node that is searched has a slot. `differentiate` must set `quantizer.max_abs`. The fit
    must have passed `require_steppable`.
    """

    def __init__(self, config: TreeConfig, n_spans: int, pool_bytes: int) -> None:
        """Expect `n_spans` candidates from each search, and keep so many bytes of histograms."""
        features = config.features
        max_slots = pool_bytes // (8 * histogram_size(features))
        self.grower = new_grower(config, HistogramPool(1, 1, BATCH_NODES + 2, max_slots), n_spans)
        max_abs = np.zeros((1, config.loss.n_outputs + config.vector_leaves, 2))
        self.quantizer = config.new_quantizer(max_abs)
        loss, self.leaf_buffers = config.loss, config.new_leaf_buffers()
        self._valuer = config.valuer(lambda output, steps, kept: loss.leaf_values(steps))
        self._state = self.grower, self.quantizer, config.rules, features, self.leaf_buffers
        self._step = specialise(_step, TreeSpec(0, 0, 0, 0), True, *self._state)

    @abstractmethod
    def init_root(self, order: TreeSpec) -> None:
        """Sample the rows into the root, and add them all to `quantizer.totals`."""

    @abstractmethod
    def search(self, order: TreeSpec) -> None:
        """Split the rows of `grower.batch`, and fill `grower.candidates` for `grower.requests`.

        The root also gets its gradient and hessian.
        """

    @abstractmethod
    def sum_leaves(self, order: TreeSpec, size: int) -> None:
        """Label the rows by a tree of `size` nodes, and fill `leaf_buffers.sums`."""

    @abstractmethod
    def add_tree(self, order: TreeSpec, size: int) -> None:
        """Add `leaf_buffers.values` to the scores. The held-out rows follow the splits only now."""

    def fit_tree(self, order: TreeSpec) -> FinishedTree:
        self.init_root(order)
        has_jobs = self._step(order, True, *self._state)
        while has_jobs:
            self.search(order)
            has_jobs = self._step(order, False, *self._state)
        size, leaf_buffers = int(self.grower.counters["nodes"][0]), self.leaf_buffers
        self.sum_leaves(order, size)
        self._step(order, False, *self._state)
        if self._valuer is not None:
            self._valuer.revalue(
                order.output, leaf_buffers.nodes[:size], leaf_buffers.values[0, :size]
            )
        self.add_tree(order, size)
        return copy_finished(leaf_buffers, size)


@kernel
def _step(
    order: TreeSpec,
    is_first: bool,
    grower: GrowerState,
    quantizer: Quantizer,
    rules: SplitRules,
    features: Features,
    leaf_buffers: LeafBuffers,
) -> bool:
    """Take in the last answer, and say whether there are nodes to search."""
    counters, n_features = grower.counters[0], len(features.columns)
    if is_first:
        count = choose_scales(quantizer, order.gradient_index, order.output)
        plant_root(grower, count, order.column_key, n_features, rules)
    elif counters.requests:
        scaled = scale_rules(rules, read_scales(quantizer, False)[0])
        queue_splits(grower, grower.candidates.shape[1], scaled, features)
        next_batch(grower, n_features, rules.rows_to_split)
    else:
        scales = read_scales(quantizer, False)[0], read_scales(quantizer, True)[0]
        finish_tree(grower.tree, counters.nodes, leaf_buffers, *scales)
    return counters.requests > 0
