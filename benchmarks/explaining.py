"""Times SHAP values and interactions beside XGBoost's, on as many trees of the same depth.

Each library fits its own trees, so the titles count their leaves. Both are given an array, and
XGBoost's time includes making its `DMatrix`.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xgboost
from cases import Case
from libraries import LIBRARIES
from timing import print_timings, time_jobs

import stagewise

_TABLE, _SINGLE_ROWS = Case(50_000, 28), 200


def _their_values(booster: Any, threads: int, flag: str, rows: Any) -> Any:
    return booster.predict(xgboost.DMatrix(rows, nthread=threads), **{flag: True})


def _one_at_a_time(explain: Callable[[Any], Any], rows: Any) -> Any:
    return np.concatenate([explain(rows[at : at + 1]) for at in range(len(rows))])


def _time_and_check(title: str, jobs: dict[str, Any], rows: Any, model: Any, repeats: int) -> None:
    """Time the jobs, and check that our values add up."""
    for job in jobs.values():
        job(rows[:4])
    timings = time_jobs({name: partial(job, rows) for name, job in jobs.items()}, repeats)
    totals = timings["stagewise"][1].reshape(len(rows), -1).sum(axis=1) + model.expected_value_
    np.testing.assert_allclose(totals, model.predict_raw(rows), rtol=0, atol=1e-9)
    print_timings(title, timings, {})


def _compare(depth: int, n_rows: int, n_paired_rows: int, options: argparse.Namespace) -> None:
    rows, targets, _, new_rows, _ = _TABLE.make(options.seed)
    ours, theirs = (
        LIBRARIES[name](True, options.threads).set_params(max_depth=depth)
        for name in ("stagewise", "XGBoost")
    )
    # XGBoost limits a leaf's hessian and not its rows. This makes the trees about as large.
    ours.set_params(min_samples_leaf=options.leaf_rows).fit(rows, targets)
    booster = theirs.fit(rows, targets).get_booster()
    leaves = (ours.forest_.left == 0).sum(), "".join(booster.get_dump()).count("leaf=")
    trees = f"100 trees of depth {depth} ({leaves[0]:,} leaves; XGBoost {leaves[1]:,})"
    their = partial(_their_values, booster, options.threads)
    values = {"stagewise": ours.shap_values, "XGBoost": partial(their, "pred_contribs")}
    pairs = {
        "stagewise": ours.shap_interaction_values,
        "XGBoost": partial(their, "pred_interactions"),
    }
    singly = {name: partial(_one_at_a_time, job) for name, job in values.items()}
    for title, jobs, count in (
        ("SHAP values of {:,} rows", values, n_rows),
        ("SHAP values of {:,} rows, one at a time", singly, _SINGLE_ROWS),
        ("Interactions of {:,} rows", pairs, n_paired_rows),
    ):
        _time_and_check(
            f"{title.format(count)}, {trees}", jobs, new_rows[:count], ours, options.repeats
        )


def _time_default_model(options: argparse.Namespace) -> None:
    rows, targets, _, new_rows, _ = Case(10_000, 28).make(options.seed)
    model = stagewise.GradientBoostingClassifier(n_jobs=options.threads).fit(rows, targets)
    n_trees = model.forest_.count_trees(model.best_iteration_)
    title = f"SHAP values of 2,000 rows, the default model ({n_trees:,} trees)"
    _time_and_check(
        title, {"stagewise": model.shap_values}, new_rows[:2_000], model, options.repeats
    )


def main() -> None:
    """Run every comparison."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--leaf-rows", type=int, default=5, help="Our min_samples_leaf.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    _compare(6, 20_000, 2_000, options)
    _compare(12, 2_000, 200, options)
    _time_default_model(options)


if __name__ == "__main__":
    main()
