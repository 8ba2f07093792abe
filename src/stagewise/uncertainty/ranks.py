"""Conformal quantiles: how far out a new row's score may fall among the held-out ones."""

import math
from collections.abc import Sequence

import numpy as np

from stagewise.jit import Array
from stagewise.model.calibration import Scores

_ROUNDING = 1e-9
"""So that 1 - 0.9, which is a little less than a tenth, still affords one row in ten."""


def rank(values: Array, weights: Array | None) -> Scores:
    """Put scores in order, which also forgets whose they were."""
    if weights is None:
        return Scores(np.sort(values), None)
    order = np.lexsort((weights, values))
    return Scores(values[order], weights[order])


def pool(parts: Sequence[Scores]) -> Scores:
    """Return several lists of scores as one."""
    weights = [part.weights for part in parts if part.weights is not None]
    values = np.concatenate([part.values for part in parts])
    return rank(values, np.concatenate(weights) if weights else None)


def mirror(scores: Scores) -> Scores:
    """Negate scores, so that their lower tail becomes the upper one."""
    return Scores(-scores.values[::-1], None if scores.weights is None else scores.weights[::-1])


def count_effective(weights: Array | None, n_rows: int) -> float:
    """Return how many rows of equal weight would say as much as these."""
    return n_rows if weights is None else float(weights.sum() ** 2 / np.square(weights).sum())


def upper_limit(scores: Scores, risk: float) -> float | None:
    """Return what a new score exceeds with at most this probability, if the rows can tell.

    The new row counts as one more, above all the others. Since rows are met in proportion to
    their weights, its own is taken to be their weighted mean.
    """
    n_rows, weights = len(scores.values), scores.weights
    n_effective = count_effective(weights, n_rows)
    n_spare = risk * (n_effective + 1) - 1 + _ROUNDING
    if n_spare < 0:
        return None
    if weights is None:
        n_above = math.floor(n_spare)
    else:
        from_top = np.cumsum(weights[::-1])
        n_above = int(np.searchsorted(from_top, n_spare / n_effective * from_top[-1], "right"))
    return float(scores.values[max(n_rows - 1 - n_above, 0)])
