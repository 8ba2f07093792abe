"""A model's trees and rows in the coded form that prediction uses."""

from collections.abc import Sequence

import numpy as np

from stagewise.data.derived import Derived
from stagewise.inspection.study import Study
from stagewise.jit import Array


class CodedStudy:
    """Relates the user's columns to the predictor's features."""

    def __init__(self, study: Study) -> None:
        self.study, self.predictor = study, study.model.predictor
        self.trees, self._coder = self.predictor.trees, self.predictor.coder
        self._plan = self._coder.plan(study.table)
        self._input_columns = study.model.schema.input_columns()
        self._features = {own: feature for feature, own in enumerate(self._coder.columns)}
        self.n_features = max(1, len(self._features))

    def features_of(self, columns: Sequence[int]) -> Array:
        """Mark the features that some of the user's columns give by themselves."""
        marks = np.zeros(self.n_features, np.bool_)
        inputs = np.flatnonzero(np.isin(self._input_columns, columns)).tolist()
        marks[[self._features[own] for own in inputs if own in self._features]] = True
        return marks

    def derived_from(self, columns: Sequence[int]) -> dict[Derived, Array]:
        """Return what the trees use that is derived from any of `columns`.

        Each comes with the feature that each of its inputs is, or -1 if no tree splits that input.
        """
        found, first, wanted = {}, len(self._input_columns), set(columns)
        for derived in self.study.model.schema.derived:
            features = [self._features.get(first + part, -1) for part in range(derived.n_inputs)]
            if max(features) >= 0 and not wanted.isdisjoint(derived.columns.tolist()):
                found[derived] = np.array(features)
            first += derived.n_inputs
        return found

    def encode_rows(self, rows: slice) -> Array:
        """Return the codes of some rows, followed by spare columns."""
        return self.predictor.encode(self.study.table, self._plan, rows)

    def encode_feature(self, feature: int, values: Array) -> Array:
        """Return the codes of one feature's values."""
        codes = self._coder.encode_entries(np.full(len(values), feature), np.asarray(values))
        return np.where(values.mask, 0, codes) if isinstance(values, np.ma.MaskedArray) else codes

    def encode_features(self, features: Array, values: Array) -> Array:
        """Return the codes of `values`, whose shape is (len(features), n_rows)."""
        codes = self._coder.encode_entries(np.repeat(features, values.shape[1]), values.ravel())
        return codes.reshape(values.shape)

    def encode_column(self, column: int, inputs: list[Array]) -> dict[int, Array]:
        """Return the codes of a column's inputs, for those that are features."""
        numbers = np.flatnonzero(self._input_columns == column).tolist()
        return {
            self._features[number]: self.encode_feature(self._features[number], values)
            for number, values in zip(numbers, inputs, strict=True)
            if number in self._features
        }
