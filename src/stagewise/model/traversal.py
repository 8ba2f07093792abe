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
    """The leaves' values, each tree's in the order of their slots, padded to whole vectors."""


class Room(NamedTuple):
    """One thread's working memory for a tile."""

    slots: Array
    nodes: Array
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
    values = aligned_zeros(len(own) * width, np.float64).reshape(-1, width)
    values[firsts + slot[~is_split], : own.shape[1]] = own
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
    sums = aligned_zeros(TILE_ROWS * trees.values.shape[1], np.float64).reshape(TILE_ROWS, -1)
    return Room(slots, np.empty(TILE_ROWS, np.uint32), sums)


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
def _first_leaf(trees: Trees, tree: int) -> int:
    return trees.split_starts[tree] + tree


@inline
def _add_one(slots: Array, values: Array, sums: Array) -> None:
    width = sums.shape[1]
    for row in range(len(slots) if width == 1 else 0):
        sums.flat[row] += values.flat[slots[row]]
    for part in range(0, width if width > 1 else 0, LANES):
        for row in range(len(slots)):
            at = row * width + part
            store(sums, at, load(sums, at) + load(values, slots[row] * width + part))


@inline
def _add_four(trees: Trees, chosen: Array, step: int, room: Room, size: int) -> None:
    """Add swept trees in order, reading and writing each sum just once."""
    first = trees.values[_first_leaf(trees, chosen[0]) :]
    second = trees.values[_first_leaf(trees, chosen[step]) :]
    third = trees.values[_first_leaf(trees, chosen[2 * step]) :]
    fourth = trees.values[_first_leaf(trees, chosen[3 * step]) :]
    slots, sums, width = room.slots, room.sums, room.sums.shape[1]
    for row in range(size if width == 1 else 0):
        total = sums.flat[row] + first.flat[slots[0, row]]
        total = total + second.flat[slots[1, row]] + third.flat[slots[2, row]]
        sums.flat[row] = total + fourth.flat[slots[3, row]]
    for part in range(0, width if width > 1 else 0, LANES):
        for row in range(size):
            both = load(sums, row * width + part) + load(first, slots[0, row] * width + part)
            both = both + load(second, slots[1, row] * width + part)
            both = both + load(third, slots[2, row] * width + part)
            store(sums, row * width + part, both + load(fourth, slots[3, row] * width + part))


@routine
def _add_to_tile(
    trees: Trees, chosen: Array, step: int, codes: Array, first: int, size: int, room: Room
) -> None:
    """Add every `step`-th of the chosen trees to the sums of a tile."""
    at = 0
    while at < len(chosen):
        n_swept = 0
        for place in range(at, min(at + _TREES_AT_ONCE * step, len(chosen)), step):
            n_splits = trees.split_starts[chosen[place] + 1] - trees.split_starts[chosen[place]]
            if n_splits > _MOST_SPLITS_TO_SWEEP or size < _FEWEST_ROWS_TO_SWEEP:
                break
            _sweep(trees, chosen[place], codes, first, room.slots[n_swept])
            n_swept += 1
        if n_swept == _TREES_AT_ONCE:
            _add_four(trees, chosen[at:], step, room, size)
        elif not n_swept:
            _walk(trees, chosen[at], codes, first, room.nodes[:size])
            _add_one(room.nodes[:size], trees.values[_first_leaf(trees, chosen[at]) :], room.sums)
        for place in range(n_swept % _TREES_AT_ONCE):
            _add_one(
                room.slots[place, :size],
                trees.values[_first_leaf(trees, chosen[at + place * step]) :],
                room.sums,
            )
        at += max(n_swept, 1) * step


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
