"""Calibrates a regressor: ranks its held-out errors, each divided by its expected size.

The errors keep their signs, so skewed noise gives skewed intervals. They are ranked within bands
of the prediction, since their shape often changes with it, as that of counts does.
"""

import numpy as np

from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.calibration import Errors
from stagewise.model.fitted import FittedModel
from stagewise.uncertainty.held_out import HeldOutRows
from stagewise.uncertainty.inputs import prediction_features
from stagewise.uncertainty.ranks import count_effective, rank
from stagewise.uncertainty.spread import DifficultyFitter

_BAND_ROWS, _BAND_ROWS_WITH_A_PILE, _MOST_BANDS = 1000, 250, 12
_LEAST_PILE_ROWS, _LEAST_PILE_SHARE = 5, 0.01
_SMALLEST_MEAN, _LARGEST_SIZE = 1e-150, 1e300


def calibrate_errors(
    model: FittedModel, loss: BaseLoss, rows: HeldOutRows, fitter: DifficultyFitter
) -> tuple[Errors, ...]:
    """Return the errors of each target."""
    dataset = rows.dataset
    columns = dataset.targets.astype(np.float64).reshape(len(dataset), -1).T
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        features = prediction_features(model, loss, rows.scores, dataset.offsets)
        pairs = zip(columns, features, strict=True)
        return tuple(_calibrate_target(*pair, rows, loss, fitter) for pair in pairs)


def expected_sizes(predictions: Array, power: float, logs: Array | float) -> Array:
    """Return what to divide errors by, given what any difficulty model says of their rows."""
    return np.clip(predictions, _SMALLEST_MEAN, _LARGEST_SIZE) ** power * np.exp(logs)


def _calibrate_target(
    targets: Array, features: Array, rows: HeldOutRows, loss: BaseLoss, fitter: DifficultyFitter
) -> Errors:
    predictions, weights = features[0], rows.weights
    power = min(loss.variance_power / 2, 1.0)  # A model file allows no more.
    errors = targets - predictions
    sizes = np.fmin(np.abs(errors) / expected_sizes(predictions, power, 0.0), _LARGEST_SIZE)
    difficulty, logs = fitter.fit(sizes, features)
    scores = np.nan_to_num(errors / expected_sizes(predictions, power, logs))
    is_nonnegative = bool(loss.link.is_log_mean and targets.min() >= 0)
    floor, ceiling = -np.inf, np.inf
    if rows.dataset.offsets is None:  # Another offset could take a target past any pile.
        floor, ceiling = -_find_pile(-targets), _find_pile(targets)
    if is_nonnegative and not targets.all():
        floor = 0.0
    # A row at a limit says only that its error went at least so far.
    scores[targets == ceiling], scores[targets == floor] = np.inf, -np.inf
    n_bands = count_effective(weights, len(targets))
    n_bands /= _BAND_ROWS_WITH_A_PILE if np.isinf(scores).any() else _BAND_ROWS
    edges = _choose_edges(predictions, min(int(n_bands), _MOST_BANDS))
    numbers = np.searchsorted(edges, predictions, "right")
    members = [np.flatnonzero(numbers == number) for number in range(len(edges) + 1)]
    bands = tuple(rank(scores[own], None if weights is None else weights[own]) for own in members)
    return Errors(power, difficulty, floor, ceiling, is_nonnegative, edges, bands)


def _find_pile(targets: Array) -> float:
    """Return the highest target if so many rows share it that it must be a limit, or infinity."""
    n_highest = np.count_nonzero(targets == targets.max())
    is_pile = n_highest >= max(_LEAST_PILE_ROWS, _LEAST_PILE_SHARE * len(targets))
    return float(targets.max()) if is_pile else np.inf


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
