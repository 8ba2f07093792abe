"""Batch prediction by an imported model, beside the library that trained it.

python benchmarks/importing.py [--threads N] [--rows N]
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from markdown_table import print_table
from timing import take_turns, time_call

import stagewise

TRAINING_ROWS = 50_000
CASES = {
    "30 numbers, 100 trees": (30, (), 100, 1),
    "30 numbers, 500 trees": (30, (), 500, 1),
    "30 numbers, 5 classes, 500 trees": (30, (), 100, 5),
    "20 numbers, 5 small categories, 300 trees": (20, (3, 5, 8, 12, 25), 300, 1),
    "20 numbers, categories of 10, 100 and 1,000 levels, 300 trees": (20, (10, 100, 1000), 300, 1),
}
"""Columns of numbers, each category's levels, rounds and classes."""


def _make_table(n_rows, n_numbers, level_counts, n_classes):
    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows, n_numbers))
    y = np.sin(X) @ random.normal(size=n_numbers) + X[:, 0] * X[:, 1] + random.normal(size=n_rows)
    X[random.random(X.shape) < 0.02] = np.nan
    if level_counts:
        X = pd.DataFrame(X).add_prefix("x")
    for count in level_counts:
        codes = random.integers(count, size=n_rows)
        X[f"c{count}"] = pd.Categorical.from_codes(codes, [f"level {at}" for at in range(count)])
        y += random.normal(size=count)[codes]
    if n_classes > 1:
        y = np.digitize(y, np.quantile(y, np.arange(1, n_classes) / n_classes))
    return X, y


def _train(library, n_rounds, n_classes, n_threads, X, y, folder):
    """Return a fitted scikit-learn estimator with default trees, and its file."""
    kind, options = "Classifier" if n_classes > 1 else "Regressor", {"n_jobs": n_threads}
    options |= {"n_estimators": n_rounds, "learning_rate": 0.1}
    if library == "LightGBM":
        model = getattr(lightgbm, f"LGBM{kind}")(verbose=-1, **options).fit(X, y)
        model.booster_.save_model(path := folder / "model.txt")
    else:
        model = getattr(xgboost, f"XGB{kind}")(enable_categorical=True, **options).fit(X, y)
        model.save_model(path := folder / "model.json")
    return model, path


def _measure(library, case, n_rows, n_threads, folder):
    n_numbers, level_counts, n_rounds, n_classes = case
    X, y = _make_table(TRAINING_ROWS + n_rows, n_numbers, level_counts, n_classes)
    training = X[:TRAINING_ROWS], y[:TRAINING_ROWS]
    theirs, path = _train(library, n_rounds, n_classes, n_threads, *training, folder)
    clock = time.process_time if n_threads == 1 else time.perf_counter
    loading, ours = time_call(partial(stagewise.load, path), clock)
    method, rows = "predict_proba" if n_classes > 1 else "predict", X[TRAINING_ROWS:]
    models = {"theirs": theirs, "ours": ours.set_params(n_jobs=n_threads)}
    timers = {
        name: partial(time_call, partial(getattr(model, method), rows), clock)
        for name, model in models.items()
    }
    (slow, expected), (fast, found) = take_turns(timers, 3, 0.2).values()
    return {
        "Load, s": f"{loading:.2f}",
        f"{library}, s": f"{min(slow):.3f}",
        "stagewise, s": f"{min(fast):.3f}",
        "Times as fast": f"{min(slow) / min(fast):.1f}",
        "Largest difference": f"{np.abs(found - expected).max():.1e}",
    }


def main():
    """Print a table for each library."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rows", type=int, default=200_000)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for library in "LightGBM", "XGBoost":
            measure = partial(_measure, library, n_rows=flags.rows, n_threads=flags.threads)
            rows = {name: measure(case, folder=Path(folder)) for name, case in CASES.items()}
            print_table(f"{library}: {flags.rows:,} rows, threads: {flags.threads}", rows)


if __name__ == "__main__":
    main()
