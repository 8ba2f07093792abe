"""The confusion table, and the statistics that caret's `confusionMatrix` draws from it."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from stagewise.data.source import listed
from stagewise.data.targets import as_labels
from stagewise.data.weights import read_weights
from stagewise.evaluation import significance
from stagewise.evaluation.confusion_tables import CLASS_STATISTICS, confusion_sections
from stagewise.evaluation.inputs import encode_together
from stagewise.evaluation.printing import Report, Section
from stagewise.jit import Array

_OVERALL = (
    *("n_rows", "classes", "positive", "accuracy", "accuracy_interval", "no_information_rate"),
    *("accuracy_p_value", "kappa", "mcnemar_p_value"),
)
_MOST_LISTED_CLASSES = 1000


class ConfusionReport(Report):
    """Predicted classes against true ones. A statistic that is undefined is NaN.

    The statistics of a class, from `sensitivity` on, are numbers for the `positive` class. With
    more than two classes and none chosen as positive, they are arrays in the order of `classes`.
    `by_class` always has the arrays.
    """

    sensitivity: float | Array
    specificity: float | Array
    positive_predictive_value: float | Array
    negative_predictive_value: float | Array
    precision: float | Array
    recall: float | Array
    f1: float | Array
    prevalence: float | Array
    detection_rate: float | Array
    detection_prevalence: float | Array
    balanced_accuracy: float | Array

    def __init__(
        self,
        classes: list[Any],
        actual: Array,
        predicted: Array,
        weights: Array | None,
        positive: Any,
        no_information_rate: float | None = None,
    ) -> None:
        self.classes, self.n_rows, self.is_weighted = classes, len(actual), weights is not None
        self.sparse_table = table = _tabulate(len(classes), actual, predicted, weights)
        hits, truths, calls = table.diagonal(), table.sum(axis=0), table.sum(axis=1)
        total = truths.sum()
        self.accuracy = float(hits.sum() / total)
        commonest = float(truths.max() / total)
        self.no_information_rate = commonest if no_information_rate is None else no_information_rate
        chance = (truths / total) @ (calls / calls.sum())
        self.kappa = float(_ratio(self.accuracy - chance, 1 - chance))
        self.accuracy_interval = (math.nan, math.nan)
        self.accuracy_p_value = self.mcnemar_p_value = math.nan
        if table.dtype.kind == "i":  # The tests are about counts, which other weights are not.
            trials = int(hits.sum()), int(total)
            self.accuracy_interval = significance.exact_interval(*trials)
            self.accuracy_p_value = significance.p_value_above(*trials, self.no_information_rate)
            self.mcnemar_p_value = significance.mcnemar_p_value(table)
        self.by_class = _one_against_rest(hits, truths, calls)
        chosen = _find_positive(classes, positive)
        self.positive = None if chosen is None else classes[chosen]
        for name, values in self.by_class.items():
            setattr(self, name, values if chosen is None else float(values[chosen]))

    @cached_property
    def table(self) -> Array:
        """The counts, as caret has them: a row for each prediction, a column for each reference.

        That is the transpose of scikit-learn's `confusion_matrix`.
        """
        return self.sparse_table.toarray()

    def commonest(self, count: int) -> Array:
        """Return the positions, in order, of at most `count` classes with the most true rows."""
        return np.sort(np.argsort(-self.by_class["prevalence"], kind="stable")[:count])

    def sections(self) -> list[Section]:
        return confusion_sections(self)

    def to_dict(self) -> dict[str, Any]:
        by_class = {name: np.asarray(getattr(self, name)).tolist() for name in CLASS_STATISTICS}
        table = self.table.tolist() if len(self.classes) <= _MOST_LISTED_CLASSES else None
        return {**{name: getattr(self, name) for name in _OVERALL}, "table": table, **by_class}


def confusion_report(
    y_true: Any, y_pred: Any, positive: Any = None, *, sample_weight: Any = None
) -> ConfusionReport:
    """Compare predicted classes with true ones, as caret's `confusionMatrix` does.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (rows,)
        Labels of one type, paired by position.
    positive : label, optional
        The class that sensitivity and the like describe. Of two, the default is the last in sorted
        order, where caret takes the first. Of more, the default is every class.
    sample_weight : array of shape (rows,), optional
        Whole weights count as repeated rows. Others leave the interval and p-values undefined.
    """
    n_rows = len(y_true)
    if len(y_pred) != n_rows or not n_rows:
        raise ValueError(
            f"y_true has {n_rows:,} labels and y_pred has {len(y_pred):,}. "
            "They need the same number, and at least one."
        )
    weights, rows = read_weights(sample_weight, n_rows)
    labels = {}
    for name, values in ("y_true", y_true), ("y_pred", y_pred):
        try:
            labels[name] = as_labels(values, n_rows)[rows]
        except ValueError as error:
            raise ValueError(f"{name} must hold one class label a row. {error}") from error
    classes, codes = encode_together(labels)
    if len(classes) == 1 and positive is not None:  # A small sample may well lack the rare class.
        classes, codes = encode_together({**labels, "positive": np.array([positive])})
    return ConfusionReport(classes, codes[0], codes[1], weights, positive)


def _tabulate(n_classes: int, actual: Array, predicted: Array, weights: Array | None) -> Any:
    """Return a sparse table, since thousands of classes would make a full one huge."""
    amounts = np.ones(len(actual)) if weights is None else weights
    are_counts = amounts.sum() < 2**53 and np.array_equal(amounts, np.rint(amounts))
    cells = amounts.astype(np.int64) if are_counts else amounts
    return sparse.csr_array((cells, (predicted, actual)), shape=(n_classes, n_classes))


def _find_positive(classes: list[Any], positive: Any) -> int | None:
    if positive is None:
        return len(classes) - 1 if len(classes) <= 2 else None
    if positive not in classes:
        raise ValueError(f"positive is {positive!r}, but the classes are {listed(classes)}.")
    return classes.index(positive)


def _one_against_rest(hits: Array, truths: Array, calls: Array) -> dict[str, Array]:
    total = truths.sum()
    # Subtracting each margin from its own sum keeps an empty one at exactly zero under weights.
    others, uncalled = total - truths, calls.sum() - calls
    rejections = np.maximum(others - (calls - hits), 0)
    recall, precision = _ratio(hits, truths), _ratio(hits, calls)
    specificity = _ratio(rejections, others)
    return {
        "sensitivity": recall,
        "specificity": specificity,
        "positive_predictive_value": precision,
        "negative_predictive_value": _ratio(rejections, uncalled),
        "precision": precision,
        "recall": recall,
        "f1": np.where(np.isnan(precision + recall), np.nan, _ratio(2 * hits, truths + calls)),
        "prevalence": truths / total,
        "detection_rate": hits / total,
        "detection_prevalence": calls / total,
        "balanced_accuracy": (recall + specificity) / 2,
    }


def _ratio(part: Any, whole: Any) -> Array:
    return np.divide(part, whole, out=np.full(np.shape(whole), np.nan), where=whole > 0)
