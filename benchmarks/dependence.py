"""Times partial dependence beside scikit-learn's recursion method, on models of 100 trees.

Ours averages over the rows that it is given. The recursion method reads them only to choose its
grid, and weights each branch by its share of the training rows. Both use 100 values a column.
"""

import argparse
from functools import partial
from typing import Any

from cases import Case
from libraries import LIBRARIES
from markdown_table import print_table
from sklearn.inspection import partial_dependence
from timing import time_jobs


def _compare(rows: int, depth: int, options: argparse.Namespace) -> dict[str, dict[str, str]]:
    X, y, *_ = Case(rows, options.columns, classes=0, form="float64").make(0)
    ours, theirs = (
        LIBRARIES[name](False, options.threads).set_params(max_depth=depth).fit(X, y)
        for name in ("stagewise", "scikit-learn")
    )
    # The most influential columns are split most often. Those with few values have short grids.
    ranked = (-ours.feature_importances_).argsort().tolist()
    columns: Any = [column for column in ranked if len(set(X[:1000, column])) > 100][:2]
    results = {}
    for name, chosen in ("one-way", columns[:1]), ("two-way", columns):
        jobs = {
            "stagewise": partial(ours.partial_dependence, X, chosen),
            "scikit-learn": partial(partial_dependence, theirs, X, chosen, method="recursion"),
        }
        time_jobs(jobs, 1)  # Loads the kernels.
        our_seconds, other = (seconds for seconds, _ in time_jobs(jobs, options.repeats).values())
        results[f"{rows:,} rows, depth {depth}, {name}"] = {
            "stagewise, ms": f"{1000 * our_seconds:.3g}",
            "scikit-learn, ms": f"{1000 * other:.3g}",
            "Times ours": f"{other / our_seconds:.2f}×",
        }
    return results


def main() -> None:
    """Run every size at every depth."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000, 20_000, 200_000])
    parser.add_argument("--depths", type=int, nargs="+", default=[3, 6])
    parser.add_argument("--columns", type=int, default=20)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    results = {}
    for rows in options.rows:
        for depth in options.depths:
            results |= _compare(rows, depth, options)
    print_table(f"Partial dependence, {options.columns} columns", results)


if __name__ == "__main__":
    main()
