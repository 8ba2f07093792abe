"""Places a tree's nodes from left to right, in points, with a line for each leaf.

A subtree keeps to its own band of lines, and a node lies to the left of its children. So no two
boxes can meet, whatever their widths.
"""

from dataclasses import dataclass
from functools import lru_cache

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from stagewise.inspection.rules import Rule
from stagewise.inspection.trees import Node, Tree
from stagewise.names import display_width, shorten
from stagewise.plot.canvas import literal

FONT, LEADING, LINE, PADDING, BRANCH = 8.0, 9.5, 19.0, 4.0, 15.0
_NAME_WIDTH, _LEVEL_WIDTH, _LEVELS_WIDTH = 26, 18, 36
_SIGNS = {"<=": "≤", ">=": "≥"}


@dataclass(frozen=True)
class Box:
    """A node's lines of text, and where its left edge and its middle lie."""

    node: Node
    lines: list[str]
    is_end: bool
    x: float
    y: float
    width: float

    @property
    def height(self) -> float:
        return LEADING * len(self.lines) + PADDING


@dataclass(frozen=True)
class Layout:
    """The boxes by node number, and a table beside the ends that gives their values and rows."""

    boxes: dict[int, Box]
    hidden_leaves: dict[int, int]
    table_start: float
    value_width: float
    width: float
    height: float


def lay_out(tree: Tree, max_depth: int) -> Layout:
    """Place the nodes down to some depth."""
    nodes, leaves = tree.depth_first(max_depth), tree.count_leaves()
    ends = [node for node in nodes if not node.left or node.depth == max_depth]
    hidden = {node.number: leaves[node.number] for node in ends if node.left}
    middles = {node.number: LINE * (line + 1.5) for line, node in enumerate(ends)}
    for node in reversed(nodes):
        if node.left and node.number not in hidden:
            middles[node.number] = (middles[node.left] + middles[node.left + 1]) / 2
    whole = [node.rule.name for node in nodes if node.rule]
    names = dict(zip(whole, shorten(whole, _NAME_WIDTH), strict=True))
    boxes: dict[int, Box] = {}
    for node in nodes:
        is_end = not node.left or node.number in hidden
        lines = [names[node.rule.name], _condition(node.rule)] if node.rule else ["All"]
        lines = [" ".join(lines)] if is_end else [*lines, f"{node.rows:,} rows"]
        if node.number in hidden:
            lines[0] += f"  ({hidden[node.number]:,} leaves)"
        parent = None if node.parent is None else boxes[node.parent]
        x = 1.0 if parent is None else parent.x + parent.width + BRANCH
        boxes[node.number] = Box(node, lines, is_end, x, middles[node.number], _width(*lines))
    start = max(box.x + box.width for box in boxes.values()) + BRANCH
    value_width = _width("Value", *(spell_value(node.value) for node in ends))
    width = start + value_width + _width("Rows", f"{tree.nodes[0].rows:,}") + PADDING
    return Layout(boxes, hidden, start, value_width, width, LINE * (len(ends) + 2))


def spell_value(value: float) -> str:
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
    return 1.04 * max(map(_measure, lines)) + 2 * PADDING


@lru_cache(maxsize=4096)
def _measure(text: str) -> float:
    font = FontProperties(family=literal(text)["fontfamily"], size=FONT)
    return float(text_to_path.get_text_width_height_descent(text, font, ismath=False)[0])
