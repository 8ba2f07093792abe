"""`stagewise fit`."""

import importlib
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import click
import polars as pl

from stagewise import Checkpoint, load, write_report
from stagewise.cli.cells import TEXT
from stagewise.cli.flags import (
    INPUT_FILE,
    OUTPUT_FILE,
    column_flag,
    parameter_flags,
    read_flags,
    require_other_file,
    text_flags,
)
from stagewise.cli.reading import TextOptions, open_data
from stagewise.cli.roles import find_roles, read_roles, take_roles
from stagewise.cli.splitting import split_rows
from stagewise.data.columns import NUMBER
from stagewise.data.source import listed
from stagewise.estimators.loading import ESTIMATORS
from stagewise.evaluation.printing import spell
from stagewise.losses.choosing import CLASSIFICATION_LOSSES, REGRESSION_LOSSES
from stagewise.params.declaration import check_parameters

_MOST_NUMBERED_CLASSES = 10
_KIND_LABELS = {"ignored": "ignored, as ids or as empty or constant"}
_ROW_NOTES = {
    "Training": "Measured on the training rows, which flatters the model.",
    "Held-out": "Measured on held-out rows, which the model has not seen.",
}


@click.command(
    params=[
        click.Argument(["data"], type=INPUT_FILE),
        column_flag("--target", "The column to predict.", required=True),
        column_flag("--drop", "A column to leave out. Repeatable.", multiple=True),
        column_flag("--numeric", "Numbers, despite leading zeros. Repeatable.", multiple=True),
        column_flag("--weight", "A column of sample weights."),
        column_flag("--offset", "A column that is a known part of the raw score."),
        column_flag(
            "--groups", "Keep rows that share its value together, in --test-size and in folds."
        ),
    ]
)
@click.option("--out", type=OUTPUT_FILE, help="Save the model to this JSON file.")
@click.option("--report", type=OUTPUT_FILE, help="Write an HTML page about the model to this file.")
@click.option(
    "--test-size",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="SHARE",
    help="Hold out this share of the rows, and report on them.",
)
@click.option(
    "--task",
    type=click.Choice(list(ESTIMATORS)),
    help=f"By default, text or up to {_MOST_NUMBERED_CLASSES} whole numbers mean classification.",
)
@click.option(
    "--checkpoint-every",
    type=click.IntRange(1),
    metavar="ROUNDS",
    help="Also save to --out this often. After a crash, repeat the command with --warm-start.",
)
def fit(
    data: Path, out: Path | None, report: Path | None, test_size: float | None, **flags: Any
) -> None:
    """Fit a model to DATA, a CSV, TSV or Parquet file, and report how well it does."""
    _check_outputs(data, out, report)
    task, every = flags.pop("task"), flags.pop("checkpoint_every")
    if out is None and (every or flags["warm_start"]):
        raise ValueError("--checkpoint-every and --warm-start need --out, the model's file.")
    columns = _read(data, flags)
    params, targets = read_flags(flags), columns["y"]
    if out and params.get("warm_start"):
        model = load(out)
    else:
        model = ESTIMATORS[task or _infer_task(targets, params.get("loss"))]()
    check_parameters(model.set_params(**params))
    click.echo(f"Task: {model._task} of {targets.name!r} (--task overrules this).", err=True)
    train, test = (columns, columns) if test_size is None else _hold_out(columns, test_size, model)
    start = time.perf_counter()
    model.fit(**train, callbacks=[Checkpoint(out, every)] if out and every else [])
    _describe(model, len(train["y"]), time.perf_counter() - start)
    if out is not None:
        model.set_params(warm_start=False).save(out)
    click.echo(f"Saved to {out}." if out else "Not saved: pass --out to keep the model.", err=True)
    test.pop("groups", None)
    _show_results(model, test, "Training" if test_size is None else "Held-out", report)


fit.params.extend([*text_flags(), *parameter_flags()])


def _check_outputs(data: Path, out: Path | None, report: Path | None) -> None:
    """Find now what would otherwise go wrong only after a long fit."""
    require_other_file(out, data)
    require_other_file(report, data)
    if report is not None:
        if out is not None and out.resolve() == report.resolve():
            raise ValueError(f"--out and --report both name {out}. Give each its own file.")
        importlib.import_module("stagewise.plot")


def _read(data: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """Take the flags about the file, and return its columns as the arguments of `fit`."""
    options = TextOptions(*map(flags.pop, ("encoding", "decimal", "date_format", "missing")))
    roles = take_roles(flags)
    with open_data(data, [*roles.values(), *flags["drop"]], options) as file:
        roles, kinds = find_roles(file, roles)
        numeric, text = file.find(flags.pop("numeric")), file.find(flags["categorical_features"])
        known = dict.fromkeys(numeric, NUMBER) | kinds | dict.fromkeys(text, TEXT)
        unused = {*file.find(flags.pop("drop")), *roles.values()}
        names = [name for name in file.names if name not in unused]
        [(table, _)] = file.batches(
            list(dict.fromkeys([*names, *roles.values()])), known, whole=True
        )
    flags["categorical_features"] = tuple(name for name in text if name in names)
    return {"X": table.select(pl.selectors.by_name(names)), **read_roles(table, roles)}


def _hold_out(columns: dict[str, Any], share: float, model: Any) -> list[dict[str, Any]]:
    """Return the columns' rows to train on, and their rows to test on."""
    by_class = model._task == "classification"
    sides = split_rows(columns["y"], columns.get("groups"), share, by_class, model.random_state)
    if not model._uses_groups():  # The groups have done their job, and the fit would refuse them.
        columns = {role: values for role, values in columns.items() if role != "groups"}
    return [{role: values[rows] for role, values in columns.items()} for rows in sides]


def _show_results(model: Any, rows: dict[str, Any], label: str, report: Path | None) -> None:
    evaluation = model.evaluate(**rows)
    click.echo(f"{label} rows: {evaluation.n_rows:,}")
    for name, value in evaluation.headline.items():
        click.echo(f"{label} {name}: {spell(value)}")
    click.echo(f"\n{model.summary()}\n{_ROW_NOTES[label]}\n\n{evaluation}")
    if report is not None:
        write_report(model, path=report, note=_ROW_NOTES[label], **rows)
        click.echo(f"Report written to {report}.", err=True)


def _infer_task(targets: pl.Series, loss: Any) -> str:
    if targets.dtype.is_temporal():
        raise ValueError(
            f"The target {targets.name!r} holds dates or times, not numbers or classes."
        )
    for_classes, for_numbers = str(loss) in CLASSIFICATION_LOSSES, str(loss) in REGRESSION_LOSSES
    if not targets.dtype.is_numeric() or (for_classes and not for_numbers):
        return "classification"
    values = targets.unique().cast(pl.Float64)
    few = len(values) <= min(_MOST_NUMBERED_CLASSES, max(2, len(targets) // 2))
    return "classification" if few and (values % 1 == 0).all() and not for_numbers else "regression"


def _describe(model: Any, n_rows: int, seconds: float) -> None:
    kinds = defaultdict(list)
    for position, name in enumerate(model.schema_.names):
        kinds[model.schema_.column(position).kind].append(name)
    for kind, names in kinds.items():
        click.echo(f"Columns, {_KIND_LABELS.get(kind, kind)}: {listed(names, 20)}.", err=True)
    click.echo(
        f"Fitted {model.n_estimators_} rounds to {n_rows:,} rows in {seconds:.2f} s.", err=True
    )
