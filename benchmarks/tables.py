"""Times text columns, sparse input and loading a model, beside other libraries.

The settings are those of `libraries.py`. The libraries take turns, and each figure is a median.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import xgboost
from cases import Case
from libraries import LIBRARIES
from scipy import sparse
from sklearn.metrics import log_loss, root_mean_squared_error
from timing import print_timings, time_jobs

import stagewise


def _text_columns(flights: pd.DataFrame, repeats: int) -> None:
    """Time fits on text. The peers' columns are made categorical beforehand, outside their time."""
    order = np.random.default_rng(0).permutation(len(flights))
    test, train = order[: len(order) // 4], order[len(order) // 4 :]
    X, y = flights.drop(columns="arr_delay"), flights["arr_delay"].to_numpy()
    text = [name for name in X if X[name].dtype.kind not in "if"]
    coded = X.astype(dict.fromkeys(text, "category"))
    entries = {
        "stagewise, pandas text": ("stagewise", X, {}),
        "stagewise, Polars text": ("stagewise", pl.from_pandas(X), {}),
        "LightGBM": ("LightGBM", coded, {}),
        "XGBoost": ("XGBoost", coded, {}),
        "CatBoost": ("CatBoost", coded, {"cat_features": text}),
    }

    def take(frame: Any, rows: Any) -> Any:
        return frame.iloc[rows] if isinstance(frame, pd.DataFrame) else frame[rows]

    def fit(library: str, frame: Any, params: dict[str, Any]) -> Any:
        return LIBRARIES[library](False, 2).set_params(**params).fit(frame, y[train])

    jobs = {
        name: partial(fit, library, take(frame, train), params)
        for name, (library, frame, params) in entries.items()
    }
    timings = time_jobs(jobs, repeats)
    losses = {
        name: root_mean_squared_error(y[test], model.predict(take(entries[name][1], test)))
        for name, (_, model) in timings.items()
    }
    print_timings(f"Flights, {len(train):,} rows", timings, losses)


def _sparse(flags_only: bool, repeats: int) -> None:
    random = np.random.default_rng(0)
    X = sparse.csr_matrix(sparse.random_array((120_000, 10_000), density=0.005, rng=random))
    X.data = np.ones(X.nnz) if flags_only else X.data
    slopes = random.normal(size=10_000) * (random.random(10_000) < 0.05)
    y = X @ slopes + 0.3 * random.normal(size=120_000) > 0
    train = X[:100_000], y[:100_000]
    jobs = {
        name: partial(LIBRARIES[name](True, 2).fit, *train) for name in ("stagewise", "LightGBM")
    }
    timings = time_jobs(jobs, repeats)
    losses = {
        name: log_loss(y[100_000:], model.predict_proba(X[100_000:]))
        for name, (_, model) in timings.items()
    }
    print_timings(
        f"Sparse, 100,000 × 10,000 at 0.5%, {'ones' if flags_only else 'reals'}", timings, losses
    )


def _loading(folder: Path, repeats: int) -> None:
    X, y, *_ = Case(50_000, 28, classes=0).make(0)
    ours, theirs = folder / "ours.json", folder / "theirs.json"
    LIBRARIES["stagewise"](False, 2).set_params(n_estimators=1000).fit(X, y).save(ours)
    LIBRARIES["XGBoost"](False, 2).set_params(n_estimators=1000).fit(X, y).save_model(theirs)
    jobs = {
        "stagewise": partial(stagewise.load, ours),
        "XGBoost": partial(xgboost.Booster, model_file=theirs),
    }
    print_timings("Loading 1,000 trees from JSON", time_jobs(jobs, 3 * repeats), {})


def main() -> None:
    """Run the chosen parts."""
    parser, parts = (
        argparse.ArgumentParser(description=__doc__),
        ["text", "sparse", "loading"],
    )
    parser.add_argument("--data", type=Path, required=True, help="has tasks/flights.parquet")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    flights = pd.read_parquet(options.data / "tasks" / "flights.parquet")
    with tempfile.TemporaryDirectory() as folder:
        if "text" in options.parts:
            _text_columns(flights, options.repeats)
        for flags_only in (False, True) if "sparse" in options.parts else ():
            _sparse(flags_only, options.repeats)
        if "loading" in options.parts:
            _loading(Path(folder), options.repeats)


if __name__ == "__main__":
    main()
