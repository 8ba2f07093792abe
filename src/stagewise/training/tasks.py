"""The compiled loop in which a team of threads grows one tree on local rows.

Each batch of nodes passes through three phases: partition the rows, sum the large nodes in parts,
and search. A search task sums a small node itself, and scans each histogram while it is in cache.
"""

from typing import NamedTuple

import numpy as np

from stagewise.backends.cpu.histograms import (
    CHUNK_ROWS,
    PASS_GROUPS,
    SLAB_GROUPS,
    Chunk,
    Rows,
    add_chunk,
    drain,
    sum_slab,
)
from stagewise.backends.cpu.partition import gradients_vary, split_shard
from stagewise.backends.cpu.ranking import Ranking, rank_bins, sum_group
from stagewise.backends.records import BIN_SIZE, HESSIANS
from stagewise.data.binned import Features
from stagewise.jit import Array, inline, kernel, routine
from stagewise.jit.tickets import PHASE, claim_task, end_turn, finish_task, open_phase, take_turn
from stagewise.training.growth import Growth, add_job, next_batch, queue_splits
from stagewise.training.splits import SplitRules, search_group

START, _PARTITION, _SUM, _SEARCH = range(4)
PLAN = np.dtype([("span", "i8"), ("n_spans", "i8"), ("n_parts", "i8")])
_BINS_PER_ROW_TO_RANK = 5
_PART_ROWS, _MOST_PART_ROWS = 2**12, 2**16
_ROWS_BEFORE_PAUSE = 2**23


class Team(NamedTuple):
    """What the threads share, beside the tree and the rows."""

    size: int
    board: Array
    histograms: Array
    """One histogram a slot."""
    plan: Array
    """How the open phase cuts each job: groups a span, spans, and parts of its rows."""
    turns: Array
    """For each job and span, the lock that a part takes to be added to it."""


class Scratch(NamedTuple):
    """One thread's working memory."""

    worker: int
    chunk: Chunk
    ranking: Ranking
    histogram: Array
    spare: Array


@kernel
def work(
    rows: Rows, growth: Growth, rules: SplitRules, features: Features, team: Team, scratch: Scratch
) -> bool:
    """Run tasks. Return False when the tree is done, or True to let Python look for Ctrl-C."""
    handled = 0
    while handled < _ROWS_BEFORE_PAUSE:
        task = claim_task(team.board, scratch.worker)
        if task < 0:
            return False
        phase = team.board[PHASE]
        if phase == _PARTITION:
            for place in range(growth.counters[0].batch):
                node = growth.batch[place]
                split_shard(rows.binned, rows.partition, growth.tree, node, task, scratch.spare)
        elif phase == _SUM:
            handled += _sum_part(rows, growth, features.group_starts, team, scratch, task)
        elif phase == _SEARCH:
            handled += _search(rows, growth, rules, features, team, scratch, task)
        if finish_task(team.board):
            _advance(growth, rules, features, team, rows.partition.bounds.shape[1])
    return True


@routine
def _advance(
    growth: Growth, rules: SplitRules, features: Features, team: Team, shards: int
) -> None:
    """Open the phase that follows the one just finished."""
    phase, plan, counters = team.board[PHASE], team.plan[0], growth.counters[0]
    n_groups, n_features = len(features.group_starts) - 1, len(features.columns)
    if phase == _SEARCH:
        queue_splits(growth, plan.n_spans, rules, features)
        next_batch(growth, n_features)
        open_phase(team.board, _PARTITION, shards if counters.batch else 0)
        return
    if phase == START:
        add_job(growth, 0, -1, n_features)
    most_rows = total_rows = 0
    for job in range(counters.jobs):
        count = growth.tree.nodes[growth.jobs[2 * job]].count
        most_rows, total_rows = max(most_rows, count), total_rows + count
    summing = phase != _SUM and most_rows >= growth.limits.rows_to_share
    # A long span reads each row once. Short ones share the work out where it is scarce.
    n_tasks = -(-n_groups // SLAB_GROUPS) * (
        total_rows // _PART_ROWS if summing else counters.jobs // 8
    )
    plan.span = SLAB_GROUPS if n_tasks >= team.size or team.size == 1 else PASS_GROUPS
    plan.n_spans = -(-n_groups // plan.span)
    plan.n_parts = team.size * -(-most_rows // (team.size * _MOST_PART_ROWS)) if summing else 1
    for job in range(counters.jobs if summing else 0):
        for span in range(plan.n_spans):
            team.turns[job, span] = 0
    n_tasks = plan.n_spans * plan.n_parts * counters.jobs
    open_phase(team.board, _SUM if summing else _SEARCH, n_tasks)


@routine
def _combine(target: Array, source: Array, sign: float) -> None:
    """Add a histogram to another or subtract it, or copy it if `sign` is 0."""
    for index in range(len(target)):
        target[index] = target[index] + sign * source[index] if sign else source[index]


@inline
def _clear(histogram: Array) -> None:
    for index in range(len(histogram)):
        histogram[index] = 0.0


@inline
def _sum_part(
    rows: Rows, growth: Growth, group_starts: Array, team: Team, scratch: Scratch, task: int
) -> int:
    """Add one part of a large node's rows to one span of its histogram."""
    plan, n_jobs = team.plan[0], growth.counters[0].jobs
    span, number, job = task // n_jobs // plan.n_parts, task // n_jobs % plan.n_parts, task % n_jobs
    index, group = growth.jobs[2 * job], span * plan.span
    node, starts = growth.tree.nodes[index], group_starts[group : group + plan.span + 1]
    n_parts = min(plan.n_parts, max(1, node.count // (_PART_ROWS * plan.n_spans)))
    if n_parts < plan.n_parts:  # Smaller nodes take turns at the threads.
        number = (number + job) % plan.n_parts
    if number >= n_parts or node.count < growth.limits.rows_to_share:
        return 0
    part = node.count * number // n_parts, node.count * (number + 1) // n_parts
    target = team.histograms[node.slot, starts[0] * BIN_SIZE : starts[-1] * BIN_SIZE]
    own = target if n_parts == 1 else scratch.histogram[: len(target)]
    _clear(own)
    if rows.binned.width == 1:
        sum_slab(rows, scratch.chunk, index, part, group, starts, own)
    else:
        for place in range(len(starts) - 1):
            out, unranked = own[(starts[place] - starts[0]) * BIN_SIZE :], scratch.ranking.ranks[:0]
            sum_group(rows, scratch.chunk.rows, unranked, index, part, group + place, out)
    if n_parts > 1:
        is_first = take_turn(team.turns[job], span) == 0
        _combine(target, own, 0.0 if is_first else 1.0)
        end_turn(team.turns[job], span)
    return part[1] - part[0]


@inline
def _search(
    rows: Rows,
    growth: Growth,
    rules: SplitRules,
    features: Features,
    team: Team,
    scratch: Scratch,
    task: int,
) -> int:
    """Find the best split of one job's nodes within one span of feature groups."""
    plan, nodes, starts = team.plan[0], growth.tree.nodes, features.group_starts
    place, span = task % growth.counters[0].jobs * 2, task // growth.counters[0].jobs
    built, derived = growth.jobs[place], growth.jobs[place + 1]
    node, chunk, ranking = nodes[built], scratch.chunk, scratch.ranking
    searches, first = range(place, place + 1 + (derived >= 0)), span * plan.span
    shift = rows.derivatives.gradient_shift
    for search in searches:
        growth.candidates[search, span].gain = -1.0
        if rules.splits_without_gain and span == 0:
            index = growth.jobs[search]
            nodes[index].varies = gradients_vary(rows.partition, rows.derivatives, index)
    last, whole = min(first + plan.span, len(starts) - 1), (0, node.count)
    # Ranks differ from node to node, so a histogram by rank cannot be kept or subtracted.
    fewest_bins = node.count * _BINS_PER_ROW_TO_RANK if node.slot < 0 and derived < 0 else 2**62
    summed = node.count >= growth.limits.rows_to_share
    packed = rows.binned.width == 1 and starts[first + 1] - starts[first] <= fewest_bins
    if packed and not summed:
        add_chunk(rows, chunk, built, whole, first, last - first)
    for group in range(first, last):
        n_bins, at = starts[group + 1] - starts[group], starts[group] * BIN_SIZE
        histogram = team.histograms[node.slot, at:] if node.slot >= 0 else scratch.histogram
        ranked = not packed and n_bins > fewest_bins
        if packed and not summed:
            drain(chunk.cells, group - first, shift, histogram, n_bins, 0)
        elif not summed:
            if ranked:
                n_bins = rank_bins(rows, chunk.rows, ranking, built, node.count, group)
            _clear(histogram[: n_bins * BIN_SIZE])
            ranks = ranking.ranks[: len(ranking.ranks) * ranked]
            sum_group(rows, chunk.rows, ranks, built, whole, group, histogram)
        if built == 0:
            gradient = hessian = 0.0
            for code in range(n_bins):
                gradient += histogram[code * BIN_SIZE]
                hessian += histogram[code * BIN_SIZE + HESSIANS]
            node.gradient, node.hessian = gradient, hessian
        for search in searches:
            searched, best = nodes[growth.jobs[search]], growth.candidates[search, span]
            if search > place:
                parent = team.histograms[searched.slot, at : at + n_bins * BIN_SIZE]
                _combine(parent, histogram, -1.0)
                histogram = parent
            if searched.count < growth.limits.rows_to_split:
                continue
            usable = growth.usable[search]
            found = search_group(histogram, n_bins, group, usable, searched, rules, features, best)
            if found and ranked:
                bins = ranking.bins[best.feature % 8]
                best.below, best.above = bins[best.below], bins[best.above]
    return node.count + CHUNK_ROWS
