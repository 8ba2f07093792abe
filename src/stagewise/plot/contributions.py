"""One row's SHAP values, as steps from the baseline to its raw score."""

from collections.abc import Hashable
from numbers import Integral
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from stagewise.data.columns import LevelColumn
from stagewise.data.values import is_missing
from stagewise.inspection.grids import read_spread
from stagewise.inspection.study import Study, require_count
from stagewise.jit import Array
from stagewise.model.outputs import name_outputs
from stagewise.names import shorten
from stagewise.plot.canvas import BLUE, GREY, INK, ORANGE, SIZE, literal, name_lines, open_axes
from stagewise.plot.outputs import choose_output
from stagewise.plot.rulers import MISSING

_UNSEEN = "‹unseen›"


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
    study = model._study(X, n_rounds, np.arange(table.n_rows) == row, table)
    values = model._explain_sample(study.sampled(None), background)[0]
    baselines = np.atleast_1d(model.expected_value(n_rounds, background=background))
    known = np.zeros_like(baselines) if offsets is None else offsets[:, row]
    is_class = name_outputs(model._model).kind == "class"
    ranks = baselines + known + values.sum(axis=0) if is_class else np.abs(values).sum(axis=0)
    output, scale = choose_output(model, target, ranks)

    steps = _list_steps(study, values[:, output], top, hide_unseen)
    if offsets is not None:
        parts = ["offset"] * (offset is not None) + ["log of exposure"] * (exposure is not None)
        steps.insert(0, (" + ".join(parts).capitalize(), known[output]))
    ax = open_axes(ax, (SIZE[0] + 0.8, 1.0 + 0.3 * max(len(steps) + 2, 5)), grid="x")
    _draw_steps(ax, baselines[output], [name for name, _ in steps], [size for _, size in steps])
    ax.set_xlabel(scale[0].upper() + scale[1:], **literal(scale))
    return ax


def _list_steps(
    study: Study, values: Array, top: int, hide_unseen: bool
) -> list[tuple[str, float]]:
    """Return the labels and sizes of the largest values, and then of all the others together."""
    order = np.argsort(-np.abs(values), kind="stable")
    n_shown = min(top, int(np.count_nonzero(values)))
    shown, rest = order[:n_shown], order[n_shown:]
    names = shorten([study.model.schema.labels[column] for column in shown], 28)
    steps = [
        (f"{name} = {_spell_value(study, column, hide_unseen)}", values[column])
        for name, column in zip(names, shown.tolist(), strict=True)
    ]
    others = f"{len(rest):,} {'other ' * bool(steps)}column{'s' * (len(rest) > 1)}"
    return steps + [(others, values[rest].sum())] * bool(len(rest))


def _spell_value(study: Study, position: int, hide_unseen: bool) -> str:
    """Return a column's value in the one row that has weight."""
    spread = read_spread(study, position)
    value = spread.grid_of(spread.distinct).shown[0]
    if spread.missing or is_missing(value):
        return MISSING
    column = study.model.schema.column(position)
    if hide_unseen and isinstance(column, LevelColumn) and value not in column.entries:
        return _UNSEEN
    if spread.kind == "number" and isinstance(value, float | np.floating):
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
    ax.vlines(
        stops, np.arange(len(stops)), np.arange(len(stops)) + 1, GREY, linewidth=0.8, zorder=1
    )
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
