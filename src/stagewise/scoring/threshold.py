"""The probability from which a classifier gives the second of two classes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stagewise.jit import Array
from stagewise.losses.decisions import DEFAULT_THRESHOLD
from stagewise.params.scorers import COSTS, name_scorer
from stagewise.scoring.formulas import OF_COUNTS, Counts
from stagewise.scoring.scorers import (
    ClassEcho,
    call_scorer,
    ignoring_undefined,
    refusal,
    require_name,
    spell_classes,
)

_FIRST_TRIALS, _LATER_TRIALS, _ROUGH_TRIALS = 200, 24, 16


def weigh_costs(costs: Mapping[str, float], class_weights: Sequence[float]) -> float:
    """Return the threshold of least expected cost (Elkan, 2001).

    Training with `class_weights` multiplies a model's odds by their ratio.
    """
    false_positive, false_negative = (float(costs[name]) for name in COSTS)
    false_positive *= class_weights[1] / class_weights[0]
    return false_positive / (false_positive + false_negative)


def require_tunable(scorer: Any, classes: Array, is_weighted: bool) -> None:
    """Refuse a `scorer` that could not choose a threshold, by trying it on made-up rows."""
    require_name("threshold", scorer, OF_COUNTS)
    targets, probabilities = np.array([0, 1, 0, 0, 1, 1]), np.linspace(0.2, 0.8, 6)
    try:
        tune_threshold(scorer, classes, targets, probabilities, np.ones(6) if is_weighted else None)
    except AttributeError as error:
        raise ValueError(
            f"threshold={name_scorer(scorer)!r} scores probabilities, which no threshold changes. "
            'Give it a scorer of classes, such as "f1" or "balanced_accuracy".'
        ) from error
    except (TypeError, ValueError) as error:
        raise refusal("threshold", scorer, error) from error


def tune_threshold(
    scorer: Any,
    classes: Array,
    targets: Array,
    probabilities: Array,
    weights: Array | None,
    is_rough: bool = False,
) -> float:
    """Return the threshold at which a `scorer` is highest. `targets` are 0 or 1.

    It is midway between two rows' `probabilities`, and of several as good, the nearest to a half.
    """
    values, places = np.unique(probabilities, return_inverse=True)
    thresholds = _list_thresholds(values)
    if isinstance(scorer, str) and scorer in OF_COUNTS:
        cells = np.bincount(2 * places + targets, weights, 2 * len(values)).reshape(-1, 2)
        below = np.vstack([[0, 0], cells.cumsum(axis=0)])[: len(thresholds)].astype(np.float64)
        above = np.vstack([cells[::-1].cumsum(axis=0)[::-1], [0, 0]])[: len(thresholds)]
        counts = Counts(above[:, 1], above[:, 0], below[:, 1], below[:, 0])
        return float(thresholds[_find_best(OF_COUNTS[scorer](counts), thresholds)])
    labels = spell_classes(scorer, classes)
    stand_in, y = ClassEcho(labels), labels[targets]

    def measure(place: int) -> float:
        return call_scorer(scorer, stand_in, labels[(places >= place).view(np.uint8)], y, weights)

    if is_rough:
        tried = _spread(thresholds, _ROUGH_TRIALS)
        return float(thresholds[tried][_find_best([*map(measure, tried)], thresholds[tried])])
    with ignoring_undefined():
        return float(thresholds[_search(measure, thresholds)])


def _list_thresholds(values: Array) -> Array:
    """Return a threshold just below each of some ascending `values`, and any above them all."""
    ends = np.concatenate([[0.0], values, [1.0] * bool(values[-1] < 1)])
    middles = (ends[:-1] + ends[1:]) / 2
    return np.where(middles > ends[:-1], middles, ends[1:])  # No float may lie between two.


def _find_best(scores: Any, thresholds: Array) -> int:
    scores = np.where(np.isnan(scores), -math.inf, scores)
    best = np.flatnonzero(scores == scores.max())
    return int(best[np.abs(thresholds[best] - DEFAULT_THRESHOLD).argmin()])


def _spread(thresholds: Array, n_trials: int) -> Array:
    """Return places that are evenly spaced, by rank and by value. A rare class needs the latter."""
    last = len(thresholds) - 1
    if last < n_trials:
        return np.arange(last + 1)
    by_value = np.searchsorted(
        thresholds, np.linspace(thresholds[0], thresholds[-1], n_trials // 2)
    )
    return np.union1d(np.linspace(0, last, n_trials // 2).round().astype(int), by_value)


def _search(measure: Callable[[int], float], thresholds: Array) -> int:
    """Try a grid of places among the `thresholds`, and then finer ones around the best."""
    scores, tried = dict[int, float](), _spread(thresholds, _FIRST_TRIALS).tolist()
    while True:
        scores |= {place: measure(place) for place in tried}
        places = sorted(scores)
        at = _find_best([scores[place] for place in places], thresholds[places])
        low, high = places[max(at - 2, 0)], places[min(at + 2, len(places) - 1)]
        finer = low + _spread(thresholds[low : high + 1], _LATER_TRIALS)
        if not (tried := [place for place in finer.tolist() if place not in scores]):
            return places[at]
