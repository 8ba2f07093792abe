"""Keeps track of which rows are in which node.

Rows live in shards, and each shard is partitioned by itself. Within a shard, the rows sampled for
a tree form one segment and the others a second, which follows the splits but feeds no histogram.
"""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.rounding import Derivatives
from stagewise.backends.records import GrowingTree
from stagewise.data.binned import BinnedRows
from stagewise.jit import Array, Record, inline, kernel, routine
from stagewise.jit.hashing import random_fraction
from stagewise.jit.intrinsics import prefetch, read_word

_AHEAD = 48


class Partition(NamedTuple):
    """Row numbers, ordered so that each node's are adjacent within each segment."""

    order: Array
    bounds: Array
    """`bounds[node, shard, segment]` is a start and a stop in `order`."""


@kernel
def plant_shard(
    partition: Partition, shard: int, start: int, stop: int, key: int, share: float
) -> int:
    """Put a shard's rows in the root, sample a `share` of them, and return how many that took."""
    order, bounds = partition.order[start:stop], partition.bounds[0, shard]
    taken = stop - start
    if share < 1.0:
        taken = 0
        for row in range(start, stop):
            taken += random_fraction(key, row) < share
        inside, outside = 0, taken
        for row in range(start, stop):
            chosen = random_fraction(key, row) < share
            order[np.uint64(inside if chosen else outside)] = row
            inside, outside = inside + chosen, outside + 1 - chosen
        bounds[1, 0], bounds[1, 1] = start + taken, stop
    else:
        for position in range(taken):
            order[position] = start + position
    bounds[0, 0], bounds[0, 1] = start, start + taken
    return taken


@inline
def read_rule(binned: BinnedRows, split: Record) -> tuple[int, int, int, int, int]:
    """Unpack a split for `goes_right`."""
    start, mask = split.feature * binned.n_rows * binned.width, (1 << 8 * binned.width) - 1
    # Taking one from every bin wraps the missing bin, 0, around to the far right.
    turn = 0 if split.missing_left else 1
    return start, binned.width, mask, turn, split.last_left - turn


@inline
def goes_right(by_column: Array, rule: tuple[int, int, int, int, int], row: int) -> bool:
    """Say which side of a split a row is on."""
    start, width, mask, turn, last_left = rule
    right: bool = (read_word(by_column, start + row * width) - turn) & mask > last_left
    return right


@routine
def split_shard(
    binned: BinnedRows, partition: Partition, tree: GrowingTree, node: int, shard: int, spare: Array
) -> None:
    """Move a node's rows in one shard to its children, keeping their order."""
    rule, by_column = read_rule(binned, tree.splits[node]), binned.by_column
    bounds, left = partition.bounds[:, shard], tree.nodes[node].left
    for segment in range(bounds.shape[1]):
        start, stop = bounds[node, segment, 0], bounds[node, segment, 1]
        rows, n_right = partition.order[start:stop], 0
        for position in range(len(rows)):
            ahead = rows[np.uint64(min(position + _AHEAD, len(rows) - 1))]
            prefetch(by_column, rule[0] + ahead * rule[1])
            row = rows[position]
            # Writing to both sides is faster than a branch that cannot be predicted.
            rows[np.uint64(position - n_right)] = spare[np.uint64(n_right)] = row
            n_right += goes_right(by_column, rule, row)
        middle = stop - n_right
        rows = partition.order[middle:stop]
        for position in range(n_right):
            rows[position] = spare[position]
        bounds[left, segment, 0], bounds[left, segment, 1] = start, middle
        bounds[left + 1, segment, 0], bounds[left + 1, segment, 1] = middle, stop


@routine
def gather_rows(partition: Partition, node: int, first: int, last: int, out: Array) -> None:
    """Copy the sampled rows of a node from its `first` to before its `last`."""
    bounds, passed = partition.bounds[node], 0
    for shard in range(len(bounds)):
        start, size = bounds[shard, 0, 0], bounds[shard, 0, 1] - bounds[shard, 0, 0]
        skipped, wanted = max(first - passed, 0), min(last - passed, size)
        source, target = start + skipped, passed + skipped - first
        for position in range(wanted - skipped):
            out[np.uint64(target + position)] = partition.order[np.uint64(source + position)]
        passed += size


@routine
def gradients_vary(partition: Partition, derivatives: Derivatives, node: int) -> bool:
    """Say whether any two of a node's sampled rows have different gradients."""
    bounds, previous = partition.bounds[node], np.nan
    for shard in range(len(bounds)):
        for position in range(bounds[shard, 0, 0], bounds[shard, 0, 1]):
            gradient = derivatives.pairs[2 * partition.order[position]]
            if abs(gradient - previous) > 0.0:
                return True
            previous = gradient
    return False
