"""A file's rows as the arguments of `fit`, and the split that `--test-size` makes."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import polars as pl

from stagewise.cli.io.cells import nan_to_null
from stagewise.cli.io.reading import DataFile
from stagewise.data.scans import Scan
from stagewise.folds import draw_test_rows
from stagewise.jit import Array

Arguments = dict[str, Any]
_ARGUMENTS = {
    "weight": "sample_weight",
    "offset": "offset",
    "exposure": "exposure",
    "groups": "groups",
}


@dataclass(frozen=True)
class Roles:
    """The names of the columns that are not predictors: targets, weights, offsets and the like."""

    targets: list[str]
    others: dict[str, str]
    """By the estimator's argument."""

    @classmethod
    def take(cls, flags: dict[str, Any]) -> Self:
        """Remove from the flags those that name such columns."""
        given = {role: flags.pop(flag, None) for flag, role in _ARGUMENTS.items()}
        others = {role: name for role, name in given.items() if name is not None}
        return cls(list(flags.pop("target", ())), others)

    @property
    def names(self) -> list[str]:
        return [*self.targets, *self.others.values()]

    @property
    def kinds(self) -> dict[str, str]:
        """The kinds of column that the roles imply."""
        return {
            name: "category" if role == "groups" else "number" for role, name in self.others.items()
        }

    def found_in(self, file: DataFile) -> Self:
        """Return the roles with the file's spelling of each name."""
        others = dict(zip(self.others, file.find(list(self.others.values())), strict=True))
        found = type(self)(file.find(self.targets), others)
        for name in found.targets:
            if found.names.count(name) > 1:
                raise ValueError(
                    f"The target {name!r} cannot also be the weight, offset, exposure, groups or "
                    "another target."
                )
        return found

    def read_all(self, table: Scan) -> dict[str, Any]:
        """Do as `read` does, with just these columns of a table in memory."""
        return self.read(table.select(list(dict.fromkeys(self.names))).collect())

    def read(self, table: pl.DataFrame) -> dict[str, Any]:
        """Return the columns as the estimator's arguments. None may have gaps."""
        for column in map(table.get_column, self.names):
            if missing := nan_to_null(column).null_count():
                raise ValueError(
                    f"Column {column.name!r} is missing in {missing:,} rows. Remove them."
                )
        columns: dict[str, Any] = {role: table[name] for role, name in self.others.items()}
        if targets := [table[name] for name in self.targets]:
            columns["y"] = pl.DataFrame(targets) if len(targets) > 1 else targets[0]
        return columns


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
    """Return the rows to train on and to hold out: a `share` of each class's rows, or groups.

    Unlike scikit-learn's splitters, this accepts a class of one row, which it keeps for training.
    """
    last, groups = pl.DataFrame(columns["y"])[:, -1], columns.get("groups")
    is_held = choose_held(last, groups, share, is_by_class(model), model.random_state)
    if not is_held.any():
        count, kind = (len(last), "rows") if groups is None else (groups.n_unique(), "groups")
        raise ValueError(f"--test-size {share} holds out none of the {count:,} {kind}.")
    sides = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    if not model._uses_groups():  # The groups have done their job, and the fit would refuse them.
        columns = {role: values for role, values in columns.items() if role != "groups"}
    return [{role: values[rows] for role, values in columns.items()} for rows in sides]


def is_by_class(model: Any) -> bool:
    """Say whether a split should spread the values of the last target evenly."""
    # A survival model's last target is its event, which is as well worth spreading as a class.
    return model._task in ("classification", "survival")


def choose_held(
    targets: pl.Series, groups: pl.Series | None, share: float, by_class: bool, seed: int | None
) -> Array:
    """Say which rows are held out, which may be none."""
    units = np.arange(len(targets)) if groups is None else _number(groups)
    return draw_test_rows(units, _number(targets) if by_class else None, share, seed)


def _number(values: pl.Series) -> Array:
    return values.rank("dense").to_numpy().astype(np.intp) - 1
