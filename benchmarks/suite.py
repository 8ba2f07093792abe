"""The accuracy suite's tables and protocol."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

_FEW_ROWS = 10_000


class Split(NamedTuple):
    """One division of a table into training and test rows."""

    rows: pd.DataFrame
    targets: Any
    test_rows: pd.DataFrame
    test_targets: Any
    classify: bool
    groups: Any = None
    """Those of the training rows."""


def read_index(folder: Path) -> dict[str, dict[str, Any]]:
    """Return the entries of `index.json`, by the name of the table."""
    return json.loads((folder / "index.json").read_text())


def list_tables(folder: Path) -> dict[str, dict[str, Any]]:
    """Return the entries of `index.json` for the tables under `suite/`."""
    index = read_index(folder)
    return {name: entry for name, entry in index.items() if entry["file"].startswith("suite/")}


def _split(table: pd.DataFrame, entry: dict[str, Any], train: Any, test: Any) -> Split:
    rows, targets = table.drop(columns=entry["target"]), table[entry["target"]].to_numpy()
    classify = entry["task"] != "regression"
    if classify:  # XGBoost takes only classes that count from 0.
        targets = np.unique(targets, return_inverse=True)[1]
    return Split(rows.iloc[train], targets[train], rows.iloc[test], targets[test], classify)


def make_splits(folder: Path, entry: dict[str, Any], first_seed: int) -> Iterator[Split]:
    """Shuffle the rows and test on the first quarter: with three seeds for a small table."""
    table = pd.read_parquet(folder / entry["file"])
    for seed in _list_seeds(table, first_seed):
        order = np.random.default_rng(seed).permutation(len(table))
        yield _split(table, entry, order[len(table) // 4 :], order[: len(table) // 4])


def split_groups(folder: Path, entry: dict[str, Any], first_seed: int) -> Iterator[Split]:
    """Do the same with whole groups, whose column is then no predictor."""
    table = pd.read_parquet(folder / entry["file"])
    groups, names = pd.factorize(table.pop(entry["group"]))
    for seed in _list_seeds(table, first_seed):
        order = np.random.default_rng(seed).permutation(len(names))
        is_test = np.isin(groups, order[: len(names) // 4])
        yield _split(table, entry, ~is_test, is_test)._replace(groups=groups[~is_test])


def _list_seeds(table: pd.DataFrame, first_seed: int) -> range:
    return range(first_seed, first_seed + (3 if len(table) < _FEW_ROWS else 1))


def mark_latest_quarter(times: pd.Series) -> np.ndarray:
    """Return a mask of the `times` that are later than their 0.75 quantile."""
    return (times > times.quantile(0.75)).to_numpy()


def split_by_time(folder: Path, entry: dict[str, Any]) -> Split:
    """Test on the latest quarter of the rows, by the table's time column."""
    table = pd.read_parquet(folder / entry["file"])
    is_test = mark_latest_quarter(table[entry["time"]])
    return _split(table, entry, ~is_test, is_test)


def expand_dates(rows: pd.DataFrame) -> pd.DataFrame:
    """Replace each date by days, month, weekday and hour, for libraries that take no dates."""
    dates = rows.select_dtypes("datetime")
    parts = {}
    for name, column in dates.items():
        parts[f"{name}_days"] = (column - pd.Timestamp(0)) / pd.Timedelta(days=1)
        for part in "month", "day_of_week", "hour":
            parts[f"{name}_{part}"] = getattr(column.dt, part)
    return rows.drop(columns=dates.columns).assign(**parts)
