"""`stagewise evaluate` and `stagewise report`, which measure a saved model on labelled rows."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import polars as pl

from stagewise import load, write_report
from stagewise.cli.flags import OUTPUT_FILE, column_flag, labelled_row_flags, n_trees_flag
from stagewise.cli.io.batches import scan
from stagewise.cli.io.outputs import require_other_file
from stagewise.cli.io.reading import KnownFormats, TextOptions
from stagewise.cli.matching import Predictors, open_for, respell_column, respell_labels
from stagewise.cli.rows import Arguments, Roles
from stagewise.data.cell_formats import TextFormat
from stagewise.data.scans import Scan
from stagewise.data.source import find_columns

_positive_flag = click.option(
    "--positive", metavar="CLASS", help="The class that recall and precision are about."
)
_by_flag = column_flag("--by", "Also give the results for its levels, bands or periods.")


@click.command()
@labelled_row_flags
@n_trees_flag
@_positive_flag
@_by_flag
def evaluate(
    model_file: Path, data: Path, n_trees: int | None, positive: str | None, **flags: Any
) -> None:
    """Print how well MODEL predicts the rows of DATA."""
    model = load(model_file)
    options = {"n_trees": n_trees, **_read_positive(model, positive)}
    with read_labelled(model, data, flags) as rows:
        click.echo(model.evaluate(**rows, **options))


def _read_positive(model: Any, positive: str | None) -> dict[str, Any]:
    if positive is None:
        return {}
    if not hasattr(model, "classes_"):
        raise ValueError("--positive names a class, but this model predicts numbers.")
    return {"positive": respell_labels([positive], _classes(model))[0]}


@click.command()
@labelled_row_flags
@click.option("--out", type=OUTPUT_FILE, required=True, help="The HTML file to write.")
@click.option(
    "--held-out", is_flag=True, default=None, help="The model was trained on none of these rows."
)
@column_flag("--column", "A column whose effect is drawn. Repeatable.", multiple=True)
@_positive_flag
@_by_flag
def report(
    model_file: Path,
    data: Path,
    out: Path,
    held_out: bool | None,
    column: tuple[str, ...],
    positive: str | None,
    **flags: Any,
) -> None:
    """Write one HTML page about MODEL: how well it predicts the rows of DATA, with pictures."""
    require_other_file(out, model_file, data)
    model = load(model_file)
    options = _read_positive(model, positive) | {"held_out": held_out or None}
    if column:
        names = [str(label) for label in model.schema_.labels]
        places = find_columns("--column", column, names)
        options["columns"] = [model.schema_.labels[at] for at in places]
    with read_labelled(model, data, flags) as rows:
        report_on(model, rows, out, f"The rows are from {data.name}.", **options)


def report_on(model: Any, rows: Arguments, out: Path, note: str, **options: Any) -> None:
    """Write the page, with any `options` of `write_report`. A long table stays in its file."""
    if isinstance(X := rows["X"], Scan) and X.is_small:
        rows = rows | {"X": X.collect()}
    write_report(model, path=out, note=note, **rows, **options)
    click.echo(f"Report written to {out}.", err=True)


@contextlib.contextmanager
def read_labelled(
    model: Any, data: Path, flags: dict[str, Any], makes_folds: bool = False
) -> Iterator[Arguments]:
    """Return the file's columns as the arguments of `evaluate`, or of a call that `makes_folds`."""
    flags["target"] = flags["target"] or model._model.target_names
    if not flags["target"]:
        raise ValueError("The model does not record its target's name. Pass --target COLUMN.")
    for flag, task in ("groups", "ranking"), ("exposure", "regression"):
        if (
            flags[flag] is not None
            and model._task != task
            and not (makes_folds and flag == "groups")
        ):
            raise ValueError(f"--{flag} is for {task}, but this model is for {model._task}.")
    roles, classes = Roles.take(flags), _classes(model)
    by = [] if flags.get("by") is None else [flags["by"]]
    with open_for(model._model, data, [*roles.names, *by], TextOptions.take(flags)) as file:
        grouped = ["groups"] * (makes_folds or model._task == "ranking")
        roles = roles.with_named(
            model._model, file, ["sample_weight", "offset", "exposure", *grouped]
        )
        roles, by = roles.found_in(file), file.find(by)
        # A model without names reads every column that has no other use.
        has_spare = len(file.names) - len(roles.names) > model.n_features_in_
        predictors = Predictors(model.schema_, file, roles.names + by * has_spare)
        if both := [name for name in roles.targets if name in predictors.names]:
            raise ValueError(f"The target {both[0]!r} is one of the model's predictors.")
        known = _with_targets(predictors.known(roles.kinds), model, roles.targets)
        names = list(dict.fromkeys([*predictors.names, *roles.names, *by]))
        found = file.read_labelled(names, roles.targets, known)
        for sentence in found.left_out.describe():
            click.echo(sentence, err=True)
        table = scan(names, found.batches)
        columns = roles.read_all(table)
        if classes:
            labels = [respell_column(column, classes) for column in pl.DataFrame(columns["y"])]
            columns["y"] = pl.DataFrame(labels) if labels[1:] else labels[0]
        for name in by:
            if name in predictors.names:
                columns["by"] = model.schema_.labels[predictors.names.index(name)]
            else:
                columns["by"] = table.select([name]).collect()[name]
        yield {"X": predictors.select_from(table), **columns}


def _classes(model: Any) -> list[Any]:
    return [] if model._model.classes is None else model._model.classes.tolist()


def _with_targets(known: KnownFormats, model: Any, targets: list[str]) -> KnownFormats:
    """Add to `known` what a `model` says of the columns of `targets`."""
    if model._task == "survival":  # Its times may be durations, and its events booleans.
        return known
    if not any(isinstance(label, str) for label in _classes(model)):
        return replace(known, kinds={**known.kinds, **dict.fromkeys(targets, "number")})
    labels: Any = dict.fromkeys(targets, TextFormat(na_is_missing="NA" not in _classes(model)))
    fitted = replace(known.fitted, columns={**known.fitted.columns, **labels})
    return KnownFormats({**known.kinds, **dict.fromkeys(targets, "category")}, fitted)
