"""Kernels that send sets of rows down a tree, obeying only the splits on some features.

At any other split, all of a node's rows go both ways.
"""

from typing import NamedTuple

import numpy as np

from stagewise.inspection.bitsets import (
    WORD_ROWS,
    add_to_rows,
    count_rows,
    rows_above,
    rows_among,
    sum_rows,
)
from stagewise.jit import Array, inline, kernel, routine
from stagewise.model.predict.coded_forest import CodedForest

_MOST_WORDS, _MOST_WORDS_IN_ALL = 256, 2**20
_NO_ROWS = -1


class Room(NamedTuple):
    """One thread's working space, with an entry for each node of the largest tree."""

    sets: Array
    """The rows at a node, a bit each."""
    holders: Array
    """The node whose set this one shares: itself, or an ancestor above splits that were ignored."""
    counts: Array
    amounts: Array


def new_room(most_nodes: int, n_rows: int) -> Room:
    """Return working space for trees of up to this size, and up to this many rows at once."""
    n_words = min(max(_MOST_WORDS_IN_ALL // most_nodes, 1), _MOST_WORDS, -(-n_rows // WORD_ROWS))
    sets = np.empty((most_nodes, n_words), np.int64)
    return Room(
        sets, np.empty(most_nodes, np.int64), np.empty(most_nodes, np.int64), np.empty(most_nodes)
    )


@inline
def _start(room: Room, n_rows: int) -> int:
    """Put as many rows as fit at the root, and return how many words they take."""
    n_words = min(room.sets.shape[1], -(-n_rows // WORD_ROWS))
    for word in range(n_words):
        rest = n_rows - word * WORD_ROWS
        room.sets[0, word] = -1 if rest >= WORD_ROWS else (1 << rest) - 1
    room.holders[0], room.counts[0] = 0, min(n_rows, n_words * WORD_ROWS)
    return n_words


@inline
def _split(
    trees: CodedForest, node: int, codes: Array, rows: Array, left: Array, right: Array
) -> int:
    """Part a set of rows, and count those that go right."""
    turn, last_left, levels = (
        trees.missing_right[node],
        trees.last_left[node],
        trees.left_levels[node],
    )
    for word in range(len(rows) if levels else 0):
        right[word] = ~rows_among(codes, word * WORD_ROWS, levels)
    for word in range(0 if levels else len(rows)):
        right[word] = rows_above(codes, word * WORD_ROWS, turn, last_left)
    count = 0
    for word in range(len(rows)):  # Apart from the comparisons, this takes several words at once.
        own, above = rows[word], right[word]
        left[word], right[word] = own & ~above, own & above
        count += count_rows(own & above)
    return count


@routine
def _route(
    trees: CodedForest, tree: int, obeyed: Array, codes: Array, first: int, n_words: int, room: Room
) -> None:
    root, sets, holders = trees.starts[tree], room.sets, room.holders
    for node in range(root, trees.starts[tree + 1]):
        left, holder = trees.left[node], holders[node - root]
        if not left:
            continue
        if holder == _NO_ROWS or not obeyed[trees.feature[node]]:
            holders[left] = holders[left + 1] = holder
            continue
        own = codes[trees.feature[node], first:]
        count = _split(trees, node, own, sets[holder, :n_words], sets[left], sets[left + 1])
        room.counts[left], room.counts[left + 1] = room.counts[holder] - count, count
        for child in range(left, left + 2):
            holders[child] = child if room.counts[child] else _NO_ROWS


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
    obeyed: Array,
    codes: Array,
    n_rows: int,
    weights: Array,
    room: Room,
    totals: Array,
) -> None:
    """Add to each leaf's total the whole `weights` of its rows, or their count if that is empty."""
    for first in range(0, n_rows, room.sets.shape[1] * WORD_ROWS):
        n_words = _start(room, n_rows - first)
        for tree in range(n_trees):
            _route(trees, tree, obeyed, codes, first, n_words, room)
            root = trees.starts[tree]
            for node in range(root, trees.starts[tree + 1]):
                holder = room.holders[node - root]
                if trees.left[node] or holder == _NO_ROWS:
                    continue
                if len(weights):
                    totals[node] += _weigh(room.sets[holder, :n_words], weights, first)
                else:
                    totals[node] += room.counts[holder]


@kernel
def spread_leaves(
    trees: CodedForest,
    n_trees: int,
    obeyed: Array,
    codes: Array,
    points: tuple[int, int],
    effects: Array,
    room: Room,
    sums: Array,
) -> None:
    """Add each leaf's effect to `sums[output, point]` for a range of points that may reach it."""
    for first in range(points[0], points[1], room.sets.shape[1] * WORD_ROWS):
        n_words = _start(room, points[1] - first)
        for tree in range(n_trees):
            _route(trees, tree, obeyed, codes, first, n_words, room)
            root, own = trees.starts[tree], sums[tree % len(sums), first:]
            size = trees.starts[tree + 1] - root
            for node in range(size):  # Leaves that share a set are added to its points together.
                room.amounts[node] = 0.0
                if not trees.left[root + node] and room.holders[node] != _NO_ROWS:
                    room.amounts[room.holders[node]] += effects[root + node]
            for node in range(size):
                for word in range(n_words if room.amounts[node] else 0):
                    if room.sets[node, word]:
                        add_to_rows(
                            own, word * WORD_ROWS, room.sets[node, word], room.amounts[node]
                        )
