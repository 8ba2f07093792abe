"""Scores hybrid rows, which take some of the user's columns from one row and the rest from another.

Interventional Shapley values and permutation importance are both made of such scores. Hybrids are
assembled from codes, and only a derived input whose columns come from both rows is recomputed.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from stagewise.data.bin_mapper import BinMapper
from stagewise.data.derived import Derived, DerivedBatch, Read
from stagewise.data.schema import Schema
from stagewise.data.source import Source
from stagewise.data.table import Table
from stagewise.jit import Array
from stagewise.model.forest import Forest
from stagewise.model.predict.predictor import Predictor

_BLOCK_HYBRIDS, _BLOCK_CODES = 2**14, 2**22


class CodedRows(NamedTuple):
    """Rows, as the trees and the derived inputs read them. The rows are on the last axes."""

    codes: Array
    """Shape (n_features, ...)."""
    values: Array
    """Shape (len(HybridScorer.combined_columns), ...)."""

    @property
    def n_rows(self) -> int:
        return self.codes.shape[1]

    def take(self, *index: Any) -> "CodedRows":
        """Apply the NumPy `index` to the axes of the rows."""
        where = (slice(None), *index)
        return CodedRows(self.codes[where], self.values[where])


class DerivedGroup:
    """The features that are derived from one set of columns, such as their sum and their ratio."""

    def __init__(self, coder: BinMapper, origins: Sequence[tuple[int, Derived, int]]) -> None:
        """`origins` gives each feature's number, its `Derived`, and which of those inputs it is."""
        derived = list(dict.fromkeys(origin for _, origin, _ in origins))
        counts = itertools.accumulate([0, *(origin.n_inputs for origin in derived)])
        starts = dict(zip(derived, counts, strict=False))
        self._coder, self._batch = coder, DerivedBatch(derived)
        self._inputs = [starts[origin] + part for _, origin, part in origins]
        self.columns = self._batch.columns
        self.features = np.array([feature for feature, _, _ in origins])

    def encode(self, read: Read) -> Array:
        """Return codes of shape (n_features, ...), where `read(column)` has shape (...)."""
        inputs = self._batch.inputs(read)[self._inputs]
        features = self.features.repeat(inputs[0].size)
        return self._coder.encode_entries(features, inputs.ravel()).reshape(inputs.shape)


class HybridScorer:
    """Relates a predictor's features, the inputs that its trees split, to the user's columns."""

    def __init__(self, schema: Schema, forest: Forest, predictor: Predictor) -> None:
        self.schema, self.forest, self.predictor = schema, forest, predictor
        self._set_size = 1 if forest.shares_trees else forest.n_outputs
        origins, groups = schema.input_origins(), defaultdict(list)
        self.feature_columns: list[list[int]] = []
        for feature, position in enumerate(predictor.coder.columns):
            origin, part = origins[position]
            columns = sorted(origin.columns.tolist()) if isinstance(origin, Derived) else [origin]
            self.feature_columns.append(columns)
            if isinstance(origin, Derived):
                groups[tuple(columns)].append((feature, origin, part))
        self.groups = [DerivedGroup(predictor.coder, group) for group in groups.values()]
        self.combined = [group for group in self.groups if len(group.columns) > 1]
        self.combined_columns = sorted({at for group in self.combined for at in group.columns})
        self._first_columns = np.array([columns[0] for columns in self.feature_columns], np.intp)
        self.block_size = min(_BLOCK_HYBRIDS, _BLOCK_CODES // (len(self.feature_columns) + 1) + 1)
        """How many hybrid rows to score in one call."""

    def encode(self, table: Table, source: Source) -> CodedRows:
        """Encode the rows whose inputs are `table` and whose original columns are `source`."""
        plan, n_rows = self.predictor.coder.plan(table), table.n_rows
        codes = self.predictor.encode(table, plan, slice(0, n_rows))
        read = self.schema.reader(source)
        values = np.array([read(column) for column in self.combined_columns])
        return CodedRows(codes[: len(self.feature_columns), :n_rows], values.reshape(-1, n_rows))

    def trees_of(self, features: Array) -> Array:
        """Return the trees that split a feature in the mask `features`, one for every output."""
        sets = np.flatnonzero(self._usage @ features)
        return (sets[:, np.newaxis] * self._set_size + np.arange(self._set_size)).ravel()

    def features_in(self, trees: Array) -> Array:
        """Return a mask of the features that `trees` split."""
        chosen = np.zeros(self._usage.shape[0], np.bool_)
        chosen[trees // self._set_size] = True
        return self._usage_by_feature @ chosen

    def features_of(self, columns: Array) -> Array:
        """Return a mask of the features that depend on any of `columns`."""
        chosen = np.zeros(self.schema.n_columns, np.bool_)
        chosen[columns] = True
        return self._dependence @ chosen

    def columns_of(self, features: Array) -> Array:
        """Return, ascending, the columns that the features in the mask `features` depend on."""
        return np.flatnonzero(self._dependence.T @ features)

    def score(self, trees: Array, rows: CodedRows, others: CodedRows, known: Array) -> Array:
        """Return the sum of `trees` for hybrid rows, of shape (n_outputs, n_hybrids, n_rows).

        `known` has shape (n_columns, n_hybrids), and marks the columns that each hybrid takes from
        `rows`. It takes the rest from `others`, whose last axes broadcast to (n_hybrids, n_rows).
        """
        shape, needed = (known.shape[1], rows.n_rows), self.features_in(trees)
        size = shape[0] * shape[1]
        padded = self.predictor.new_codes(size)
        codes = padded[:, :size].reshape(-1, *shape)  # A view, since it only splits the last axis.
        codes[np.flatnonzero(needed)] = np.where(
            known[self._first_columns[needed], :, np.newaxis],
            rows.codes[needed, np.newaxis],
            others.codes[needed],
        )
        other_values = np.broadcast_to(others.values, (len(others.values), *shape))
        for group in self.combined:
            sides = known[group.columns]
            mixed = np.flatnonzero((sides != sides[0]).any(axis=0))
            if not len(mixed) or not needed[group.features].any():
                continue

            def read(column: int, mixed: Array = mixed) -> Array:
                place, is_known = self.combined_columns.index(column), known[column, mixed]
                values = other_values[place, mixed]
                values[is_known] = rows.values[place]
                return values

            codes[group.features[:, np.newaxis], mixed] = group.encode(read)
        scores = np.zeros((self.forest.n_outputs, size))
        self.predictor.new_adder()(trees, padded, scores, (0, size))
        return scores.reshape(-1, *shape)

    def score_rows(self, trees: Array, rows: CodedRows) -> Array:
        """Return the sum of `trees` for the unmixed `rows`, of shape (n_outputs, n_rows)."""
        known = np.ones((self.schema.n_columns, 1), np.bool_)
        return self.score(trees, rows, rows.take(np.newaxis), known)[:, 0]

    @cached_property
    def _usage(self) -> Any:
        """Sparse mask of the features split by each group of one tree for every output."""
        trees = self.predictor.trees
        starts = np.searchsorted(trees.splits, trees.starts[:: self._set_size])
        return _sparse_mask(trees.feature[trees.splits], starts, len(self.feature_columns))

    @cached_property
    def _usage_by_feature(self) -> Any:
        return self._usage.T

    @cached_property
    def _dependence(self) -> Any:
        """Sparse mask of shape (n_features, n_columns): what each feature is made from."""
        columns = [column for columns in self.feature_columns for column in columns]
        starts = np.cumsum([0, *map(len, self.feature_columns)])
        return _sparse_mask(np.array(columns, np.intp), starts, self.schema.n_columns)


def _sparse_mask(indices: Array, starts: Array, width: int) -> Any:
    marks = np.ones(len(indices), np.bool_)
    return sparse.csr_array((marks, indices, starts), (len(starts) - 1, width))
