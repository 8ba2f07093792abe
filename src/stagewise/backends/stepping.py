"""The base of back ends whose rows are elsewhere, and are asked once for each batch of nodes.

It takes the same steps as `cpu/tree_loop.py`, but from Python, since each step is a message to
other machines or a kernel launch on a device.
"""

from abc import abstractmethod
from functools import partial

import numpy as np

from stagewise.backends.base import Backend
from stagewise.data.binned import Features
from stagewise.jit import Array, kernel, specialise
from stagewise.losses import BaseLoss
from stagewise.losses.groups import SpreadGroups
from stagewise.losses.robust import RobustLoss
from stagewise.params.settings import Settings
from stagewise.tree.config import METHODS, TreeConfig, histogram_size, new_grower
from stagewise.tree.grower import (
    BATCH_NODES,
    GrowerState,
    HistogramPool,
    next_batch,
    queue_splits,
    start_tree,
)
from stagewise.tree.leaf_values import FinishedTree, LeafBuffers, copy_tree, finish_tree
from stagewise.tree.nodes import TreeSpec
from stagewise.tree.quantization import Quantizer, choose_scales, read_scales
from stagewise.tree.splitting import SplitRules, scale_rules


def require_steppable(loss: BaseLoss, loss_name: str, settings: Settings, place: str) -> None:
    """Refuse a fit that needs more than sums of rows. `place` says where, for the message."""
    if not loss.is_distributable:
        raise ValueError(
            f"loss={loss_name!r} cannot be trained {place}, since it needs more than sums of rows."
        )
    if METHODS[settings.method].line_search:
        raise ValueError(
            f"method={settings.method!r} cannot be trained {place}. Use 'newton' or 'friedman'."
        )


class SteppedBackend(Backend):
    """A back end whose subclass fills `quantizer`, `grower` and `leaf_buffers` in four steps.

    The subclass's `compute_gradients` must set `quantizer.max_abs`. Every node that is searched has
    a slot in the histogram pool. The fit must have passed `require_steppable`.
    """

    def __init__(self, config: TreeConfig, n_spans: int, pool_bytes: int) -> None:
        """Expect `n_spans` candidate splits for each node, and `pool_bytes` of histograms."""
        loss, features = config.loss, config.features
        pool = HistogramPool(
            min_rows_to_keep=1,
            min_rows_to_share=1,
            slots_per_batch=BATCH_NODES + 2,
            max_slots=pool_bytes // (8 * histogram_size(features)),
        )
        n_gradients = loss.n_outputs + config.vector_leaves
        self.grower = new_grower(config, pool, n_spans)
        self.quantizer = config.new_quantizer(np.zeros((1, n_gradients, 2)))
        self.leaf_buffers = config.new_leaf_buffers()
        self._config = config
        state = self.grower, self.quantizer, config.split_rules, features, self.leaf_buffers
        self._step = partial(specialise(_step, *state, TreeSpec(0, 0, 0, 0), True), *state)

    @abstractmethod
    def init_root(self, spec: TreeSpec) -> None:
        """Subsample the rows into the root, and add all the rows to `quantizer.totals`."""

    @abstractmethod
    def search(self, spec: TreeSpec) -> None:
        """Partition the rows of `grower.batch`, and fill `grower.candidates` for its `requests`.

        Also set the root's gradient and hessian when the root is searched.
        """

    @abstractmethod
    def sum_leaves(self, spec: TreeSpec, n_nodes: int) -> None:
        """Find each row's leaf in the tree of `n_nodes` nodes, and fill `leaf_buffers.sums`."""

    @abstractmethod
    def add_tree(self, spec: TreeSpec, n_nodes: int) -> None:
        """Add `leaf_buffers.values` to the scores. The held-out rows follow the splits only now."""

    @abstractmethod
    def group_residuals(self, output: int, n_nodes: int) -> SpreadGroups:
        """Return the sampled rows' residuals by node, after `sum_leaves`, for a robust loss."""

    def fit_tree(self, spec: TreeSpec) -> FinishedTree:
        self.init_root(spec)
        has_requests = self._step(spec, True)
        while has_requests:
            self.search(spec)
            has_requests = self._step(spec, False)
        n_nodes = int(self.grower.counters["nodes"][0])
        self.sum_leaves(spec, n_nodes)
        self._step(spec, False)
        # Kept, it would make a cycle that holds the rows until garbage is collected.
        if (refit := self._config.leaf_refit(self._fit_leaves)) is not None:
            refit.apply(self.leaf_buffers, n_nodes, spec.output)
        self.add_tree(spec, n_nodes)
        return copy_tree(self.leaf_buffers, n_nodes)

    def _fit_leaves(self, output: int, steps: Array, shares: Array) -> Array:
        if isinstance(loss := self._config.loss.part(output), RobustLoss):
            return loss.centres(self.group_residuals(output, len(steps))) * shares
        return loss.leaf_values(steps)


@kernel
def _step(
    grower: GrowerState,
    quantizer: Quantizer,
    rules: SplitRules,
    features: Features,
    leaf_buffers: LeafBuffers,
    spec: TreeSpec,
    is_first: bool,
) -> bool:
    """Start, grow or finish the tree from the last sums. Say whether there are nodes to search."""
    counters, n_features = grower.counters[0], len(features.columns)
    if is_first:
        n_rows = choose_scales(quantizer, spec.gradient_index, spec.output)
        start_tree(grower, n_rows, spec.column_key, n_features, rules)
    elif counters.requests:
        unit = leaf_buffers.units[spec.output]
        scaled_rules = scale_rules(rules, read_scales(quantizer, False)[0], unit)
        queue_splits(grower, grower.candidates.shape[1], scaled_rules, features)
        next_batch(grower, n_features, rules.min_samples_split)
    else:
        scales, leaf_scales = read_scales(quantizer, False)[0], read_scales(quantizer, True)[0]
        finish_tree(grower.tree, counters.nodes, spec.output, leaf_buffers, scales, leaf_scales)
    return counters.requests > 0
