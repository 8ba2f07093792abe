"""Measures the accuracy that the default model gives up on tables whose bins barely fit in memory.

Above 268 million cells it grows one style, with few derived features. Such fits take hours, so this
lowers the limit instead, and reads public tables in batches with each recipe.
"""

import argparse
import statistics
from pathlib import Path
from unittest import mock

import polars as pl
from accuracy import measure_loss
from markdown_table import print_table
from suite import Split, make_splits, read_index

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.auto import fit, planning
from stagewise.data import scans

_TABLES = "adult", "bank_marketing", "diamonds", "gss_wages", "amazon_access", "flights"


def _measure(split: Split, is_lean: bool) -> float:
    model = (GradientBoostingClassifier if split.classify else GradientBoostingRegressor)()
    with (
        mock.patch.object(scans, "_MOST_CELLS_HELD", 0),
        mock.patch.object(fit, "SAMPLE_ROWS", 0),
        mock.patch.object(planning, "needs_lean_fit", return_value=is_lean),
    ):
        model.fit(pl.from_pandas(split.rows).lazy(), split.targets)
    predict = model.predict_proba if split.classify else model.predict
    return measure_loss(split, predict(split.test_rows))


def main() -> None:
    """Print each table's test loss with the lean recipe, as a ratio to the usual one's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="The folder with index.json.")
    parser.add_argument("--tables", nargs="+", default=_TABLES)
    options = parser.parse_args()
    ratios = {}
    for name in options.tables:
        split = next(make_splits(options.folder, read_index(options.folder)[name], 0))
        ratios[name] = _measure(split, True) / _measure(split, False)
    ratios["Median"] = statistics.median(ratios.values())
    cells = {name: {"Loss over the usual": f"{ratio:.3f}"} for name, ratio in ratios.items()}
    print_table("The lean recipe", cells)


if __name__ == "__main__":
    main()
