"""Times the default model on three quantiles, beside its fit of squared error to the same table."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from markdown_table import print_table
from suite import make_splits, read_index
from timing import time_call

from stagewise import GradientBoostingRegressor

_LEVELS = np.array([0.1, 0.5, 0.9])


def main() -> None:
    """Print each table's times, and the quantiles' mean pinball loss on the test rows."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="The folder with index.json.")
    parser.add_argument("--tables", nargs="+", default=["california", "diamonds", "flights"])
    options = parser.parse_args()
    models = [
        GradientBoostingRegressor(verbose=False, **loss)
        for loss in ({}, {"loss": "quantile", "quantile": _LEVELS.tolist()})
    ]
    rows = {}
    for name in options.tables:
        split = next(make_splits(options.folder, read_index(options.folder)[name], 0))
        for model in models:  # So that loading kernels is not timed.
            model.fit(split.rows[:500], split.targets[:500], callbacks=lambda progress: True)
        squared, three = (
            time_call(partial(model.fit, split.rows, split.targets)).seconds for model in models
        )
        errors = split.test_targets[:, np.newaxis] - models[1].predict(split.test_rows)
        rows[name] = {
            "Squared error, s": f"{squared:.1f}",
            "Three quantiles, s": f"{three:.1f}",
            "Ratio": f"{three / squared:.1f}×",
            "Pinball loss": f"{np.maximum(_LEVELS * errors, (_LEVELS - 1) * errors).mean():.5g}",
        }
    print_table("Default fits", rows)


if __name__ == "__main__":
    main()
