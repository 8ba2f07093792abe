"""Times `predict` and `predict_proba` beside other libraries, at equal trees and depth.

A peer's time is the lower of its scikit-learn estimator's and its native booster's `predict`.
"""

import argparse
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
from cases import Case
from libraries import LIBRARIES, fit_arguments
from markdown_table import print_table
from timing import time_jobs

_PEERS = "CatBoost", "hessboost", "XGBoost", "LightGBM"
_TRAINING_ROWS, _SPECIAL = 20_000, "hessboost's `predict_row`"


def _fit(name: str, case: Case, rows: Any, y: Any, shape: tuple[int, int], threads: int) -> Any:
    """Fit so many trees of depth 6, or best-first with a given number of leaves."""
    model, (n_trees, leaves) = LIBRARIES[name](case.classes > 0, threads), shape
    best_first = {
        "stagewise": {"max_depth": None, "max_leaf_nodes": leaves, "min_samples_leaf": 5},
        "LightGBM": {"max_depth": -1, "num_leaves": leaves, "min_child_samples": 5},
        "CatBoost": {"max_depth": 32, "max_leaves": leaves, "grow_policy": "Lossguide"},
    }.get(name, {"max_depth": 0, "max_leaves": leaves, "grow_policy": "lossguide"})
    model.set_params(n_estimators=n_trees, **best_first if leaves else {})
    return model.fit(rows, y, **fit_arguments(name, rows, None))


def _calls(name: str, model: Any, classify: bool, threads: int) -> list[Callable[[Any], Any]]:
    public = model.predict_proba if classify else model.predict
    if name == "CatBoost":
        return [partial(public, thread_count=threads)]
    if name == "LightGBM":
        return [partial(model.booster_.predict, num_threads=threads)]
    if name == "stagewise":
        return [public]
    booster = model.get_booster()
    return [public, booster.inplace_predict if name == "XGBoost" else booster.predict]


def _compare(seconds: dict[str, float], unit: float) -> dict[str, str]:
    fastest = min(value for name, value in seconds.items() if name in _PEERS)
    cells = {name: f"{value * unit:.3g}" for name, value in seconds.items()}
    return cells | {"Against the fastest": f"{fastest / seconds['stagewise']:.2f}×"}


def _time_batches(options: argparse.Namespace) -> None:
    narrow, usual, wide = (Case(_TRAINING_ROWS, columns) for columns in (8, 28, 200))
    cases = [
        *((case, (100, 0)) for case in (narrow, usual, wide)),
        *((case, (1000, 0)) for case in (narrow, usual)),
        (Case(_TRAINING_ROWS, 28, 0, "float64"), (300, 0)),
        (Case(_TRAINING_ROWS, 28, form="pandas"), (300, 0)),
        (Case(_TRAINING_ROWS, 28, classes=5), (100, 0)),
        (usual, (100, 255)),
        (Case(_TRAINING_ROWS, 28, 0), (50, 1024)),
    ]
    lines = {}
    for case, shape in cases:
        rows, y, _, batch, _ = case.make(options.seed)
        jobs = {}
        for name in "stagewise", *options.peers:
            model = _fit(name, case, rows, y, shape, options.threads)
            for number, call in enumerate(_calls(name, model, case.classes > 0, options.threads)):
                call(batch[:1000])
                jobs[f"{name} {number}"] = partial(call, batch)
        seconds: dict[str, float] = {}
        for job, (median, _) in time_jobs(jobs, options.repeats).items():
            name = job.split()[0]
            seconds[name] = min(median, seconds.get(name, median))
        trees = f"{shape[0]:,} × " + (f"{shape[1]:,} leaves" if shape[1] else "depth 6")
        table = str(case).replace(f"{case.rows:,}", f"{len(batch):,}")
        lines[f"{table}; {trees}"] = _compare(seconds, 1e3)
    print_table("Batches, in milliseconds", lines)


def _time_calls(jobs: dict[str, list[Callable[[], Any]]]) -> dict[str, float]:
    """Return the median seconds of each name's quickest call. All take turns of 10 ms."""
    calls = [(name, call) for name, variants in jobs.items() for call in variants]
    numbers = [max(1, int(0.01 / min(timeit.repeat(call, number=1)))) for _, call in calls]
    turns = [
        [timeit.timeit(call, number=n) / n for (_, call), n in zip(calls, numbers, strict=True)]
        for _ in range(40)
    ]
    medians = list(zip(calls, np.median(turns, axis=0), strict=True))
    return {name: min(median for (other, _), median in medians if other == name) for name in jobs}


def _time_rows(options: argparse.Namespace) -> None:
    lines, others = {}, {}
    for case, n_trees in (Case(5000, 28, 0), 100), (Case(5000, 28), 100), (Case(5000, 28), 1000):
        rows, y, *_ = case.make(options.seed)
        jobs, title = {}, f"Array, {str(case).split(' × ')[1]}; {n_trees:,} trees"
        for name in "stagewise", *options.peers:
            model = _fit(name, case, rows, y, (n_trees, 0), options.threads)
            jobs[name] = [
                partial(call, rows[:1]) for call in _calls(name, model, case.classes > 0, 1)
            ]
            if name == "hessboost":
                jobs[_SPECIAL] = [partial(model.get_booster().predict_row, rows[0])]
        seconds = _time_calls(jobs)
        if _SPECIAL in seconds:
            others[f"{_SPECIAL}. {title}"] = seconds.pop(_SPECIAL)
        lines[title] = _compare(seconds, 1e6)
    case, random = Case(5000, 10, form="pandas"), np.random.default_rng(options.seed)
    rows, y, *_ = case.make(options.seed)
    for n_levels in 3, 12, 200:
        levels = (random.integers(n_levels, size=len(y)) + y) % n_levels
        rows[f"text {n_levels}"] = pd.Categorical([f"level {level}" for level in levels])
    text, jobs = rows[:1].astype(dict.fromkeys(rows.select_dtypes("category"), str)), {}
    forms = {"Ours, from Polars": pl.from_pandas(text), "Ours, from a dict": text.iloc[0].to_dict()}
    for name in "stagewise", *options.peers:
        model = _fit(name, case, rows, y, (100, 0), options.threads)
        row = text if name in ("stagewise", "CatBoost") else rows[:1]
        jobs[name] = [partial(call, row) for call in _calls(name, model, True, 1)]
        if name == "stagewise":
            jobs |= {title: [partial(model.predict_proba, form)] for title, form in forms.items()}
    seconds = _time_calls(jobs)
    others |= {title: seconds.pop(title) for title in forms}
    lines["pandas, 10 numbers and 3 texts; 100 trees"] = _compare(seconds, 1e6)
    print_table("One row, in microseconds", lines)
    print_table(
        "Other ways", {key: {"Microseconds": f"{value * 1e6:.3g}"} for key, value in others.items()}
    )


def main() -> None:
    """Run every comparison."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=_PEERS, default=_PEERS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    _time_batches(options)
    _time_rows(options)


if __name__ == "__main__":
    main()
