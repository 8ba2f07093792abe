"""`stagewise explain`."""

from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import polars as pl

from stagewise import load
from stagewise.cli.flags import row_flags
from stagewise.cli.io.outputs import require_table_output
from stagewise.cli.io.reading import TextOptions
from stagewise.cli.matching import Predictors, open_for, respell_labels
from stagewise.cli.predict import write_rows
from stagewise.cli.rows import Roles
from stagewise.explain.reasons import Question
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel, name_outputs

_MOST_CELLS, _MOST_WORDS, _CELLS_A_ROW_OF_WORDS = 2**22, 10, 2**12
_TITLES = ("column", "reason"), ("value", "value"), ("contribution", "contribution")


@click.command()
@row_flags
@click.option(
    "--background",
    type=click.Path(exists=True, path_type=Path),
    metavar="FILE",
    help="Compare each row with the rows of this file, for interventional values. About 100 do.",
)
@click.option("--words", is_flag=True, help="Add the words that moved each row's raw score most.")
@click.option(
    "--reasons",
    type=click.IntRange(1),
    metavar="N",
    help="Write instead the N columns that raise each row's raw score most, with their values.",
)
@click.option(
    "--towards",
    metavar="CLASS",
    help="The class, target or quantile whose score --reasons explains. By default, the second of "
    "two classes, or the predicted one of more.",
)
@click.option("--lower", is_flag=True, help="Make --reasons the columns that lower the score most.")
def explain(
    model_file: Path,
    data: Path,
    out: Path | None,
    background: Path | None,
    words: bool,
    **flags: Any,
) -> None:
    """Write each column's part in MODEL's prediction for each row of DATA.

    These SHAP values, the baseline and any offset add up to the raw score, which follows them.
    """
    require_table_output("Contributions", out, model_file, data, background or data)
    model = load(model_file)
    if words and "text" not in model.column_kinds_.values():
        raise ValueError("--words is for a model with a text column, and this one has none.")
    n_reasons, towards, lower = flags.pop("reasons"), flags.pop("towards"), flags.pop("lower")
    if n_reasons is None and (lower or towards is not None):
        raise ValueError("--towards and --lower need --reasons.")
    others = background and _read_background(model._model, background, dict(flags))
    n_trees = flags.pop("n_trees")
    answer = partial(_contributions, model, others, n_trees, words)
    if n_reasons is not None:
        classes = model._model.classes
        names = name_outputs(model._model).names or ([] if classes is None else classes.tolist())
        towards = None if towards is None else respell_labels([towards], names)[0]
        question = Question.of(model._model, min(n_reasons, model.n_features_in_), towards, lower)
        options = {"towards": towards, "lower": lower, "background": others, "n_trees": n_trees}
        answer = partial(_reasons, model, question, options, words)
    width = model.n_features_in_ + words * _CELLS_A_ROW_OF_WORDS
    most_rows = max(1, _MOST_CELLS // (width * model.forest_.n_outputs))
    write_rows(model._model, answer, data, out, flags, most_rows)


def _read_background(model: FittedModel, path: Path, flags: dict[str, Any]) -> Any:
    """Return the predictors in a file, which may lack the id, offset and exposure of DATA."""
    others = [*flags["keep"], *Roles.take(flags).names]
    with open_for(model, path, [], TextOptions.take(flags)) as file:
        predictors = Predictors(model.schema, file, others)
        batches = file.stream(predictors.names, predictors.known({}))
        return predictors.select(pl.concat((rows for rows, _ in batches), how="vertical_relaxed"))


def _contributions(
    model: Any, background: Any, n_trees: int | None, words: bool, rows: Any, known: dict[str, Any]
) -> list[pl.Series]:
    """Return, for each output in turn, the terms of its raw score that score, and any words."""
    scores = model.predict_raw(rows, n_trees=n_trees, **known)
    scores = scores.reshape(n_rows := len(scores), -1)
    values = model.shap_values(rows, background, n_trees=n_trees)
    values = values.reshape(n_rows, model.n_features_in_, -1)
    baseline = model.expected_value(n_trees, background=background)
    terms = [(f"shap_{name}", values[:, at]) for at, name in enumerate(model.schema_.labels)]
    terms.append(("baseline", np.broadcast_to(baseline, scores.shape)))
    if known:
        offsets = model._target.read_offsets(known.get("offset"), known.get("exposure"), n_rows)
        terms.append(("total_offset", offsets.T))
    terms += [("raw_score", scores), *(_list_words(model, rows, n_rows, n_trees) if words else [])]
    return [
        pl.Series(name + ending, term[:, output].tolist(), pl.String)
        if term.dtype == object
        else pl.Series(name + ending, term[:, output])
        for output, ending in enumerate(_list_endings(model))
        for name, term in terms
    ]


def _reasons(
    model: Any,
    question: Question,
    options: dict[str, Any],
    words: bool,
    rows: Any,
    known: dict[str, Any],
) -> list[pl.Series]:
    """Return any class, and then a column, its value and its contribution for each rank."""
    found = model.reasons(rows, question.n_reasons, offset=known.get("offset"), **options)
    n_rows, kind, columns = len(next(iter(rows.values()))), question.kind, []
    if question.follows_prediction:
        scores = model.predict_raw(rows, n_trees=options["n_trees"], **known)
        columns.append(pl.Series(kind, question.names, strict=False).gather(scores.argmax(axis=1)))
    elif question.chosen is not None:
        columns.append(pl.Series(kind, [question.names[question.chosen]] * n_rows))
    by_ending = {"": found}
    if kind and not columns:
        by_ending = {f"_{name}": found.filter(pl.col(kind) == name) for name in question.names}
    numbered = pl.DataFrame({"row": np.arange(n_rows)})
    for ending, lines in by_ending.items():
        for rank in range(1, question.n_reasons + 1):
            ranked = numbered.join(lines.filter(rank=rank), "row", "left", maintain_order="left")
            columns += (ranked[name].alias(f"{title}_{rank}{ending}") for name, title in _TITLES)
    for name, texts in _list_words(model, rows, n_rows, options["n_trees"]) if words else ():
        for ending, cells in zip(_list_endings(model), texts.T.tolist(), strict=True):
            columns.append(pl.Series(name + ending, cells, pl.String))
    return columns


def _list_endings(model: Any) -> list[str]:
    return [f"_{name}" for name in name_outputs(model._model).names] or [""]


def _list_words(model: Any, rows: Any, n_rows: int, n_trees: int | None) -> list[tuple[str, Array]]:
    """Return each text column's largest contributions as text, of shape (n_rows, n_outputs)."""
    found, (kind, _) = model.word_contributions(rows, n_trees=n_trees), name_outputs(model._model)
    names = [str(name) for name, one in model.column_kinds_.items() if one == "text"]
    cells = {name: np.full((n_rows, model.forest_.n_outputs), None) for name in names}
    for (row, name), lines in found.group_by("row", "column"):
        for output, some in enumerate(lines.partition_by(kind) if kind else [lines]):
            pairs = some.select("word", "contribution").head(_MOST_WORDS).iter_rows()
            spelt = (f"{word} ({_spell_size(size)})" for word, size in pairs if size)
            cells[name][row, output] = ", ".join(spelt) or None
    return [(f"words_{name}", texts) for name, texts in cells.items()]


def _spell_size(size: float) -> str:
    return format(size, "+.0f" if 100 <= abs(size) < 1e12 else "+.3g")
