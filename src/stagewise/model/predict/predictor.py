"""Adds up a forest's trees for the rows of a table.

A block of rows is first coded against the thresholds that the model uses. A *feature* is an input
that some tree splits, and codes are laid out as `(features, rows)`.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import cache, cached_property

import numpy as np

from stagewise.data.bin_mapper import BinMapper, ReadPlan
from stagewise.data.table import DenseTable, Table
from stagewise.jit import Array
from stagewise.jit.vectors import aligned_zeros
from stagewise.model.forest import Forest
from stagewise.model.predict.bit_vector import MOST_TWIGS, Sweep, new_room, plan_sweep, sweep_trees
from stagewise.model.predict.coded_forest import code_forest
from stagewise.model.predict.row_sets import TILE_ROWS
from stagewise.model.predict.single_rows import RowScorer
from stagewise.model.predict.walking import WALKERS, walk_trees
from stagewise.threads import Threads, blocks, usable_threads

_BLOCK_BYTES, _BLOCK_STEPS = 2**19, 2**24
_LEAST_BLOCK_ROWS, _MOST_BLOCK_ROWS, _MOST_SPARSE_BLOCKS_KEPT = 512, 2**14, 200
_PARALLEL_FROM_STEPS = 2**20

Adder = Callable[[Array, Array, Array, tuple[int, int]], None]
"""Takes trees, codes, scores, and the start and stop of the rows that the codes are of.

It adds the trees to those rows' scores. Unless shared, they come in sets of one an output.
"""


def starting_scores(intercept: Array, n_rows: int, offsets: Array | None) -> Array:
    """Return the scores before any tree, in the shape `(outputs, rows)`."""
    scores = np.repeat(intercept[:, np.newaxis], n_rows, axis=1)
    if offsets is not None:
        scores += offsets
    return scores


class Predictor:
    """A forest, prepared for prediction."""

    def __init__(self, forest: Forest) -> None:
        self._intercept, self.n_rounds = forest.intercept.copy(), forest.n_rounds
        used = np.flatnonzero(np.bincount(forest.column + 1)[1:])
        self.coder = BinMapper(used.tolist(), [forest.thresholds[column] for column in used])
        self.trees = code_forest(forest, used, self.coder.dtype)
        self._round_starts = forest.round_starts.tolist()
        self._numbers = np.arange(self._round_starts[-1], dtype=np.int64)
        self._most_twigs = int(np.diff(self.trees.twig_starts).max())

    def scores(
        self, table: Table, offsets: Array | None, n_rounds: int, n_jobs: int | None
    ) -> Array:
        """Return the raw scores after some rounds, in the shape `(outputs, rows)`."""
        scores = starting_scores(self._intercept, table.n_rows, offsets)
        chosen, plan = self._numbers[: self._round_starts[n_rounds]], self.coder.plan(table)
        adder_of = cache(lambda worker: self.new_adder())

        def predict(rows: slice, worker: int) -> None:
            codes = self.encode(table, plan, rows)
            adder_of(worker)(chosen, codes, scores, (rows.start, rows.stop))

        is_small = table.n_rows * (len(chosen) + len(self.coder.columns)) < _PARALLEL_FROM_STEPS
        with Threads(1 if is_small else usable_threads(n_jobs)) as threads:
            threads.map(predict, self._blocks(table, plan, len(chosen), threads.size))
        return scores

    def staged_scores(self, table: Table, offsets: Array | None, n_rounds: int) -> Iterator[Array]:
        """Yield the raw scores after each round."""
        scores = starting_scores(self._intercept, table.n_rows, offsets)
        plan, add = self.coder.plan(table), self.new_adder()
        parts = self._blocks(table, plan, 1, 1)
        # A sparse table's codes are dense, and may be too many to keep between rounds.
        keeps = isinstance(table, DenseTable) or len(parts) <= _MOST_SPARSE_BLOCKS_KEPT
        kept = [self.encode(table, plan, rows) if keeps else None for rows in parts]
        for first, last in itertools.pairwise(self._round_starts[: n_rounds + 1]):
            for rows, codes in zip(parts, kept, strict=True):
                own = self.encode(table, plan, rows) if codes is None else codes
                add(self._numbers[first:last], own, scores, (rows.start, rows.stop))
            yield scores.copy()

    def score_rows(self, inputs: Array, n_rounds: int) -> Array:
        """Return the raw scores of a few rows of a new float64 matrix, if `coder` takes floats."""
        return self._row_scorer.score(inputs, self._round_starts[n_rounds])

    @cached_property
    def _row_scorer(self) -> RowScorer:
        return RowScorer(self.trees, self.coder, self._intercept)

    @cached_property
    def _sweep(self) -> Sweep:
        return plan_sweep(self.trees)

    def new_adder(self) -> Adder:
        """Return a function for one thread, which has its working memory."""
        if self._most_twigs > MOST_TWIGS:
            places = np.empty(WALKERS, np.uint32)
            trees = self.trees._replace(
                values=self.trees.values.reshape(len(self.trees.values), -1)
            )
            return lambda chosen, codes, scores, rows: walk_trees(
                trees, chosen, codes, scores, rows, places
            )
        room = new_room(self.trees, self._sweep, self._most_twigs)
        return lambda chosen, codes, scores, rows: sweep_trees(
            self.trees, self._sweep, chosen, codes, scores, rows, room
        )

    def new_codes(self, n_rows: int) -> Array:
        """Return room for the codes of some rows, which kernels may read a tile beyond."""
        # An odd count of cache lines keeps the features from falling into the same cache sets.
        width = ((n_rows + TILE_ROWS + 63) // 64 | 1) * 64
        size = max(1, len(self.coder.columns)) * width
        return aligned_zeros(size, self.coder.dtype).reshape(-1, width)

    def encode(self, table: Table, plan: ReadPlan, rows: slice) -> Array:
        """Return the codes of some rows."""
        codes = self.new_codes(rows.stop - rows.start)
        if self.coder.columns:
            self.coder.encode(table, plan, rows, codes, 0)
        return codes

    def _blocks(self, table: Table, plan: ReadPlan, n_trees: int, n_threads: int) -> list[slice]:
        # Columns that are copied one at a time need longer blocks to repay each call.
        by_memory = _BLOCK_BYTES * len(plan) // (len(self.coder.columns) + 1)
        most = max(
            min(by_memory, _BLOCK_STEPS // (n_trees + 1), _MOST_BLOCK_ROWS), _LEAST_BLOCK_ROWS
        )
        n_blocks = -(-table.n_rows // (most * n_threads)) * n_threads
        return blocks(table.n_rows, -(-table.n_rows // (n_blocks * TILE_ROWS)) * TILE_ROWS)
