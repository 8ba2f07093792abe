"""A diagram of one tree."""

from typing import Any

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Circle, FancyBboxPatch

from stagewise.estimators.fitted import FittedEstimator
from stagewise.inspection.trees import Tree, read_tree
from stagewise.names import shorten
from stagewise.plot.canvas import DIVERGING, GREY, INK, FittingFigure, literal, open_axes
from stagewise.plot.tree_layout import (
    BRANCH,
    FONT,
    LEADING,
    LINE,
    PADDING,
    Box,
    Layout,
    lay_out,
    spell_value,
)

_MOST_LINES = 64
_ROOM, _LARGEST_ROOM = (13 * 72.0, 19 * 72.0), (60 * 72.0, 60 * 72.0)
_LEAST_SCALE, _MOST_SCALE = 0.7, 1.25
_NARROWEST, _TITLE_INCHES = 250.0, 0.4


def tree(
    model: FittedEstimator, index: int = 0, *, ax: Axes | None = None, max_depth: int | None = None
) -> Axes:
    """Draw a tree from left to right, with each leaf's value and rows at the end of its line.

    Trees count from 0, through each round's classes. Unless `max_depth` is given, a tree with more
    than 64 leaves, or too large to read on `ax`, is cut at a depth that the title states.
    """
    model._count_rounds(None)
    described = read_tree(model._model, index, brief=True)
    is_fixed = ax is not None and not isinstance(ax.figure, FittingFigure)
    room = _room_of(ax) if ax and is_fixed else _ROOM if max_depth is None else _LARGEST_ROOM
    depth = _deepest_legible(described, room) if max_depth is None else max_depth
    layout = lay_out(described, depth)
    scale = min(_scale(layout, room), _MOST_SCALE)
    width, height = max(layout.width, _NARROWEST), layout.height
    ax = open_axes(ax, (width * scale / 72 + 0.1, height * scale / 72 + _TITLE_INCHES))
    if is_fixed:  # A small tree leaves room spare, instead of growing huge.
        width, height = room[0] / scale, room[1] / scale
    ax.set(xlim=(0, width), ylim=(height, 0), aspect="equal", anchor="NW")
    ax.set_axis_off()
    pen = _Pen(ax)
    _draw_branches(pen, layout)
    _draw_table(pen, layout)
    title = shorten([described.title], 56)[0]
    title += f", cut at depth {depth}" if layout.hidden_leaves else ""
    ax.set_title(title, loc="left", fontsize="medium", **literal(title))
    return ax


def _room_of(ax: Axes) -> tuple[float, float]:
    points = 72 / ax.figure.dpi
    return ax.bbox.width * points, ax.bbox.height * points


def _scale(layout: Layout, room: tuple[float, float]) -> float:
    return min(room[0] / max(layout.width, _NARROWEST), room[1] / layout.height)


def _deepest_legible(described: Tree, room: tuple[float, float]) -> int:
    deepest = described.nodes[-1].depth
    for depth in range(2, deepest + 1):
        layout = lay_out(described, depth)
        n_lines = sum(box.is_end for box in layout.boxes.values())
        if n_lines > _MOST_LINES or _scale(layout, room) < _LEAST_SCALE:
            return depth - 1
    return deepest


class _Pen(Artist):
    """Draws in the layout's points, and keeps text in step with the boxes if the axes resize."""

    zorder = -1

    def __init__(self, ax: Axes) -> None:
        super().__init__()
        self.ax = ax
        self._texts: list[Any] = []
        self.set_in_layout(False)
        ax.add_artist(self)

    def draw(self, renderer: Any) -> None:
        left, right = self.ax.get_xlim()
        for text in self._texts:
            text.set_fontsize(FONT * _room_of(self.ax)[0] / (right - left))

    def write(self, x: float, y: float, text: str, align: str = "left", colour: str = INK) -> None:
        style: dict[str, Any] = {"ha": align, "va": "baseline", "color": colour, "in_layout": False}
        baseline = y + 0.35 * FONT
        self._texts.append(self.ax.text(x, baseline, text, size=FONT, **style, **literal(text)))

    def frame(self, x: float, y: float, width: float, height: float, **style: Any) -> None:
        corner, shape = (x, y - height / 2), "round,pad=0,rounding_size=2.5"
        self.ax.add_patch(FancyBboxPatch(corner, width, height, shape, linewidth=0.7, **style))

    def dot(self, x: float, y: float) -> None:
        self.ax.add_patch(Circle((x, y), 1.9, color=INK, linewidth=0, zorder=3))


def _draw_branches(pen: _Pen, layout: Layout) -> None:
    for box in layout.boxes.values():
        fill = "white" if box.is_end else "#f3f3f3"
        pen.frame(box.x, box.y, box.width, box.height, facecolor=fill, edgecolor="#b0b0b0")
        for number, line in enumerate(box.lines):
            y = box.y + LEADING * (number - (len(box.lines) - 1) / 2)
            is_count = not box.is_end and number == len(box.lines) - 1
            pen.write(box.x + PADDING, y, line, colour=GREY if is_count else INK)
        if box.node.parent is not None:
            _connect(pen, layout.boxes[box.node.parent], box)
    if len(layout.boxes) > 1:
        pen.dot(PADDING, layout.height - LINE / 2)
        pen.write(
            2.5 * PADDING, layout.height - LINE / 2, "Missing values go this way", colour=GREY
        )


def _connect(pen: _Pen, parent: Box, child: Box) -> None:
    fork = child.x - 0.65 * BRANCH
    xs, ys = [child.x - BRANCH, fork, fork, child.x], [parent.y, parent.y, child.y, child.y]
    pen.ax.plot(xs, ys, color=GREY, linewidth=0.8, zorder=0.5)
    if parent.node.missing_left == (parent.node.left == child.node.number):
        pen.dot((fork + child.x) / 2, child.y)


def _draw_table(pen: _Pen, layout: Layout) -> None:
    ends = [box for box in layout.boxes.values() if box.is_end]
    largest = max(abs(box.node.value) for box in ends) or 1.0
    start, width = layout.table_start, layout.value_width
    value_end, rows_end = start + width - PADDING, layout.width - PADDING
    pen.write(value_end, LINE / 2, "Value", "right", GREY)
    pen.write(rows_end, LINE / 2, "Rows", "right", GREY)
    for box in ends:
        leader = [box.x + box.width, start], [box.y, box.y]
        pen.ax.plot(*leader, color="#b0b0b0", linewidth=0.7, linestyle=":", zorder=0.5)
        # Only the paler part of the scale, on which dark text stays legible.
        tint = mpl.colormaps[DIVERGING](0.5 + 0.25 * box.node.value / largest)
        pen.frame(start, box.y, width, box.height, facecolor=tint, edgecolor="none")
        pen.write(value_end, box.y, spell_value(box.node.value), "right")
        pen.write(rows_end, box.y, f"{box.node.rows:,}", "right")
