"""Weights, offsets, exposures and groups that are given as the names of columns of `X`.

A name stands for `X[name]`, and so follows the rows through any split that scikit-learn makes. A
column that `fit` is given so is no predictor. The model keeps its name, and later calls read the
column of that name unless they are given other values.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from stagewise.data.frames import as_frame
from stagewise.data.scans import Scan
from stagewise.data.source import is_frame
from stagewise.estimators.arguments import FitArguments, is_distributed
from stagewise.model.validation import require
from stagewise.params.boosting import BoostingParams
from stagewise.params.declaration import suggest

Names = Mapping[str, str | list[str]]
"""The columns that hold some arguments. Only an offset has a list, with one for each output."""
ROLES = "sample_weight", "offset", "exposure", "groups"


def find_names(given: FitArguments) -> Names:
    """Return those of the arguments that are names."""
    found = {role: _as_names(role, getattr(given, role)) for role in ROLES}
    return {role: names for role, names in found.items() if names is not None}


def read_named(X: Any, given: Mapping[str, Any], remembered: Names) -> dict[str, Any]:
    """Return the `given` arguments with a column of `X` in place of each name.

    One that is None gets its `remembered` column, if `X` has that.
    """
    found = dict(given)
    for role, value in given.items():
        names = remembered.get(role) if value is None else _as_names(role, value)
        if names is None:
            continue
        present = list_columns(X)
        if absent := [name for name in _flatten([names]) if name not in present]:
            if value is None:
                continue
            raise _refuse_absent(role, absent[0], present)
        columns = [_read_column(X, name) for name in _flatten([names])]
        found[role] = columns[0] if isinstance(names, str) else np.column_stack(columns)
    return found


def list_predictors(X: Any, names: Names, params: BoostingParams) -> list[Hashable] | None:
    """Return the columns of `X` but for some `names`, or None if there are none to leave out."""
    columns, named = list_columns(X) if names else [], set(_flatten(names.values()))
    if not named.intersection(columns):
        return None
    first = next(at for at, name in enumerate(columns) if name in named)
    for parameter, entry in _list_mentions(params):
        if isinstance(entry, str) and entry in named:
            raise ValueError(
                f"{parameter} names {entry!r}, which is no predictor, since fit was given its name "
                "for a weight, offset, exposure or group. Pass its values instead to keep it one."
            )
        is_position = isinstance(entry, Integral) and not isinstance(entry, bool)
        if is_position and entry not in columns and entry >= first:
            raise ValueError(
                f"{parameter} holds the position {entry}, which may or may not count the column "
                f"{columns[first]!r}, as that is no predictor. Give the column's name instead."
            )
    return [name for name in columns if name not in named]


def list_columns(X: Any) -> Sequence[Hashable]:
    """Return the column names of a table or a row, without reading it. An array has none."""
    if isinstance(X, Mapping):
        return list(X)
    if isinstance(X, Scan):
        return X.names
    if _are_records(X):
        return list(dict.fromkeys(name for record in X for name in record))
    if nw.dependencies.is_polars_lazyframe(X):
        return X.collect_schema().names()
    if nw.dependencies.is_pandas_series(X):
        return list(X.index)
    if is_distributed(X):
        return list(getattr(X, "columns", ()))
    return as_frame(X).columns if is_frame(X) else getattr(X, "_fields", ())


def require_sound_names(names: Any) -> None:
    """Refuse names from a damaged file."""
    is_sound = isinstance(names, dict) and all(
        role in ROLES and _as_names(role, value) for role, value in names.items()
    )
    require(is_sound, "the names of its weight, offset, exposure or group columns are malformed")


def _as_names(role: str, value: Any) -> str | list[str] | None:
    if isinstance(value, str):
        return str(value)
    is_list = role == "offset" and isinstance(value, list | tuple) and len(value) > 0
    return list(value) if is_list and all(isinstance(one, str) for one in value) else None


def _flatten(entries: Iterable[str | list[str]]) -> list[str]:
    return [name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)]


def _are_records(X: Any) -> bool:
    return isinstance(X, list | tuple) and bool(X) and all(isinstance(one, Mapping) for one in X)


def _read_column(X: Any, name: str) -> Any:
    if isinstance(X, Scan):
        return X.select([name]).collect().to_series()
    if _are_records(X):
        return [record.get(name) for record in X]
    if nw.dependencies.is_polars_lazyframe(X):
        import polars as pl

        # By position, since Polars takes a name such as `*` for a pattern.
        return X.select(pl.nth(list_columns(X).index(name))).collect().to_series()
    if not is_distributed(X) and is_frame(X):
        return as_frame(X).get_column(name).to_native()
    values = getattr(X, name) if isinstance(X, tuple) else X[name]
    return [values] if values is None or np.isscalar(values) else values


def _refuse_absent(role: str, name: str, present: Sequence[Hashable]) -> ValueError:
    if not present:
        return ValueError(f"{role} names {name!r}, but X has no names. Pass the values instead.")
    hint = suggest(name, (one for one in present if isinstance(one, str)))
    return ValueError(f"{role} names {name!r}, which is not a column of X.{hint}")


def _list_mentions(params: BoostingParams) -> list[tuple[str, Any]]:
    """Return each column that a parameter gives by name or position, with that parameter."""

    def entries(value: Any) -> list[Any]:
        return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else []

    time, directions = params.time_column, params.monotonic_cst
    by_parameter = {
        "categorical_features": entries(params.categorical_features),
        "text_features": entries(params.text_features),
        "time_column": [] if time == "auto" else [time],
        "monotonic_cst": list(directions.keys()) if hasattr(directions, "keys") else [],
        "interaction_cst": [
            one for group in entries(params.interaction_cst) for one in entries(group)
        ],
    }
    return [(parameter, entry) for parameter, found in by_parameter.items() for entry in found]
