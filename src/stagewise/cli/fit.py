"""`stagewise fit`."""

import time
from pathlib import Path
from typing import Any

import click
import numpy as np
from sklearn import metrics
from sklearn.model_selection import train_test_split

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.cli.flags import parameter_flags, read_flags
from stagewise.cli.reading import read_columns
from stagewise.jit import Array
from stagewise.losses import CLASSIFICATION_LOSSES, REGRESSION_LOSSES
from stagewise.params.declaration import parameters_of, suggest

_ESTIMATORS: dict[str, Any] = {
    "classification": GradientBoostingClassifier,
    "regression": GradientBoostingRegressor,
}


@click.command()
@click.argument("data", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--target", required=True, metavar="COLUMN", help="The column to predict.")
@click.option("--drop", multiple=True, metavar="COLUMN", help="A column to leave out. Repeatable.")
@click.option(
    "--task",
    type=click.Choice(list(_ESTIMATORS)),
    help="By default, a target of text, booleans or two values means classification.",
)
@click.option(
    "--test-size",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="Hold out this share of the rows, and report on them.",
)
def fit(
    data: Path,
    target: str,
    drop: tuple[str, ...],
    task: str | None,
    test_size: float | None,
    **flags: str | None,
) -> None:
    """Fit a model to DATA, a CSV, TSV or Parquet file, and report how well it does."""
    columns, params = read_columns(data), read_flags(flags)
    for name in target, *drop:
        if name not in columns:
            raise ValueError(f"{data} has no column {name!r}.{suggest(name, columns)}")
    targets = columns[target]
    columns = {name: values for name, values in columns.items() if name not in (target, *drop)}
    if missing := np.ma.count_masked(targets):
        raise ValueError(f"The target {target!r} is missing in {missing:,} rows. Drop those rows.")
    task = task or _infer_task(targets, params.get("loss"))
    model = _ESTIMATORS[task](**params)
    for name, value in params.items():
        parameters_of(_ESTIMATORS[task])[name].check(value)
    click.echo(f"Task: {task} of {target!r} (--task overrules this).", err=True)
    train, test = _split(targets, test_size, task == "classification", model.random_state)
    start = time.perf_counter()
    model.fit({name: values[train] for name, values in columns.items()}, targets[train])
    click.echo(
        f"Fitted {model.n_estimators_} rounds to {len(train):,} rows and {len(columns):,} columns "
        f"in {time.perf_counter() - start:.2f} s.",
        err=True,
    )
    rows, label = (train, "Training") if test is None else (test, "Held-out")
    scored = {name: values[rows] for name, values in columns.items()}
    click.echo(f"{label} rows: {len(rows):,}")
    for name, value in _measure(model, scored, targets[rows]).items():
        click.echo(f"{label} {name}: {value:.4g}")


fit.params.extend(parameter_flags())


def _infer_task(targets: Array, loss: Any) -> str:
    for_classes = str(loss) in CLASSIFICATION_LOSSES.keys() - REGRESSION_LOSSES.keys()
    if for_classes or targets.dtype.kind not in "iuf":
        return "classification"
    values = np.unique(targets)
    return "classification" if len(values) <= 2 and all(values % 1 == 0) else "regression"


def _split(
    targets: Array, test_size: float | None, stratify: bool, seed: int | None
) -> tuple[Array, Array | None]:
    rows = np.arange(len(targets))
    if test_size is None:
        return rows, None
    strata = targets if stratify else None
    train, test = train_test_split(rows, test_size=test_size, stratify=strata, random_state=seed)
    return np.sort(train), np.sort(test)


def _measure(model: Any, columns: dict[str, Array], targets: Array) -> dict[str, float]:
    predictions = model.predict(columns)
    if isinstance(model, GradientBoostingRegressor):
        error = metrics.root_mean_squared_error(targets, predictions)
        return {"RMSE": error, "R²": metrics.r2_score(targets, predictions)}
    return {"accuracy": metrics.accuracy_score(targets, predictions)}
