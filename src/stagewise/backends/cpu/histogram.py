"""Builds histograms of dense one-byte codes: the loop where large fits spend their time.

A row's quantized gradient, hessian and count are packed into one or two words, so that one addition
updates all three in a bin's *cell*. LightGBM's quantized training packs the first two likewise.

- A *chunk* is `CHUNK_ROWS` rows. After each, cells with that many rows are flushed to the float
  histogram. So no cell reaches twice that many, at which its fields would overflow.
- A *step* is `STEP_ROWS` rows of a chunk, whose codes and derivatives are copied to be adjacent.
- A *pass* adds a step to the cells of 16 features, which fit in the L1 cache.

A node with far fewer rows than bins is summed by *rank*: each code is replaced by a count of the
node's lower codes. That keeps their order, and leaves no more bins to flush and search than rows.
"""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.partition import RowBlocks, RowPartition, gather_rows
from stagewise.data.binned import SLAB_FEATURES, BinnedRows
from stagewise.jit import Array, by_reference, inline, routine, vectors
from stagewise.jit.intrinsics import prefetch, read_long, to_integer
from stagewise.jit.vectors import LANES, Vector, add_at, load, load_pair, load_sixteen, store
from stagewise.tree.nodes import BIN_SIZE, COUNTS, HESSIANS, RowRange, Scales
from stagewise.tree.quantization import COUNT_BITS, Derivatives, prefetch_row, quantize

CHUNK_ROWS = 1 << (COUNT_BITS - 1)
PASS_GROUPS, SLAB_GROUPS = 2, SLAB_FEATURES // LANES
GROUP_CELLS = 256 * LANES
STEP_ROWS = 512
_PASS_FEATURES, _MAX_PASSES = PASS_GROUPS * LANES, SLAB_GROUPS // PASS_GROUPS
_PREFETCH_FROM_ROWS, _PREFETCH_ROWS = 2**13, 16
_PASS_BYTES = (STEP_ROWS + 4) * _PASS_FEATURES
STEP_BYTES = _MAX_PASSES * _PASS_BYTES


class QuantizedRows(NamedTuple):
    """All that the histogram kernels read."""

    binned: BinnedRows
    partition: RowPartition
    derivatives: Derivatives


def example_rows(blocks: RowBlocks) -> QuantizedRows:
    """Return a value of the type that the tree loop makes, to compile a kernel for."""
    derivatives = Derivatives(np.empty(0), False, np.empty(0), Scales(1.0, 1.0, False), 0)
    return QuantizedRows(blocks.binned, blocks.partition, derivatives)


class Slab(NamedTuple):
    """Adjacent features of `BinnedRows.by_row`: row `i` has its codes from `i * stride` on."""

    codes: Array
    stride: int
    n_features: int


@by_reference
class ChunkBuffers(NamedTuple):
    """One thread's buffers for building histograms."""

    rows: Array
    """The row numbers of a chunk and of the step after it, which is prefetched."""
    codes: Array
    """A step's codes or ranks, pass by pass."""
    unranked: Array
    """The codes that those ranks replaced."""
    values: Array
    """A step's `Derivatives.values`."""
    weights: Array
    packed: Array
    """What each row of a step adds to a cell."""
    cells: Array
    """(SLAB_GROUPS, 256, LANES, words per cell), flattened. All zeros between tasks."""


@inline
def build_dense(
    rows: QuantizedRows,
    chunk: ChunkBuffers,
    node: int,
    part: RowRange,
    group: int,
    starts: Array,
    out: Array,
) -> None:
    """Add `part` of the rows of `node` to `out`, the histogram of some groups in one slab.

    `group` is the first of them, and `starts` is their slice of `Features.group_starts`.
    """
    shift, n_groups = rows.derivatives.gradient_shift, len(starts) - 1
    for first in range(part[0], part[1], CHUNK_ROWS):
        add_chunk(rows, chunk, node, (first, part[1]), group, n_groups, 0)
        min_rows = CHUNK_ROWS if first + CHUNK_ROWS < part[1] else 1
        for index in range(n_groups):
            target = out[(starts[index] - starts[0]) * BIN_SIZE :]
            n_bins = starts[index + 1] - starts[index]
            flush_cells(chunk.cells, index, shift, target, n_bins, min_rows)


@routine
def add_chunk(
    rows: QuantizedRows,
    chunk: ChunkBuffers,
    node: int,
    part: RowRange,
    group: int,
    n_groups: int,
    first_rank: int,
) -> None:
    """Add the first chunk of `part` to `chunk.cells`, for `n_groups` groups from `group` on.

    Unless `first_rank` is 0, rows are added by their ranks from there up. Lower codes stay.
    """
    binned, size = rows.binned, min(part[1] - part[0], CHUNK_ROWS)
    n_gathered = min(part[1] - part[0], size + STEP_ROWS)
    gather_rows(rows.partition, node, part[0], part[0] + n_gathered, chunk.rows)
    # A small table stays in the cache. Prefetches go in whole batches: a stale row is harmless.
    n_prefetched = n_gathered + _PREFETCH_ROWS - 1 & -_PREFETCH_ROWS
    n_prefetched = n_prefetched if binned.n_rows >= _PREFETCH_FROM_ROWS else 0
    n_features = min(len(binned.starts) - group * LANES, n_groups * LANES)
    codes = binned.by_row[binned.starts[group * LANES] :]
    slab = Slab(codes, binned.strides[group * LANES], n_features)
    for first in range(0, size, STEP_ROWS):
        n_rows = min(STEP_ROWS, size - first)
        _copy_step(rows.derivatives, slab, chunk, first, n_rows)
        _pack(rows.derivatives, chunk, n_rows)
        later = chunk.rows[first + STEP_ROWS : n_prefetched]
        for index in range(-(-n_features // _PASS_FEATURES)):
            if first_rank:
                _rank_codes(chunk, index * _PASS_BYTES, n_rows, first_rank)
            _add_pass(rows.derivatives, slab, chunk, later, n_rows, index)


@routine
def _rank_codes(chunk: ChunkBuffers, start: int, size: int, first_rank: int) -> None:
    """Rank the codes of one pass, which begin at `start`, for four of its `size` rows at a time."""
    stop = start + size * _PASS_FEATURES
    for at in range(start, stop, 4 * _PASS_FEATURES):
        store(chunk.unranked, at, vectors.load_sixty_four(chunk.codes, at))
    for at in range(start, stop, 4 * _PASS_FEATURES):
        codes = vectors.load_sixty_four(chunk.unranked, at)
        ranks = (codes & 0) + first_rank
        for other in range(start, stop, _PASS_FEATURES):
            is_lower = codes > vectors.four_times(load_sixteen(chunk.unranked, other))
            ranks = vectors.where(is_lower, ranks + 1, ranks)
        store(chunk.codes, at, vectors.where(codes > ranks, ranks, codes))


@inline
def list_ranked_codes(chunk: ChunkBuffers, size: int, feature: int, codes: Array) -> None:
    """Write to `codes` the code of each rank that `size` rows have in one `feature` of a slab."""
    start = feature // _PASS_FEATURES * _PASS_BYTES + feature % _PASS_FEATURES
    for at in range(start, start + size * _PASS_FEATURES, _PASS_FEATURES):
        codes[chunk.codes[np.uint64(at)]] = chunk.unranked[np.uint64(at)]


@routine
def flush_cells(
    cells: Array, group: int, shift: int, out: Array, n_bins: int, min_rows: int
) -> None:
    """Move the `cells` of one `group` of a slab to `out`, that group's histogram of `n_bins` bins.

    Only bins with a cell of at least `min_rows` rows move, and are added. If `min_rows` is 0, all
    bins move and overwrite `out`. `shift` is `Derivatives.gradient_shift`.
    """
    for index in range(n_bins):
        cell, at = group * GROUP_CELLS + index * LANES, index * BIN_SIZE
        if shift:
            both = load(cells, cell)
            gradients, packed_hessians = both >> shift, both & ((1 << shift) - 1)
        else:
            gradients, packed_hessians = vectors.load_alternating(cells, 2 * cell)
        counts = packed_hessians & ((1 << COUNT_BITS) - 1)
        if min_rows and not vectors.count_true(counts >= min_rows):
            continue
        hessians = packed_hessians >> COUNT_BITS
        sums = vectors.to_floats(gradients), vectors.to_floats(hessians), vectors.to_floats(counts)
        if min_rows:
            held = load(out, at), load(out, at + HESSIANS), load(out, at + COUNTS)
            sums = sums[0] + held[0], sums[1] + held[1], sums[2] + held[2]
        store(out, at, sums[0])
        store(out, at + HESSIANS, sums[1])
        store(out, at + COUNTS, sums[2])
        if shift:
            store(cells, cell, 0)
        else:
            store(cells, 2 * cell, 0)
            store(cells, 2 * cell + LANES, 0)


@routine
def _copy_step(
    derivatives: Derivatives, slab: Slab, chunk: ChunkBuffers, first: int, size: int
) -> None:
    """Copy a step's derivatives, and its codes pass by pass, to where they are adjacent."""
    rows, codes, stride = chunk.rows[first:], slab.codes, slab.stride
    for position in range(size):
        if derivatives.paired:
            store(chunk.values, 2 * position, load_pair(derivatives.values, 2 * rows[position]))
        else:
            chunk.values[position] = derivatives.values[rows[position]]
        store(chunk.codes, position * _PASS_FEATURES, load_sixteen(codes, rows[position] * stride))
    for index in range(1, -(-slab.n_features // _PASS_FEATURES)):
        source, target = codes[index * _PASS_FEATURES :], chunk.codes[index * _PASS_BYTES :]
        for position in range(size):
            store(target, position * _PASS_FEATURES, load_sixteen(source, rows[position] * stride))
    for position in range(size if len(derivatives.weights) else 0):
        chunk.weights[position] = derivatives.weights[rows[position]]


@routine
def _pack(derivatives: Derivatives, chunk: ChunkBuffers, size: int) -> None:
    """Quantize and pack the `size` rows' derivatives that `_copy_step` copied."""
    if derivatives.paired:  # With a constant layout, the loops need not gather.
        _pack_as(derivatives, True, chunk, size)
    else:
        _pack_as(derivatives, False, chunk, size)


@inline
def _pack_as(derivatives: Derivatives, paired: bool, chunk: ChunkBuffers, size: int) -> None:
    packed, shift = chunk.packed, derivatives.gradient_shift
    weights = chunk.weights[: STEP_ROWS if len(derivatives.weights) else 0]
    copied = Derivatives(chunk.values, paired, weights, derivatives.scales, shift)
    size = size + LANES - 1 & -LANES  # A few stale rows cost less than a scalar tail.
    if shift:
        for position in range(size):
            gradient, hessian = quantize(copied, position)
            with_count = (to_integer(hessian) << COUNT_BITS) + 1
            packed[position] = (to_integer(gradient) << shift) + with_count
    else:
        for position in range(size):
            gradient, hessian = quantize(copied, position)
            packed[2 * position] = to_integer(gradient)
            packed[2 * position + 1] = (to_integer(hessian) << COUNT_BITS) + 1


@inline
def _add_four(cells: Array, words: int, first: int, codes: int, count: int, value: Vector) -> None:
    """Add `value` to the cells of `count` features, whose codes are the low bytes of `codes`."""
    add_at(cells, (first + (codes & 255) * LANES) * words, value)
    if count > 1:
        add_at(cells, (first + 1 + (codes >> 8 & 255) * LANES) * words, value)
    if count > 2:
        add_at(cells, (first + 2 + (codes >> 16 & 255) * LANES) * words, value)
        add_at(cells, (first + 3 + (codes >> 24 & 255) * LANES) * words, value)


@inline
def _add_sixteen(
    cells: Array, words: int, low: int, high: int, n_features: int, value: Vector
) -> None:
    _add_four(cells, words, 0, low, 4, value)
    if n_features > 4:
        _add_four(cells, words, 4, low >> 32, n_features - 4, value)
        if n_features > 8:
            _add_four(cells, words, GROUP_CELLS, high, n_features - 8, value)
            if n_features > 12:
                _add_four(cells, words, GROUP_CELLS + 4, high >> 32, n_features - 12, value)


@inline
def _add_rows(
    cells: Array, codes: Array, packed: Array, is_one_word: bool, n_features: int, size: int
) -> None:
    low, high = read_long(codes, 0), read_long(codes, 8)
    for position in range(size):
        # The next row is read before this one's writes, so the read need not wait for them.
        at = (position + 1) * _PASS_FEATURES
        next_low, next_high = read_long(codes, at), read_long(codes, at + 8)
        if is_one_word:
            _add_sixteen(cells, 1, low, high, n_features, packed[position])
        else:
            _add_sixteen(cells, 2, low, high, n_features, load_pair(packed, 2 * position))
        low, high = next_low, next_high


@routine
def _add_pass(
    derivatives: Derivatives, slab: Slab, chunk: ChunkBuffers, later: Array, size: int, index: int
) -> None:
    """Add a step's rows to the cells of the pass `index`, and prefetch the `later` rows."""
    is_one_word = derivatives.gradient_shift > 0
    n_features = slab.n_features - index * _PASS_FEATURES
    words = 1 if is_one_word else 2
    cells = chunk.cells[index * PASS_GROUPS * GROUP_CELLS * words :]
    stride = _PREFETCH_ROWS if len(later) else size
    for start in range(0, size, stride):
        if start < len(later):
            is_last = n_features <= _PASS_FEATURES
            _prefetch_rows(derivatives, slab, later[start:], not index, is_last)
        codes = chunk.codes[index * _PASS_BYTES + start * _PASS_FEATURES :]
        packed, count = chunk.packed[start * words :], min(stride, size - start)
        if n_features >= _PASS_FEATURES:  # This copy of the loop has no tests of the width.
            _add_rows(cells, codes, packed, is_one_word, _PASS_FEATURES, count)
        else:
            _add_rows(cells, codes, packed, is_one_word, n_features, count)


@inline
def _prefetch_rows(
    derivatives: Derivatives, slab: Slab, rows: Array, of_codes: bool, of_values: bool
) -> None:
    for position in range(_PREFETCH_ROWS if of_codes else 0):
        prefetch(slab.codes, rows[position] * slab.stride)
        if slab.stride & slab.stride - 1:  # Only then can a row straddle two cache lines.
            prefetch(slab.codes, rows[position] * slab.stride + slab.n_features - 1)
    for position in range(_PREFETCH_ROWS if of_values else 0):
        prefetch_row(derivatives, rows[position])
