"""Measures `update` beside a full refit on dated tables, on one thread.

The folder's `index.json` gives each table's `file`, `family`, `task`, `target` and `time` column.
Only the family "time" is run. The default model is fitted on the first half in time, updated with
the third quarter and tested on the last. The refit has the first three quarters. Losses are RMSE
or log loss, and times are CPU seconds.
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
from suite import Split, read_index, split_by_time

_fit = partial(fit_library, "stagewise", threads=1, clock=time.process_time)
_FORMATS = {
    "Loss before": "{:.5g}",
    "After `update`": "{:.5g}",
    "After a refit": "{:.5g}",
    "Gain recovered": "{:.0%}",
    "Time over the refit's": "{:.2f}",
    "Covered at 90%": "{:.1%}",
    "Loss over `future_loss_`": "{:.2f}",
}


def _measure(split: Split, is_old: np.ndarray) -> dict[str, float]:
    """Return the figures of `_FORMATS`, given which of the training rows come first."""
    first = split._replace(rows=split.rows[is_old], targets=split.targets[is_old])
    (model, _, predict), refit = _fit(first), _fit(split)
    before, best = measure_loss(split, predict()), measure_loss(split, refit.predict())
    start = time.process_time()
    model.update(split.rows[~is_old], split.targets[~is_old])
    seconds, after = time.process_time() - start, measure_loss(split, predict())
    future = np.nan if model.future_loss_ is None else model.future_loss_
    figures = (
        before,
        after,
        best,
        (before - after) / (before - best) if best < before else np.nan,
        seconds / refit.seconds,
        measure_coverage(model, Rows(split.test_rows, split.test_targets, None)),
        after / (future if split.classify else np.sqrt(future)),  # It is a mean squared error.
    )
    return dict(zip(_FORMATS, figures, strict=True))


def _describe(figures: Any) -> dict[str, str]:
    return {
        name: "" if np.isnan(figures[name]) else form.format(figures[name])
        for name, form in _FORMATS.items()
    }


def _warm_up() -> None:
    """Update a model of each task, so that compiling is not timed."""
    for family in "trend_by_series", "drifting_classes":
        task, train, test, *_ = generate_dated_table(family, 0)
        split = Split(train.X, train.y, test.X, test.y, task == "classes")
        _fit(split).model.update(test.X, test.y)


def main() -> None:
    """Print a row for each table, and then the medians."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="The folder with index.json.")
    parser.add_argument("--tables", nargs="+", help="Run only the tables with these names.")
    options = parser.parse_args()
    index = read_index(options.folder)
    dated = [name for name, entry in index.items() if entry.get("family") == "time"]
    if not dated or not set(options.tables or ()) <= set(dated):
        parser.error(f"the folder's dated tables are: {', '.join(dated) or 'none'}")
    _warm_up()
    results = {}
    for name in options.tables or dated:
        split, column = split_by_time(options.folder, index[name]), index[name]["time"]
        middle = pd.concat([split.rows[column], split.test_rows[column]]).median()
        results[name] = _measure(split, (split.rows[column] <= middle).to_numpy())
        print(name, *_describe(results[name]).values(), sep="  ", file=sys.stderr)
    medians = pd.DataFrame(results.values()).median()
    medians.iloc[:3] = np.nan  # The tables' losses have different units.
    results["Median"] = medians
    print_table("Last quarter", {name: _describe(row) for name, row in results.items()})


if __name__ == "__main__":
    main()
