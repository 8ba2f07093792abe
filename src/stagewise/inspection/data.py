"""A model with the rows over which it is inspected, also in the coded form of prediction."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from numbers import Integral
from typing import Any

import numpy as np

from stagewise.data.derived import Derived, Read
from stagewise.data.source import Source, find_columns
from stagewise.data.table import Table
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel


@dataclass(frozen=True)
class InspectionData:
    """Checked rows, and the rounds of a model to apply to them."""

    model: FittedModel
    n_rounds: int
    open_source: Callable[[], Source]
    """Opens the user's own table again, for the levels that `table` holds only as numbers."""
    table: Table
    weights: Array | None
    n_jobs: int | None
    offsets: Array | None = None
    rows: Array | None = None
    """The rows of the user's table, where `table` is a sample of them."""

    @cached_property
    def read(self) -> Read:
        """Gives a column of these rows as derived inputs see it."""
        read, rows = self.model.schema.reader(self.open_source()), self.rows
        return read if rows is None else cache(lambda column: read(column)[rows])

    def sampled(self, max_rows: int | None) -> "InspectionData":
        """Keep the rows that have weight, or a fixed random choice of them."""
        weights, offsets = self.weights, self.offsets
        rows = np.arange(self.table.n_rows) if weights is None else np.flatnonzero(weights)
        if max_rows is not None:
            require_count("max_rows", max_rows, 2)
            if len(rows) > max_rows:
                rows = np.sort(np.random.default_rng(0).choice(rows, max_rows, replace=False))
        return replace(
            self,
            table=self.table.select(rows),
            weights=None if weights is None else weights[rows],
            offsets=None if offsets is None else offsets[:, rows],
            rows=rows,
        )

    @property
    def n_trees(self) -> int:
        return self.model.forest.count_trees(self.n_rounds)

    def find_columns(self, features: Any) -> list[int]:
        """Return the positions of one column or several, each given by name or by position."""
        labels = self.model.schema.labels
        is_one = (
            isinstance(features, str)
            or not isinstance(features, Iterable)
            or (isinstance(features, tuple) and features in labels)
        )
        if not (found := find_columns("features", [features] if is_one else features, labels)):
            raise ValueError("features is empty. Give a column's name or position.")
        return found


def require_count(name: str, value: Any, least: int) -> None:
    """Refuse anything but a large enough integer."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")


class CodedData:
    """Relates the user's columns to the predictor's features."""

    def __init__(self, data: InspectionData) -> None:
        self.data, self.predictor = data, data.model.predictor
        self.trees, self._coder = self.predictor.trees, self.predictor.coder
        self._plan = self._coder.plan(data.table)
        self._input_columns = data.model.schema.input_columns()
        self._features = {number: feature for feature, number in enumerate(self._coder.columns)}
        self.n_features = max(1, len(self._features))

    def features_of(self, columns: Sequence[int]) -> Array:
        """Mark the features that some of the user's columns give by themselves."""
        marks = np.zeros(self.n_features, np.bool_)
        inputs = np.flatnonzero(np.isin(self._input_columns, columns)).tolist()
        marks[[self._features[number] for number in inputs if number in self._features]] = True
        return marks

    def derived_from(self, columns: Sequence[int]) -> dict[Derived, Array]:
        """Return what the trees use that is derived from any of `columns`.

        Each comes with the feature that each of its inputs is, or -1 if no tree splits that input.
        """
        found, first, wanted = {}, len(self._input_columns), set(columns)
        for derived in self.data.model.schema.derived:
            features = [self._features.get(first + part, -1) for part in range(derived.n_inputs)]
            if max(features) >= 0 and not wanted.isdisjoint(derived.columns.tolist()):
                found[derived] = np.array(features)
            first += derived.n_inputs
        return found

    def encode_rows(self, rows: slice) -> Array:
        """Return the codes of some rows, followed by spare columns."""
        return self.predictor.encode(self.data.table, self._plan, rows)

    def encode_features(self, features: Array, values: Array) -> Array:
        """Return the codes of `values`, whose shape is (len(features), n_rows)."""
        codes = self._coder.encode_entries(np.repeat(features, values.shape[1]), values.ravel())
        return codes.reshape(values.shape)

    def encode_column(self, column: int, inputs: list[Array]) -> dict[int, Array]:
        """Return the codes of a column's inputs, for those that are features."""
        numbers = np.flatnonzero(self._input_columns == column).tolist()
        codes = {}
        for number, values in zip(numbers, inputs, strict=True):
            if (feature := self._features.get(number)) is not None:
                [found] = self.encode_features(np.array([feature]), np.asarray(values)[np.newaxis])
                codes[feature] = np.where(np.ma.getmask(values), 0, found)
        return codes
