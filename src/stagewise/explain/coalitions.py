"""Interventional TreeSHAP (Lundberg and others, 2020), extended to inputs made from two columns.

For one row and one background row, a walk down a tree forks wherever it matters which of the two a
column comes from. Each leaf that it reaches is reached by just the coalitions that hold `k` certain
columns and lack `u` others. In that game each of the `k` has the Shapley value `(k-1)! u! / (k+u)!`
times the leaf's value, and each of the `u` has minus `k! (u-1)! / (k+u)!` times it.
"""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, inline, kernel
from stagewise.model.predict.coded_forest import CodedForest

_KNOWN, _UNKNOWN = 1, 2
_FORK = np.dtype([("node", "i8"), ("column", "i8"), ("n_known", "i8"), ("weight", "f8")])


class Walk(NamedTuple):
    """One thread's memory of the columns on which the current walk has forked."""

    sides: Array
    """For each column: `_KNOWN`, `_UNKNOWN`, or 0 if the walk has not forked on it."""
    forks: Array
    """Entry `d` is the `d`-th fork. Its `weight` is `k! u! / (k+u)!` after it."""


def new_walk(n_columns: int) -> Walk:
    """Allocate one thread's working memory."""
    walk = Walk(np.zeros(n_columns, np.uint8), np.zeros(n_columns + 1, _FORK))
    walk.forks["weight"][0] = 1
    return walk


@kernel
def add_coalitions(
    trees: CodedForest, chosen: Array, columns: Array, codes: Array, walk: Walk, sums: Array
) -> None:
    """Add to `sums`, of shape `(columns, outputs)`, one row's values for each background row.

    `trees.values` has shape `(nodes, outputs that a tree serves)`. `columns` has each feature's two
    columns, or its one column twice. `codes` has shape `(background rows, features, 4)`: bit 0 of
    the last index says that a feature's first column is known, and bit 1 its second.
    """
    for tree in chosen:
        root, output = trees.starts[tree], tree * trees.values.shape[1] % sums.shape[1]
        for other in range(len(codes)):
            node, depth = root, 0
            while True:
                while trees.left[node]:
                    goes_right, column = _decide(trees, node, columns, codes[other], walk.sides)
                    if column < 0:
                        node = root + trees.left[node] + goes_right
                    else:
                        depth += 1
                        _fork(walk, depth, node, column, _KNOWN)
                _credit(walk, depth, trees.values[node], sums, output)
                while depth and walk.sides[walk.forks[depth].column] == _UNKNOWN:
                    walk.sides[walk.forks[depth].column] = 0
                    depth -= 1
                if not depth:
                    break
                node = walk.forks[depth].node
                _fork(walk, depth, node, walk.forks[depth].column, _UNKNOWN)


@inline
def _goes_right(trees: CodedForest, node: int, code: int) -> bool:
    levels, turn = trees.left_levels[node], trees.missing_right[node]
    by_value = (code > trees.last_left[node] + turn) | ((code == 0) & (turn > 0))
    by_level = levels >> (code & 31) & 1 == 0
    return (by_value & (levels == 0)) | (by_level & (levels != 0))


@inline
def _decide(
    trees: CodedForest, node: int, columns: Array, codes: Array, sides: Array
) -> tuple[bool, int]:
    """Return a split's branch and -1, or else a column on which the branch still depends."""
    feature = trees.feature[node]
    first, second = columns[feature, 0], columns[feature, 1]
    # The cases with as few and as many known columns as the forks so far allow.
    fewest = (sides[first] == _KNOWN) + 2 * (sides[second] == _KNOWN)
    most = (sides[first] != _UNKNOWN) + 2 * (sides[second] != _UNKNOWN)
    branch = _goes_right(trees, node, codes[feature, fewest])
    is_settled = branch == _goes_right(trees, node, codes[feature, most])
    if first != second and most - fewest == 3:
        is_settled &= branch == _goes_right(trees, node, codes[feature, 1])
        is_settled &= branch == _goes_right(trees, node, codes[feature, 2])
    return branch, -1 if is_settled else (second if sides[first] else first)


@inline
def _fork(walk: Walk, depth: int, node: int, column: int, side: int) -> None:
    fork, before = walk.forks[depth], walk.forks[depth - 1]
    fork.node, fork.column, fork.n_known = node, column, before.n_known + (side == _KNOWN)
    fork.weight = before.weight * (fork.n_known if side == _KNOWN else depth - fork.n_known) / depth
    walk.sides[column] = side


@inline
def _credit(walk: Walk, depth: int, values: Array, sums: Array, output: int) -> None:
    n_known, weight = walk.forks[depth].n_known, walk.forks[depth].weight
    if_known, if_unknown = weight / max(n_known, 1), -weight / max(depth - n_known, 1)
    for level in range(1, depth + 1):
        column = walk.forks[level].column
        share = if_known if walk.sides[column] == _KNOWN else if_unknown
        for served in range(len(values)):
            sums[column, output + served] += share * values[served]
