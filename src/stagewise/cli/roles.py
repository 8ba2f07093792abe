"""The columns that are not predictors: targets, weights, offsets, exposures and groups."""

from dataclasses import dataclass
from typing import Any, Self

import polars as pl

from stagewise.cli.io.reading import DataFile
from stagewise.data.scans import Scan

_ARGUMENTS = {
    "weight": "sample_weight",
    "offset": "offset",
    "exposure": "exposure",
    "groups": "groups",
}


@dataclass(frozen=True)
class Roles:
    """The names of those columns."""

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
            if missing := (
                column.fill_nan(None) if column.dtype.is_float() else column
            ).null_count():
                raise ValueError(
                    f"Column {column.name!r} is missing in {missing:,} rows. Remove them."
                )
        columns: dict[str, Any] = {role: table[name] for role, name in self.others.items()}
        if targets := [table[name] for name in self.targets]:
            columns["y"] = pl.DataFrame(targets) if len(targets) > 1 else targets[0]
        return columns
