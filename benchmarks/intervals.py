"""Measures prediction intervals and sets on the accuracy suite, and prints Markdown tables.

The data folder is that of `accuracy.py`. Each library runs at its defaults. The interval score is
the width plus 2 / (1 - coverage) times the distance by which a target is missed, so it is fair to
intervals that cover different shares: lower is better.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from accuracy import _convert
from lightgbm import LGBMRegressor
from markdown_table import print_table
from suite import Split, list_tables, make_splits

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor


def _evaluate(bounds: np.ndarray, targets: np.ndarray, coverage: float) -> list[float]:
    """Return the share that is covered, the mean width, and the mean interval score."""
    low, high = bounds.T
    missed = np.maximum(low - targets, 0) + np.maximum(targets - high, 0)
    width = np.mean(high - low)
    return [np.mean(missed == 0), width, width + 2 / (1 - coverage) * missed.mean()]


def _fit_quantiles(split: Split, coverage: float, threads: int) -> np.ndarray:
    text = [name for name, kind in split.rows.dtypes.items() if kind.kind not in "biuf"]
    rows, test_rows = _convert("LightGBM", split, text)
    models = [
        LGBMRegressor(objective="quantile", alpha=level, n_jobs=threads, verbose=-1)
        for level in ((1 - coverage) / 2, (1 + coverage) / 2)
    ]
    return np.column_stack([model.fit(rows, split.targets).predict(test_rows) for model in models])


def _measure_intervals(split: Split, coverage: float, threads: int) -> list[list[float]]:
    model = GradientBoostingRegressor(n_jobs=threads, verbose=False).fit(split.rows, split.targets)
    half = np.nanquantile(np.abs(split.targets - model.oof_prediction_), coverage, method="higher")
    candidates = (
        model.predict_interval(split.test_rows, coverage),
        model.predict(split.test_rows)[:, np.newaxis] + [-half, half],
        _fit_quantiles(split, coverage, threads),
    )
    return [_evaluate(bounds, split.test_targets, coverage) for bounds in candidates]


def _measure_sets(split: Split, coverage: float, threads: int) -> list[float]:
    model = GradientBoostingClassifier(n_jobs=threads, verbose=False).fit(split.rows, split.targets)
    sets = model.predict_set(split.test_rows, coverage)
    is_true = split.test_targets[:, np.newaxis] == model.classes_
    accuracy = model.score(split.test_rows, split.test_targets)
    return [(sets & is_true).any(axis=1).mean(), sets.sum(axis=1).mean(), accuracy]


def _describe_intervals(figures: np.ndarray) -> dict[str, str]:
    ours, others = figures[0], dict(zip(("One width", "LightGBM"), figures[1:], strict=True))
    row = {"Covered": f"{ours[0]:.1%}", "Width": f"{ours[1]:,.{2 * (ours[1] < 100)}f}"}
    for name, (covered, width, score) in others.items():
        row[f"{name}: covered"] = f"{covered:.1%}"
        row[f"{name}: width"] = f"{width / ours[1]:.2f}"
        row[f"{name}: score"] = f"{score / ours[2]:.2f}"
    return row


def _describe_sets(figures: np.ndarray) -> dict[str, str]:
    covered, size, accuracy = figures
    return {
        "Covered": f"{covered:.1%}",
        "Classes a set": f"{size:.2f}",
        "Accuracy": f"{accuracy:.1%}",
    }


def main() -> None:
    """Run the regression tables, and then the others."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="The folder with index.json.")
    parser.add_argument("--coverage", type=float, default=0.9)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0, help="The first of the splits' seeds.")
    parser.add_argument("--no-sets", action="store_true", help="Skip the classification tables.")
    options = parser.parse_args()
    tasks = [
        (False, _measure_intervals, _describe_intervals, "Intervals, with ratios to ours"),
        (True, _measure_sets, _describe_sets, "Sets"),
    ]
    for classify, measure, describe, title in tasks[:1] if options.no_sets else tasks:
        rows = {}
        for name, entry in list_tables(options.data).items():
            if (entry["task"] != "regression") == classify:
                splits = make_splits(options.data, entry, options.seed)
                runs = [measure(split, options.coverage, options.threads) for split in splits]
                rows[name] = describe(np.mean(runs, axis=0))
                print(name, *rows[name].values(), sep="  ", file=sys.stderr)
        print_table(f"{title}, at {options.coverage:.0%}", rows)


if __name__ == "__main__":
    main()
