"""Times `apply` beside LightGBM's `pred_leaf`, on the very same trees, and the export itself."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
from cases import Case
from timing import print_timings, time_call, time_jobs

import stagewise


def _compare(n_trees: int, depth: int, n_rows: int, options: argparse.Namespace) -> None:
    rows, targets, *_ = Case(100_000, 28).make(options.seed)
    model = stagewise.GradientBoostingClassifier(
        n_estimators=n_trees, max_depth=depth, n_jobs=options.threads
    ).fit(rows, targets)
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = time_call(partial(model.to_lightgbm, path := Path(folder, "model.txt")))
        booster = lightgbm.Booster(model_file=path)
    rows = rows[:n_rows]
    np.testing.assert_array_equal(booster.predict(rows, raw_score=True), model.predict_raw(rows))
    model.apply(rows[:4])
    jobs = {
        "stagewise": partial(model.apply, rows),
        "LightGBM": partial(booster.predict, rows, pred_leaf=True, num_threads=options.threads),
    }
    title = f"Leaves of {n_rows:,} rows in {n_trees:,} trees of depth {depth}"
    print_timings(f"{title} (exported in {seconds:.2f} s)", time_jobs(jobs, options.repeats), {})


def main() -> None:
    """Run every comparison."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    _compare(100, 6, 100_000, options)
    _compare(1_000, 6, 20_000, options)
    _compare(100, 12, 100_000, options)


if __name__ == "__main__":
    main()
