"""Sends single rows down single trees, many side by side so that their memory reads overlap."""

import numpy as np

from stagewise.data.coding import Search, find_code
from stagewise.jit import Array, inline, kernel
from stagewise.model.coded_trees import Trees

WALKERS = 64
"""Room for a walk is twice this many 32-bit integers."""


@inline
def _walk(
    trees: Trees, codes: Array, stride: int, spacing: int, roots: Array, places: Array
) -> None:
    """Move each walker from its root to a leaf. Walker `k` reads `codes` from `k * spacing` on."""
    for walker in range(len(places)):
        places[walker] = roots[walker]
    moving = 1
    while moving:
        moving = 0
        for walker in range(len(places)):
            node = places[walker]
            code = codes[np.uint64(trees.feature[node] * stride + walker * spacing)]
            left, levels = trees.left[node], trees.left_levels[node]
            by_value = trees.turn.dtype.type(code - trees.turn[node]) > trees.last_left[node]
            by_level = np.uint32(levels >> (code & 31)) & 1 == 0
            right = (by_value & (levels == 0)) | ((levels != 0) & by_level)
            places[walker] = node + (roots[walker] + left + right - node) * (left > 0)
            moving |= left


@inline
def _add_leaf(trees: Trees, tree: int, node: int, output: int, scores: Array, row: int) -> None:
    _add_values(
        trees.values, trees.split_starts[tree] + tree + trees.slot[node], output, scores, row
    )


@inline
def _add_values(values: Array, leaf: int, output: int, scores: Array, row: int) -> None:
    """Numba keeps only the branch for the kind of `values`."""
    if values.ndim == 1:
        scores[np.uint64(output), np.uint64(row)] += values[np.uint64(leaf)]
    else:
        for own in range(len(scores)):
            scores[own, np.uint64(row)] += values[np.uint64(leaf), own]


@kernel
def walk_rows(
    trees: Trees, chosen: Array, codes: Array, scores: Array, rows: tuple[int, int], room: Array
) -> None:
    """Add trees to some rows' scores, a tree at a time. `codes` begins at the first row."""
    flat, roots = codes.reshape(-1), room[:WALKERS]
    for place in range(len(chosen)):
        for walker in range(WALKERS):
            roots[walker] = trees.starts[chosen[place]]
        for first in range(rows[0], rows[1], WALKERS):
            places = room[WALKERS : WALKERS + min(WALKERS, rows[1] - first)]
            _walk(trees, flat[first - rows[0] :], codes.shape[1], 1, roots, places)
            for walker in range(len(places)):
                output = place % len(scores)
                _add_leaf(trees, chosen[place], places[walker], output, scores, first + walker)


@kernel
def walk_trees(
    inputs: Array,
    n_trees: int,
    scores: Array,
    room: Array,
    model: tuple[Trees, Search, Array, Array],
) -> None:
    """Score a few rows of inputs, a row at a time. `room` also has a place for each feature.

    The model's last two arrays are each feature's input, and the intercept.
    """
    (trees, search, columns, intercept), codes = model, room[2 * WALKERS :]
    for row in range(len(inputs)):
        codes[0], output = 0, 0  # A leaf reads it, even if no tree has a split.
        for feature in range(len(columns)):
            codes[feature] = find_code(search, feature, inputs[row, columns[feature]])
        for own in range(len(scores)):
            scores[own, row] = intercept[own]
        for first in range(0, n_trees, WALKERS):
            places = room[WALKERS : WALKERS + min(WALKERS, n_trees - first)]
            for walker in range(len(places)):
                room[walker] = trees.starts[first + walker]
            _walk(trees, codes, 1, 0, room, places)
            for walker in range(len(places)):
                _add_leaf(trees, first + walker, places[walker], output, scores, row)
                output = output + 1 if output + 1 < len(scores) else 0
