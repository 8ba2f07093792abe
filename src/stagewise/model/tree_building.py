"""Trees that are built rather than grown: step functions, and a split above whole forests."""

from dataclasses import replace

import numpy as np

from stagewise.jit import Array
from stagewise.model.forest import NODE_FIELDS, Forest, add_thresholds


def make_step_function(like: Forest, column: int, thresholds: Array, values: Array) -> Forest:
    """Return one round of trees, with the inputs and the kind of leaves of the forest `like`.

    Its score is `values[k]` where input `column` reaches `k` of the ascending `thresholds`.
    A missing value reaches none. `values` has a column for each output, or one for all.
    """
    cuts, places = add_thresholds(like.thresholds[column], thresholds)
    ranges, left = [(0, len(values))], []
    for low, high in ranges:  # Breadth first, so that siblings are neighbours.
        left.append(len(ranges) if high - low > 1 else 0)
        ranges += [(low, (low + high) // 2), ((low + high) // 2, high)] if left[-1] else []
    (lows, highs), is_split = np.transpose(ranges), np.array(left) > 0
    nodes: dict[str, Array] = {
        name: np.zeros(len(left), kind) for name, kind in NODE_FIELDS.items()
    }
    nodes["left"][:], nodes["weight"][:] = left, highs - lows
    nodes["column"][:] = np.where(is_split, column, -1)
    nodes["missing_left"][:] = is_split
    nodes["cut"][is_split] = places[(lows + highs)[is_split] // 2 - 1] + 1
    means = np.array([values[low:high].mean(axis=0) for low, high in ranges])
    means = means + np.zeros(like.n_outputs)
    n_trees = 1 if like.shares_trees else like.n_outputs
    nodes = {name: np.tile(one, n_trees) for name, one in nodes.items()}
    nodes["value"] = means if like.shares_trees else means.T.ravel()
    by_input = tuple(cuts if at == column else np.empty(0) for at in range(len(like.thresholds)))
    starts = np.array([0, n_trees]), np.arange(n_trees + 1) * len(left)
    return Forest(np.zeros(like.n_outputs), by_input, *starts, **nodes)


def restrict_forest(forest: Forest, column: int, threshold: float, is_above: bool) -> Forest:
    """Return a forest that scores zero, except on one side of a `threshold` of input `column`.

    A missing value is below it, and so is all the weight of the training rows. The intercept
    becomes part of the first trees.
    """
    cuts, [place] = add_thresholds(forest.thresholds[column], np.array([threshold]))
    moved = np.append(0, np.searchsorted(cuts, forest.thresholds[column]) + 1)
    old = {name: vars(forest)[name].copy() for name in NODE_FIELDS}
    is_moved = forest.column == column
    old["cut"][is_moved] = moved[forest.cut[is_moved]]
    old["left"][forest.left > 0] += 2
    roots, sizes = forest.tree_starts[:-1], np.diff(forest.tree_starts)
    firsts = [forest.intercept] if forest.shares_trees else forest.intercept
    for root, size, intercept in zip(roots, sizes, firsts, strict=False):
        old["value"][root : root + size] += intercept
    # Each tree starts with three copies of its root: the new split, and its two children.
    counts = np.ones(len(forest.left), np.intp)
    counts[roots] = 3
    nodes = {name: values.repeat(counts, axis=0) for name, values in old.items()}
    starts = forest.tree_starts + 2 * np.arange(len(forest.tree_starts))
    splits, leaves = starts[:-1], starts[:-1] + (1 if is_above else 2)
    for name in "left", "cut", "missing_left", "left_levels", "gain":
        nodes[name][splits] = nodes[name][leaves] = 0
    nodes["column"][leaves], nodes["value"][leaves] = -1, 0.0
    nodes["left"][splits], nodes["column"][splits] = 1, column
    nodes["cut"][splits], nodes["missing_left"][splits] = place + 1, True
    nodes["weight"][splits + 2] = nodes["rows"][splits + 2] = 0
    if is_above:
        nodes["value"][splits] = 0.0
    by_input = tuple(cuts if at == column else one for at, one in enumerate(forest.thresholds))
    intercept = np.zeros(forest.n_outputs)
    return replace(forest, intercept=intercept, thresholds=by_input, tree_starts=starts, **nodes)
