"""The formulas of a classifier's metrics."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy  # It loads `special`, which is slow, on first use.

from stagewise.evaluation.bands import Outcomes
from stagewise.evaluation.curves import Curve
from stagewise.evaluation.metrics import Metric
from stagewise.evaluation.sampling import Estimate, estimate_mean, estimate_ratio
from stagewise.jit import Array


@dataclass(frozen=True)
class ClassificationRows:
    """What the formulas take. Classes are positions among the model's."""

    truth: Array
    """Each row's class, or -1 for one that the model never saw."""
    weights: Array | None
    chosen: Array
    scores: Array
    """Of shape (n_outputs, n_rows)."""
    probabilities: Array | None
    """Of shape (n_rows, n_classes)."""
    shares: Array
    """Each true class's share of the weight, which is the no-skill forecast without offsets."""
    positive: int
    """Of two classes, the one that is to be found."""

    @property
    def has_two_classes(self) -> bool:
        return len(self.scores) == 1

    @cached_property
    def curve(self) -> Curve:
        """That of the positive class."""
        return self.curve_of(self.positive)

    def curve_of(self, position: int) -> Curve:
        """Return the curve of the class at some `position` against the rest."""
        return Curve(self.truth == position, self.ranking(position), self.weights)

    def ranking(self, position: int) -> Array:
        """Return what orders the rows by their chance of the class at some `position`."""
        if self.has_two_classes:  # Unlike a probability, a score never saturates into ties.
            return self.scores[0] if position else -self.scores[0]
        if self.probabilities is None:
            return self.scores[position]
        return self.probabilities[:, position]

    def outcomes(self, position: int) -> Outcomes:
        """Return whether each row is of the class at `position`, and any probability of that."""
        said = self.probabilities
        expected = np.full(len(self.truth), np.nan) if said is None else said[:, position]
        return Outcomes(self.truth == position, expected, self.ranking(position), self.weights)


def _log_loss(rows: ClassificationRows) -> Estimate:
    """Unlike scikit-learn's, it takes unseen classes and does not clip the probabilities."""
    if (probabilities := rows.probabilities) is None:
        return Estimate(math.nan)
    given = np.maximum(_of_true_class(probabilities, rows.truth), np.finfo(float).tiny)
    return estimate_mean(np.where(rows.truth < 0, np.inf, -np.log(given)), rows.weights)


def _brier(rows: ClassificationRows) -> Estimate:
    if (probabilities := rows.probabilities) is None:
        return Estimate(math.nan)
    given = _of_true_class(probabilities, rows.truth)
    squares = np.einsum("ij,ij->i", probabilities, probabilities) - given**2 + (1 - given) ** 2
    return estimate_mean(_brier_scale(rows) * squares, rows.weights)


def _brier_scale(rows: ClassificationRows) -> float:
    # Two classes' errors are equal, and by custom only one is counted.
    return 0.5 if rows.has_two_classes else 1.0


def _of_true_class(probabilities: Array, truth: Array) -> Array:
    return np.where(truth < 0, 0.0, probabilities[np.arange(len(truth)), truth])


def _mean_auc(rows: ClassificationRows) -> Estimate:
    """Average the AUC of each class against the rest, over the classes where it is defined."""
    areas, influence = [], np.zeros(len(rows.truth))
    for position in np.flatnonzero(np.bincount(rows.truth + 1)[1:]).tolist():
        if (area := rows.curve_of(position).auc()).influence is not None:
            areas.append(area.value)
            influence += area.influence
    if not areas:
        return Estimate(math.nan)
    return Estimate(float(np.mean(areas)), influence / len(areas), rows.truth + 1)


def _where_defined(rows: ClassificationRows, value: float) -> float:
    """Return `value` if any class that is ranked holds some of the rows, but not all."""
    is_ranked = rows.truth == rows.positive if rows.has_two_classes else rows.truth >= 0
    return value if is_ranked.any() and np.ptp(rows.truth) else math.nan


def _accuracy(rows: ClassificationRows) -> Estimate:
    return estimate_mean(rows.chosen == rows.truth, rows.weights)


def _hit_rate(rows: ClassificationRows, among: Array) -> Estimate:
    """Return the share of right answers where `among`, the truth or the choice, is positive."""
    counted = among == rows.positive
    return estimate_ratio(counted & (rows.chosen == rows.truth), counted, rows.weights)


def _mean_recall(rows: ClassificationRows) -> Estimate:
    """Average the share of each true class that is found, so that a rare one counts in full."""
    strata, is_right = rows.truth + 1, rows.chosen == rows.truth
    totals = np.bincount(strata, rows.weights)
    hits = np.bincount(strata, is_right if rows.weights is None else rows.weights * is_right)
    n_classes, recalls = np.count_nonzero(totals), hits / np.where(totals > 0, totals, 1)
    influence = (is_right - recalls[strata]) * (totals.sum() / n_classes / totals[strata])
    return Estimate(float(recalls.sum() / n_classes), influence, strata)


def _entropy(rows: ClassificationRows) -> float:
    return scipy.special.entr(rows.shares).sum()


def _brier_of_shares(rows: ClassificationRows) -> float:
    return _brier_scale(rows) * float(rows.shares @ (1 - rows.shares))


_Metric = Metric[ClassificationRows]
_ACCURACY = _Metric(
    "accuracy", "Accuracy", _accuracy, "logit", True, for_shares=lambda rows: rows.shares.max()
)
_AUC = _Metric("auc", "AUC", _mean_auc, "logit", for_shares=lambda rows: _where_defined(rows, 0.5))
_OF_PROBABILITIES = [
    _Metric("log_loss", "Log loss", _log_loss, "log", for_shares=_entropy),
    _Metric("brier", "Brier score", _brier, "log", for_shares=_brier_of_shares),
]
# Accuracy comes last, since never predicting a rare class scores well on it.
TWO_CLASS_METRICS: list[_Metric] = [
    _AUC._replace(formula=lambda rows: rows.curve.auc(), is_headline=True),
    _Metric(
        "average_precision",
        "Average precision",
        lambda rows: rows.curve.average_precision(),
        "logit",
        is_headline=True,
        for_shares=lambda rows: _where_defined(rows, rows.curve.prevalence),
    ),
    _Metric(
        "ks",
        "KS",
        lambda rows: rows.curve.ks(),
        "logit",
        for_shares=lambda rows: _where_defined(rows, 0.0),
    ),
    *_OF_PROBABILITIES,
    _Metric("recall", "Recall", lambda rows: _hit_rate(rows, rows.truth), "logit", True, False),
    _Metric(
        "precision", "Precision", lambda rows: _hit_rate(rows, rows.chosen), "logit", True, False
    ),
    _ACCURACY,
]
MANY_CLASS_METRICS: list[_Metric] = [
    _ACCURACY,
    _Metric(
        "mean_recall",
        "Mean recall",
        _mean_recall,
        "logit",
        is_headline=True,
        for_shares=lambda rows: 1 / np.count_nonzero(rows.shares),
    ),
    _AUC,
    *_OF_PROBABILITIES,
]
