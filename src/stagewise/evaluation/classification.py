"""A classifier's evaluation: its confusion report, its metrics and its gains."""

import math
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from stagewise.data.source import listed
from stagewise.data.targets import as_labels
from stagewise.data.weights import read_weights
from stagewise.evaluation.bands import Columns, measure_gains, tabulate_gains
from stagewise.evaluation.class_metrics import (
    MANY_CLASS_METRICS,
    TWO_CLASS_METRICS,
    ClassificationRows,
)
from stagewise.evaluation.confusion import ConfusionReport, encode_together
from stagewise.evaluation.groups import Cells
from stagewise.evaluation.metrics import Evaluation
from stagewise.evaluation.printing import Section, count_rows, percent
from stagewise.evaluation.sampling import Sample
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.losses.decisions import DEFAULT_THRESHOLD, choose_classes
from stagewise.losses.labels import Labels, PartitionedLabels
from stagewise.losses.logistic import LogLoss

_RARE_SHARE = 1 / 3
LABEL_MEASURES = {
    "auc": "AUC",
    "average_precision": "Avg. prec.",
    "log_loss": "Log loss",
    "brier": "Brier score",
    "sensitivity": "Recall",
    "positive_predictive_value": "Precision",
    "f1": "F1",
    "accuracy": "Accuracy",
}
"""The columns of the table for several labels."""


class Predictions(NamedTuple):
    """What a classifier predicts for some rows."""

    classes: Array
    chosen: Array
    """Each row's predicted position in `classes`."""
    scores: Array
    """Raw scores, of shape (n_outputs, n_rows)."""
    probabilities: Array | None
    """Of shape (n_rows, n_classes), where the loss gives them."""
    threshold: float | None = None
    """Of two classes, the probability from which the second is chosen."""

    @classmethod
    def of(
        cls, loss: BaseLoss, classes: Array, scores: Array, threshold: float | None = None
    ) -> Self:
        """Return what `scores`, of shape (n_outputs, n_rows), come to under `loss`."""
        probabilities = loss.probabilities(scores) if loss.has_probabilities else None
        chosen = choose_classes(loss, scores, DEFAULT_THRESHOLD if threshold is None else threshold)
        return cls(classes, chosen, scores, probabilities, threshold)

    def take(self, rows: Array | slice) -> Self:
        """Return the predictions of some rows."""
        probabilities = None if self.probabilities is None else self.probabilities[rows]
        chosen, scores = self.chosen[rows], self.scores[:, rows]
        return self._replace(chosen=chosen, scores=scores, probabilities=probabilities)


class Offsets(NamedTuple):
    """The known part of the raw scores, of shape (n_outputs, n_rows), and the loss of those."""

    values: Array
    loss: BaseLoss


def match_rows(
    predictions: Predictions, y: Any, sample_weight: Any, positive: Any
) -> tuple[ClassificationRows, list[Any], Array, Array]:
    """Pair `predictions` with the labels of the rows that have weight.

    Also return the classes of both, and the positions among them of the model's and each row's.
    """
    weights, rows = read_weights(sample_weight, len(predictions.chosen))
    labels, said = as_labels(y, len(predictions.chosen))[rows], predictions.take(rows)
    classes, (known, actual) = encode_together({"the model": said.classes, "y": labels})
    positions = np.full(len(classes), -1)
    positions[known] = np.arange(len(known))
    totals, sought = np.bincount(actual, weights), int(classes[known[0]] != positive)
    forecast, shares = (said.chosen, said.scores, said.probabilities), totals / totals.sum()
    matched = ClassificationRows(positions[actual], weights, *forecast, shares, sought)
    return matched, classes, known, actual


class ClassifierEvaluation(ConfusionReport, Evaluation):
    """A confusion report with `log_loss`, `auc` and `brier`.

    Two classes add `average_precision`, `ks`, `gains` and the `threshold`, and more `mean_recall`.
    `baseline` maps the metrics to their values for a forecast with no skill: one that gives every
    row the classes' shares among the rows measured. With offsets it is the best constant plus
    those, and its accuracy is also the `no_information_rate`.
    """

    log_loss: float
    auc: float
    brier: float
    average_precision: float
    ks: float
    mean_recall: float
    gains: Columns | None = None
    sought: Any
    """Of a model's two classes, the positive one, even if the rows bring a third."""
    flagged: float
    """The share of the rows that it is predicted for."""

    def __init__(
        self,
        predictions: Predictions,
        y: Any,
        sample_weight: Any,
        positive: Any,
        offsets: Offsets | None = None,
    ) -> None:
        rows, classes, known, actual = match_rows(predictions, y, sample_weight, positive)
        self.unseen_classes = [classes[at] for at in np.setdiff1d(range(len(classes)), known)]
        self._has_offsets, no_skill = offsets is not None, None
        if offsets is not None:
            kept = read_weights(sample_weight, len(predictions.chosen))[1]
            with_offsets = Labels(rows.truth, rows.weights, offsets.values[:, kept])
            scores = _no_skill_scores(offsets.loss, len(known), with_offsets)
            _, chosen, _, shares, _ = Predictions.of(offsets.loss, predictions.classes, scores)
            no_skill = replace(rows, chosen=chosen, scores=scores, probabilities=shares)
        metrics = TWO_CLASS_METRICS if rows.has_two_classes else MANY_CLASS_METRICS
        self._measure(metrics, rows, no_skill, Sample(rows.weights, len(actual)))
        rate = None if no_skill is None else self.baseline["accuracy"]
        super().__init__(classes, actual, known[rows.chosen], rows.weights, positive, rate)
        self.baseline["accuracy"] = self.no_information_rate  # The table's sum, to the last bit.
        if self._are_counts and not math.isnan(self.accuracy_interval[0]):
            self.interval["accuracy"] = self.accuracy_interval
        self.threshold = predictions.threshold
        if rows.has_two_classes:
            self._measure_positive_class(rows, [classes[at] for at in known])

    def _measure_positive_class(self, rows: ClassificationRows, pair: list[Any]) -> None:
        self._pair, self.sought, outcomes = pair, pair[rows.positive], rows.outcomes(rows.positive)
        self.gains, self.actual_interval = measure_gains(outcomes), outcomes.actual_interval()
        self.mean_actual, self.mean_expected, self.flagged = (
            float(np.average(values, weights=rows.weights))
            for values in (outcomes.actual, outcomes.expected, rows.chosen == rows.positive)
        )

    def key_figures(self) -> Cells:
        if self.mean_actual is None or self.mean_expected is None:
            return self._figures("accuracy", "mean_recall", "auc", "log_loss")
        cells: Cells = {
            "Actual": percent(self.mean_actual),
            "Expected": percent(self.mean_expected),
            "Flagged": percent(self.flagged),
        }
        return cells | self._figures("auc", "recall", "precision")

    def sections(self) -> list[Section]:
        title = f"Classification of {count_rows(self.n_rows, self.is_weighted)}"
        sections = [self._tabulate(title, self._list_notes()), *self.group_sections()]
        if self.gains is not None and self.mean_actual and len(self.gains["rows"]) > 1:
            sections.append(tabulate_gains(self.gains, self.sought, not math.isnan(self.brier)))
        return [*sections, *super().sections()]

    def _list_notes(self) -> list[str]:
        notes = [] if self.mean_actual is None else self._describe_decisions(self.mean_actual)
        no_skill = "gives every row the classes' shares among these rows"
        if self._has_offsets:
            no_skill = "is the best constant for these rows, plus the offset"
        notes.append(f"The no-skill forecast {no_skill}.")
        if math.isnan(self.log_loss):
            notes.append("Log loss and Brier score need probabilities, which this loss lacks.")
        if self.unseen_classes:
            notes.append(
                f"The model never saw {listed(self.unseen_classes)}, so those rows count as "
                "mistakes, with a probability of zero."
            )
        return notes

    def _describe_decisions(self, share: float) -> list[str]:
        first, second = self._pair
        lines = [
            f"The positive class is {self.sought!r}: {percent(share)} of the rows have it, and it "
            f"is predicted for {percent(self.flagged)}."
        ]
        if self.threshold is not None:
            lines.append(f"Threshold: {self.threshold:.4g}, on the probability of {second!r}.")
        if 0 < 1 - share < _RARE_SHARE and self.sought == second:
            lines.append(f"To measure the rarer class, name {first!r} as the positive one.")
        return lines

    def to_dict(self) -> dict[str, Any]:
        others = {name: getattr(self, name) for name in ("unseen_classes", "threshold", "gains")}
        return Evaluation.to_dict(self) | super().to_dict() | others


def _no_skill_scores(loss: BaseLoss, n_classes: int, rows: Labels) -> Array:
    """Return the offsets plus the best intercept. Targets are class codes, or -1 if unseen."""
    assert rows.offsets is not None
    if not (seen := rows.targets >= 0).any():
        return rows.offsets
    weights = None if rows.weights is None else rows.weights[seen]
    known = PartitionedLabels.of(rows.targets[seen], weights, rows.offsets.compress(seen, axis=1))
    # A custom loss that was loaded without its code has no intercept to give.
    return rows.scores((loss if loss.has_code else LogLoss(n_classes)).intercept(known))
