"""Gives a grown tree its leaf values, and turns trees in terms of bins into the model's forest.

A leaf's value is the Newton step `-G / (H + l2)`, times the learning rate, where an L1 penalty
first moves `G` towards zero. `LeafRefit` replaces those steps where the loss, the method or a
monotonic constraint asks for more.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stagewise.data.binned import Features
from stagewise.data.binning import ColumnBins
from stagewise.jit import Array, Record, by_reference, inline, kernel, routine
from stagewise.jit.vectors import lane, repeat
from stagewise.model.forest import Forest
from stagewise.tree.nodes import GrowingTree, LeafSums, Scales
from stagewise.tree.quantization import WEIGHT_SCALE
from stagewise.tree.splitting import soft_threshold

_INTEGERS = [
    (name, "i4") for name in ("grown", "left", "feature", "below", "above", "last_left", "rows")
]
FINISHED_NODE = np.dtype(
    [("gain", "f8"), ("weight", "f8"), *_INTEGERS, ("left_levels", "u4"), ("missing_left", "?")],
    align=True,
)
"""Fields are as in `NODE` and `SPLIT`. `grown` is the node's index in the `GrowingTree`."""


@by_reference
class LeafBuffers(NamedTuple):
    """The arrays in which a grown tree gets its values, and the parameters of its Newton steps."""

    nodes: Array
    """(max_nodes,) of `FINISHED_NODE`, in breadth-first order."""
    values: Array
    """(n_tree_outputs, max_nodes), in the order of growth."""
    sums: LeafSums
    units: Array
    """(n_outputs,): `TreeConfig.derivative_units`."""
    l1: float
    l2: float
    min_hessian: float
    shrinkage: float
    is_subsampled: bool
    needs_refit: bool
    """Whether a `LeafRefit` replaces the values before they are added to the scores."""


class FinishedTree(NamedTuple):
    """A copy of `LeafBuffers.nodes` and `values`: a tree whose splits still name bins."""

    nodes: bytes
    values: Array


def copy_tree(buffers: LeafBuffers, n_nodes: int) -> FinishedTree:
    """Copy the tree of `n_nodes` nodes out of `buffers`, which the next tree overwrites."""
    return FinishedTree(buffers.nodes[:n_nodes].data.tobytes(), buffers.values[:, :n_nodes].copy())


@routine
def finish_tree(
    tree: GrowingTree,
    n_nodes: int,
    first_output: int,
    buffers: LeafBuffers,
    split_scales: Scales,
    leaf_scales: Scales,
) -> None:
    """Fill `buffers.nodes` and `buffers.values` from `tree` and `buffers.sums`. Zero the sums."""
    nodes, weights, n_listed = buffers.nodes, buffers.sums.weights, 1
    gain_unit = split_scales.hessian / split_scales.gradient / split_scales.gradient
    nodes[0].grown = 0
    for index in range(n_nodes):  # Breadth first, so the order does not depend on batches.
        left = tree.nodes[nodes[index].grown].left
        nodes[index].left = n_listed if left else 0
        if left:
            nodes[n_listed].grown, nodes[n_listed + 1].grown = left, left + 1
            n_listed += 2
    for index in range(n_nodes - 1, -1, -1):  # Children before their parents.
        node, grown = nodes[index], nodes[index].grown
        node.rows = node.weight = tree.nodes[grown].count
        if len(weights):
            node.weight, weights[grown] = weights[grown] / WEIGHT_SCALE, 0
        node.gain, node.missing_left, node.left_levels = 0.0, False, 0
        if node.left:
            split, left, right = tree.splits[grown], nodes[node.left], nodes[node.left + 1]
            node.weight = left.weight + right.weight
            # With subsampling, the unsampled rows have already followed the larger count.
            if not buffers.is_subsampled:
                _route_unseen(split, left.weight >= right.weight)
            node.feature, node.gain = split.feature, split.gain * gain_unit
            node.below, node.above, node.last_left = split.below, split.above, split.last_left
            node.missing_left, node.left_levels = split.missing_left, split.left_levels
    for output in range(len(buffers.values)):
        sums, l1 = (
            buffers.sums.derivatives[output],
            buffers.l1 * buffers.units[first_output + output],
        )
        for grown in range(n_nodes - 1, -1, -1):
            left = tree.nodes[grown].left
            for field in range(2 if left else 0):
                sums[grown, field] = sums[left, field] + sums[left + 1, field]
            hessian = max(sums[grown, 1] / leaf_scales.hessian + buffers.l2, buffers.min_hessian)
            descent = repeat(-sums[grown, 0] / leaf_scales.gradient)
            step = lane(soft_threshold(descent, l1), 0) / hessian if hessian else 0.0
            buffers.values[output, grown] = step * buffers.shrinkage
        for grown in range(n_nodes):
            sums[grown, 0] = sums[grown, 1] = 0


@inline
def _route_unseen(split: Record, left_is_heavier: bool) -> None:
    """Send missing values and levels that the node never saw to its heavier child."""
    if not split.saw_missing:
        split.missing_left = left_is_heavier
    if split.left_levels:
        split.left_levels &= split.seen_levels
        split.left_levels |= ~split.seen_levels * left_is_heavier


@dataclass(frozen=True)
class LeafRefit:
    """Replaces Newton steps by the loss's best leaf values or a line search, as Friedman did."""

    learning_rate: float
    l1: float
    l2: float
    directions: Array
    """`Features.directions`."""
    fit_leaves: Callable[[int, Array, Array], Array] | None
    """Like `ScoredRows.fit_leaves`, if the loss refits leaves."""
    search_step: Callable[[int, Array], float] | None
    """Like `ScoredRows.search_step`, if the method has a line search."""

    def apply(self, buffers: LeafBuffers, n_nodes: int, output: int) -> None:
        """Replace the values of the tree in `buffers`, whose first `output` is given."""
        for number, values in enumerate(buffers.values, output):
            self._replace(buffers.nodes[:n_nodes], values[:n_nodes], number)

    def _replace(self, nodes: Array, values: Array, output: int) -> None:
        if self.fit_leaves is not None:
            values[:] = self.fit_leaves(output, values, self._shares_left(nodes, values))
            _average_children(nodes, values)
        # Only scaling comes after this, so the order holds whatever the loss and the method.
        if len(self.directions):
            _enforce_monotonic(nodes, self.directions, values, np.empty((len(nodes), 2)))
        step = 1.0 if self.search_step is None else self.search_step(output, values)
        values *= step * self.learning_rate

    def _shares_left(self, nodes: Array, steps: Array) -> Array:
        """Return the share of each node's step that the penalties leave, if hessians are one."""
        shares, weights = np.ones(len(nodes)), np.empty(len(nodes))
        weights[nodes["grown"]] = nodes["weight"]
        if self.l2:
            shares *= weights / (weights + self.l2)
        if self.l1:
            beyond = np.abs(steps) * (weights + self.l2)
            shares *= beyond / (beyond + self.l1)
        return shares


@kernel
def _average_children(nodes: Array, values: Array) -> None:
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        if node.left:
            left, right = nodes[node.left], nodes[node.left + 1]
            share = left.weight / node.weight if node.weight else 0.5
            values[node.grown] = share * values[left.grown] + (1 - share) * values[right.grown]


@kernel
def _enforce_monotonic(nodes: Array, directions: Array, values: Array, bounds: Array) -> None:
    """Clip `values` so that none on one side of a monotonic split passes any on the other."""
    bounds[0, 0], bounds[0, 1] = -np.inf, np.inf
    for index in range(len(nodes)):
        node, lower, upper = nodes[index], bounds[index, 0], bounds[index, 1]
        values[node.grown] = min(max(values[node.grown], lower), upper)
        if not node.left:
            continue
        for child in range(node.left, node.left + 2):
            bounds[child, 0], bounds[child, 1] = lower, upper
        direction = directions[node.feature] if node.last_left else 0.0
        if direction:
            low, high = node.left + (direction < 0), node.left + (direction > 0)
            below = min(max(values[nodes[low].grown], lower), upper)
            above = min(max(values[nodes[high].grown], lower), upper)
            middle = below / 2 + above / 2 if below <= above else values[node.grown]
            bounds[low, 1] = bounds[high, 0] = min(max(middle, lower), upper)


def assemble_forest(
    trees: list[FinishedTree],
    intercept: Array,
    bins: list[ColumnBins],
    features: Features,
    weight_unit: float,
) -> Forest:
    """Join `trees`, and restate their splits in terms of the table's columns and thresholds."""
    nodes = np.frombuffer(b"".join(tree.nodes for tree in trees), FINISHED_NODE)
    columns, cuts = np.full(len(nodes), -1, np.int32), np.zeros(len(nodes), np.int32)
    splits = np.flatnonzero(nodes["left"])
    columns[splits] = features.columns[nodes["feature"][splits]]
    thresholds = [found.thresholds if found.unordered else found.thresholds[:0] for found in bins]
    # The other splits are categorical, or separate missing values from the rest.
    by_value = splits[(nodes["last_left"][splits] > 0) & (nodes["left_levels"][splits] == 0)]
    by_value = by_value[np.argsort(columns[by_value], kind="stable")]
    used, firsts = np.unique(columns[by_value], return_index=True)
    for column, indices in zip(used, np.split(by_value, firsts)[1:], strict=True):
        sides = (nodes[field][indices] for field in ("last_left", "below", "above"))
        values = bins[column].split_thresholds(*sides)
        thresholds[column], ranks = np.unique(values, return_inverse=True)
        cuts[indices] = ranks + 1
    sizes = [tree.values.shape[1] for tree in trees]
    starts = np.cumsum([0, *sizes], dtype=np.int64)
    places = nodes["grown"] + np.repeat(starts[:-1], sizes)
    values = np.hstack([tree.values for tree in trees]).T[places]
    per_round = len(intercept) // values.shape[1]
    return Forest(
        intercept=intercept,
        thresholds=tuple(thresholds),
        round_starts=np.arange(0, len(trees) + 1, per_round, dtype=np.int64),
        tree_starts=starts,
        left=nodes["left"].copy(),
        column=columns,
        cut=cuts,
        missing_left=nodes["missing_left"].copy(),
        left_levels=nodes["left_levels"].copy(),
        value=values.ravel() if values.shape[1] == 1 else values,
        gain=nodes["gain"] * weight_unit,
        rows=nodes["rows"].copy(),
        weight=nodes["weight"] * weight_unit,
    )
