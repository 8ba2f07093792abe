"""Gives a grown tree its values, where they are more than shrunken Newton steps."""

from dataclasses import dataclass

import numpy as np

from stagewise.backends.cpu.backend import TrainingRows
from stagewise.jit import Array, kernel


@dataclass(frozen=True)
class Valuer:
    """The work between growing a tree and adding it to the scores."""

    rows: TrainingRows
    learning_rate: float
    l2: float
    line_search: bool

    def revalue(self, output: int, nodes: Array, values: Array) -> None:
        """Replace the Newton steps of some finished nodes, which are in the order of growth."""
        if self.line_search:
            values *= self.rows.search_step(output, values[0]) * self.learning_rate
            return
        counts, kept = np.empty(len(nodes), np.int64), np.empty(len(nodes))
        _describe_leaves(nodes, self.l2, counts, kept)
        values[0] = self.rows.fit_leaves(output, counts, values[0], kept) * self.learning_rate
        _average_children(nodes, values[0])


@kernel
def _describe_leaves(nodes: Array, l2: float, counts: Array, kept: Array) -> None:
    for node in nodes:
        counts[node.grown] = 0 if node.left else node.rows
        kept[node.grown] = node.weight / (node.weight + l2) if l2 else 1.0


@kernel
def _average_children(nodes: Array, values: Array) -> None:
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        if node.left:
            left, right = nodes[node.left], nodes[node.left + 1]
            share = left.weight / node.weight if node.weight else 0.5
            values[node.grown] = share * values[left.grown] + (1 - share) * values[right.grown]
