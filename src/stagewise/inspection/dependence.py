"""Partial dependence (Friedman, 2001) and the H statistic (Friedman and Popescu, 2008)."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stagewise.inspection.averaging import AFFORDABLE_STEPS, Points, Transform, average
from stagewise.inspection.data import CodedData, InspectionData, require_count
from stagewise.inspection.grids import Grid, default_grid, read_grid
from stagewise.jit import Array
from stagewise.params.settings import is_automatic

_MOST_POINTS, _FEWEST_ROWS = 2**22, 500
_MOST_H_COLUMNS, _MOST_H_ROWS, _FEWEST_H_ROWS = 8, 20_000, 300
_ROUNDING = 1e-12


class PartialDependence(NamedTuple):
    """The values that columns were set to, and the mean prediction at each."""

    grid: Any
    """An array for one column, and a pair of arrays for two."""
    values: Array
    """An axis for each column, and a last one if there are several outputs."""


def choose_grids(
    data: InspectionData, columns: list[int], given: Any, resolution: int, percentiles: Any
) -> list[Grid]:
    """Return each column's grid: the user's own, or else one from the rows."""
    if len(columns) > 2:
        raise ValueError(f"Partial dependence takes one column or two, not {len(columns)}.")
    require_count("grid_resolution", resolution, 2)
    ends = np.asarray(percentiles)
    if ends.shape != (2,) or ends.dtype.kind not in "iuf" or not 0 <= ends[0] < ends[1] <= 1:
        raise ValueError(f"percentiles must be two rising shares from 0 to 1, not {percentiles!r}.")
    lists = [given] * len(columns) if given is None or len(columns) == 1 else given
    if not isinstance(lists, Sequence | np.ndarray) or len(lists) != len(columns):
        raise ValueError("For two columns, grid must be a pair: a list of values or None for each.")
    return [
        default_grid(data, column, resolution, percentiles)
        if values is None
        else read_grid(data, column, values)
        for column, values in zip(columns, lists, strict=True)
    ]


def partial_dependence(
    data: InspectionData,
    columns: list[int],
    grids: list[Grid],
    transform: Transform | None,
    max_rows: Any,
) -> PartialDependence:
    """Average the raw scores, or their `transform`, at each combination of the `grids`."""
    sizes = [len(grid.shown) for grid in grids]
    if math.prod(sizes) > _MOST_POINTS:
        raise ValueError(
            f"The grid has {' × '.join(f'{size:,}' for size in sizes)} points; the limit is "
            f"{_MOST_POINTS:,}. Pass fewer values in grid=."
        )
    coded = CodedData(data)
    axes = [_encode_axis(coded, *pair) for pair in zip(columns, grids, strict=True)]
    shape = tuple(len(axis.kept) for axis in axes)
    n_points, places = math.prod(shape), np.indices(shape).reshape(len(shape), -1)
    codes, floats = coded.predictor.new_codes(n_points), {}
    for column, axis, indices in zip(columns, axes, places, strict=True):
        floats[column] = axis.floats[axis.kept[indices]]
        for feature, found in axis.codes.items():
            codes[feature, :n_points] = found[axis.kept[indices]]
    if is_automatic(max_rows):
        is_costly = transform is not None or coded.derived_from(columns)
        affordable = max(_FEWEST_ROWS, AFFORDABLE_STEPS // (n_points * data.n_trees or 1))
        max_rows = affordable if is_costly else None
    if max_rows is not None:
        coded = CodedData(data.sampled(max_rows))
    means = average(coded, Points(columns, n_points, codes, floats.__getitem__), transform)
    values = means.reshape(*shape, -1)[np.ix_(*(axis.places for axis in axes))]
    shown = tuple(grid.shown for grid in grids) if len(grids) > 1 else grids[0].shown
    return PartialDependence(shown, values if values.shape[-1] > 1 else values[..., 0])


class _Axis(NamedTuple):
    """A grid as the trees see it. Of neighbours that none tells apart, one is kept."""

    codes: dict[int, Array]
    floats: Array
    kept: Array
    places: Array


def _encode_axis(coded: CodedData, position: int, grid: Grid) -> _Axis:
    schema, floats = coded.data.model.schema, np.zeros(len(grid.shown))
    column, name = schema.column(position), schema.labels[position]
    codes = coded.encode_column(position, column.inputs(name, grid.values))
    if coded.derived_from([position]):
        floats = column.as_floats(name, grid.values)
    is_new = np.arange(len(grid.shown)) == 0
    for values in *codes.values(), floats:
        is_new[1:] |= values[1:] != values[:-1]
    return _Axis(codes, floats, np.flatnonzero(is_new), np.cumsum(is_new) - 1)


def interaction_strength(data: InspectionData, columns: list[int], max_rows: Any) -> Array:
    """Return each output's H among `columns`, or between one and all the others.

    H is the share of the columns' joint effect that their separate effects fail to explain.
    """
    if len(columns) > _MOST_H_COLUMNS:
        raise ValueError(
            f"interaction_strength takes at most {_MOST_H_COLUMNS} columns, not {len(columns)}: "
            "each one doubles the work."
        )
    others = sorted(set(range(data.model.schema.n_columns)) - set(columns))
    groups = [[column] for column in columns] + [others] * (len(columns) == 1)
    if is_automatic(max_rows):
        steps = AFFORDABLE_STEPS // (2 ** len(groups) * data.n_trees or 1)
        is_costly = CodedData(data).derived_from([*itertools.chain(*groups)])
        max_rows = max(_FEWEST_H_ROWS, math.isqrt(steps)) if is_costly else _MOST_H_ROWS
    data = data.sampled(max_rows)
    coded, n_rows = CodedData(data), data.table.n_rows
    codes = coded.encode_rows(slice(0, n_rows))

    def dependence(chosen: Sequence[list[int]]) -> Array:
        return average(coded, Points([*itertools.chain(*chosen)], n_rows, codes, data.read))

    def deviation(values: Array) -> Array:
        centred = values - np.average(values, 0, data.weights)
        return np.sqrt(np.average(centred**2, 0, data.weights))

    joint = dependence(groups)
    unexplained = joint.copy()
    for size in range(1, len(groups)):
        for chosen in itertools.combinations(groups, size):
            unexplained += (-1) ** (len(groups) - size) * dependence(chosen)
    # Where the effects add up, or there are none, all that is left of either side is rounding.
    leaves = data.model.forest.value[: coded.trees.starts[data.n_trees]]
    noise = _ROUNDING * max(np.abs(joint).max(), np.abs(leaves).max(initial=0))
    rest = deviation(unexplained)
    with np.errstate(all="ignore"):
        return np.where(rest > noise, rest / deviation(joint), 0.0)
