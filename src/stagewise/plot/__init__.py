"""Pictures of a fitted model. Each function takes `ax=`, and returns the Matplotlib axes."""

from stagewise.extras import needs_extra

with needs_extra("plot", "Drawing pictures"):
    import matplotlib  # noqa: F401

from stagewise.plot.dependence import partial_dependence
from stagewise.plot.evaluation import calibration, confusion
from stagewise.plot.shap import shap_summary, waterfall
from stagewise.plot.training import influence, learning_curve
from stagewise.plot.trees import tree

__all__ = [
    "calibration",
    "confusion",
    "influence",
    "learning_curve",
    "partial_dependence",
    "shap_summary",
    "tree",
    "waterfall",
]
