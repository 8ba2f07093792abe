"""Prediction intervals, by normalised and Mondrian conformal prediction.

A nonconformity score is a held-out error, divided by the size that the difficulty model expects.
It keeps its sign, so skewed noise gives skewed intervals. Scores are sorted within bands of the
prediction (the Mondrian categories), since their shape often changes with it, as that of counts
does. Ours is the handling of a point mass: many targets that equal the lowest or highest one.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from stagewise.data.schema import Schema
from stagewise.data.source import Source
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.calibration import Errors, Scores, plain_schema
from stagewise.model.fitted import FittedModel
from stagewise.uncertainty.coarsening import coarsen_errors
from stagewise.uncertainty.conformal import (
    HeldOutRows,
    conformal_quantile,
    effective_size,
    mirror,
    pool,
    sort_scores,
)
from stagewise.uncertainty.difficulty import (
    DifficultyFitter,
    predict_log_sizes,
    prediction_features,
)

_BAND_ROWS, _BAND_ROWS_WITH_A_MASS, _MOST_BANDS = 1000, 250, 12
_LEAST_MASS_ROWS, _LEAST_MASS_SHARE = 5, 0.01
_SMALLEST_MEAN, _LARGEST_SIZE = 1e-150, 1e300
_ROUNDING = 4 * np.finfo(np.float64).eps


def calibrate_errors(
    model: FittedModel, loss: BaseLoss, rows: HeldOutRows, fitter: DifficultyFitter
) -> tuple[Errors, ...]:
    """Return the sorted nonconformity scores of each target, with what is needed to use them."""
    dataset = rows.dataset
    columns = dataset.targets.astype(np.float64).reshape(len(dataset), -1).T
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        features = prediction_features(model, loss, rows.scores, dataset.offsets)
        pairs = zip(columns, features, strict=True)
        return tuple(_calibrate_target(targets, one, rows, loss, fitter) for targets, one in pairs)


def expected_sizes(predictions: Array, power: float, logs: Array | float) -> Array:
    """Return what to divide errors by, given the difficulty model's `logs` of their sizes."""
    return np.clip(predictions, _SMALLEST_MEAN, _LARGEST_SIZE) ** power * np.exp(logs)


def _calibrate_target(
    targets: Array, features: Array, rows: HeldOutRows, loss: BaseLoss, fitter: DifficultyFitter
) -> Errors:
    predictions, weights = features[0], rows.weights
    power = min(loss.variance_power / 2, 1.0)  # A model file allows no more.
    errors = (targets - predictions) / rows.widths
    sizes = np.fmin(np.abs(errors) / expected_sizes(predictions, power, 0.0), _LARGEST_SIZE)
    difficulty, logs = fitter.fit(sizes, features)
    scores = np.nan_to_num(errors / expected_sizes(predictions, power, logs))
    is_nonnegative = bool(loss.link.is_log_mean and targets.min() >= 0)
    floor, ceiling = -np.inf, np.inf
    if rows.dataset.offsets is None:  # Another offset could take a target past any point mass.
        floor, ceiling = -_find_point_mass(-targets), _find_point_mass(targets)
    if is_nonnegative and not targets.all():
        floor = 0.0
    # A row at a limit says only that its error went at least so far.
    scores[targets == ceiling], scores[targets == floor] = np.inf, -np.inf
    n_bands = effective_size(weights, len(targets))
    n_bands /= _BAND_ROWS_WITH_A_MASS if np.isinf(scores).any() else _BAND_ROWS
    edges = _choose_edges(predictions, min(int(n_bands), _MOST_BANDS))
    numbers = np.searchsorted(edges, predictions, "right")
    members = [np.flatnonzero(numbers == number) for number in range(len(edges) + 1)]
    bands = tuple(
        sort_scores(scores[at], None if weights is None else weights[at]) for at in members
    )
    if rows.are_out_of_fold:
        bands = tuple(replace(band, values=coarsen_errors(band.values)) for band in bands)
    return Errors(power, difficulty, floor, ceiling, is_nonnegative, edges, bands)


def _find_point_mass(targets: Array) -> float:
    """Return the highest target if enough rows share it to make it a limit, or else infinity."""
    n_highest = np.count_nonzero(targets == targets.max())
    is_mass = n_highest >= max(_LEAST_MASS_ROWS, _LEAST_MASS_SHARE * len(targets))
    return float(targets.max()) if is_mass else np.inf


def _choose_edges(predictions: Array, n_bands: int) -> Array:
    """Cut the predictions into equal bands, but merge any that ties leave half empty."""
    ordered, edges, start = np.sort(predictions), [], 0
    for number in range(1, n_bands):
        edge = ordered[number * len(ordered) // n_bands]
        first = int(np.searchsorted(ordered, edge))
        if 2 * n_bands * (first - start) >= len(ordered) and np.isfinite(edge):
            edges.append(edge)
            start = first
    return np.array(edges, np.float64)


def predict_intervals(
    calibration: Sequence[Errors],
    schema: Schema,
    source: Source,
    features: Array,
    widths: Array | float,
    coverage: float,
    n_jobs: int | None,
) -> Array:
    """Return bounds of shape (n_rows, 2, n_targets). `features` is from `prediction_features`."""
    plain, bounds = plain_schema(schema), np.empty((source.n_rows, 2, len(calibration)))
    read = cache(lambda: plain.read(source))
    for target, errors in enumerate(calibration):
        logs = np.log(widths)
        if errors.difficulty is not None:
            sizes = predict_log_sizes(errors.difficulty, plain, read(), features[target], n_jobs)
            logs = logs + sizes
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            bounds[..., target] = _bound(errors, features[target, 0], logs, 1 - coverage)
    return bounds


def _bound(errors: Errors, predictions: Array, logs: Array | float, alpha: float) -> Array:
    least = 0.0 if errors.is_nonnegative else -np.inf
    if (by_band := _find_tails(errors.bands, alpha)) is None:
        return np.array([least, np.inf])
    tails = by_band[np.searchsorted(errors.edges, predictions, "right")].T
    moves = tails * expected_sizes(predictions, errors.power, logs)
    # Where errors tie, many targets lie right on a bound, and rounding must not shut them out.
    slack = _ROUNDING * (np.abs(predictions) + np.abs(moves))
    low, high = np.where(np.isinf(tails), tails, predictions + moves + slack * [[-1], [1]])
    # An interval that starts at a limit goes on at least to the prediction.
    high = np.where(tails[0] == -np.inf, np.maximum(high, predictions), high)
    low = np.where(tails[1] == np.inf, np.minimum(low, predictions), low)
    return np.column_stack([low, high]).clip(max(least, errors.floor), errors.ceiling)


def _find_tails(bands: Sequence[Scores], alpha: float) -> Array | None:
    """Return each band's lowest and highest score to allow, unless there are too few rows."""
    pooled = cache(lambda: pool(bands))

    def limit(band: Scores, share: float, is_upper: bool) -> float | None:
        tail = band if is_upper else mirror(band)
        if (found := conformal_quantile(tail, share)) is not None:
            return found
        # A band too small for this coverage borrows from the others.
        borrowed = pooled() if is_upper else mirror(pooled())
        found = conformal_quantile(borrowed, max(share, alpha / 2))
        return None if found is None else max(found, tail.values[-1])

    tails = []
    for band in bands:
        shift = _spare_alpha(band, -np.inf, alpha) - _spare_alpha(band, np.inf, alpha)
        low, high = limit(band, alpha / 2 - shift, False), limit(band, alpha / 2 + shift, True)
        if low is None or high is None:
            return None
        tails.append((-low, high))
    return np.array(tails)


def _spare_alpha(band: Scores, limit: float, alpha: float) -> float:
    """Return how much of one tail's miscoverage to give to the other.

    A tail that ends in a point mass at a limit misses none, so it can give up all of its half.
    That fades as the mass becomes the smaller, so that higher coverages give wider intervals.
    """
    share = float(np.average(band.values == limit, weights=band.weights))
    return min(max(2 * share - alpha / 2, 0.0), alpha / 2)
