"""Gives a grown tree its values, where they are more than shrunken Newton steps."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stagewise.jit import Array, kernel


@dataclass(frozen=True)
class Valuer:
    """The work between growing a tree and adding it to the scores."""

    learning_rate: float
    l2: float
    directions: Array
    """`Features.directions`."""
    fit_leaves: Callable[[int, Array, Array], Array] | None = None
    """`TrainingRows.fit_leaves`, if the loss has values of its own for the leaves."""
    search_step: Callable[[int, Array], float] | None = None
    """`TrainingRows.search_step`, if the method has a line search."""

    def revalue(self, output: int, nodes: Array, values: Array) -> None:
        """Replace the Newton steps of some finished nodes, which are in the order of growth."""
        if self.fit_leaves is not None:
            kept = np.ones(len(nodes))
            if self.l2:
                kept[nodes["grown"]] = nodes["weight"] / (nodes["weight"] + self.l2)
            values[:] = self.fit_leaves(output, values, kept)
            _average_children(nodes, values)
        # Only scaling comes after this, so the order holds whatever the loss and the method.
        if len(self.directions):
            _keep_order(nodes, self.directions, values, np.empty((len(nodes), 2)))
        step = 1.0 if self.search_step is None else self.search_step(output, values)
        values *= step * self.learning_rate


@kernel
def _average_children(nodes: Array, values: Array) -> None:
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        if node.left:
            left, right = nodes[node.left], nodes[node.left + 1]
            share = left.weight / node.weight if node.weight else 0.5
            values[node.grown] = share * values[left.grown] + (1 - share) * values[right.grown]


@kernel
def _keep_order(nodes: Array, directions: Array, values: Array, bounds: Array) -> None:
    """Keep all values on one side of a monotone split from passing any on the other."""
    bounds[0, 0], bounds[0, 1] = -np.inf, np.inf
    for index in range(len(nodes)):
        node, lowest, highest = nodes[index], bounds[index, 0], bounds[index, 1]
        values[node.grown] = min(max(values[node.grown], lowest), highest)
        if not node.left:
            continue
        for child in range(node.left, node.left + 2):
            bounds[child, 0], bounds[child, 1] = lowest, highest
        direction = directions[node.feature] if node.last_left else 0.0
        if direction:
            low, high = node.left + (direction < 0), node.left + (direction > 0)
            below = min(max(values[nodes[low].grown], lowest), highest)
            above = min(max(values[nodes[high].grown], lowest), highest)
            middle = below / 2 + above / 2 if below <= above else values[node.grown]
            bounds[low, 1] = bounds[high, 0] = min(max(middle, lowest), highest)
