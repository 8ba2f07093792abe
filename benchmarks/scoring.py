"""Times a fit that scores a validation set after each round, beside the plain fit and LightGBM.

All fits have the settings of `libraries.py`, and run every round. A plain fit measures the log loss
of the same validation set.
"""

import argparse
from functools import partial
from typing import Any

from cases import Case
from libraries import LIBRARIES
from markdown_table import print_table
from timing import time_jobs

_METRICS = {None: "binary_logloss", "roc_auc": "auc", "average_precision": "average_precision"}


def _ours(scoring: str | None, threads: int, training: Any, held: Any) -> None:
    model = LIBRARIES["stagewise"](True, threads).set_params(scoring=scoring, n_iter_no_change=None)
    model.fit(*training, X_val=held[0], y_val=held[1], sample_weight_val=held[2])


def _lightgbm(scoring: str | None, threads: int, training: Any, held: Any) -> None:
    model = LIBRARIES["LightGBM"](True, threads).set_params(metric=_METRICS[scoring])
    weights = None if held[2] is None else [held[2]]
    model.fit(*training, eval_X=held[0], eval_y=held[1], eval_sample_weight=weights)


def _compare(case: Case, options: argparse.Namespace) -> None:
    table, n_held = case.make(options.seed)[:3], int(options.share * case.rows)
    training, held = (
        [None if one is None else one[rows] for one in table]
        for rows in (slice(n_held, None), slice(n_held))
    )
    jobs = {
        f"{fit.__name__} {scoring}": partial(fit, scoring, options.threads, training, held)
        for fit in (_ours, _lightgbm)
        for scoring in _METRICS
    }
    for name in "_ours roc_auc", "_lightgbm None":  # They load kernels and libraries.
        jobs[name]()
    seconds = {name: one.seconds for name, one in time_jobs(jobs, options.repeats).items()}
    rows = {
        scoring or "plain": {
            "Seconds": f"{(ours := seconds[f'_ours {scoring}']):.3g}",
            "Times the plain fit": f"{ours / seconds['_ours None']:.2f}×",
            "LightGBM's over ours": f"{seconds[f'_lightgbm {scoring}'] / ours:.2f}×",
        }
        for scoring in _METRICS
    }
    print_table(f"{case}, of which {n_held:,} rows validate", rows)


def main() -> None:
    """Run every comparison."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 250_000])
    parser.add_argument("--share", type=float, default=0.2, help="Of the rows, to validate on.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for n_rows in options.rows:
        for weighted in False, True:
            _compare(Case(n_rows, 28, weighted=weighted), options)


if __name__ == "__main__":
    main()
