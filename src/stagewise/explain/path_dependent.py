"""Runs path-dependent TreeSHAP on the rows of a table, a block at a time."""

import itertools
import math
from functools import cached_property

import numpy as np

from stagewise.data.schema import Schema
from stagewise.data.table import Table
from stagewise.explain.credit import Credit, credit_columns, credit_pairs
from stagewise.explain.players import find_players
from stagewise.explain.quadrature import Rules, choose_rules
from stagewise.explain.slopes import Block, add_trees, new_room, room_shapes
from stagewise.explain.splits import list_splits
from stagewise.jit import Array
from stagewise.jit.vectors import LANES, aligned_zeros
from stagewise.model.forest import Forest
from stagewise.model.predict.predictor import Predictor
from stagewise.threads import Threads, blocks, usable_threads

_FEWEST_ROWS_IN_LANES = 3
_TILE_LANES, _MOST_BLOCK_LANES = 64, 2048
_ROOM_BYTES, _BLOCK_BYTES = 2**23, 2**22
# A step is one split at one point for one output and row, and takes about a cycle.
_BLOCK_STEPS, _CALL_STEPS, _PARALLEL_FROM_STEPS = 2**23, 2**26, 2**21


class PathDependent:
    """A model, prepared for TreeSHAP. Results have the rows first and the outputs last.

    An input made from several columns is a player, whose value goes to them in fixed shares.
    """

    def __init__(self, schema: Schema, forest: Forest, predictor: Predictor) -> None:
        self._forest, self._predictor = forest, predictor
        used = np.array(self._predictor.coder.columns, np.intp)
        players, self._shares = find_players(schema, used)
        self._splits = splits = list_splits(forest, used, players)
        self._columns = credit_columns(self._shares)
        self._depth = int(splits.records["level"].max(initial=0))
        self._batch_rules = choose_rules(splits.most_players, rows_in_lanes=True)
        self._row_rules = choose_rules(splits.most_players, rows_in_lanes=False)
        steps = np.diff(splits.starts) * self._batch_rules.sizes // LANES * splits.values.shape[1]
        self._steps_before = np.cumsum(np.append(0, steps))

    def values(self, table: Table, n_rounds: int, n_jobs: int | None) -> Array:
        """Return each column's SHAP value."""
        return self._explain(table, self._columns, n_rounds, n_jobs)

    def interactions(self, table: Table, n_rounds: int, n_jobs: int | None) -> Array:
        """Return each pair of columns' SHAP interaction value."""
        return self._explain(table, self._pairs, n_rounds, n_jobs)

    @cached_property
    def _pairs(self) -> Credit:
        return credit_pairs(self._shares, self._splits)

    def _explain(self, table: Table, credit: Credit, n_rounds: int, n_jobs: int | None) -> Array:
        n_trees, n_outputs = self._forest.count_trees(n_rounds), self._forest.n_outputs
        result = np.zeros((table.n_rows, math.prod(credit.shape), n_outputs))
        if row_steps := int(self._steps_before[n_trees]):
            in_lanes = table.n_rows >= _FEWEST_ROWS_IN_LANES
            rules, lanes_a_row = (self._batch_rules, 1) if in_lanes else (self._row_rules, LANES)
            block_lanes = min(self._fit_block(credit, row_steps), table.n_rows * lanes_a_row)
            shapes = self._fit_room(rules, block_lanes)
            calls = self._divide_trees(n_trees, block_lanes)
            plan = self._predictor.coder.plan(table)

            def explain(rows: slice, worker: int) -> None:
                n_rows, room = rows.stop - rows.start, new_room(shapes)
                codes = self._predictor.encode(table, plan, rows)[:, :n_rows]
                block = _new_block(codes.repeat(lanes_a_row, axis=1), credit, n_outputs)
                for first, last in calls:
                    threads.raise_if_stopped()
                    add_trees(self._splits, rules, first, last, block, room)
                sums = block.sums[..., : block.n_lanes]
                if not in_lanes:
                    sums = sums.reshape(-1, LANES).sum(axis=1)
                sums = sums.reshape(credit.n_slots, -1)
                for step in credit.steps:
                    sums = step @ sums
                result[rows, credit.cells] = sums.reshape(-1, n_outputs, n_rows).transpose(2, 0, 1)

            parts = blocks(table.n_rows, block_lanes // lanes_a_row)
            is_small = len(parts) == 1 or table.n_rows * row_steps < _PARALLEL_FROM_STEPS
            with Threads(1 if is_small else usable_threads(n_jobs)) as threads:
                threads.map(explain, parts)
        return result.reshape(table.n_rows, *credit.shape, n_outputs)

    def _fit_block(self, credit: Credit, row_steps: int) -> int:
        """Return the lanes of a block: enough to repay its calls, as far as memory allows."""
        n_sums = max(credit.n_slots, len(credit.cells)) * self._forest.n_outputs
        by_memory = _BLOCK_BYTES // (8 * n_sums + 4 * len(self._predictor.coder.columns))
        lanes = min(max(_BLOCK_STEPS // row_steps, _TILE_LANES), by_memory, _MOST_BLOCK_LANES)
        return max(LANES, lanes - lanes % (_TILE_LANES if lanes > _TILE_LANES else LANES))

    def _fit_room(self, rules: Rules, block_lanes: int) -> list[tuple[int, int]]:
        """Return the shapes of a room with the widest tiles that memory allows."""
        sizes = self._depth, int(rules.sizes.max()), self._splits.values.shape[1]
        vector_bytes = 8 * sum(map(math.prod, room_shapes(*sizes, LANES)))
        n_vectors = min(-(-min(block_lanes, _TILE_LANES) // LANES), _ROOM_BYTES // vector_bytes)
        return room_shapes(*sizes, LANES * max(1, n_vectors))

    def _divide_trees(self, n_trees: int, block_lanes: int) -> list[tuple[int, int]]:
        """Return runs of trees that are short enough for Ctrl-C to be heard between them."""
        marks = np.arange(0, self._steps_before[n_trees], _CALL_STEPS // max(block_lanes, LANES))
        return list(itertools.pairwise([*self._steps_before.searchsorted(marks).tolist(), n_trees]))


def _new_block(codes: Array, credit: Credit, n_outputs: int) -> Block:
    n_features, n_lanes = codes.shape
    # An odd count of cache lines keeps the slots from falling into the same cache sets.
    width = (-(-n_lanes // LANES) | 1) * LANES
    padded = np.zeros((n_features, width), np.uint32)
    padded[:, :n_lanes] = codes
    sums = aligned_zeros(credit.n_slots * n_outputs * width, np.float64)
    return Block(padded, sums.reshape(-1, n_outputs, width), n_lanes, credit.pair_slots)
