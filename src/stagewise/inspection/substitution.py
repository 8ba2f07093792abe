"""Means over a table's rows by plain prediction at each point.

This costs rows times points. It serves where a mean does not part into leaves' shares, as on the
scale of probabilities.
"""

from collections.abc import Callable

import numpy as np

from stagewise.inspection.coded import CodedStudy
from stagewise.jit import Array
from stagewise.model.prediction import _TILE_ROWS, _add_trees
from stagewise.threads import Threads, blocks, usable_threads

_BLOCK_STEPS, _BLOCK_BYTES, _MOST_BLOCK_ROWS = 2**24, 2**22, 2**13
_PARALLEL_FROM_STEPS = 2**17
_NODE_FIELDS = "left", "feature", "turn", "last_left", "left_levels", "value"


class TreeSubset:
    """Some of a model's trees, given as a mark for each of the study's."""

    def __init__(self, coded: CodedStudy, chosen: Array) -> None:
        trees, n_outputs = coded.trees, coded.study.model.forest.n_outputs
        sizes = np.diff(trees.starts[: len(chosen) + 1])
        self.n_trees, self._by_output = int(chosen.sum()), []
        for output in range(n_outputs):
            own = chosen & (np.arange(len(chosen)) % n_outputs == output)
            nodes = np.flatnonzero(np.repeat(own, sizes))
            fields = {name: getattr(trees, name)[nodes] for name in _NODE_FIELDS}
            starts = np.cumsum([0, *sizes[own]], dtype=np.int64)
            self._by_output.append(trees._replace(starts=starts, **fields))

    def added_to(self, scores: Array, codes: Array) -> Array:
        """Return scores of shape `(outputs, rows)`, plus these trees' values for the coded rows."""
        sums, n_rows = scores.copy(), scores.shape[1]
        places = np.empty(_TILE_ROWS, codes.dtype), np.empty(_TILE_ROWS, np.uint32)
        for output, trees in enumerate(self._by_output):
            own = sums[output : output + 1]
            _add_trees(trees, 0, len(trees.starts) - 1, codes, own, 0, n_rows, *places)
        return sums


def trees_using(coded: CodedStudy, features: Array) -> Array:
    """Mark the study's trees that split any of the marked features."""
    trees = coded.trees
    splits = np.flatnonzero((trees.left > 0) & features[trees.feature])
    return np.diff(np.searchsorted(splits, trees.starts[: coded.study.n_trees + 1])) > 0


def average_predictions(
    coded: CodedStudy,
    moving: TreeSubset,
    start: Callable[[slice, Array], Array],
    put_in: Callable[[int, slice, Array], None],
    n_points: int,
    link: Callable[[Array], Array],
) -> Array:
    """Return the mean of `link(scores)` at each point, in the shape `(points, outputs)`.

    `start(rows, codes)` gives the part of some rows' scores that no point changes, and the `moving`
    trees give the rest, once `put_in(point, rows, codes)` has written a point into the codes.
    `link` turns `(outputs, rows)` into `(rows, outputs)`.
    """
    study, n_rows = coded.study, coded.study.table.n_rows
    shares = np.ones(n_rows) if study.weights is None else study.weights
    shares = shares / shares.sum()
    size = min(_BLOCK_STEPS // (moving.n_trees + 1), _BLOCK_BYTES // coded.n_features)
    size = max(min(size, _MOST_BLOCK_ROWS), _TILE_ROWS)
    # Threads would only queue for the interpreter if each point took a few microseconds.
    is_small = min(size, n_rows) * moving.n_trees < _PARALLEL_FROM_STEPS

    def add_up(rows: slice, threads: Threads) -> Array:
        first = coded.encode_rows(rows)
        fixed, copies = start(rows, first), [first.copy() for _ in range(threads.size)]

        def predict(point: int, worker: int) -> Array:
            put_in(point, rows, copies[worker])
            return np.einsum("r,ro->o", shares[rows], link(moving.added_to(fixed, copies[worker])))

        return np.array(threads.map(predict, range(n_points)))

    with Threads(1 if is_small else usable_threads(study.n_jobs)) as threads:
        return sum((add_up(rows, threads) for rows in blocks(n_rows, size)), np.zeros(1))
