"""Measures the default model on the last quarter in time of dated tables, on one thread.

The folder's `index.json` gives each table's `file`, `family`, `task`, `target` and `time` column,
and CatBoost's `loss` and `cpu_seconds` under `results`. Only the family "time" is run, and the
model is not told the time column. Losses are RMSE or log loss.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from accuracy import fit_library, measure_loss
from dated_tables import generate_dated_table
from generated_tables import Rows
from markdown_table import print_table
from robustness import measure_coverage
from suite import Split, make_splits, read_index, split_by_time

_fit = partial(fit_library, threads=1, clock=time.process_time)
_FORMATS = {
    "Loss over CatBoost's": "{:.3f}",
    "Covered at 90%": "{:.1%}",
    "Loss over `future_loss_`": "{:.2f}",
    "Shuffled loss over `time_column=None`": "{:.3f}",
    "CPU seconds": "{:.1f}",
    "CatBoost's CPU seconds": "{:.1f}",
    "Time over CatBoost's": "{:.2f}",
}


def measure_catboost(split: Split) -> dict[str, float]:
    """Return the figures that `index.json` records for CatBoost."""
    _, seconds, predict = _fit("CatBoost", split)
    return {"loss": measure_loss(split, predict()), "cpu_seconds": seconds}


def _measure(folder: Path, entry: dict[str, Any], fit_catboost: bool) -> dict[str, float]:
    """Return the figures of `_FORMATS`."""
    split, shuffled = split_by_time(folder, entry), next(make_splits(folder, entry, 0))
    theirs = measure_catboost(split) if fit_catboost else entry["results"]["catboost"]
    model, seconds, predict = _fit("stagewise", split)
    loss = measure_loss(split, predict())
    future = np.nan if model.future_loss_ is None else model.future_loss_
    with_time, without_time = (
        measure_loss(shuffled, _fit("stagewise", shuffled, time_column=column).predict())
        for column in ("auto", None)
    )
    figures = (
        loss / theirs["loss"],
        measure_coverage(model, Rows(split.test_rows, split.test_targets, None)),
        loss / (future if split.classify else np.sqrt(future)),  # It is a mean squared error.
        with_time / without_time,
        seconds,
        theirs["cpu_seconds"],
        seconds / theirs["cpu_seconds"],
    )
    return dict(zip(_FORMATS, figures, strict=True))


def _describe(figures: Any) -> dict[str, str]:
    return {
        name: "" if np.isnan(figures[name]) else form.format(figures[name])
        for name, form in _FORMATS.items()
    }


def _warm_up() -> None:
    """Fit a dated table of each task, so that compiling is not timed."""
    for family in "trend_by_series", "drifting_classes":
        task, train, test, *_ = generate_dated_table(family, 0)
        _fit("stagewise", Split(train.X, train.y, test.X, test.y, task == "classes"))


def main() -> None:
    """Print a row for each table, and then their geometric means and medians."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="The folder with index.json.")
    parser.add_argument("--tables", nargs="+", help="Run only the tables with these names.")
    parser.add_argument("--fit-catboost", action="store_true", help="Ignore its recorded figures.")
    options = parser.parse_args()
    index = read_index(options.folder)
    dated = [name for name, entry in index.items() if entry.get("family") == "time"]
    if not dated or not set(options.tables or ()) <= set(dated):
        parser.error(f"the folder's dated tables are: {', '.join(dated) or 'none'}")
    _warm_up()
    results = {}
    for name in options.tables or dated:
        results[name] = _measure(options.folder, index[name], options.fit_catboost)
        print(name, *_describe(results[name]).values(), sep="  ", file=sys.stderr)
    figures = pd.DataFrame(results.values())
    results |= {"Geometric mean": np.exp(np.log(figures).mean()), "Median": figures.median()}
    print_table("Later rows", {name: _describe(row) for name, row in results.items()})


if __name__ == "__main__":
    main()
