"""Puts the page together. Each text is escaped where it becomes HTML."""

from html import escape
from importlib import resources
from typing import Any

from stagewise.estimators.arguments import FitArguments
from stagewise.extras import needs_extra
from stagewise.files import FilePath, replacing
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
<dl id="summary">{summary}</dl>
{parts}
</body>
</html>
"""
_MOST_NAMED = 3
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
    held_out: bool | None = None,
    columns: Any = None,
    by: Any = None,
    positive: Any = None,
) -> None:
    """Write one HTML page about a model: what it is, how well it does, and what drives it.

    Parameters
    ----------
    model : a fitted estimator
    X, y, sample_weight, offset, exposure, groups
        As for `evaluate`. Given the training table, the page uses any out-of-fold scores.
    path : path
        The file to write. An earlier one is replaced only once the page is complete.
    title : str, optional
        The heading. By default it names the target.
    note : str, optional
        A line for the summary, such as where the rows came from.
    held_out : bool, optional
        True if the model was trained on none of the rows. False if they are its training rows, in
        the order of the fit. By default the page says only what it can tell.
    columns : list of names or positions, optional
        The columns whose effects are drawn. By default, the six with most influence.
    by : name or array of shape (rows,), optional
        A column to split the results by, as in `evaluate`. Any time column splits them anyway.
    positive : label, optional
        The class that recall, precision and the curves are about.
    """
    with needs_extra("plot", "The report"):
        from stagewise.report.contents import Choices, compose

    given = FitArguments(X, y, sample_weight, offset, exposure, groups)
    with replacing(path) as stream:
        answers, parts = compose(model, given, Choices(note, held_out, columns, by, positive))
        targets = ", ".join(model._model.target_names[:_MOST_NAMED])
        targets += " and others" * (len(model._model.target_names) > _MOST_NAMED)
        page = _PAGE.format(
            title=_text(title or (f"Model of {targets}" if targets else "Model report")),
            style=resources.files("stagewise.report").joinpath("page.css").read_text("utf-8"),
            summary="\n".join(_answer(*pair) for pair in answers.items()),
            parts="\n".join(_part(*part) for part in parts if part.panels),
            policy=_POLICY,
        )
        stream.write(page.encode())


def _text(words: str) -> str:
    return escape(one_line(words))


def _answer(heading: str, lines: list[str]) -> str:
    return f"<div><dt>{heading}</dt>{''.join(f'<dd>{_text(line)}</dd>' for line in lines)}</div>"


def _part(heading: str, panels: list[str], is_folded: bool) -> str:
    content = "\n".join(['<div class="panels">', *panels, "</div>"])
    if is_folded:
        return f"<details><summary><h2>{_text(heading)}</h2></summary>{content}</details>"
    return f"<h2>{_text(heading)}</h2>\n{content}"
