"""Pictures of change: results by period or group, and drift from the training rows."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from stagewise.data.source import listed
from stagewise.drift.comparing import LARGE, MODERATE, Drift, Shift
from stagewise.evaluation.classification import ClassifierEvaluation
from stagewise.evaluation.groups import MISSING, GroupedReport
from stagewise.evaluation.ranking import RankerEvaluation
from stagewise.inspection.data import require_count
from stagewise.names import display_width, shorten
from stagewise.plot.canvas import (
    BLUE,
    GREY,
    GUIDE,
    INK,
    ORANGE,
    PALE,
    SIZE,
    SLANT,
    add_legend,
    literal,
    name_lines,
    note_omission,
    open_axes,
    show_percent,
)

_MOST_GROUPS, _MOST_TICKS, _MEAN = 40, 13, "mean"


def by_group(result: Any, measure: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a metric, with its 95% interval, for each group or period of `evaluate(X, y, by=...)`.

    `measure` is the metric's name, by default the first that is printed. `"mean"` draws the mean
    outcome beside the mean prediction instead.
    """
    if not isinstance(result, GroupedReport) or not result.by_group:
        raise TypeError("by_group needs a result of evaluate(X, y, by=...).")
    keys = result.largest_groups(_MOST_GROUPS)
    parts: list[Any] = [result.by_group[key] for key in keys]
    if measure == _MEAN:
        ax = _draw_means(ax, result, parts, keys)
    else:
        label, overall, _ = _read_measure(result, measure)
        values, ends = zip(*(_read_measure(part, measure)[1:] for part in parts), strict=True)
        ax = open_axes(ax, grid="y")
        _draw_points(ax, result, keys, values, color=BLUE, label=label)
        ax.vlines(range(len(keys)), *np.transpose(ends), color=BLUE, linewidth=1, alpha=0.6)
        ax.axhline(overall, label="All rows", **GUIDE)
        ax.set_ylabel(label, **literal(label))
    step = -(-len(keys) // _MOST_TICKS) if result.has_ordered_groups else 1
    names, [title] = shorten(keys, 20)[::step], shorten([result.by], 48)
    style = SLANT if len(names) * (max(map(display_width, names)) + 1) > 60 else {}
    ax.set_xticks(range(0, len(keys), step), names, fontsize="small", **style, **literal(*names))
    ax.set_xlabel(title, **literal(title))
    low, high = ax.get_ylim()
    ax.set_ylim(low, high + 0.15 * (high - low))  # Room for the legend.
    ax.set_xlim(-0.6, len(keys) - 0.4)
    if len(keys) < len(result.by_group):
        note_omission(ax, f"The {len(keys)} largest of {len(result.by_group):,} groups")
    return add_legend(ax, "upper right", 2)


def _read_measure(result: Any, name: str | None) -> tuple[str, float, tuple[float, float]]:
    """Return a metric's label, value and interval."""
    if isinstance(result, RankerEvaluation):
        if name not in (None, "ndcg"):
            raise ValueError(f"measure must be 'ndcg' for a ranker, not {name!r}.")
        return f"NDCG@{result.cutoff}", result.ndcg[result.cutoff], result.interval[result.cutoff]
    name = name or result.leading
    if name not in result.estimates:
        raise ValueError(f"measure must be one of {listed([*result.measures])}, not {name!r}.")
    interval = result.interval.get(name, (np.nan, np.nan))
    return result.measures.get(name, name), result.estimates[name], interval


def _draw_means(ax: Axes | None, result: Any, parts: list[Any], keys: list[Hashable]) -> Axes:
    if getattr(result, "mean_actual", None) is None:
        raise ValueError('measure="mean" needs a model of two classes, or of one number.')
    ax, is_share = open_axes(ax, grid="y"), isinstance(result, ClassifierEvaluation)
    _draw_points(ax, result, keys, [one.mean_actual for one in parts], color=BLUE, label="Actual")
    ends = np.transpose([one.actual_interval for one in parts])
    ax.vlines(range(len(keys)), *ends, color=BLUE, linewidth=1, alpha=0.6)
    expected = [one.mean_expected for one in parts]
    _draw_points(ax, result, keys, expected, color=ORANGE, marker="s", label="Expected")
    if is_share:
        ax.set_ylabel("Share of the positive class")
        return show_percent(ax, "y")
    ax.set_ylabel("Rate for each unit of exposure" if result.has_exposure else "Mean")
    return ax


def _draw_points(
    ax: Axes, result: GroupedReport, keys: list[Hashable], values: Any, **style: Any
) -> None:
    style.setdefault("marker", "o")
    ax.plot(range(len(keys)), values, linestyle="none", markersize=5, **style)
    if result.has_ordered_groups:
        n_joined = len(keys) - (keys[-1] == MISSING)
        ax.plot(range(n_joined), values[:n_joined], color=style["color"], linewidth=1.2)


def drift(
    model: Any,
    X: Any = None,
    *,
    column: Hashable | None = None,
    top: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """Draw the population stability index of the prediction, and of the `top` columns by that.

    With a `column`, or `"prediction"`, it draws that one's share of rows in each band, in training
    and in `X`. `model` may instead be a result of its `drift`, alone.
    """
    require_count("top", top, 1)
    if isinstance(model, Drift) == (X is not None):
        raise TypeError("drift needs a model with X, or a result of model.drift(X) alone.")
    result: Drift = model if isinstance(model, Drift) else model.drift(X)
    if column is None:
        return _draw_indices(ax, result, top)
    if column in result.columns:
        return _draw_bands(ax, str(column), result.columns[column])
    if column != "prediction":
        choices = listed(["prediction", *result.columns])
        raise ValueError(f"column must be one of {choices}, not {column!r}.")
    name = next(iter(result.by_output))
    return _draw_bands(ax, f"Raw score of {name}".removesuffix(" of prediction"), result.prediction)


def _draw_indices(ax: Axes | None, result: Drift, top: int) -> Axes:
    # Later rows always differ in their date, whose bar would dwarf the others.
    others = [pair for pair in result.columns.items() if pair[0] != result.time_column]
    names, shifts = zip(("‹prediction›", result.prediction), *others[:top], strict=True)
    ax = open_axes(ax, (SIZE[0], 1.3 + 0.26 * max(len(names), 4)))
    indices, colours = (
        [one.psi for one in shifts],
        [ORANGE if one.has_drifted else BLUE for one in shifts],
    )
    bars = ax.barh(range(len(names)), indices, height=0.7, color=colours)
    ax.bar_label(bars, fmt="%.3f", padding=3, color=INK, fontsize="small")
    name_lines(ax, shorten(names))
    for bound in MODERATE, LARGE:
        ax.axvline(bound, color=PALE, linestyle="--", linewidth=1, zorder=0)
    ax.set_xlim(0, 1.15 * max(LARGE, *indices))
    ax.set_xlabel("Population stability index")
    left_out = [f"top {top} of {len(others):,} columns"] * (len(others) > top)
    left_out += ["without the time column"] * (len(others) < len(result.columns))
    note_omission(ax, "; ".join([f"Lines at {MODERATE} and {LARGE}", *left_out]))
    return ax


def _draw_bands(ax: Axes | None, name: str, shift: Shift) -> Axes:
    places, [title] = np.arange(len(shift.bands)), shorten([name], 40)
    ax = open_axes(ax, (SIZE[0], 1.3 + 0.26 * max(len(places), 4)), grid="x")
    ax.barh(places - 0.19, shift.training_shares, height=0.38, color=GREY, label="Training")
    ax.barh(places + 0.19, shift.shares, height=0.38, color=BLUE, label="These rows")
    name_lines(ax, shorten(shift.bands))
    ax.set_title(f"{title}: PSI {shift.psi:.3f}", loc="left", fontsize="medium", **literal(title))
    ax.set(xlabel="Share of the rows", xlim=(0, min(1.3 * ax.get_xlim()[1], 1.02)))
    return add_legend(show_percent(ax, "x"))
