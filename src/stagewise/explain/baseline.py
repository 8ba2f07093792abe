"""The expected value: a model's raw score when no column is known.

It needs no kernel, since a notebook reads `expected_value_` whenever it shows an estimator.
"""

from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from stagewise.jit import Array
from stagewise.model.fitted import FittedModel
from stagewise.model.forest import Forest

Result = TypeVar("Result")


def cache_per_model(make: Callable[[FittedModel], Result]) -> Callable[[FittedModel], Result]:
    """Cache `make(model)` while the model lives. The result must not refer to the model itself.

    The cache is outside the model, so it is never pickled, and a refit starts afresh.
    """
    cache: WeakKeyDictionary[FittedModel, Result] = WeakKeyDictionary()

    def find(model: FittedModel) -> Result:
        if (result := cache.get(model)) is None:
            result = cache[model] = make(model)
        return result

    return find


def expected_values(model: FittedModel, n_rounds: int) -> Array:
    """Return the mean raw score after `n_rounds` rounds, of shape (n_outputs,)."""
    forest = model.forest
    means = tree_means(model)[: forest.count_trees(n_rounds)]
    return forest.intercept + means.reshape(-1, forest.n_outputs).sum(axis=0)


def find_branches(forest: Forest, splits: Array, roots: Array) -> tuple[Array, Array]:
    """Return the children of `splits`, and their shares of the weight, both as (n_splits, 2).

    `roots` gives each split's root. Children with no weight get equal shares.
    """
    children = (roots + forest.left[splits])[:, np.newaxis] + [0, 1]
    weights = forest.weight[children].clip(0)
    weights[~weights.any(axis=1)] = 1
    return children, weights / weights.sum(axis=1, keepdims=True)


@cache_per_model
def tree_means(model: FittedModel) -> Array:
    """Return each tree's weighted mean leaf value, going down all trees a level at a time."""
    forest, roots = model.forest, model.forest.tree_starts[:-1]
    values = forest.value.reshape(len(forest.left), -1)
    means = np.zeros((len(roots), values.shape[1]))
    nodes, trees, reach = roots, np.arange(len(roots)), np.ones((len(roots), 1))
    while len(nodes):
        ends = forest.left[nodes] == 0
        np.add.at(means, trees[ends], reach[ends] * values[nodes[ends]])
        children, shares = find_branches(forest, nodes[~ends], roots[trees[~ends]])
        nodes, trees = children.ravel(), trees[~ends].repeat(2)
        reach = (reach[~ends] * shares).reshape(-1, 1)
    return means
