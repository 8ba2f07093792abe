"""`stagewise fit`."""

import contextlib
import importlib
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import click
import polars as pl

from stagewise import Checkpoint, load
from stagewise.cli.evaluate import report_on
from stagewise.cli.flags import (
    OUTPUT_FILE,
    SHARE,
    column_flag,
    data_argument,
    known_part_flags,
    text_flags,
    weight_flag,
)
from stagewise.cli.io.batches import scan
from stagewise.cli.io.outputs import require_other_file
from stagewise.cli.io.reading import KnownFormats, TextOptions, open_data
from stagewise.cli.leaks import find_leaks
from stagewise.cli.matching import Predictors, open_for, respell_labels
from stagewise.cli.parameters import parameter_flags, read_parameters
from stagewise.cli.rows import Arguments, FileRows, LocalRows, Roles
from stagewise.data.cell_formats import TableFormat
from stagewise.data.parsing import ParsedTable
from stagewise.data.source import listed
from stagewise.estimators.loading import ESTIMATORS
from stagewise.evaluation.printing import spell
from stagewise.model.fitted import FittedModel
from stagewise.params.declaration import check_parameters, parameters_of

_MOST_NUMBERED_CLASSES = 10
_KIND_LABELS = {"ignored": "ignored, as ids or as empty or constant"}
_ROW_NOTES = {
    "Training": "Measured on the training rows, which flatters the model.",
    "Held-out": "Measured on held-out rows, which the model has not seen.",
}


@click.command()
@data_argument
@column_flag("--target", "The column to predict. Repeatable.", required=True, multiple=True)
@column_flag("--event", "Whether each row's event happened, at the time in --target.")
@column_flag("--drop", "A column to leave out. Repeatable.", multiple=True)
@column_flag("--numeric", "A column of numbers, despite leading zeros. Repeatable.", multiple=True)
@weight_flag
@known_part_flags
@column_flag("--groups", "A ranker's queries, or other rows to keep together in splits and folds.")
@click.option("--out", type=OUTPUT_FILE, help="Save the model to this JSON file.")
@click.option("--report", type=OUTPUT_FILE, help="Write an HTML page about the model to this file.")
@click.option(
    "--test-size",
    type=SHARE,
    metavar="SHARE",
    help="Hold out this share of the rows, and report on them. With a time column, the latest.",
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
@click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Read DATA and train on the Dask cluster at this address.",
)
@text_flags
@parameter_flags()
def fit(
    data: Path, out: Path | None, report: Path | None, test_size: float | None, **flags: Any
) -> None:
    """Fit a model to DATA, a text, Excel or Parquet file or a Parquet folder, and report on it."""
    _check_outputs(data, out, report)
    task, every = flags.pop("task"), flags.pop("checkpoint_every")
    if out is None and (every or flags["warm_start"]):
        raise ValueError("--checkpoint-every and --warm-start need --out, the model's file.")
    if (event := flags.pop("event")) is not None:
        if task not in (None, "survival"):
            raise ValueError(f"--event is for survival, not {task}.")
        task, flags["target"] = "survival", [*flags["target"], event]
    with contextlib.ExitStack() as stack:
        earlier = load(out) if out and flags["warm_start"] else None
        rows, table_format, params = _read(data, flags, earlier and earlier._model, stack)
        model = earlier or ESTIMATORS[task or _infer_task(rows.targets, rows.n_rows, params)]()
        check_parameters(model.set_params(**params))
        names = listed(rows.targets.columns)
        click.echo(f"Task: {model._task} of {names} (--task overrules this).", err=True)
        split = rows.divide(test_size, model)
        if split.by_time is not None:
            click.echo(split.by_time.describe(), err=True)
        _warn_of_leaks(model, split.test)
        train = split.train | {"X": ParsedTable(split.train["X"], table_format)}
        start = time.perf_counter()
        model.fit(**train, callbacks=[Checkpoint(out, every)] if out and every else [])
        _describe(model, split.n_trained, time.perf_counter() - start)
        test = split.test
        if model._task != "ranking":
            test = {role: values for role, values in test.items() if role != "groups"}
        if out is not None:
            if test_size and hasattr(model, "calibrate") and model._model.calibration is None:
                model.calibrate(**test)
            model.set_params(warm_start=False).save(out)
        saved = f"Saved to {out}." if out else "Not saved: pass --out to keep the model."
        click.echo(saved, err=True)
        label = "Training" if test_size is None else "Held-out"
        note = _ROW_NOTES[label] + " These are the latest in time." * (split.by_time is not None)
        _show_results(
            model, test, label, note + " These are a sample of them." * split.is_sample, report
        )


def _check_outputs(data: Path, out: Path | None, report: Path | None) -> None:
    """Find now what would otherwise go wrong only after a long fit."""
    require_other_file(out, data)
    require_other_file(report, data)
    if report is not None:
        if out is not None and out.resolve() == report.resolve():
            raise ValueError(f"--out and --report both name {out}. Give each its own file.")
        importlib.import_module("stagewise.plot")


def _read(
    data: Path, flags: dict[str, Any], earlier: FittedModel | None, stack: contextlib.ExitStack
) -> tuple[FileRows, TableFormat, dict[str, Any]]:
    """Return the file's rows, which `stack` keeps open, how they were read, and the parameters."""
    options = TextOptions.take(flags)
    roles, dropped, numeric = Roles.take(flags), flags.pop("drop"), flags.pop("numeric")
    named, address = [*roles.names, *dropped], flags.pop("scheduler")
    file = stack.enter_context(
        open_for(earlier, data, named, options) if earlier else open_data(data, named, options)
    )
    roles, text = roles.found_in(file), file.find(flags["categorical_features"])
    kinds: dict[Any, str] = dict.fromkeys(file.find(numeric), "number") | roles.kinds
    words = read_parameters({"text_features": flags["text_features"]}).get("text_features")
    words = file.find(words) if isinstance(words, list) else []
    kinds |= dict.fromkeys([*text, *words], "category")
    unused = [*file.find(dropped), *roles.names]
    predictors = [name for name in file.names if name not in unused]
    known = KnownFormats(kinds)
    if earlier:
        known = Predictors(earlier.schema, file, unused).known(kinds)
    flags["categorical_features"] = tuple(name for name in text if name in predictors)
    params, names = read_parameters(flags), list(dict.fromkeys([*predictors, *roles.names]))
    if words:
        params["text_features"] = [name for name in words if name in predictors]
    if (time := flags["time_column"]) is not None and time.lower() not in ("auto", "none"):
        [params["time_column"]] = file.find([time])  # A name, even if it spells a number.
    rows: FileRows
    if address is None:
        found = file.read_labelled(names, roles.targets, known)
        rows = LocalRows(scan(names, found.batches), predictors, roles)
    else:
        from stagewise.cli.scheduler import ClusterRows, connect, map_batches

        client = stack.enter_context(connect(address))
        found = file.read_labelled(names, roles.targets, known, partial(map_batches, client))
        rows = ClusterRows(client, found.batches, predictors, roles)
    for sentence in found.left_out.describe():
        click.echo(sentence, err=True)
    if isinstance(weights := params.get("class_weight"), dict):
        classes = respell_labels(list(weights), rows.targets[:, 0].unique().to_list())
        params["class_weight"] = dict(zip(classes, weights.values(), strict=True))
    return rows, found.format, params


def _infer_task(targets: pl.DataFrame, n_rows: int, params: Mapping[str, Any]) -> str:
    """Return the one task that has these parameters, or else the one that suits the targets."""
    tasks = [
        task
        for task, kind in ESTIMATORS.items()
        if params.keys() <= parameters_of(kind).keys()
        and ("loss" not in params or str(params["loss"]) in kind._losses)
    ]
    if len(tasks) == 1:
        return tasks[0]
    columns = targets.get_columns()
    for column in columns:
        if column.dtype.is_temporal():
            raise ValueError(
                f"The target {column.name!r} holds dates or times, not numbers or classes."
            )
    if not any(column.dtype.is_numeric() for column in columns):
        return "classification"
    if "loss" in params and "regression" in tasks:
        return "regression"
    distinct = (column.unique().cast(pl.Float64, strict=False) for column in columns)
    values = pl.concat(distinct).unique()
    most = 2 if len(columns) > 1 else min(_MOST_NUMBERED_CLASSES, max(2, n_rows // 2))
    return "classification" if len(values) <= most and (values % 1 == 0).all() else "regression"


def _warn_of_leaks(model: Any, rows: Arguments) -> None:
    for target in pl.DataFrame(rows["y"]):
        if leaks := find_leaks(rows["X"], target, model._task == "classification"):
            click.echo(
                f"Warning: the target {target.name!r} all but equals {listed(leaks)}. If that is "
                "not known before the target is, leave it out with --drop.",
                err=True,
            )


def _show_results(model: Any, rows: Arguments, label: str, note: str, report: Path | None) -> None:
    if model.future_loss_ is not None:
        click.echo(f"Expected loss on later rows: {spell(model.future_loss_)}")
    evaluation = model.evaluate(**rows)
    click.echo(f"{label} rows: {evaluation.n_rows:,}")
    for name, value in evaluation.headline.items():
        click.echo(f"{label} {name}: {spell(value)}")
    click.echo(f"\n{model.summary()}\n{note}\n\n{evaluation}")
    if report is not None:
        report_on(model, rows, report, note)


def _describe(model: Any, n_rows: int, seconds: float) -> None:
    kinds = defaultdict(list)
    for position, name in enumerate(model.schema_.names):
        kinds[model.schema_.column(position).kind].append(name)
    for kind, names in kinds.items():
        click.echo(f"Columns, {_KIND_LABELS.get(kind, kind)}: {listed(names, 20)}.", err=True)
    click.echo(
        f"Fitted {model.n_estimators_} rounds to {n_rows:,} rows in {seconds:.2f} s.", err=True
    )
