"""The value that minimises each group's Huber loss, by Newton steps within a bracket.

It solves `sum(clip(value - centre, -delta, delta)) = 0`. The sums are of integers, so the result
does not depend on the order of the values, or on which machines hold them.
"""

import math
import operator
from functools import partial

import numpy as np

from stagewise.jit import Array, inline, kernel
from stagewise.losses.groups import TOLERANCE, AnyGroups, Groups, SpreadGroups

_MOST_STEPS = 200
_SEARCH = np.dtype([(name, "f8") for name in ("centre", "low", "high", "stride", "unit")])
"""One group's state. `unit` is what a weight is multiplied by, or 0 once the search is over."""


def huber_centres(groups: AnyGroups, delta: float) -> Array:
    """Return for each group a value that minimises its Huber loss."""
    if isinstance(groups, Groups):
        return huber_centres(
            SpreadGroups(len(groups.starts) - 1, lambda step, _: step(groups)), delta
        )
    counts, heaviest = groups.reduce(_measure, _merge_measures)
    searches = np.zeros(groups.n_groups, _SEARCH)
    searches["low"], searches["high"], searches["stride"] = -np.inf, np.inf, delta
    units = np.ldexp(1.0, 62 - np.frexp(counts)[1])  # No sum overflows.
    np.divide(units, heaviest, out=searches["unit"], where=counts > 0)
    for _ in range(_MOST_STEPS):
        sums = groups.reduce(partial(_sum_clipped, searches, float(delta)), operator.add)
        if not _take_steps(searches, sums.copy(), float(delta)):
            break
    return searches["centre"].copy()


def _measure(groups: Groups) -> Array:
    """Return each group's count of values, and its greatest weight."""
    found = np.ones((2, len(groups.starts) - 1))
    found[0] = groups.starts[1:] - groups.starts[:-1]
    if len(groups.weights):
        _find_heaviest(groups, found[1])
    return found


def _merge_measures(first: Array, second: Array) -> Array:
    return np.array([first[0] + second[0], np.maximum(first[1], second[1])])


def _sum_clipped(searches: Array, delta: float, groups: Groups) -> Array:
    """Return for each group its clipped residuals, the weight within `delta`, and all weight."""
    sums = np.zeros((len(searches), 3), np.int64)
    _add_clipped(groups, searches.copy(), delta, sums)
    return sums


@kernel
def _find_heaviest(groups: Groups, heaviest: Array) -> None:
    for group in range(len(heaviest)):
        heaviest[group] = 1e-280
        for place in range(groups.starts[group], groups.starts[group + 1]):
            heaviest[group] = max(heaviest[group], groups.weights[place])


@kernel
def _add_clipped(groups: Groups, searches: Array, delta: float, sums: Array) -> None:
    for group in range(len(searches)):
        centre, unit, start = searches[group].centre, searches[group].unit, groups.starts[group]
        stop = groups.starts[group + 1] if unit else start
        values, weights = groups.values[start:stop], groups.weights[start:stop]
        clipped = inside = total = 0
        for place in range(len(values)):
            weight = unit * weights[place] if len(weights) else unit
            share = (values[place] - centre) / delta
            clipped += int(weight * _clip(share))
            inside += int(weight) * (abs(share) < 1.0)
            total += int(weight)
        sums[group, 0], sums[group, 1], sums[group, 2] = clipped, inside, total


@inline
def _clip(share: float) -> float:
    share = share if share < 1.0 else 1.0
    return share if share > -1.0 else -1.0


@kernel
def _take_steps(searches: Array, sums: Array, delta: float) -> bool:
    """Move each group's centre, and say whether any search goes on."""
    goes_on = False
    for group in range(len(searches)):
        search, clipped, inside = searches[group], sums[group, 0], sums[group, 1]
        if abs(clipped) <= TOLERANCE * sums[group, 2]:
            search.unit = 0.0
            continue
        if clipped > 0:
            search.low = search.centre
        else:
            search.high = search.centre
        if inside:
            search.centre += delta * (clipped / inside)
        else:  # No value is near, so look ever further.
            search.centre += math.copysign(search.stride, clipped)
            search.stride *= 16
        if not search.low < search.centre < search.high and search.high - search.low < np.inf:
            search.centre = search.low / 2 + search.high / 2
        search.unit *= search.low < search.centre < search.high
        goes_on |= search.unit > 0
    return goes_on
