"""A diagram of one tree, laid out from left to right in points, with a line for each leaf.

A subtree keeps to its own band of lines, and a node lies to the left of its children. So no two
boxes can meet, whatever their widths.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Circle, FancyBboxPatch
from matplotlib.textpath import text_to_path

from stagewise.estimators.fitted import FittedEstimator
from stagewise.inspection.rules import Rule
from stagewise.inspection.trees import Node, Tree, read_tree
from stagewise.names import display_width, shorten
from stagewise.plot.canvas import DIVERGING, GREY, INK, FittingFigure, literal, open_axes

_FONT, _LEADING, _LINE, _PADDING, _BRANCH = 8.0, 9.5, 19.0, 4.0, 15.0
_NAME_WIDTH, _LEVEL_WIDTH, _LEVELS_WIDTH = 26, 18, 36
_SIGNS = {"<=": "≤", ">=": "≥"}
_MOST_LINES = 64
_SPACE, _LARGEST_SPACE = (13 * 72.0, 19 * 72.0), (60 * 72.0, 60 * 72.0)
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
    space = _space_of(ax) if ax and is_fixed else _SPACE if max_depth is None else _LARGEST_SPACE
    depth = _deepest_legible(described, space) if max_depth is None else max_depth
    layout = _lay_out(described, depth)
    scale = min(_scale(layout, space), _MOST_SCALE)
    width, height = max(layout.width, _NARROWEST), layout.height
    ax = open_axes(ax, (width * scale / 72 + 0.1, height * scale / 72 + _TITLE_INCHES))
    if is_fixed:  # A small tree leaves space spare, instead of growing huge.
        width, height = space[0] / scale, space[1] / scale
    ax.set(xlim=(0, width), ylim=(height, 0), aspect="equal", anchor="NW")
    ax.set_axis_off()
    artist = _TreeArtist(ax)
    _draw_branches(artist, layout)
    _draw_table(artist, layout)
    title = shorten([described.title], 56)[0]
    title += f", cut at depth {depth}" if layout.hidden_leaves else ""
    ax.set_title(title, loc="left", fontsize="medium", **literal(title))
    return ax


@dataclass(frozen=True)
class _NodeBox:
    """A node's lines of text, and where its left edge and its middle lie."""

    node: Node
    lines: list[str]
    is_end: bool
    x: float
    y: float
    width: float

    @property
    def height(self) -> float:
        return _LEADING * len(self.lines) + _PADDING


@dataclass(frozen=True)
class _TreeLayout:
    """The boxes by node number, and a table beside the ends that gives their values and rows."""

    boxes: dict[int, _NodeBox]
    hidden_leaves: dict[int, int]
    table_start: float
    value_width: float
    width: float
    height: float


def _lay_out(tree: Tree, max_depth: int) -> _TreeLayout:
    """Place the nodes down to some depth."""
    nodes, leaves = tree.depth_first(max_depth), tree.count_leaves()
    ends = [node for node in nodes if not node.left or node.depth == max_depth]
    hidden = {node.number: leaves[node.number] for node in ends if node.left}
    middles = {node.number: _LINE * (line + 1.5) for line, node in enumerate(ends)}
    for node in reversed(nodes):
        if node.left and node.number not in hidden:
            middles[node.number] = (middles[node.left] + middles[node.left + 1]) / 2
    whole = [node.rule.name for node in nodes if node.rule]
    names = dict(zip(whole, shorten(whole, _NAME_WIDTH), strict=True))
    boxes: dict[int, _NodeBox] = {}
    for node in nodes:
        is_end = not node.left or node.number in hidden
        lines = [names[node.rule.name], _condition(node.rule)] if node.rule else ["All"]
        lines = [" ".join(lines)] if is_end else [*lines, _describe_size(node)]
        if node.number in hidden:
            lines[0] += f"  ({hidden[node.number]:,} leaves)"
        parent = None if node.parent is None else boxes[node.parent]
        x = 1.0 if parent is None else parent.x + parent.width + _BRANCH
        boxes[node.number] = _NodeBox(node, lines, is_end, x, middles[node.number], _width(*lines))
    start = max(box.x + box.width for box in boxes.values()) + _BRANCH
    value_width = _width("Value", *(_spell_value(node.value) for node in ends))
    width = start + value_width + _width(*_spell_size(tree.nodes[0])) + _PADDING
    return _TreeLayout(boxes, hidden, start, value_width, width, _LINE * (len(ends) + 2))


def _spell_size(node: Node) -> tuple[str, str]:
    """Return a heading and the node's rows, or its weight if those are unknown."""
    if node.rows is None:
        return "Weight", f"{node.weight:,.0f}" if node.weight >= 100 else f"{node.weight:.3g}"
    return "Rows", f"{node.rows:,}"


def _describe_size(node: Node) -> str:
    size = _spell_size(node)[1]
    return f"weight {size}" if node.rows is None else f"{size} rows"


def _spell_value(value: float) -> str:
    """Give a value three digits and its sign."""
    return (f"{value:+,.0f}" if 100 <= abs(value) < 1e7 else f"{value:+#.3g}").replace("-", "−")


def _condition(rule: Rule) -> str:
    """Word a rule without its name. A dot marks the way of missing values instead."""
    if rule.relation != "in":
        return f"{_SIGNS.get(rule.relation, rule.relation)} {rule.operands[0]}"
    levels = shorten([*rule.operands, *({"unseen"} & set(rule.also))], _LEVEL_WIDTH)
    count = 1
    while count < len(levels) and display_width(", ".join(levels[: count + 1])) <= _LEVELS_WIDTH:
        count += 1
    more = [f"{len(levels) - count} more"] if count < len(levels) else []
    return f"in {{{', '.join([*levels[:count], *more])}}}"


def _width(*lines: str) -> float:
    # Glyphs are fitted to whole pixels, which can stretch a line a little.
    return 1.04 * max(map(_measure, lines)) + 2 * _PADDING


@lru_cache(maxsize=4096)
def _measure(text: str) -> float:
    font = FontProperties(family=literal(text)["fontfamily"], size=_FONT)
    return float(text_to_path.get_text_width_height_descent(text, font, ismath=False)[0])


def _space_of(ax: Axes) -> tuple[float, float]:
    points = 72 / ax.figure.dpi
    return ax.bbox.width * points, ax.bbox.height * points


def _scale(layout: _TreeLayout, space: tuple[float, float]) -> float:
    return min(space[0] / max(layout.width, _NARROWEST), space[1] / layout.height)


def _deepest_legible(described: Tree, space: tuple[float, float]) -> int:
    deepest = described.nodes[-1].depth
    for depth in range(2, deepest + 1):
        layout = _lay_out(described, depth)
        n_lines = sum(box.is_end for box in layout.boxes.values())
        if n_lines > _MOST_LINES or _scale(layout, space) < _LEAST_SCALE:
            return depth - 1
    return deepest


class _TreeArtist(Artist):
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
            text.set_fontsize(_FONT * _space_of(self.ax)[0] / (right - left))

    def write(self, x: float, y: float, text: str, align: str = "left", colour: str = INK) -> None:
        style: dict[str, Any] = {"ha": align, "va": "baseline", "color": colour, "in_layout": False}
        baseline = y + 0.35 * _FONT
        self._texts.append(self.ax.text(x, baseline, text, size=_FONT, **style, **literal(text)))

    def frame(self, x: float, y: float, width: float, height: float, **style: Any) -> None:
        corner, shape = (x, y - height / 2), "round,pad=0,rounding_size=2.5"
        self.ax.add_patch(FancyBboxPatch(corner, width, height, shape, linewidth=0.7, **style))

    def dot(self, x: float, y: float) -> None:
        self.ax.add_patch(Circle((x, y), 1.9, color=INK, linewidth=0, zorder=3))


def _draw_branches(artist: _TreeArtist, layout: _TreeLayout) -> None:
    for box in layout.boxes.values():
        fill = "white" if box.is_end else "#f3f3f3"
        artist.frame(box.x, box.y, box.width, box.height, facecolor=fill, edgecolor="#b0b0b0")
        for number, line in enumerate(box.lines):
            y = box.y + _LEADING * (number - (len(box.lines) - 1) / 2)
            is_count = not box.is_end and number == len(box.lines) - 1
            artist.write(box.x + _PADDING, y, line, colour=GREY if is_count else INK)
        if box.node.parent is not None:
            _connect(artist, layout.boxes[box.node.parent], box)
    if len(layout.boxes) > 1:
        y = layout.height - _LINE / 2
        artist.dot(_PADDING, y)
        artist.write(2.5 * _PADDING, y, "Missing values go this way", colour=GREY)


def _connect(artist: _TreeArtist, parent: _NodeBox, child: _NodeBox) -> None:
    fork = child.x - 0.65 * _BRANCH
    xs, ys = [child.x - _BRANCH, fork, fork, child.x], [parent.y, parent.y, child.y, child.y]
    artist.ax.plot(xs, ys, color=GREY, linewidth=0.8, zorder=0.5)
    if parent.node.missing_left == (parent.node.left == child.node.number):
        artist.dot((fork + child.x) / 2, child.y)


def _draw_table(artist: _TreeArtist, layout: _TreeLayout) -> None:
    ends = [box for box in layout.boxes.values() if box.is_end]
    largest = max(abs(box.node.value) for box in ends) or 1.0
    start, width = layout.table_start, layout.value_width
    value_end, rows_end = start + width - _PADDING, layout.width - _PADDING
    artist.write(value_end, _LINE / 2, "Value", "right", GREY)
    artist.write(rows_end, _LINE / 2, _spell_size(ends[0].node)[0], "right", GREY)
    for box in ends:
        leader = [box.x + box.width, start], [box.y, box.y]
        artist.ax.plot(*leader, color="#b0b0b0", linewidth=0.7, linestyle=":", zorder=0.5)
        # Only the paler part of the scale, on which dark text stays legible.
        tint = mpl.colormaps[DIVERGING](0.5 + 0.25 * box.node.value / largest)
        artist.frame(start, box.y, width, box.height, facecolor=tint, edgecolor="none")
        artist.write(value_end, box.y, _spell_value(box.node.value), "right")
        artist.write(rows_end, box.y, _spell_size(box.node)[1], "right")
