"""The printed form of a confusion report."""

from typing import TYPE_CHECKING

import numpy as np

from stagewise.evaluation.printing import Section, count_rows, spell
from stagewise.names import shorten

if TYPE_CHECKING:
    from stagewise.evaluation.confusion import ConfusionReport

CLASS_STATISTICS = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "positive_predictive_value": "Positive predictive value",
    "negative_predictive_value": "Negative predictive value",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "prevalence": "Prevalence",
    "detection_rate": "Detection rate",
    "detection_prevalence": "Detection prevalence",
    "balanced_accuracy": "Balanced accuracy",
}
_NARROW_HEADINGS = {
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
_KEY = (
    "Each class is set against the rest. Sens. is sensitivity, or recall; Spec. is specificity; "
    "PPV and NPV are the predictive values, and PPV is precision; Prev. is prevalence; Det. is "
    "detection; Bal. acc. is balanced accuracy."
)
_MOST_COLUMNS, _MOST_ROWS, _MOST_MISTAKES = 12, 40, 10
_LINE, _LONGEST_NAME = 80, 48


def confusion_sections(report: "ConfusionReport") -> list[Section]:
    """Return the table, the overall statistics, and those of the classes."""
    table = _table(report) if len(report.classes) <= _MOST_COLUMNS else _mistakes(report)
    classes = _every_class(report) if report.positive is None else _positive_class(report)
    return [table, _overall(report), classes]


def _table(report: "ConfusionReport") -> Section:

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


def _mistakes(report: "ConfusionReport") -> Section:
    cells, names = report.sparse_table.tocoo(), shorten(report.classes, _LONGEST_NAME)
    wrong = np.flatnonzero(cells.row != cells.col)
    worst = wrong[np.argsort(-cells.data[wrong], kind="stable")[:_MOST_MISTAKES]]
    return Section(
        f"Commonest mistakes in {count_rows(report.n_rows, report.is_weighted)}",
        ["Prediction", "Reference", "Weight" if report.is_weighted else "Rows"],
        [[names[cells.row[at]], names[cells.col[at]], cells.data[at].item()] for at in worst],
        [f"The whole table, of {len(names):,} classes, is too wide to print."],
    )


def _overall(report: "ConfusionReport") -> Section:
    low, high = report.accuracy_interval
    rows: list[tuple[str, str | float]] = [
        ("Accuracy", report.accuracy),
        ("95% interval", low if np.isnan(low) else f"{spell(low)} to {spell(high)}"),
        ("No-information rate", report.no_information_rate),
        ("P-value, acc. > NIR", report.accuracy_p_value),
        ("Kappa", report.kappa),
        ("McNemar's p-value", report.mcnemar_p_value),
    ]
    note = (
        "The interval and p-values need counts, and these weights are not counts."
        if np.isnan(low)
        else "The interval and p-values take the weights as counts of repeated rows."
    )
    return Section("Overall", (), rows, [note] * report.is_weighted)


def _positive_class(report: "ConfusionReport") -> Section:
    rows = [(title, getattr(report, name)) for name, title in CLASS_STATISTICS.items()]
    return Section(f"Positive class: {report.positive}", (), rows)


def _every_class(report: "ConfusionReport") -> Section:
    names, notes = shorten(report.classes, _LONGEST_NAME), [_KEY]
    shown = report.commonest(_MOST_ROWS)
    if len(shown) < len(names):
        notes.append(f"These are the {len(shown)} commonest of {len(names):,} classes.")
    rows = [[names[at], *(report.by_class[name][at] for name in _NARROW_HEADINGS)] for at in shown]
    return Section("By class", ["Class", *_NARROW_HEADINGS.values()], rows, notes)
