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
from stagewise.cli.matching import Predictors, open_for
from stagewise.cli.predict import write_rows
from stagewise.cli.rows import Roles
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel, name_outputs

_MOST_CELLS, _MOST_WORDS, _CELLS_A_ROW_OF_WORDS = 2**22, 10, 2**12


@click.command()
@row_flags
@click.option(
    "--background",
    type=click.Path(exists=True, path_type=Path),
    metavar="FILE",
    help="Compare each row with the rows of this file, for interventional values. About 100 do.",
)
@click.option("--words", is_flag=True, help="Add the words that moved each row's raw score most.")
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
    others = background and _read_background(model._model, background, dict(flags))
    answer = partial(_contributions, model, others, flags.pop("n_trees"), words)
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
    endings = [f"_{name}" for name in name_outputs(model._model).names] or [""]
    terms += [("raw_score", scores), *(_list_words(model, rows, n_rows, n_trees) if words else [])]
    return [
        pl.Series(name + ending, term[:, output].tolist(), pl.String)
        if term.dtype == object
        else pl.Series(name + ending, term[:, output])
        for output, ending in enumerate(endings)
        for name, term in terms
    ]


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
