"""Prediction intervals: each prediction, plus the errors at both tails, at its row's scale."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from stagewise.data.schema import Schema
from stagewise.data.source import Source
from stagewise.data.table import Table
from stagewise.jit import Array
from stagewise.model.calibration import DifficultyModel, Errors, Scores, count_levels, plain_schema
from stagewise.threads import blocks
from stagewise.uncertainty.errors import expected_sizes
from stagewise.uncertainty.inputs import gather, join
from stagewise.uncertainty.ranks import mirror, pool, upper_limit

_BLOCK_ROWS = 2**15
_ROUNDING = 4 * np.finfo(np.float64).eps


def predict_intervals(
    calibration: Sequence[Errors],
    schema: Schema,
    source: Source,
    features: Array,
    coverage: float,
    n_jobs: int | None,
) -> Array:
    """Return bounds of shape `(rows, 2, targets)`."""
    plain, bounds = plain_schema(schema), np.empty((source.n_rows, 2, len(calibration)))
    read = cache(lambda: plain.read(source))
    for target, (errors, own) in enumerate(zip(calibration, features, strict=True)):
        difficulty = errors.difficulty
        logs = 0.0 if difficulty is None else _predict_logs(difficulty, plain, read(), own, n_jobs)
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            bounds[..., target] = _bound(errors, own[0], logs, 1 - coverage)
    return bounds


def _predict_logs(
    difficulty: DifficultyModel, plain: Schema, table: Table, features: Array, n_jobs: int | None
) -> Array:
    direct, logs = count_levels(plain, difficulty.inputs)[0], np.empty(table.n_rows)
    for rows in blocks(table.n_rows, _BLOCK_ROWS):  # A sparse table is made dense by the block.
        matrix = gather(table, difficulty.inputs, rows)
        effects = difficulty.level_effects.items()
        seen = {place: own[matrix[:, place].astype(np.intp)] for place, own in effects}
        joined = join(matrix, direct, seen, features[:, rows])
        logs[rows] = difficulty.predictor.scores(joined, None, difficulty.forest.n_rounds, n_jobs)[
            0
        ]
    return logs


def _bound(errors: Errors, predictions: Array, logs: Array | float, risk: float) -> Array:
    least = 0.0 if errors.is_nonnegative else -np.inf
    if (by_band := _find_tails(errors.bands, risk)) is None:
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


def _find_tails(bands: Sequence[Scores], risk: float) -> Array | None:
    """Return each band's lowest and highest score to allow, unless there are too few rows."""
    pooled = cache(lambda: pool(bands))

    def limit(band: Scores, share: float, is_upper: bool) -> float | None:
        own = band if is_upper else mirror(band)
        found = upper_limit(own, share)
        if found is not None:
            return found
        # A band too small for this coverage borrows from the others.
        found = upper_limit(pooled() if is_upper else mirror(pooled()), max(share, risk / 2))
        return None if found is None else max(found, own.values[-1])

    tails = []
    for band in bands:
        shift = _spare_risk(band, -np.inf, risk) - _spare_risk(band, np.inf, risk)
        low, high = limit(band, risk / 2 - shift, False), limit(band, risk / 2 + shift, True)
        if low is None or high is None:
            return None
        tails.append((-low, high))
    return np.array(tails)


def _spare_risk(band: Scores, limit: float, risk: float) -> float:
    """Return how much of one tail's risk to hand to the other.

    A tail that ends in a pile of rows at a limit misses none, so it can give up all of its half.
    That fades as the pile becomes the smaller, so that higher coverages give wider intervals.
    """
    share = float(np.average(band.values == limit, weights=band.weights))
    return min(max(2 * share - risk / 2, 0.0), risk / 2)
