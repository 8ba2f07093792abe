"""Turns grown trees, which speak of bins and rounded sums, into the model's."""

from typing import NamedTuple

import numpy as np

from stagewise.data.binned import Features
from stagewise.data.binning import ColumnBins
from stagewise.data.weights import Weights
from stagewise.jit import Array, Record, inline, routine
from stagewise.model.forest import Forest
from stagewise.params.settings import Settings
from stagewise.tree.nodes import GrowingTree, LeafSums, Scales
from stagewise.tree.quantization import WEIGHT_SCALE
from stagewise.tree.splitting import LEAST_CURVATURE

_INTEGERS = [
    (name, "i4") for name in ("grown", "left", "feature", "below", "above", "last_left", "rows")
]
FINISHED = np.dtype(
    [("gain", "f8"), ("weight", "f8"), *_INTEGERS, ("left_levels", "u4"), ("missing_left", "?")],
    align=True,
)


class LeafBuffers(NamedTuple):
    """How a grown tree gets its values, and the room in which it does."""

    nodes: Array
    values: Array
    """For each output, in the order of growth, in which `nodes["grown"]` gives a node's place."""
    sums: LeafSums
    l2: float
    least_curvature: float
    shrinkage: float
    sampled: bool
    awaits_values: bool
    """Whether the values are to be replaced before they are added to the scores."""


def new_finishing(
    settings: Settings, weights: Weights, awaits_values: bool, width: int, max_nodes: int
) -> LeafBuffers:
    """Allocate room for trees of so many outputs and nodes."""
    shapes = (width, max_nodes, 2), 0 if weights.values is None else max_nodes, 1
    return LeafBuffers(
        nodes=np.zeros(max_nodes, FINISHED),
        values=np.zeros((width, max_nodes)),
        sums=LeafSums(*(np.zeros(shape, np.int64) for shape in shapes)),
        l2=settings.l2_regularization / weights.unit,
        # Splits see only the mixture's curvature, so one output's own may be next to none.
        least_curvature=LEAST_CURVATURE if width > 1 else 0.0,
        shrinkage=1.0 if awaits_values else settings.learning_rate,
        sampled=settings.subsample < 1,
        awaits_values=awaits_values,
    )


class FinishedTree(NamedTuple):
    """A copy of a tree whose values are known, but whose splits still name bins."""

    nodes: bytes
    values: Array


def copy_finished(leaf_buffers: LeafBuffers, size: int) -> FinishedTree:
    """Keep the present tree, which has so many nodes."""
    return FinishedTree(
        leaf_buffers.nodes[:size].data.tobytes(), leaf_buffers.values[:, :size].copy()
    )


@routine
def finish_tree(
    tree: GrowingTree, size: int, leaf_buffers: LeafBuffers, of_splits: Scales, of_leaves: Scales
) -> None:
    """Give every node its shrunken Newton step `-G / (H + l2)`, its weight and its split's gain."""
    nodes, weights, listed = leaf_buffers.nodes, leaf_buffers.sums.weights, 1
    gain_unit = of_splits.hessian / of_splits.gradient / of_splits.gradient
    nodes[0].grown = 0
    for index in range(size):  # Level by level, so the order does not depend on batches.
        left = tree.nodes[nodes[index].grown].left
        nodes[index].left = listed if left else 0
        if left:
            nodes[listed].grown, nodes[listed + 1].grown = left, left + 1
            listed += 2
    for index in range(size - 1, -1, -1):  # Children before their parents.
        node, grown = nodes[index], nodes[index].grown
        node.rows = node.weight = tree.nodes[grown].count
        if len(weights):
            node.weight, weights[grown] = weights[grown] / WEIGHT_SCALE, 0
        node.gain, node.missing_left, node.left_levels = 0.0, False, 0
        if node.left:
            left, right = nodes[node.left], nodes[node.left + 1]
            node.weight = left.weight + right.weight
            # With sampling, the unsampled rows have already followed the larger count.
            if not leaf_buffers.sampled:
                _steer_unseen(tree.splits[grown], left.weight >= right.weight)
            _copy_split(tree.splits[grown], node, gain_unit)
    for output in range(len(leaf_buffers.values)):
        own = leaf_buffers.sums.derivatives[output]
        for grown in range(size - 1, -1, -1):
            left = tree.nodes[grown].left
            for part in range(2 if left else 0):
                own[grown, part] = own[left, part] + own[left + 1, part]
            gradient, hessian = own[grown, 0], own[grown, 1]
            curvature = max(
                hessian / of_leaves.hessian + leaf_buffers.l2, leaf_buffers.least_curvature
            )
            step = -gradient / of_leaves.gradient / curvature if curvature else 0.0
            leaf_buffers.values[output, grown] = step * leaf_buffers.shrinkage
        for grown in range(size):
            own[grown, 0] = own[grown, 1] = 0


@inline
def _copy_split(split: Record, node: Record, gain_unit: float) -> None:
    node.feature, node.gain = split.feature, split.gain * gain_unit
    node.below, node.above, node.last_left = split.below, split.above, split.last_left
    node.missing_left, node.left_levels = split.missing_left, split.left_levels


@inline
def _steer_unseen(split: Record, left_is_heavier: bool) -> None:
    """Send missing values and levels that the node never saw to its heavier child."""
    if not split.saw_missing:
        split.missing_left = left_is_heavier
    if split.left_levels:
        split.left_levels &= split.seen_levels
        split.left_levels |= ~split.seen_levels * left_is_heavier


def assemble_forest(
    trees: list[FinishedTree],
    intercept: Array,
    bins: list[ColumnBins],
    features: Features,
    weight_unit: float,
) -> Forest:
    """Join the trees, and restate their splits as the user's columns and thresholds."""
    nodes = np.frombuffer(b"".join(tree.nodes for tree in trees), FINISHED)
    columns, cuts = np.full(len(nodes), -1, np.int32), np.zeros(len(nodes), np.int32)
    splits = np.flatnonzero(nodes["left"])
    columns[splits] = features.columns[nodes["feature"][splits]]
    thresholds = [found.thresholds if found.unordered else found.thresholds[:0] for found in bins]
    # The other splits part levels, or missing values from the rest.
    by_value = splits[(nodes["last_left"][splits] > 0) & (nodes["left_levels"][splits] == 0)]
    by_value = by_value[np.argsort(columns[by_value], kind="stable")]
    used, firsts = np.unique(columns[by_value], return_index=True)
    for column, own in zip(used, np.split(by_value, firsts)[1:], strict=True):
        sides = (nodes[field][own] for field in ("last_left", "below", "above"))
        values = bins[column].split_thresholds(*sides)
        thresholds[column], ranks = np.unique(values, return_inverse=True)
        cuts[own] = ranks + 1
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
