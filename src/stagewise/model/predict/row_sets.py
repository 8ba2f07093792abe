"""Sets of a tile's rows, a bit a row, and how to find the set that a split sends right.

A set is one vector of words. Bit `b` of its byte `j` stands for row `64 * b + j`, so that eight
vectors of byte codes become eight sets, one for each bit of the code, by a few shifts.

A code passes a cut if its high four bits pass the cut's, or equal them while its low four do. A
feature's *page* has a set for each of those halves, from which any of its tests takes three reads.
A feature with more codes than a byte holds has several pages, each for a range of them.
"""

import numpy as np

from stagewise.jit import Array, Record, inline, routine
from stagewise.jit.vectors import LANES, Vector, load, store
from stagewise.model.predict.coded_forest import CodedForest

TILE_ROWS = 64 * LANES
EVERY_ROW = np.uint64(2**64 - 1)
_PAGE_CUTS = 254
_HIGH, _HIGH_OR_MISSING, _LOW = 1, 17, 33
"""Where a page's kinds of set begin. Before the first is the set of every row."""
PAGE_WORDS = 8 * 16 * LANES
"""The page of a category is the largest: it has the rows in each subset of each four levels."""
_LOWER_BITS = np.array([0x5555555555555555, 0x3333333333333333, 0x0F0F0F0F0F0F0F0F], np.uint64)

TEST = np.dtype(
    [(name, "u4") for name in ("feature", "skipped", "above", "reached", "low", "levels")]
)
"""A page, by its feature and the codes below its range. Then the words at which three of its sets
begin, or else a bit for each level that goes left."""


def describe_tests(trees: CodedForest, splits: Array) -> Array:
    """Return the `TEST` of each of some splits."""
    tests, turns, levels = (
        np.empty(len(splits), TEST),
        trees.missing_right[splits],
        trees.left_levels[splits],
    )
    cuts = np.where(levels, 0, trees.last_left[splits] + turns).astype(np.int64)
    skipped = np.maximum(cuts - 1, 0) // _PAGE_CUTS * _PAGE_CUTS
    high, low = np.divmod(cuts - skipped, 16)
    tests["feature"], tests["skipped"], tests["levels"] = trees.feature[splits], skipped, levels
    tests["above"] = (np.where(turns, _HIGH_OR_MISSING, _HIGH) + high) * LANES
    tests["reached"], tests["low"] = (_HIGH + high - 1) * LANES, (_LOW + low) * LANES
    return tests


@inline
def rows_right(test: Record, page: Array) -> Vector:
    """Return the set that a test sends right."""
    if not test.levels:
        return load(page, test.above) | (load(page, test.reached) & load(page, test.low))
    right = load(page, 0)
    for group in range(8):
        right = right | load(page, (16 * group + (~test.levels >> 4 * group & 15)) * LANES)
    return right


@routine
def transpose(words: Array) -> None:
    """Turn eight vectors of bytes into the eight sets of their bits, or back."""
    for stage in range(3):
        gap = 1 << stage
        for pair in range(4):
            at = (pair // gap * 2 * gap + pair % gap) * LANES
            first, second = load(words, at), load(words, at + gap * LANES)
            differing = (first >> gap ^ second) & _LOWER_BITS[stage]
            store(words, at, first ^ differing << gap)
            store(words, at + gap * LANES, second ^ differing)


@routine
def fill_page(codes: Array, test: Record, tile: Array, bits: Array, page: Array) -> None:
    """Write a test's page from a tile's codes. `tile` and `bits` are two views of the same room."""
    skipped = test.skipped
    for row in range(TILE_ROWS):
        code = np.int32(codes[row])
        tile[row] = min(max(np.int32(code - skipped), np.int32(code > 0)), np.int32(255))
    transpose(bits)
    if test.levels:
        _fill_subsets(bits, page)
        return
    _fill_above(bits[4 * LANES :], page[_HIGH * LANES :])
    _fill_above(bits, page[_LOW * LANES :])
    store(page, 0, EVERY_ROW)
    missing = (load(page, _HIGH * LANES) | load(page, _LOW * LANES)) ^ EVERY_ROW
    for half in range(16):
        store(page, (_HIGH_OR_MISSING + half) * LANES, load(page, (_HIGH + half) * LANES) | missing)


@inline
def _fill_above(bits: Array, sets: Array) -> None:
    """Write the rows whose four bits make more than 0, more than 1, and so on."""
    store(sets, 0, 0)
    for bit in range(4):
        own = load(bits, bit * LANES)
        for lower in range(1 << bit):
            above = load(sets, lower * LANES)
            store(sets, (lower + (1 << bit)) * LANES, above & own)
            store(sets, lower * LANES, above | own)


@inline
def _fill_subsets(bits: Array, sets: Array) -> None:
    for code in range(32):
        equal, first = load(bits, 0) | EVERY_ROW, code // 4 * 16
        for bit in range(5):
            equal = equal & (load(bits, bit * LANES) ^ (code >> bit & 1) - 1)
        store(sets, first * LANES, 0)
        for subset in range(first, first + (1 << code % 4)):
            store(sets, (subset + (1 << code % 4)) * LANES, load(sets, subset * LANES) | equal)
