"""Draws partial dependence along rulers: as curves, as dots or as a map."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, Normalize

from stagewise.jit import Array
from stagewise.plot.canvas import COLOURS, DIVERGING, SIZE, literal, open_axes
from stagewise.plot.rulers import Ruler, cell_edges

_SPREAD_COLOUR, _SPREAD_SHARE = "#c4c4c4", 0.11
_MOST_MARKERS = 16
_MARKERS = "osD^vPX"


def draw_curves(
    ax: Axes | None, ruler: Ruler, values: Array, classes: list[str], title: str
) -> Axes:
    """Draw steps for each output, over a histogram of the rows."""
    ax, joined = open_axes(ax, (SIZE[0] + _legend_inches(classes), SIZE[1]), "y"), ruler.n_joined
    handles = []
    for own, colour, marker in zip(values[ruler.points].T, COLOURS, _MARKERS, strict=False):
        style: dict[str, Any] = {"color": colour, "marker": marker, "markersize": 4.5}
        ax.plot(ruler.places[joined:], own[joined:], linestyle="none", **style)
        if ruler.is_distributed:
            style |= {"linestyle": "none", "markersize": 3}
        elif joined > _MOST_MARKERS:
            style["marker"] = ""
        handles += ax.plot(ruler.places[:joined], own[:joined], drawstyle="steps-mid", **style)
    _label(ax, "x", ruler)
    _draw_spread(ax, "x", ruler)
    ax.set_ylabel(title, **literal(title))
    _name_classes(ax, handles, classes)
    return ax


def draw_dots(ax: Axes | None, ruler: Ruler, values: Array, classes: list[str], title: str) -> Axes:
    """Draw a line for each level, with a dot for each output."""
    height = min(max(1.1 + 0.24 * len(ruler.points), 1.3 + 0.24 * len(classes), 2.2), 30)
    ax = open_axes(ax, (SIZE[0] + _legend_inches(classes), height), "xy")
    handles = []
    for own, colour, marker in zip(values[ruler.points].T, COLOURS, _MARKERS, strict=False):
        handles += ax.plot(own, ruler.places, color=colour, marker=marker, linestyle="none")
    _label(ax, "y", ruler)
    ax.set_ylim(len(ruler.places) - 0.4, -0.6)
    ax.locator_params(axis="x", nbins=5)
    ax.set_xlabel(title, **literal(title))
    _name_classes(ax, handles, classes)
    return ax


def draw_map(
    ax: Axes | None, across: Ruler, up: Ruler, values: Array, title: str, is_signed: bool = False
) -> Axes:
    """Colour a cell for each pair of points, with histograms of the rows along the edges."""
    width = 7.0 if across.bars else max(5.4, 3.4 + 0.22 * len(across.places))
    width += 0.05 * max(len(label) for _, label in up.ticks)
    height = (4.6 if up.bars else max(2.6, 1.2 + 0.2 * len(up.places))) + (not across.bars)
    ax = open_axes(ax, (min(width, 30), min(height, 30)))
    values = values[np.ix_(across.points, up.points)]
    norm = CenteredNorm() if is_signed else Normalize()
    norm.autoscale(values)
    style: dict[str, Any] = {"norm": norm, "cmap": DIVERGING if is_signed else "viridis"}
    meshes = [
        ax.pcolormesh(xs, ys, values[columns, rows].T, rasterized=True, **style)
        for columns, xs in _runs(across)
        for rows, ys in _runs(up)
    ]
    for name, ruler in ("x", across), ("y", up):
        _label(ax, name, ruler)
    if not up.bars:
        ax.invert_yaxis()
    for name, ruler in ("x", across), ("y", up):
        _draw_spread(ax, name, ruler)
    bar = ax.figure.colorbar(meshes[0], ax=ax, fraction=0.05, pad=0.03, aspect=30)
    bar.outline.set_visible(False)
    bar.set_label(title, **literal(title))
    return ax


def _runs(ruler: Ruler) -> list[tuple[slice, Array]]:
    """Return the points whose cells touch, and their edges. Missing values stand apart."""
    joined, places = ruler.n_joined, ruler.places
    if not ruler.bars:
        return [(slice(None), np.arange(len(places) + 1) - 0.5)]
    runs = [(slice(joined), cell_edges(places[:joined]))] if joined else []
    if joined < len(places):
        half = 0.04 * (np.ptp(places) or 1.0)
        runs.append((slice(joined, None), places[-1] + np.array([-half, half])))
    return runs


def _label(ax: Axes, name: str, ruler: Ruler) -> None:
    axis, (places, labels) = getattr(ax, f"{name}axis"), zip(*ruler.ticks, strict=True)
    style = literal(*labels)
    if not ruler.bars:
        inches = (ax.bbox.width if name == "x" else ax.bbox.height) / ax.figure.dpi
        style["fontsize"] = min(9, 0.85 * 72 * inches / len(labels))
        if name == "x":
            style |= {"rotation": 50, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(places, labels, **style)
    axis.set_label_text(ruler.title, **literal(ruler.title))


def _draw_spread(ax: Axes, name: str, ruler: Ruler) -> None:
    """Make room along one edge, and fill it with the ruler's histogram."""
    if not ruler.bars or not ruler.bars[0].any():
        return
    other = "y" if name == "x" else "x"
    near, far = getattr(ax, f"get_{other}lim")()
    axis = getattr(ax, f"{other}axis")
    # No ticks beside the histogram, which is not on their scale.
    if ax.lines:
        axis.set_ticks([at for at in axis.get_ticklocs() if near <= at <= far])
    ax.set(**{f"{other}lim": (near - (far - near) * 1.2 * _SPREAD_SHARE, far)})
    heights, edges = ruler.bars
    ax.stairs(
        heights / heights.max() * 0.95 * _SPREAD_SHARE,
        edges,
        orientation="vertical" if name == "x" else "horizontal",
        transform=getattr(ax, f"get_{name}axis_transform")(),
        fill=True,
        color=_SPREAD_COLOUR,
        linewidth=0,
    )


def _legend_inches(classes: list[str]) -> float:
    return 0.5 + 0.06 * max(map(len, classes)) if len(classes) > 1 else 0.0


def _name_classes(ax: Axes, handles: list[Any], classes: list[str]) -> None:
    if len(classes) > 1:
        # Labels are set afterwards, or those that begin with an underscore would be dropped.
        legend = ax.legend(
            handles,
            ["class"] * len(classes),
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
        )
        for text, label in zip(legend.get_texts(), classes, strict=True):
            text.set(text=label, fontsize="small", **literal(label))
