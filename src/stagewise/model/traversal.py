"""The kernels that send coded rows down trees.

A small tree is *swept*: a tile of rows visits each split once, in vector registers. A row's place
there is a *slot*. A left child has its parent's slot, and the right child of a tree's `k`-th split
has slot `k`, so a split only has to move the rows in its slot that go right. A large tree, or a
handful of rows, is *walked* a level at a time.
"""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, inline, kernel, routine
from stagewise.jit.vectors import (
    LANES,
    TILE_ROWS,
    Vector,
    aligned_zeros,
    load,
    load_tile,
    store,
    where,
)
from stagewise.model.forest import Forest

_MOST_SPLITS_TO_SWEEP = 255
_FEWEST_ROWS_TO_SWEEP = 12
_TREES_AT_ONCE, _TREES_IN_CACHE = 4, 32


class Trees(NamedTuple):
    """A forest's nodes, in terms of features and their codes."""

    starts: Array
    left: Array
    feature: Array
    turn: Array
    """1 where missing values go right: taking it from a code wraps code 0 around to the top."""
    last_left: Array
    left_levels: Array
    slot: Array
    splits: Array
    """The nodes that are not leaves."""
    split_starts: Array
    values: Array
    """The leaves' values, each tree's in the order of their slots. Rows are whole vectors."""


class Room(NamedTuple):
    """One thread's working memory for a tile."""

    slots: Array
    nodes: Array
    leaves: Array
    """Where the leaves begin, for each tree whose slots are waiting to be added."""
    sums: Array


def prepare_trees(forest: Forest, used: Array, code_type: np.dtype) -> Trees:
    """Restate a forest for codes of the `used` inputs, in arrays of its own."""
    # Copies, because arrays that were unpickled read-only would need kernels of their own.
    starts, left, is_split = forest.tree_starts.copy(), forest.left.copy(), forest.left > 0
    splits, slot = np.flatnonzero(is_split), np.zeros(len(left), np.uint32)
    split_starts = np.searchsorted(splits, starts)
    _number_slots(starts, left, slot)
    own = forest.value.reshape(len(left), -1)[~is_split]
    width = -(-own.shape[1] // LANES) * LANES if forest.shares_trees else 1
    firsts = np.repeat(split_starts[:-1] + np.arange(len(starts) - 1), np.diff(split_starts) + 1)
    values: Array = aligned_zeros(len(own) * width, np.float64).reshape(-1, width)
    values[firsts + slot[~is_split], : own.shape[1]] = own
    values = values if forest.shares_trees else values.ravel()
    features = np.zeros(len(forest.thresholds) + 1, np.uint32)
    features[used] = np.arange(len(used))
    turn = (is_split & ~forest.missing_left).astype(code_type)
    tests = features[forest.column], turn, (forest.cut - turn).astype(code_type)
    return Trees(
        starts, left, *tests, forest.left_levels.copy(), slot, splits, split_starts, values
    )


def new_room(trees: Trees) -> Room:
    """Allocate one thread's working memory."""
    slots = aligned_zeros(_TREES_AT_ONCE * TILE_ROWS, trees.turn.dtype).reshape(-1, TILE_ROWS)
    sums = aligned_zeros(TILE_ROWS * trees.values[0].size, np.float64).reshape(TILE_ROWS, -1)
    return Room(slots, np.empty(TILE_ROWS, np.uint32), np.empty(_TREES_AT_ONCE, np.uint64), sums)


@kernel
def _number_slots(starts: Array, left: Array, slot: Array) -> None:
    for tree in range(len(starts) - 1):
        root, n_splits = starts[tree], 0
        for node in range(root, starts[tree + 1]):
            if left[node]:
                n_splits += 1
                slot[root + left[node]], slot[root + left[node] + 1] = slot[node], n_splits


@inline
def _lacks_level(levels: int, codes: Vector) -> Vector:
    """Pick each code's byte of the 32 bits first, so that lanes can stay a byte wide."""
    byte = (codes & 0) + (levels & 255)
    for place in range(1, 4):
        byte = where(codes >= 8 * place, levels >> 8 * place & 255, byte)
    return (byte >> (codes & 7)) & 1 == 0


@routine
def _sweep(trees: Trees, tree: int, codes: Array, first: int, slots: Array) -> None:
    own, splits = load_tile(slots, 0) & 0, trees.splits[trees.split_starts[tree] :]
    for place in range(trees.split_starts[tree + 1] - trees.split_starts[tree]):
        node = np.uint64(splits[place])
        tile = load_tile(codes, trees.feature[node] * codes.shape[1] + first)
        here = own == trees.slot[node]
        if trees.left_levels[node]:
            own = where(here & _lacks_level(trees.left_levels[node], tile), place + 1, own)
        else:
            own = where(here & (tile - trees.turn[node] > trees.last_left[node]), place + 1, own)
    store(slots, 0, own)


@routine
def _walk(trees: Trees, tree: int, codes: Array, first: int, places: Array) -> None:
    """Move each row one level at a time, so that the rows' memory reads overlap."""
    root = trees.starts[tree]
    for row in range(len(places)):
        places[row] = 0
    moving = trees.left[root]
    while moving:
        moving = 0
        for row in range(len(places)):
            node = np.uint64(root + places[row])
            left, code = trees.left[node], codes[trees.feature[node], np.uint64(first + row)]
            levels = trees.left_levels[node]
            by_value = codes.dtype.type(code - trees.turn[node]) > trees.last_left[node]
            by_level = np.uint32(levels >> (code & 31)) & 1 == 0
            right = (by_value & (levels == 0)) | ((levels != 0) & by_level)
            places[row] += (left + right - places[row]) * (left > 0)
            moving |= left
    for row in range(len(places)):
        places[row] = trees.slot[np.uint64(root + places[row])]


@inline
def _add_one(values: Array, leaf: int, slots: Array, sums: Array) -> None:
    """Add a tree, whose leaves begin at `leaf`. Numba keeps only the branch for its kind."""
    own = values[leaf:]
    if values.ndim == 1:
        for row in range(len(slots)):
            sums.flat[row] += own[slots[row]]
    else:
        for part in range(0, sums.shape[1], LANES):
            for row in range(len(slots)):
                at = row * sums.shape[1] + part
                store(sums, at, load(sums, at) + load(own, slots[row] * sums.shape[1] + part))


@inline
def _add_four(values: Array, leaves: Array, slots: Array, size: int, sums: Array) -> None:
    """Add swept trees in order, reading and writing each sum just once."""
    if values.ndim == 1:
        for row in range(size):
            total = sums.flat[row]
            for place in range(_TREES_AT_ONCE):
                total += values[leaves[place] + np.uint64(slots[place, row])]
            sums.flat[row] = total
    else:
        for part in range(0, sums.shape[1], LANES):
            for row in range(size):
                totals = load(sums, row * sums.shape[1] + part)
                for place in range(_TREES_AT_ONCE):
                    leaf = leaves[place] + np.uint64(slots[place, row])
                    totals = totals + load(values, np.int64(leaf) * sums.shape[1] + part)
                store(sums, row * sums.shape[1] + part, totals)


@routine
def _add_to_tile(
    trees: Trees, chosen: Array, step: int, codes: Array, first: int, size: int, room: Room
) -> None:
    """Add every `step`-th of the chosen trees to the sums of a tile."""
    n_waiting, nodes = 0, room.nodes[:size]
    for at in range(0, len(chosen), step):
        tree = chosen[at]
        n_splits = trees.split_starts[tree + 1] - trees.split_starts[tree]
        sweeps = n_splits <= _MOST_SPLITS_TO_SWEEP and size >= _FEWEST_ROWS_TO_SWEEP
        if sweeps:
            _sweep(trees, tree, codes, first, room.slots[n_waiting])
        room.leaves[n_waiting] = trees.split_starts[tree] + tree
        n_waiting += 1
        if sweeps and n_waiting == _TREES_AT_ONCE:
            _add_four(trees.values, room.leaves, room.slots, size, room.sums)
            n_waiting = 0
        elif not sweeps or at + step >= len(chosen):
            for place in range(n_waiting):
                if sweeps or place < n_waiting - 1:
                    for row in range(size):
                        nodes[row] = room.slots[place, row]
                else:
                    _walk(trees, tree, codes, first, nodes)
                _add_one(trees.values, room.leaves[place], nodes, room.sums)
            n_waiting = 0


@kernel
def add_trees(
    trees: Trees, chosen: Array, codes: Array, scores: Array, start: int, stop: int, room: Room
) -> None:
    """Add trees to `scores[:, start:stop]`. Unless shared, they come in sets of one an output.

    `codes` begins at row `start`, and has at least a tile of spare columns.
    """
    step = len(scores) if room.sums.shape[1] == 1 else 1
    for output in range(step):
        own = scores[output : output + len(scores) // step]
        # Few enough trees to stay in cache while all the rows pass through them.
        for at in range(output, len(chosen), _TREES_IN_CACHE * step):
            some = chosen[at : at + _TREES_IN_CACHE * step]
            for first in range(0, stop - start, TILE_ROWS):
                size = min(TILE_ROWS, stop - start - first)
                for place in range(len(own)):
                    for row in range(size):
                        room.sums[row, place] = own[place, np.uint64(start + first + row)]
                _add_to_tile(trees, some, step, codes, first, size, room)
                for place in range(len(own)):
                    for row in range(size):
                        own[place, np.uint64(start + first + row)] = room.sums[row, place]
