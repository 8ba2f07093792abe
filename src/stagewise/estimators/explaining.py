"""SHAP values.

`explain` is imported when it is first needed, so that fitting and predicting never wait for it.
"""

from typing import TYPE_CHECKING, Any

from stagewise.estimators.fitted import FittedEstimator
from stagewise.estimators.lazy import lazy_for_dask
from stagewise.jit import Array

if TYPE_CHECKING:
    from stagewise.explain.explainer import Explainer


class ExplainingEstimator(FittedEstimator):
    """An estimator that can divide each prediction among the columns."""

    @property
    def expected_value_(self) -> float | Array:
        """The baseline of `shap_values`: the mean raw score in training, less any offset."""
        return self.expected_value()

    def expected_value(self, n_trees: int | None = None) -> float | Array:
        """Return the baseline of the first `n_trees` rounds: a number, or one for each output."""
        from stagewise.explain.baseline import expected_values

        n_rounds = self._count_rounds(n_trees)
        values = expected_values(self._model, n_rounds)
        return values if len(values) > 1 else float(values[0])

    @lazy_for_dask
    def predict_raw(
        self, X: Any, *, n_trees: int | None = None, offset: Any = None, exposure: Any = None
    ) -> Array:
        """Return the raw scores that SHAP values add up to: one a row, or a column an output.

        They include any offset and the log of any exposure. They come before the link, and before
        a list of quantiles is sorted.
        """
        return _drop_single_output(self._scores(X, n_trees, offset, exposure).T)

    @lazy_for_dask
    def shap_values(self, X: Any, *, n_trees: int | None = None) -> Array:
        """Return each column's exact part in each row's raw score, by path-dependent TreeSHAP.

        The shape is `(rows, columns)`, with a last axis if there are several outputs. A row's
        values, `expected_value_`, any offset and the log of any exposure add up to `predict_raw`.
        With `n_trees`, the baseline is `expected_value(n_trees)`.
        """
        n_rounds, table = self._count_rounds(n_trees), self.schema_.read(self._open(X))
        return _drop_single_output(self._explainer().values(table, n_rounds, self.n_jobs))

    @lazy_for_dask
    def shap_interaction_values(self, X: Any, *, n_trees: int | None = None) -> Array:
        """Divide each SHAP value into a main effect and its interactions with the other columns.

        The shape is `(rows, columns, columns)`, with a last axis if there are several outputs.
        Each row's matrix is symmetric, has the main effects on its diagonal, and sums along either
        side to `shap_values`. A result above 4 GiB is refused.
        """
        n_rounds, table = self._count_rounds(n_trees), self.schema_.read(self._open(X))
        return _drop_single_output(self._explainer().interactions(table, n_rounds, self.n_jobs))

    def _explainer(self) -> "Explainer":
        from stagewise.explain.explainer import find_explainer

        return find_explainer(self._model)


def _drop_single_output(values: Array) -> Array:
    return values if values.shape[-1] > 1 else values[..., 0]
