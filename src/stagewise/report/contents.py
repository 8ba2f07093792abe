"""Chooses the parts of the page, and makes its tables."""

import contextlib
from collections.abc import Hashable
from html import escape
from typing import Any, NamedTuple

from stagewise.data.source import find_columns
from stagewise.drift.comparing import Drift
from stagewise.estimators.arguments import FitArguments
from stagewise.estimators.evaluating import SplitQueriesError, name_arguments
from stagewise.estimators.grouping import is_column_name, read_by
from stagewise.evaluation.confusion import ConfusionReport
from stagewise.evaluation.printing import Section
from stagewise.explain.additive import NotAdditiveError
from stagewise.explain.strongest_words import find_strongest
from stagewise.model.fitted import FittedModel, name_outputs
from stagewise.names import one_line
from stagewise.report import pictures
from stagewise.report.opening import HEADINGS, answer_questions, describe_kind, list_directions
from stagewise.report.rows import ReportedRows, read_rows

_MOST_SHOWN, _MOST_COLUMNS, _MOST_WORDS, _MOST_OUTPUTS = 30, 1000, 10, 40
_EFFECTS = (
    "Each picture shows the mean prediction when one column is set to each value and the others "
    "are left as they are."
)


class Choices(NamedTuple):
    """The arguments of `write_report` that choose what it says."""

    note: str | None
    held_out: bool | None
    columns: Any
    by: Any
    positive: Any


class Part(NamedTuple):
    """A heading, and tables and pictures as HTML."""

    heading: str
    panels: list[str]
    is_folded: bool = False


def compose(
    model: Any, given: FitArguments, choices: Choices
) -> tuple[dict[str, list[str]], list[Part]]:
    """Return the summary's sentences by heading, and the parts that follow it."""
    model._count_rounds(None)
    names, positive = _find_names(model, choices.columns), choices.positive
    if positive is not None and model._task != "classification":
        raise ValueError("positive names a class, but this model predicts numbers.")
    if given.exposure is not None and model._task != "regression":
        raise ValueError(f"exposure is for regression, but this model is for {model._task}.")
    rows = read_rows(model, given, choices.held_out)
    arguments = name_arguments(model, rows.scored)
    arguments |= {} if positive is None else {"positive": positive}
    result, splits = model.evaluate(**arguments), _split(model, rows, arguments, choices.by)
    drift = None if rows.are_trained_on or model._model.training is None else model.drift(given.X)
    (leading, others), (sample, note) = _divide_sections(result), pictures.draw_sample(rows)
    predictions = pictures.of_predictions(model, rows.scored, result, positive)
    effects = pictures.of_effects(model, sample, names, positive)
    parts = [
        Part(
            "Columns", [_tabulate_columns(model, slice(_MOST_SHOWN)), *pictures.of_influence(model)]
        ),
        Part(HEADINGS[rows.origin], [*leading, *predictions]),
        *(Part(f"Results by {one.by}", _show_groups(one)) for one in splits),
        Part("Drift", [] if drift is None else _show_drift(drift)),
        Part("Effects", [f'<p class="lead">{_EFFECTS}{note}</p>', *effects] if effects else []),
        Part("Strongest words", _list_words(model._model)),
        Part("Contributions", pictures.of_contributions(model, sample, rows)),
        Part("Scorecard", _tabulate_points(model), is_folded=True),
        Part("Other columns", _list_other_columns(model), is_folded=True),
        Part("Confusion statistics", others, is_folded=True),
        Part("How it was fitted", _describe_fit(model), is_folded=True),
    ]
    return answer_questions(model, rows, result, drift, choices.note), parts


def _find_names(model: Any, columns: Any) -> list[Hashable] | None:
    if columns is None:
        return None
    entries, labels = [columns] if is_column_name(columns) else columns, model.schema_.labels
    return [labels[at] for at in find_columns("columns", entries, labels)]


def _split(model: Any, rows: ReportedRows, arguments: dict[str, Any], by: Any) -> list[Any]:
    """Return the evaluations by any time column, and by the user's `by`."""
    results = []
    if rows.times is not None:
        with contextlib.suppress(SplitQueriesError):
            results.append(model.evaluate(**arguments, by=rows.narrow(rows.times)))
    results = [one for one in results if len(one.by_group) > 1]
    if by is not None:
        column = rows.narrow(read_by(model, rows.given.X, by, rows.n_given))
        chosen = model.evaluate(**arguments, by=column)
        results = [*(one for one in results if one.by != chosen.by), chosen]
    return results


def _divide_sections(result: Any) -> tuple[list[str], list[str]]:
    """Return the tables to show, and those to fold."""
    sections, folded = result.sections(), []
    if isinstance(result, ConfusionReport):
        table, overall, classes = ConfusionReport.sections(result)
        sections, folded = sections[:-3], [table, overall]
        (sections if result.positive is None else folded).append(classes)
    return [one.to_html() for one in sections], [one.to_html() for one in folded]


def _show_groups(result: Any) -> list[str]:
    return [*pictures.of_groups(result), *(one.to_html() for one in result.group_sections())]


def _show_drift(drift: Drift) -> list[str]:
    return [*pictures.of_drift(drift), *(one.to_html() for one in drift.sections()[1:])]


def _tabulate_columns(model: Any, ranks: slice) -> str:
    """List some columns, by their `ranks` in influence, under their whole names."""
    ranked, directions = list(model.relative_influence().items()), list_directions(model._model)
    positions = {name: at for at, name in enumerate(model.schema_.labels)}
    header = ["Column", "Read as", *["Constraint"] * bool(directions), "Influence"]
    rows = [
        [
            str(name),
            describe_kind(model._model, positions[name]),
            *[f"score only {directions[name]}" if name in directions else ""] * bool(directions),
            f"{share:.1f}%",
        ]
        for name, share in ranked[ranks]
    ]
    title = "How each column is read"
    title += f": {len(rows):,} of {len(ranked):,}" * (len(rows) < len(ranked))
    return f'<div class="columns">{Section(title, header, rows).to_html()}</div>'


def _tabulate_points(model: Any) -> list[str]:
    try:
        return [section.to_html() for section in model.scorecard().sections()]
    except NotAdditiveError:
        return []


def _list_other_columns(model: Any) -> list[str]:
    if model.schema_.n_columns <= _MOST_SHOWN:
        return []
    return [_tabulate_columns(model, slice(_MOST_SHOWN, _MOST_COLUMNS))]


def _list_words(model: FittedModel) -> list[str]:
    """Return a table for each text column: the words that raise and lower each output."""
    (kind, names), tables = name_outputs(model), []
    if not names:
        kind, names = "", ["Prediction"]
        if model.classes is not None and not model.n_targets:
            kind, names = "class", model.classes[-1:].tolist()
    header = [kind.capitalize(), "Raised by", "Lowered by"]
    notes = [f"The first {_MOST_OUTPUTS} of {len(names):,}."] * (len(names) > _MOST_OUTPUTS)
    for position, outputs in find_strongest(model, _MOST_WORDS, model.best_round).items():
        rows = [
            [str(name), *map(", ".join, words.notable())]
            for name, words in zip(names[:_MOST_OUTPUTS], outputs, strict=False)
        ]
        table = Section(str(model.schema.labels[position]), header, rows, notes)
        tables.append(f'<div class="words">{table.to_html()}</div>')
    return tables


def _describe_fit(model: Any) -> list[str]:
    """Return the model's own summary, which has its styles and weights, and its parameters."""
    lines = "".join(f"<li>{escape(one_line(line))}</li>" for line in model.summary().split("\n"))
    rows = [(name, str(value)) for name, value in model.params_.items()]
    table = Section("Parameters", (), rows, ['Each "auto" is shown as the value that it became.'])
    parameters = f'<div class="words">{table.to_html()}</div>'
    return [f"<ul>{lines}</ul>", *pictures.of_training(model), parameters]
