"""Times exported queries in DuckDB, SQLite and PostgreSQL, each on one thread.

Planning is the time that a query takes on a table of no rows, and is taken off before counting rows
a second. PostgreSQL must be installed: the benchmark starts a server of its own, as the tests do,
and leaves its JIT compilation on.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from cases import Case
from markdown_table import print_table
from timing import time_jobs

import stagewise
from stagewise.export.sql import DIALECTS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from sql_engines import Engine

_TABLE = Case(10_000, 28, form="float64")


def _measure(dialect: str, model: Any, rows: Any, repeats: int) -> dict[str, str]:
    engine = Engine(dialect)
    engine.check(model, rows[:100])
    jobs = {}
    for table, some in ("no_rows", rows[:0]), ("all_rows", rows):
        engine.store(some, table)
        query = model.to_sql(table, dialect)
        jobs[table] = partial(engine.run, f"SELECT sum(probability_1) FROM ({query}) AS scored")
    planning, total = (one.seconds for one in time_jobs(jobs, repeats).values())
    engine.connection.close()
    return {
        "Query, MB": f"{len(query) / 1e6:.2f}",
        "Planning, seconds": f"{planning:.2f}",
        "Rows a second": f"{len(rows) / (total - planning):,.0f}",
    }


def main() -> None:
    """Measure a model of 100 trees, and the default model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000, help="The default model gets a tenth.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows, targets, _, new_rows, _ = _TABLE.make(options.seed)
    for n_estimators, n_rows in (100, options.rows), ("auto", options.rows // 10):
        model = stagewise.GradientBoostingClassifier(n_estimators=n_estimators).fit(rows, targets)
        forest = model.forest_
        size = f"{len(forest.tree_starts) - 1:,} trees, {(forest.left == 0).sum():,} leaves"
        results = {
            one: _measure(one, model, new_rows[:n_rows], options.repeats) for one in DIALECTS
        }
        print_table(f"n_estimators={n_estimators} on {_TABLE}: {size}", results)


if __name__ == "__main__":
    main()
