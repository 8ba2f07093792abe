"""Keeps track of which rows are in which node.

Rows live in shards, and each shard is partitioned by itself. Within a shard, the rows sampled for
a tree form one segment and the others a second, which follows the splits but feeds no histogram.
"""

from typing import NamedTuple

import numpy as np

from stagewise.data.binned import BinnedRows
from stagewise.data.sparse import SparseBins
from stagewise.jit import Array, Record, inline, routine
from stagewise.jit.hashing import random_fraction
from stagewise.jit.intrinsics import prefetch, read_word
from stagewise.jit.vectors import (
    LANES,
    count_true,
    gather_bytes,
    load,
    load_sixteen,
    mask_bits,
    permute,
    store,
)
from stagewise.tree.nodes import GrowingTree, bin_goes_right, level_goes_right
from stagewise.tree.quantization import Derivatives

_MASKS = np.arange(2**LANES)[:, np.newaxis] >> np.arange(LANES) & 1
_TO_FRONT = np.argsort(-_MASKS, stable=True) @ 16 ** np.arange(LANES)
"""For each mask, the order for `permute` that brings the lanes in the mask to the front."""
_AHEAD = 512
SIDES_ROWS = 1024
"""Rows whose sides are found at a time, at the head of a thread's spare shard."""

Draw = tuple[float, int, int]
"""The share of rows to sample, the key, and the first row's position among all the examples."""


class Partition(NamedTuple):
    """Row numbers, ordered so that each node's are adjacent within each segment."""

    order: Array
    bounds: Array
    """`bounds[block, node, segment]` is a start and a stop in `order`."""


@routine
def plant_shard(
    partition: Partition, block: int, start: int, stop: int, draw: Draw, spare: Array
) -> int:
    """Put a shard's rows in the root, sample some of them, and return how many that took."""
    order, bounds = partition.order[start:stop], partition.bounds[block, 0]
    (share, key, origin), taken = draw, stop - start
    if share < 1.0:
        for position in range(taken):  # By itself, this loop vectorises.
            spare[position] = random_fraction(key, origin + position) < share
        taken = 0
        for position in range(stop - start):
            taken += spare[position]
        inside, outside = 0, taken
        for position in range(stop - start):
            chosen = spare[position]
            order[np.uint64(inside if chosen else outside)] = start + position
            inside, outside = inside + chosen, outside + 1 - chosen
    else:
        for position in range(taken):
            order[position] = start + position
    bounds[0, 0], bounds[0, 1] = start, start + taken
    if len(bounds) > 1:
        bounds[1, 0], bounds[1, 1] = start + taken, stop
    return taken


@inline
def _read_dense(binned: BinnedRows, feature: int, rows: Array, codes: Array) -> None:
    column = binned.by_column[feature * binned.n_rows * binned.width :]
    n_gathered = len(rows) & -16 if binned.width == 1 else 0
    for position in range(0, n_gathered, 16):
        prefetch(rows, position + _AHEAD)
        prefetch(column, rows[position] + 4 * _AHEAD)
        prefetch(column, rows[position + 8] + 4 * _AHEAD)
        store(codes, position, gather_bytes(column, 0, load_sixteen(rows, position)))
    mask = (1 << 8 * binned.width) - 1
    for position in range(n_gathered, len(rows)):
        codes[position] = read_word(column, rows[position] * binned.width) & mask


@inline
def _read_sparse(entries: SparseBins, feature: int, rows: Array, codes: Array) -> None:
    """Both lists of rows ascend, so gallop through the feature's to each of the node's."""
    entry, end = entries.feature_starts[feature], entries.feature_starts[feature + 1]
    for position in range(len(rows)):
        row, step = rows[position], 1
        while entry < end and entries.rows[np.uint64(entry)] < row:
            fits = entry + step < end and entries.rows[np.uint64(entry + step)] < row
            entry, step = (entry + step, 2 * step) if fits else (entry + 1, 1)
        stored = entry < end and entries.rows[np.uint64(entry)] == row
        codes[position] = entries.codes[entry] if stored else entries.zero_codes[feature]


@routine
def find_sides(binned: BinnedRows, split: Record, rows: Array, sides: Array) -> None:
    """Set `sides` to 1 for the rows that a split sends right, and to 0 for the others."""
    if binned.width:
        _read_dense(binned, split.feature, rows, sides)
    else:
        _read_sparse(binned.sparse, split.feature, rows, sides)
    left_levels, last_left, missing_left = split.left_levels, split.last_left, split.missing_left
    if left_levels:
        for position in range(len(rows)):
            sides[position] = level_goes_right(left_levels, sides[position])
    else:
        for position in range(len(rows)):
            sides[position] = bin_goes_right(last_left, missing_left, sides[position])


@routine
def _split_rows(binned: BinnedRows, split: Record, rows: Array, spare: Array, sides: Array) -> int:
    """Put the rows that go left before the others, keeping their order, and count them."""
    n_left = n_right = 0
    for first in range(0, len(rows), SIDES_ROWS):
        block = rows[first : first + SIDES_ROWS]
        find_sides(binned, split, block, sides)
        for position in range(0, len(block) & -LANES, LANES):
            numbers, right = load(block, position), load(sides, position) > 0
            lefts = mask_bits(right) ^ ((1 << LANES) - 1)
            store(rows, n_left, permute(numbers, _TO_FRONT[lefts]))
            store(spare, n_right, permute(numbers, _TO_FRONT[mask_bits(right)]))
            n_left, n_right = n_left + LANES - count_true(right), n_right + count_true(right)
        for position in range(len(block) & -LANES, len(block)):
            rows[n_left] = spare[n_right] = block[position]
            n_left, n_right = n_left + 1 - sides[position], n_right + sides[position]
    for position in range(n_right):
        rows[np.uint64(n_left + position)] = spare[position]
    return n_left


@inline
def split_shard(
    binned: BinnedRows,
    partition: Partition,
    tree: GrowingTree,
    node: int,
    block: int,
    spare: Array,
) -> None:
    """Move a node's rows in one shard to its children."""
    bounds, left = partition.bounds[block], tree.nodes[node].left
    for segment in range(bounds.shape[1]):
        start, stop = bounds[node, segment, 0], bounds[node, segment, 1]
        rows = partition.order[start:stop]
        middle = start + _split_rows(binned, tree.splits[node], rows, spare[SIDES_ROWS:], spare)
        bounds[left, segment, 0], bounds[left, segment, 1] = start, middle
        bounds[left + 1, segment, 0], bounds[left + 1, segment, 1] = middle, stop


@inline
def count_rows(partition: Partition, node: int) -> int:
    """Count a node's sampled rows."""
    bounds, count = partition.bounds[:, node], 0
    for block in range(len(bounds)):
        count += bounds[block, 0, 1] - bounds[block, 0, 0]
    return count


@routine
def gather_rows(partition: Partition, node: int, first: int, last: int, out: Array) -> None:
    """Copy the sampled rows of a node from its `first` to before its `last`."""
    bounds, passed = partition.bounds[:, node], 0
    for block in range(len(bounds)):
        start, size = bounds[block, 0, 0], bounds[block, 0, 1] - bounds[block, 0, 0]
        skipped, wanted = max(first - passed, 0), min(last - passed, size)
        source, target = start + skipped, passed + skipped - first
        for position in range(wanted - skipped):
            out[np.uint64(target + position)] = partition.order[np.uint64(source + position)]
        passed += size
        if passed >= last:
            break


@routine
def gradients_vary(partition: Partition, derivatives: Derivatives, node: int) -> bool:
    """Say whether any two of a node's sampled rows have different gradients."""
    bounds, previous = partition.bounds[:, node], np.nan
    for block in range(len(bounds)):
        for position in range(bounds[block, 0, 0], bounds[block, 0, 1]):
            gradient = derivatives.values[partition.order[position] << derivatives.paired]
            if abs(gradient - previous) > 0.0:
                return True
            previous = gradient
    return False
