"""Measures the default model on one family of public tables, on one thread, beside recorded peers.

The folder's `index.json` gives each table's `file`, `family`, `task`, `target` and any `group`
column, and under `results` each peer's `loss` on the same splits. Losses are RMSE or log loss.
"""

import argparse
import ast
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from accuracy import fit_library, measure_loss
from markdown_table import print_table
from suite import Split, make_splits, read_index, split_groups


def _measure(split: Split, parameters: dict[str, Any]) -> tuple[float, float]:
    _, seconds, predict = fit_library("stagewise", split, 1, time.process_time, **parameters)
    return measure_loss(split, predict()), seconds


def _find_peer_loss(entry: dict[str, Any], peer: str | None) -> float:
    losses = {name: one["loss"] for name, one in entry["results"].items()}
    if peer is not None:
        return losses.get(peer, np.nan)
    return min(loss for name, loss in losses.items() if not name.startswith("stagewise"))


def _compare(entry: dict[str, Any], options: argparse.Namespace) -> dict[str, float]:
    make = split_groups if entry["family"] == "grouped" else make_splits
    splits, row = list(make(options.folder, entry, 0)), {}
    for variant in options.variants:
        name, _, value = variant.partition("=")
        parameters = {name: ast.literal_eval(value)} if value else {}
        loss, seconds = np.mean([_measure(split, parameters) for split in splits], axis=0)
        row[f"{variant}: loss"] = loss / _find_peer_loss(entry, options.peer)
        row[f"{variant}: CPU seconds"] = seconds
    return row


def main() -> None:
    """Print each table's loss as a ratio to a peer's, and then the geometric means and medians."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="The folder with index.json.")
    parser.add_argument("family", choices=["iid", "text", "grouped"])
    parser.add_argument("--peer", help="Its name in index.json. By default, each table's best.")
    parser.add_argument("--variants", nargs="+", default=["default"], help="Such as effort='low'.")
    options = parser.parse_args()
    index = read_index(options.folder)
    entries = {name: one for name, one in index.items() if one.get("family") == options.family}
    for entry in entries.values():  # So that compiling is not timed.
        X, y, *rest = next(make_splits(options.folder, entry, 0))
        fit_library("stagewise", Split(X[:1000], y[:1000], *rest), 1, learning_rate=1)
    results = {}
    for name, entry in entries.items():
        results[name] = _compare(entry, options)
        print(name, *(f"{value:.3f}" for value in results[name].values()), file=sys.stderr)
    figures = pd.DataFrame(results.values())
    results |= {"Geometric mean": np.exp(np.log(figures).mean()), "Median": figures.median()}
    rows = {
        name: {key: f"{value:.{3 if key.endswith('loss') else 1}f}" for key, value in row.items()}
        for name, row in results.items()
    }
    print_table(options.family, rows)


if __name__ == "__main__":
    main()
