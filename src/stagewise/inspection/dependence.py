"""Partial dependence: the mean prediction over a table's rows, with columns set to given values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stagewise.inspection.averaging import average_trees
from stagewise.inspection.coded import CodedStudy
from stagewise.inspection.grids import Grid, default_grid, read_grid
from stagewise.inspection.study import Study, require_count
from stagewise.inspection.substitution import AFFORDABLE_STEPS, Link, Points, average_predictions
from stagewise.jit import Array
from stagewise.params.settings import is_automatic

_MOST_POINTS, _FEWEST_ROWS = 2**22, 500


class PartialDependence(NamedTuple):
    """The values that columns were set to, and the mean prediction at each."""

    grid: Any
    """An array for one column, and a pair of arrays for two."""
    values: Array
    """An axis for each column, and a last one if there are several outputs."""


def choose_grids(
    study: Study, columns: list[int], given: Any, resolution: int, percentiles: Any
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
        default_grid(study, column, resolution, percentiles)
        if own is None
        else read_grid(study, column, own)
        for column, own in zip(columns, lists, strict=True)
    ]


def partial_dependence(
    study: Study, columns: list[int], grids: list[Grid], link: Link | None, max_rows: Any
) -> PartialDependence:
    """Average the raw scores, or what `link` makes of them, at each combination of the grids."""
    sizes = [len(grid.shown) for grid in grids]
    if math.prod(sizes) > _MOST_POINTS:
        raise ValueError(
            f"The grid has {' × '.join(f'{size:,}' for size in sizes)} points; the limit is "
            f"{_MOST_POINTS:,}. Pass fewer values in grid=."
        )
    coded = CodedStudy(study)
    axes = [_encode_axis(coded, *pair) for pair in zip(columns, grids, strict=True)]
    shape = tuple(len(axis.kept) for axis in axes)
    n_points, places = math.prod(shape), np.indices(shape).reshape(len(shape), -1)
    codes, floats = coded.predictor.new_codes(n_points), {}
    for column, axis, own in zip(columns, axes, places, strict=True):
        floats[column] = axis.floats[axis.kept[own]]
        for feature, found in axis.codes.items():
            codes[feature, :n_points] = found[axis.kept[own]]
    if is_automatic(max_rows):
        is_costly = link is not None or coded.derived_from(columns)
        affordable = max(_FEWEST_ROWS, AFFORDABLE_STEPS // (n_points * study.n_trees or 1))
        max_rows = affordable if is_costly else None
    if max_rows is not None:
        coded = CodedStudy(study.sampled(max_rows))
    means = average(coded, Points(columns, n_points, codes, floats.__getitem__), link)
    values = means.reshape(*shape, -1)[np.ix_(*(axis.places for axis in axes))]
    shown = tuple(grid.shown for grid in grids)
    return PartialDependence(
        shown if len(shown) > 1 else shown[0], values if values.shape[-1] > 1 else values[..., 0]
    )


def average(coded: CodedStudy, points: Points, link: Link | None = None) -> Array:
    """Return the mean at each point in the shape `(points, outputs)`, by the quickest exact way."""
    study = coded.study
    if link is not None or coded.derived_from(points.columns):
        return average_predictions(coded, points, link or np.transpose)
    start = study.model.forest.intercept
    start = start if study.offsets is None else start + np.average(study.offsets, 1, study.weights)
    return start + average_trees(
        coded, coded.features_of(points.columns), points.codes, points.size
    )


class _Axis(NamedTuple):
    """A grid as the trees see it. Of neighbours that none tells apart, one is kept."""

    codes: dict[int, Array]
    floats: Array
    kept: Array
    places: Array


def _encode_axis(coded: CodedStudy, position: int, grid: Grid) -> _Axis:
    schema, floats = coded.study.model.schema, np.zeros(len(grid.shown))
    column, name = schema.column(position), schema.labels[position]
    codes = coded.encode_column(position, column.inputs(name, grid.values))
    if coded.derived_from([position]):
        floats = column.as_floats(name, grid.values)
    is_new = np.arange(len(grid.shown)) == 0
    for own in *codes.values(), floats:
        is_new[1:] |= own[1:] != own[:-1]
    return _Axis(codes, floats, np.flatnonzero(is_new), np.cumsum(is_new) - 1)
