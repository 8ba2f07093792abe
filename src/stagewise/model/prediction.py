"""Adds up a forest's trees for the rows of a table.

A block of rows is first coded against the thresholds that the model uses. A small tree is then
applied to the whole block, one vector comparison a node; a large one is walked a level at a time.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stagewise.data.coding import Coder, Plan
from stagewise.data.table import DenseTable, Table
from stagewise.jit import Array, inline, kernel
from stagewise.jit.vectors import LANES, load, store
from stagewise.model.forest import Forest
from stagewise.threads import Threads, blocks, usable_threads

_TILE_ROWS = 512
_MOST_NODES_TO_SWEEP = 256
_FEWEST_ROWS_TO_SWEEP = 24
_BLOCK_BYTES, _BLOCK_STEPS = 2**19, 2**24
_MOST_BLOCK_ROWS, _MOST_SPARSE_BLOCKS_KEPT = 2**14, 200
_PARALLEL_FROM_STEPS = 2**20


class _Trees(NamedTuple):
    starts: Array
    left: Array
    feature: Array
    turn: Array
    """1 where missing values go right: taking it from a code wraps code 0 around to the top."""
    last_left: Array
    left_levels: Array
    value: Array


def starting_scores(intercept: Array, n_rows: int, offsets: Array | None) -> Array:
    """Return the scores before any tree, in the shape `(outputs, rows)`."""
    scores = np.repeat(intercept[:, np.newaxis], n_rows, axis=1)
    if offsets is not None:
        scores += offsets
    return scores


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
        starts, left, levels = forest.tree_starts.copy(), forest.left.copy(), forest.left_levels.copy()
        value = forest.value.reshape(len(left), -1)
        padding = -value.shape[1] % LANES if forest.shares_trees else 0
        value = np.pad(value, [(0, 0), (0, padding)])
        self._trees = _Trees(starts, left, feature, turn, last_left, levels, value)
        self._round_starts = forest.round_starts.tolist()

    def scores(
        self, table: Table, offsets: Array | None, n_rounds: int, n_jobs: int | None
    ) -> Array:
        """Return the raw scores after some rounds, in the shape `(outputs, rows)`."""
        scores, n_trees = (
            starting_scores(self._intercept, table.n_rows, offsets),
            self._round_starts[n_rounds],
        )
        plan = self._coder.plan(table)

        def predict(rows: slice, worker: int) -> None:
            self._add_trees(self._encode(table, plan, rows), 0, n_trees, scores, rows)

        is_small = table.n_rows * (n_trees + len(self._coder.columns)) < _PARALLEL_FROM_STEPS
        with Threads(1 if is_small else usable_threads(n_jobs)) as threads:
            threads.map(predict, self._blocks(table, plan, n_trees, threads.size))
        return scores

    def staged_scores(self, table: Table, offsets: Array | None, n_rounds: int) -> Iterator[Array]:
        """Yield the raw scores after each round."""
        scores, plan = (
            starting_scores(self._intercept, table.n_rows, offsets),
            self._coder.plan(table),
        )
        parts = self._blocks(table, plan, 1, 1)
        # A sparse table's codes are dense, and may be too many to keep between rounds.
        keeps = isinstance(table, DenseTable) or len(parts) <= _MOST_SPARSE_BLOCKS_KEPT
        kept = [self._encode(table, plan, rows) if keeps else None for rows in parts]
        for first, last in itertools.pairwise(self._round_starts[: n_rounds + 1]):
            for rows, codes in zip(parts, kept, strict=True):
                own = self._encode(table, plan, rows) if codes is None else codes
                self._add_trees(own, first, last, scores, rows)
            yield scores.copy()

    def _blocks(self, table: Table, plan: Plan, n_trees: int, n_threads: int) -> list[slice]:
        # Frames are coded a column at a time, so they need longer blocks to repay each call.
        by_memory = _BLOCK_BYTES * len(plan) // (len(self._coder.columns) + 1)
        size = max(min(by_memory, _BLOCK_STEPS // (n_trees + 1), _MOST_BLOCK_ROWS), _TILE_ROWS)
        return blocks(table.n_rows, min(size, -(-table.n_rows // n_threads)))

    def _encode(self, table: Table, plan: Plan, rows: slice) -> Array:
        # The spare columns keep the features' rows from falling into the same cache sets.
        shape = max(1, len(self._coder.columns)), rows.stop - rows.start + 64
        codes = np.empty(shape, self._coder.dtype)
        if self._coder.columns:
            self._coder.encode(table, plan, rows, codes, 0)
        return codes

    def _add_trees(self, codes: Array, first: int, last: int, scores: Array, rows: slice) -> None:
        places = np.empty(_TILE_ROWS, codes.dtype), np.empty(_TILE_ROWS, np.uint32)
        sums = np.empty((_TILE_ROWS, self._trees.value.shape[1]))
        _add_trees(self._trees, first, last, codes, scores, rows.start, rows.stop, *places, sums)


@inline
def _goes_right(codes: Array, code: int, turn: int, last_left: int) -> bool:
    return codes.dtype.type(code - turn) > last_left


@inline
def _has_level(levels: int, code: int) -> bool:
    return np.uint32(levels >> (code & 31)) & 1 != 0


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
            levels = trees.left_levels[node]
            for row in range(len(places) if levels else 0):
                child, place = left if _has_level(levels, own[row]) else right, places[row]
                places[row] = child if place == here else place
            for row in range(0 if levels else len(places)):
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
            levels = trees.left_levels[node]
            by_value = _goes_right(codes, code, trees.turn[node], trees.last_left[node])
            right = (by_value & (levels == 0)) | ((levels != 0) & ~_has_level(levels, code))
            places[row] += (left + right - places[row]) * (left > 0)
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
    sums: Array,
) -> None:
    for first in range(0, stop - start, _TILE_ROWS):
        size = min(_TILE_ROWS, stop - start - first)
        tile, shared = scores[:, start + first : start + first + size], sums.shape[1] > 1
        for output in range(len(scores) if shared else 0):
            for row in range(size):
                sums[row, output] = tile[output, row]
        for tree in range(first_tree, last_tree):
            root, end = trees.starts[tree], trees.starts[tree + 1]
            own, values = scores[tree % len(scores), start + first :], trees.value[root:]
            if end - root <= _MOST_NODES_TO_SWEEP and size >= _FEWEST_ROWS_TO_SWEEP:
                # Whole vectors: the spare columns of `codes` absorb the excess.
                _sweep(trees, root, end, codes, first, near[: -(-size // 64) * 64])
                _add_leaves(near[:size], values, own, sums)
            else:
                _walk(trees, root, codes, first, far[:size])
                _add_leaves(far[:size], values, own, sums)
        for output in range(len(scores) if shared else 0):
            for row in range(size):
                tile[output, row] = sums[row, output]


@inline
def _add_leaves(places: Array, values: Array, scores: Array, sums: Array) -> None:
    """Add each row's leaf to its score, or to its row of `sums` if leaves hold several values."""
    width, flat = sums.shape[1], values.flat
    for row in range(len(places) if width == 1 else 0):
        scores[row] += flat[places[row]]
    for part in range(0, width if width > 1 else 0, LANES):
        for row in range(len(places)):
            at = row * width + part
            store(sums, at, load(sums, at) + load(values, places[row] * width + part))
