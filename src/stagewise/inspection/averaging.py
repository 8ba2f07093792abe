"""Mean predictions over a table's rows, with some features set to given points.

`average_trees` is exact on the raw scale, at a cost of rows plus points. A row that is given a
point's values reaches a leaf if the row passes the path's splits on the other features and the
point passes the rest. So the rows go down each tree once, to find each leaf's share of them. Then
the points do, to collect the leaves' values times those shares. Friedman's weighted traversal
(scikit-learn's "recursion") only approximates those shares, from the training rows.

`average_predictions` predicts every row at every point (scikit-learn's "brute"). It is needed on
the scale of probabilities, and where a derived input mixes a point's values with a row's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from stagewise.data.derived import DerivedBatch, Read
from stagewise.inspection.data import CodedData
from stagewise.inspection.routing import add_leaf_effects, new_buffers, weigh_leaves
from stagewise.jit import Array
from stagewise.jit.bitsets import WORD_ROWS
from stagewise.model.forest import starting_scores
from stagewise.threads import Threads, blocks, usable_threads

_BLOCK_ROWS, _BLOCK_STEPS, _PARALLEL_FROM_STEPS = 2**14, 2**31, 2**26
_BLOCK_BYTES = 2**24
_TOTAL_WEIGHT = 2**62
AFFORDABLE_STEPS = 2**32
"""Rows times points times trees: a few seconds' work."""
_BRUTE_BLOCK_STEPS, _BRUTE_BLOCK_BYTES, _BRUTE_PARALLEL_STEPS = 2**24, 2**22, 2**17
_LEAST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 512, 2**13

Transform = Callable[[Array], Array]
"""Turns scores of shape `(outputs, rows)` into what is averaged, of shape `(rows, outputs)`."""


@dataclass(frozen=True)
class Points:
    """Values for some of the user's columns."""

    columns: Sequence[int]
    size: int
    codes: Array
    """Of shape (n_features, n_points). Only the features that `columns` give directly count."""
    read: Read


def average(coded: CodedData, points: Points, transform: Transform | None = None) -> Array:
    """Return the mean at each point in the shape `(points, outputs)`, by the quickest exact way."""
    data = coded.data
    if transform is not None or coded.derived_from(points.columns):
        return average_predictions(coded, points, transform or np.transpose)
    start = data.model.forest.intercept
    start = start if data.offsets is None else start + np.average(data.offsets, 1, data.weights)
    return start + average_trees(coded, points)


def average_trees(coded: CodedData, points: Points) -> Array:
    """Return the mean sum of the trees at each point, in the shape (n_points, n_outputs)."""
    features, n_points = coded.features_of(points.columns), points.size
    data, trees, forest = coded.data, coded.trees, coded.data.model.forest
    n_trees, n_nodes = data.n_trees, int(trees.starts[data.n_trees])
    most_rows = max(data.table.n_rows, n_points)
    steps = most_rows * (n_nodes + WORD_ROWS * coded.n_features)
    most_nodes = int(np.diff(trees.starts).max())
    sums = np.zeros((forest.n_outputs, n_points + WORD_ROWS))
    with Threads(1 if steps < _PARALLEL_FROM_STEPS else usable_threads(data.n_jobs)) as threads:
        scratch = [new_buffers(most_nodes, most_rows) for _ in range(threads.size)]
        weights, total = _whole_weights(data.weights, data.table.n_rows)
        totals, others = np.zeros((threads.size, n_nodes), np.int64), ~features

        def weigh(rows: slice, worker: int) -> None:
            codes, n_rows = coded.encode_rows(rows), rows.stop - rows.start
            row_weights, buffers, tally = weights[rows.start :], scratch[worker], totals[worker]
            weigh_leaves(trees, n_trees, others, codes, n_rows, row_weights, buffers, tally)

        threads.map(weigh, _blocks(data.table.n_rows, n_nodes, coded.n_features, threads.size))
        values = forest.value[:n_nodes].reshape(n_nodes, -1) if n_nodes else np.zeros((0, 1))
        effects = np.ascontiguousarray(totals.sum(axis=0) / total * values.T)

        def add_effects(part: slice, worker: int) -> None:
            ends, codes, buffers = (part.start, part.stop), points.codes, scratch[worker]
            for amounts, outputs in zip(effects, np.split(sums, len(effects)), strict=True):
                add_leaf_effects(trees, n_trees, features, codes, ends, amounts, buffers, outputs)

        threads.map(add_effects, _blocks(n_points, n_nodes, 1, threads.size))
    return sums[:, :n_points].T


def _blocks(n_rows: int, n_nodes: int, n_features: int, n_threads: int) -> list[slice]:
    """Cut rows at whole words, in blocks that are short enough for Ctrl-C to work promptly."""
    size = min(_BLOCK_ROWS, _BLOCK_STEPS // (n_nodes + 1), _BLOCK_BYTES // n_features)
    n_blocks = -(-n_rows // (max(size, 1) * n_threads)) * n_threads
    return blocks(n_rows, -(-n_rows // (n_blocks * WORD_ROWS)) * WORD_ROWS)


def _whole_weights(weights: Array | None, n_rows: int) -> tuple[Array, int]:
    """Scale weights to integers, whose sums do not depend on how threads share the rows."""
    if weights is None:
        return np.empty(0, np.int64), n_rows
    whole = np.zeros(n_rows + WORD_ROWS, np.int64)
    whole[:n_rows] = np.rint(weights / weights.sum() * _TOTAL_WEIGHT)
    return whole, int(whole.sum())


def average_predictions(coded: CodedData, points: Points, transform: Transform) -> Array:
    """Return the mean of `transform(scores)` at each point, in the shape `(points, outputs)`."""
    data, n_rows = coded.data, coded.data.table.n_rows
    direct, derived = coded.features_of(points.columns), coded.derived_from(points.columns)
    batch = DerivedBatch([*derived])
    features = np.concatenate([np.empty(0, int), *derived.values()])
    is_used, moved = features >= 0, direct.copy()
    moved[features := features[is_used]] = True
    fixed, moving = _partition_trees(coded, moved)
    shares = np.ones(n_rows) if data.weights is None else data.weights
    shares, columns = shares / shares.sum(), set(points.columns)
    size = min(_BRUTE_BLOCK_STEPS // (len(moving) + 1), _BRUTE_BLOCK_BYTES // coded.n_features)
    size = max(min(size, _MOST_BLOCK_ROWS), _LEAST_BLOCK_ROWS)
    # Threads would only queue for the interpreter if each point took a few microseconds.
    is_small = min(size, n_rows) * len(moving) < _BRUTE_PARALLEL_STEPS

    def add_up(rows: slice, threads: Threads) -> Array:
        first, length = coded.encode_rows(rows), rows.stop - rows.start
        offsets = None if data.offsets is None else data.offsets[:, rows]
        start = starting_scores(data.model.forest.intercept, length, offsets)
        workspaces = [(first.copy(), coded.predictor.new_adder()) for _ in range(threads.size)]
        workspaces[0][1](fixed, first, start, (0, length))
        unchanged = {at: data.read(at)[rows] for at in batch.columns if at not in columns}

        def predict(point: int, worker: int) -> Array:
            def read(column: int) -> Array:
                return points.read(column)[[point]] if column in columns else unchanged[column]

            (codes, add), scores = workspaces[worker], start.copy()
            codes[direct] = points.codes[direct, point, np.newaxis]
            if derived:
                inputs = batch.inputs(read)[is_used]
                codes[features, :length] = coded.encode_features(features, inputs)
            add(moving, codes, scores, (0, length))
            return np.einsum("r,ro->o", shares[rows], transform(scores))

        return np.array(threads.map(predict, range(points.size)))

    with Threads(1 if is_small else usable_threads(data.n_jobs)) as threads:
        return sum((add_up(rows, threads) for rows in blocks(n_rows, size)), np.zeros(1))


def _partition_trees(coded: CodedData, moved: Array) -> tuple[Array, Array]:
    """Return the trees that split none of the marked features, and the others."""
    trees, forest, n_trees = coded.trees, coded.data.model.forest, coded.data.n_trees
    splits = trees.splits[moved[trees.feature[trees.splits]]]
    uses = np.diff(np.searchsorted(splits, trees.starts[: n_trees + 1])) > 0
    step = 1 if forest.shares_trees else forest.n_outputs  # Prediction takes whole sets of trees.
    uses = np.repeat(uses.reshape(-1, step).any(axis=1), step)
    return np.flatnonzero(~uses), np.flatnonzero(uses)
