"""Gradient boosting for regression."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from stagewise.data.targets import as_columns, as_numbers
from stagewise.params.limits import MAX_TARGETS
from stagewise.estimators.arguments import Given
from stagewise.estimators.intervals import IntervalEstimator
from stagewise.estimators.lazy import lazy_for_dask, scores_where_they_lie
from stagewise.estimators.target import CUSTOM_LOSS
from stagewise.evaluation.regression import evaluate_regression
from stagewise.jit import Array
from stagewise.losses import BaseLoss, Sample
from stagewise.losses.choosing import REGRESSION_LOSSES, regression_loss
from stagewise.losses.custom import Loss
from stagewise.losses.stacks import Quantiles, Stack
from stagewise.model.outputs import name_outputs
from stagewise.params.declaration import (
    AUTO,
    Kind,
    between,
    declares_parameters,
    number,
    param,
    words,
)

_LEVEL = between(0, 1)


def _are_levels(value: Any) -> bool:
    is_list = isinstance(value, list | tuple | np.ndarray) and np.ndim(value) == 1
    return (
        is_list
        and all(map(_LEVEL.accepts, value))
        and 0 < len(set(value)) == len(value) <= MAX_TARGETS
    )


@declares_parameters
class GradientBoostingRegressor(RegressorMixin, IntervalEstimator):
    """Gradient-boosted trees that predict a number, or several."""

    loss: str | Loss = param(
        "squared_error",
        'The loss to minimise. "squared_loss" and "ls" are other names for "squared_error". '
        '"poisson", "gamma" and "tweedie" have a log link.',
        words(*REGRESSION_LOSSES),
        CUSTOM_LOSS,
    )
    quantile: Any = param(
        0.5,
        'The level that loss="quantile" predicts. A list gives columns that never cross.',
        _LEVEL,
        Kind(f"a list of up to {MAX_TARGETS:,} different ones", _are_levels),
    )
    huber_delta: float | str = param(
        "auto",
        'The error beyond which loss="huber" grows linearly. "auto" is the median distance of y '
        "from its median.",
        number(allow_zero=False),
        AUTO,
    )
    tweedie_power: float = param(
        1.5,
        'The power of the mean that the variance follows under loss="tweedie". Near 1 it is like '
        '"poisson", and near 2 like "gamma".',
        between(1, 2),
    )

    _task, _losses = "regression", REGRESSION_LOSSES

    @lazy_for_dask
    def predict(
        self, X: Any, *, n_trees: int | None = None, offset: Any = None, exposure: Any = None
    ) -> Array:
        """Predict each row, from the first `n_trees` rounds if that is given.

        With several targets, or a list of quantiles, the result has a column for each.
        """
        return self._to_numbers(self._scores(X, n_trees, offset, exposure))

    def staged_predict(
        self, X: Any, *, n_trees: int | None = None, offset: Any = None, exposure: Any = None
    ) -> Iterator[Array]:
        """Yield what `predict` gives after each round."""
        return map(self._to_numbers, self._staged_scores(X, n_trees, offset, exposure))

    @scores_where_they_lie
    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        n_trees: int | None = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> Any:
        """Measure the model on some rows: RMSE, MAE, R² and its own loss.

        The result prints as a table, and holds each number as an attribute. With several targets
        or quantiles those are means, and `by_output` has each one's own.
        """
        given = Given(X, y, sample_weight, offset, exposure)
        examples, scores = self._read_labelled(given, n_trees)
        sample = Sample(examples.targets, scores, examples.given_weights)
        return evaluate_regression(self._loss, sample, examples.offsets, name_outputs(self._model))

    @scores_where_they_lie
    def score(
        self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, exposure: Any = None
    ) -> float:
        """Return R², or for a list of quantiles the share of the no-skill loss that is gone."""
        if isinstance(getattr(self, "_loss", None), Quantiles):
            report = self.evaluate(X, y, sample_weight, offset=offset, exposure=exposure)
            return 1 - report.loss / (report.baseline["loss"] or math.nan)
        from sklearn.metrics import r2_score  # It is slow to load, and fitting has no need of it.

        predictions = self.predict(X, offset=offset, exposure=exposure)
        return float(r2_score(y, predictions, sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _read_target(
        self, given: Given, n_rows: int, rows: Array | slice, classes: Array | None
    ) -> tuple[Array, None]:
        y = as_columns(given.y, n_rows)
        return as_numbers("y", y, (n_rows, *y.shape[1:2]))[rows], None

    def _make_loss(
        self, loss: Any, options: Mapping[str, Any], n_classes: int, n_targets: int
    ) -> BaseLoss:
        return regression_loss(loss, options, n_targets)

    def _to_numbers(self, scores: Array) -> Array:
        numbers = self._loss.predict(scores)
        return np.ascontiguousarray(numbers.T) if isinstance(self._loss, Stack) else numbers[0]
