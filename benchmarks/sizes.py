"""Measures the default model's file beside CatBoost's, and what `compact` makes of it.

Each folder's `index.json` gives its tables' `file`, `task`, `target` and any `time` column. All
runs on one thread, in CPU time. Losses are RMSE or log loss, on held-out rows.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from accuracy import fit_library, measure_loss
from markdown_table import print_table
from suite import Split, make_splits, read_index, split_by_time
from timing import time_call

_TIMED_ROWS = 50_000
_DECIMALS = {"MB": 2, "Times CatBoost's": 2, "Compact MB": 2, "Compact loss": 3}


def _count_megabytes(save: Callable[[str], Any]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        save(str(path := Path(folder) / "model"))
        return path.stat().st_size / 1e6


def _time_best(job: Callable[..., Any], *arguments: Any) -> float:
    return min(time_call(lambda: job(*arguments), time.process_time).seconds for _ in range(3))


def _time_trees(model: Any, rows: pd.DataFrame) -> float:
    """Return the seconds to bin and score `rows`, once their columns have been read."""
    fitted, table = model._model, model.schema_.read(model._open(rows))
    return _time_best(fitted.predictor.scores, table, None, fitted.best_round, 1)


def _measure(split: Split, has_peer: bool) -> dict[str, float]:
    full = fit_library("stagewise", split, 1, random_state=0).model
    seconds, small = time_call(lambda: full.compact(split.rows), time.process_time)
    row = {"MB": _count_megabytes(full.save)}
    if has_peer:
        peer = fit_library("CatBoost", split, 1).model
        row["Times CatBoost's"] = row["MB"] / _count_megabytes(peer.save_model)
    method = "predict_proba" if split.classify else "predict"
    losses = [measure_loss(split, getattr(one, method)(split.test_rows)) for one in (full, small)]
    rows = split.test_rows.sample(_TIMED_ROWS, replace=True, random_state=0)
    return row | {
        "Compact MB": _count_megabytes(small.save),
        "Compact loss": losses[1] / losses[0],
        "Speed-up of predict": _time_best(full.predict, rows) / _time_best(small.predict, rows),
        "Of the trees alone": _time_trees(full, rows) / _time_trees(small, rows),
        "Seconds to compact": seconds,
    }


def main() -> None:
    """Print a row for each table, and then the medians."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="Folders with an index.json.")
    parser.add_argument("--tables", nargs="+", help="Their names. By default, all.")
    parser.add_argument("--no-peer", action="store_true", help="Leave out CatBoost, which is slow.")
    options, results = parser.parse_args(), {}
    for folder in options.folders:
        for name, entry in read_index(folder).items():
            is_plain = entry["task"] in ("regression", "binary", "multiclass")
            if is_plain and name in (options.tables or [name]):
                is_dated = entry.get("family") == "time"
                split = (
                    split_by_time(folder, entry)
                    if is_dated
                    else next(make_splits(folder, entry, 0))
                )
                results[name] = _measure(split, not options.no_peer)
                print(name, *(f"{one:.3f}" for one in results[name].values()), file=sys.stderr)
    results["Median"] = pd.DataFrame(results.values()).median().to_dict()
    rows = {
        name: {key: f"{value:.{_DECIMALS.get(key, 1)}f}" for key, value in row.items()}
        for name, row in results.items()
    }
    print_table("Sizes", rows)


if __name__ == "__main__":
    main()
