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


def list_tables(folder: Path) -> dict[str, dict[str, Any]]:
    """Return the entries of `index.json` for the tables under `suite/`."""
    index = json.loads((folder / "index.json").read_text())
    return {name: entry for name, entry in index.items() if entry["file"].startswith("suite/")}


def make_splits(folder: Path, entry: dict[str, Any], first_seed: int) -> Iterator[Split]:
    """Shuffle the rows and test on the first quarter: with three seeds for a small table."""
    table = pd.read_parquet(folder / entry["file"])
    classify = entry["task"] != "regression"
    targets = table.pop(entry["target"]).to_numpy()
    for seed in range(first_seed, first_seed + (3 if len(table) < _FEW_ROWS else 1)):
        order = np.random.default_rng(seed).permutation(len(table))
        test, train = order[: len(table) // 4], order[len(table) // 4 :]
        yield Split(table.iloc[train], targets[train], table.iloc[test], targets[test], classify)
