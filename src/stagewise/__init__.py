"""Gradient-boosted trees: Friedman's algorithm, a line-search booster and a fast Newton booster."""

import importlib
from typing import TYPE_CHECKING

# These register hooks, which must be in place before an estimator is first imported.
from stagewise import forks, threads  # noqa: F401
from stagewise.version import __version__ as __version__

if TYPE_CHECKING:
    from stagewise import plot as plot
    from stagewise.callbacks import Checkpoint, Progress
    from stagewise.estimators.classifier import GradientBoostingClassifier
    from stagewise.estimators.loading import load
    from stagewise.estimators.ranker import GradientBoostingRanker
    from stagewise.estimators.regressor import GradientBoostingRegressor
    from stagewise.estimators.survival import GradientBoostingSurvival
    from stagewise.evaluation.confusion import confusion_report
    from stagewise.losses.custom import Loss
    from stagewise.report.page import write_report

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

_HOMES = {
    "Checkpoint": "callbacks",
    "GradientBoostingClassifier": "estimators.classifier",
    "GradientBoostingRanker": "estimators.ranker",
    "GradientBoostingRegressor": "estimators.regressor",
    "GradientBoostingSurvival": "estimators.survival",
    "Loss": "losses.custom",
    "Progress": "callbacks",
    "confusion_report": "evaluation.confusion",
    "load": "estimators.loading",
    "write_report": "report.page",
}

if not TYPE_CHECKING:  # A checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> object:
        """Import each name on first use, so that `--help` is quick and Matplotlib optional."""
        if name == "plot":
            return importlib.import_module("stagewise.plot")
        if name not in _HOMES:
            raise AttributeError(f"module 'stagewise' has no attribute {name!r}")
        return getattr(importlib.import_module(f"stagewise.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
