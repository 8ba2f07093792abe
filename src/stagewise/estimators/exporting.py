"""The methods that restate a model for other engines."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stagewise.estimators.distributed import lazy_for_dask
from stagewise.estimators.fitted import FittedEstimator
from stagewise.export.plan import Plan
from stagewise.files import FilePath, replacing
from stagewise.losses.decisions import find_cut
from stagewise.losses.links import Link, SurvivalLink


class ExportingEstimator(FittedEstimator):
    """An estimator whose model can run without Python."""

    def to_onnx(self, path: FilePath, *, n_trees: int | None = None) -> None:
        """Write the model to an ONNX file, atomically. It needs the `onnx` extra."""
        from stagewise.export.onnx import write_onnx

        content = write_onnx(self._plan_export(n_trees))
        with replacing(path) as stream:
            stream.write(content)

    def to_sql(
        self,
        table: str,
        dialect: str = "duckdb",
        *,
        n_trees: int | None = None,
        keep: str | Sequence[str] = (),
        offset: str | Sequence[str] | None = None,
        exposure: str | None = None,
    ) -> str:
        """Return a `SELECT` over a table or view, whose last column is the prediction.

        `dialect` is "duckdb", "postgresql" or "sqlite". `keep` names columns to put first in the
        result, such as a key. `offset` and `exposure` name the columns that hold those, and
        default to any that `fit` was given by name.
        """
        from stagewise.export.sql import write_sql

        return write_sql(self._plan_export(n_trees), table, dialect, keep, offset, exposure)

    def to_lightgbm(self, path: FilePath, *, n_trees: int | None = None) -> None:
        """Write a LightGBM text model, atomically. LightGBM is not needed.

        On `tree_inputs(X)` it gives the same raw scores, less any offset and exposure. Its
        objective has the model's link, if LightGBM has that link.
        """
        from stagewise.export.lightgbm import write_lightgbm

        n_rounds = self._count_rounds(n_trees)
        is_code = self._model.settings.get("own_link")  # The raw scores can still be exported.
        plan = Plan(self._model, n_rounds, Link(), 0, 0) if is_code else self._plan_export(n_rounds)
        with replacing(path) as stream:
            stream.writelines(part.encode() for part in write_lightgbm(plan))

    @lazy_for_dask
    def tree_inputs(self, X: Any) -> Any:
        """Return the float64 matrix that the trees of `to_lightgbm` read. It is sparse if `X` is.

        It begins with a column for each of those of the fit: a number as it is, a category as its
        level's number, and a time in microseconds. Any calendar parts, target encodings, measures
        of text and derived inputs follow.
        """
        from stagewise.export.lightgbm.features import read_features

        self._count_rounds(None)
        return read_features(self._model, self._open(X))

    def _plan_export(self, n_trees: int | None) -> Plan:
        n_rounds, model, link = self._count_rounds(n_trees), self._model, self._loss.link
        at_zero = self._to_numbers(np.zeros((self.forest_.n_outputs, 1))).item(0)
        if model.settings.get("own_link"):
            raise ValueError(
                f"{model.settings['loss']}.inverse_link is Python code, which no export can hold."
            )
        shift = float(np.log(at_zero)) if isinstance(link, SurvivalLink) else 0.0
        return Plan(model, n_rounds, link, shift, find_cut(self._loss, model.threshold))
