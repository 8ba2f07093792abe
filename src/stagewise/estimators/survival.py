"""Gradient boosting for survival."""

from stagewise.estimators.base import GradientBoosting
from stagewise.params.declaration import declares_parameters


@declares_parameters
class GradientBoostingSurvival(GradientBoosting):
    """Gradient-boosted trees that model the time to an event."""

    _task = "survival"
