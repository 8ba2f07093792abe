"""A file's rows as the arguments of `fit`, and the split that `--test-size` makes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import polars as pl

from stagewise.cli.io.cells import nan_to_null
from stagewise.cli.io.reading import DataFile
from stagewise.cli.latest import TimeSplit, find_time_split, list_time_columns
from stagewise.data.scans import Scan
from stagewise.folds import draw_test_rows, separate_units
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel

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

    def with_named(self, model: FittedModel, file: DataFile, roles: Iterable[str]) -> Self:
        """Add any of some `roles` whose columns the `model` knows by name, if the file has them."""
        named = model.named_columns
        known = {role: named[role] for role in roles if named.get(role) in file.names}
        return type(self)(self.targets, known | self.others)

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
    by_time: TimeSplit | None = None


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
        if share is None:
            return TrainTestSplit(columns, columns, self.n_rows)
        table, by_time = columns["X"], None
        if names := list_time_columns(table[np.arange(1)].collect(), model):
            by_time = find_time_split(times := table.select(names).collect(), share, model)
        train, test = hold_out(columns, share, model, by_time and by_time.is_late(times))
        return TrainTestSplit(train, test, len(train["y"]), by_time=by_time)


def hold_out(
    columns: Arguments, share: float, model: Any, is_late: Array | None = None
) -> list[Arguments]:
    """Return the rows to train on and to hold out: the late ones, or a random `share`.

    That is a share of each class's rows, or of the groups. Every class stays in training.
    """
    last, groups = pl.DataFrame(columns["y"])[:, -1], columns.get("groups")
    if is_late is None:
        is_held = choose_held(last, groups, share, is_by_class(model), model.random_state)
        is_trained = ~is_held
    else:
        is_trained, is_held = _divide_by_time(
            is_late, last, groups, model._task == "classification"
        )
    if not is_held.any():
        count, kind = (len(last), "rows") if groups is None else (groups.n_unique(), "groups")
        raise ValueError(f"--test-size {share} holds out none of the {count:,} {kind}.")
    sides = np.flatnonzero(is_trained), np.flatnonzero(is_held)
    if not model._uses_groups():  # The groups have done their job, and the fit would refuse them.
        columns = {role: values for role, values in columns.items() if role != "groups"}
    return [{role: values[rows] for role, values in columns.items()} for rows in sides]


def _divide_by_time(
    is_late: Array, targets: pl.Series, groups: pl.Series | None, by_class: bool
) -> tuple[Array, Array]:
    """Say which rows train and which are held out. A group has rows on one side at most."""
    is_trained, is_held = ~is_late, is_late
    if groups is not None:
        is_trained, is_held = separate_units(_number(groups), is_trained, is_held, 0)
    if by_class:
        classes = _number(targets)
        is_new = ~np.isin(classes, classes[is_trained])
        return is_trained | is_new, is_held & ~is_new
    return is_trained, is_held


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
