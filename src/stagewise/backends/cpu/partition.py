"""Row partitioning: keeps each node's row numbers adjacent, as LightGBM's `DataPartition` does.

Rows are cut into cache-sized *blocks*, and each block is partitioned by itself, so threads never
exchange rows. A block has one *segment* for the rows that subsampling took, and a second for the
others, which follow the splits but feed no histogram.

A `buffer` here is one thread's uint32 array, with space for `SIDES_ROWS` and then a block's rows.
"""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.gradients import GradientBuffers
from stagewise.data.binned import BinnedRows, SparseBins
from stagewise.jit import Array, Record, by_reference, inline, routine, vectors
from stagewise.jit.hashing import random_fraction
from stagewise.jit.intrinsics import atomic_add, prefetch, read_word
from stagewise.jit.vectors import LANES
from stagewise.tree.nodes import GrowingTree, TreeSpec, bin_goes_right, level_goes_right
from stagewise.tree.quantization import N_SAMPLED, Derivatives, Quantizer, add_to_totals

_MASKS = np.arange(2**LANES)[:, np.newaxis] >> np.arange(LANES) & 1
_TO_FRONT = np.argsort(-_MASKS, stable=True) @ 16 ** np.arange(LANES)
"""For each mask, the order for `permute` that brings the lanes in the mask to the front."""
_ALL_LANES, _PREFETCH_ROWS = 2**LANES - 1, 512
SIDES_ROWS = 1024
"""How many rows `find_sides` is given at a time."""


@by_reference
class RowPartition(NamedTuple):
    """Which rows are in which node."""

    order: Array
    """(n_rows,): row numbers. Within a block and a segment, each node's are adjacent and ascend."""
    bounds: Array
    """(n_blocks, max_nodes, n_segments, 2): a start and a stop in `order`."""


@by_reference
class RowBlocks(NamedTuple):
    """The arrays of some training or held-out rows, as the kernels see them."""

    binned: BinnedRows
    partition: RowPartition
    starts: Array
    """(n_blocks + 1,): each block's first row, and then the number of rows."""
    dataset_starts: Array
    """(n_blocks,): that row's position in the whole dataset, which decides if it is sampled."""
    scores: Array
    """(n_outputs, n_rows)."""
    gradients: GradientBuffers
    subsample: float


@inline
def init_root(
    blocks: RowBlocks, quantizer: Quantizer, spec: TreeSpec, block: int, buffer: Array
) -> None:
    """Subsample the rows of `block` into the root, and add all of them to `quantizer.totals`."""
    n_sampled = fill_root(blocks, block, blocks.subsample, spec.row_key, buffer)
    atomic_add(quantizer.totals, N_SAMPLED, n_sampled)
    start, stop, gradients = blocks.starts[block], blocks.starts[block + 1], blocks.gradients
    paired, weights = gradients.paired, gradients.weights[start:stop]
    values = gradients.derivatives[spec.gradient_index, start << paired : stop << paired]
    add_to_totals(quantizer, spec.gradient_index, values, paired, weights)


@routine
def fill_root(blocks: RowBlocks, block: int, fraction: float, key: int, buffer: Array) -> int:
    """Put the rows of `block` in the root, sample `fraction` of them by `key`, and count those."""
    start, stop = blocks.starts[block], blocks.starts[block + 1]
    order, bounds = blocks.partition.order[start:stop], blocks.partition.bounds[block, 0]
    dataset_start, n_sampled = blocks.dataset_starts[block], stop - start
    if fraction < 1.0:
        for position in range(n_sampled):  # By itself, this loop vectorises.
            buffer[position] = random_fraction(key, dataset_start + position) < fraction
        n_sampled = 0
        for position in range(stop - start):
            n_sampled += buffer[position]
        inside, outside = 0, n_sampled
        for position in range(stop - start):
            is_sampled = buffer[position]
            order[np.uint64(inside if is_sampled else outside)] = start + position
            inside, outside = inside + is_sampled, outside + 1 - is_sampled
    else:
        for position in range(n_sampled):
            order[position] = start + position
    bounds[0, 0], bounds[0, 1] = start, start + n_sampled
    if len(bounds) > 1:
        bounds[1, 0], bounds[1, 1] = start + n_sampled, stop
    return n_sampled


@inline
def partition_node(
    blocks: RowBlocks, tree: GrowingTree, node: int, block: int, buffer: Array
) -> None:
    """Move the rows of `node` in `block` to the node's children."""
    bounds, left = blocks.partition.bounds[block], tree.nodes[node].left
    for segment in range(bounds.shape[1]):
        start, stop = bounds[node, segment, 0], bounds[node, segment, 1]
        rows, split = blocks.partition.order[start:stop], tree.splits[node]
        middle = start + _partition_rows(blocks.binned, split, rows, buffer[SIDES_ROWS:], buffer)
        bounds[left, segment, 0], bounds[left, segment, 1] = start, middle
        bounds[left + 1, segment, 0], bounds[left + 1, segment, 1] = middle, stop


@routine
def _partition_rows(
    binned: BinnedRows, split: Record, rows: Array, right_rows: Array, sides: Array
) -> int:
    """Put the `rows` that go left before the others, keeping their order, and count them."""
    n_left = n_right = 0
    for first in range(0, len(rows), SIDES_ROWS):
        step = rows[first : first + SIDES_ROWS]
        find_sides(binned, split, step, sides)
        for position in range(0, len(step) & -LANES, LANES):
            numbers, right = vectors.load(step, position), vectors.load(sides, position) > 0
            rights, n_more = vectors.mask_bits(right), vectors.count_true(right)
            vectors.store(rows, n_left, vectors.permute(numbers, _TO_FRONT[rights ^ _ALL_LANES]))
            vectors.store(right_rows, n_right, vectors.permute(numbers, _TO_FRONT[rights]))
            n_left, n_right = n_left + LANES - n_more, n_right + n_more
        for position in range(len(step) & -LANES, len(step)):
            rows[n_left] = right_rows[n_right] = step[position]
            n_left, n_right = n_left + 1 - sides[position], n_right + sides[position]
    for position in range(n_right):
        rows[np.uint64(n_left + position)] = right_rows[position]
    return n_left


@routine
def find_sides(binned: BinnedRows, split: Record, rows: Array, sides: Array) -> None:
    """Set `sides[i]` to 1 if `split` sends `rows[i]` right, and to 0 if it does not."""
    if binned.code_bytes:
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


@inline
def _read_dense(binned: BinnedRows, feature: int, rows: Array, codes: Array) -> None:
    column = binned.by_column[feature * binned.n_rows * binned.code_bytes :]
    n_gathered = len(rows) & -16 if binned.code_bytes == 1 else 0
    for position in range(0, n_gathered, 16):
        prefetch(rows, position + _PREFETCH_ROWS)
        prefetch(column, rows[position] + 4 * _PREFETCH_ROWS)
        prefetch(column, rows[position + 8] + 4 * _PREFETCH_ROWS)
        offsets = vectors.load_sixteen(rows, position)
        vectors.store(codes, position, vectors.gather_bytes(column, 0, offsets))
    mask = (1 << 8 * binned.code_bytes) - 1
    for position in range(n_gathered, len(rows)):
        codes[position] = read_word(column, rows[position] * binned.code_bytes) & mask


@inline
def _read_sparse(entries: SparseBins, feature: int, rows: Array, codes: Array) -> None:
    """Both `rows` and the feature's stored rows ascend, so a galloping search finds each."""
    entry, end = entries.feature_starts[feature], entries.feature_starts[feature + 1]
    for position in range(len(rows)):
        row, step = rows[position], 1
        while entry < end and entries.rows[np.uint64(entry)] < row:
            fits = entry + step < end and entries.rows[np.uint64(entry + step)] < row
            entry, step = (entry + step, 2 * step) if fits else (entry + 1, 1)
        stored = entry < end and entries.rows[np.uint64(entry)] == row
        codes[position] = entries.codes[entry] if stored else entries.zero_codes[feature]


@inline
def count_rows(partition: RowPartition, node: int) -> int:
    """Count the sampled rows of `node`."""
    bounds, count = partition.bounds[:, node], 0
    for block in range(len(bounds)):
        count += bounds[block, 0, 1] - bounds[block, 0, 0]
    return count


@routine
def gather_rows(partition: RowPartition, node: int, first: int, stop: int, out: Array) -> None:
    """Copy the slice `first:stop` of the sampled rows of `node`, over all blocks, to `out`."""
    bounds, passed = partition.bounds[:, node], 0
    for block in range(len(bounds)):
        start, size = bounds[block, 0, 0], bounds[block, 0, 1] - bounds[block, 0, 0]
        skipped, wanted = max(first - passed, 0), min(stop - passed, size)
        source, target = start + skipped, passed + skipped - first
        for position in range(wanted - skipped):
            out[np.uint64(target + position)] = partition.order[np.uint64(source + position)]
        passed += size
        if passed >= stop:
            break


@routine
def gradients_vary(partition: RowPartition, derivatives: Derivatives, node: int) -> bool:
    """Say whether any two sampled rows of `node` have different gradients."""
    bounds, previous = partition.bounds[:, node], np.nan
    for block in range(len(bounds)):
        for position in range(bounds[block, 0, 0], bounds[block, 0, 1]):
            gradient = derivatives.values[partition.order[position] << derivatives.paired]
            if abs(gradient - previous) > 0.0:
                return True
            previous = gradient
    return False
