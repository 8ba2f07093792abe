"""Pictures of SHAP values: a beeswarm of many rows, and a waterfall of one."""

from collections.abc import Hashable
from numbers import Integral
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap

from stagewise.data.columns import LevelColumn
from stagewise.data.values import is_missing
from stagewise.inspection.data import InspectionData, require_count
from stagewise.inspection.grids import count_values
from stagewise.jit import Array
from stagewise.model.fitted import name_outputs
from stagewise.names import shorten
from stagewise.plot.canvas import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    PINK,
    SIZE,
    choose_output,
    literal,
    name_lines,
    note_omission,
    open_axes,
)
from stagewise.plot.grid_axes import MISSING

_MOST_ROWS, _MOST_CELLS, _BINS = 1_000, 16_000_000, 100
_LOW_TO_HIGH = LinearSegmentedColormap.from_list("ranks", [BLUE, PINK, ORANGE])
_UNSEEN, _TEXT = "‹unseen›", "‹text›"


def shap_summary(
    model: Any,
    X: Any,
    *,
    ax: Axes | None = None,
    target: Hashable | None = None,
    top: int = 15,
    background: Any = None,
    n_trees: int | None = None,
    sample_weight: Any = None,
    max_rows: int | str | None = "auto",
) -> Axes:
    """Draw each row's SHAP value in the `top` columns, coloured by the rank of the column's value.

    Among several outputs, `target` picks one; by default it is the one with the largest values.
    Beyond `max_rows` rows, a fixed random sample stands in. "auto" is 1,000, or fewer for a very
    wide table. `background` is as in `shap_values`.
    """
    require_count("top", top, 1)
    whole = model._inspection_data(X, model._count_rounds(n_trees), sample_weight)
    if max_rows == "auto":
        row_cells = model.n_features_in_ * model.forest_.n_outputs
        max_rows = max(2, min(_MOST_ROWS, _MOST_CELLS // row_cells))
    data = whole.sampled(max_rows)
    values = model._explain_sample(data, background)
    sizes = np.average(np.abs(values), axis=0, weights=data.weights)
    output, scale = choose_output(model, target, sizes.sum(axis=0))
    values, sizes = values[..., output], sizes[:, output]
    columns = np.argsort(-sizes, kind="stable")[: min(top, max(1, np.count_nonzero(sizes)))]

    ax = open_axes(ax, (SIZE[0], 1.4 + 0.32 * max(len(columns), 6)), grid="y")
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=1)
    _draw_dots(ax, values[:, columns].T, np.array([_rank(data, column) for column in columns]))
    name_lines(ax, shorten([model.schema_.labels[column] for column in columns]))
    ax.spines["left"].set_visible(False)
    ax.set_xlabel(f"SHAP value\n({scale})", **literal(scale))
    _list_sizes(ax, sizes[columns])
    notes = [f"{len(columns):,} of {len(sizes):,} columns"] * (len(columns) < len(sizes))
    if len(values) < whole.table.n_rows:
        notes.append(f"{len(values):,} of {whole.table.n_rows:,} rows")
    note_omission(ax, ", ".join(notes))
    return ax


def _rank(data: InspectionData, position: int) -> Array:
    """Place each row's value from 0 to 1 among the others, or give NaN if it has no order."""
    ranks = np.full(data.table.n_rows, np.nan)
    if data.model.schema.column(position).is_ordinal:
        column = data.table.column(position, slice(None))
        present = ~(np.ma.getmaskarray(column) | np.isnan(np.asarray(column)))
        values = np.asarray(column)[present]
        _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
        middles = np.cumsum(counts) - counts / 2
        is_varied = len(middles) > 1
        ranks[present] = (middles[places] - middles[0]) / np.ptp(middles) if is_varied else 0.5
    return ranks


def _draw_dots(ax: Axes, values: Array, ranks: Array) -> None:
    bins = np.floor((values - values.min()) / (np.ptp(values) or 1.0) * _BINS)
    heights = np.array([line + _pile(column_bins) for line, column_bins in enumerate(bins)])
    colours = _LOW_TO_HIGH.with_extremes(bad="#a8a8a8")
    # As one image, thousands of dots do not swell an SVG or PDF file.
    style: dict[str, Any] = {"s": 9, "linewidths": 0, "rasterized": True, "plotnonfinite": True}
    dots = ax.scatter(values, heights, c=ranks, cmap=colours, vmin=0, vmax=1, zorder=2, **style)
    bar = ax.figure.colorbar(dots, ax=ax, ticks=[0, 1], aspect=40, pad=0.02)
    bar.set_ticklabels(["Low", "High"])
    bar.set_label("Value (grey: a level or missing)", fontsize="small", labelpad=-16)
    bar.ax.tick_params(length=0, labelsize="small")
    bar.ax.spines[:].set_visible(False)


def _pile(bins: Array) -> Array:
    """Return heights that stack the dots of each bin on both sides of their line."""
    # Shuffled, so that a table sorted by some column does not draw stripes.
    order = np.lexsort((np.random.default_rng(0).random(len(bins)), bins))
    places = np.empty(len(bins))
    places[order] = np.arange(len(bins)) - np.searchsorted(bins[order], bins[order])
    steps = np.ceil(places / 2) * np.where(places % 2, 1, -1)
    return 0.38 * steps / max(steps.max(), 4)


def _list_sizes(ax: Axes, sizes: Array) -> None:
    side = ax.secondary_yaxis("right")
    side.set_yticks(range(len(sizes)), [f"{size:.3g}" for size in sizes])
    side.set_ylabel("Mean absolute SHAP value", color=GREY, fontsize="small")
    side.tick_params(length=0, labelcolor=GREY, labelsize="small")
    side.spines[:].set_visible(False)


def waterfall(
    model: Any,
    X: Any,
    row: int = 0,
    *,
    ax: Axes | None = None,
    target: Hashable | None = None,
    top: int = 10,
    background: Any = None,
    hide_unseen: bool = False,
    n_trees: int | None = None,
    offset: Any = None,
    exposure: Any = None,
) -> Axes:
    """Draw how the columns move one row of `X` from the baseline to its raw score.

    The `top` largest SHAP values get a bar each, and the rest share one. Among several outputs,
    `target` picks one; by default it is the predicted class, or the one with the largest values.
    `offset` and `exposure` are for all of `X`, as in `predict`. `background` is as in
    `shap_values`. `hide_unseen` withholds any level that the model lacks, such as a name.
    """
    require_count("top", top, 1)
    table, offsets, n_rounds = model._read_rows(X, n_trees, offset, exposure)
    if not isinstance(row, Integral) or isinstance(row, bool) or not 0 <= row < table.n_rows:
        raise ValueError(f"row must be a position from 0 to {table.n_rows - 1:,}, not {row!r}.")
    data = model._inspection_data(X, n_rounds, np.arange(table.n_rows) == row, table)
    values = model._explain_sample(data.sampled(None), background)[0]
    baselines = np.atleast_1d(model.expected_value(n_rounds, background=background))
    known = np.zeros_like(baselines) if offsets is None else offsets[:, row]
    is_class = name_outputs(model._model).kind == "class"
    ranks = baselines + known + values.sum(axis=0) if is_class else np.abs(values).sum(axis=0)
    output, scale = choose_output(model, target, ranks)

    steps = _list_steps(data, values[:, output], top, hide_unseen)
    if offsets is not None:
        parts = ["offset"] * (offset is not None) + ["log of exposure"] * (exposure is not None)
        steps.insert(0, (" + ".join(parts).capitalize(), known[output]))
    ax = open_axes(ax, (SIZE[0] + 0.8, 1.0 + 0.3 * max(len(steps) + 2, 5)), grid="x")
    _draw_steps(ax, baselines[output], [name for name, _ in steps], [size for _, size in steps])
    ax.set_xlabel(scale[0].upper() + scale[1:], **literal(scale))
    return ax


def _list_steps(
    data: InspectionData, values: Array, top: int, hide_unseen: bool
) -> list[tuple[str, float]]:
    """Return the labels and sizes of the largest values, and then of all the others together."""
    order = np.argsort(-np.abs(values), kind="stable")
    n_shown = min(top, int(np.count_nonzero(values)))
    shown, rest = order[:n_shown], order[n_shown:]
    names = shorten([data.model.schema.labels[column] for column in shown], 28)
    steps = [
        (f"{name} = {_spell_value(data, column, hide_unseen)}", values[column])
        for name, column in zip(names, shown.tolist(), strict=True)
    ]
    others = f"{len(rest):,} {'other ' * bool(steps)}column{'s' * (len(rest) > 1)}"
    return steps + [(others, values[rest].sum())] * bool(len(rest))


def _spell_value(data: InspectionData, position: int, hide_unseen: bool) -> str:
    """Return a column's value in the one row that has weight."""
    counts = count_values(data, position)
    value = counts.grid_of(counts.distinct).shown[0]
    if counts.missing or is_missing(value):
        return MISSING
    column = data.model.schema.column(position)
    if hide_unseen and isinstance(column, LevelColumn) and value not in column.entries:
        return _TEXT if column.kind == "text" else _UNSEEN
    if counts.kind == "number" and isinstance(value, float | np.floating):
        return _spell_number(float(value), 4)
    return shorten([value.item() if isinstance(value, np.generic) else value], 26)[0]


def _spell_number(number: float, digits: int, sign: str = "") -> str:
    style = ",.0f" if 10 ** (digits - 1) <= abs(number) < 1e12 else f".{digits}g"
    return format(number + 0.0, sign + style).replace("-", "−")


def _draw_steps(ax: Axes, baseline: float, names: list[str], sizes: list[float]) -> None:
    stops, lines = baseline + np.cumsum([0, *sizes]), np.arange(1, len(sizes) + 1)
    colours = [ORANGE if size > 0 else BLUE for size in sizes]
    ax.use_sticky_edges = False
    ax.barh(lines, sizes, height=0.66, left=stops[:-1], color=colours, zorder=2)
    tops = np.arange(len(stops))
    ax.vlines(stops, tops, tops + 1, GREY, linewidth=0.8, zorder=1)
    ax.plot(stops[[0, -1]], [0, len(stops)], "D", color=INK, markersize=5)
    ends = [stops[0], *np.maximum(stops[:-1], stops[1:]), stops[-1]]
    first, last = (_spell_number(stop, 4) for stop in stops[[0, -1]])
    texts = [first, *(_spell_number(size, 3, "+") for size in sizes), last]
    for line, (end, text) in enumerate(zip(ends, texts, strict=True)):
        style: dict[str, Any] = {"va": "center", "color": INK, "fontsize": "small"}
        ax.annotate(text, (end, line), (6, 0), textcoords="offset points", **style)
    name_lines(ax, ["Baseline", *names, "Raw score"])
    for at in 0, -1:
        ax.get_yticklabels()[at].set(fontweight="bold", **literal())
    ax.locator_params(axis="x", nbins=5)
    span = np.ptp(stops) or abs(baseline) or 1.0
    ax.set_xlim(stops.min() - span / 20, stops.max() + span / 5)
