"""Puts the page together. Each text is escaped where it becomes HTML."""

from html import escape
from importlib import resources
from typing import Any

import stagewise
from stagewise.evaluation.printing import Section
from stagewise.extras import needs_extra
from stagewise.files import FilePath, replacing
from stagewise.model.fitted import FittedModel, name_outputs
from stagewise.names import one_line

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{title}</title>
<style>
{style}</style>
</head>
<body>
<h1>{title}</h1>
<ul>{summary}</ul>
{parts}
<footer>Written by stagewise {version}.</footer>
</body>
</html>
"""
_MOST_COLUMNS, _MOST_NAMED, _MOST_WORDS, _MOST_OUTPUTS = 1000, 3, 10, 40
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(
    model: Any,
    X: Any,
    y: Any,
    path: FilePath,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    exposure: Any = None,
    groups: Any = None,
    title: str | None = None,
    note: str | None = None,
) -> None:
    """Write one HTML page with a model's summary, evaluation, pictures and parameters.

    Parameters
    ----------
    model : a fitted estimator
    X, y, sample_weight, offset, exposure, groups
        As for `evaluate`. Rows that the model was fitted on will flatter it.
    path : path
        The file to write. An earlier one is replaced only once the page is complete.
    title : str, optional
        The heading. By default it names the target.
    note : str, optional
        A line for the summary, such as where the rows came from.
    """
    with needs_extra("plot", "The report"):
        from stagewise.report import pictures

    options = {"sample_weight": sample_weight, "offset": offset}
    options |= {} if exposure is None else {"exposure": exposure}
    with replacing(path) as stream:
        evaluation = model.evaluate(X, y, **options, **{} if groups is None else {"groups": groups})
        parts = {
            "Evaluation": [section.to_html() for section in evaluation.sections()],
            "Predictions": pictures.of_predictions(model, X, y, evaluation, options),
            "Learning and influence": [*pictures.of_fit(model), _columns(model)],
            "Strongest words": _words(model._model),
            "Partial dependence": pictures.of_dependence(model, X, options),
            "Contributions": pictures.of_contributions(model, X, options),
            "First tree": pictures.of_tree(model),
            "Parameters": [_parameters(model).to_html()],
        }
        targets = ", ".join(model._model.target_names[:_MOST_NAMED])
        targets += " and others" * (len(model._model.target_names) > _MOST_NAMED)
        heading = title or (f"Model of {targets}" if targets else "Model report")
        lines = [*model.summary().split("\n"), *([note] if note else [])]
        page = _PAGE.format(
            title=escape(one_line(heading)),
            style=resources.files("stagewise.report").joinpath("page.css").read_text("utf-8"),
            summary="".join(f"<li>{escape(one_line(line))}</li>" for line in lines),
            parts="\n".join(_part(name, panels) for name, panels in parts.items() if panels),
            policy=_POLICY,
            version=stagewise.__version__,
        )
        stream.write(page.encode())


def _columns(model: Any) -> str:
    """List the columns under their whole names, which the pictures may have shortened."""
    ranked = [(str(name), share) for name, share in model.relative_influence().items()]
    title = f"Columns: {min(len(ranked), _MOST_COLUMNS):,} of {len(ranked):,}"
    table = Section(title, ["Name", "Influence (%)"], ranked[:_MOST_COLUMNS])
    return f"<details><summary>Influence as a table</summary>{table.to_html()}</details>"


def _words(model: FittedModel) -> list[str]:
    """Return a table for each text column: the words that raise and lower each output."""
    from stagewise.explain.strongest_words import find_strongest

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


def _parameters(model: Any) -> Section:
    rows = [(name, str(value)) for name, value in model.params_.items()]
    return Section("As fitted", (), rows, ['Each "auto" is shown as the value that it became.'])


def _part(heading: str, panels: list[str]) -> str:
    opening = f'<div class="panels" id="{heading.lower().replace(" ", "-")}">'
    return "\n".join([f"<h2>{heading}</h2>", opening, *panels, "</div>"])
