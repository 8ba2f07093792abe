"""Chooses the rows that `--test-size` holds out."""

import numpy as np
import polars as pl

from stagewise.folds import draw_test_rows
from stagewise.jit import Array


def split_rows(
    targets: pl.Series, groups: pl.Series | None, share: float, by_class: bool, seed: int | None
) -> tuple[Array, Array]:
    """Return the rows to train on and to hold out: a share of each class's rows, or groups.

    Unlike scikit-learn's splitters, this accepts a class of one row, which it keeps for training.
    """
    is_held = choose_held(targets, groups, share, by_class, seed)
    if not is_held.any():
        count, kind = (len(targets), "rows") if groups is None else (groups.n_unique(), "groups")
        raise ValueError(f"--test-size {share} holds out none of the {count:,} {kind}.")
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def choose_held(
    targets: pl.Series, groups: pl.Series | None, share: float, by_class: bool, seed: int | None
) -> Array:
    """Say which rows are held out, which may be none."""
    units = np.arange(len(targets)) if groups is None else _number(groups)
    return draw_test_rows(units, _number(targets) if by_class else None, share, seed)


def _number(values: pl.Series) -> Array:
    return values.rank("dense").to_numpy().astype(np.intp) - 1
