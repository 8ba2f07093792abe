"""Gradient-boosted trees: Friedman's algorithm, a line-search booster and a fast Newton booster."""

from stagewise.estimators.classifier import GradientBoostingClassifier
from stagewise.estimators.regressor import GradientBoostingRegressor

__version__ = "0.1.0"
__all__ = ["GradientBoostingClassifier", "GradientBoostingRegressor"]
