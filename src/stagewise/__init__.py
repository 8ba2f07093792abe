"""Gradient-boosted trees: Friedman's algorithm, a line-search booster and a fast Newton booster."""

from stagewise.estimators.callbacks import Checkpoint, Progress
from stagewise.estimators.classifier import GradientBoostingClassifier
from stagewise.estimators.loading import load
from stagewise.estimators.regressor import GradientBoostingRegressor

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
    "Progress",
    "load",
]
