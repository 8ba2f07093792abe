"""The no-skill model: the best constant for the rows measured, plus their offsets or exposures."""

import numpy as np

from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.losses.labels import Labels, PartitionedLabels
from stagewise.losses.logistic import LogLoss


def no_skill_scores(loss: BaseLoss, rows: Labels) -> Array:
    """Return the intercept of `loss` for `rows` plus any offsets, of shape (n_outputs, n_rows)."""
    return rows.scores(loss.intercept(PartitionedLabels.of(*rows)))


def no_skill_class_scores(loss: BaseLoss, n_classes: int, rows: Labels) -> Array:
    """Do so for rows with offsets, whose targets are class codes, or -1 for an unseen class."""
    assert rows.offsets is not None
    if not (seen := rows.targets >= 0).any():
        return rows.offsets
    weights = None if rows.weights is None else rows.weights[seen]
    known = PartitionedLabels.of(rows.targets[seen], weights, rows.offsets.compress(seen, axis=1))
    # A custom loss that was loaded without its code has no intercept to give.
    return rows.scores((loss if loss.has_code else LogLoss(n_classes)).intercept(known))


def no_skill_mean_and_median(loss: BaseLoss, rows: Labels) -> tuple[Array, Array]:
    """Return the forecasts that squared and absolute errors are compared with.

    Each has shape (n_rows,), or is one number if `rows` has no offsets. The first adds up to the
    targets' total, and the second has the least absolute error.
    """
    targets, weights, offsets = rows
    if offsets is None:
        return np.average(targets, weights=weights), _median(targets, weights)
    if loss.options().get("own_link"):  # Only the loss knows how a constant acts under its link.
        forecast = loss.predict(no_skill_scores(loss, rows))[0]
        return forecast, forecast
    if not loss.link.is_log_mean:
        rest = targets - offsets[0]
        return offsets[0] + np.average(rest, weights=weights), offsets[0] + _median(rest, weights)
    exposures = np.exp(np.maximum(offsets[0] - offsets.max(), -300))
    rate = np.average(targets, weights=weights) / np.average(exposures, weights=weights)
    median = _median(targets / exposures, exposures if weights is None else exposures * weights)
    return rate * exposures, median * exposures


def _median(values: Array, weights: Array | None) -> Array:
    return np.asarray(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
