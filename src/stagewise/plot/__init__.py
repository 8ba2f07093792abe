"""Pictures of a fitted model. Each function takes `ax=`, and returns the Matplotlib axes."""

from stagewise.extras import needs_extra

with needs_extra("plot", "Drawing pictures"):
    import matplotlib  # noqa: F401

from stagewise.plot.beeswarm import shap_summary
from stagewise.plot.contributions import waterfall
from stagewise.plot.dependence import partial_dependence
from stagewise.plot.importance import influence
from stagewise.plot.learning import learning_curve
from stagewise.plot.matrix import confusion
from stagewise.plot.reliability import calibration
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
