"""A Parquet file, or a folder of them, as one table."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from stagewise.data.source import listed

SUFFIXES = ".parquet", ".pq", ".parq"
_LOGGED_TABLES = {
    "_delta_log": "Delta Lake",
    "metadata/*.metadata.json": "Iceberg",
    ".hoodie": "Hudi",
}
_SAVED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_POLARS_SWITCHES = {"POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "POLARS_IMPORT_INTERVAL_AS_STRUCT"}
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class ParquetFile:
    """One of a table's files."""

    path: Path
    keys: Mapping[str, Any]
    """The columns that folders such as `year=2024` give it."""

    def scan(self) -> pl.LazyFrame:
        """Return the columns that the file itself holds."""
        # Otherwise Polars panics on a zone such as +05:30, and on a column of intervals.
        if not os.environ.keys() >= _POLARS_SWITCHES:
            os.environ.update(dict.fromkeys(_POLARS_SWITCHES, "1"))
            pl.Config.reload_env_vars()
        return pl.scan_parquet(self.path, glob=False, hive_partitioning=False)

    def find_schema(self) -> pl.Schema:
        """Return its columns' types as they are read, without an index that pandas saved."""
        stored, periods = self.scan().collect_schema(), self._find_periods()
        return pl.Schema(
            (name, pl.Datetime("us") if name in periods else _storage_type(dtype))
            for name, dtype in stored.items()
            if not _SAVED_INDEX.fullmatch(name)
        )

    def read(self, schema: pl.Schema, start: int, n_rows: int, names: list[str]) -> pl.DataFrame:
        """Return some rows and columns, in the types of the whole table's `schema`."""
        frame = self.scan()
        stored = frame.collect_schema()
        places = {name: at for at, name in enumerate(stored)}
        inside = [places[name] for name in names if name in places]
        rows = frame.select(pl.nth(inside)).slice(start, n_rows).collect()
        periods = self._find_periods()

        def read(name: str) -> pl.Series:
            if name not in places:
                key = pl.Series(name, [self.keys.get(name)], schema[name])
                return key.new_from_index(0, n_rows)
            column = rows.get_column(name)
            column = column.ext.storage() if isinstance(column.dtype, pl.Extension) else column
            column = _start_periods(column, periods[name]) if name in periods else column
            return column if column.dtype == schema[name] else column.cast(schema[name])

        return pl.DataFrame(list(map(read, names)))

    def _find_periods(self) -> dict[str, str]:
        """Return the pandas type of each column of periods, which are stored as counts."""
        notes = json.loads(pl.read_parquet_metadata(self.path).get("pandas", "{}"))
        types = {one["field_name"]: str(one["numpy_type"]) for one in notes.get("columns", ())}
        return {name: dtype for name, dtype in types.items() if dtype.startswith("period[")}


def list_files(path: Path) -> list[ParquetFile]:
    """Return a file, or those at any depth in a folder, with `part.2` before `part.10`."""
    if not path.is_dir():
        return [ParquetFile(path.absolute(), {})]
    _refuse_logged_table(path)
    found = [file.relative_to(path) for file in path.rglob("*") if file.is_file()]
    # Writers keep their notes and unfinished work under names that start so.
    shown = [file for file in found if not any(part.startswith((".", "_")) for part in file.parts)]
    files = sorted((file for file in shown if _is_parquet(path / file)), key=_by_numbers)
    if not files:
        raise ValueError(f"{path} is a folder, but holds no .parquet files.")
    return [ParquetFile(path.absolute() / file, _read_keys(file)) for file in files]


def find_schema(files: list[ParquetFile]) -> pl.Schema:
    """Return types that hold each column's values in all the `files`, short of their keys."""
    schema = files[0].find_schema()
    for file in files[1:]:
        other = file.find_schema()
        if differ := sorted({*other, *file.keys} ^ {*schema, *files[0].keys}):
            raise ValueError(
                f"{file.path.name} has other columns than {files[0].path.name}: only one of them "
                f"has {listed(differ)}."
            )
        if other == schema:
            continue
        for name in other.keys() & schema.keys():
            kinds = {schema[name], other[name]} - {pl.Null}
            if len({(one.is_numeric(), one.is_temporal()) for one in kinds}) > 1:
                raise ValueError(
                    f"Column {name!r} has type {other[name]} in {file.path.name}, but "
                    f"{schema[name]} in the files before it. Give it one type."
                )
        both = pl.LazyFrame(schema=schema), pl.LazyFrame(schema=other)
        schema = pl.concat(both, how="diagonal_relaxed").collect_schema()
    return schema


def _refuse_logged_table(path: Path) -> None:
    """Refuse a table, or a partition of one, whose folder also keeps rows that were deleted."""
    folder = path.resolve()
    while "=" in folder.name or (folder.name == "data" and (folder.parent / "metadata").is_dir()):
        folder = folder.parent
    for pattern, name in _LOGGED_TABLES.items():
        if any(folder.glob(pattern)) or any(path.rglob(pattern)):
            raise ValueError(
                f"{path} is a {name} table, whose files still hold rows that were deleted or "
                "changed. Export its current rows to Parquet, and read those."
            )


def _is_parquet(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return True
    with path.open("rb") as file:  # Hive and Athena give their files no suffix.
        return file.read(4) == b"PAR1"


def _read_keys(file: Path) -> dict[str, str | None]:
    pairs = (map(unquote, folder.split("=", 1)) for folder in file.parent.parts if "=" in folder)
    return {name: None if value in (_NULL_KEY, "") else value for name, value in pairs}


def _storage_type(dtype: Any) -> Any:
    return dtype.ext_storage() if isinstance(dtype, pl.Extension) else dtype


def _start_periods(counts: pl.Series, dtype: str) -> pl.Series:
    import pandas as pd

    ordinals = counts.fill_null(pd.NaT.value).to_numpy()
    starts = pd.arrays.PeriodArray(ordinals, pd.PeriodDtype(dtype)).to_timestamp()
    return pl.Series(counts.name, starts.to_numpy("M8[us]"))


def _by_numbers(path: Path) -> list[str | int]:
    pieces = re.split(r"(\d+)", path.as_posix())
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]
