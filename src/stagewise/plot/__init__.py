"""Pictures of a fitted model. Each function takes `ax=`, and returns the Matplotlib axes."""

from stagewise.extras import needs_extra

with needs_extra("plot", "Drawing pictures"):
    import matplotlib  # noqa: F401

from stagewise.plot.confusion_table import confusion
from stagewise.plot.curves import gains, precision_recall, roc
from stagewise.plot.dependence import partial_dependence
from stagewise.plot.errors import calibration, residuals, score_distribution
from stagewise.plot.monitoring import by_group, drift
from stagewise.plot.shap import shap_summary, waterfall
from stagewise.plot.training import influence, learning_curve
from stagewise.plot.trees import tree

__all__ = [
    "by_group",
    "calibration",
    "confusion",
    "drift",
    "gains",
    "influence",
    "learning_curve",
    "partial_dependence",
    "precision_recall",
    "residuals",
    "roc",
    "score_distribution",
    "shap_summary",
    "tree",
    "waterfall",
]
