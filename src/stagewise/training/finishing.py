"""Turns grown trees, which speak of bins and rounded sums, into the model's."""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.backend import LeafSums
from stagewise.backends.records import GrowingTree
from stagewise.data.binned import Features
from stagewise.data.thresholds import ColumnBins
from stagewise.jit import Array, Record, inline, kernel
from stagewise.model.forest import Forest

_INTEGERS = [
    (name, "i4") for name in ("grown", "left", "feature", "below", "above", "last_left", "rows")
]
FINISHED = np.dtype(
    [("gain", "f8"), ("weight", "f8"), *_INTEGERS, ("left_levels", "u4"), ("missing_left", "?")],
    align=True,
)


class FinishedTree(NamedTuple):
    """A tree whose values are known, but whose splits still name bins."""

    nodes: Array
    values: Array
    """In the order of growth, in which `nodes["grown"]` gives each node's place."""


def finish_tree(
    tree: GrowingTree, leaf_sums: LeafSums, l2: float, gain_unit: float, sampled: bool
) -> FinishedTree:
    """Give every node its Newton step `-G / (H + l2)`, its weight and its split's gain."""
    size = len(leaf_sums.sums)
    finished = FinishedTree(np.zeros(size, FINISHED), np.zeros(size))
    _finish(tree, leaf_sums, l2, gain_unit, sampled, finished)
    return finished


@kernel
def _finish(
    tree: GrowingTree,
    leaf_sums: LeafSums,
    l2: float,
    gain_unit: float,
    sampled: bool,
    finished: FinishedTree,
) -> None:
    (sums, scales, weights), nodes, size = leaf_sums, finished.nodes, 1
    for index in range(len(nodes)):  # Level by level, so the order does not depend on batches.
        left = tree.nodes[nodes[index].grown].left
        if left:
            nodes[index].left, nodes[size].grown, nodes[size + 1].grown = size, left, left + 1
            size += 2
    for index in range(len(nodes) - 1, -1, -1):  # Children before their parents.
        node, grown = nodes[index], nodes[index].grown
        node.rows = tree.nodes[grown].count
        node.weight = weights[grown] if len(weights) else node.rows
        if node.left:
            left, right = nodes[node.left], nodes[node.left + 1]
            node.weight = left.weight + right.weight
            for part in range(2):
                sums[grown, part] = sums[left.grown, part] + sums[right.grown, part]
            if not sampled:  # Otherwise unsampled rows have already followed the larger count.
                _steer_unseen(tree.splits[grown], left.weight >= right.weight)
            _copy_split(tree.splits[grown], node, gain_unit)
        curvature = sums[grown, 1] / scales.hessian + l2
        finished.values[grown] = -sums[grown, 0] / scales.gradient / curvature if curvature else 0.0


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
    nodes = np.frombuffer(b"".join(tree.nodes.data for tree in trees), FINISHED)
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
    return Forest(
        intercept=intercept,
        thresholds=tuple(thresholds),
        tree_starts=np.cumsum([0, *(len(tree.nodes) for tree in trees)], dtype=np.int64),
        left=nodes["left"].copy(),
        column=columns,
        cut=cuts,
        missing_left=nodes["missing_left"].copy(),
        left_levels=nodes["left_levels"].copy(),
        value=np.concatenate([tree.values[tree.nodes["grown"]] for tree in trees]),
        gain=nodes["gain"] * weight_unit,
        rows=nodes["rows"].copy(),
        weight=nodes["weight"] * weight_unit,
    )
