"""Weighs styles by their held-out loss."""

import numpy as np
from scipy import optimize

from stagewise.data.weights import scale_weights
from stagewise.jit import Array
from stagewise.losses import Loss

_HEAVIEST, _LEAST_SHARE = 1.5, 0.08
_PULL = 1.0
"""Towards the plain average, as strong as this many rows' worth of evidence."""


class Judge:
    """The held-out rows of all the folds, end to end."""

    def __init__(self, loss: Loss, targets: Array, weights: Array, starts: Array) -> None:
        self._loss, self._targets, self._starts = loss, targets, starts
        self._shares = weights / weights.sum()
        self.n_rows = scale_weights(weights, len(weights)).total

    def mean_loss(self, scores: Array) -> float:
        """Return the loss of some scores."""
        return float((self._loss.evaluate(self._targets, scores)[0] * self._shares).sum())

    def weigh(self, scores: list[Array]) -> Array:
        """Return a weight for each style's trees, given the scores that each comes to alone.

        The weights need not add up to one, so they also correct over- or underconfidence. A style
        with next to no weight gets none, since its trees would only slow prediction down.
        """
        moves, kept = np.array(scores) - self._starts, np.ones(len(scores), bool)
        weights = np.zeros(len(scores))
        while True:
            weights[kept] = self._fit(moves[kept])
            lightest = np.flatnonzero(kept)[weights[kept].argmin()]
            if kept.sum() == 1 or weights[lightest] > _LEAST_SHARE * weights.sum():
                return weights
            kept[lightest], weights[lightest] = False, 0.0

    def _fit(self, moves: Array) -> Array:
        even = np.full(len(moves), 1 / len(moves))
        unit = self.mean_loss(self._starts + moves.mean(axis=0))
        if not unit:
            return even
        pull = _PULL / self.n_rows

        def objective(weights: Array) -> tuple[float, Array]:
            scores = self._starts + np.einsum("s,sor->or", weights, moves)
            losses, gradients = self._loss.evaluate(self._targets, scores)
            slopes = np.einsum("sor,or->s", moves, gradients * self._shares)
            return (
                (losses * self._shares).sum() / unit + pull * ((weights - even) ** 2).sum(),
                slopes * self._loss.gradient_scale / unit + 2 * pull * (weights - even),
            )

        # L-BFGS-B would wake BLAS threads, which then spin on the cores that boosting needs.
        bounds, options = [(0.0, _HEAVIEST)] * len(moves), {"ftol": 1e-6, "maxfun": 40}
        found = optimize.minimize(objective, even, (), "TNC", True, bounds=bounds, options=options)
        return found.x.round(3)
