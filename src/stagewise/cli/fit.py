"""`stagewise fit`."""

import math
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import click
import numpy as np
import polars as pl

from stagewise import Checkpoint, load
from stagewise.cli.cells import TEXT
from stagewise.cli.flags import (
    INPUT_FILE,
    OUTPUT_FILE,
    parameter_flags,
    read_flags,
    require_other_file,
    text_flags,
)
from stagewise.cli.reading import TextOptions, open_data
from stagewise.data.columns import NUMBER
from stagewise.data.source import listed
from stagewise.estimators.loading import ESTIMATORS
from stagewise.jit import Array
from stagewise.losses import CLASSIFICATION_LOSSES, REGRESSION_LOSSES
from stagewise.params.declaration import check_parameters

_MOST_NUMBERED_CLASSES = 10
_KIND_LABELS = {"ignored": "ignored, as ids or as empty or constant"}


def _columns(flag: str, text: str, **options: Any) -> Any:
    return click.option(flag, metavar="COLUMN", help=text, **options)


@click.command()
@click.argument("data", type=INPUT_FILE)
@_columns("--target", "The column to predict.", required=True)
@click.option("--out", type=OUTPUT_FILE, help="Save the model to this JSON file.")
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
@_columns("--drop", "A column to leave out. Repeatable.", multiple=True)
@_columns("--numeric", "A column of numbers, despite leading zeros. Repeatable.", multiple=True)
@_columns("--weight", "A column of sample weights.")
@_columns("--offset", "A column that is a known part of the raw score.")
@click.option(
    "--checkpoint-every",
    type=click.IntRange(1),
    metavar="ROUNDS",
    help="Also save to --out this often. After a crash, repeat the command with --warm-start.",
)
def fit(data: Path, out: Path | None, test_size: float | None, **flags: Any) -> None:
    """Fit a model to DATA, a CSV, TSV or Parquet file, and report how well it does."""
    require_other_file(out, data)
    task, every = flags.pop("task"), flags.pop("checkpoint_every")
    if out is None and (every or flags["warm_start"]):
        raise ValueError("--checkpoint-every and --warm-start need --out, the model's file.")
    features, roles = _read(data, flags)
    params, targets = read_flags(flags), roles.pop("y")
    if out and params.get("warm_start"):
        model = load(out)
    else:
        model = ESTIMATORS[task or _infer_task(targets, params.get("loss"))]()
    task = model._task
    check_parameters(model.set_params(**params))
    click.echo(f"Task: {task} of {targets.name!r} (--task overrules this).", err=True)
    train, test = _split(targets, test_size, task == "classification", model.random_state)
    extras, start = {role: values[train] for role, values in roles.items()}, time.perf_counter()
    callbacks = [Checkpoint(out, every)] if out and every else []
    model.fit(features[train], targets[train], callbacks=callbacks, **extras)
    _describe(model, len(targets[train]), time.perf_counter() - start)
    if out is not None:
        model.set_params(warm_start=False).save(out)
    click.echo(f"Saved to {out}." if out else "Not saved: pass --out to keep the model.", err=True)
    rows, label = (train, "Training") if test is None else (test, "Held-out")
    click.echo(f"{label} rows: {len(targets[rows]):,}")
    scored = {role: values[rows].to_numpy() for role, values in roles.items()}
    for name, value in _measure(model, features[rows], targets[rows].to_numpy(), **scored).items():
        click.echo(f"{label} {name}: {value:.4g}")


fit.params.extend([*text_flags(), *parameter_flags()])


def _read(data: Path, flags: dict[str, Any]) -> tuple[pl.DataFrame, dict[str, pl.Series]]:
    """Take the flags about the file. Return its predictors, and its other columns by role."""
    options = TextOptions(*map(flags.pop, ("encoding", "decimal", "date_format", "missing")))
    given = zip(
        ("y", "sample_weight", "offset"),
        map(flags.pop, ("target", "weight", "offset")),
        strict=True,
    )
    roles = {role: name for role, name in given if name is not None}
    with open_data(data, [*roles.values(), *flags["drop"]], options) as file:
        roles = dict(zip(roles, file.find(list(roles.values())), strict=True))
        numeric, text = file.find(flags.pop("numeric")), file.find(flags["categorical_features"])
        known = dict.fromkeys([*numeric, *list(roles.values())[1:]], NUMBER) | dict.fromkeys(
            text, TEXT
        )
        unused = {*file.find(flags.pop("drop")), *roles.values()}
        names = [name for name in file.names if name not in unused]
        [(table, _)] = file.batches(
            list(dict.fromkeys([*names, *roles.values()])), known, whole=True
        )
    flags["categorical_features"] = tuple(name for name in text if name in names)
    targets = table[roles["y"]]
    if missing := (targets.fill_nan(None) if targets.dtype.is_float() else targets).null_count():
        raise ValueError(
            f"The target {targets.name!r} is missing in {missing:,} rows. Remove them."
        )
    return table[names], {role: table[name] for role, name in roles.items()}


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


def _split(
    targets: pl.Series, test_size: float | None, by_class: bool, seed: int | None
) -> tuple[Array | slice, Array | None]:
    """Hold out a share of the rows: of each class, always leaving it one row to train on."""
    if test_size is None:
        return slice(None), None
    strata = targets.rank("dense").to_numpy() if by_class else np.zeros(len(targets))
    shuffled = np.random.default_rng(seed).permutation(len(targets))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    held = np.diff(np.floor(np.arange(len(order) + 1) * test_size + 0.5)) > 0
    _, firsts, groups = np.unique(strata[order], return_index=True, return_inverse=True)
    held[firsts[np.bincount(groups, ~held) == 0]] = False
    if not held.any():
        raise ValueError(f"--test-size {test_size} holds out none of the {len(targets):,} rows.")
    return np.sort(order[~held]), np.sort(order[held])


def _describe(model: Any, n_rows: int, seconds: float) -> None:
    kinds = defaultdict(list)
    for position, name in enumerate(model.schema_.names):
        kinds[model.schema_.column(position).kind].append(name)
    if hasattr(model, "classes_"):
        click.echo(f"Classes: {listed(model.classes_.tolist())}.", err=True)
    for kind, names in kinds.items():
        click.echo(f"Columns, {_KIND_LABELS.get(kind, kind)}: {listed(names, 20)}.", err=True)
    click.echo(
        f"Fitted {model.n_estimators_} rounds to {n_rows:,} rows in {seconds:.2f} s.", err=True
    )


def _measure(
    model: Any, rows: pl.DataFrame, targets: Array, sample_weight: Any = None, offset: Any = None
) -> dict[str, float]:
    predictions = model.predict(rows, offset=offset)
    if hasattr(model, "classes_"):
        return {"accuracy": float(np.average(predictions == targets, weights=sample_weight))}
    values = targets.astype(np.float64)  # scikit-learn's metrics take half a second to import.
    error, spread = (
        np.average((values - guess) ** 2, weights=sample_weight)
        for guess in (predictions, np.average(values, weights=sample_weight))
    )
    return {"RMSE": math.sqrt(error), "R²": 1 - error / spread if spread else math.nan}
