"""Adds up a forest's trees for the rows of a table.

A block of rows is first coded against the thresholds that the model uses. A small tree is then
applied to the whole block, one vector comparison a node; a large one is walked a level at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stagewise.data.coding import Coder, Plan
from stagewise.data.table import Table
from stagewise.jit import Array, inline, kernel
from stagewise.model.forest import Forest
from stagewise.threads import Threads, blocks, usable_threads

_TILE_ROWS = 512
_MOST_NODES_TO_SWEEP = 256
_FEWEST_ROWS_TO_SWEEP = 24
_BLOCK_BYTES, _BLOCK_STEPS = 2**19, 2**24
_PARALLEL_FROM_STEPS = 2**20


class _Trees(NamedTuple):
    starts: Array
    left: Array
    feature: Array
    turn: Array
    """1 where missing values go right: taking it from a code wraps code 0 around to the top."""
    last_left: Array
    value: Array


class Predictor:
    """A forest, prepared for prediction."""

    def __init__(self, forest: Forest) -> None:
        self._intercept, splits = forest.intercept, forest.left > 0
        used = np.flatnonzero(np.bincount(forest.column[splits], minlength=1))
        self._coder = Coder(used.tolist(), [forest.thresholds[column] for column in used])
        turn = (splits & ~forest.missing_left).astype(self._coder.dtype)
        feature = np.searchsorted(used, forest.column).astype(np.uint32)
        last_left = (forest.cut - turn).astype(self._coder.dtype)
        # Copies, because arrays that were unpickled read-only would need kernels of their own.
        starts, left, value = forest.tree_starts.copy(), forest.left.copy(), forest.value.copy()
        self._trees = _Trees(starts, left, feature, turn, last_left, value)

    def scores(
        self, table: Table, offsets: Array | None, n_rounds: int, n_jobs: int | None
    ) -> Array:
        """Return the raw scores after some rounds, in the shape `(outputs, rows)`."""
        scores, n_trees = self._start(table, offsets), n_rounds * len(self._intercept)
        plan, n_features = self._coder.plan(table), len(self._coder.columns)
        # Frames are coded a column at a time, so they need longer blocks to repay each call.
        block_rows = min(
            _BLOCK_BYTES * len(plan) // (n_features + 1), _BLOCK_STEPS // (n_trees + 1)
        )
        block_rows = min(max(block_rows, _TILE_ROWS), 2**14)

        def predict(rows: slice, worker: int) -> None:
            codes = self._encode(table, plan, rows)
            self._add_trees(codes, 0, n_trees, scores, rows)

        is_small = table.n_rows * (n_trees + n_features) < _PARALLEL_FROM_STEPS
        with Threads(1 if is_small else usable_threads(n_jobs)) as threads:
            block_rows = min(block_rows, -(-table.n_rows // threads.size))
            threads.map(predict, blocks(table.n_rows, block_rows))
        return scores

    def staged_scores(self, table: Table, offsets: Array | None, n_rounds: int) -> Iterator[Array]:
        """Yield the raw scores after each round."""
        scores, n_outputs = self._start(table, offsets), len(self._intercept)
        rows = slice(0, table.n_rows)
        codes = self._encode(table, self._coder.plan(table), rows)
        for first in range(0, n_rounds * n_outputs, n_outputs):
            self._add_trees(codes, first, first + n_outputs, scores, rows)
            yield scores.copy()

    def _start(self, table: Table, offsets: Array | None) -> Array:
        scores = np.repeat(self._intercept[:, np.newaxis], table.n_rows, axis=1)
        if offsets is not None:
            scores += offsets
        return scores

    def _encode(self, table: Table, plan: Plan, rows: slice) -> Array:
        # The spare columns keep the features' rows from falling into the same cache sets.
        shape = max(1, len(self._coder.columns)), rows.stop - rows.start + 64
        codes = np.empty(shape, self._coder.dtype)
        self._coder.encode(table, plan, rows, codes, 0)
        return codes

    def _add_trees(self, codes: Array, first: int, last: int, scores: Array, rows: slice) -> None:
        places = np.empty(_TILE_ROWS, codes.dtype), np.empty(_TILE_ROWS, np.uint32)
        _add_trees(self._trees, first, last, codes, scores, rows.start, rows.stop, *places)


@inline
def _goes_right(codes: Array, code: int, turn: int, last_left: int) -> bool:
    return codes.dtype.type(code - turn) > last_left


@inline
def _sweep(trees: _Trees, root: int, end: int, codes: Array, first: int, places: Array) -> None:
    """Move all rows down a tree together, visiting each node once."""
    narrow = places.dtype.type
    for row in range(len(places)):
        places[row] = 0
    for node in range(root, end):
        if trees.left[node]:
            own, here = codes[trees.feature[node], first:], narrow(node - root)
            left, right = narrow(trees.left[node]), narrow(trees.left[node] + 1)
            turn, last_left = trees.turn[node], trees.last_left[node]
            for row in range(len(places)):
                child = right if _goes_right(codes, own[row], turn, last_left) else left
                place = places[row]
                places[row] = child if place == here else place


@inline
def _walk(trees: _Trees, root: int, codes: Array, first: int, places: Array) -> None:
    """Move each row one level at a time, so that the rows' memory reads overlap."""
    for row in range(len(places)):
        places[row] = 0
    moving = trees.left[root]
    while moving:
        moving = 0
        for row in range(len(places)):
            node = np.uint64(root + places[row])
            left, code = trees.left[node], codes[trees.feature[node], np.uint64(first + row)]
            child = left + _goes_right(codes, code, trees.turn[node], trees.last_left[node])
            places[row] += (child - places[row]) * (left > 0)
            moving |= left


@kernel
def _add_trees(
    trees: _Trees,
    first_tree: int,
    last_tree: int,
    codes: Array,
    scores: Array,
    start: int,
    stop: int,
    near: Array,
    far: Array,
) -> None:
    for first in range(0, stop - start, _TILE_ROWS):
        size = min(_TILE_ROWS, stop - start - first)
        for tree in range(first_tree, last_tree):
            root, end = trees.starts[tree], trees.starts[tree + 1]
            own, values = scores[tree % len(scores), start + first :], trees.value[root:]
            if end - root <= _MOST_NODES_TO_SWEEP and size >= _FEWEST_ROWS_TO_SWEEP:
                # Whole vectors: the spare columns of `codes` absorb the excess.
                _sweep(trees, root, end, codes, first, near[: -(-size // 64) * 64])
                for row in range(size):
                    own[row] += values[near[row]]
            else:
                _walk(trees, root, codes, first, far[:size])
                for row in range(size):
                    own[row] += values[far[row]]
