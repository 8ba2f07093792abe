"""Gradient boosting for ranking."""

from stagewise.estimators.base import GradientBoosting
from stagewise.params.declaration import declares_parameters


@declares_parameters
class GradientBoostingRanker(GradientBoosting):
    """Gradient-boosted trees that order the rows of each query."""

    _task = "ranking"
