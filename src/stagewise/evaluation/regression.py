"""A regressor's metrics, beside those of the best constant plus any offsets or exposures."""

import math
from typing import Any, NamedTuple

import numpy as np

from stagewise.evaluation.bands import Columns, Outcomes, measure_bands, tabulate_bands
from stagewise.evaluation.groups import Cells
from stagewise.evaluation.metrics import Evaluation, Metric, OutputsEvaluation
from stagewise.evaluation.printing import Section, count_rows, spell_amount
from stagewise.evaluation.sampling import Estimate, Sample, estimate_mean, estimate_ratio
from stagewise.jit import Array
from stagewise.losses import BaseLoss, ScoredTargets
from stagewise.losses.base import RowLoss
from stagewise.losses.labels import Labels, PartitionedLabels
from stagewise.losses.stacks import Quantiles, Stack
from stagewise.model.fitted import Outputs

_ROUNDING, _RATE_DECIMALS = 1e-14, 10


class RegressionRows(NamedTuple):
    """What the formulas take: the targets, and the model's forecast or that with no skill."""

    labels: Labels
    predictions: Array
    medians: Array
    """What absolute errors are taken from. A model's are its `predictions`."""
    no_skill_predictions: Array
    losses: Array | None
    """Each row's, unless the loss was loaded without its code."""

    @property
    def errors(self) -> Array:
        return self.labels.targets - self.predictions

    def mean(self, values: Array) -> Estimate:
        """Return the weighted mean of `values`, which has one for each row."""
        return estimate_mean(values, self.labels.weights)


def _rmse(rows: RegressionRows) -> Estimate:
    mse, influence, _ = rows.mean(rows.errors**2)
    root = math.sqrt(mse)
    return Estimate(root, influence / (2 * root) if root and influence is not None else None)


def _mae(rows: RegressionRows) -> Estimate:
    return rows.mean(np.abs(rows.labels.targets - rows.medians))


def _r2(rows: RegressionRows) -> Estimate:
    # Where the offsets are the whole target, only their rounding is left to explain.
    floor = 0.0 if rows.labels.offsets is None else _ROUNDING * np.abs(rows.labels.targets).max()
    if np.ptp(errors := rows.labels.targets - rows.no_skill_predictions) <= floor:
        return Estimate(math.nan)
    left = estimate_ratio(rows.errors**2, errors**2, rows.labels.weights)
    return left._replace(value=1 - left.value)  # The influence's sign does not matter.


def _loss(rows: RegressionRows) -> Estimate:
    return Estimate(math.nan) if rows.losses is None else rows.mean(rows.losses)


def _share_below(rows: RegressionRows) -> Estimate:
    return rows.mean(rows.labels.targets <= rows.predictions)


def _actual_to_expected(rows: RegressionRows) -> Estimate:
    if rows.labels.targets.min() < 0:
        return Estimate(math.nan)
    return estimate_ratio(rows.labels.targets, rows.predictions, rows.labels.weights)


_Metric = Metric[RegressionRows]
REGRESSION_METRICS = [
    _Metric("rmse", "RMSE", _rmse, "log", is_headline=True),
    _Metric("mae", "MAE", _mae, "log"),
    _Metric("r2", "R²", _r2, "r2", is_headline=True),
]
QUANTILE_METRICS = [
    _Metric("share_below", "Share at or below", _share_below, "logit", True, has_baseline=False),
]
"""These are printed in place of the others under the pinball loss."""
_RATIO = _Metric(
    "actual_to_expected", "Actual / expected", _actual_to_expected, "log", has_baseline=False
)


def read_outcomes(
    loss: BaseLoss, sample: ScoredTargets, offsets: Array | None, exposures: Array | None
) -> Outcomes:
    """Return one output's targets and predictions. Under a log link an offset is an exposure."""
    targets, predictions = sample.targets.astype(np.float64), loss.predict(sample.scores)[0]
    if offsets is None or not loss.link.is_log_mean:
        return Outcomes(targets, predictions, predictions, sample.weights)
    if exposures is None:
        exposures = np.exp(offsets[0].clip(-300, 300))
    # Rounding errors would otherwise part rows that have the same rate.
    log_rates = np.round(sample.scores[0] - np.log(exposures), _RATE_DECIMALS)
    return Outcomes(targets, predictions, log_rates, sample.weights, exposures)


class RegressorEvaluation(Evaluation):
    """`rmse`, `mae`, `r2` (NaN for a constant target), the model's own `loss`, and `share_below`.

    That is the share of the targets that do not pass their predictions. `baseline` maps the others
    to their values for a forecast with no skill: the best constant for the rows measured, with
    their offsets or exposures. `r2` is the share of its squared error that the model removes.
    `actual_to_expected` is the targets' total over the predictions', and `bands` has both totals
    by band of the prediction.
    """

    rmse: float
    mae: float
    r2: float
    loss: float
    share_below: float
    actual_to_expected: float
    mean_actual: float
    mean_expected: float
    bands: Columns

    def __init__(
        self,
        loss: BaseLoss,
        sample: ScoredTargets,
        offsets: Array | None,
        exposures: Array | None = None,
    ) -> None:
        self.n_rows, self.is_weighted = len(sample.targets), sample.weights is not None
        self._has_offsets, self._level = offsets is not None, loss.options().get("quantile")
        outcomes = read_outcomes(loss, sample, offsets, exposures)
        weights = None if sample.weights is None else sample.weights / sample.weights.max()
        labels, predictions = Labels(outcomes.actual, weights, offsets), outcomes.expected
        losses = no_skill_losses = None
        if loss.has_code:
            assert isinstance(loss, RowLoss)
            losses = loss.evaluate(labels.targets, sample.scores)[0]
            no_skill_losses = loss.evaluate(labels.targets, _no_skill_scores(loss, labels))[0]
        means, medians = _no_skill_mean_and_median(loss, labels)
        # A custom loss may be negative.
        scale = "log" if losses is not None and losses.min() > -_ROUNDING else "linear"
        loss_metric = _Metric("loss", loss.title, _loss, scale, is_headline=True)
        self._measure(
            [*REGRESSION_METRICS, loss_metric, *QUANTILE_METRICS, _RATIO],
            RegressionRows(labels, predictions, predictions, means, losses),
            RegressionRows(labels, means, medians, means, no_skill_losses),
            Sample(sample.weights, self.n_rows),
        )
        shown = [loss_metric] * bool(loss_metric.label)
        shown += REGRESSION_METRICS if self._level is None else QUANTILE_METRICS
        shown += [_RATIO] * (self._level is None and not math.isnan(self.actual_to_expected))
        self.measures = {metric.name: metric.label for metric in shown}
        self.bands, self.has_exposure = measure_bands(outcomes), outcomes.exposures is not None
        self.actual_interval = outcomes.actual_interval()
        self.mean_actual, self.mean_expected = (
            sum(self.bands[name]) / sum(self.bands["weight"]) for name in ("actual", "expected")
        )

    @property
    def headline(self) -> dict[str, float]:
        return {label: self.estimates[name] for name, label in self._headline_labels()}

    def key_figures(self) -> Cells:
        if self._level is not None:
            return super().key_figures()
        word = "rate" if self.has_exposure else "mean"
        cells: Cells = {f"Actual {word}": self.mean_actual, "Expected": self.mean_expected}
        if self.has_exposure:
            cells = {"Exposure": spell_amount(sum(self.bands["weight"])), **cells}
        if _RATIO.name in self.measures and self.leading == "loss":
            return cells | self._figures(_RATIO.name, "loss")
        return cells | self._figures(self.leading, "mae", "r2")

    def sections(self) -> list[Section]:
        title = f"Regression on {count_rows(self.n_rows, self.is_weighted)}"
        notes = ["The no-skill forecast is these rows' mean, or for MAE their median."]
        if self._has_offsets:
            notes = ["The no-skill forecast is the best constant with the offset or exposure."]
        if self._level is not None:
            notes = [f"A share of {self._level} should be at or below the prediction."]
        if "loss" in self.measures:
            notes.append("The no-skill loss is that of the best constant, with any known parts.")
        sections = [self._tabulate(title, notes), *self.group_sections()]
        if _RATIO.name in self.measures and len(self.bands["rows"]) > 1:
            sections.append(tabulate_bands(self.bands, self.has_exposure))
        return sections

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"bands": self.bands}


def evaluate_regression(
    loss: BaseLoss,
    sample: ScoredTargets,
    offsets: Array | None,
    outputs: Outputs,
    exposures: Array | None = None,
) -> RegressorEvaluation | OutputsEvaluation:
    """Measure the one output of `loss`, or each of its several."""
    parts = split_outputs(loss, sample, offsets)
    each = [RegressorEvaluation(*part, exposures) for part in parts]
    if not isinstance(loss, Stack):
        return each[0]
    shared = [name for name in each[0].measures if all(name in one.measures for one in each)]
    measures = {name: each[0].measures[name] for name in shared}
    return OutputsEvaluation(outputs.kind, dict(zip(outputs.names, each, strict=True)), measures)


def split_outputs(
    loss: BaseLoss, sample: ScoredTargets, offsets: Array | None
) -> list[tuple[BaseLoss, ScoredTargets, Array | None]]:
    """Return each output's own loss, rows and offsets."""
    if not isinstance(loss, Stack):
        return [(loss, sample, offsets)]
    if isinstance(loss, Quantiles):
        sample = sample._replace(scores=loss.predict(sample.scores))
    return [
        (part, loss.for_output(sample, at), None if offsets is None else offsets[at : at + 1])
        for at, part in enumerate(loss.parts)
    ]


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
