"""Evaluates split conditions on a chunk of 512 rows, through a range-encoded bitmap index.

A set of rows is a bit vector of one SIMD register. Bit `b` of its byte `j` stands for row
`64 * b + j`, so a few shifts turn eight vectors of byte codes into one set for each bit of a code.

A code exceeds a cut if its high four bits exceed the cut's, or equal them while its low four bits
do. A feature's index holds a set for each value of each half, so any condition takes three reads.
A feature with more codes than fit in a byte has one index for each range of codes.
"""

import numpy as np

from stagewise.jit import Array, Record, inline, routine
from stagewise.jit.vectors import LANES, Vector, load, store
from stagewise.model.predict.coded_forest import CodedForest

CHUNK_ROWS = 64 * LANES
ALL_ROWS = np.uint64(2**64 - 1)
_CUTS_PER_INDEX = 254
_HIGH, _HIGH_OR_MISSING, _LOW = 1, 17, 33
"""Where each kind of set begins in an index. Set 0 holds all the rows."""
INDEX_WORDS = 8 * 16 * LANES
"""A categorical feature needs the most: a set for each subset of each group of four levels."""
_LOWER_BITS = np.array([0x5555555555555555, 0x3333333333333333, 0x0F0F0F0F0F0F0F0F], np.uint64)

CONDITION = np.dtype(
    [(name, "u4") for name in ("feature", "base", "above", "reached", "low", "levels")]
)
"""`feature` and `base`, the number of codes below its range, identify an index. The next three are
word offsets of sets in it. `levels`, unless 0, replaces them with a bit for each left level."""


def describe_conditions(trees: CodedForest, splits: Array) -> Array:
    """Return a `CONDITION` record for each node in `splits`."""
    conditions = np.empty(len(splits), CONDITION)
    missing_right, levels = trees.missing_right[splits], trees.left_levels[splits]
    cuts = np.where(levels, 0, trees.last_left[splits] + missing_right).astype(np.int64)
    base = np.maximum(cuts - 1, 0) // _CUTS_PER_INDEX * _CUTS_PER_INDEX
    high, low = np.divmod(cuts - base, 16)
    conditions["feature"], conditions["levels"] = trees.feature[splits], levels
    conditions["base"] = base
    conditions["above"] = (np.where(missing_right, _HIGH_OR_MISSING, _HIGH) + high) * LANES
    conditions["reached"], conditions["low"] = (_HIGH + high - 1) * LANES, (_LOW + low) * LANES
    return conditions


@inline
def rows_right(condition: Record, index: Array) -> Vector:
    """Return the set of rows that `condition` sends right, given its feature's `index`."""
    if not condition.levels:
        return load(index, condition.above) | (
            load(index, condition.reached) & load(index, condition.low)
        )
    right = load(index, 0)
    for group in range(8):
        right = right | load(index, (16 * group + (~condition.levels >> 4 * group & 15)) * LANES)
    return right


@routine
def transpose(words: Array) -> None:
    """Turn eight vectors of bytes in `words` into the eight sets of their bits, or back."""
    for stage in range(3):
        gap = 1 << stage
        for pair in range(4):
            at = (pair // gap * 2 * gap + pair % gap) * LANES
            first, second = load(words, at), load(words, at + gap * LANES)
            differing = (first >> gap ^ second) & _LOWER_BITS[stage]
            store(words, at, first ^ differing << gap)
            store(words, at + gap * LANES, second ^ differing)


@routine
def build_index(
    codes: Array, condition: Record, code_bytes: Array, bits: Array, index: Array
) -> None:
    """Fill `index` for `condition` from a chunk's `codes`. `code_bytes` and `bits` share memory."""
    base = condition.base
    for row in range(CHUNK_ROWS):
        code = np.int32(codes[row])
        code_bytes[row] = min(max(np.int32(code - base), np.int32(code > 0)), np.int32(255))
    transpose(bits)
    if condition.levels:
        _fill_subsets(bits, index)
        return
    _fill_above(bits[4 * LANES :], index[_HIGH * LANES :])
    _fill_above(bits, index[_LOW * LANES :])
    store(index, 0, ALL_ROWS)
    missing = (load(index, _HIGH * LANES) | load(index, _LOW * LANES)) ^ ALL_ROWS
    for half in range(16):
        store(
            index, (_HIGH_OR_MISSING + half) * LANES, load(index, (_HIGH + half) * LANES) | missing
        )


@inline
def _fill_above(bits: Array, sets: Array) -> None:
    """Write to `sets[k]` the rows whose four `bits` make a number above `k`."""
    store(sets, 0, 0)
    for bit in range(4):
        has_bit = load(bits, bit * LANES)
        for lower in range(1 << bit):
            above = load(sets, lower * LANES)
            store(sets, (lower + (1 << bit)) * LANES, above & has_bit)
            store(sets, lower * LANES, above | has_bit)


@inline
def _fill_subsets(bits: Array, sets: Array) -> None:
    for code in range(32):
        equal, first = load(bits, 0) | ALL_ROWS, code // 4 * 16
        for bit in range(5):
            equal = equal & (load(bits, bit * LANES) ^ (code >> bit & 1) - 1)
        store(sets, first * LANES, 0)
        for subset in range(first, first + (1 << code % 4)):
            store(sets, (subset + (1 << code % 4)) * LANES, load(sets, subset * LANES) | equal)
