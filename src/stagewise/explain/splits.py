"""Lists a forest's splits depth first, each with what it must know of the path above it."""

from typing import NamedTuple

import numpy as np

from stagewise.explain.baseline import find_branches
from stagewise.jit import Array, inline, kernel
from stagewise.model.forest import Forest

_PATH_FIELDS = [
    ("level", "i4"),  # 1 at the root. Level 0 stands above every tree, and all rows agree with it.
    ("side", "i4"),  # 1 in a right child.
    ("player", "i4"),
    ("earlier", "i4"),  # `2 * level + side` of the last branch above that the same player chose.
    ("share", "f8"),  # Of its parent's weight.
    ("cover", "f8"),  # The product of the shares of all the branches above that its player chose.
]
_TEST_FIELDS = [(name, "u4") for name in ("feature", "turn", "last_left", "left_levels")]
_SPLIT = np.dtype(
    [*_PATH_FIELDS, *_TEST_FIELDS, ("left_share", "f8"), ("leaves", "i4", 2)], align=True
)
_COUNTS = [(name, "i4") for name in ("parent", "n_players", "n_splits", "place")]
_NODE = np.dtype([*_PATH_FIELDS, *_COUNTS], align=True)


class Splits(NamedTuple):
    """All the splits of a forest."""

    records: Array
    """`leaves` has each child's row in `values`, or -1 if it is a split. `turn` is 1 where missing
    values go right: taking it from a code wraps code 0 around to the top."""
    starts: Array
    """Each tree's first split, and then the number of splits."""
    values: Array
    """A row for each leaf, and a column for each output that its tree serves."""
    most_players: Array
    """For each tree, the most players on one path."""


def list_splits(forest: Forest, used: Array, players: Array) -> Splits:
    """Restate a forest for the codes of the `used` inputs, whose players are given."""
    is_leaf, n_trees = forest.left == 0, len(forest.tree_starts) - 1
    chosen = np.flatnonzero(~is_leaf)
    starts = np.searchsorted(chosen, forest.tree_starts)
    roots = np.repeat(forest.tree_starts[:-1], np.diff(starts))
    children, shares = find_branches(forest, chosen, roots)
    features = np.searchsorted(used, forest.column[chosen])

    nodes = np.zeros(len(is_leaf), _NODE)
    nodes["player"][chosen], nodes["share"][children] = players[features], shares
    values = np.ascontiguousarray(forest.value.reshape(len(is_leaf), -1)[is_leaf])
    splits = Splits(np.zeros(len(chosen), _SPLIT), starts, values, np.zeros(n_trees, np.int64))
    # Copies, because arrays that were unpickled read-only would need a kernel of their own.
    _trace(forest.tree_starts.copy(), forest.left.copy(), nodes, splits)

    turn = ~forest.missing_left[chosen]
    fields = {name: nodes[name][chosen] for name, _ in _PATH_FIELDS} | {
        "feature": features,
        "turn": turn,
        "last_left": forest.cut[chosen] - turn,
        "left_levels": forest.left_levels[chosen],
        "left_share": shares[:, 0],
        "leaves": np.where(is_leaf, np.cumsum(is_leaf) - 1, -1)[children],
    }
    places = nodes["place"][chosen]
    for name, own in fields.items():
        splits.records[name][places] = own
    return splits


@kernel
def _trace(starts: Array, left: Array, all_nodes: Array, splits: Splits) -> None:
    for tree in range(len(starts) - 1):
        nodes, lefts = all_nodes[starts[tree] : starts[tree + 1]], left[starts[tree] :]
        for at in range(len(nodes) - 1, -1, -1):
            if lefts[at]:
                nodes[at].n_splits = 1 + nodes[lefts[at]].n_splits + nodes[lefts[at] + 1].n_splits
        root = nodes[0]
        root.level, root.share, root.place = 1, 1.0, splits.starts[tree]
        for at in range(len(nodes)):
            if lefts[at]:
                _look_back(nodes, at)
                _hand_down(nodes, at, lefts[at])
            splits.most_players[tree] = max(splits.most_players[tree], nodes[at].n_players)


@inline
def _look_back(nodes: Array, at: int) -> None:
    """Find the last branch above a split that its own player chose."""
    node = nodes[at]
    node.cover = 1.0
    while at:
        branch, above = nodes[at], nodes[nodes[at].parent]
        if above.player == node.player:
            node.earlier, node.cover = 2 * above.level + branch.side, above.cover * branch.share
            break
        at = branch.parent


@inline
def _hand_down(nodes: Array, at: int, left: int) -> None:
    node = nodes[at]
    for side in range(2):
        child = nodes[left + side]
        child.parent, child.side, child.level = at, side, node.level + 1
        child.n_players = node.n_players + (not node.earlier)
        child.place = node.place + 1 + side * nodes[left].n_splits
