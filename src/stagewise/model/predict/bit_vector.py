"""Bit-vector prediction: scores 512 rows at once, with no branch that depends on a row.

Like QuickScorer (Lucchese et al., 2015), it evaluates the forest's conditions feature by feature,
and finds leaves by bitwise operations instead of traversal. QuickScorer keeps a bit for each leaf,
for one row. We keep a bit for each row of a *chunk*, for one node:

1. `bitmap_index` gives the set of rows that each distinct condition sends right.
2. Each split partitions its node's rows with one AND and one XOR.
3. Unions of those sets give each bit of the rows' leaf indices, which are transposed into bytes.
4. Leaf values are added in the order of the trees, so the sums equal a traversal's, bit for bit.

`coded_forest` defines conditions, subtrees, upper splits and leaf indices.
"""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, by_reference, inline, kernel, routine
from stagewise.jit.vectors import LANES, aligned_zeros, lane, load, load_sixteen, store
from stagewise.model.predict.bitmap_index import (
    ALL_ROWS,
    CHUNK_ROWS,
    INDEX_WORDS,
    build_index,
    describe_conditions,
    rows_right,
    transpose,
)
from stagewise.model.predict.coded_forest import CodedForest, find_conditions

MAX_SUBTREES = 2**11
"""Every node is visited, so trees with more subtrees are quicker to traverse."""
_BATCH_TREES, _SUBTREES_PER_BYTE = LANES, 64
_CHUNK_WORDS = CHUNK_ROWS // 8
_CACHE_STRIDE = 4 * _SUBTREES_PER_BYTE + 64
"""Padded, so that the trees' values do not fall into the same cache sets."""


@by_reference
class BitVectorPlan(NamedTuple):
    """A forest's splits, as word offsets into `BitVectorBuffers.node_rows` and `goes_right`."""

    conditions: Array
    upper: Array
    """Shape (n_subtrees, 2): each upper split's rows and condition. A tree's first entry is blank.

    The `k`-th split writes sets `2 * k - 1` and `2 * k`. On some processors a read waits for the
    address of every earlier write, so those addresses must not come from memory.
    """
    subtrees: Array
    """Shape (n_subtrees, 4): the conditions of the root and its two children, and then the rows."""


@by_reference
class BitVectorBuffers(NamedTuple):
    """One thread's working memory for a chunk."""

    needed: Array
    """The conditions to evaluate."""
    bitmap_index: Array
    goes_right: Array
    """An empty set, then the rows that each condition sends right."""
    node_rows: Array
    """The rows of the root and of each upper split's children."""
    subtree_rows: Array
    leaf_indices: Array
    """Shape (_BATCH_TREES, 2 * CHUNK_ROWS): the rows' low bytes, and then their high bytes."""
    leaf_index_bits: Array
    """The same memory, as words."""
    value_ranges: Array
    """Where the values of each tree of the batch begin, and then how many each has."""
    value_cache: Array
    """Those values at fixed offsets, which saves an addition on every read."""
    sums: Array


def plan_bit_vectors(trees: CodedForest) -> BitVectorPlan:
    """Restate the splits of `trees` as operations on sets of rows."""
    (representatives, conditions), splits = find_conditions(trees), trees.splits
    goes_right, steps = (conditions + 1) * LANES, trees.right_step[splits]
    tree_ids = np.repeat(np.arange(len(trees.starts) - 1), np.diff(trees.starts) // 2)
    upper, subtrees = (np.zeros((trees.subtree_starts[-1], size), np.uint32) for size in (2, 4))
    firsts, is_upper = trees.subtree_starts[tree_ids], steps == 0
    rights = trees.starts[tree_ids] + trees.left[splits] + 1
    numbers, node_rows = trees.leaf_index[rights] // 4, np.zeros(len(trees.left), np.uint32)
    for side in 0, 1:
        children, offsets = rights[is_upper] - side, (2 * numbers[is_upper] - side) * LANES
        node_rows[children] = offsets
        np.maximum.at(subtrees[:, 3], firsts[is_upper] + trees.leaf_index[children] // 4, offsets)
    upper[(firsts + numbers)[is_upper]] = np.column_stack([node_rows[splits], goes_right])[is_upper]
    places = np.where(steps == 2, 0, 1 + trees.leaf_index[splits] // 2 % 2)
    subtrees[(firsts + numbers)[~is_upper], places[~is_upper]] = goes_right[~is_upper]
    return BitVectorPlan(describe_conditions(trees, representatives), upper, subtrees)


def allocate_buffers(
    trees: CodedForest, plan: BitVectorPlan, max_subtrees: int
) -> BitVectorBuffers:
    """Allocate one thread's working memory, for trees of up to `max_subtrees` subtrees."""
    bits = aligned_zeros(_BATCH_TREES * 2 * _CHUNK_WORDS, np.uint64).reshape(_BATCH_TREES, -1)
    return BitVectorBuffers(
        needed=np.empty(len(plan.conditions) + 1, np.uint32),
        bitmap_index=aligned_zeros(INDEX_WORDS, np.uint64),
        goes_right=aligned_zeros((len(plan.conditions) + 1) * LANES, np.uint64),
        node_rows=aligned_zeros(2 * max_subtrees * LANES, np.uint64),
        subtree_rows=aligned_zeros((max_subtrees + 8) * LANES, np.uint64),
        leaf_indices=bits.view(np.uint8),
        leaf_index_bits=bits,
        value_ranges=np.zeros(2 * _BATCH_TREES, np.int64),
        value_cache=aligned_zeros(_BATCH_TREES * _CACHE_STRIDE, np.float64),
        sums=aligned_zeros(CHUNK_ROWS * trees.values[0].size, np.float64),
    )


@inline
def _partition_rows(upper: Array, subtrees: Array, buffers: BitVectorBuffers, bits: Array) -> None:
    """Find each subtree's rows, and write the two lowest bits of the leaf indices to `bits`."""
    goes_right, node_rows = buffers.goes_right, buffers.node_rows
    store(node_rows, 0, ALL_ROWS)
    for split in range(1, len(upper)):
        here = load(node_rows, upper[split, 0])
        right = here & load(goes_right, upper[split, 1])
        store(node_rows, (2 * split - 1) * LANES, here ^ right)
        store(node_rows, 2 * split * LANES, right)
    ones = twos = load(goes_right, 0)
    for subtree in range(len(subtrees)):
        here = load(node_rows, subtrees[subtree, 3])
        store(buffers.subtree_rows, subtree * LANES, here)
        right = here & load(goes_right, subtrees[subtree, 0])
        ones = ones | (here ^ right) & load(goes_right, subtrees[subtree, 1])
        ones, twos = ones | right & load(goes_right, subtrees[subtree, 2]), twos | right
    store(bits, 0, ones)
    store(bits, LANES, twos)


@inline
def _find_leaf_indices(
    upper: Array, subtrees: Array, buffers: BitVectorBuffers, bits: Array, n_bytes: int
) -> None:
    """Write one tree's leaf indices to `bits`. Subtrees give the higher bits, three at a time."""
    sets = buffers.subtree_rows
    for bit in range(2, 8):
        store(bits, bit * LANES, 0)
    for bit in range(8, 8 * n_bytes):
        store(bits, bit * LANES, 0)
    _partition_rows(upper, subtrees, buffers, bits)
    size, bit = len(subtrees), 2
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
            high = load(sets, at + 4 * LANES) | fifth | top
            ones, twos = ones | first | third | fifth | seventh, twos | middle | top
            fours = fours | high
            store(sets, group * LANES, load(sets, at) | first | middle | high)
        store(bits, bit * LANES, ones)
        store(bits, (bit + 1) * LANES, twos)
        store(bits, (bit + 2) * LANES, fours)
        bit += 3
    for byte in range(n_bytes):
        transpose(bits[byte * _CHUNK_WORDS :])


@inline
def _read_leaf_index(indices: Array, tree: int, row: int, is_wide: bool) -> int:
    at = np.uint64(2 * CHUNK_ROWS * tree + row)
    high = np.int64(indices.flat[at + np.uint64(CHUNK_ROWS)]) << 8 if is_wide else 0
    return np.int64(indices.flat[at]) + high  # type: ignore[return-value]


@routine
def _add_leaf_values(values: Array, buffers: BitVectorBuffers, size: int, is_wide: bool) -> None:
    """Add a batch of trees to the first `size` sums, in order, with one read and write of each.

    If `is_wide`, leaf indices take two bytes. Numba compiles only the branch for `values.ndim`.
    """
    ranges, indices, sums = buffers.value_ranges, buffers.leaf_indices, buffers.sums
    firsts, cache = load(ranges, 0), buffers.value_cache
    if values.ndim == 2:
        for part in range(0, values.shape[1], LANES):
            for row in range(size):
                totals = load(sums, row * values.shape[1] + part)
                for tree in range(_BATCH_TREES):
                    leaf = lane(firsts, tree) + _read_leaf_index(indices, tree, row, is_wide)
                    totals = totals + load(values, leaf * values.shape[1] + part)
                store(sums, row * values.shape[1] + part, totals)
    elif is_wide:
        for tree in range(_BATCH_TREES):
            tree_values = values[lane(firsts, tree) :]
            for row in range(size):
                sums[row] += tree_values[_read_leaf_index(indices, tree, row, True)]
    else:
        for tree in range(_BATCH_TREES):
            for leaf in range(0, max(1, ranges[_BATCH_TREES + tree]), 2 * LANES):
                store(cache, tree * _CACHE_STRIDE + leaf, load_sixteen(values, ranges[tree] + leaf))
        for row in range(size):
            total = sums[row]
            for tree in range(_BATCH_TREES):
                total += cache[tree * _CACHE_STRIDE + _read_leaf_index(indices, tree, row, False)]
            sums[row] = total


@routine
def _add_to_chunk(
    trees: CodedForest,
    plan: BitVectorPlan,
    tree_ids: Array,
    step: int,
    size: int,
    buffers: BitVectorBuffers,
) -> None:
    """Add every `step`-th tree of `tree_ids` to the sums of a chunk of `size` rows."""
    n_bytes = 1 + (len(buffers.subtree_rows) > (_SUBTREES_PER_BYTE + 8) * LANES)
    for first in range(0, len(tree_ids), step * _BATCH_TREES):
        for place in range(_BATCH_TREES):
            # Empty trees, which add zero, pad the last batch.
            start = stop = len(plan.subtrees)
            if first + place * step < len(tree_ids):
                tree = tree_ids[first + place * step]
                start, stop = trees.subtree_starts[tree], trees.subtree_starts[tree + 1]
            buffers.value_ranges[place] = 4 * start
            buffers.value_ranges[_BATCH_TREES + place] = 4 * (stop - start)
            bits = buffers.leaf_index_bits[place]
            _find_leaf_indices(
                plan.upper[start:stop], plan.subtrees[start:stop], buffers, bits, n_bytes
            )
        _add_leaf_values(trees.values, buffers, size, n_bytes > 1)


@inline
def _list_needed(trees: CodedForest, plan: BitVectorPlan, tree_ids: Array, needed: Array) -> int:
    """List in `needed` the conditions of `tree_ids`, or all if those are many. Return the count."""
    are_many, count = 2 * len(tree_ids) >= len(trees.starts), 0
    for entry in range(len(needed)):
        needed[entry] = are_many
    for tree in tree_ids[: 0 if are_many else len(tree_ids)]:
        for subtree in range(trees.subtree_starts[tree], trees.subtree_starts[tree + 1]):
            needed[plan.upper[subtree, 1] // LANES] = 1
            for part in range(3):
                needed[plan.subtrees[subtree, part] // LANES] = 1
    for condition in range(len(plan.conditions)):
        needed[count] = condition
        count += needed[condition + 1]
    return count


@routine
def _evaluate_conditions(
    conditions: Array, needed: Array, codes: Array, first: int, buffers: BitVectorBuffers
) -> None:
    """Fill `buffers.goes_right` for the `needed` conditions, on the chunk from row `first` on."""
    feature = base = -1
    for number in needed:
        condition = conditions[number]
        if condition.feature != feature or condition.base != base:
            feature, base = condition.feature, condition.base
            code_bytes, bits = buffers.leaf_indices[0], buffers.leaf_index_bits[0]  # Free for now.
            build_index(codes[feature, first:], condition, code_bytes, bits, buffers.bitmap_index)
        store(buffers.goes_right, (number + 1) * LANES, rows_right(condition, buffers.bitmap_index))


@kernel
def add_by_bit_vectors(
    trees: CodedForest,
    plan: BitVectorPlan,
    tree_ids: Array,
    codes: Array,
    scores: Array,
    rows: tuple[int, int],
    buffers: BitVectorBuffers,
) -> None:
    """Do what an `Adder` does. `codes` must be padded by a chunk."""
    needed = buffers.needed[: _list_needed(trees, plan, tree_ids, buffers.needed)]
    width = len(buffers.sums) // CHUNK_ROWS
    step = len(scores) if width == 1 else 1
    for first in range(rows[0], rows[1], CHUNK_ROWS):
        size = min(CHUNK_ROWS, rows[1] - first)
        _evaluate_conditions(plan.conditions, needed, codes, first - rows[0], buffers)
        for output in range(step):
            for place in range(len(scores) // step):
                output_scores, sums = scores[output + place, first:], buffers.sums[place:]
                for row in range(size):
                    sums[np.uint64(row * width)] = output_scores[row]
            _add_to_chunk(trees, plan, tree_ids[output:], step, size, buffers)
            for place in range(len(scores) // step):
                output_scores, sums = scores[output + place, first:], buffers.sums[place:]
                for row in range(size):
                    output_scores[row] = sums[np.uint64(row * width)]
