"""A classifier's metrics: its confusion report, and how good its scores and probabilities are."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import scipy  # It loads `special`, which is slow, on first use.

from stagewise.data.source import listed
from stagewise.data.targets import as_labels
from stagewise.data.weights import read_weights
from stagewise.evaluation.confusion import ConfusionReport, encode_together
from stagewise.evaluation.metrics import Evaluation, Metric
from stagewise.evaluation.printing import Section, count_rows
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.losses.labels import Labels, PartitionedLabels
from stagewise.losses.logistic import LogLoss


class Predictions(NamedTuple):
    """What a classifier predicts for some rows."""

    classes: Array
    chosen: Array
    """Each row's predicted position in `classes`."""
    scores: Array
    """Raw scores, of shape (n_outputs, n_rows)."""
    probabilities: Array | None
    """Of shape (n_rows, n_classes), where the loss gives them."""

    @classmethod
    def of(cls, loss: BaseLoss, classes: Array, scores: Array) -> Self:
        """Return what `scores`, of shape (n_outputs, n_rows), come to under `loss`."""
        probabilities = loss.probabilities(scores) if loss.has_probabilities else None
        return cls(classes, choose_classes(scores), scores, probabilities)

    def take(self, rows: Array | slice) -> Self:
        """Return the predictions of some rows."""
        probabilities = None if self.probabilities is None else self.probabilities[rows]
        return type(self)(self.classes, self.chosen[rows], self.scores[:, rows], probabilities)


class Offsets(NamedTuple):
    """The known part of the raw scores, of shape (n_outputs, n_rows), and the loss of those."""

    values: Array
    loss: BaseLoss


def choose_classes(scores: Array) -> Array:
    """Return the position of each row's predicted class. `scores` has shape (n_outputs, n_rows)."""
    return (scores[0] > 0).astype(np.intp) if len(scores) == 1 else scores.argmax(axis=0)


class ClassificationRows(NamedTuple):
    """What the formulas take."""

    truth: Array
    """Each row's position in the model's classes, or -1 for a class that it never saw."""
    weights: Array | None
    predictions: Predictions
    shares: Array
    """Each true class's share of the weight, which is the no-skill forecast without offsets."""

    def mean(self, values: Array) -> float:
        """Return the weighted mean of `values`, which has one for each row."""
        return float(np.average(values, weights=self.weights))


def _log_loss(rows: ClassificationRows) -> float:
    """Unlike scikit-learn's, it takes unseen classes and does not clip the probabilities."""
    if (probabilities := rows.predictions.probabilities) is None:
        return math.nan
    given = np.maximum(_of_true_class(probabilities, rows.truth), np.finfo(float).tiny)
    return rows.mean(np.where(rows.truth < 0, np.inf, -np.log(given)))


def _brier(rows: ClassificationRows) -> float:
    if (probabilities := rows.predictions.probabilities) is None:
        return math.nan
    given = _of_true_class(probabilities, rows.truth)
    squares = np.einsum("ij,ij->i", probabilities, probabilities) - given**2 + (1 - given) ** 2
    return _brier_scale(rows) * rows.mean(squares)


def _brier_scale(rows: ClassificationRows) -> float:
    # Two classes' errors are equal, and by custom only one is counted.
    return 0.5 if len(rows.predictions.classes) == 2 else 1.0


def _of_true_class(probabilities: Array, truth: Array) -> Array:
    return np.where(truth < 0, 0.0, probabilities[np.arange(len(truth)), truth])


def _mean_auc(rows: ClassificationRows) -> float:
    """Average the AUC of each class against the rest, over the classes where it is defined."""
    classes, _, scores, probabilities = rows.predictions
    # One score ranks two classes, and unlike a probability it never saturates into ties.
    rankings = scores if probabilities is None or len(classes) == 2 else probabilities.T
    given, areas = rows.weights, []
    weights = np.ones(len(rows.truth)) if given is None else given / given.max()
    for code, ranking in enumerate(rankings, start=1 if len(rankings) == 1 else 0):
        members = rows.truth == code
        if members.any() and not members.all():
            areas.append(_auc(members, ranking, weights))
    return float(np.mean(areas)) if areas else math.nan


def _auc_of_shares(rows: ClassificationRows) -> float:
    """Return a half, if any class that has a score holds some of the rows, but not all."""
    is_scored = rows.truth == 1 if len(rows.predictions.scores) == 1 else rows.truth >= 0
    return 0.5 if is_scored.any() and np.ptp(rows.truth) else math.nan


def _auc(members: Array, ranking: Array, weights: Array) -> float:
    """Return the chance that a member outranks another row, with ties as half.

    Only the members are sorted. `roc_auc_score` sorts every row again for each class, which is too
    slow for thousands of them.
    """
    order = np.argsort(ranking[members])
    ranked, others = ranking[members][order], ranking[~members]
    if (weights == 1).all():  # Ascending searches stay in the cache.
        others = np.sort(others)
    below = np.concatenate([[0.0], np.cumsum(weights[members][order])])
    first, last = ranked.searchsorted(others, "left"), ranked.searchsorted(others, "right")
    beaten = below[first] + below[last]
    return 1 - float(np.average(beaten, weights=weights[~members]) / (2 * below[-1]))


def _accuracy(rows: ClassificationRows) -> float:
    return rows.mean(rows.predictions.chosen == rows.truth)


def _entropy(rows: ClassificationRows) -> float:
    return scipy.special.entr(rows.shares).sum()


def _brier_of_shares(rows: ClassificationRows) -> float:
    return _brier_scale(rows) * float(rows.shares @ (1 - rows.shares))


CLASSIFICATION_METRICS: list[Metric[ClassificationRows]] = [
    Metric("accuracy", "Accuracy", _accuracy, True, for_shares=lambda rows: rows.shares.max()),
    Metric("log_loss", "Log loss", _log_loss, for_shares=_entropy),
    Metric("auc", "AUC", _mean_auc, for_shares=_auc_of_shares),
    Metric("brier", "Brier score", _brier, for_shares=_brier_of_shares),
]
LABEL_MEASURES = {metric.name: metric.label for metric in CLASSIFICATION_METRICS} | {
    "sensitivity": "Recall",
    "positive_predictive_value": "Precision",
    "f1": "F1",
}
"""The columns of the table for several labels."""


class ClassifierEvaluation(ConfusionReport, Evaluation):
    """A confusion report with `log_loss`, `auc` and `brier`.

    `baseline` maps those and `accuracy` to their values for a forecast with no skill: one that
    gives every row the classes' shares among the rows measured. With offsets it is the best
    constant plus those, and its accuracy is also the `no_information_rate`.
    """

    log_loss: float
    auc: float
    brier: float

    def __init__(
        self,
        predictions: Predictions,
        y: Any,
        sample_weight: Any,
        positive: Any,
        offsets: Offsets | None = None,
    ) -> None:
        weights, rows = read_weights(sample_weight, len(predictions.chosen))
        labels, predictions = as_labels(y, len(predictions.chosen))[rows], predictions.take(rows)
        classes, (known, actual) = encode_together({"the model": predictions.classes, "y": labels})
        positions = np.full(len(classes), -1)
        positions[known] = np.arange(len(known))
        self.unseen_classes = [classes[at] for at in np.flatnonzero(positions < 0)]
        truth, totals = positions[actual], np.bincount(actual, weights)
        measured = ClassificationRows(truth, weights, predictions, totals / totals.sum())
        self._has_offsets, no_skill = offsets is not None, None
        if offsets is not None:
            with_offsets = Labels(truth, weights, offsets.values[:, rows])
            scores = _no_skill_scores(offsets.loss, len(known), with_offsets)
            forecast = Predictions.of(offsets.loss, predictions.classes, scores)
            no_skill = measured._replace(predictions=forecast)
        self._measure(CLASSIFICATION_METRICS, measured, no_skill)
        predicted = known[predictions.chosen]
        rate = None if no_skill is None else self.baseline["accuracy"]
        super().__init__(classes, actual, predicted, weights, positive, rate)
        self.baseline["accuracy"] = self.no_information_rate  # The table's sum, to the last bit.

    def sections(self) -> list[Section]:
        notes = ["The no-skill forecast gives every row the classes' shares among these rows."]
        if self._has_offsets:
            notes = ["The no-skill forecast is the best constant for these rows, plus the offset."]
        if math.isnan(self.log_loss):
            notes.append("Log loss and Brier score need probabilities, which this loss lacks.")
        if self.unseen_classes:
            notes.append(
                f"The model never saw {listed(self.unseen_classes)}, so those rows count as "
                "mistakes, with a probability of zero."
            )
        title = f"Classification of {count_rows(self.n_rows, self.is_weighted)}"
        return [self._tabulate(title, notes), *super().sections()]

    def to_dict(self) -> dict[str, Any]:
        names = *self._values, "baseline", "unseen_classes"
        return super().to_dict() | {name: getattr(self, name) for name in names}


def _no_skill_scores(loss: BaseLoss, n_classes: int, rows: Labels) -> Array:
    """Return the offsets plus the best intercept. Targets are class codes, or -1 if unseen."""
    assert rows.offsets is not None
    if not (seen := rows.targets >= 0).any():
        return rows.offsets
    weights = None if rows.weights is None else rows.weights[seen]
    known = PartitionedLabels.of(rows.targets[seen], weights, rows.offsets.compress(seen, axis=1))
    # A custom loss that was loaded without its code has no intercept to give.
    return rows.scores((loss if loss.has_code else LogLoss(n_classes)).intercept(known))
