"""Sends single rows down single trees, many side by side so that their memory reads overlap."""

from typing import Any, NamedTuple

import numpy as np

from stagewise.data.coding import Search, find_code
from stagewise.jit import Array, inline, kernel
from stagewise.model.coded_trees import Trees

WALKERS = 64

_NODE = np.dtype(
    [(name, "u4") for name in ("left", "feature", "turn", "last_left", "levels", "leaf")]
)
"""A node with the forest's numbering, and a bit in `levels` for each that goes right.

A leaf is its own left child, and sends nothing right.
"""


class Walk(NamedTuple):
    """A forest whose nodes each lie in one place."""

    roots: Array
    nodes: Array
    values: Array


def plan_walk(trees: Trees) -> Walk:
    """Restate a forest's nodes."""
    nodes, sizes = np.empty(len(trees.left), _NODE), np.diff(trees.starts)
    is_split, by_level = trees.left > 0, trees.left_levels > 0
    lefts = np.repeat(trees.starts[:-1], sizes) + trees.left
    nodes["left"] = np.where(is_split, lefts, np.arange(len(nodes)))
    nodes["feature"], nodes["turn"] = trees.feature, trees.turn
    nodes["last_left"] = np.where(is_split & ~by_level, trees.last_left, np.uint32(2**32 - 1))
    nodes["levels"] = np.where(by_level, ~trees.left_levels, 0)
    nodes["leaf"] = np.repeat(4 * trees.twig_starts[:-1], sizes) + trees.slot
    return Walk(
        trees.starts[:-1].astype(np.uint32), nodes, trees.values.reshape(len(trees.values), -1)
    )


@inline
def _walk(nodes: Array, codes: Array, stride: int, spacing: int, places: Array) -> None:
    """Move each walker down to a leaf. Walker `k` reads `codes` from `k * spacing` on."""
    moved: Any = 1
    while moved:
        moved = 0
        for walker in range(len(places)):
            node = nodes[places[walker]]
            code = codes[np.uint64(node.feature * stride + walker * spacing)]
            right = (np.uint32(code - node.turn) > node.last_left) + (
                node.levels >> (code & 31) & 1
            )
            moved |= np.int64(node.left ^ places[walker])
            places[walker] = node.left + right


@inline
def _add_leaf(values: Array, leaf: int, output: int, scores: Array, row: int) -> None:
    if values.shape[1] == 1:
        scores[np.uint64(output), np.uint64(row)] += values[leaf, 0]
    else:
        for own in range(len(scores)):
            scores[own, np.uint64(row)] += values[leaf, own]


@kernel
def walk_rows(
    walk: Walk, chosen: Array, codes: Array, scores: Array, rows: tuple[int, int], room: Array
) -> None:
    """Add trees to some rows' scores, a tree at a time. `codes` begins at the first row."""
    for place in range(len(chosen)):
        for first in range(rows[0], rows[1], WALKERS):
            places, output = room[: min(WALKERS, rows[1] - first)], place % len(scores)
            for walker in range(len(places)):
                places[walker] = walk.roots[chosen[place]]
            _walk(walk.nodes, codes.reshape(-1)[first - rows[0] :], codes.shape[1], 1, places)
            for walker in range(len(places)):
                leaf = walk.nodes[places[walker]].leaf
                _add_leaf(walk.values, leaf, output, scores, first + walker)


@kernel
def walk_trees(
    inputs: Array,
    n_trees: int,
    scores: Array,
    room: Array,
    model: tuple[Walk, Search, Array, Array],
) -> None:
    """Score a few rows of inputs, a row at a time. `room` holds the walkers, then the codes.

    The model's last two arrays are each feature's input, and the intercept.
    """
    (walk, search, columns, intercept), codes = model, room[WALKERS:]
    for row in range(len(inputs)):
        for feature in range(len(columns)):
            codes[feature] = find_code(search, feature, inputs[row, columns[feature]])
        for output in range(len(scores)):
            scores[output, row] = intercept[output]
        output = 0
        for first in range(0, n_trees, WALKERS):
            places, roots = room[: min(WALKERS, n_trees - first)], walk.roots[first:]
            for walker in range(len(places)):
                places[walker] = roots[walker]
            _walk(walk.nodes, codes, 1, 0, places)
            for place in places:
                _add_leaf(walk.values, walk.nodes[place].leaf, output, scores, row)
                output = output + 1 if output + 1 < len(scores) else 0
