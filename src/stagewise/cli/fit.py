"""`stagewise fit`."""

import contextlib
import importlib
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import polars as pl

from stagewise import Checkpoint, load
from stagewise.cli.fit_results import show_results, without_groups
from stagewise.cli.flags import (
    OUTPUT_FILE,
    SHARE,
    Command,
    column_flag,
    data_argument,
    known_part_flags,
    text_flags,
    weight_flag,
)
from stagewise.cli.io.outputs import require_other_file
from stagewise.cli.leaks import find_leaks
from stagewise.cli.parameters import parameter_flags
from stagewise.cli.rows import Arguments
from stagewise.cli.training_files import TrainingFile, read_training
from stagewise.data.parsing import ParsedTable
from stagewise.data.source import listed
from stagewise.estimators.loading import ESTIMATORS
from stagewise.importing.detection import find_library
from stagewise.params.declaration import check_parameters, parameters_of

_MOST_NUMBERED_CLASSES, _STOPPING_FOLDS = 10, 5
_KIND_LABELS = {"ignored": "ignored, as ids or as empty or constant"}


@click.command(cls=Command)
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
    "--validation",
    type=click.Path(exists=True, path_type=Path),
    metavar="FILE",
    help="Other rows with DATA's columns, which stop the fit early and choose the best round.",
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
    data: Path, validation: Path | None, out: Path | None, report: Path | None, **flags: Any
) -> None:
    """Fit a model to DATA, a text, Excel or Parquet file or a Parquet folder, and report on it."""
    _check_files(data, validation, out, report)
    task, every, test_size = (
        _take_task(flags),
        flags.pop("checkpoint_every"),
        flags.pop("test_size"),
    )
    if out is None and (every or flags["warm_start"]):
        raise ValueError("--checkpoint-every and --warm-start need --out, the model's file.")
    if out and flags["warm_start"] and out.is_file() and (library := find_library(out)):
        raise ValueError(
            f"--warm-start would replace {out} with a file that {library} cannot read. Run "
            "stagewise update with --out instead."
        )
    with contextlib.ExitStack() as stack:
        earlier = load(out) if out and flags["warm_start"] else None
        file = read_training(data, flags, earlier and earlier._model, stack)
        model = _make_model(file, task, earlier)
        held = file.read_validation(validation, model._task, stack) if validation else None
        if held is None:
            _stop_on_folds(model)
        split = file.rows.divide(test_size, model)
        if split.by_time is not None:
            click.echo(split.by_time.describe(), err=True)
        _warn_of_leaks(model, split.test)
        train = split.train | {f"{role}_val": values for role, values in (held or {}).items()}
        train["X"], start = ParsedTable(train["X"], file.format), time.perf_counter()
        if not model._uses_groups(bool(held)) and test_size:  # They have kept the split apart.
            train.pop("groups", None)
        model.fit(**train, callbacks=[Checkpoint(out, every)] if out and every else [])
        _describe(model, split.n_trained, time.perf_counter() - start)
        _save(model, out, split.test if test_size else None)
        show_results(model, split, bool(test_size), held, report)


def _take_task(flags: dict[str, Any]) -> str | None:
    """Remove the flags that name the task. An event joins the targets."""
    task, event = flags.pop("task"), flags.pop("event")
    if event is None:
        return task
    if task not in (None, "survival"):
        raise ValueError(f"--event is for survival, not {task}.")
    flags["target"] = [*flags["target"], event]
    return "survival"


def _make_model(file: TrainingFile, task: str | None, earlier: Any) -> Any:
    targets = file.rows.targets
    model = earlier or ESTIMATORS[task or _infer_task(targets, file.rows.n_rows, file.params)]()
    check_parameters(model.set_params(**file.params))
    names = listed(targets.columns)
    click.echo(f"Task: {model._task} of {names} (--task overrules this).", err=True)
    return model


def _stop_on_folds(model: Any) -> None:
    """Give `--n-iter-no-change` held-out rows to watch, if no other flag does."""
    if not isinstance(model.n_iter_no_change, int) or model.cv is not None or model._is_automatic():
        return
    if model.warm_start:
        raise ValueError("--n-iter-no-change needs held-out rows to watch. Pass --validation FILE.")
    model.set_params(cv=_STOPPING_FOLDS)
    click.echo(
        f"--n-iter-no-change watches {_STOPPING_FOLDS} folds (--cv overrules this).",
        err=True,
    )


def _save(model: Any, out: Path | None, held_out: Arguments | None) -> None:
    if out is None:
        click.echo("Not saved: pass --out to keep the model.", err=True)
        return
    if held_out and hasattr(model, "calibrate") and model._model.calibration is None:
        model.calibrate(**without_groups(model, held_out))
    model.set_params(warm_start=False).save(out)
    click.echo(f"Saved to {out}.", err=True)


def _check_files(
    data: Path, validation: Path | None, out: Path | None, report: Path | None
) -> None:
    """Find now what would otherwise go wrong only after a long fit."""
    if validation is not None and validation.samefile(data):
        raise ValueError("--validation names the training file. Give it other rows, or use --cv.")
    require_other_file(out, data, validation or data)
    require_other_file(report, data, validation or data)
    if report is not None:
        if out is not None and out.resolve() == report.resolve():
            raise ValueError(f"--out and --report both name {out}. Give each its own file.")
        importlib.import_module("stagewise.plot")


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


def _describe(model: Any, n_rows: int, seconds: float) -> None:
    kinds = defaultdict(list)
    for position, name in enumerate(model.schema_.names):
        kinds[model.schema_.column(position).kind].append(name)
    for kind, names in kinds.items():
        click.echo(f"Columns, {_KIND_LABELS.get(kind, kind)}: {listed(names, 20)}.", err=True)
    click.echo(
        f"Fitted {model.n_estimators_} rounds to {n_rows:,} rows in {seconds:.2f} s.", err=True
    )
