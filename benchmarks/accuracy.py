"""Compares accuracy and time at default settings, and prints Markdown tables.

The data folder has an `index.json` that gives each table's `file`, `task` and `target`. The other
libraries are told which columns are text, and get them converted outside their time. The rows are
shuffled and a quarter is the test set, with three seeds below 10,000 rows and otherwise one. The
loss is log loss or RMSE. Prediction is of the test set, from a pandas frame.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from cases import Case
from markdown_table import print_table
from sklearn.metrics import log_loss, root_mean_squared_error
from suite import Split, expand_dates, list_tables, make_splits
from timing import time_call, time_jobs

_ESTIMATORS = {
    "stagewise": ("stagewise", "GradientBoosting"),
    "CatBoost": ("catboost", "CatBoost"),
    "chimeraboost": ("chimeraboost", "ChimeraBoost"),
    "LightGBM": ("lightgbm", "LGBM"),
    "XGBoost": ("xgboost", "XGB"),
}


class Result(NamedTuple):
    """One library's figures on one table."""

    loss: float
    fit: float
    predict: float


class Fitted(NamedTuple):
    """A model, its seconds to fit, and a function that predicts the test rows."""

    model: Any
    seconds: float
    predict: Callable[[], np.ndarray]


def _make_model(library: str, classify: bool, text: list[str], threads: int) -> Any:
    module, prefix = _ESTIMATORS[library]
    options = {
        "stagewise": {"n_jobs": threads, "verbose": False},
        "CatBoost": {"thread_count": threads, "cat_features": text}
        | {"verbose": False, "allow_writing_files": False},
        "chimeraboost": {"thread_count": threads, "cat_features": text or None},
        "LightGBM": {"n_jobs": threads, "verbose": -1},
        "XGBoost": {"n_jobs": threads, "enable_categorical": True},
    }[library]
    kind = getattr(import_module(module), prefix + ("Classifier" if classify else "Regressor"))
    return kind(**options)


def _convert(library: str, split: Split, text: list[str]) -> list[pd.DataFrame]:
    tables = [split.rows, split.test_rows]
    if library == "stagewise":
        return tables
    tables = [expand_dates(table) for table in tables]
    if library in ("CatBoost", "chimeraboost"):
        return [
            table.astype(dict.fromkeys(text, object)).fillna(dict.fromkeys(text, ""))
            for table in tables
        ]
    levels = {name: pd.CategoricalDtype(split.rows[name].dropna().unique()) for name in text}
    known = [
        table.assign(
            **{name: table[name].where(table[name].isin(levels[name].categories)) for name in text}
        )
        for table in tables
    ]
    return [table.astype(levels) for table in known]


def fit_library(
    library: str,
    split: Split,
    threads: int,
    clock: Callable[[], float] = time.perf_counter,
    **parameters: Any,
) -> Fitted:
    """Fit a library's default model, with any other `parameters`, to the training rows."""
    text = [name for name, kind in split.rows.dtypes.items() if kind.kind not in "biufM"]
    model = _make_model(library, split.classify, text, threads)
    model.set_params(**parameters)
    rows, test_rows = _convert(library, split, text)
    more = {} if split.groups is None or library != "stagewise" else {"groups": split.groups}
    seconds = time_call(lambda: model.fit(rows, split.targets, **more), clock).seconds
    predict = model.predict_proba if split.classify else model.predict
    return Fitted(model, seconds, lambda: predict(test_rows))


def measure_loss(split: Split, predictions: np.ndarray) -> float:
    """Return the RMSE or log loss of `predictions` for the test rows."""
    if not split.classify:
        return root_mean_squared_error(split.test_targets, predictions)
    shares = predictions / predictions.sum(axis=1, keepdims=True, dtype=np.float64)
    return log_loss(split.test_targets, shares, labels=np.unique(split.targets))


def _measure(library: str, split: Split, threads: int) -> Result:
    _, fit, predict = fit_library(library, split, threads)
    [(seconds, predictions)] = time_jobs({library: predict}, 3).values()
    return Result(measure_loss(split, predictions), fit, seconds)


def _compare(splits: list[Split], options: argparse.Namespace) -> dict[str, Result]:
    runs = [[_measure(name, one, options.threads) for name in options.libraries] for one in splits]
    means = np.mean(runs, axis=0).tolist()
    return {name: Result(*mean) for name, mean in zip(options.libraries, means, strict=True)}


def _synthetic(case: Case, seed: int) -> Split:
    rows, targets, _, test_rows, test_targets = case.make(seed)
    tables = [pd.DataFrame(values).add_prefix("x") for values in (rows, test_rows)]
    return Split(tables[0], targets, tables[1], test_targets, case.classes > 0)


def _warm_up(options: argparse.Namespace) -> None:
    """Fit small tables of each task, so that no library is timed compiling its code."""
    for n_classes in 0, 2, 3:
        split = _synthetic(Case(1200, 5, n_classes), 0)
        for table in split.rows, split.test_rows:
            table["text"] = (table["x0"] * 12).round().astype(str)
        _compare([split], options)


def _describe(results: dict[str, Result]) -> dict[str, str]:
    ours, theirs = results["stagewise"], results["CatBoost"]
    ratios = {name: f"{result.loss / theirs.loss:.3f}" for name, result in results.items()}
    del ratios["CatBoost"]
    return {
        "CatBoost's loss": f"{theirs.loss:.5g}",
        **ratios,
        "Our fit, s": f"{ours.fit:.2f}",
        "CatBoost's fit, s": f"{theirs.fit:.2f}",
        "Our prediction, ms": f"{1000 * ours.predict:.1f}",
        "CatBoost's prediction, ms": f"{1000 * theirs.predict:.1f}",
    }


def _summarise(library: str, results: list[dict[str, Result]]) -> dict[str, str]:
    figures, ours, theirs = (
        np.array([found[name] for found in results]) for name in (library, "stagewise", "CatBoost")
    )
    losses, fits, predictions = (figures / theirs).T
    return {
        "Median loss": f"{np.median(losses):.3f}",
        "Worst loss": f"{losses.max():.3f}",
        "Wins over CatBoost": f"{(losses < 1).sum()} of {len(losses)}",
        "Wins over stagewise": f"{(figures[:, 0] < ours[:, 0]).sum()} of {len(losses)}",
        "Fit time": f"{statistics.geometric_mean(fits):.2f}",
        "Worst fit time": f"{fits.max():.2f}",
        "Prediction time": f"{statistics.geometric_mean(predictions):.2f}",
        "Worst prediction time": f"{predictions.max():.2f}",
    }


def main() -> None:
    """Run the suite, and then any long synthetic tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="The folder with index.json and suite/.")
    parser.add_argument("--long", type=int, nargs="*", default=[], help="Rows of synthetic tables.")
    parser.add_argument("--libraries", nargs="+", choices=_ESTIMATORS, default=list(_ESTIMATORS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0, help="The first of the splits' seeds.")
    options = parser.parse_args()
    options.libraries = list(dict.fromkeys(["stagewise", "CatBoost", *options.libraries]))
    _warm_up(options)
    results = {}
    for name, entry in list_tables(options.data).items() if options.data else ():
        results[name] = _compare(list(make_splits(options.data, entry, options.seed)), options)
        print(name, *_describe(results[name]).values(), sep="  ", file=sys.stderr)
    if results:
        print_table(
            "Loss as a ratio to CatBoost's",
            {name: _describe(result) for name, result in results.items()},
        )
        summaries = {name: _summarise(name, list(results.values())) for name in options.libraries}
        print_table("Ratios to CatBoost; times are geometric means", summaries)
    cases = [Case(n_rows, 28, n_classes) for n_rows in options.long for n_classes in (2, 0)]
    if cases:
        found = {case: _compare([_synthetic(case, options.seed)], options) for case in cases}
        print_table("Long tables", {case: _describe(result) for case, result in found.items()})


if __name__ == "__main__":
    main()
