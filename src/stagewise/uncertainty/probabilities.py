"""Recalibrates probabilities by a scale and intercepts for the raw scores (Platt, 1999).

Those are folded into the trees, so the result is a model like any other: it is exported, keeps its
constraints, and has SHAP values that add up.
"""

from dataclasses import replace

import numpy as np
import scipy  # It loads `optimize` and `special`, which are slow, on first use.

from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.fitted import CLASS_WEIGHT, RECALIBRATED, FittedModel
from stagewise.uncertainty.conformal import effective_size

_SCALES = 1e-3, 1e3
"""A scale stays positive, so that two classes' rows keep their order."""
_SCALE_SPREAD, _SHIFT_SPREAD = 1.0, 10.0
"""Of a weak prior around no change, without which a few rows could argue for certainty."""


def recalibrate(model: FittedModel, loss: BaseLoss, rows: Dataset, scores: Array) -> FittedModel:
    """Return a `model` with the least log loss on some `rows`, to which it gave these `scores`."""
    scale, shifts = _fit_line(loss, rows, scores)
    forest, columns = model.forest, shifts[:, np.newaxis]
    forest = replace(
        forest, intercept=scale * forest.intercept + shifts, value=scale * forest.value
    )
    # Offsets keep their scale, and out-of-fold scores do not say how much of them is an offset.
    kept = None if model.needs_offset else model.out_of_fold
    if (summary := model.training) is not None:
        edges, limits = (
            scale * one + columns for one in (summary.scores.edges, summary.scores.limits)
        )
        summary = replace(summary, scores=replace(summary.scores, edges=edges, limits=limits))
    settings = {name: one for name, one in model.settings.items() if name != CLASS_WEIGHT}
    return replace(
        model,
        forest=forest,
        settings=settings | {RECALIBRATED: True},
        out_of_fold=kept and kept._replace(scores=scale * kept.scores + columns),
        training=summary,
        calibration=None,
        future=model.future and replace(model.future, calibration=None),
    )


def _fit_line(loss: BaseLoss, rows: Dataset, scores: Array) -> tuple[float, Array]:
    """Return one scale for the `scores`, less any offsets, and a shift for each output."""
    targets, unit, n_outputs = rows.targets, loss.link.scale, len(scores)
    has_classes = targets.ndim == 1 and n_outputs > 1
    truth = targets == np.arange(n_outputs)[:, np.newaxis] if has_classes else targets.T > 0
    truth = truth.reshape(scores.shape)
    weights = np.ones(len(rows)) if rows.given_weights is None else rows.given_weights
    weights = weights / weights.max()
    shares, n_rows = weights / weights.sum(), effective_size(weights, len(rows))
    known = 0.0 if rows.offsets is None else unit * rows.offsets
    means = ((unit * scores - known) * shares).sum(axis=1)
    centred = unit * scores - known - means[:, np.newaxis]
    start = np.append(1.0, means)
    precisions = np.append(_SCALE_SPREAD, np.full(n_outputs, _SHIFT_SPREAD)) ** -2.0 / n_rows

    def objective(line: Array) -> tuple[float, Array]:
        logits = line[0] * centred + line[1:, np.newaxis] + known
        if has_classes:
            slopes = 1.0
            if not loss.link.is_multinomial:  # Logistics are divided by their sum.
                logits, slopes = scipy.special.log_expit(logits), scipy.special.expit(-logits)
            totals = scipy.special.logsumexp(logits, axis=0)
            errors = (np.exp(logits - totals) - truth) * slopes
        else:
            totals = np.logaddexp(0, logits).sum(axis=0)
            errors = scipy.special.expit(logits) - truth
        errors *= shares
        mean_loss = ((totals - (logits * truth).sum(axis=0)) * shares).sum()
        gradient = np.append((errors * centred).sum(), errors.sum(axis=1))
        pull = precisions * (line - start)
        return mean_loss + (pull * (line - start)).sum() / 2, gradient + pull

    bounds, options = [_SCALES] + [(None, None)] * n_outputs, {"ftol": 1e-14, "gtol": 1e-9}
    line = scipy.optimize.minimize(
        objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).x
    return float(line[0]), (line[1:] - line[0] * means) / unit
