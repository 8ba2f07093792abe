"""Kernels that send sets of rows down a tree, obeying only the splits on some features.

At any other split, all of a node's rows go both ways. `is_obeyed` has shape (n_features,), and
`codes` has shape (n_features, n_rows), padded to whole words of 64 rows.
"""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, inline, kernel, routine
from stagewise.jit.bitsets import (
    WORD_ROWS,
    add_to_rows,
    count_rows,
    rows_above,
    rows_among,
    sum_rows,
)
from stagewise.model.predict.coded_forest import CodedForest

_MOST_WORDS, _MOST_WORDS_IN_ALL = 256, 2**20
_NO_ROWS = -1


class RoutingBuffers(NamedTuple):
    """One thread's buffers, with an entry for each node of the largest tree."""

    sets: Array
    """The rows at a node, a bit each, in the shape (n_nodes, n_words)."""
    owners: Array
    """The node whose set this one shares: itself, or an ancestor above splits that were ignored."""
    counts: Array
    amounts: Array
    """The sum of the effects of the leaves that share this node's set."""


def new_buffers(most_nodes: int, n_rows: int) -> RoutingBuffers:
    """Return buffers for trees of up to `most_nodes`, and up to `n_rows` at once."""
    n_words = min(max(_MOST_WORDS_IN_ALL // most_nodes, 1), _MOST_WORDS, -(-n_rows // WORD_ROWS))
    sets = np.empty((most_nodes, n_words), np.int64)
    owners, counts = np.empty((2, most_nodes), np.int64)
    return RoutingBuffers(sets, owners, counts, np.empty(most_nodes))


@inline
def _start(buffers: RoutingBuffers, n_rows: int) -> int:
    """Put as many rows as fit at the root, and return how many words they take."""
    n_words = min(buffers.sets.shape[1], -(-n_rows // WORD_ROWS))
    for word in range(n_words):
        rest = n_rows - word * WORD_ROWS
        buffers.sets[0, word] = -1 if rest >= WORD_ROWS else (1 << rest) - 1
    buffers.owners[0], buffers.counts[0] = 0, min(n_rows, n_words * WORD_ROWS)
    return n_words


@inline
def _split(
    trees: CodedForest, node: int, codes: Array, rows: Array, left: Array, right: Array
) -> int:
    """Divide the set `rows` into `left` and `right`, and return the size of `right`."""
    missing_right, last_left = trees.missing_right[node], trees.last_left[node]
    levels = trees.left_levels[node]
    for word in range(len(rows) if levels else 0):
        right[word] = ~rows_among(codes, word * WORD_ROWS, levels)
    for word in range(0 if levels else len(rows)):
        right[word] = rows_above(codes, word * WORD_ROWS, missing_right, last_left)
    count = 0
    for word in range(len(rows)):  # Apart from the comparisons, this takes several words at once.
        members, above = rows[word], right[word]
        left[word], right[word] = members & ~above, members & above
        count += count_rows(members & above)
    return count


@routine
def _route(
    trees: CodedForest,
    tree: int,
    is_obeyed: Array,
    codes: Array,
    first: int,
    n_words: int,
    buffers: RoutingBuffers,
) -> None:
    root, sets, owners = trees.starts[tree], buffers.sets, buffers.owners
    for node in range(root, trees.starts[tree + 1]):
        left, owner = trees.left[node], owners[node - root]
        if not left:
            continue
        if owner == _NO_ROWS or not is_obeyed[trees.feature[node]]:
            owners[left] = owners[left + 1] = owner
            continue
        feature_codes = codes[trees.feature[node], first:]
        count = _split(
            trees, node, feature_codes, sets[owner, :n_words], sets[left], sets[left + 1]
        )
        buffers.counts[left], buffers.counts[left + 1] = buffers.counts[owner] - count, count
        for child in range(left, left + 2):
            owners[child] = child if buffers.counts[child] else _NO_ROWS


@inline
def _weigh(rows: Array, weights: Array, first: int) -> int:
    total = 0
    for word in range(len(rows)):
        if rows[word]:
            total += sum_rows(weights, first + word * WORD_ROWS, rows[word])
    return total


@kernel
def weigh_leaves(
    trees: CodedForest,
    n_trees: int,
    is_obeyed: Array,
    codes: Array,
    n_rows: int,
    weights: Array,
    buffers: RoutingBuffers,
    totals: Array,
) -> None:
    """Add to each leaf's total the whole `weights` of its rows, or their count if that is empty."""
    for first in range(0, n_rows, buffers.sets.shape[1] * WORD_ROWS):
        n_words = _start(buffers, n_rows - first)
        for tree in range(n_trees):
            _route(trees, tree, is_obeyed, codes, first, n_words, buffers)
            root = trees.starts[tree]
            for node in range(root, trees.starts[tree + 1]):
                owner = buffers.owners[node - root]
                if trees.left[node] or owner == _NO_ROWS:
                    continue
                if len(weights):
                    totals[node] += _weigh(buffers.sets[owner, :n_words], weights, first)
                else:
                    totals[node] += buffers.counts[owner]


@kernel
def add_leaf_effects(
    trees: CodedForest,
    n_trees: int,
    is_obeyed: Array,
    codes: Array,
    points: tuple[int, int],
    effects: Array,
    buffers: RoutingBuffers,
    sums: Array,
) -> None:
    """Add each leaf's effect to `sums[output, point]` for a range of points that may reach it."""
    for first in range(points[0], points[1], buffers.sets.shape[1] * WORD_ROWS):
        n_words = _start(buffers, points[1] - first)
        for tree in range(n_trees):
            _route(trees, tree, is_obeyed, codes, first, n_words, buffers)
            root, output_sums = trees.starts[tree], sums[tree % len(sums), first:]
            size = trees.starts[tree + 1] - root
            for node in range(size):  # Leaves that share a set are added to its points together.
                buffers.amounts[node] = 0.0
                if not trees.left[root + node] and buffers.owners[node] != _NO_ROWS:
                    buffers.amounts[buffers.owners[node]] += effects[root + node]
            for node in range(size):
                for word in range(n_words if buffers.amounts[node] else 0):
                    rows = buffers.sets[node, word]
                    if rows:
                        add_to_rows(output_sums, word * WORD_ROWS, rows, buffers.amounts[node])
