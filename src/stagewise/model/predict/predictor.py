"""Computes a forest's raw scores for the rows of a table.

Each block of rows is binned against the thresholds that the forest uses, into codes of shape
(n_features, n_rows). `bit_vector` then adds up the trees, or `traversal` if they are huge.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property

import numpy as np

from stagewise.data.bin_mapper import BinMapper, ReadPlan
from stagewise.data.table import DenseTable, Table
from stagewise.jit import Array
from stagewise.jit.vectors import aligned_zeros
from stagewise.model.forest import Forest, starting_scores
from stagewise.model.predict.bit_vector import (
    MAX_SUBTREES,
    BitVectorPlan,
    add_by_bit_vectors,
    allocate_buffers,
    plan_bit_vectors,
)
from stagewise.model.predict.bitmap_index import CHUNK_ROWS
from stagewise.model.predict.coded_forest import code_forest
from stagewise.model.predict.traversal import TRAVERSAL_ROWS, RowScorer, add_by_traversal
from stagewise.threads import Threads, blocks, usable_threads

_BLOCK_BYTES, _BLOCK_STEPS = 2**19, 2**24
_LEAST_BLOCK_ROWS, _MOST_BLOCK_ROWS, _MOST_SPARSE_BLOCKS_KEPT = 512, 2**14, 200
_PARALLEL_FROM_STEPS = 2**20

Adder = Callable[[Array, Array, Array, tuple[int, int]], None]
"""`add(tree_ids, codes, scores, (start, stop))` adds trees to `scores[:, start:stop]`.

`codes` begins at row `start`. Without vector leaves, `tree_ids` cycles through the outputs.
"""


class Predictor:
    """A forest, prepared for prediction."""

    def __init__(self, forest: Forest) -> None:
        self._intercept, self.n_rounds = forest.intercept.copy(), forest.n_rounds
        used = np.flatnonzero(np.bincount(forest.column + 1)[1:])
        self.coder = BinMapper(used.tolist(), [forest.thresholds[column] for column in used])
        self.trees = code_forest(forest, used, self.coder.dtype)
        self._round_starts = forest.round_starts.tolist()
        self._tree_ids = np.arange(self._round_starts[-1], dtype=np.int64)
        self._max_subtrees = int(np.diff(self.trees.subtree_starts).max())

    def scores(
        self, table: Table, offsets: Array | None, n_rounds: int, n_jobs: int | None
    ) -> Array:
        """Return the raw scores after `n_rounds` rounds, of shape (n_outputs, n_rows)."""
        scores = starting_scores(self._intercept, table.n_rows, offsets)
        tree_ids, plan = self._tree_ids[: self._round_starts[n_rounds]], self.coder.plan(table)
        adder_of = cache(lambda worker: self.new_adder())

        def predict(rows: slice, worker: int) -> None:
            codes = self.encode(table, plan, rows)
            adder_of(worker)(tree_ids, codes, scores, (rows.start, rows.stop))

        is_small = table.n_rows * (len(tree_ids) + len(self.coder.columns)) < _PARALLEL_FROM_STEPS
        with Threads(1 if is_small else usable_threads(n_jobs)) as threads:
            threads.map(predict, self._blocks(table, plan, len(tree_ids), threads.size))
        return scores

    def score_blocks(
        self,
        blocks: Iterable[tuple[slice, Table]],
        n_rows: int,
        offsets: Array | None,
        n_rounds: int,
        n_jobs: int | None,
    ) -> Array:
        """Do as `scores` does for `n_rows`, whose `blocks` need not be in memory together."""
        scores = np.empty((len(self._intercept), n_rows))
        for rows, table in blocks:
            if table.n_rows == n_rows:
                return self.scores(table, offsets, n_rounds, n_jobs)
            some_offsets = None if offsets is None else offsets[:, rows]
            scores[:, rows] = self.scores(table, some_offsets, n_rounds, n_jobs)
            del table  # Or two blocks would be held while the next is read.
        return scores

    def staged_scores(self, table: Table, offsets: Array | None, n_rounds: int) -> Iterator[Array]:
        """Yield the raw scores after each of the first `n_rounds` rounds."""
        scores = starting_scores(self._intercept, table.n_rows, offsets)
        plan, add = self.coder.plan(table), self.new_adder()
        row_blocks = self._blocks(table, plan, 1, 1)
        # A sparse table's codes are dense, and may be too many to keep between rounds.
        keeps = isinstance(table, DenseTable) or len(row_blocks) <= _MOST_SPARSE_BLOCKS_KEPT
        kept = [self.encode(table, plan, rows) if keeps else None for rows in row_blocks]
        for first, last in itertools.pairwise(self._round_starts[: n_rounds + 1]):
            for rows, cached in zip(row_blocks, kept, strict=True):
                codes = self.encode(table, plan, rows) if cached is None else cached
                add(self._tree_ids[first:last], codes, scores, (rows.start, rows.stop))
            yield scores.copy()

    def score_rows(self, inputs: Array, n_rounds: int) -> Array:
        """Return the raw scores of a few rows, as `RowScorer.score` does. Needs `float_search`."""
        return self._row_scorer.score(inputs, self._round_starts[n_rounds])

    @cached_property
    def _row_scorer(self) -> RowScorer:
        return RowScorer(self.trees, self.coder, self._intercept)

    @cached_property
    def _bit_vector_plan(self) -> BitVectorPlan:
        return plan_bit_vectors(self.trees)

    def new_adder(self) -> Adder:
        """Return an `Adder` for one thread. It holds that thread's working memory."""
        if self._max_subtrees > MAX_SUBTREES:
            positions = np.empty(TRAVERSAL_ROWS, np.uint32)
            values = self.trees.values.reshape(len(self.trees.values), -1)
            trees = self.trees._replace(values=values)
            return lambda tree_ids, codes, scores, rows: add_by_traversal(
                trees, tree_ids, codes, scores, rows, positions
            )
        buffers = allocate_buffers(self.trees, self._bit_vector_plan, self._max_subtrees)
        return lambda tree_ids, codes, scores, rows: add_by_bit_vectors(
            self.trees, self._bit_vector_plan, tree_ids, codes, scores, rows, buffers
        )

    def new_codes(self, n_rows: int) -> Array:
        """Allocate codes for `n_rows` rows, padded because kernels read whole chunks."""
        # An odd count of cache lines keeps the features from falling into the same cache sets.
        width = ((n_rows + CHUNK_ROWS + 63) // 64 | 1) * 64
        size = max(1, len(self.coder.columns)) * width
        return aligned_zeros(size, self.coder.dtype).reshape(-1, width)

    def encode(self, table: Table, plan: ReadPlan, rows: slice) -> Array:
        """Return the padded codes of `rows` of `table`. `plan` is from `coder.plan(table)`."""
        codes = self.new_codes(rows.stop - rows.start)
        if self.coder.columns:
            self.coder.encode(table, plan, rows, codes, 0)
        return codes

    def _blocks(self, table: Table, plan: ReadPlan, n_trees: int, n_threads: int) -> list[slice]:
        # Columns that are copied one at a time need longer blocks to repay each call.
        by_memory = _BLOCK_BYTES * len(plan) // (len(self.coder.columns) + 1)
        by_work = _BLOCK_STEPS // (n_trees + 1)
        most = max(min(by_memory, by_work, _MOST_BLOCK_ROWS), _LEAST_BLOCK_ROWS)
        n_blocks = -(-table.n_rows // (most * n_threads)) * n_threads
        step = CHUNK_ROWS if n_blocks > n_threads else 1  # A block each must be of equal size.
        return blocks(table.n_rows, -(-table.n_rows // (n_blocks * step)) * step)
