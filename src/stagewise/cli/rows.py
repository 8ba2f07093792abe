"""A file's rows as the arguments of `fit`, and the split that `--test-size` makes."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import polars as pl

from stagewise.cli.roles import Roles
from stagewise.data.scans import Scan
from stagewise.folds import draw_test_rows
from stagewise.jit import Array

Arguments = dict[str, Any]


@dataclass(frozen=True)
class TrainTestSplit:
    """The rows to train on, and those to report on."""

    train: Arguments
    test: Arguments
    n_trained: int
    is_sample: bool = False
    """Whether `test` is only some of the rows that it stands for."""


class FileRows(Protocol):
    """A file's rows, wherever they are to be trained on."""

    n_rows: int
    targets: pl.DataFrame
    """With at least each distinct value of a target that has few."""

    def divide(self, share: float | None, model: Any) -> TrainTestSplit:
        """Hold out any share of the rows."""
        ...


class LocalRows:
    """Predictors that are read whenever they are needed, beside the other columns in memory."""

    def __init__(self, table: Scan, predictors: list[str], roles: Roles) -> None:
        self._columns = {"X": table.select(predictors), **roles.read_all(table)}
        self.n_rows, self.targets = table.n_rows, pl.DataFrame(self._columns["y"])

    def divide(self, share: float | None, model: Any) -> TrainTestSplit:
        """Hold out any share of the rows. It is asked once, so it lets go of the whole."""
        columns, self._columns, self.targets = self._columns, {}, self.targets.clear()
        train, test = (columns, columns) if share is None else hold_out(columns, share, model)
        return TrainTestSplit(train, test, len(train["y"]))


def hold_out(columns: Arguments, share: float, model: Any) -> list[Arguments]:
    """Return the columns' rows to train on, and their rows to test on."""
    last = pl.DataFrame(columns["y"])[:, -1]
    sides = split_rows(last, columns.get("groups"), share, is_by_class(model), model.random_state)
    if not model._uses_groups():  # The groups have done their job, and the fit would refuse them.
        columns = {role: values for role, values in columns.items() if role != "groups"}
    return [{role: values[rows] for role, values in columns.items()} for rows in sides]


def is_by_class(model: Any) -> bool:
    """Say whether a split should spread the values of the last target evenly."""
    # A survival model's last target is its event, which is as well worth spreading as a class.
    return model._task in ("classification", "survival")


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
