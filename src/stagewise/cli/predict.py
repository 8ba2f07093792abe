"""`stagewise predict`, and the loop of any command that writes a line for each row."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import polars as pl

from stagewise import load
from stagewise.cli.flags import SHARE, row_flags
from stagewise.cli.io.outputs import open_table_output, require_table_output
from stagewise.cli.io.reading import TextOptions
from stagewise.cli.matching import Predictors, open_for
from stagewise.cli.rows import Roles
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel, name_outputs
from stagewise.threads import blocks


@click.command()
@row_flags
@click.option(
    "--coverage",
    "--interval",
    type=SHARE,
    metavar="SHARE",
    help="Add intervals, or sets of classes, that hold this share of the true values.",
)
@click.option(
    "--per-class",
    is_flag=True,
    help="Make the sets of --coverage hold that share of each class, however rare.",
)
@click.option(
    "--time",
    "times",
    multiple=True,
    type=click.FloatRange(0),
    metavar="TIME",
    help="Add a survival model's chance of no event up to this time. Repeatable.",
)
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    metavar="PROBABILITY",
    help="Predict the second of two classes from this probability on, in place of the model's.",
)
def predict(model_file: Path, data: Path, out: Path | None, **flags: Any) -> None:
    """Write MODEL's prediction for each row of DATA, in order, with any class probabilities."""
    require_table_output("Predictions", out, model_file, data)
    model = load(model_file)
    n_trees, coverage, times = flags.pop("n_trees"), flags.pop("coverage"), flags.pop("times")
    task = model._task
    if coverage is not None and task not in ("regression", "classification"):
        raise ValueError(f"--coverage is for regression and classification, not {task}.")
    if (threshold := flags.pop("threshold")) is not None:
        if task != "classification":
            raise ValueError(f"--threshold is for classification, not {task}.")
        model.set_params(threshold=threshold)
    if (per_class := flags.pop("per_class")) and (coverage is None or task != "classification"):
        raise ValueError("--per-class is for a classifier's sets, and so needs --coverage.")
    if times and task != "survival":
        raise ValueError(f"--time is for survival, not {task}.")
    if n_trees is not None and (times or coverage is not None):
        raise ValueError("--coverage and --time use the best round, so leave --n-trees out.")
    answer = partial(_predictions, model, n_trees, coverage, per_class, times)
    write_rows(model._model, answer, data, out, flags)


def write_rows(
    model: FittedModel,
    answer: Callable[[Any, dict[str, Any]], list[pl.Series]],
    data: Path,
    out: Path | None,
    flags: dict[str, Any],
    most_rows: int = sys.maxsize,
) -> None:
    """Write `answer(predictors, offset and exposure)` for up to `most_rows` rows at a time."""
    ids, roles = flags.pop("keep"), Roles.take(flags)
    options = TextOptions.take(flags)
    with (
        open_for(model, data, [*ids, *roles.names], options) as file,
        open_table_output(out) as write,
    ):
        roles = roles.with_named(model, file, ["offset", "exposure"])
        carried, roles = file.find(ids), roles.found_in(file)
        predictors = Predictors(model.schema, file, [*carried, *roles.names])
        names = list(dict.fromkeys([*predictors.names, *roles.names]))
        for typed, written in file.stream(names, predictors.known(roles.kinds), carried):
            for rows in blocks(len(typed), most_rows):
                copied = [written.get_column(name)[rows] for name in dict.fromkeys(carried)]
                write(copied + answer(predictors.select(typed[rows]), roles.read(typed[rows])))


def _predictions(
    model: Any,
    n_trees: int | None,
    coverage: float | None,
    per_class: bool,
    times: tuple[float, ...],
    rows: Any,
    offsets: dict[str, Any],
) -> list[pl.Series]:
    """Return the columns for `rows`. `offsets` holds their offset and exposure, by name."""
    kind, outputs = name_outputs(model._model)
    scores = model._scores(rows, n_trees, offsets.get("offset"), offsets.get("exposure"))
    if hasattr(model, "classes_"):
        labels = outputs if kind == "label" else []
        names = labels or list(model.classes_)
        columns = _name_each("prediction", labels, model._choose_classes(scores))
        if hasattr(model, "predict_proba"):
            columns += _name_each("probability", names, model._to_numbers(scores))
        if coverage is not None:
            sets = model.predict_set(rows, coverage, per_class=per_class, **offsets)
            columns += _name_each("in_set", names, sets)
        return columns
    columns = _name_each("prediction", outputs, model._to_numbers(scores))
    if coverage is not None:
        bounds = model.predict_interval(rows, coverage, **offsets)
        for side, prefix in enumerate(["lower", "upper"]):
            columns += _name_each(prefix, outputs if kind == "target" else [], bounds[:, side])
    if times:
        names = [f"{time:.15g}" for time in times]
        columns += _name_each("survival", names, model.predict_survival(rows, times, **offsets))
    return columns


def _name_each(prefix: str, names: list[Any], values: Array) -> list[pl.Series]:
    """Return a series for each named column of the values, or one if they have no names."""
    pairs = zip((f"{prefix}_{name}" for name in names), values.T, strict=True)
    return [
        pl.Series(title, column.tolist() if column.dtype.kind in "OM" else column)
        for title, column in (pairs if names else [(prefix, values)])
    ]
