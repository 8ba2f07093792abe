"""Weighs the presets by their held-out loss, as in stacking (Breiman, 1996)."""

import numpy as np
import scipy  # It loads `optimize`, which is slow, on first use.

from stagewise.data.weights import scale_weights
from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.losses import BaseLoss

_HEAVIEST = 1.5
_LEAST_SHARE = 0.32
"""Of an even share among the presets, or among four if there are fewer."""
_PRIOR_ROWS = 1.0
"""Towards the plain average, as strong as this many rows' worth of evidence for four
presets. More of them have more ways to fit the held-out rows by chance."""
_MISLABELLED_ROWS, _MOST_ROWS_SMOOTHED = 0.5, 5_000
"""As in Platt scaling, so that a few rows without an error do not argue for certainty."""
_LEAST_Z_SCORE, _CLEAR_CORRELATION = 2.7, 0.3
"""On a very short table, a correlation that chance could give is still too large to give up."""


class Blender:
    """The held-out rows of all the folds, end to end. `starts` are their scores before any tree.

    All scores have the shape `(n_outputs, n_rows)`.
    """

    def __init__(self, loss: BaseLoss, tests: list[Dataset], starts: Array) -> None:
        self._loss, self._starts = loss, starts
        given = [
            np.ones(len(one)) if one.given_weights is None else one.given_weights for one in tests
        ]
        weights = np.concatenate(given)
        scaled, targets = scale_weights(weights, len(weights)), [test.targets for test in tests]
        self._shares, self.n_rows = weights / weights.sum(), scaled.total
        # Rows that are compared with each other must have been scored by the same model.
        if loss.is_rowwise:
            self._objectives = [loss.bind(np.concatenate(targets), scaled.values)]
        else:
            self._objectives = [loss.bind(test.targets, test.weights.values) for test in tests]
        self._n_effective = scaled.total if scaled.are_counts else 1 / np.square(self._shares).sum()
        self._mislabelled = None
        if loss.has_probabilities and self.n_rows <= _MOST_ROWS_SMOOTHED:
            wrong = _mislabel(np.concatenate(targets), loss.n_outputs)
            self._mislabelled = loss.bind(wrong, scaled.values)
        self._cuts = np.cumsum([len(one.targets) for one in self._objectives])[:-1]
        self._fold_shares = [float(shares.sum()) for shares in np.split(self._shares, self._cuts)]
        self.initial_loss = self.mean_loss(starts)

    def mean_loss(self, scores: Array) -> float:
        """Return the loss of some scores, with any smoothing."""
        return self.measure(scores)[1]

    def measure(self, scores: Array) -> tuple[float, float]:
        """Return the loss of some scores as it is, and with any smoothing."""
        loss, gradients = self._evaluate(scores)
        return loss, self._smooth(scores, loss, gradients)[0]

    def _evaluate(self, scores: Array) -> tuple[float, Array]:
        pairs = zip(self._objectives, np.split(scores, self._cuts, axis=1), strict=True)
        results = (objective.evaluate(some) for objective, some in pairs)
        losses, gradients = zip(*results, strict=True)
        return float(np.multiply(losses, self._fold_shares).sum()), np.hstack(gradients)

    def _smooth(self, scores: Array, loss: float, gradient: Array) -> tuple[float, Array]:
        if self._mislabelled is None:
            return loss, gradient
        wrong_loss, wrong_gradient = self._mislabelled.evaluate(scores)
        share = _MISLABELLED_ROWS / self._n_effective
        return loss + share * wrong_loss, gradient + share * wrong_gradient

    def weigh(self, scores: list[Array]) -> Array:
        """Return a weight for each preset's trees, given the scores that each comes to alone.

        The weights need not add up to one, so they also correct over- or underconfidence. A preset
        with next to no weight gets none, since its trees would only slow prediction down.
        """
        changes, kept = np.array(scores) - self._starts, np.ones(len(scores), bool)
        weights, least_share = np.zeros(len(scores)), _LEAST_SHARE / max(len(scores), 4)
        while True:
            weights[kept] = self._fit(changes[kept])
            lightest = np.flatnonzero(kept)[weights[kept].argmin()]
            if kept.sum() == 1 or weights[lightest] > least_share * weights.sum():
                return weights
            kept[lightest], weights[lightest] = False, 0.0

    def finds_signal(self, by_preset: list[Array], weights: Array) -> bool:
        """Say whether a blend follows the targets better than the best of many would by chance.

        This is a score test of their correlation with the residuals before any tree.
        """
        changes = np.einsum("s,sor->or", weights, np.array(by_preset) - self._starts)
        residuals = -self._evaluate(self._starts)[1]
        changes, residuals = (_standardise(values, self._shares) for values in (changes, residuals))
        correlations = (changes * residuals * self._shares).sum(axis=1)
        z_scores = correlations * np.sqrt(self._n_effective)
        strongest = z_scores.max() - np.sqrt(2 * np.log(len(z_scores)))
        is_significant = max(z_scores.sum() / np.sqrt(len(z_scores)), strongest) > _LEAST_Z_SCORE
        return bool(is_significant or correlations.mean() > _CLEAR_CORRELATION)

    def _fit(self, changes: Array) -> Array:
        even = np.full(len(changes), 1 / len(changes))
        unit = abs(self.mean_loss(self._starts + changes.mean(axis=0)))
        if not unit or not self._loss.gradient_scale:
            return even
        penalty = _PRIOR_ROWS * max(1.0, len(changes) / 4) ** 2 / self.n_rows
        output_weights = np.reshape(self._loss.output_weights, (-1, 1))

        def objective(weights: Array) -> tuple[float, Array]:
            scores = self._starts + np.einsum("s,sor->or", weights, changes)
            loss, gradients = self._smooth(scores, *self._evaluate(scores))
            derivatives = np.einsum("sor,or->s", changes, gradients * self._shares * output_weights)
            return (
                loss / unit + penalty * ((weights - even) ** 2).sum(),
                derivatives * self._loss.gradient_scale / unit + 2 * penalty * (weights - even),
            )

        # L-BFGS-B would wake BLAS threads, which then spin on the cores that boosting needs.
        bounds, options = [(0.0, _HEAVIEST)] * len(changes), {"ftol": 1e-6, "maxfun": 40}
        found = scipy.optimize.minimize(
            objective, even, (), "TNC", True, bounds=bounds, options=options
        )
        return found.x.round(3)


def _standardise(values: Array, shares: Array) -> Array:
    """Give each row of `values` a weighted mean of 0 and variance of 1, unless it is constant."""
    centred = values - (values * shares).sum(axis=1, keepdims=True)
    centred /= np.maximum(np.abs(centred).max(axis=1, keepdims=True), 1e-300)
    return centred / np.sqrt(np.maximum((centred**2 * shares).sum(axis=1, keepdims=True), 1e-300))


def _mislabel(targets: Array, n_outputs: int) -> Array:
    """Return another class for each row, or the opposite of each label."""
    if targets.ndim > 1 or n_outputs == 1:
        return 1 - targets
    return (targets + n_outputs // 2) % n_outputs
