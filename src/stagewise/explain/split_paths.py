"""Lists a forest's splits depth first, each with what TreeSHAP needs of the path above it."""

from typing import NamedTuple

import numpy as np

from stagewise.explain.baseline import find_branches
from stagewise.jit import Array, inline, kernel
from stagewise.model.forest import Forest
from stagewise.model.predict.coded_forest import CodedForest

_PATH_FIELDS = [
    ("level", "i4"),  # 1 at the root. Level 0 stands above every tree, and all rows agree with it.
    ("side", "i4"),  # 1 in a right child.
    ("group", "i4"),  # Its feature group: a player of the Shapley game.
    ("earlier", "i4"),  # `2 * level + side` of the last branch above on the same group.
    ("share", "f8"),  # Of its parent's weight.
    ("cover", "f8"),  # The product of the shares of all the branches above on the same group.
]
_CONDITION = [(name, "u4") for name in ("feature", "missing_right", "last_left", "left_levels")]
_SPLIT = np.dtype(
    [*_PATH_FIELDS, *_CONDITION, ("left_share", "f8"), ("leaves", "i4", 2)], align=True
)
_COUNTS = [(name, "i4") for name in ("parent", "n_groups", "n_splits", "place")]
_NODE = np.dtype([*_PATH_FIELDS, *_COUNTS], align=True)


class SplitPaths(NamedTuple):
    """All the splits of a forest."""

    records: Array
    """`leaves` has each child's row in `values`, or -1 for a split. See also `CodedForest`."""
    starts: Array
    """Each tree's first split, and then the number of splits."""
    values: Array
    """Shape (n_leaves, n_outputs of one tree)."""
    max_groups: Array
    """For each tree, the most feature groups on one path."""


def list_split_paths(forest: Forest, trees: CodedForest, groups: Array) -> SplitPaths:
    """List the splits of `forest`, whose coded form is `trees`. `groups` has each feature's."""
    is_leaf, splits = trees.left == 0, trees.splits
    starts = np.searchsorted(splits, trees.starts)
    children, shares = find_branches(forest, splits, np.repeat(trees.starts[:-1], np.diff(starts)))
    nodes, records = np.zeros(len(is_leaf), _NODE), np.zeros(len(splits), _SPLIT)
    nodes["group"][splits], nodes["share"][children] = groups[trees.feature[splits]], shares
    values = np.ascontiguousarray(forest.value.reshape(len(is_leaf), -1)[is_leaf])
    paths = SplitPaths(records, starts, values, np.zeros(len(starts) - 1, np.int64))
    _trace(trees.starts, trees.left, nodes, paths)

    places = nodes["place"][splits]
    for name, _ in _PATH_FIELDS:
        records[name][places] = nodes[name][splits]
    for name, _ in _CONDITION:
        records[name][places] = getattr(trees, name)[splits]
    records["left_share"][places] = shares[:, 0]
    records["leaves"][places] = np.where(is_leaf, np.cumsum(is_leaf) - 1, -1)[children]
    return paths


@kernel
def _trace(starts: Array, left: Array, all_nodes: Array, splits: SplitPaths) -> None:
    for tree in range(len(starts) - 1):
        nodes, lefts = all_nodes[starts[tree] : starts[tree + 1]], left[starts[tree] :]
        for at in range(len(nodes) - 1, -1, -1):
            if lefts[at]:
                nodes[at].n_splits = 1 + nodes[lefts[at]].n_splits + nodes[lefts[at] + 1].n_splits
        root = nodes[0]
        root.level, root.share, root.place = 1, 1.0, splits.starts[tree]
        for at in range(len(nodes)):
            if lefts[at]:
                _find_earlier_branch(nodes, at)
                _init_children(nodes, at, lefts[at])
            splits.max_groups[tree] = max(splits.max_groups[tree], nodes[at].n_groups)


@inline
def _find_earlier_branch(nodes: Array, at: int) -> None:
    """Find the last branch above node `at` that splits the same feature group."""
    node = nodes[at]
    node.cover = 1.0
    while at:
        branch, above = nodes[at], nodes[nodes[at].parent]
        if above.group == node.group:
            node.earlier, node.cover = 2 * above.level + branch.side, above.cover * branch.share
            break
        at = branch.parent


@inline
def _init_children(nodes: Array, at: int, left: int) -> None:
    node = nodes[at]
    for side in range(2):
        child = nodes[left + side]
        child.parent, child.side, child.level = at, side, node.level + 1
        child.n_groups = node.n_groups + (not node.earlier)
        child.place = node.place + 1 + side * nodes[left].n_splits
