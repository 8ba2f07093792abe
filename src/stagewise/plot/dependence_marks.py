"""Draws partial dependence as curves, as dots or as a map."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, Normalize

from stagewise.jit import Array
from stagewise.plot.canvas import COLOURS, DIVERGING, GUIDE, SIZE, literal, open_axes, show_percent
from stagewise.plot.grid_axes import GridAxis, cell_edges

_HISTOGRAM_COLOUR, _HISTOGRAM_SHARE = "#c4c4c4", 0.11
_MOST_MARKERS, _LEAST_REACH = 16, 0.1
_MARKERS = "osD^vPX"


def draw_curves(
    ax: Axes | None,
    grid_axis: GridAxis,
    values: Array,
    classes: list[str],
    title: str,
    scale: str,
) -> Axes:
    """Draw steps for each output, over a histogram of the rows."""
    ax = open_axes(ax, (SIZE[0] + _legend_inches(classes), SIZE[1]), "y")
    places, joined = grid_axis.places, grid_axis.n_joined
    handles = []
    for means, colour, marker in zip(values[grid_axis.points].T, COLOURS, _MARKERS, strict=False):
        style: dict[str, Any] = {"color": colour, "marker": marker, "markersize": 4.5}
        ax.plot(places[joined:], means[joined:], linestyle="none", **style)
        if grid_axis.skips_dates:
            style |= {"linestyle": "none", "markersize": 3}
        elif joined > _MOST_MARKERS:
            style["marker"] = ""
        handles += ax.plot(places[:joined], means[:joined], drawstyle="steps-mid", **style)
    _label(ax, "x", grid_axis)
    _mark_scale(ax, "y", scale)
    _draw_histogram(ax, "x", grid_axis)
    ax.set_ylabel(title, **literal(title))
    _name_classes(ax, handles, classes)
    return ax


def draw_dots(
    ax: Axes | None,
    grid_axis: GridAxis,
    values: Array,
    classes: list[str],
    title: str,
    scale: str,
) -> Axes:
    """Draw a line for each level, with a dot for each output."""
    height = min(max(1.1 + 0.24 * len(grid_axis.points), 1.3 + 0.24 * len(classes), 2.2), 30)
    ax = open_axes(ax, (SIZE[0] + _legend_inches(classes), height), "xy")
    handles = []
    for means, colour, marker in zip(values[grid_axis.points].T, COLOURS, _MARKERS, strict=False):
        handles += ax.plot(means, grid_axis.places, color=colour, marker=marker, linestyle="none")
    _label(ax, "y", grid_axis)
    ax.set_ylim(len(grid_axis.places) - 0.4, -0.6)
    ax.locator_params(axis="x", nbins=5)
    _mark_scale(ax, "x", scale)
    ax.set_xlabel(title, **literal(title))
    _name_classes(ax, handles, classes)
    return ax


def _mark_scale(ax: Axes, axis: str, scale: str) -> None:
    if scale == "probability":
        show_percent(ax, axis)
    elif scale == "relativity":
        (ax.axhline if axis == "y" else ax.axvline)(1, **GUIDE)
        # An effect of a thousandth should not fill the picture.
        low, high = getattr(ax, f"get_{axis}lim")()
        ax.set(**{f"{axis}lim": (min(low, 1 - _LEAST_REACH), max(high, 1 + _LEAST_REACH))})


def draw_map(
    ax: Axes | None, across: GridAxis, up: GridAxis, values: Array, title: str, signed: bool = False
) -> Axes:
    """Colour a cell for each pair of points, with histograms of the rows along the edges."""
    width = 7.0 if across.bars else max(5.4, 3.4 + 0.22 * len(across.places))
    width += 0.05 * max(len(label) for _, label in up.ticks)
    height = (4.6 if up.bars else max(2.6, 1.2 + 0.2 * len(up.places))) + (not across.bars)
    ax = open_axes(ax, (min(width, 30), min(height, 30)))
    values = values[np.ix_(across.points, up.points)]
    norm = CenteredNorm() if signed else Normalize()
    norm.autoscale(values)
    style: dict[str, Any] = {"norm": norm, "cmap": DIVERGING if signed else "viridis"}
    meshes = [
        ax.pcolormesh(xs, ys, values[columns, rows].T, rasterized=True, **style)
        for columns, xs in _runs(across)
        for rows, ys in _runs(up)
    ]
    _label(ax, "x", across)
    _label(ax, "y", up)
    if not up.bars:
        ax.invert_yaxis()
    _draw_histogram(ax, "x", across)
    _draw_histogram(ax, "y", up)
    bar = ax.figure.colorbar(meshes[0], ax=ax, fraction=0.05, pad=0.03, aspect=30)
    bar.outline.set_visible(False)
    bar.set_label(title, **literal(title))
    return ax


def _runs(grid_axis: GridAxis) -> list[tuple[slice, Array]]:
    """Return the points whose cells touch, and their edges. Missing values stand apart."""
    joined, places = grid_axis.n_joined, grid_axis.places
    if not grid_axis.bars:
        return [(slice(None), np.arange(len(places) + 1) - 0.5)]
    runs = [(slice(joined), cell_edges(places[:joined]))] if joined else []
    if joined < len(places):
        half = 0.04 * (np.ptp(places) or 1.0)
        runs.append((slice(joined, None), places[-1] + np.array([-half, half])))
    return runs


def _label(ax: Axes, name: str, grid_axis: GridAxis) -> None:
    axis, (places, labels) = getattr(ax, f"{name}axis"), zip(*grid_axis.ticks, strict=True)
    style = literal(*labels)
    if not grid_axis.bars:
        inches = (ax.bbox.width if name == "x" else ax.bbox.height) / ax.figure.dpi
        style["fontsize"] = min(9, 0.85 * 72 * inches / len(labels))
        if name == "x":
            style |= {"rotation": 50, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(places, labels, **style)
    axis.set_label_text(grid_axis.title, **literal(grid_axis.title))


def _draw_histogram(ax: Axes, name: str, grid_axis: GridAxis) -> None:
    """Extend the axes along one edge, and draw the rows' histogram there."""
    if not grid_axis.bars or not grid_axis.bars[0].any():
        return
    other = "y" if name == "x" else "x"
    near, far = getattr(ax, f"get_{other}lim")()
    axis = getattr(ax, f"{other}axis")
    # No ticks beside the histogram, which is not on their scale.
    if ax.lines:
        axis.set_ticks([at for at in axis.get_ticklocs() if near <= at <= far])
    ax.set(**{f"{other}lim": (near - (far - near) * 1.2 * _HISTOGRAM_SHARE, far)})
    heights, edges = grid_axis.bars
    ax.stairs(
        heights / heights.max() * 0.95 * _HISTOGRAM_SHARE,
        edges,
        orientation="vertical" if name == "x" else "horizontal",
        transform=getattr(ax, f"get_{name}axis_transform")(),
        fill=True,
        color=_HISTOGRAM_COLOUR,
        linewidth=0,
    )


def _legend_inches(classes: list[str]) -> float:
    return 0.5 + 0.06 * max(map(len, classes)) if len(classes) > 1 else 0.0


def _name_classes(ax: Axes, handles: list[Any], classes: list[str]) -> None:
    if len(classes) > 1:
        # Labels are set afterwards, or those that begin with an underscore would be dropped.
        labels = ["class"] * len(classes)
        legend = ax.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for text, label in zip(legend.get_texts(), classes, strict=True):
            text.set(text=label, fontsize="small", **literal(label))
