"""Sets of a tile's rows, a bit a row, and the tables that say which rows a split sends right.

A set is one vector of words. Bit `b` of its byte `j` stands for row `64 * b + j`, so that eight
vectors of byte codes become eight sets, one for each bit of the code, by a few shifts.

A code passes a cut if its high four bits pass the cut's, or equal them while its low four do. A
feature's *page* has a set for each of those halves, so any of its splits costs three reads. A
feature with more codes than a byte holds has several pages, each for a range of them.
"""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, inline, routine
from stagewise.jit.vectors import LANES, load, store
from stagewise.model.coded_trees import Trees

TILE_ROWS = 64 * LANES
EVERY_ROW = np.uint64(2**64 - 1)
_PAGE_CUTS = 254
_HIGH, _HIGH_OR_MISSING, _LOW, _PAGE_SETS = 1, 17, 33, 49
"""Where a page's kinds of set begin. Before the first is the set of every row."""
_LEVEL_SETS = 8 * 16
"""The page of a category has the rows in each subset of each four levels."""
_LOWER_BITS = np.array([0x5555555555555555, 0x3333333333333333, 0x0F0F0F0F0F0F0F0F], np.uint64)


class Pages(NamedTuple):
    """The pages that some trees need, and where each of their splits reads."""

    feature: Array
    skipped: Array
    """The codes below a page's range."""
    starts: Array
    """Each page's first word, and then the number of words."""
    of_split: Array
    steps: Array
    """For each split, the words at which its slot's set and its three sets of a page begin.

    A split of levels has its slot's, then 0, its page's, and a bit for each level that goes right.
    """


def plan_pages(trees: Trees) -> Pages:
    """Find the pages for a forest."""
    splits, is_turned = trees.splits, trees.turn[trees.splits] > 0
    cuts = (trees.last_left[splits] + trees.turn[splits]).astype(np.int64)
    levels = trees.left_levels[splits]
    ranges = np.where(levels, 0, np.maximum(cuts - 1, 0) // _PAGE_CUTS)
    stride = int(ranges.max(initial=0)) + 1
    keys = trees.feature[splits].astype(np.int64) * stride + ranges
    is_used = np.bincount(keys) > 0
    used, pages = np.flatnonzero(is_used), (np.cumsum(is_used) - 1)[keys]
    sizes = np.full(len(used), _PAGE_SETS)
    sizes[pages[levels > 0]] = _LEVEL_SETS
    starts = np.cumsum([0, *sizes], dtype=np.int64) * LANES
    first, (high, low) = starts[pages], np.divmod(cuts - ranges * _PAGE_CUTS, 16)
    above = first + (np.where(is_turned, _HIGH_OR_MISSING, _HIGH) + high) * LANES
    steps = np.empty((len(splits), 4), np.uint32)
    steps[:, 0], steps[:, 1] = trees.slot[splits] * LANES, np.where(levels, 0, above)
    steps[:, 2] = np.where(levels, first, first + (_HIGH + high - 1) * LANES)
    steps[:, 3] = np.where(levels, ~levels, first + (_LOW + low) * LANES)
    return Pages(used // stride, used % stride * _PAGE_CUTS, starts, pages, steps)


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
def fill_page(codes: Array, skipped: int, tile: Array, bits: Array, page: Array) -> None:
    """Write one page from a tile's codes. `tile` and `bits` are two views of the same room."""
    for row in range(TILE_ROWS):
        code = np.int32(codes[row])
        tile[row] = min(max(np.int32(code - skipped), np.int32(code > 0)), np.int32(255))
    transpose(bits)
    if len(page) == _LEVEL_SETS * LANES:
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
