"""What some scores leave unexplained, in the form that target encoding sums by level."""

from typing import NamedTuple, Self

import numpy as np

from stagewise.data.target_encoding import Terms
from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.threads import Threads

_OUTLIERS, _OUTLIER_RATIO, _ROBUST_SHARE = 3, 3.0, 0.1


class Residuals(NamedTuple):
    """Negative gradients and hessians, both of shape `(n_residuals, n_rows)` and not yet weighted.

    There is one for each output. The gradient of a robust loss says little more than which side a
    row is on, so such a loss also has each target's plain error.
    """

    values: Array
    hessians: Array

    @classmethod
    def of(cls, loss: BaseLoss, dataset: Dataset, scores: Array) -> Self:
        """Differentiate the loss of the `examples` at their `scores`."""
        derivatives, objective = (
            loss.new_derivatives(len(dataset)),
            loss.bind(dataset.targets, dataset.weights.values),
        )
        objective.differentiate(np.ascontiguousarray(scores), derivatives, Threads(1))
        values = -derivatives[..., 0]
        if loss.refit_needs_rows:
            targets = dataset.targets.reshape(len(dataset), -1).T
            values = np.vstack([values, targets - scores[: len(targets)]])
        if loss.has_constant_hessian:
            return cls(values, np.broadcast_to(1.0, values.shape))
        return cls(values, np.maximum(derivatives[..., 1], 0.0))


class Winsorizer(NamedTuple):
    """Makes one residual into terms, so that no wild row decides its level's statistic."""

    number: int
    """Its place in `Residuals`."""
    limit: float
    hessian_limit: float
    centre: float
    """The Newton step of all the rows together, which is no level's own."""

    @classmethod
    def fit(cls, loss: BaseLoss, residuals: Residuals, number: int, weights: Array | None) -> Self:
        """Choose the limits and the centre on a sample."""
        n_rows = residuals.values.shape[1]
        rank = int(_ROBUST_SHARE * n_rows) if number >= loss.n_outputs else _OUTLIERS
        limit = _find_limit(np.abs(residuals.values[number]), rank)
        uncentred = cls(number, limit, _find_limit(residuals.hessians[number], _OUTLIERS), 0.0)
        numerators, denominators = uncentred.terms(residuals, weights)
        return uncentred._replace(centre=numerators.sum() / (denominators.sum() or np.inf))

    def terms(self, residuals: Residuals, weights: Array | None) -> Terms:
        """Return each row's weighted residual beyond the centre, and its weighted hessian."""
        hessians = np.minimum(residuals.hessians[self.number], self.hessian_limit)
        values = residuals.values[self.number].clip(-self.limit, self.limit)
        values -= self.centre * hessians
        return (
            Terms(values, hessians)
            if weights is None
            else Terms(values * weights, hessians * weights)
        )


def find_terms(loss: BaseLoss, dataset: Dataset, scores: Array) -> list[Terms]:
    """Return the terms of each residual of some examples in memory."""
    residuals, weights = Residuals.of(loss, dataset, scores), dataset.weights.values
    winsorizers = (
        Winsorizer.fit(loss, residuals, at, weights) for at in range(len(residuals.values))
    )
    return [winsorizer.terms(residuals, weights) for winsorizer in winsorizers]


def _find_limit(sizes: Array, rank: int) -> float:
    """Return a multiple of the size that `rank` rows exceed, or else the largest size."""
    place = max(len(sizes) - 1 - rank, len(sizes) // 2)
    return _OUTLIER_RATIO * float(np.partition(sizes, place)[place]) or float(sizes.max())
