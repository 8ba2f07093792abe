"""Sends rows down a huge tree a level at a time, side by side so that their reads overlap."""

import numpy as np

from stagewise.jit import Array, inline, kernel
from stagewise.model.predict.coded_forest import CodedForest

WALKERS = 256


@inline
def _walk(trees: CodedForest, root: int, codes: Array, first: int, places: Array) -> None:
    """Move each row from the root to a leaf, counted from the root."""
    for row in range(len(places)):
        places[row] = 0
    moving = trees.left[root]
    while moving:
        moving = 0
        for row in range(len(places)):
            node = np.uint64(root + places[row])
            left, code = trees.left[node], codes[trees.feature[node], np.uint64(first + row)]
            levels = trees.left_levels[node]
            by_value = codes.dtype.type(code - trees.missing_right[node]) > trees.last_left[node]
            by_level = np.uint32(levels >> (code & 31)) & 1 == 0
            right = (by_value & (levels == 0)) | ((levels != 0) & by_level)
            places[row] += (left + right - places[row]) * (left > 0)
            moving |= left


@kernel
def walk_trees(
    trees: CodedForest,
    chosen: Array,
    codes: Array,
    scores: Array,
    rows: tuple[int, int],
    room: Array,
) -> None:
    """Add trees, whose `values` have two axes, to some rows. `codes` begins at the first."""
    width = len(scores) if trees.values.shape[1] > 1 else 1
    for place in range(len(chosen)):
        root, values = (
            trees.starts[chosen[place]],
            trees.values[4 * trees.twig_starts[chosen[place]] :],
        )
        for first in range(rows[0], rows[1], WALKERS):
            places, own = (
                room[: min(WALKERS, rows[1] - first)],
                scores[place * width % len(scores) :],
            )
            _walk(trees, root, codes, first - rows[0], places)
            for row in range(len(places)):
                for output in range(width):
                    own[output, first + row] += values[trees.slot[root + places[row]], output]
