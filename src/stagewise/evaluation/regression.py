"""Measures a regressor's errors."""

import math
from typing import Any

import numpy as np

from stagewise.evaluation.no_skill import no_skill_mean_and_median, no_skill_scores
from stagewise.evaluation.printing import Report, Section, count_rows
from stagewise.evaluation.several import OutputsEvaluation
from stagewise.jit import Array
from stagewise.losses import BaseLoss, ScoredTargets
from stagewise.losses.labels import Labels
from stagewise.losses.stacks import Quantiles, Stack
from stagewise.model.fitted import Outputs

_ERRORS = {"rmse": "RMSE", "mae": "MAE", "r2": "R²"}
_ROUNDING = 1e-14


class RegressorEvaluation(Report):
    """`rmse`, `mae`, `r2` (NaN for a constant target), the model's own `loss`, and `share_below`.

    That is the share of the targets that do not pass their predictions. `baseline` maps the others
    to their values for a forecast with no skill: the best constant for the rows measured, with
    their offsets or exposures. `r2` is the share of its squared error that the model removes.
    """

    def __init__(self, loss: BaseLoss, sample: ScoredTargets, offsets: Array | None) -> None:
        targets, predictions = sample.targets.astype(np.float64), loss.predict(sample.scores)[0]
        self.n_rows, self.is_weighted = len(targets), sample.weights is not None
        self._has_offsets = offsets is not None
        weights = None if sample.weights is None else sample.weights / sample.weights.max()

        def mean(values: Array) -> float:
            return float(np.average(values, weights=weights))

        rows = Labels(targets, weights, offsets)
        mean_forecast, median_forecast = no_skill_mean_and_median(loss, rows)
        errors = targets - predictions
        squares, variance = mean(errors**2), mean((targets - mean_forecast) ** 2)
        # Where the offsets are the whole target, only their rounding is left to explain.
        floor = _ROUNDING * np.abs(targets).max() if self._has_offsets else 0.0
        varies = np.ptp(targets - mean_forecast) > floor
        self.rmse, self.mae = math.sqrt(squares), mean(np.abs(errors))
        self.r2 = 1 - squares / variance if varies and variance else math.nan
        self.share_below = mean(targets <= predictions)
        self.loss, best_constant = _own_losses(loss, sample._replace(weights=weights), offsets)
        self.baseline = {
            "rmse": math.sqrt(variance),
            "mae": mean(np.abs(targets - median_forecast)),
            "r2": 0.0 if varies else math.nan,
            "loss": best_constant,
        }
        self.measures = {"loss": loss.title} if loss.title else {}
        self._level = loss.options().get("quantile")
        self.measures |= _ERRORS if self._level is None else {"share_below": "Share at or below"}

    @property
    def headline(self) -> dict[str, float]:
        """The figures to quote first, by their names in a sentence."""
        return {text: getattr(self, key) for key, text in self.measures.items() if key != "mae"}

    def sections(self) -> list[Section]:
        rows = [
            (text, getattr(self, key), self.baseline.get(key, ""))
            for key, text in self.measures.items()
        ]
        title = f"Regression on {count_rows(self.n_rows, self.is_weighted)}"
        notes = ["The no-skill forecast is these rows' mean, or for MAE their median."]
        if self._has_offsets:
            notes = ["The no-skill forecast is the best constant with the offset or exposure."]
        if self._level is not None:
            notes = [f"A share of {self._level} should be at or below the prediction."]
        if "loss" in self.measures:
            notes.append("The no-skill loss is that of the best constant, with any known parts.")
        return [Section(title, ["", "Model", "No skill"], rows, notes)]

    def to_dict(self) -> dict[str, Any]:
        names = "n_rows", *_ERRORS, "loss", "share_below", "baseline"
        return {name: getattr(self, name) for name in names}


def evaluate_regression(
    loss: BaseLoss, sample: ScoredTargets, offsets: Array | None, outputs: Outputs
) -> RegressorEvaluation | OutputsEvaluation:
    """Measure the one output of a loss, or each of its several."""
    if not isinstance(loss, Stack):
        return RegressorEvaluation(loss, sample, offsets)
    if isinstance(loss, Quantiles):
        sample = sample._replace(scores=loss.predict(sample.scores))
    each = [
        RegressorEvaluation(
            part, loss.for_output(sample, at), None if offsets is None else offsets[[at]]
        )
        for at, part in enumerate(loss.parts)
    ]
    by_output = dict(zip(outputs.names, each, strict=True))
    return OutputsEvaluation(outputs.kind, by_output, each[0].measures)


def _own_losses(
    loss: BaseLoss, sample: ScoredTargets, offsets: Array | None
) -> tuple[float, float]:
    """Return the mean loss of the scores, and that of the best constant."""
    if not loss.has_code:
        return math.nan, math.nan
    objective = loss.bind(sample.targets, sample.weights)
    constant = no_skill_scores(loss, Labels(sample.targets, sample.weights, offsets))
    return objective.evaluate(sample.scores)[0], objective.evaluate(constant)[0]
