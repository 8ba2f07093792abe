"""Residuals in groups, such as a tree's leaves. A robust loss finds a centre for each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stagewise.jit import Array, kernel
from stagewise.losses.base import LeafAssignment, ScoredTargets
from stagewise.partitions import Partitions
from stagewise.threads import blocks

TOLERANCE = 1e-12
"""Sums of weights that differ by less than this share count as equal."""
_PADDING = 8
"""Keeps each thread's counters off the others' cache lines."""
_PARALLEL_FROM_ROWS, _RUNS_A_THREAD = 30_000, 4


class Groups(NamedTuple):
    """Values and any weights, ordered by group. Finding their quantiles overwrites them."""

    values: Array
    weights: Array
    starts: Array


class SpreadGroups(NamedTuple):
    """Groups whose values lie in several parts, each of which has `Groups` of them."""

    n_groups: int
    reduce: Callable[[Callable[[Groups], Any], Callable[[Any, Any], Any]], Any]
    """`reduce(step, merge)` merges what the `step` makes of each part."""


AnyGroups = Groups | SpreadGroups


def one_group(values: Array, weights: Array | None) -> Groups:
    """Return a copy of `values` and `weights` as a single group."""
    copied = np.empty(0) if weights is None else np.array(weights, np.float64)
    return Groups(np.array(values, np.float64), copied, np.array([0, len(values)], np.int64))


def join_parts(parts: Partitions[Groups]) -> AnyGroups:
    """Return `parts` of one group each as a single group."""
    if not parts.is_remote:
        [group] = parts.gather()
        return group
    kept = parts.persist()
    return SpreadGroups(1, lambda step, merge: kept.map(step).reduce(merge))


def fit_each_leaf(
    sample: ScoredTargets, leaves: LeafAssignment, solve: Callable[[Groups], Array]
) -> Array:
    """Return what `solve` makes of each node's sampled residuals."""
    (values, weights, starts), threads = group_by_leaf(sample, leaves), leaves.threads
    n_nodes, n_parts = len(starts) - 1, _count_parts(leaves)
    runs = blocks(n_nodes, -(-n_nodes // (_RUNS_A_THREAD * n_parts if n_parts > 1 else 1)))
    groups = [Groups(values, weights, starts[run.start : run.stop + 1]) for run in runs]
    return np.concatenate(threads.map(lambda run, _: solve(run), groups))


def group_by_leaf(sample: ScoredTargets, leaves: LeafAssignment) -> Groups:
    """Return each node's sampled residuals in the rows' order, by a counting sort."""
    n_rows, n_nodes, threads = len(leaves.labels), len(leaves.newton_steps), leaves.threads
    parts = list(enumerate(blocks(n_rows, -(-n_rows // _count_parts(leaves)))))
    counts = np.zeros((len(parts), n_nodes + _PADDING, 2), np.int64)
    threads.map(lambda part, _: _count(leaves.labels[part[1]], counts[part[0]].ravel()), parts)
    places, starts = np.empty_like(counts), np.empty(n_nodes + 1, np.int64)
    _lay_out(counts, places, starts)
    values = leaves.buffers[0]
    weights = leaves.buffers[1, : 0 if sample.weights is None else n_rows]

    def gather(part: tuple[int, slice], worker: int) -> None:
        number, rows = part
        targets = np.require(sample.targets[rows], np.float64, ["C", "W", "A"])
        given = weights if sample.weights is None else sample.weights[rows]
        labels, scores = leaves.labels[rows], sample.scores[0, rows]
        _scatter(labels, targets, scores, given, places[number].ravel(), values, weights)

    threads.map(gather, parts)
    return Groups(values, weights, starts)


def _count_parts(leaves: LeafAssignment) -> int:
    return leaves.threads.size if len(leaves.labels) >= _PARALLEL_FROM_ROWS else 1


@kernel
def _count(labels: Array, counts: Array) -> None:
    for label in labels:
        counts[label] += 1


@kernel
def _lay_out(counts: Array, places: Array, starts: Array) -> None:
    """Find where each part's rows of each label go. Those that were not sampled go last."""
    place = 0
    for side in range(2):
        for node in range(len(starts) - 1):
            if not side:
                starts[node] = place
            for part in range(len(counts)):
                places[part, node, side] = place
                place += counts[part, node, side]
        if not side:
            starts[-1] = place


@kernel
def _scatter(
    labels: Array,
    targets: Array,
    scores: Array,
    weights: Array,
    places: Array,
    out_values: Array,
    out_weights: Array,
) -> None:
    for row in range(len(labels)):
        place = np.uint64(places[labels[row]])
        places[labels[row]] += 1
        out_values[place] = targets[row] - scores[row]
        if len(weights):
            out_weights[place] = weights[row]
