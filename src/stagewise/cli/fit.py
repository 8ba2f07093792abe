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
    known_part_flags,
    require_other_file,
    text_flags,
)
from stagewise.cli.matching import match_classes
from stagewise.cli.parameters import parameter_flags, read_parameters
from stagewise.cli.reading import TextOptions, open_data
from stagewise.cli.roles import Roles
from stagewise.cli.splitting import split_rows
from stagewise.cli.tasks import MOST_NUMBERED_CLASSES, infer_task
from stagewise.data.columns import NUMBER
from stagewise.data.source import listed
from stagewise.estimators.loading import ESTIMATORS
from stagewise.evaluation.printing import spell
from stagewise.params.declaration import check_parameters

_KIND_LABELS = {"ignored": "ignored, as ids or as empty or constant"}
_ROW_NOTES = {
    "Training": "Measured on the training rows, which flatters the model.",
    "Held-out": "Measured on held-out rows, which the model has not seen.",
}


@click.command(
    params=[
        click.Argument(["data"], type=INPUT_FILE),
        column_flag("--target", "The column to predict. Repeatable.", required=True, multiple=True),
        column_flag("--event", "Whether each row's event happened, at the time in --target."),
        column_flag("--drop", "A column to leave out. Repeatable.", multiple=True),
        column_flag("--numeric", "Numbers, despite leading zeros. Repeatable.", multiple=True),
        column_flag("--weight", "A column of sample weights."),
        *known_part_flags(),
        column_flag(
            "--groups", "A ranker's queries, or other rows to keep together in splits and folds."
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
    help=f"By default, text or up to {MOST_NUMBERED_CLASSES} whole numbers mean classification.",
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
    if (event := flags.pop("event")) is not None:
        if task not in (None, "survival"):
            raise ValueError(f"--event is for survival, not {task}.")
        task, flags["target"] = "survival", [*flags["target"], event]
    columns, params = _read(data, flags)
    names = listed(pl.DataFrame(columns["y"]).columns)
    if out and params.get("warm_start"):
        model = load(out)
    else:
        model = ESTIMATORS[task or infer_task(columns["y"], params)]()
    check_parameters(model.set_params(**params))
    click.echo(f"Task: {model._task} of {names} (--task overrules this).", err=True)
    train, test = (columns, columns) if test_size is None else _hold_out(columns, test_size, model)
    start = time.perf_counter()
    model.fit(**train, callbacks=[Checkpoint(out, every)] if out and every else [])
    _describe(model, len(train["y"]), time.perf_counter() - start)
    if model._task != "ranking":
        test = {role: values for role, values in test.items() if role != "groups"}
    if out is not None:
        if test_size and hasattr(model, "calibrate") and model._model.calibration is None:
            model.calibrate(**test)
        model.set_params(warm_start=False).save(out)
    click.echo(f"Saved to {out}." if out else "Not saved: pass --out to keep the model.", err=True)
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


def _read(data: Path, flags: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the file's columns as the arguments of `fit`, and the estimator's parameters."""
    options = TextOptions(*map(flags.pop, ("encoding", "decimal", "date_format", "missing")))
    roles, dropped, numeric = Roles.take(flags), flags.pop("drop"), flags.pop("numeric")
    with open_data(data, [*roles.names, *dropped], options) as file:
        roles, text = roles.found_in(file), file.find(flags["categorical_features"])
        known = dict.fromkeys(file.find(numeric), NUMBER) | roles.kinds | dict.fromkeys(text, TEXT)
        unused = {*file.find(dropped), *roles.names}
        names = [name for name in file.names if name not in unused]
        [(table, _)] = file.batches(list(dict.fromkeys([*names, *roles.names])), known, whole=True)
    flags["categorical_features"] = tuple(name for name in text if name in names)
    params = read_parameters(flags)
    if isinstance(weights := params.get("class_weight"), dict):
        classes = match_classes(list(weights), table[roles.targets[0]].unique().to_list())
        params["class_weight"] = dict(zip(classes, weights.values(), strict=True))
    return {"X": table.select(pl.selectors.by_name(names)), **roles.read(table)}, params


def _hold_out(columns: dict[str, Any], share: float, model: Any) -> list[dict[str, Any]]:
    """Return the columns' rows to train on, and their rows to test on."""
    # A survival model's last target is its event, which is as well worth spreading as a class.
    by_class, last = (
        model._task in ("classification", "survival"),
        pl.DataFrame(columns["y"])[:, -1],
    )
    sides = split_rows(last, columns.get("groups"), share, by_class, model.random_state)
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


def _describe(model: Any, n_rows: int, seconds: float) -> None:
    kinds = defaultdict(list)
    for position, name in enumerate(model.schema_.names):
        kinds[model.schema_.column(position).kind].append(name)
    for kind, names in kinds.items():
        click.echo(f"Columns, {_KIND_LABELS.get(kind, kind)}: {listed(names, 20)}.", err=True)
    click.echo(
        f"Fitted {model.n_estimators_} rounds to {n_rows:,} rows in {seconds:.2f} s.", err=True
    )
