"""Every class of column that a model file can hold."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stagewise.data.columns import (
    FIELD_ERRORS,
    CategoryColumn,
    Column,
    DateColumn,
    DurationColumn,
    IgnoredColumn,
    NumberColumn,
    OrderedColumn,
    TargetEncodedColumn,
    TimeColumn,
)
from stagewise.data.imported_columns import GroupedColumn, ZeroMissingColumn
from stagewise.data.text.column import TextColumn

COLUMN_TYPES: tuple[type[Column], ...] = (
    ZeroMissingColumn,
    NumberColumn,
    GroupedColumn,
    OrderedColumn,
    TargetEncodedColumn,
    CategoryColumn,
    TextColumn,
    DateColumn,
    DurationColumn,
    TimeColumn,
    IgnoredColumn,
)
"""In the order of a summary. A model file's entry is read by the first class that accepts it."""


def read_column(entry: Mapping[str, Any]) -> Column:
    """Return the column that `Column.to_entry` gave `entry` for, or raise a ValueError."""
    column_type = next((one for one in COLUMN_TYPES if one.accepts(entry)), None)
    if column_type is None:
        raise ValueError(f"a column has the unknown kind {entry['kind']!r}")
    column = column_type.from_entry(entry)
    column.validate()
    kept = column.to_entry()
    for name, error in FIELD_ERRORS.items():
        if _is_set(entry[name]) and not _is_set(kept[name]):  # It belongs to another kind.
            raise ValueError(error)
    return column


def _is_set(value: Any) -> bool:
    return isinstance(value, np.ndarray) or bool(value)
