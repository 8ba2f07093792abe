"""A model's raw score when no column is known.

It needs no kernel, since a notebook reads `expected_value_` whenever it shows an estimator.
"""

import numpy as np

from stagewise.explain.keeping import once_a_model
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel
from stagewise.model.forest import Forest


def expected_values(model: FittedModel, n_rounds: int) -> Array:
    """Return each output's baseline after some rounds."""
    forest = model.forest
    means = _tree_means(model)[: forest.count_trees(n_rounds)]
    return forest.intercept + means.reshape(-1, forest.n_outputs).sum(axis=0)


def find_branches(forest: Forest, splits: Array, roots: Array) -> tuple[Array, Array]:
    """Return both children of some splits, and their shares of the weight: equal if it is none."""
    children = (roots + forest.left[splits])[:, np.newaxis] + [0, 1]
    weights = forest.weight[children].clip(0)
    weights[~weights.any(axis=1)] = 1
    return children, weights / weights.sum(axis=1, keepdims=True)


@once_a_model
def _tree_means(model: FittedModel) -> Array:
    """Send all trees' weight down to their leaves, a level at a time."""
    forest, roots = model.forest, model.forest.tree_starts[:-1]
    values = forest.value.reshape(len(forest.left), -1)
    means = np.zeros((len(roots), values.shape[1]))
    nodes, trees, reaches = roots, np.arange(len(roots)), np.ones((len(roots), 1))
    while len(nodes):
        ends = forest.left[nodes] == 0
        np.add.at(means, trees[ends], reaches[ends] * values[nodes[ends]])
        children, shares = find_branches(forest, nodes[~ends], roots[trees[~ends]])
        nodes, trees = children.ravel(), trees[~ends].repeat(2)
        reaches = (reaches[~ends] * shares).reshape(-1, 1)
    return means
