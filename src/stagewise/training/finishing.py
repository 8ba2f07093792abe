"""Turns grown trees, which speak of bins and rounded sums, into the model's."""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.backend import LeafSums
from stagewise.backends.records import GrowingTree
from stagewise.data.binned import Features
from stagewise.data.thresholds import ColumnBins
from stagewise.jit import Array, kernel
from stagewise.model.forest import Forest

_INTEGERS = [(name, "i4") for name in ("left", "feature", "below", "above", "last_left", "rows")]
FINISHED = np.dtype(
    [("gain", "f8"), ("weight", "f8"), *_INTEGERS, ("missing_left", "?")], align=True
)


class FinishedTree(NamedTuple):
    """A tree whose values are known, but whose splits still name bins."""

    nodes: Array
    values: Array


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
    sums, scales, weights = leaf_sums
    for index in range(len(sums) - 1, -1, -1):  # Children come after their parents.
        node, split, left = finished.nodes[index], tree.splits[index], tree.nodes[index].left
        node.rows, node.left = tree.nodes[index].count, left
        node.weight = weights[index] if len(weights) else node.rows
        if left:
            node.weight = finished.nodes[left].weight + finished.nodes[left + 1].weight
            for part in range(2):
                sums[index, part] = sums[left, part] + sums[left + 1, part]
            node.feature, node.gain = split.feature, split.gain * gain_unit
            node.below, node.above, node.last_left = split.below, split.above, split.last_left
            # Unseen missing values follow the heavier child, unless unsampled rows already led.
            heavier = finished.nodes[left].weight >= finished.nodes[left + 1].weight
            node.missing_left = split.missing_left if split.saw_missing or sampled else heavier
        curvature = sums[index, 1] / scales.hessian + l2
        finished.values[index] = -sums[index, 0] / scales.gradient / curvature if curvature else 0.0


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
    thresholds = [found.thresholds[:0] for found in bins]
    by_value = splits[
        nodes["last_left"][splits] > 0
    ]  # The others part missing values from the rest.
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
        value=np.concatenate([tree.values for tree in trees]),
        gain=nodes["gain"] * weight_unit,
        rows=nodes["rows"].copy(),
        weight=nodes["weight"] * weight_unit,
    )
