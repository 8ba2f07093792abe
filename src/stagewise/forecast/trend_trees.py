"""Writes a trend as trees, so that prediction, explanations and exports need know nothing of it.

A curve becomes a step function, and its product with some trees becomes a copy of them for each
step.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stagewise.auto.union import unite
from stagewise.data.schema import Schema
from stagewise.forecast.smoothing import KNOTS
from stagewise.forecast.time_column import Timeline
from stagewise.forecast.trend import Trend, interpolate
from stagewise.jit import Array
from stagewise.model.forest import Forest, add_to_first_round
from stagewise.model.tree_building import make_step_function, restrict_forest

_N_PAST_STEPS, _N_FUTURE_STEPS, _STEPS_PER_COPY = 128, 192, 8
_FUTURE_EDGES = KNOTS[-1] * np.linspace(0, 1, _N_FUTURE_STEPS + 1) ** 3
_EDGES = np.append(np.linspace(-1, 0, _N_PAST_STEPS, endpoint=False), _FUTURE_EDGES)
"""Of the steps, in times that run from -1 to 0 over the training period."""
_COPY_EDGES, _SERIES_EDGES = _EDGES[::_STEPS_PER_COPY], _FUTURE_EDGES[::_STEPS_PER_COPY]
_MOST_LEVELS, _MOST_SLOPES = 254, 64


class _Factor(NamedTuple):
    """Trees that do not depend on time, and what multiplies them from each of some `starts` on."""

    schema: Schema
    forest: Forest
    starts: Array
    values: Array


def round_to_steps(times: Array) -> Array:
    """Return the middle of the step of each of some `times`. A missing one is in the first."""
    return _middles(_EDGES)[np.searchsorted(_EDGES[1:-1], np.nan_to_num(times, nan=-1.0))]


def make_overall_trees(like: Forest, trend: Trend, timeline: Timeline) -> Forest:
    """Return the overall curves as one round of trees, for the inputs of the forest `like`."""
    values = interpolate(trend.overall, _middles(_EDGES)).T
    changes = np.flatnonzero(np.diff(values, axis=0).any(axis=1)) + 1
    thresholds = timeline.unscale(_EDGES[changes])
    return make_step_function(like, timeline.column, thresholds, values[np.append(0, changes)])


def add_trend(
    schema: Schema, forest: Forest, trend: Trend, timeline: Timeline
) -> tuple[Schema, Forest]:
    """Add a `trend` to the first round of a `forest`. Its series act only on later rows."""
    factors = _list_factors(trend, schema, forest)
    schema, (forest, *others) = unite([(schema, forest), *(one[:2] for one in factors)])
    pieces = [make_overall_trees(forest, trend, timeline)]
    for other, (_, _, starts, values) in zip(others, factors, strict=True):
        for start, change in zip(starts, np.diff(values, prepend=0.0), strict=True):
            scaled = {"intercept": other.intercept * change, "value": other.value * change}
            copy = replace(other, **scaled, gain=np.zeros_like(other.gain))
            if change and start > -1:
                copy = restrict_forest(copy, timeline.column, timeline.unscale(start), True)
            pieces += [copy] if change else []
    return schema, add_to_first_round(forest, *pieces)


def _list_factors(trend: Trend, schema: Schema, like: Forest) -> list[_Factor]:
    factors = []
    if (proportion := trend.proportion) is not None:
        beyond_one = replace(proportion.forest, intercept=proportion.forest.intercept - 1)
        [curve] = interpolate(trend.overall, _middles(_COPY_EDGES))
        factors.append(_Factor(proportion.schema, beyond_one, _COPY_EDGES[:-1], curve))
    if trend.series is None or trend.by_series is None:
        return factors
    levels, slopes, shape = _factorise(interpolate(trend.by_series, _middles(_SERIES_EDGES)))
    tables = np.vstack([trend.series.tables, levels, slopes])
    schema = replace(schema, derived=(replace(trend.series, tables=tables),))
    like = replace(like, thresholds=(np.empty(0),) * schema.n_inputs)
    level_trees = _copy_input(like, schema.n_inputs - 2, levels, _MOST_LEVELS)
    slope_trees = _copy_input(like, schema.n_inputs - 1, slopes, _MOST_SLOPES)
    return [
        *factors,
        _Factor(schema, level_trees, np.zeros(1), np.ones(1)),
        _Factor(schema, slope_trees, _SERIES_EDGES[:-1], shape),
    ]


def _factorise(curves: Array) -> tuple[Array, Array, Array]:
    """Return a level and a slope for each of the `curves`, and the shape that slopes multiply.

    The first training period's length ahead counts, and anything later hardly does.
    """
    emphasis = np.diff(_SERIES_EDGES) / (0.25 + _SERIES_EDGES[1:]) ** 3
    emphasis /= emphasis.sum()
    levels = np.einsum("sk,k->s", curves, emphasis)
    centred = curves - levels[:, np.newaxis]
    shape = centred[np.einsum("sk,sk,k->s", centred, centred, emphasis).argmax()]
    for _ in range(4):  # The power method.
        slopes = np.einsum("sk,k->s", centred, shape * emphasis) / (
            (shape**2 * emphasis).sum() or 1
        )
        shape = np.einsum("sk,s->k", centred, slopes) / ((slopes**2).sum() or 1)
    return levels, slopes, shape


def _copy_input(like: Forest, column: int, values: Array, n_steps: int) -> Forest:
    """Return trees whose score is an input that takes these `values`, to within `n_steps`."""
    ordered = np.sort(values)
    even = ((ordered - ordered[0]) / (np.ptp(ordered) or 1) * (n_steps / 2 - 1)).astype(np.intp)
    ranks = np.searchsorted(ordered, ordered) * (n_steps // 2) // len(ordered)
    steps = np.unique(even + ranks, return_inverse=True)[1]
    firsts = np.flatnonzero(np.diff(steps)) + 1
    means = np.bincount(steps, ordered) / np.bincount(steps)
    return make_step_function(like, column, ordered[firsts], means[:, np.newaxis])


def _middles(edges: Array) -> Array:
    return (edges[:-1] + edges[1:]) / 2
