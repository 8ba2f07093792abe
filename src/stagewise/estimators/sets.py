"""Conformal prediction sets."""

from stagewise.estimators.base import GradientBoosting


class SetEstimator(GradientBoosting):
    """An estimator that predicts sets."""
