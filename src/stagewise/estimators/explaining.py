"""SHAP values."""

from stagewise.estimators.inspecting import InspectableEstimator


class ExplainingEstimator(InspectableEstimator):
    """An estimator that can divide each prediction among the columns."""
