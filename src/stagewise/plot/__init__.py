"""Pictures of a fitted model. Each function takes `ax=`, and returns the Matplotlib axes."""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'Pictures need Matplotlib. In the stagewise checkout, run: pip install ".[plot]"',
        name=error.name,
    ) from error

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
