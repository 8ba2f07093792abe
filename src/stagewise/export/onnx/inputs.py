"""The graph's inputs: their names and types, and how each marks a missing value."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from stagewise.data.columns import IgnoredColumn, LevelColumn, TemporalColumn
from stagewise.export.onnx.graph import ROWS, TEXT, Graph, Operand, Tensor, unused_name
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel

_DOUBLE = np.dtype(np.float64)
# The least int64 is also how NumPy stores NaT.
_MISSING_INTEGERS = {np.dtype(np.int64): -(2**63), np.dtype(np.uint64): 2**64 - 1}


class Given(NamedTuple):
    """One of the user's columns, in the shape `(rows, 1)`."""

    values: Tensor
    kind: np.dtype
    missing: int | None
    """The integer that stands for a missing value, if one does."""


class Inputs:
    """One matrix for a model that was fitted on an array, and otherwise an input a column."""

    def __init__(self, graph: Graph, model: FittedModel) -> None:
        self._graph, schema = graph, model.schema
        known = sorted(set(range(schema.n_columns)) - schema.columns_of(IgnoredColumn).keys())
        known = known or [0]  # Even a model that ignores everything has to count the rows.
        # After a warm start on wider integers, the first array's type would no longer do.
        wide = {own.dtype.name for own in model.forest.thresholds if len(own)} - {"float64"}
        self._array_type = schema.array_type if wide <= {schema.array_type} else None
        self._kinds = {at: np.dtype(self._array_type or _choose_type(model, at)) for at in known}
        self._tensors: dict[int, Tensor] = {}
        self.matrix: Tensor | None = None
        self.matrix_type = self._kinds[known[0]]
        if schema.names is None and len({*self._kinds.values()}) == 1:
            self.matrix = graph.add_input("X", self.matrix_type, [ROWS, schema.n_columns])
        else:
            for at, name in _name_inputs({at: schema.labels[at] for at in self._kinds}).items():
                self._tensors[at] = graph.add_input(name, self._kinds[at], [ROWS, 1])
        self._offset = self._exposure = None
        if model.needs_offset:
            self._offset = graph.add_input("offset", _DOUBLE, [ROWS, model.forest.n_outputs])
        if model.needs_exposure:
            self._exposure = graph.add_input("exposure", _DOUBLE, [ROWS, 1])
        levels = {level for column in schema.special.values() for level in column.levels}
        texts = {level for level in levels if isinstance(level, str)}
        self.missing_text = unused_name("<NA>", texts) if "" in texts else ""
        """A spelling of a missing value that is no column's level."""

    def column(self, position: int) -> Given:
        """Return a column as it was passed."""
        if self.matrix and position not in self._tensors:
            self._tensors[position] = self._graph.apply("Gather", self.matrix, [position], axis=1)
        kind = self._kinds[position]
        # An array of integers has no missing values, so none of its numbers is set aside.
        missing = None if self._array_type else _MISSING_INTEGERS.get(kind)
        return Given(self._tensors[position], kind, missing)

    def count_rows(self) -> Tensor:
        """Return the number of rows, as a vector of one entry."""
        return self._graph.apply("Shape", self.matrix or next(iter(self._tensors.values())), end=1)

    def add_offsets(self, intercept: Array) -> Operand:
        """Return the raw scores before any tree."""
        graph = self._graph
        scores: Operand = intercept
        if self._offset:
            scores = graph.apply("Add", scores, self._offset)
        if self._exposure:
            scores = graph.apply("Add", scores, graph.apply("Log", self._exposure))
        return scores


def _name_inputs(labels: dict[int, Hashable]) -> dict[int, str]:
    """Keep every name that ONNX can, and give the other columns names that those do not have."""
    kept = {at: label for at, label in labels.items() if isinstance(label, str) and label}
    taken = set(kept.values())
    return {
        at: kept.get(at) or unused_name(str(label) or f"x{at}", taken)
        for at, label in labels.items()
    }


def _choose_type(model: FittedModel, position: int) -> np.dtype:
    column, thresholds = model.schema.column(position), model.forest.thresholds[position]
    if isinstance(column, TemporalColumn):
        return np.dtype(np.int64)
    if isinstance(column, LevelColumn):
        return _choose_level_type(model.schema.labels[position], column)
    return thresholds.dtype if len(thresholds) else _DOUBLE


def _choose_level_type(name: Hashable, column: LevelColumn) -> np.dtype:
    if "text" in column.families:
        return TEXT
    numbers = [level for level in column.levels if not isinstance(level, str)]
    if all(isinstance(level, int) for level in numbers) and max(map(abs, numbers)) >= 2**53:
        for kind, missing in _MISSING_INTEGERS.items():
            limits = np.iinfo(kind)
            if all(limits.min <= level <= limits.max and level != missing for level in numbers):
                return kind
    if inexact := [level for level in numbers if float(level) != level]:
        raise ValueError(
            f"No ONNX type holds all the levels of column {name!r}, such as {inexact[0]}, and a "
            "missing value too. Make the column text, and fit again."
        )
    return _DOUBLE
