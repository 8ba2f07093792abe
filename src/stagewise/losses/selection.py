"""Quantiles and Huber's centre of each leaf's residuals, in linear time.

A counting sort orders the residuals by leaf. Weighted quickselect (Hoare) then finds a quantile.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, inline, kernel
from stagewise.losses.base import LeafAssignment, ScoredTargets
from stagewise.threads import blocks

_PADDING = 8
"""Keeps each thread's counters off the others' cache lines."""
_TOLERANCE = 1e-12
_MOST_STEPS = 200
_PARALLEL_FROM_ROWS, _RUNS_A_THREAD = 30_000, 4


class Groups(NamedTuple):
    """Values and any weights, ordered by group. Finding their quantiles overwrites them."""

    values: Array
    weights: Array
    starts: Array


def fit_each_leaf(
    sample: ScoredTargets, leaves: LeafAssignment, solve: Callable[[Groups], Array]
) -> Array:
    """Return what `solve` makes of each node's sampled residuals, which come in the rows' order."""
    n_rows, n_nodes, threads = len(leaves.labels), len(leaves.newton_steps), leaves.threads
    n_parts = threads.size if n_rows >= _PARALLEL_FROM_ROWS else 1
    parts = list(enumerate(blocks(n_rows, -(-n_rows // n_parts))))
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
    runs = blocks(n_nodes, -(-n_nodes // (_RUNS_A_THREAD * n_parts if n_parts > 1 else 1)))
    groups = [Groups(values, weights, starts[run.start : run.stop + 1]) for run in runs]
    return np.concatenate(threads.map(lambda run, _: solve(run), groups))


def one_group(values: Array, weights: Array | None) -> Groups:
    """Return a copy of `values` and `weights` as a single group."""
    copied = np.empty(0) if weights is None else np.array(weights, np.float64)
    return Groups(np.array(values, np.float64), copied, np.array([0, len(values)], np.int64))


def quantiles(groups: Groups, level: float) -> Array:
    """Return each group's quantile: the middle of the values that minimise its pinball loss."""
    found = np.zeros(len(groups.starts) - 1)
    _find_quantiles(groups, float(level), found)
    return found


def huber_centres(groups: Groups, delta: float) -> Array:
    """Return for each group a value that minimises its Huber loss."""
    found = np.zeros(len(groups.starts) - 1)
    _find_centres(groups, float(delta), found)
    return found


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


@kernel
def _find_quantiles(groups: Groups, level: float, found: Array) -> None:
    for group in range(len(found)):
        start, stop = groups.starts[group], groups.starts[group + 1]
        if start < stop:
            found[group] = _select(groups.values[start:stop], groups.weights[start:stop], level)


@inline
def _weigh(values: Array, weights: Array, pivot: float) -> tuple[float, float]:
    """Return the weight of the values below the pivot, and of those that do not pass it."""
    if len(weights):
        below = reached = 0.0
        for place in range(len(values)):
            below += weights[place] * (values[place] < pivot)
            reached += weights[place] * (values[place] <= pivot)
        return below, reached
    n_below = n_reached = 0
    for place in range(len(values)):
        n_below += values[place] < pivot
        n_reached += values[place] <= pivot
    return float(n_below), float(n_reached)


@inline
def _keep(values: Array, weights: Array, pivot: float, side: float) -> int:
    """Move the values on one side of the pivot to the front, and count them."""
    kept = 0
    for place in range(len(values)):
        values[np.uint64(kept)] = value = values[place]
        if len(weights):
            weights[np.uint64(kept)] = weights[place]
        kept += side * value > side * pivot
    return kept


@inline
def _select(values: Array, weights: Array, level: float) -> float:
    total = _weigh(values, weights, np.inf)[1]
    wanted, slack, size = level * total, _TOLERANCE * total * min(level, 1 - level), len(values)
    pivot, next_up = 0.0, np.inf
    while size:
        left, left_weights = values[:size], weights[:size]
        first, second, third = left[size // 5], left[size // 2], left[size * 5 // 7]
        pivot = max(min(first, second), min(max(first, second), third))
        below, reached = _weigh(left, left_weights, pivot)
        if below >= wanted - slack:
            size, next_up = _keep(left, left_weights, pivot, -1.0), pivot
        elif reached < wanted - slack:
            size, wanted = _keep(left, left_weights, pivot, 1.0), wanted - reached
        elif reached > wanted + slack:
            break
        else:
            for value in left:
                next_up = min(next_up, value if value > pivot else np.inf)
            return pivot / 2 + next_up / 2 if next_up < np.inf else pivot
    return pivot


@kernel
def _find_centres(groups: Groups, delta: float, found: Array) -> None:
    """Solve `sum(clip(value - centre, -delta, delta)) = 0` by Newton steps within a bracket."""
    for group in range(len(found)):
        start, stop = groups.starts[group], groups.starts[group + 1]
        values, weights = groups.values[start:stop], groups.weights[start:stop]
        low, high, centre, stride = -np.inf, np.inf, 0.0, delta
        for _ in range(_MOST_STEPS if start < stop else 0):
            clipped_sum = inside = total = 0.0
            for place in range(len(values)):
                weight, residual = weights[place] if len(weights) else 1.0, values[place] - centre
                clipped_sum += weight * min(max(residual, -delta), delta)
                inside += weight * (abs(residual) < delta)
                total += weight
            if abs(clipped_sum) <= _TOLERANCE * delta * total:
                break
            low, high = (centre, high) if clipped_sum > 0 else (low, centre)
            if inside:
                centre += clipped_sum / inside
            else:  # No value is near, so look ever further.
                centre, stride = centre + np.sign(clipped_sum) * stride, 16 * stride
            if not low < centre < high:
                centre = low / 2 + high / 2 if high - low < np.inf else centre
                if not low < centre < high:
                    break
        found[group] = centre
