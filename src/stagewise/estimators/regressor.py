"""Gradient boosting for regression."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from stagewise.context import CUSTOM_LOSS
from stagewise.data.targets import as_columns, as_exposures, as_numbers
from stagewise.estimators.arguments import FitArguments
from stagewise.estimators.calibrating import CalibratedEstimator
from stagewise.estimators.distributed import scored_on_cluster
from stagewise.estimators.evaluating import evaluate_rows
from stagewise.estimators.keywords import predicts_rows
from stagewise.evaluation.regression import evaluate_regression
from stagewise.jit import Array
from stagewise.losses import ScoredTargets
from stagewise.losses.choosing import losses_for
from stagewise.losses.custom import Loss
from stagewise.losses.stacks import Quantiles, Stack
from stagewise.model.fitted import name_outputs
from stagewise.params.declaration import (
    borrows_parameters,
    declares_parameters,
    param,
    words,
)
from stagewise.uncertainty.difficulty import prediction_features
from stagewise.uncertainty.intervals import predict_intervals

_LOSSES = losses_for("regression")


@declares_parameters
@borrows_parameters(*_LOSSES.values())
class GradientBoostingRegressor(RegressorMixin, CalibratedEstimator):
    """Gradient-boosted trees that predict a number, or several."""

    loss: str | Loss = param(
        "squared_error",
        'The loss to minimise. "squared_loss" and "ls" are other names for "squared_error". '
        '"poisson", "gamma" and "tweedie" have a log link.',
        words(*_LOSSES),
        CUSTOM_LOSS,
    )
    if TYPE_CHECKING:  # The losses declare these, where type checkers cannot see them.
        quantile: Any = ...
        huber_delta: Any = ...
        tweedie_power: Any = ...

    _task, _losses = "regression", _LOSSES

    @predicts_rows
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

    @predicts_rows
    def predict_interval(
        self, X: Any, coverage: float = 0.9, *, offset: Any = None, exposure: Any = None
    ) -> Array:
        """Return bounds that hold a share `coverage` of new targets, and are wider where noisier.

        The shape is `(rows, 2)`, or `(rows, 2, targets)` with several targets. The share is an
        average over rows that are drawn as the held-out ones were. If those were too few to vouch
        for it, the bounds are infinite. See `calibrate`.
        """
        self._require_calibration(coverage)
        model = self._model
        table, offsets, n_rounds = self._read_rows(X, None, offset, exposure)
        scores = model.predictor.scores(table, offsets, n_rounds, self.n_jobs)
        source, features = self._open(X), prediction_features(model, self._loss, scores, offsets)
        bounds = np.empty((source.n_rows, 2, len(features)))
        for rows, calibration, widths in self._split_by_period(source):
            some = source if isinstance(rows, slice) else source.take(rows)
            bounds[rows] = predict_intervals(
                calibration, model.schema, some, features[..., rows], widths, coverage, self.n_jobs
            )
        return bounds if model.n_targets else bounds[..., 0]

    @scored_on_cluster
    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        n_trees: int | None = None,
        offset: Any = None,
        exposure: Any = None,
        by: Any = None,
    ) -> Any:
        """Measure the model on some rows: RMSE, MAE, R², its own loss, and actual against expected.

        The result prints as a table, and holds each number as an attribute. With several targets
        or quantiles those are means, and `by_output` has each one's own.
        `by` is a column's name or values. It adds `by_group`: the same for each of its levels,
        bands or periods.
        """
        given = FitArguments(X, y, sample_weight, offset, exposure)
        return evaluate_rows(self, given, n_trees, by, self._measure)

    def _measure(self, scored: FitArguments) -> Any:
        sample, offsets, exposures = self._read_sample(scored)
        outputs = name_outputs(self._model)
        return evaluate_regression(self._loss, sample, offsets, outputs, exposures)

    def _read_sample(
        self, scored: FitArguments
    ) -> tuple[ScoredTargets, Array | None, Array | None]:
        """Return the rows that have weight, with any offsets and exposures."""
        dataset, scores = self._read_labelled(scored, None)
        sample, exposures = ScoredTargets(dataset.targets, scores, dataset.given_weights), None
        if scored.exposure is not None:
            given = as_exposures(scored.exposure, dataset.source.n_rows)
            exposures = given[dataset.source_rows].astype(np.float64)
        return sample, dataset.offsets, exposures

    @scored_on_cluster
    def score(
        self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, exposure: Any = None
    ) -> float:
        """Return R², or for a list of quantiles the share of the no-skill loss that is gone.

        With an `offset` or `exposure`, both compare the model with the best constant that has it.
        """
        given = self._read_named(FitArguments(X, y, sample_weight, offset, exposure))
        sample_weight, offset, exposure = given.sample_weight, given.offset, given.exposure
        if isinstance(self._loss, Quantiles):
            report = self.evaluate(X, y, sample_weight, offset=offset, exposure=exposure)
            return 1 - report.loss / (report.baseline["loss"] or math.nan)
        if offset is not None or exposure is not None:
            report = self.evaluate(X, y, sample_weight, offset=offset, exposure=exposure)
            outputs = report.by_output.values() if self._model.n_targets else [report]
            return float(np.mean([output.r2 for output in outputs]))
        from sklearn.metrics import r2_score  # It is slow to load, and fitting has no need of it.

        return float(r2_score(y, self.predict(X), sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _read_target(
        self, given: FitArguments, n_rows: int, rows: Array | slice, classes: Array | None
    ) -> tuple[Array, None]:
        y = as_columns(given.y, n_rows)
        return as_numbers("y", y, (n_rows, *y.shape[1:2]))[rows], None

    def _to_numbers(self, scores: Array) -> Array:
        numbers = self._loss.predict(scores)
        return np.ascontiguousarray(numbers.T) if isinstance(self._loss, Stack) else numbers[0]
