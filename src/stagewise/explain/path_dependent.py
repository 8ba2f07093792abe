"""Path-dependent TreeSHAP: unknown features follow the training weights of each split.

`tree_shap` computes a value for each feature group, a block of rows at a time. A `ColumnMap` then
divides each group's value among the user's columns, in fixed shares.
"""

import itertools
import math
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from stagewise.data.schema import Schema
from stagewise.data.table import Table
from stagewise.explain.split_paths import SplitPaths, list_split_paths
from stagewise.explain.tree_shap import (
    Quadrature,
    ShapBlock,
    add_tree_shap,
    allocate_buffers,
    buffer_shapes,
    choose_quadrature,
)
from stagewise.jit import Array, kernel
from stagewise.jit.vectors import LANES, aligned_zeros
from stagewise.model.forest import Forest
from stagewise.model.predict.predictor import Predictor
from stagewise.threads import Threads, blocks, usable_threads

_FEWEST_ROWS_IN_LANES = 3
_CHUNK_LANES, _MOST_BLOCK_LANES = 64, 2048
_BUFFER_BYTES, _BLOCK_BYTES = 2**23, 2**22
# A step is one split at one point for one output and row, and takes about a cycle.
_BLOCK_STEPS, _CALL_STEPS, _PARALLEL_FROM_STEPS = 2**23, 2**26, 2**21


class ColumnMap(NamedTuple):
    """A linear map from the kernel's slots to the cells of one row's result."""

    shape: tuple[int, ...]
    pair_slots: Array
    steps: list[Any]
    """Sparse matrices to apply in turn."""
    cells: Array
    """The cell of each row of the last step. All other cells are zero."""

    @property
    def n_slots(self) -> int:
        return self.steps[0].shape[1]


def map_values(shares: Any) -> ColumnMap:
    """Return the map for SHAP values. `shares` has shape (n_groups, n_columns)."""
    entries = shares.tocoo()
    step, cells = _gather(entries.data, entries.col, entries.row, shares.shape[0])
    return ColumnMap((shares.shape[1],), np.empty((0, 0), np.int32), [step], cells)


def map_interactions(shares: Any, splits: SplitPaths) -> ColumnMap:
    """Return the map for interactions: to the groups' matrix `M`, then to `shares' M shares`."""
    n_groups, n_columns = shares.shape
    slots, groups = np.zeros((n_groups, n_groups), np.int32), np.arange(n_groups)
    _mark_pairs(splits.records, np.empty(splits.records["level"].max(initial=0), np.int64), slots)
    firsts, seconds = np.nonzero(slots)
    pairs = np.arange(n_groups, n_slots := n_groups + len(firsts))
    slots[firsts, seconds] = slots[seconds, firsts] = pairs

    # Each side of the diagonal gets half of a pair's sum. The diagonal keeps the rest of a value.
    amounts = np.repeat([1, 0.5, -0.5, -0.5], [n_groups, *[len(pairs)] * 3])
    places = np.hstack([groups, pairs, firsts, seconds]), np.hstack([groups, *[pairs] * 3])
    halving = sparse.csr_array((amounts, places), (n_slots, n_slots))

    down = shares[np.hstack([groups, firsts, seconds])].tocoo()
    across = shares[np.hstack([groups, seconds, firsts])[down.row]].tocoo()
    step, cells = _gather(
        down.data[across.row] * across.data,
        down.col[across.row].astype(np.int64) * n_columns + across.col,
        np.hstack([groups, pairs, pairs])[down.row[across.row]],
        n_slots,
    )
    return ColumnMap((n_columns, n_columns), slots, [halving, step], cells)


def _gather(amounts: Array, cells: Array, slots: Array, n_slots: int) -> tuple[Any, Array]:
    """Return a matrix with a row for each distinct entry of `cells`, and those entries."""
    distinct, rows = np.unique(cells, return_inverse=True)
    return sparse.csr_array((amounts, (rows, slots)), (len(distinct), n_slots)), distinct


@kernel
def _mark_pairs(records: Array, path: Array, marks: Array) -> None:
    """Set `marks`, above the diagonal, for the groups that meet on some path."""
    for at in range(len(records)):
        depth, group = records[at].level - 1, records[at].group
        path[depth] = group
        for above in range(depth):
            if path[above] != group:
                marks[min(group, path[above]), max(group, path[above])] = 1


class PathDependent:
    """A model, prepared for TreeSHAP. Results have the rows first and the outputs last."""

    def __init__(self, schema: Schema, forest: Forest, predictor: Predictor) -> None:
        self._forest, self._predictor = forest, predictor
        groups, self._shares = group_features(schema, np.array(predictor.coder.columns, np.intp))
        self._splits = splits = list_split_paths(forest, predictor.trees, groups)
        self._value_map = map_values(self._shares)
        self._depth = int(splits.records["level"].max(initial=0))
        self._batch_rules = choose_quadrature(splits.max_groups, rows_in_lanes=True)
        self._row_rules = choose_quadrature(splits.max_groups, rows_in_lanes=False)
        steps = np.diff(splits.starts) * self._batch_rules.sizes // LANES * splits.values.shape[1]
        self._steps_before = np.cumsum(np.append(0, steps))

    def values(self, table: Table, n_rounds: int, n_jobs: int | None) -> Array:
        """Return each column's SHAP value."""
        return self._explain(table, self._value_map, n_rounds, n_jobs)

    def interactions(self, table: Table, n_rounds: int, n_jobs: int | None) -> Array:
        """Return each pair of columns' SHAP interaction value."""
        return self._explain(table, self._interaction_map, n_rounds, n_jobs)

    @cached_property
    def _interaction_map(self) -> ColumnMap:
        return map_interactions(self._shares, self._splits)

    def _explain(
        self, table: Table, mapping: ColumnMap, n_rounds: int, n_jobs: int | None
    ) -> Array:
        n_trees, n_outputs = self._forest.count_trees(n_rounds), self._forest.n_outputs
        result = np.zeros((table.n_rows, math.prod(mapping.shape), n_outputs))
        if row_steps := int(self._steps_before[n_trees]):
            in_lanes = table.n_rows >= _FEWEST_ROWS_IN_LANES
            rules, lanes_a_row = (self._batch_rules, 1) if in_lanes else (self._row_rules, LANES)
            block_lanes = min(self._size_block(mapping, row_steps), table.n_rows * lanes_a_row)
            shapes = self._size_buffers(rules, block_lanes)
            calls = self._divide_trees(n_trees, block_lanes)
            plan = self._predictor.coder.plan(table)

            def explain(rows: slice, worker: int) -> None:
                n_rows, buffers = rows.stop - rows.start, allocate_buffers(shapes)
                codes = self._predictor.encode(table, plan, rows)[:, :n_rows]
                block = _new_block(codes.repeat(lanes_a_row, axis=1), mapping, n_outputs)
                for first, last in calls:
                    threads.raise_if_stopped()
                    add_tree_shap(self._splits, rules, first, last, block, buffers)
                sums = block.sums[..., : block.n_lanes]
                if not in_lanes:
                    sums = sums.reshape(-1, LANES).sum(axis=1)
                sums = sums.reshape(mapping.n_slots, -1)
                for step in mapping.steps:
                    sums = step @ sums
                result[rows, mapping.cells] = sums.reshape(-1, n_outputs, n_rows).transpose(2, 0, 1)

            row_blocks = blocks(table.n_rows, block_lanes // lanes_a_row)
            is_small = len(row_blocks) == 1 or table.n_rows * row_steps < _PARALLEL_FROM_STEPS
            with Threads(1 if is_small else usable_threads(n_jobs)) as threads:
                threads.map(explain, row_blocks)
        return result.reshape(table.n_rows, *mapping.shape, n_outputs)

    def _size_block(self, mapping: ColumnMap, row_steps: int) -> int:
        """Return the lanes of a block: enough to repay its calls, as far as memory allows."""
        n_sums = max(mapping.n_slots, len(mapping.cells)) * self._forest.n_outputs
        by_memory = _BLOCK_BYTES // (8 * n_sums + 4 * len(self._predictor.coder.columns))
        lanes = min(max(_BLOCK_STEPS // row_steps, _CHUNK_LANES), by_memory, _MOST_BLOCK_LANES)
        return max(LANES, lanes - lanes % (_CHUNK_LANES if lanes > _CHUNK_LANES else LANES))

    def _size_buffers(self, rules: Quadrature, block_lanes: int) -> list[tuple[int, int]]:
        """Return the buffers' shapes for the widest chunks that memory allows."""
        n_points, n_outputs = int(rules.sizes.max()), self._splits.values.shape[1]
        shapes = partial(buffer_shapes, self._depth, n_points, n_outputs)
        vector_bytes = 8 * sum(map(math.prod, shapes(width=LANES)))
        n_vectors = min(-(-min(block_lanes, _CHUNK_LANES) // LANES), _BUFFER_BYTES // vector_bytes)
        return shapes(width=LANES * max(1, n_vectors))

    def _divide_trees(self, n_trees: int, block_lanes: int) -> list[tuple[int, int]]:
        """Return ranges of trees, short enough that Ctrl-C is handled promptly between them."""
        marks = np.arange(0, self._steps_before[n_trees], _CALL_STEPS // max(block_lanes, LANES))
        return list(itertools.pairwise([*self._steps_before.searchsorted(marks).tolist(), n_trees]))


def _new_block(codes: Array, mapping: ColumnMap, n_outputs: int) -> ShapBlock:
    n_features, n_lanes = codes.shape
    # An odd count of cache lines keeps the slots from falling into the same cache sets.
    width = (-(-n_lanes // LANES) | 1) * LANES
    padded = np.zeros((n_features, width), np.uint32)
    padded[:, :n_lanes] = codes
    sums = aligned_zeros(mapping.n_slots * n_outputs * width, np.float64)
    return ShapBlock(padded, sums.reshape(-1, n_outputs, width), n_lanes, mapping.pair_slots)


def group_features(schema: Schema, used: Array) -> tuple[Array, Any]:
    """Return the group of each `used` input, and sparse shares of shape (n_groups, n_columns).

    All inputs made from one column form one group. An input made from several is a group by itself.
    """
    input_groups, shares = schema.input_columns().tolist(), [sparse.eye_array(schema.n_columns)]
    for derived in schema.derived:
        for _ in range(derived.n_inputs):
            if len(derived.columns) == 1:
                input_groups.append(derived.columns[0])
                continue
            input_groups.append(schema.n_columns + len(shares) - 1)
            cells = np.zeros_like(derived.columns), derived.columns
            shares.append(sparse.coo_array((derived.shares, cells), (1, schema.n_columns)))
    used_groups, groups = np.unique(np.array(input_groups)[used], return_inverse=True)
    return groups, sparse.csr_array(sparse.vstack(shares))[used_groups]
