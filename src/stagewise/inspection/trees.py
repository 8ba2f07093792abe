"""One tree of a model, as a list of nodes, as text and as a table."""

import bisect
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from stagewise.inspection.data import require_count
from stagewise.inspection.rules import Rule, RuleWriter
from stagewise.model.fitted import FittedModel, name_outputs
from stagewise.names import one_line

if TYPE_CHECKING:
    import polars as pl


class Node(NamedTuple):
    """A node, with the rule that leads to it from its parent, and its own split if it has one."""

    number: int
    parent: int | None
    depth: int
    rule: Rule | None
    rows: int | None
    """None if the model came from a file that does not count them."""
    weight: float
    value: float
    left: int | None = None
    """The right child is the next node."""
    column: str | None = None
    threshold: float | None = None
    missing_left: bool | None = None
    gain: float | None = None


@dataclass(frozen=True)
class Tree:
    """A tree's nodes in level order, and its place in the model."""

    index: int
    round_number: int
    kind: str
    """What its output is one of, where there are several."""
    label: Any
    """The class that it scores, where each has trees of its own."""
    nodes: list[Node]

    @property
    def title(self) -> str:
        label = "" if self.label is None else f", {self.kind} {self.label!r}"
        return f"Tree {self.index} (round {self.round_number}{label})"

    def depth_first(self, max_depth: int | None) -> list[Node]:
        """Return the nodes down to some depth, each before its left and then its right subtree."""
        if max_depth is not None:
            require_count("max_depth", max_depth, 0)
        ordered, waiting = [], [self.nodes[0]]
        while waiting:
            ordered.append(node := waiting.pop())
            if node.left and node.depth != max_depth:
                waiting += self.nodes[node.left + 1], self.nodes[node.left]
        return ordered

    def count_leaves(self) -> list[int]:
        """Return how many leaves lie at or below each node."""
        counts = [1] * len(self.nodes)
        for node in reversed(self.nodes):
            if node.left:
                counts[node.number] = counts[node.left] + counts[node.left + 1]
        return counts


def read_tree(model: FittedModel, index: Any, brief: bool = False) -> Tree:
    """Describe one tree, counted from 0 or back from -1."""
    forest = model.forest
    # A tree that all the classes share is shown as one for each, with that class's values.
    width = forest.n_outputs if forest.shares_trees else 1
    n_trees = forest.count_trees(forest.n_rounds) * width
    is_whole = isinstance(index, Integral) and not isinstance(index, bool)
    if not is_whole or not -n_trees <= index < n_trees:
        raise ValueError(
            f"index must be an integer from 0 to {n_trees - 1}, one for each tree, not {index!r}."
        )
    index = int(index) % n_trees
    kind, names = name_outputs(model)
    label = names[index % forest.n_outputs] if names else None
    round_number = bisect.bisect(forest.round_starts, index // width)
    nodes = _read_nodes(model, index // width, index % width, RuleWriter(model, brief))
    return Tree(index, round_number, kind, label, nodes)


def _read_nodes(model: FittedModel, index: int, place: int, writer: RuleWriter) -> list[Node]:
    forest, nodes, is_imported = model.forest, [], model.schema.library is not None
    values = forest.value.reshape(len(forest.left), -1)[:, place]
    root, end = forest.tree_starts[index : index + 2].tolist()
    origins: dict[int, tuple[int | None, int, Rule | None]] = {0: (None, 0, None)}
    for number, at in enumerate(range(root, end)):
        n_rows = int(forest.rows[at]) if forest.rows[root] or not is_imported else None
        sizes = n_rows, float(forest.weight[at]), float(values[at])
        node = Node(number, *origins.pop(number), *sizes)
        if left := int(forest.left[at]):
            rules = writer.rules(at)
            for child, rule in enumerate(rules, left):
                origins[child] = number, node.depth + 1, rule
            node = node._replace(
                left=left,
                column=rules[0].name,
                threshold=writer.threshold(at),
                missing_left=bool(forest.missing_left[at]),
                gain=float(forest.gain[at]),
            )
        nodes.append(node)
    return nodes


def tree_text(tree: Tree, max_depth: int | None) -> str:
    """Return a line for each node, indented under its parent's."""
    lines, indents = [tree.title], {0: ""}
    leaves, is_weighted = tree.count_leaves(), any(node.weight != node.rows for node in tree.nodes)
    for node in tree.depth_first(max_depth):
        facts = [] if node.rows is None else [f"rows {node.rows:,}"]
        facts += [f"weight {node.weight:.6g}"] * is_weighted
        ending = "leaf" if node.gain is None else f"gain {node.gain:.6g}"
        facts += [f"value {node.value:.6g}", ending]
        if node.left and node.depth == max_depth:
            facts.append(f"{leaves[node.number]:,} leaves not shown")
        start = "all rows"
        if node.parent is not None:
            is_left, indent = tree.nodes[node.parent].left == node.number, indents[node.parent]
            start = f"{indent}{'|--' if is_left else '`--'} {node.rule}"
            indents[node.number] = indent + ("|   " if is_left else "    ")
        lines.append(f"{start}  [{', '.join(facts)}]")
    return "\n".join(map(one_line, lines))


def tree_table(tree: Tree) -> "pl.DataFrame":
    """Return a row for each node, in level order."""
    import polars as pl  # Slow to import, and training never needs it.

    schema: dict[str, Any] = {"node": int, "parent": int, "depth": int, "rule": str, "rows": int}
    schema |= {"weight": float, "value": float, "gain": float, "column": str, "threshold": float}
    schema |= {"missing_left": bool, "left": int, "right": int}
    table = pl.DataFrame([_describe_node(node) for node in tree.nodes], schema)
    if tree.label is None:
        return table
    return table.insert_column(0, pl.Series(tree.kind, [tree.label] * len(table)))


def _describe_node(node: Node) -> dict[str, Any]:
    row = node._asdict() | {"node": node.number, "rule": str(node.rule or "all rows")}
    # An integer that a float would round is left out. The children's rules give it exactly.
    rounded = None if node.threshold is None else float(node.threshold)
    row["threshold"] = rounded if rounded == node.threshold else None
    return row | {"right": node.left and node.left + 1}
