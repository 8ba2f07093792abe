"""Conformal prediction intervals."""

from stagewise.estimators.base import GradientBoosting


class IntervalEstimator(GradientBoosting):
    """An estimator that predicts intervals."""
