"""Each group's quantile in linear time, by weighted quickselect (Hoare)."""

import numpy as np

from stagewise.jit import Array, inline, kernel
from stagewise.losses.groups import TOLERANCE, AnyGroups, Groups, SpreadGroups
from stagewise.losses.narrowing import narrow_quantiles


def quantiles(groups: AnyGroups, level: float) -> Array:
    """Return each group's quantile: the middle of the values that minimise its pinball loss."""
    if isinstance(groups, SpreadGroups):
        return narrow_quantiles(groups, float(level))
    found = np.zeros(len(groups.starts) - 1)
    _find_quantiles(groups, float(level), found)
    return found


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
    wanted, slack, size = level * total, TOLERANCE * total * min(level, 1 - level), len(values)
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
