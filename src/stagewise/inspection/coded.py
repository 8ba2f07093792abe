"""A model's trees and rows in the coded form that prediction uses.

A *feature* is an input that some tree splits. Codes are laid out as `(features, rows)`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stagewise.inspection.study import Study
from stagewise.jit import Array

Trees = Any
"""The predictor's named tuple of arrays."""


class CodedStudy:
    """The one place where inspection reaches into the predictor."""

    def __init__(self, study: Study) -> None:
        self.study, self._predictor = study, study.model.predictor
        self.trees: Trees = self._predictor._trees
        self._coder = self._predictor._coder
        self._plan = self._coder.plan(study.table)
        self._input_columns = study.model.schema.input_columns()
        self.n_features = max(1, len(self._coder.columns))

    def features_of(self, columns: Sequence[int]) -> Array:
        """Mark the features that come from some of the user's columns."""
        chosen = np.zeros(self.study.model.schema.n_columns, np.bool_)
        chosen[columns] = True
        marks = np.zeros(self.n_features, np.bool_)
        marks[: len(self._coder.columns)] = chosen[self._input_columns[self._coder.columns]]
        return marks

    def encode_rows(self, rows: slice) -> Array:
        """Return the codes of some rows, followed by 64 spare columns."""
        return self._predictor._encode(self.study.table, self._plan, rows)

    def encode_column(self, column: int, inputs: list[Array]) -> dict[int, Array]:
        """Return the codes of a column's inputs, for those that are features."""
        features = {own: feature for feature, own in enumerate(self._coder.columns)}
        found, numbers = {}, np.flatnonzero(self._input_columns == column).tolist()
        for number, values in zip(numbers, inputs, strict=True):
            if number in features:
                same = np.full(len(values), features[number])
                codes = self._coder.encode_entries(same, np.asarray(values))
                found[features[number]] = np.where(np.ma.getmaskarray(values), 0, codes)
        return found

    def new_codes(self, n_rows: int) -> Array:
        """Return room for the codes of some rows, with the same spare columns."""
        return np.zeros((self.n_features, n_rows + 64), self._coder.dtype)
