"""Gradient-boosted trees: Friedman's algorithm, a line-search booster and a fast Newton booster."""

import importlib
from typing import TYPE_CHECKING, Any

from stagewise.estimators.callbacks import Checkpoint, Progress
from stagewise.estimators.classifier import GradientBoostingClassifier
from stagewise.estimators.loading import load
from stagewise.estimators.ranker import GradientBoostingRanker
from stagewise.estimators.regressor import GradientBoostingRegressor
from stagewise.estimators.survival import GradientBoostingSurvival
from stagewise.evaluation.confusion import confusion_report
from stagewise.losses.custom import Loss
from stagewise.report.page import write_report

if TYPE_CHECKING:
    from stagewise import plot as plot

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "GradientBoostingClassifier",
    "GradientBoostingRanker",
    "GradientBoostingRegressor",
    "GradientBoostingSurvival",
    "Loss",
    "Progress",
    "confusion_report",
    "load",
    "write_report",
]


def __getattr__(name: str) -> Any:
    """Import `plot` on first use, since Matplotlib is optional and slow to load."""
    if name == "plot":
        return importlib.import_module("stagewise.plot")
    raise AttributeError(f"module 'stagewise' has no attribute {name!r}")
