"""Measures a regressor's errors."""

import math
from typing import Any

import numpy as np

from stagewise.data.targets import as_numbers
from stagewise.data.weights import read_weights
from stagewise.evaluation.printing import Report, Section, count_rows
from stagewise.jit import Array

_MEASURES = {"rmse": "RMSE", "mae": "MAE", "r2": "R²"}


class RegressorEvaluation(Report):
    """`rmse`, `mae` and `r2`, which is NaN for a constant target.

    `baseline` maps each to its value for a forecast with no skill: the best constant for the rows
    measured, which is their mean, or for `mae` their median.
    """

    def __init__(self, predictions: Array, y: Any, sample_weight: Any) -> None:
        from sklearn import metrics  # It is slow to load, and fitting has no need of it.

        weights, rows = read_weights(sample_weight, len(predictions))
        targets = as_numbers("y", y, predictions.shape)[rows].astype(np.float64)
        self.n_rows, self.is_weighted = len(targets), weights is not None
        weights = None if weights is None else weights / weights.max()

        def measure(metric: Any, guesses: Any) -> float:
            guesses = np.broadcast_to(guesses, targets.shape)
            return float(metric(targets, guesses, sample_weight=weights))

        varies = np.ptp(targets) > 0
        self.rmse = measure(metrics.root_mean_squared_error, predictions[rows])
        self.mae = measure(metrics.mean_absolute_error, predictions[rows])
        self.r2 = measure(metrics.r2_score, predictions[rows]) if varies else math.nan
        median = np.quantile(targets, 0.5, weights=weights, method="inverted_cdf")
        self.baseline = {
            "rmse": measure(metrics.root_mean_squared_error, np.average(targets, weights=weights)),
            "mae": measure(metrics.mean_absolute_error, median),
            "r2": 0.0 if varies else math.nan,
        }

    @property
    def headline(self) -> dict[str, float]:
        """The figures to quote first, by their names in a sentence."""
        return {"RMSE": self.rmse, "R²": self.r2}

    def sections(self) -> list[Section]:
        rows = [(text, getattr(self, key), self.baseline[key]) for key, text in _MEASURES.items()]
        title = f"Regression on {count_rows(self.n_rows, self.is_weighted)}"
        note = "The no-skill forecast is these rows' mean, or for MAE their median."
        return [Section(title, ["", "Model", "No skill"], rows, [note])]

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("n_rows", *_MEASURES, "baseline")}
