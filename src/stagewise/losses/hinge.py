"""Hinge loss, on targets of ±1."""

import numpy as np

from stagewise.jit import Array
from stagewise.losses.base import ScalarLoss, ScoredTargets
from stagewise.losses.labels import PartitionedLabels

# A line search ends on a kink, and rounding must not decide which side of it a row is on.
_TOLERANCE = 1e-12


class Hinge(ScalarLoss):
    """`max(0, 1 - y * score)`. It has no curvature, so only a line search can size its trees."""

    names, tasks = ("hinge",), ("classification",)
    methods = ("line_search",)
    has_constant_hessian = True

    def fill(self, targets: Array, scores: Array, derivatives: Array, losses: Array) -> None:
        shortfalls = 1.0 - targets * scores
        derivatives[:], losses[:] = -targets * (shortfalls > _TOLERANCE), shortfalls.clip(0.0)

    def intercept(self, rows: PartitionedLabels) -> Array:
        """Return the mean. The minimiser is ±1, where one class has no gradient to learn from."""
        return rows.mean_residual()

    def best_step(self, sample: ScoredTargets, output: int, direction: Array) -> float:
        """Walk the kinks of the piecewise linear loss until it stops falling."""
        shortfalls, speeds = 1.0 - sample.targets * sample.scores[0], sample.targets * direction
        weighted = speeds if sample.weights is None else speeds * sample.weights
        inside = shortfalls > _TOLERANCE
        descent = weighted[inside].sum() - _TOLERANCE * np.abs(weighted).sum()
        if descent <= 0:
            return 0.0
        crossing = np.flatnonzero(np.where(inside, speeds > 0, speeds < 0))
        kinks = shortfalls[crossing] / speeds[crossing]
        order = np.argsort(kinks)
        last = np.searchsorted(np.cumsum(np.abs(weighted[crossing[order]])), descent)
        return max(0.0, float(kinks[order[min(last, len(order) - 1)]]))
