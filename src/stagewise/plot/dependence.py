"""Pictures of partial dependence."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from stagewise.data.columns import Column, LevelColumn
from stagewise.data.weights import read_weights
from stagewise.estimators.inspecting import InspectableEstimator
from stagewise.inspection.dependence import choose_grids
from stagewise.inspection.grids import Grid, ValueCounts, count_values
from stagewise.jit import Array
from stagewise.losses.links import LogLink
from stagewise.model.fitted import name_outputs
from stagewise.names import shorten
from stagewise.plot.canvas import COLOURS, describe_values, list_outputs
from stagewise.plot.dependence_marks import draw_curves, draw_dots, draw_map
from stagewise.plot.grid_axes import GridAxis, has_levels, level_axis, line_axis
from stagewise.plot.text_grid import WordCounts, choose_words, list_readable

_MOST_LEVELS, _MOST_CLASSES, _FARTHEST = 24, 40, 4


def partial_dependence(
    model: InspectableEstimator,
    X: Any,
    features: Any,
    *,
    ax: Axes | None = None,
    target: Hashable | None = None,
    grid: Any = None,
    grid_resolution: int | None = None,
    percentiles: tuple[float, float] = (0.01, 0.99),
    scale: str = "raw",
    n_trees: int | None = None,
    sample_weight: Any = None,
    offset: Any = None,
    exposure: Any = None,
) -> Axes:
    """Draw the partial dependence on one column or two, with the distribution of the rows of `X`.

    Among several classes or other outputs, `target` picks one. Without it one column shows all, and
    two show the one that varies most. The grid has 100 points for one column and 40 each for two,
    or a column's 24 commonest levels, or for free text its 24 strongest words, each alone in the
    cell. Under a log link, or of two classes' odds, `scale="relativity"` draws multiples of the
    typical row's prediction. Other arguments are those of `model.partial_dependence`.
    """
    if scale == "relativity" and not has_relativities(model):
        raise ValueError('scale="relativity" needs a log link, or the log-odds of two classes.')
    data = model._inspection_data(X, model._count_rounds(n_trees), sample_weight)
    columns = data.find_columns(features)
    if grid_resolution is None:
        grid_resolution = 100 if len(columns) == 1 else 40
    grids = choose_grids(data, columns, grid, grid_resolution, percentiles)
    all_counts = [count_values(data, column) for column in columns]
    given = [grid] * len(columns) if grid is None or len(columns) == 1 else grid
    for at, counts in enumerate(all_counts):
        if given[at] is None and has_levels(counts):
            all_counts[at] = found = choose_words(data, columns[at], counts, _MOST_LEVELS)
            grids[at] = found.grid_of(_choose_levels(model.schema_.column(columns[at]), found))
        elif given[at] is None and counts.kind == "number":
            grids[at] = _drop_far_values(grids[at], counts, percentiles)
    shown = [one.shown for one in grids]
    options = {"n_trees": n_trees, "sample_weight": sample_weight}
    options |= {"offset": offset, "exposure": exposure}
    values = _average(model, X, columns, shown, scale, options)
    values, classes = _choose_classes(model, values, target)
    names = shorten([model.schema_.labels[column] for column in columns], 36)
    title = describe_values(model, scale, classes)
    title = title[0].upper() + title[1:] if scale == "relativity" else f"Mean {title}"
    if len(columns) == 2:
        across, up = map(_lay_out_axis, names, all_counts, grids)
        return draw_map(ax, across, up, values[..., 0], title)
    name, counts, points = names[0], all_counts[0], grids[0]
    if len(classes) > len(COLOURS):
        rows, kind = np.arange(len(classes)), name_outputs(model._model).kind or "class"
        note = f": the {len(rows)} that vary most" if len(rows) == _MOST_CLASSES else ""
        up = GridAxis(kind.capitalize() + note, rows, rows.astype(float), list(enumerate(classes)))
        # Classes differ in level far more than a column moves them.
        centred, title = values - values.mean(axis=0), f"{title},\nless the {kind}'s average"
        return draw_map(ax, _lay_out_axis(name, counts, points), up, centred, title, signed=True)
    if not has_levels(counts):
        return draw_curves(ax, line_axis(name, counts, points), values, classes, title, scale)
    is_sorted = len(classes) < 2 and not counts.is_ordinal
    order = np.argsort(-values[:, 0], kind="stable") if is_sorted else np.arange(len(values))
    return draw_dots(ax, level_axis(name, counts, points, order, 26), values, classes, title, scale)


def _drop_far_values(grid: Grid, counts: ValueCounts, percentiles: tuple[float, float]) -> Grid:
    """Leave out rare values, such as a code of 98 among small counts, that would crush the rest."""
    if len(counts.distinct) < 3 or len(counts.distinct) > len(grid.shown):
        return grid
    low, high = counts.quantiles(np.array(percentiles)).tolist()
    reach = _FARTHEST * (high - low)
    if not 0 < reach < np.inf:
        return grid
    return counts.grid_of(counts.distinct[np.abs(counts.distinct - (low + high) / 2) <= reach])


def has_relativities(model: InspectableEstimator) -> bool:
    """Say whether the raw score is the log of a prediction, or of a class's odds."""
    model._count_rounds(None)
    link, is_pair = model._loss.link, model.forest_.n_outputs == 1 or model._model.n_targets > 0
    return isinstance(link, LogLink) or (link.is_multinomial and is_pair)


def _average(
    model: InspectableEstimator,
    X: Any,
    columns: list[int],
    shown: list[Array],
    scale: str,
    options: dict[str, Any],
) -> Array:
    """Return the partial dependence, with an axis for each column and one for the outputs."""
    grid, shape = shown if len(shown) > 1 else shown[0], (*map(len, shown), -1)
    if scale != "relativity":
        found = model.partial_dependence(X, columns, grid=grid, scale=scale, **options)
        return found.values.reshape(shape)
    # The known parts of the scores cancel out of a ratio.
    offset = None if options["offset"] is None else np.zeros(np.shape(options["offset"]))
    known = {"offset": offset, "exposure": None if options["exposure"] is None else 1.0}
    scores = model._scores(X, options["n_trees"], **known)
    weights, rows = read_weights(options["sample_weight"], scores.shape[1])
    logs = _average(model, X, columns, shown, "raw", options | known)
    return np.exp(logs - np.average(scores[:, rows], 1, weights))


def _choose_levels(column: Column, counts: ValueCounts) -> Array:
    """Return the commonest levels that the model knows, if any. Others may name one person."""
    levels, weights = counts.distinct, counts.weights
    if isinstance(column, LevelColumn) and not isinstance(counts, WordCounts):
        is_known = np.array([level in column.entries for level in levels], bool)
        if is_known.any():
            levels, weights = levels[is_known], weights[is_known]
        elif readable := list_readable(column.levels):
            return np.array(readable[:_MOST_LEVELS], object)
    return levels[np.sort(np.argsort(-weights, kind="stable")[:_MOST_LEVELS])]


def _lay_out_axis(name: str, counts: ValueCounts, grid: Grid) -> GridAxis:
    if has_levels(counts):
        return level_axis(name, counts, grid, np.arange(len(grid.shown)), 20)
    return line_axis(name, counts, grid)


def _choose_classes(
    model: InspectableEstimator, values: Array, target: Hashable | None
) -> tuple[Array, list[str]]:
    """Return the outputs to draw, and the names of their classes."""
    labels = list_outputs(model, target)
    if not labels:
        return values, []
    variation = values.reshape(-1, len(labels)).std(axis=0)
    strongest = np.argsort(-variation, kind="stable")[: _MOST_CLASSES if values.ndim == 2 else 1]
    chosen = sorted(strongest) if target is None else [labels.index(target)]
    return values[..., chosen], shorten([labels[output] for output in chosen], 24)
