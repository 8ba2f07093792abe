"""Each row's leaf in each tree.

They are the raw scores of a forest in which every tree has an output to itself, and every node's
value is its number. So prediction's kernels find them, and they cannot disagree with it.
"""

from dataclasses import replace

import numpy as np

from stagewise.data.source import Source
from stagewise.explain.baseline import cache_per_model
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel
from stagewise.threads import blocks

_BLOCK_CELLS, _LEAST_BLOCK_ROWS = 2**22, 2**11


def find_leaves(model: FittedModel, source: Source, n_rounds: int, n_jobs: int | None) -> Array:
    """Return node numbers of shape (n_rows, n_trees). A shared tree counts once for each output."""
    forest, source = model.forest, source.loaded()
    n_trees, width = forest.count_trees(n_rounds), forest.n_outputs if forest.shares_trees else 1
    leaves = np.empty((n_trees, width, source.n_rows), np.int32)
    if n_trees:
        is_usual = n_rounds == model.best_round
        numbered = _number_best_rounds(model) if is_usual else _number_nodes(model, n_rounds)
        for rows in blocks(source.n_rows, max(_BLOCK_CELLS // n_trees, _LEAST_BLOCK_ROWS)):
            leaves[..., rows] = numbered.score(source.take(rows), None, 1, n_jobs)[:, np.newaxis]
    return leaves.reshape(n_trees * width, source.n_rows).T


def _number_nodes(model: FittedModel, n_rounds: int) -> FittedModel:
    forest = model.forest.rounds(slice(n_rounds))
    roots, sizes = forest.tree_starts[:-1], np.diff(forest.tree_starts)
    numbers = np.arange(len(forest.left), dtype=np.float64) - roots.repeat(sizes)
    one_round = np.array([0, len(roots)])
    forest = replace(forest, intercept=np.zeros(len(roots)), round_starts=one_round, value=numbers)
    return replace(model, forest=forest)


_number_best_rounds = cache_per_model(lambda model: _number_nodes(model, model.best_round))
