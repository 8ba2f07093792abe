"""The two tasks that make histograms: summing part of a large node, and searching a job's nodes.

A search sums a small node itself, and scans each group's histogram while it is still in cache.
"""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.histogram import CHUNK_ROWS, Chunk, Rows, add_chunk, drain, sum_slab
from stagewise.backends.cpu.leaves import Tally
from stagewise.backends.cpu.partition import gradients_vary
from stagewise.backends.cpu.wide_histogram import Ranking, rank_bins, sum_group
from stagewise.data.binned import Features
from stagewise.jit import Array, Record, inline, routine
from stagewise.jit.intrinsics import call_at
from stagewise.jit.task_queue import end_turn, take_turn
from stagewise.jit.vectors import LANES
from stagewise.tree.categorical_splitting import search_bins
from stagewise.tree.grower import GrowerState
from stagewise.tree.nodes import BIN_SIZE, HESSIANS
from stagewise.tree.splitting import SplitRules

PLAN = np.dtype([("span", "i8"), ("n_spans", "i8"), ("n_parts", "i8"), ("asked", "i8")])
_BINS_PER_ROW_TO_RANK = 5


class Team(NamedTuple):
    """What the threads share, beside the tree and the rows."""

    size: int
    part_rows: int
    """Fewer rows than this do not repay merging their histogram into another thread's."""
    board: Array
    order: Array
    """The present tree's `Order`."""
    accumulator: Array
    """The summed losses of the rows that were last scored."""
    sum_stripe: int
    """The address of that kernel, which is compiled only for sparse rows."""
    histograms: Array
    """One histogram a slot."""
    plan: Array
    """How the open phase cuts each job: groups of features a span, spans, and parts of its rows.

    It also holds the one phase that is `asked` for, or 0 if the threads are to fit a whole tree.
    """
    spans: tuple[int, int]
    """The shortest and the longest span that the layout of the rows allows."""
    turns: Array
    """For each job, span and stretch of that, a lock on a cache line of its own."""


class Scratch(NamedTuple):
    """One thread's working memory."""

    worker: int
    chunk: Chunk
    ranking: Ranking
    histogram: Array
    levels: Array
    spare: Array
    tally: Tally
    accumulator: Array
    room: Array


@inline
def sum_part(
    rows: Rows, grower: GrowerState, group_starts: Array, team: Team, scratch: Scratch, task: int
) -> int:
    """Add one part of a large node's rows to one span of its histogram, and count those rows."""
    plan, n_jobs = team.plan[0], grower.counters[0].requests
    span, number, job = task // n_jobs // plan.n_parts, task // n_jobs % plan.n_parts, task % n_jobs
    index, group = grower.requests[2 * job], span * plan.span
    node, starts = grower.tree.nodes[index], group_starts[group : group + plan.span + 1]
    n_parts = min(plan.n_parts, max(1, node.count // (team.part_rows * plan.n_spans)))
    if n_parts < plan.n_parts:  # Smaller nodes take turns at the threads.
        number = (number + job) % plan.n_parts
    if number >= n_parts or node.count < grower.limits.min_rows_to_share:
        return 0
    part = node.count * number // n_parts, node.count * (number + 1) // n_parts
    target = team.histograms[node.slot, starts[0] * BIN_SIZE : starts[-1] * BIN_SIZE]
    own = target if n_parts == 1 else scratch.histogram[: len(target)]
    _clear(own)
    if rows.binned.width == 1:
        sum_slab(rows, scratch.chunk, index, part, group, starts, own)
    elif rows.binned.width:
        sum_group(rows, scratch.chunk.rows, scratch.ranking, index, part, group, False, own)
    else:
        call_at(team.sum_stripe, rows, scratch.chunk.rows, index, part, span, starts, own)
    if n_parts > 1:
        _merge(target, own, team.turns[job, span], number)
    return part[1] - part[0]


@inline
def _merge(target: Array, part: Array, locks: Array, number: int) -> None:
    """Add a part's histogram a stretch at a time. Parts begin at different ones, so few wait."""
    size = -(-len(target) // (LANES * len(locks))) * LANES
    for step in range(len(locks)):
        place = (number + step) % len(locks)
        stretch = slice(place * size, (place + 1) * size)
        is_first = take_turn(locks[place], 0) == 0
        _combine(target[stretch], part[stretch], 0.0 if is_first else 1.0)
        end_turn(locks[place], 0)


@inline
def search_span(
    rows: Rows,
    grower: GrowerState,
    rules: SplitRules,
    features: Features,
    team: Team,
    scratch: Scratch,
    task: int,
) -> int:
    """Find the best splits of one job's nodes within one span. Return its cost, in rows."""
    nodes, starts, chunk = grower.tree.nodes, features.group_starts, scratch.chunk
    place, span = task % grower.counters[0].requests * 2, task // grower.counters[0].requests
    built, derived = grower.requests[place], grower.requests[place + 1]
    node, whole, first = nodes[built], (0, nodes[built].count), span * team.plan[0].span
    last = min(first + team.plan[0].span, len(starts) - 1)
    for search in range(place, place + 1 + (derived >= 0)):
        grower.candidates[search, span].gain = -1.0
        if rules.splits_without_gain and span == 0:
            index = grower.requests[search]
            nodes[index].varies = gradients_vary(rows.partition, rows.derivatives, index)
    # Ranks differ from node to node, so a histogram by rank cannot be kept or subtracted.
    few_rows = node.count * _BINS_PER_ROW_TO_RANK < starts[first + 1] - starts[first]
    ranked = few_rows and node.slot < 0 and derived < 0 and rows.binned.width > 0
    unsummed = node.count < grower.limits.min_rows_to_share
    packed = unsummed and rows.binned.width == 1 and not ranked
    if packed:
        add_chunk(rows, chunk, built, whole, first, last - first)
    target = (
        team.histograms[node.slot, starts[first] * BIN_SIZE :]
        if node.slot >= 0
        else scratch.histogram
    )
    if unsummed and not rows.binned.width:
        _clear(target[: (starts[last] - starts[first]) * BIN_SIZE])
        call_at(
            team.sum_stripe, rows, chunk.rows, built, whole, span, starts[first : last + 1], target
        )
    for group in range(first, last):
        n_bins, at = starts[group + 1] - starts[group], starts[group] * BIN_SIZE
        is_reused = node.slot < 0 and rows.binned.width > 0  # Then it stays in the nearest cache.
        histogram = target if is_reused else target[at - starts[first] * BIN_SIZE :]
        if ranked:
            n_bins = rank_bins(rows, chunk.rows, scratch.ranking, built, node.count, group)
        histogram = histogram[: n_bins * BIN_SIZE]
        if packed:
            drain(chunk.cells, group - first, rows.derivatives.gradient_shift, histogram, n_bins, 0)
        elif unsummed and rows.binned.width:
            _clear(histogram)
            sum_group(rows, chunk.rows, scratch.ranking, built, whole, group, ranked, histogram)
        if built == 0:
            _add_up_root(histogram, node)
        for search in range(place, place + 1 + (derived >= 0)):
            searched, best = nodes[grower.requests[search]], grower.candidates[search, span]
            if search > place:  # The sibling holds its parent's histogram until now.
                parent = team.histograms[searched.slot, at : at + len(histogram)]
                _combine(parent, histogram, -1.0)
                histogram = parent
            usable, bins = grower.usable[search], scratch.ranking.bins[: LANES * ranked]
            search_bins(
                histogram, group, usable, searched, rules, features, best, bins, scratch.levels
            )
    return node.count + CHUNK_ROWS


@routine
def _add_up_root(histogram: Array, root: Record) -> None:
    """Total any one feature's bins. Every task finds the same, so it is no matter which writes."""
    gradient = hessian = 0.0
    for at in range(0, len(histogram), BIN_SIZE):
        gradient, hessian = gradient + histogram[at], hessian + histogram[at + HESSIANS]
    root.gradient, root.hessian = gradient, hessian


@routine
def _combine(target: Array, source: Array, sign: float) -> None:
    """Add a histogram to another or subtract it, or copy it if `sign` is 0."""
    for index in range(len(target)):
        target[index] = target[index] + sign * source[index] if sign else source[index]


@inline
def _clear(histogram: Array) -> None:
    for index in range(len(histogram)):
        histogram[index] = 0.0
