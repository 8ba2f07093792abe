"""The columns that are not predictors: the target, weights, offsets and groups."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from stagewise.cli.cells import TEXT
from stagewise.cli.reading import DataFile
from stagewise.data.columns import NUMBER, Column

_ARGUMENTS = {"target": "y", "weight": "sample_weight", "offset": "offset", "groups": "groups"}
_KINDS = {"sample_weight": NUMBER, "offset": NUMBER, "groups": TEXT}


def take_roles(flags: dict[str, Any]) -> dict[str, str]:
    """Take the flags that name such columns. Return each name by the estimator's argument."""
    given = {role: flags.pop(flag, None) for flag, role in _ARGUMENTS.items()}
    return {role: name for role, name in given.items() if name is not None}


def find_roles(file: DataFile, roles: dict[str, str]) -> tuple[dict[str, str], dict[str, Column]]:
    """Return the roles with the file's spelling of each name, and the kinds that they settle."""
    found = dict(zip(roles, file.find(list(roles.values())), strict=True))
    others = {name: _KINDS[role] for role, name in found.items() if role != "y"}
    if found["y"] in others:
        raise ValueError(f"The target {found['y']!r} cannot also be the weight, offset or groups.")
    return found, others


def read_roles(table: pl.DataFrame, roles: Mapping[str, str]) -> dict[str, pl.Series]:
    """Return each role's column, none of which may have gaps."""
    columns = {role: table[name] for role, name in roles.items()}
    for column in columns.values():
        if missing := (column.fill_nan(None) if column.dtype.is_float() else column).null_count():
            raise ValueError(f"Column {column.name!r} is missing in {missing:,} rows. Remove them.")
    return columns
