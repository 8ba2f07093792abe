"""Measures a classifier: its confusion report, and how good its scores and probabilities are."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import scipy  # It loads `special`, which is slow, on first use.

from stagewise.data.source import listed
from stagewise.data.targets import as_labels
from stagewise.data.weights import read_weights
from stagewise.evaluation.confusion import ConfusionReport
from stagewise.evaluation.inputs import encode_together
from stagewise.evaluation.no_skill import no_skill_class_scores
from stagewise.evaluation.printing import Section, count_rows
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.losses.labels import Labels

_MEASURES = {"accuracy": "Accuracy", "log_loss": "Log loss", "auc": "AUC", "brier": "Brier score"}
LABEL_MEASURES = _MEASURES | {
    "sensitivity": "Recall",
    "positive_predictive_value": "Precision",
    "f1": "F1",
}


class Predictions(NamedTuple):
    """What a classifier says about some rows."""

    classes: Array
    chosen: Array
    """Each row's predicted position in `classes`."""
    scores: Array
    """Raw scores, of shape `(outputs, rows)`."""
    probabilities: Array | None
    """Of shape `(rows, classes)`, where the loss gives them."""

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


class ClassifierEvaluation(ConfusionReport):
    """A confusion report with `log_loss`, `auc` and `brier`.

    `baseline` maps those and `accuracy` to their values for a forecast with no skill: one that
    gives every row the classes' shares among the rows measured. With offsets it is the best
    constant plus those, and its accuracy is also the `no_information_rate`.
    """

    def __init__(
        self,
        said: Predictions,
        y: Any,
        sample_weight: Any,
        positive: Any,
        offsets: Offsets | None = None,
    ) -> None:
        weights, rows = read_weights(sample_weight, len(said.chosen))
        labels, said = as_labels(y, len(said.chosen))[rows], said.take(rows)
        classes, (known, actual) = encode_together({"the model": said.classes, "y": labels})
        positions = np.full(len(classes), -1)
        positions[known] = np.arange(len(known))
        self.unseen_classes = [classes[at] for at in np.flatnonzero(positions < 0)]
        truth, self._has_offsets = positions[actual], offsets is not None
        self.auc, self.log_loss, self.brier = _measure_scores(said, truth, weights)
        if offsets is None:
            totals = np.bincount(actual, weights)
            shares = totals / totals.sum()
            accuracy, auc = None, math.nan if math.isnan(self.auc) else 0.5
            log_loss = float(scipy.special.entr(shares).sum())
            brier = _brier_scale(said) * float(shares @ (1 - shares))
        else:
            measured = Labels(truth, weights, offsets.values[:, rows])
            scores = no_skill_class_scores(offsets.loss, len(known), measured)
            no_skill = Predictions.of(offsets.loss, said.classes, scores)
            accuracy = float(np.average(no_skill.chosen == truth, weights=weights))
            auc, log_loss, brier = _measure_scores(no_skill, truth, weights)
        super().__init__(classes, actual, known[said.chosen], weights, positive, accuracy)
        self.baseline = {
            "accuracy": self.no_information_rate,
            "log_loss": log_loss,
            "auc": auc,
            "brier": brier,
        }

    @property
    def headline(self) -> dict[str, float]:
        """The figures to quote first, by their names in a sentence."""
        return {"accuracy": self.accuracy}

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
        rows = [(text, getattr(self, key), self.baseline[key]) for key, text in _MEASURES.items()]
        title = f"Classification of {count_rows(self.n_rows, self.is_weighted)}"
        return [Section(title, ["", "Model", "No skill"], rows, notes), *super().sections()]

    def to_dict(self) -> dict[str, Any]:
        names = (*_MEASURES, "baseline", "unseen_classes")
        return {**super().to_dict(), **{name: getattr(self, name) for name in names}}


def _measure_scores(
    said: Predictions, truth: Array, weights: Array | None
) -> tuple[float, float, float]:
    """Return the AUC, log loss and Brier score. `truth` holds positions in `said.classes`."""
    if said.probabilities is None:
        return _mean_auc(truth, said.scores, weights), math.nan, math.nan
    # One score ranks two classes, and unlike a probability it never saturates into ties.
    rankings = said.scores if len(said.classes) == 2 else said.probabilities.T
    log_loss, squares = _probability_errors(truth, said.probabilities, weights)
    return _mean_auc(truth, rankings, weights), log_loss, _brier_scale(said) * squares


def _brier_scale(said: Predictions) -> float:
    # Two classes' errors are equal, and by custom only one is counted.
    return 0.5 if len(said.classes) == 2 else 1.0


def _probability_errors(
    truth: Array, probabilities: Array, weights: Array | None
) -> tuple[float, float]:
    """Return the mean log loss and sum of squared errors. A `truth` of -1 is an unseen class.

    scikit-learn's versions refuse unseen classes, and clip the probabilities.
    """
    given = np.where(truth < 0, 0.0, probabilities[np.arange(len(truth)), truth])
    losses = np.where(truth < 0, np.inf, -np.log(np.maximum(given, np.finfo(float).tiny)))
    squares = np.einsum("ij,ij->i", probabilities, probabilities) - given**2 + (1 - given) ** 2
    return float(np.average(losses, weights=weights)), float(np.average(squares, weights=weights))


def _mean_auc(truth: Array, rankings: Array, weights: Array | None) -> float:
    """Average the AUC of each class against the rest, over the classes where it is defined."""
    amounts = np.ones(len(truth)) if weights is None else weights / weights.max()
    areas = []
    for code, ranking in enumerate(rankings, start=1 if len(rankings) == 1 else 0):
        members = truth == code
        if members.any() and not members.all():
            areas.append(_auc(members, ranking, amounts))
    return float(np.mean(areas)) if areas else math.nan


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
    beaten = (
        below[ranked.searchsorted(others, "left")] + below[ranked.searchsorted(others, "right")]
    )
    return 1 - float(np.average(beaten, weights=weights[~members]) / (2 * below[-1]))
