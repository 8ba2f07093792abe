"""The method that makes a small model of a large one."""

from stagewise.estimators.fitted import FittedEstimator


class CompactingEstimator(FittedEstimator):
    """An estimator whose model can be distilled."""
