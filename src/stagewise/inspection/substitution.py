"""Means over a table's rows by plain prediction at each point.

This costs rows times points. It serves where a mean does not part into leaves' shares: on the
scale of probabilities, and where a derived input mixes a point's values with a row's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from stagewise.data.derived import DerivedBatch, Read
from stagewise.inspection.coded import CodedStudy
from stagewise.jit import Array
from stagewise.model.predict.predictor import starting_scores
from stagewise.threads import Threads, blocks, usable_threads

AFFORDABLE_STEPS = 2**32
"""Rows times points times trees: a few seconds' work."""
_BLOCK_STEPS, _BLOCK_BYTES, _LEAST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 2**24, 2**22, 512, 2**13
_PARALLEL_FROM_STEPS = 2**17

Link = Callable[[Array], Array]
"""Turns scores of shape `(outputs, rows)` into what is averaged, of shape `(rows, outputs)`."""


@dataclass(frozen=True)
class Points:
    """Values for some of the user's columns."""

    columns: Sequence[int]
    size: int
    codes: Array
    """Laid out as those of rows. Only the columns' own features count."""
    read: Read


def average_predictions(coded: CodedStudy, points: Points, link: Link) -> Array:
    """Return the mean of `link(scores)` at each point, in the shape `(points, outputs)`."""
    study, n_rows = coded.study, coded.study.table.n_rows
    own, derived = coded.features_of(points.columns), coded.derived_from(points.columns)
    batch, features = (
        DerivedBatch([*derived]),
        np.concatenate([np.empty(0, int), *derived.values()]),
    )
    is_used, moved = features >= 0, own.copy()
    moved[features := features[is_used]] = True
    fixed, moving = _part_trees(coded, moved)
    shares = np.ones(n_rows) if study.weights is None else study.weights
    shares, columns = shares / shares.sum(), set(points.columns)
    size = min(_BLOCK_STEPS // (len(moving) + 1), _BLOCK_BYTES // coded.n_features)
    size = max(min(size, _MOST_BLOCK_ROWS), _LEAST_BLOCK_ROWS)
    # Threads would only queue for the interpreter if each point took a few microseconds.
    is_small = min(size, n_rows) * len(moving) < _PARALLEL_FROM_STEPS

    def add_up(rows: slice, threads: Threads) -> Array:
        first, length = coded.encode_rows(rows), rows.stop - rows.start
        offsets = None if study.offsets is None else study.offsets[:, rows]
        start = starting_scores(study.model.forest.intercept, length, offsets)
        rooms = [(first.copy(), coded.predictor.new_adder()) for _ in range(threads.size)]
        rooms[0][1](fixed, first, start, (0, length))
        unchanged = {at: study.read(at)[rows] for at in batch.columns if at not in columns}

        def predict(point: int, worker: int) -> Array:
            def read(column: int) -> Array:
                return points.read(column)[[point]] if column in columns else unchanged[column]

            (codes, add), scores = rooms[worker], start.copy()
            codes[own] = points.codes[own, point, np.newaxis]
            if derived:
                inputs = batch.inputs(read)[is_used]
                codes[features, :length] = coded.encode_features(features, inputs)
            add(moving, codes, scores, (0, length))
            return np.einsum("r,ro->o", shares[rows], link(scores))

        return np.array(threads.map(predict, range(points.size)))

    with Threads(1 if is_small else usable_threads(study.n_jobs)) as threads:
        return sum((add_up(rows, threads) for rows in blocks(n_rows, size)), np.zeros(1))


def _part_trees(coded: CodedStudy, moved: Array) -> tuple[Array, Array]:
    """Return the trees that split none of the marked features, and the others."""
    trees, forest, n_trees = coded.trees, coded.study.model.forest, coded.study.n_trees
    splits = trees.splits[moved[trees.feature[trees.splits]]]
    uses = np.diff(np.searchsorted(splits, trees.starts[: n_trees + 1])) > 0
    step = 1 if forest.shares_trees else forest.n_outputs  # Prediction takes whole sets of trees.
    uses = np.repeat(uses.reshape(-1, step).any(axis=1), step)
    return np.flatnonzero(~uses), np.flatnonzero(uses)
