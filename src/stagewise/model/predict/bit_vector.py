"""Sends a tile of rows through each tree at once, as sets that each split parts in two."""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, inline, kernel, routine
from stagewise.jit.vectors import LANES, aligned_zeros, lane, load, load_sixteen, store
from stagewise.model.predict.coded_forest import CodedForest, find_tests
from stagewise.model.predict.row_sets import (
    EVERY_ROW,
    PAGE_WORDS,
    TILE_ROWS,
    describe_tests,
    fill_page,
    rows_right,
    transpose,
)

MOST_TWIGS = 2**11
"""A sweep visits every node, so from about here it is quicker to walk."""
_TREES_AT_ONCE, _BYTE_TWIGS = LANES, 64
_TILE_WORDS = TILE_ROWS // 8
_SHELF = 4 * _BYTE_TWIGS + 64
"""With spare places, so that the trees' values do not fall into the same cache sets."""


class Sweep(NamedTuple):
    """A forest's splits, as the words at which sets begin."""

    tests: Array
    trunk: Array
    """For each split of a trunk, after a blank entry: the set that it parts, and its test's.

    The `k`-th writes sets `2 * k - 1` and `2 * k`. On some machines a read waits until the place of
    every earlier write is known, so those places must not come from memory.
    """
    twigs: Array
    """For each twig, the answers at its root and its two children, and then its own set."""


class Room(NamedTuple):
    """One thread's working memory for a tile."""

    needed: Array
    """The tests to make."""
    page: Array
    answers: Array
    """An empty set, then the rows that each test sends right."""
    parts: Array
    """The sets that a trunk makes."""
    sets: Array
    """The rows in each twig."""
    slots: Array
    """For each tree that waits to be added, the low bytes of its rows' slots, then the high."""
    slot_bits: Array
    """The same memory, as words."""
    leaves: Array
    """Where the values of those trees begin, and then how many each has."""
    shelf: Array
    """A copy of those values at fixed places, which saves an addition for every read."""
    sums: Array


def plan_sweep(trees: CodedForest) -> Sweep:
    """Restate a forest's splits."""
    (dataset, places), splits = find_tests(trees), trees.splits
    answers, slots, strides = (places + 1) * LANES, trees.slot[splits], trees.stride[splits]
    owners = np.repeat(np.arange(len(trees.starts) - 1), np.diff(trees.starts) // 2)
    trunk, twigs = (np.zeros((trees.twig_starts[-1], size), np.uint32) for size in (2, 4))
    firsts, is_trunk = trees.twig_starts[owners], strides == 0
    rights = trees.starts[owners] + trees.left[splits] + 1
    numbers, sets = trees.slot[rights] // 4, np.zeros(len(trees.left), np.uint32)
    for side in 0, 1:
        children, own = rights[is_trunk] - side, (2 * numbers[is_trunk] - side) * LANES
        sets[children] = own
        np.maximum.at(twigs[:, 3], firsts[is_trunk] + trees.slot[children] // 4, own)
    trunk[(firsts + numbers)[is_trunk]] = np.column_stack([sets[splits], answers])[is_trunk]
    places = np.where(strides == 2, 0, 1 + slots // 2 % 2)
    twigs[(firsts + numbers)[~is_trunk], places[~is_trunk]] = answers[~is_trunk]
    return Sweep(describe_tests(trees, dataset), trunk, twigs)


def new_room(trees: CodedForest, sweep: Sweep, most_twigs: int) -> Room:
    """Allocate one thread's working memory."""
    bits = aligned_zeros(_TREES_AT_ONCE * 2 * _TILE_WORDS, np.uint64).reshape(_TREES_AT_ONCE, -1)
    return Room(
        needed=np.empty(len(sweep.tests) + 1, np.uint32),
        page=aligned_zeros(PAGE_WORDS, np.uint64),
        answers=aligned_zeros((len(sweep.tests) + 1) * LANES, np.uint64),
        parts=aligned_zeros(2 * most_twigs * LANES, np.uint64),
        sets=aligned_zeros((most_twigs + 8) * LANES, np.uint64),
        slots=bits.view(np.uint8),
        slot_bits=bits,
        leaves=np.zeros(2 * _TREES_AT_ONCE, np.int64),
        shelf=aligned_zeros(_TREES_AT_ONCE * _SHELF, np.float64),
        sums=aligned_zeros(TILE_ROWS * trees.values[0].size, np.float64),
    )


@inline
def _split_sets(trunk: Array, twigs: Array, room: Room, bits: Array) -> None:
    """Find each twig's rows, and the sets of the two lowest bits of the slots."""
    answers, parts = room.answers, room.parts
    store(parts, 0, EVERY_ROW)
    for split in range(1, len(trunk)):
        here = load(parts, trunk[split, 0])
        right = here & load(answers, trunk[split, 1])
        store(parts, (2 * split - 1) * LANES, here ^ right)
        store(parts, 2 * split * LANES, right)
    ones = twos = load(answers, 0)
    for twig in range(len(twigs)):
        here = load(parts, twigs[twig, 3])
        store(room.sets, twig * LANES, here)
        right = here & load(answers, twigs[twig, 0])
        ones = ones | (here ^ right) & load(answers, twigs[twig, 1])
        ones, twos = ones | right & load(answers, twigs[twig, 2]), twos | right
    store(bits, 0, ones)
    store(bits, LANES, twos)


@inline
def _find_slots(trunk: Array, twigs: Array, room: Room, bits: Array, n_bytes: int) -> None:
    """Write each row's slot in a tree. The twigs' sets give its higher bits, three at a time."""
    sets = room.sets
    for bit in range(2, 8):
        store(bits, bit * LANES, 0)
    for bit in range(8, 8 * n_bytes):
        store(bits, bit * LANES, 0)
    _split_sets(trunk, twigs, room, bits)
    size, bit = len(twigs), 2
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
    leaves, slots, sums, shelf = load(room.leaves, 0), room.slots, room.sums, room.shelf
    if values.ndim == 2:
        for part in range(0, values.shape[1], LANES):
            for row in range(size):
                totals = load(sums, row * values.shape[1] + part)
                for place in range(_TREES_AT_ONCE):
                    leaf = lane(leaves, place) + _read_slot(slots, place, row, is_wide)
                    totals = totals + load(values, leaf * values.shape[1] + part)
                store(sums, row * values.shape[1] + part, totals)
    elif is_wide:
        for place in range(_TREES_AT_ONCE):
            own = values[lane(leaves, place) :]
            for row in range(size):
                sums[row] += own[_read_slot(slots, place, row, True)]
    else:
        for place in range(_TREES_AT_ONCE):
            for slot in range(0, max(1, room.leaves[_TREES_AT_ONCE + place]), 2 * LANES):
                store(shelf, place * _SHELF + slot, load_sixteen(values, room.leaves[place] + slot))
        for row in range(size):
            total = sums[row]
            for place in range(_TREES_AT_ONCE):
                total += shelf[place * _SHELF + _read_slot(slots, place, row, False)]
            sums[row] = total


@routine
def _add_to_tile(
    trees: CodedForest, sweep: Sweep, chosen: Array, step: int, size: int, room: Room
) -> None:
    """Add every `step`-th of the chosen trees to the sums of a tile."""
    n_bytes = 1 + (len(room.sets) > (_BYTE_TWIGS + 8) * LANES)
    for first in range(0, len(chosen), step * _TREES_AT_ONCE):
        for place in range(_TREES_AT_ONCE):
            # A tree of no twigs, worth zero, fills up the last batch.
            start = stop = len(sweep.twigs)
            if first + place * step < len(chosen):
                tree = chosen[first + place * step]
                start, stop = trees.twig_starts[tree], trees.twig_starts[tree + 1]
            room.leaves[place], room.leaves[_TREES_AT_ONCE + place] = 4 * start, 4 * (stop - start)
            bits = room.slot_bits[place]
            _find_slots(sweep.trunk[start:stop], sweep.twigs[start:stop], room, bits, n_bytes)
        _add_waiting(trees.values, room, size, n_bytes > 1)


@inline
def _list_needed(trees: CodedForest, sweep: Sweep, chosen: Array, needed: Array) -> int:
    """List the tests of some trees, or all tests if the trees are many, and count them."""
    are_many, count = 2 * len(chosen) >= len(trees.starts), 0
    for answer in range(len(needed)):
        needed[answer] = are_many
    for tree in chosen[: 0 if are_many else len(chosen)]:
        for twig in range(trees.twig_starts[tree], trees.twig_starts[tree + 1]):
            needed[sweep.trunk[twig, 1] // LANES] = 1
            for part in range(3):
                needed[sweep.twigs[twig, part] // LANES] = 1
    for test in range(len(sweep.tests)):
        needed[count] = test
        count += needed[test + 1]
    return count


@routine
def _answer(tests: Array, needed: Array, codes: Array, first: int, room: Room) -> None:
    """Make some tests on the tile that begins at `first`."""
    feature = skipped = -1
    for number in needed:
        test = tests[number]
        if test.feature != feature or test.skipped != skipped:
            feature, skipped = test.feature, test.skipped
            fill_page(codes[feature, first:], test, room.slots[0], room.slot_bits[0], room.page)
        store(room.answers, (number + 1) * LANES, rows_right(test, room.page))


@kernel
def sweep_trees(
    trees: CodedForest,
    sweep: Sweep,
    chosen: Array,
    codes: Array,
    scores: Array,
    rows: tuple[int, int],
    room: Room,
) -> None:
    """Add trees to some rows' scores. `codes` begins at the first, and has a tile to spare."""
    needed = room.needed[: _list_needed(trees, sweep, chosen, room.needed)]
    width = len(room.sums) // TILE_ROWS
    step = len(scores) if width == 1 else 1
    for first in range(rows[0], rows[1], TILE_ROWS):
        size = min(TILE_ROWS, rows[1] - first)
        _answer(sweep.tests, needed, codes, first - rows[0], room)
        for output in range(step):
            for place in range(len(scores) // step):
                own, sums = scores[output + place, first:], room.sums[place:]
                for row in range(size):
                    sums[np.uint64(row * width)] = own[row]
            _add_to_tile(trees, sweep, chosen[output:], step, size, room)
            for place in range(len(scores) // step):
                own, sums = scores[output + place, first:], room.sums[place:]
                for row in range(size):
                    own[row] = sums[np.uint64(row * width)]
