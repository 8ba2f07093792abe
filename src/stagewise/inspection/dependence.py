"""Partial dependence: the mean prediction over a table's rows, with columns set to given values."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stagewise.inspection.averaging import average_trees
from stagewise.inspection.coded import CodedStudy
from stagewise.inspection.grids import Grid, default_grid, read_grid
from stagewise.inspection.study import Study, require_count
from stagewise.inspection.substitution import TreeSubset, average_predictions, trees_using
from stagewise.jit import Array
from stagewise.model.prediction import starting_scores

_MOST_POINTS = 2**22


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
    study: Study,
    columns: list[int],
    grids: list[Grid],
    offsets: Array | None,
    link: Callable[[Array], Array] | None,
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
    shape = tuple(axis.size for axis in axes)
    n_points, features = math.prod(shape), coded.features_of(columns)
    points = coded.new_codes(n_points)
    for axis, places in zip(axes, np.indices(shape), strict=True):
        for feature, codes in axis.codes.items():
            points[feature, :n_points] = codes[places.ravel()]
    if link is None:
        start = study.model.forest.intercept
        start = start if offsets is None else start + np.average(offsets, 1, study.weights)
        means = start + average_trees(coded, features, points, n_points)
    else:
        means = _average_linked(coded, features, points[features, :n_points], offsets, link)
    values = means.reshape(*shape, -1)[np.ix_(*(axis.places for axis in axes))]
    shown = tuple(grid.shown for grid in grids)
    return PartialDependence(
        shown if len(shown) > 1 else shown[0], values if values.shape[-1] > 1 else values[..., 0]
    )


class _Axis(NamedTuple):
    """A grid's codes, with neighbours that no tree tells apart taken once."""

    codes: dict[int, Array]
    size: int
    places: Array


def _encode_axis(coded: CodedStudy, position: int, grid: Grid) -> _Axis:
    schema, codes = coded.study.model.schema, {}
    column = schema.column(position)
    if column.kind != "ignored":
        codes = coded.encode_column(position, column.inputs(schema.labels[position], grid.values))
    is_new = np.arange(len(grid.shown)) == 0
    for own in codes.values():
        is_new[1:] |= own[1:] != own[:-1]
    kept = {feature: own[is_new] for feature, own in codes.items()}
    return _Axis(kept, int(is_new.sum()), np.cumsum(is_new) - 1)


def _average_linked(
    coded: CodedStudy,
    features: Array,
    points: Array,
    offsets: Array | None,
    link: Callable[[Array], Array],
) -> Array:
    uses, intercept = trees_using(coded, features), coded.study.model.forest.intercept
    fixed, moving = TreeSubset(coded, ~uses), TreeSubset(coded, uses)

    def start(rows: slice, codes: Array) -> Array:
        own = None if offsets is None else offsets[:, rows]
        return fixed.added_to(starting_scores(intercept, rows.stop - rows.start, own), codes)

    def put_in(point: int, rows: slice, codes: Array) -> None:
        codes[features] = points[:, point, np.newaxis]

    return average_predictions(coded, moving, start, put_in, points.shape[1], link)
