"""Hinge loss, one-vs-rest on ±1."""

import numpy as np

from stagewise.jit import Array
from stagewise.losses.base import Sample
from stagewise.losses.squared import MeanStartLoss

# A line search ends on a kink, and rounding must not decide which side of it a row is on.
_TOLERANCE = 1e-12


class Hinge(MeanStartLoss):
    """`max(0, 1 - y * score)`. It has no curvature, so only a line search can size its trees."""

    methods = ("line_search",)

    def differentiate(self, targets: Array, scores: Array, start: int, derivatives: Array) -> Array:
        rows, losses = slice(start, start + len(targets)), np.zeros(len(targets))
        for output in range(self.n_outputs):
            signs = self.output_targets(targets, output)
            shortfalls = 1.0 - signs * scores[output, rows]
            derivatives[output, rows, 0] = -signs * (shortfalls > _TOLERANCE)
            losses += np.maximum(shortfalls, 0.0)
        return losses

    def best_step(self, sample: Sample, output: int, direction: Array) -> float:
        """Walk the kinks of the piecewise linear loss until its slope is no longer negative."""
        signs = self.output_targets(sample.targets, output)
        shortfalls, speeds = 1.0 - signs * sample.scores[output], signs * direction
        pulls = speeds if sample.weights is None else speeds * sample.weights
        inside = shortfalls > _TOLERANCE
        descent = pulls[inside].sum() - _TOLERANCE * np.abs(pulls).sum()
        if descent <= 0:
            return 0.0
        crossing = np.flatnonzero(np.where(inside, speeds > 0, speeds < 0))
        kinks = shortfalls[crossing] / speeds[crossing]
        order = np.argsort(kinks)
        last = np.searchsorted(np.cumsum(np.abs(pulls[crossing[order]])), descent)
        return max(0.0, float(kinks[order[min(last, len(order) - 1)]]))
