"""A regressor's metrics, beside those of the best constant plus any offsets or exposures."""

import math
from typing import NamedTuple

import numpy as np

from stagewise.evaluation.metrics import Evaluation, Metric, OutputsEvaluation
from stagewise.evaluation.printing import Section, count_rows
from stagewise.jit import Array
from stagewise.losses import BaseLoss, ScoredTargets
from stagewise.losses.labels import Labels, PartitionedLabels
from stagewise.losses.stacks import Quantiles, Stack
from stagewise.model.fitted import Outputs

_ROUNDING = 1e-14


class RegressionRows(NamedTuple):
    """What the formulas take: the targets, and the model's forecast or that with no skill."""

    labels: Labels
    predictions: Array
    medians: Array
    """What absolute errors are taken from. A model's are its `predictions`."""
    no_skill_predictions: Array
    loss: float

    def mean(self, values: Array) -> float:
        """Return the weighted mean of `values`, which has one for each row."""
        return float(np.average(values, weights=self.labels.weights))


def _mse(rows: RegressionRows) -> float:
    return rows.mean((rows.labels.targets - rows.predictions) ** 2)


def _r2(rows: RegressionRows) -> float:
    # Where the offsets are the whole target, only their rounding is left to explain.
    floor = 0.0 if rows.labels.offsets is None else _ROUNDING * np.abs(rows.labels.targets).max()
    variance = rows.mean((errors := rows.labels.targets - rows.no_skill_predictions) ** 2)
    return 1 - _mse(rows) / variance if variance and np.ptp(errors) > floor else math.nan


def _share_below(rows: RegressionRows) -> float:
    return rows.mean(rows.labels.targets <= rows.predictions)


REGRESSION_METRICS: list[Metric[RegressionRows]] = [
    Metric("rmse", "RMSE", lambda rows: math.sqrt(_mse(rows)), is_headline=True),
    Metric("mae", "MAE", lambda rows: rows.mean(np.abs(rows.labels.targets - rows.medians))),
    Metric("r2", "R²", _r2, is_headline=True),
]
QUANTILE_METRICS: list[Metric[RegressionRows]] = [
    Metric("share_below", "Share at or below", _share_below, is_headline=True, has_baseline=False),
]
"""These are printed in place of the others under the pinball loss."""


class RegressorEvaluation(Evaluation):
    """`rmse`, `mae`, `r2` (NaN for a constant target), the model's own `loss`, and `share_below`.

    That is the share of the targets that do not pass their predictions. `baseline` maps the others
    to their values for a forecast with no skill: the best constant for the rows measured, with
    their offsets or exposures. `r2` is the share of its squared error that the model removes.
    """

    rmse: float
    mae: float
    r2: float
    loss: float
    share_below: float

    def __init__(self, loss: BaseLoss, sample: ScoredTargets, offsets: Array | None) -> None:
        self.n_rows, self.is_weighted = len(sample.targets), sample.weights is not None
        self._has_offsets, self._level = offsets is not None, loss.options().get("quantile")
        weights = None if sample.weights is None else sample.weights / sample.weights.max()
        labels = Labels(sample.targets.astype(np.float64), weights, offsets)
        mean_loss = no_skill_loss = math.nan
        if loss.has_code:
            objective = loss.bind(sample.targets, weights)
            mean_loss = objective.evaluate(sample.scores)[0]
            no_skill_loss = objective.evaluate(_no_skill_scores(loss, labels))[0]
        predictions = loss.predict(sample.scores)[0]
        means, medians = _no_skill_mean_and_median(loss, labels)
        loss_metric = Metric[RegressionRows]("loss", loss.title, lambda rows: rows.loss, True)
        self._measure(
            [*REGRESSION_METRICS, loss_metric, *QUANTILE_METRICS],
            RegressionRows(labels, predictions, predictions, means, mean_loss),
            RegressionRows(labels, means, medians, means, no_skill_loss),
        )
        others = REGRESSION_METRICS if self._level is None else QUANTILE_METRICS
        shown = [loss_metric, *others] if loss_metric.label else others
        self.measures = {metric.name: metric.label for metric in shown}

    @property
    def headline(self) -> dict[str, float]:
        return {self.measures[name]: value for name, value in super().headline.items()}

    def sections(self) -> list[Section]:
        title = f"Regression on {count_rows(self.n_rows, self.is_weighted)}"
        notes = ["The no-skill forecast is these rows' mean, or for MAE their median."]
        if self._has_offsets:
            notes = ["The no-skill forecast is the best constant with the offset or exposure."]
        if self._level is not None:
            notes = [f"A share of {self._level} should be at or below the prediction."]
        if "loss" in self.measures:
            notes.append("The no-skill loss is that of the best constant, with any known parts.")
        return [self._tabulate(title, notes)]


def evaluate_regression(
    loss: BaseLoss, sample: ScoredTargets, offsets: Array | None, outputs: Outputs
) -> RegressorEvaluation | OutputsEvaluation:
    """Measure the one output of `loss`, or each of its several."""
    if not isinstance(loss, Stack):
        return RegressorEvaluation(loss, sample, offsets)
    if isinstance(loss, Quantiles):
        sample = sample._replace(scores=loss.predict(sample.scores))
    by_output = {}
    for at, (name, part) in enumerate(zip(outputs.names, loss.parts, strict=True)):
        known = None if offsets is None else offsets[[at]]
        by_output[name] = RegressorEvaluation(part, loss.for_output(sample, at), known)
    return OutputsEvaluation(outputs.kind, by_output, by_output[outputs.names[0]].measures)


def _no_skill_scores(loss: BaseLoss, rows: Labels) -> Array:
    """Return the intercept of `loss` for `rows` plus any offsets, of shape (n_outputs, n_rows)."""
    labels = PartitionedLabels.of(rows.targets, rows.weights, rows.offsets)
    return rows.scores(loss.intercept(labels))


def _no_skill_mean_and_median(loss: BaseLoss, rows: Labels) -> tuple[Array, Array]:
    """Return the forecasts that squared and absolute errors are compared with.

    Each has shape (n_rows,), or is one number if `rows` has no offsets. The first adds up to the
    targets' total, and the second has the least absolute error.
    """
    targets, weights, offsets = rows
    if offsets is None:
        return np.average(targets, weights=weights), _median(targets, weights)
    if loss.has_custom_inverse:  # Only the loss knows how a constant acts under its link.
        forecast = loss.predict(_no_skill_scores(loss, rows))[0]
        return forecast, forecast
    if not loss.link.is_log_mean:
        rest = targets - offsets[0]
        return offsets[0] + np.average(rest, weights=weights), offsets[0] + _median(rest, weights)
    exposures = np.exp(np.maximum(offsets[0] - offsets.max(), -300))
    rate = np.average(targets, weights=weights) / np.average(exposures, weights=weights)
    median = _median(targets / exposures, exposures if weights is None else exposures * weights)
    return rate * exposures, median * exposures


def _median(values: Array, weights: Array | None) -> Array:
    return np.asarray(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
