"""The confusion table, and the statistics that caret's `confusionMatrix` draws from it."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import scipy  # It loads `special` on first use. `scipy.stats` would be slow to load.
from scipy import sparse

from stagewise.data.source import listed
from stagewise.data.targets import as_labels, distinct_labels
from stagewise.data.weights import read_weights
from stagewise.evaluation.printing import Report, Section, count_rows, spell_interval
from stagewise.jit import Array
from stagewise.names import shorten

_OVERALL = (
    *("n_rows", "classes", "positive", "accuracy", "accuracy_interval", "no_information_rate"),
    *("accuracy_p_value", "kappa", "mcnemar_p_value"),
)
_MOST_LISTED_CLASSES = 1000
_KEY = (
    "Each class is set against the rest. Sens. is sensitivity, or recall; Spec. is specificity; "
    "PPV and NPV are the predictive values, and PPV is precision; Prev. is prevalence; Det. is "
    "detection; Bal. acc. is balanced accuracy."
)
_MOST_COLUMNS, _MOST_ROWS, _MOST_MISTAKES = 12, 40, 10
_LINE, _LONGEST_NAME = 80, 48
_SHORT_LABELS = {
    "sensitivity": "Sens.",
    "specificity": "Spec.",
    "positive_predictive_value": "PPV",
    "negative_predictive_value": "NPV",
    "f1": "F1",
    "prevalence": "Prev.",
    "detection_rate": "Det. rate",
    "detection_prevalence": "Det. prev.",
    "balanced_accuracy": "Bal. acc.",
}
"""The columns of the table of every class."""


def _measure_classes(hits: Array, n_actual: Array, n_predicted: Array) -> dict[str, Array]:
    """Return the metrics of each class against the rest. Each array has shape (n_classes,)."""
    total = n_actual.sum()
    # Subtracting each margin from its sum keeps an empty one at exactly zero under weights.
    others, n_not_predicted = total - n_actual, n_predicted.sum() - n_predicted
    true_negatives = np.maximum(others - (n_predicted - hits), 0)
    recall, precision = _ratio(hits, n_actual), _ratio(hits, n_predicted)
    specificity, f1 = _ratio(true_negatives, others), _ratio(2 * hits, n_actual + n_predicted)
    return {
        "sensitivity": recall,
        "specificity": specificity,
        "positive_predictive_value": precision,
        "negative_predictive_value": _ratio(true_negatives, n_not_predicted),
        "precision": precision,
        "recall": recall,
        "f1": np.where(np.isnan(precision + recall), np.nan, f1),
        "prevalence": n_actual / total,
        "detection_rate": hits / total,
        "detection_prevalence": n_predicted / total,
        "balanced_accuracy": (recall + specificity) / 2,
    }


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
        self.sparse_table = table = _count_cells(len(classes), actual, predicted, weights)
        hits, n_actual, n_predicted = table.diagonal(), table.sum(axis=0), table.sum(axis=1)
        total = n_actual.sum()
        self.accuracy = float(hits.sum() / total)
        commonest = float(n_actual.max() / total)
        self.no_information_rate = commonest if no_information_rate is None else no_information_rate
        chance = (n_actual / total) @ (n_predicted / n_predicted.sum())
        self.kappa = float(_ratio(self.accuracy - chance, 1 - chance))
        self.accuracy_interval = (math.nan, math.nan)
        self.accuracy_p_value = self.mcnemar_p_value = math.nan
        if table.dtype.kind == "i":  # The tests are about counts, which other weights are not.
            trials = int(hits.sum()), int(total)
            self.accuracy_interval = exact_interval(*trials)
            self.accuracy_p_value = p_value_above(*trials, self.no_information_rate)
            self.mcnemar_p_value = mcnemar_p_value(table)
        self.by_class = _measure_classes(hits, n_actual, n_predicted)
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
        table = _table(self) if len(self.classes) <= _MOST_COLUMNS else _mistakes(self)
        classes = _every_class(self) if self.positive is None else _positive_class(self)
        return [table, _overall(self), classes]

    def to_dict(self) -> dict[str, Any]:
        by_class = {name: np.asarray(getattr(self, name)).tolist() for name in self.by_class}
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


def _count_cells(n_classes: int, actual: Array, predicted: Array, weights: Array | None) -> Any:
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


def _ratio(part: Any, whole: Any) -> Array:
    return np.divide(part, whole, out=np.full(np.shape(whole), np.nan), where=whole > 0)


def encode_together(labels: dict[str, Array]) -> tuple[list[Any], list[Array]]:
    """Return the sorted classes of some named arrays, and each array as positions among them.

    Equal labels, such as 1, 1.0 and True, are one class, spelt as in the first array that has it.
    """
    distinct, codes = zip(*map(_factorize, labels.values()), strict=True)
    try:
        classes = sorted(dict.fromkeys(label for some in distinct for label in some))
    except TypeError as error:
        found = (f"{key} has {listed(some, 3)}" for key, some in zip(labels, distinct, strict=True))
        raise ValueError(
            f"The labels are of different types: {'; '.join(found)}. Convert them to one type."
        ) from error
    position = {label: at for at, label in enumerate(classes)}
    lookups = (np.array([position[label] for label in some]) for some in distinct)
    return classes, list(map(np.take, lookups, codes))


def _factorize(labels: Array) -> tuple[list[Any], Array]:
    if labels.dtype != object:
        distinct = distinct_labels(labels)
        codes = np.searchsorted(distinct, labels)
        # As Python values, times in nanoseconds would become integers.
        return list(distinct) if distinct.dtype.kind in "mM" else distinct.tolist(), codes
    seen: dict[Any, int] = {}
    codes = np.array([seen.setdefault(label, len(seen)) for label in labels])
    return [label.item() if isinstance(label, np.generic) else label for label in seen], codes


def exact_interval(hits: int, trials: int) -> tuple[float, float]:
    """Return Clopper and Pearson's 95% interval for a rate."""
    misses = trials - hits
    low = scipy.special.betaincinv(hits, misses + 1, 0.025) if hits else 0.0
    high = scipy.special.betaincinv(hits + 1, misses, 0.975) if misses else 1.0
    return float(low), float(high)


def p_value_above(hits: int, trials: int, rate: float) -> float:
    """Return the chance of at least `hits` in `trials`, at this `rate`."""
    return float(scipy.special.betainc(hits, trials - hits + 1, rate)) if hits else 1.0


def mcnemar_p_value(table: Any) -> float:
    """Test whether a sparse table is symmetric, as R's `mcnemar.test` does.

    Two classes get a continuity correction, and more get Bowker's test. A pair of classes that is
    never confused either way contributes 0/0, which leaves the result undefined.
    """
    n_pairs = math.comb(table.shape[0], 2)
    pairs = sparse.triu(table + table.T, k=1, format="coo")
    if not n_pairs or pairs.nnz < n_pairs:
        return math.nan
    gaps = np.abs(2.0 * table[pairs.row, pairs.col] - pairs.data)
    if n_pairs == 1:
        gaps = np.maximum(gaps - 1, 0)
    return float(scipy.special.chdtrc(n_pairs, (gaps**2 / pairs.data).sum()))


def _table(report: ConfusionReport) -> Section:
    names = shorten(report.classes, _LONGEST_NAME)
    headings = names
    if sum(len(name) + 2 for name in names) + max(map(len, names)) > _LINE:
        # The names would not fit side by side, so the columns go by number.
        headings = [f"[{number}]" for number in range(1, len(names) + 1)]
        names = [f"{heading} {name}" for heading, name in zip(headings, names, strict=True)]
    return Section(
        f"Confusion table of {count_rows(report.n_rows, report.is_weighted)}",
        ["Prediction \\ Reference", *headings],
        [[name, *row] for name, row in zip(names, report.table.tolist(), strict=True)],
    )


def _mistakes(report: ConfusionReport) -> Section:
    cells, names = report.sparse_table.tocoo(), shorten(report.classes, _LONGEST_NAME)
    wrong = np.flatnonzero(cells.row != cells.col)
    worst = wrong[np.argsort(-cells.data[wrong], kind="stable")[:_MOST_MISTAKES]]
    return Section(
        f"Commonest mistakes in {count_rows(report.n_rows, report.is_weighted)}",
        ["Prediction", "Reference", "Weight" if report.is_weighted else "Rows"],
        [[names[cells.row[at]], names[cells.col[at]], cells.data[at].item()] for at in worst],
        [f"The whole table, of {len(names):,} classes, is too wide to print."],
    )


def _overall(report: ConfusionReport) -> Section:
    low, _ = report.accuracy_interval
    rows: list[tuple[str, str | float]] = [
        ("Accuracy", report.accuracy),
        ("95% interval", spell_interval(report.accuracy_interval)),
        ("No-information rate", report.no_information_rate),
        ("P-value, acc. > NIR", report.accuracy_p_value),
        ("Kappa", report.kappa),
        ("McNemar's p-value", report.mcnemar_p_value),
    ]
    note = "The interval and p-values take the weights as counts of repeated rows."
    if np.isnan(low):
        note = "The interval and p-values need counts, and these weights are not counts."
    return Section("Overall", (), rows, [note] * report.is_weighted)


def _positive_class(report: ConfusionReport) -> Section:
    rows = [(one.replace("_", " ").capitalize(), getattr(report, one)) for one in report.by_class]
    return Section(f"Positive class: {report.positive}", (), rows)


def _every_class(report: ConfusionReport) -> Section:
    names, notes = shorten(report.classes, _LONGEST_NAME), [_KEY]
    shown = report.commonest(_MOST_ROWS)
    if len(shown) < len(names):
        notes.append(f"These are the {len(shown)} commonest of {len(names):,} classes.")
    columns = {label: report.by_class[name] for name, label in _SHORT_LABELS.items()}
    rows = [[names[at], *(values[at] for values in columns.values())] for at in shown]
    return Section("By class", ["Class", *columns], rows, notes)
