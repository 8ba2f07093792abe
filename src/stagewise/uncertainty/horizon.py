"""Calibration for rows after the training period, whose errors grow with the horizon.

The horizon is how far a row is past the last training time, as a share of the training period. The
variance of its error is taken to grow in a straight line, as that of a random walk does.
"""

from dataclasses import replace

import numpy as np

from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.jit.hashing import hash_integers
from stagewise.losses import BaseLoss
from stagewise.model.calibration import Future
from stagewise.preprocessing.statistics import Residuals
from stagewise.uncertainty.conformal import HeldOutRows

_GROWTHS = 0.25 * 2.0 ** np.arange(8)
"""The choices for `Future.growth`. None is zero, as the far future is always less sure."""
_N_PERIODS, _FEW_DRAWS = 9, 1.3
_PRIOR_STRENGTH, _N_HORIZONS = 0.05, 4


def mirror_shared_errors(
    loss: BaseLoss, dataset: Dataset, scores: Array, horizons: Array, folds: Array
) -> Array:
    """Return forward `scores` whose errors could as well have been seen.

    The rows of one period share an error of level, of which a few folds show only a few. So every
    other row gets the opposite one, and all get a larger one, as Student's t allows for few draws.
    """
    if loss.refit_needs_rows:  # A quantile is meant to be off centre.
        return scores
    order = np.lexsort((horizons, folds))
    periods = np.empty(len(order), np.intp)
    periods[order] = np.arange(len(order)) * _N_PERIODS // len(order)
    weights = 1.0 if dataset.given_weights is None else dataset.given_weights
    factors = np.where(hash_integers(0, np.arange(len(order))) % 2, 1 + _FEW_DRAWS, 1 - _FEW_DRAWS)
    moved = scores.copy()
    for output, values, hessians in zip(moved, *Residuals.of(loss, dataset, scores), strict=True):
        terms = values * weights, (values * weights) ** 2, hessians * weights
        sums, squares, masses = (np.bincount(periods, one) for one in terms)
        # What chance alone would give a period is in each row's own error already.
        shared = np.sign(sums) * np.sqrt(np.maximum(sums**2 - squares, 0.0))
        output[:] += factors * (shared / np.maximum(masses, 1e-300))[periods]
    return moved if np.isfinite(moved).all() else scores


def widen(
    future: Future, rows: HeldOutRows, horizons: Array, loss: BaseLoss
) -> tuple[Future, HeldOutRows]:
    """Learn how fast the errors of some `rows` grow, and return those with their `widths`."""
    future = replace(future, growth=_fit_growth(rows, horizons, loss))
    return future, replace(rows, widths=future.widths(horizons))


def _fit_growth(rows: HeldOutRows, horizons: Array, loss: BaseLoss) -> float:
    """Return the growth that best fits the typical error in a few bands of the horizon."""
    targets = rows.dataset.targets
    if loss.has_probabilities and targets.ndim == 1:
        probabilities = loss.probabilities(rows.scores)
        sizes = 1 - probabilities[np.arange(len(targets)), targets.astype(np.intp)]
    else:
        sizes = np.abs(targets.reshape(len(targets), -1).T - loss.predict(rows.scores))
        sizes = (sizes / np.maximum(sizes.mean(axis=1, keepdims=True), 1e-300)).mean(axis=0)
    bands = np.array_split(np.argsort(horizons, kind="stable"), min(_N_HORIZONS, len(horizons)))
    typical = np.log([max(sizes[band].mean(), 1e-300) for band in bands])
    widths = np.log1p(np.outer(_GROWTHS, [horizons[band].mean() for band in bands])) / 2
    costs = (typical - widths).var(axis=1) + _PRIOR_STRENGTH * widths.var(axis=1)
    return float(_GROWTHS[np.nan_to_num(costs).argmin()])
