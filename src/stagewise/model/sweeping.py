"""Sends a tile of rows through each tree at once, as sets that each split parts in two."""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, inline, kernel, routine
from stagewise.jit.vectors import LANES, aligned_zeros, lane, load, store
from stagewise.model.coded_trees import Trees
from stagewise.model.row_sets import EVERY_ROW, TILE_ROWS, Pages, fill_page, transpose

MOST_LEAVES = 2**12
"""A sweep visits every node, so from about here it is quicker to walk."""
_TREES_AT_ONCE, _BYTE_SLOTS = LANES, 256
_TILE_WORDS = TILE_ROWS // 8


class Room(NamedTuple):
    """One thread's working memory for a tile."""

    tables: Array
    is_needed: Array
    """For each page."""
    sets: Array
    """The rows in each slot."""
    slots: Array
    """For each tree that waits to be added, the low bytes of its rows' slots, then the high."""
    slot_bits: Array
    """The same memory, as words."""
    leaves: Array
    """Where the values of those trees begin."""
    sums: Array


def new_room(trees: Trees, pages: Pages, most_leaves: int) -> Room:
    """Allocate one thread's working memory."""
    bits = aligned_zeros(_TREES_AT_ONCE * 2 * _TILE_WORDS, np.uint64).reshape(_TREES_AT_ONCE, -1)
    return Room(
        tables=aligned_zeros(pages.starts[-1], np.uint64),
        is_needed=np.zeros(len(pages.feature), np.bool_),
        sets=aligned_zeros((most_leaves + 8) * LANES, np.uint64),
        slots=bits.view(np.uint8),
        slot_bits=bits,
        leaves=np.zeros(_TREES_AT_ONCE, np.int64),
        sums=aligned_zeros(TILE_ROWS * trees.values[0].size, np.float64),
    )


@inline
def _split_sets(steps: Array, tables: Array, sets: Array) -> None:
    """Put every row in the root's slot, and make each split in turn."""
    store(sets, 0, EVERY_ROW)
    for place in range(len(steps)):
        slot, above, reached, low = (
            steps[place, 0],
            steps[place, 1],
            steps[place, 2],
            steps[place, 3],
        )
        if above:
            right = load(tables, above) | (load(tables, reached) & load(tables, low))
        else:
            right = load(tables, reached)
            for group in range(8):
                right = right | load(
                    tables, reached + (16 * group + (low >> 4 * group & 15)) * LANES
                )
        here = load(sets, slot)
        store(sets, slot, here ^ (here & right))
        store(sets, (place + 1) * LANES, here & right)


@routine
def _find_slots(steps: Array, tables: Array, sets: Array, bits: Array, n_bytes: int) -> None:
    """Write each row's slot in a tree, by gathering the sets into those of the slots' bits."""
    _split_sets(steps, tables, sets)
    for bit in range(8 * n_bytes):
        store(bits, bit * LANES, 0)
    size, bit = len(steps) + 1, 0
    while size > 1:
        for spare in range(7):
            store(sets, (size + spare) * LANES, 0)
        size = (size + 7) // 8
        ones = twos = fours = load(sets, 0) & 0
        for group in range(size):
            at = 8 * group * LANES
            first, third = load(sets, at + LANES), load(sets, at + 3 * LANES)
            fifth, seventh = load(sets, at + 5 * LANES), load(sets, at + 7 * LANES)
            middle, top = load(sets, at + 2 * LANES) | third, load(sets, at + 6 * LANES) | seventh
            upper = load(sets, at + 4 * LANES) | fifth | top
            ones, twos = ones | first | third | fifth | seventh, twos | middle | top
            fours = fours | upper
            store(sets, group * LANES, load(sets, at) | first | middle | upper)
        store(bits, bit * LANES, ones)
        store(bits, (bit + 1) * LANES, twos)
        store(bits, (bit + 2) * LANES, fours)
        bit += 3
    for byte in range(n_bytes):
        transpose(bits[byte * _TILE_WORDS :])


@inline
def _read_slot(slots: Array, place: int, row: int, is_wide: bool) -> int:
    at = np.uint64(2 * TILE_ROWS * place + row)
    high = np.int64(slots.flat[at + np.uint64(TILE_ROWS)]) << 8 if is_wide else 0
    return np.int64(slots.flat[at]) + high  # type: ignore[return-value]


@routine
def _add_waiting(values: Array, room: Room, size: int, is_wide: bool) -> None:
    """Add the waiting trees in order, with one read and one write of each sum.

    Numba keeps only the branch for the kind of `values`.
    """
    leaves, slots, sums = load(room.leaves, 0), room.slots, room.sums
    if values.ndim == 1:
        for row in range(size):
            total = sums[row]
            for place in range(_TREES_AT_ONCE):
                total += values[lane(leaves, place) :][_read_slot(slots, place, row, is_wide)]
            sums[row] = total
    else:
        width = values.shape[1]
        for part in range(0, width, LANES):
            for row in range(size):
                totals = load(sums, row * width + part)
                for place in range(_TREES_AT_ONCE):
                    leaf = lane(leaves, place) + _read_slot(slots, place, row, is_wide)
                    totals = totals + load(values, leaf * width + part)
                store(sums, row * width + part, totals)


@inline
def _add_to_tile(
    trees: Trees, steps: Array, chosen: Array, step: int, size: int, room: Room
) -> None:
    """Add every `step`-th of the chosen trees to the sums of a tile."""
    n_bytes = 1 + (len(room.sets) > (_BYTE_SLOTS + 8) * LANES)
    for first in range(0, len(chosen), step * _TREES_AT_ONCE):
        for place in range(_TREES_AT_ONCE):
            # A tree of one leaf, worth zero, fills up the last batch.
            start, stop, leaf = 0, 0, len(trees.values) - 1
            if first + place * step < len(chosen):
                tree = chosen[first + place * step]
                start, stop = trees.split_starts[tree], trees.split_starts[tree + 1]
                leaf = start + tree
            room.leaves[place] = leaf
            _find_slots(steps[start:stop], room.tables, room.sets, room.slot_bits[place], n_bytes)
        _add_waiting(trees.values, room, size, n_bytes > 1)


@kernel
def sweep_trees(
    trees: Trees,
    pages: Pages,
    chosen: Array,
    codes: Array,
    scores: Array,
    rows: tuple[int, int],
    room: Room,
) -> None:
    """Add trees to some rows' scores. `codes` begins at the first, and has a tile to spare."""
    # A few trees need few of a wide table's pages.
    are_many, width = len(chosen) >= len(room.is_needed), len(room.sums) // TILE_ROWS
    for page in range(len(room.is_needed)):
        room.is_needed[page] = are_many
    for tree in chosen[: 0 if are_many else len(chosen)]:
        for split in range(trees.split_starts[tree], trees.split_starts[tree + 1]):
            room.is_needed[pages.of_split[split]] = True
    step = len(scores) if width == 1 else 1
    for first in range(rows[0], rows[1], TILE_ROWS):
        size = min(TILE_ROWS, rows[1] - first)
        for page in range(len(room.is_needed)):
            if room.is_needed[page]:
                own, sets = (
                    codes[pages.feature[page], first - rows[0] :],
                    room.tables[pages.starts[page] : pages.starts[page + 1]],
                )
                fill_page(own, pages.skipped[page], room.slots[0], room.slot_bits[0], sets)
        for output in range(step):
            for place in range(len(scores) // step):
                for row in range(size):
                    room.sums[np.uint64(row * width + place)] = scores[
                        output + place, np.uint64(first + row)
                    ]
            _add_to_tile(trees, pages.steps, chosen[output:], step, size, room)
            for place in range(len(scores) // step):
                for row in range(size):
                    scores[output + place, np.uint64(first + row)] = room.sums[
                        np.uint64(row * width + place)
                    ]
