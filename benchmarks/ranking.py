"""Times LambdaMART beside other libraries, and compares their NDCG on held-out queries.

Equal settings are those of `libraries.py`, with pairs formed from each query's top ten places.
CatBoost's LambdaMart pairs all rows, so it is timed only on the shortest queries. Quality is
NDCG@10 with gains of 2**y - 1, as scikit-learn measures it. Its standard errors are of the
differences from ours, by query.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from cases import Case
from hessboost.sklearn import HessboostRanker
from libraries import LIBRARIES
from markdown_table import print_table
from sklearn.metrics import ndcg_score
from sklearn.model_selection import GroupKFold
from timing import print_timings, time_jobs

import stagewise

_CUTOFF, _THREADS, _COLUMNS, _TEST_ROWS = 10, 2, 28, 20_000
_GRADE_SHARES = 0.5, 0.8, 0.93, 0.98
_TOP_PAIRS = {"lambdarank_pair_method": "topk", "lambdarank_num_pair_per_sample": _CUTOFF}
_QUIET = {"thread_count": _THREADS, "verbose": False, "allow_writing_files": False}
_DEFAULTS: dict[str, Callable[..., Any]] = {
    "stagewise": partial(stagewise.GradientBoostingRanker, n_jobs=_THREADS, verbose=False),
    "LightGBM": partial(lightgbm.LGBMRanker, n_jobs=_THREADS, verbose=-1),
    "XGBoost": partial(xgboost.XGBRanker, n_jobs=_THREADS),
    "hessboost": partial(HessboostRanker, n_jobs=_THREADS),
    "CatBoost": partial(catboost.CatBoostRanker, **_QUIET),
}
_LAMBDAMART = {
    "stagewise": {"ndcg_cutoff": _CUTOFF},
    "LightGBM": {"lambdarank_truncation_level": _CUTOFF},
    "XGBoost": _TOP_PAIRS,
    "hessboost": {"params": _TOP_PAIRS},
    "CatBoost": {"loss_function": "LambdaMart"},
}


def _at_equal_settings(name: str) -> Any:
    """Return a ranker with the settings of the library's regressor, apart from the loss's."""
    settings = LIBRARIES[name](False, _THREADS).get_params()
    excluded = settings.keys() & {"loss", "loss_function", "objective"}
    if name == "stagewise":
        excluded |= settings.keys() - _DEFAULTS[name]().get_params().keys()
    return _DEFAULTS[name](
        **{key: settings[key] for key in settings.keys() - excluded} | _LAMBDAMART[name]
    )


def _fit(name: str, model: Any, rows: Any, grades: Any, queries: Any) -> Any:
    """Fit to rows that are sorted by query, as the other libraries need."""
    if name == "LightGBM":
        return model.fit(rows, grades, group=np.unique(queries, return_counts=True)[1])
    keyword = {"stagewise": "groups", "CatBoost": "group_id"}.get(name, "qid")
    return model.fit(rows, grades, **{keyword: queries})


def _measure(scores: Any, grades: Any, queries: Any) -> Any:
    """Return the NDCG of each query that has an order to get right."""
    cuts = np.flatnonzero(np.diff(queries)) + 1
    pairs = zip(np.split(2.0**grades - 1, cuts), np.split(scores, cuts), strict=True)
    return np.array(
        [ndcg_score([gains], [predicted], k=_CUTOFF) for gains, predicted in pairs if np.ptp(gains)]
    )


def _make_queries(n_rows: int, mean_size: int, seed: int) -> tuple[Any, Any]:
    """Return training and test sets, each of rows, grades from 0 to 4 and sorted query numbers."""
    rows, values, _, test_rows, test_values = Case(n_rows, _COLUMNS, classes=0).make(seed)
    random, bounds = np.random.default_rng(seed), np.quantile(values, _GRADE_SHARES)

    def deal(rows: Any, values: Any) -> tuple[Any, Any, Any]:
        sizes = random.integers(
            mean_size // 2, mean_size * 3 // 2 + 1, 2 * len(rows) // mean_size + 1
        )
        queries = np.repeat(np.arange(len(sizes)), sizes)[: len(rows)]
        return rows, np.searchsorted(bounds, values), queries

    return deal(rows, values), deal(test_rows[:_TEST_ROWS], test_values[:_TEST_ROWS])


def _time(mean_size: int, options: argparse.Namespace) -> None:
    train, (test_rows, *truth) = _make_queries(options.rows, mean_size, options.seed)
    models = {name: _at_equal_settings(name) for name in options.libraries}
    if mean_size > min(options.query_rows):
        models.pop("CatBoost", None)
    _fit("stagewise", models["stagewise"], *train)
    jobs = {name: partial(_fit, name, model, *train) for name, model in models.items()}
    # CatBoost takes many times as long as any other, so once is enough.
    slow = {"CatBoost": jobs.pop("CatBoost")} if "CatBoost" in jobs else {}
    timings = time_jobs(jobs, options.repeats) | time_jobs(slow, 1)
    losses = {
        name: 1 - _measure(model.predict(test_rows), *truth).mean()
        for name, model in models.items()
    }
    print_timings(
        f"{options.rows:,} × {_COLUMNS}, queries of about {mean_size} rows", timings, losses
    )


def _compare(title: str, make: Callable[[str], Any], options: argparse.Namespace) -> None:
    table = pd.read_parquet(options.data / "rank.parquet").sort_values("query", kind="stable")
    grades, queries = table.pop("relevance").to_numpy(), table.pop("query").to_numpy()
    is_test = (table.pop("split") == "test").to_numpy()
    parts = table.to_numpy(), grades, queries
    folds = GroupKFold(options.folds, shuffle=True, random_state=options.seed).split(*parts)
    splits = {"Given split": [(~is_test, is_test)], f"{options.folds} folds": list(folds)}

    def hold_out(name: str, train: Any, test: Any) -> Any:
        model = _fit(name, make(name), *(part[train] for part in parts))
        return _measure(model.predict(parts[0][test]), grades[test], queries[test])

    cells: dict[str, dict[str, str]] = {name: {} for name in options.libraries}
    for column, pairs in splits.items():
        found = {name: np.concatenate([hold_out(name, *one) for one in pairs]) for name in cells}
        for name, figures in found.items():
            gaps = figures - found["stagewise"]
            error = gaps.std(ddof=1) / np.sqrt(len(gaps))
            cells[name][column] = f"{figures.mean():.4f}"
            cells[name][f"{column}, minus ours"] = f"{gaps.mean():+.4f} ± {error:.4f}"
    print_table(title, cells)


def main() -> None:
    """Run every comparison."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of rank.parquet")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--query-rows", type=int, nargs="*", default=[20, 100])
    parser.add_argument("--peers", nargs="+", choices=[*_DEFAULTS][1:], default=[*_DEFAULTS][1:])
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.libraries = ["stagewise", *options.peers]
    for mean_size in options.query_rows:
        _time(mean_size, options)
    if options.data is not None:
        _compare("Held-out NDCG@10 at equal settings", _at_equal_settings, options)
        _compare("Held-out NDCG@10 with defaults", lambda name: _DEFAULTS[name](), options)


if __name__ == "__main__":
    main()
