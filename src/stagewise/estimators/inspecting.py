"""The methods that show what a fitted model has learnt."""

from collections.abc import Hashable

import numpy as np

from stagewise.estimators.fitted import FittedEstimator
from stagewise.jit import Array


class InspectableEstimator(FittedEstimator):
    """An estimator whose model can be examined."""

    @property
    def feature_importances_(self) -> Array:
        """Each column's share of the gain of all splits."""
        n_rounds = self._count_rounds(None)
        return self._model.gain_shares(n_rounds)

    def relative_influence(self, n_trees: int | None = None) -> dict[Hashable, float]:
        """Map each column's name to its percentage of the gain, largest first, as gbm does."""
        n_rounds = self._count_rounds(n_trees)
        shares = self._model.gain_shares(n_rounds)
        names, ranked = self.schema_.labels, np.argsort(-shares, kind="stable")
        return {names[column]: 100 * float(shares[column]) for column in ranked}
