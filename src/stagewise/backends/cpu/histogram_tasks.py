"""The two tasks that serve the grower's requests: building histograms and searching them.

A task covers one *span* of adjacent feature groups. `_build_part` adds one *part* of a large node's
rows to the node's histogram, so that threads share the node. `_search_span` builds a small node's
histogram itself, does any histogram subtraction, and searches each group while it is in the cache.
"""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu import histogram as dense
from stagewise.backends.cpu.histogram import CHUNK_ROWS, ChunkBuffers, QuantizedRows
from stagewise.backends.cpu.leaves import ThreadLeafSums
from stagewise.backends.cpu.partition import RowBlocks, gradients_vary
from stagewise.backends.cpu.wide_histogram import BinRanks
from stagewise.data.binned import Features
from stagewise.jit import Array, Record, by_reference, inline, kernel, routine
from stagewise.jit.intrinsics import call_at
from stagewise.jit.task_queue import acquire_lock, release_lock
from stagewise.jit.vectors import LANES
from stagewise.tree.grower import GrowerState
from stagewise.tree.leaf_values import LeafBuffers
from stagewise.tree.nodes import BIN_SIZE, HESSIANS, TreeSpec
from stagewise.tree.quantization import Derivatives, Quantizer, read_scales
from stagewise.tree.splitting import SplitRules, find_split, scale_rules

SCHEDULE = np.dtype(
    [
        ("span_groups", "i8"),  # The open phase's feature groups per span,
        ("n_spans", "i8"),  # its spans per request,
        ("n_parts", "i8"),  # and its parts per span.
        ("histogram_kernel", "i8"),  # The address of `run_histogram_task`.
        ("only_phase", "i8"),  # The one phase to run, or 0 to fit a whole tree.
        ("with_gradients", "i8"),  # Whether adding the tree also computes the next gradients.
    ]
)
_BINS_PER_ROW_TO_RANK = 2, 5
"""For codes of one byte, and of four."""


@by_reference
class HistogramLayout(NamedTuple):
    """The sizes of histograms and of their tasks, which follow from how the rows are binned."""

    max_bins: int
    histogram_size: int
    spans: tuple[int, int]
    """The fewest and the most feature groups that a task may cover."""
    max_spans: int
    span_size: int
    """The length of the largest span's histogram."""
    min_part_rows: int
    """Fewer rows than this do not repay merging their histogram into another thread's."""


@by_reference
class SharedBuffers(NamedTuple):
    """What the threads share, beside the grower and the rows."""

    n_threads: int
    layout: HistogramLayout
    task_queue: Array
    spec: Array
    """The fields of the present tree's `TreeSpec`."""
    accumulator: Array
    """The summed losses of the rows whose gradients were last computed."""
    build_kernel: int
    """The address of `build_sparse` or `build_wide`, which are compiled only for such rows."""
    level_kernel: int
    """That of `queue_level`, or 0 unless the trees are symmetric."""
    histograms: Array
    """(n_slots, histogram_size): the histogram pool."""
    schedule: Array
    """(1,) of `SCHEDULE`."""
    merge_locks: Array
    """(max_requests, max_spans, n_sections, 8): locks for `_merge`, one per cache line."""


@by_reference
class ThreadBuffers(NamedTuple):
    """One thread's working memory."""

    worker: int
    n_handled: Array
    """(1,): about how many rows it has worked on since Python last ran."""
    chunk: ChunkBuffers
    ranks: BinRanks
    histogram: Array
    """One span of a histogram."""
    sort_buffer: Array
    """For `find_split`."""
    row_buffer: Array
    """For the kernels of `partition.py` and `leaves.py`."""
    leaf_sums: ThreadLeafSums
    accumulator: Array
    loss_buffer: Array


@kernel
def run_histogram_task(
    is_search: bool,
    task: int,
    training: RowBlocks,
    quantizer: Quantizer,
    grower: GrowerState,
    rules: SplitRules,
    features: Features,
    leaf_buffers: LeafBuffers,
    shared: SharedBuffers,
    local: ThreadBuffers,
) -> None:
    """Run one task of either kind, and add its cost to `local.n_handled`.

    This is half of the tree loop's code. As a kernel of its own, it is compiled at the same time.
    """
    spec = TreeSpec(shared.spec[0], shared.spec[1], shared.spec[2], shared.spec[3])
    (scales, shift), gradients = read_scales(quantizer, False), training.gradients
    by_row = gradients.derivatives[spec.gradient_index]
    derivatives = Derivatives(by_row, gradients.paired, gradients.weights, scales, shift)
    rows = QuantizedRows(training.binned, training.partition, derivatives)
    if is_search:
        rules = scale_rules(rules, scales, leaf_buffers.units[spec.output])
        local.n_handled[0] += _search_span(rows, grower, rules, features, shared, local, task)
    else:
        local.n_handled[0] += _build_part(rows, grower, features.group_starts, shared, local, task)


@inline
def _build_part(
    rows: QuantizedRows,
    grower: GrowerState,
    group_starts: Array,
    shared: SharedBuffers,
    local: ThreadBuffers,
    task: int,
) -> int:
    """Add one part of a large node's rows to one span of its histogram, and count those rows."""
    schedule, n_requests = shared.schedule[0], grower.counters[0].requests
    span, number = task // n_requests // schedule.n_parts, task // n_requests % schedule.n_parts
    request, group = task % n_requests, span * schedule.span_groups
    index = grower.requests[2 * request]
    node, starts = grower.tree.nodes[index], group_starts[group : group + schedule.span_groups + 1]
    min_rows = shared.layout.min_part_rows * schedule.n_spans
    n_parts = min(schedule.n_parts, max(1, node.count // min_rows))
    if n_parts < schedule.n_parts:  # This spreads the parts of smaller nodes over the threads.
        number = (number + request) % schedule.n_parts
    if number >= n_parts or node.count < grower.pool.min_rows_to_share:
        return 0
    part = node.count * number // n_parts, node.count * (number + 1) // n_parts
    target = shared.histograms[node.slot, starts[0] * BIN_SIZE : starts[-1] * BIN_SIZE]
    out = target if n_parts == 1 else local.histogram[: len(target)]
    _clear(out)
    if rows.binned.code_bytes == 1:
        dense.build_dense(rows, local.chunk, index, part, group, starts, out)
    elif rows.binned.code_bytes:
        wide = shared.build_kernel
        call_at(wide, rows, local.chunk.rows, local.ranks, index, part, group, False, out)
    else:
        call_at(shared.build_kernel, rows, local.chunk.rows, index, part, span, starts, out)
    if n_parts > 1:
        _merge(target, out, shared.merge_locks[request, span], number)
    return part[1] - part[0]


@inline
def _merge(target: Array, source: Array, locks: Array, number: int) -> None:
    """Add `source` to `target` one locked section at a time, starting from section `number`.

    Parts start from different sections, so few wait. A section's first part overwrites it.
    """
    size = -(-len(target) // (LANES * len(locks))) * LANES
    for step in range(len(locks)):
        index = (number + step) % len(locks)
        section = slice(index * size, (index + 1) * size)
        is_first = acquire_lock(locks[index], 0) == 0
        _combine(target[section], source[section], 0.0 if is_first else 1.0)
        release_lock(locks[index], 0)


@inline
def _search_span(
    rows: QuantizedRows,
    grower: GrowerState,
    rules: SplitRules,
    features: Features,
    shared: SharedBuffers,
    local: ThreadBuffers,
    task: int,
) -> int:
    """Find the best splits of one request's nodes within one span. Return the cost, in rows."""
    nodes, starts, chunk = grower.tree.nodes, features.group_starts, local.chunk
    n_requests, span_groups = grower.counters[0].requests, shared.schedule[0].span_groups
    pair, span, code_bytes = task % n_requests * 2, task // n_requests, rows.binned.code_bytes
    built, sibling = grower.requests[pair], grower.requests[pair + 1]
    node, all_rows, first = nodes[built], (0, nodes[built].count), span * span_groups
    stop = min(first + span_groups, len(starts) - 1)
    for search in range(pair, pair + 1 + (sibling >= 0)):
        grower.candidates[search, span].gain = -1.0
        if rules.splits_without_gain and span == 0:
            index = grower.requests[search]
            nodes[index].varies = gradients_vary(rows.partition, rows.derivatives, index)
    # Ranks differ from node to node, so a histogram by rank cannot be kept or subtracted.
    ranks, n_codes = local.ranks, starts[first + 1] - starts[first]
    has_few_rows = node.count * _BINS_PER_ROW_TO_RANK[code_bytes // 4] + ranks.first_rank < n_codes
    by_rank = has_few_rows and node.slot < 0 and sibling < 0 and code_bytes > 0
    builds_here = node.count < grower.pool.min_rows_to_share
    if builds_here and code_bytes == 1:
        first_rank = ranks.first_rank * by_rank
        dense.add_chunk(rows, chunk, built, all_rows, first, stop - first, first_rank)
    offset = starts[first] * BIN_SIZE
    target = shared.histograms[node.slot, offset:] if node.slot >= 0 else local.histogram
    if builds_here and not code_bytes:
        _clear(target[: (starts[stop] - starts[first]) * BIN_SIZE])
        span_starts = starts[first : stop + 1]
        call_at(shared.build_kernel, rows, chunk.rows, built, all_rows, span, span_starts, target)
    for group in range(first, stop):
        n_bins, at = starts[group + 1] - starts[group], starts[group] * BIN_SIZE
        is_reused = node.slot < 0 and code_bytes > 0  # Then it stays in the nearest cache.
        histogram = (target if is_reused else target[at - offset :])[: n_bins * BIN_SIZE]
        if builds_here and code_bytes == 1:
            n_bins = min(n_bins, ranks.first_rank + node.count) if by_rank else n_bins
            shift = rows.derivatives.gradient_shift
            dense.flush_cells(chunk.cells, group - first, shift, histogram, n_bins, 0)
        elif builds_here and code_bytes:
            wide = shared.build_kernel
            call_at(wide, rows, chunk.rows, ranks, built, all_rows, group, by_rank, histogram)
            n_bins = ranks.n_ranks[0] if by_rank else n_bins
        histogram = histogram[: n_bins * BIN_SIZE]
        if built == 0:
            _sum_root(histogram, node)
        for search in range(pair, pair + 1 + (sibling >= 0)):
            searched, best = nodes[grower.requests[search]], grower.candidates[search, span]
            if search > pair:  # Histogram subtraction: the sibling's slot holds the parent's.
                parent = shared.histograms[searched.slot, at : at + len(histogram)]
                _combine(parent, histogram, -1.0)
                histogram = parent
            usable, buffer = grower.usable[search], local.sort_buffer
            improved = find_split(histogram, group, usable, searched, rules, features, best, buffer)
            if improved and by_rank and not features.is_categorical[best.feature]:
                codes = ranks.codes[best.feature % LANES]
                if code_bytes == 1:
                    dense.list_ranked_codes(chunk, node.count, best.feature - first * LANES, codes)
                best.below, best.above = codes[best.below], codes[best.above]
    return node.count + CHUNK_ROWS


@routine
def _sum_root(histogram: Array, root: Record) -> None:
    """Total one feature's bins into `root`. Every task finds the same sums, so any may write."""
    gradient = hessian = 0.0
    for at in range(0, len(histogram), BIN_SIZE):
        gradient, hessian = gradient + histogram[at], hessian + histogram[at + HESSIANS]
    root.gradient, root.hessian = gradient, hessian


@routine
def _combine(target: Array, source: Array, sign: float) -> None:
    """Add `sign * source` to `target`, or copy `source` if `sign` is 0."""
    for index in range(len(target)):
        target[index] = target[index] + sign * source[index] if sign else source[index]


@inline
def _clear(histogram: Array) -> None:
    for index in range(len(histogram)):
        histogram[index] = 0.0
