"""A Parquet file, or a folder of them, as one table."""

import re
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from stagewise.data.source import listed

SUFFIXES = ".parquet", ".pq"


@dataclass(frozen=True)
class ParquetFile:
    """One of a table's files."""

    path: Path
    has_keys: bool
    """Whether folders such as `year=2024` give it more columns."""

    def scan(self) -> pl.LazyFrame:
        """Return its rows, without the index that pandas may have saved."""
        frame = pl.scan_parquet(self.path, glob=False, hive_partitioning=self.has_keys)
        return frame.drop("__index_level_0__", "__null_dask_index__", strict=False)

    def read(self, schema: pl.Schema, start: int, n_rows: int, names: list[str]) -> pl.DataFrame:
        """Return some rows and columns, in the types of the whole table."""
        rows = self.scan().select(pl.selectors.by_name(names)).slice(start, n_rows).collect()
        return pl.DataFrame([column.cast(schema[column.name]) for column in rows])


def list_files(path: Path) -> list[ParquetFile]:
    """Return a file, or those at any depth in a folder, with `part.2` before `part.10`."""
    if not path.is_dir():
        return [ParquetFile(path.absolute(), False)]
    found = [
        own.relative_to(path)
        for own in path.rglob("*")
        if own.suffix.lower() in SUFFIXES and own.is_file()
    ]
    # Writers keep their notes and unfinished work under names that start so.
    shown = [own for own in found if not any(part.startswith((".", "_")) for part in own.parts)]
    if not shown:
        raise ValueError(f"{path} is a folder, but holds no .parquet files.")
    has_keys = any("=" in str(own.parent) for own in shown)
    return [ParquetFile(path.absolute() / own, has_keys) for own in sorted(shown, key=_by_numbers)]


def find_schema(files: list[ParquetFile]) -> pl.Schema:
    """Return types that hold each column's values in all the files."""
    schema = files[0].scan().collect_schema()
    for file in files[1:]:
        if (own := file.scan().collect_schema()) == schema:
            continue
        if differ := sorted(own.keys() ^ schema.keys()):
            raise ValueError(
                f"{file.path.name} has other columns than {files[0].path.name}: only one of them "
                f"has {listed(differ)}."
            )
        for name, kind in own.items():
            kinds = {schema[name], kind} - {pl.Null}
            if len({(one.is_numeric(), one.is_temporal()) for one in kinds}) > 1:
                raise ValueError(
                    f"Column {name!r} has type {kind} in {file.path.name}, but {schema[name]} in "
                    "the files before it. Give it one type."
                )
        both = pl.LazyFrame(schema=schema), pl.LazyFrame(schema=own)
        schema = pl.concat(both, how="diagonal_relaxed").collect_schema()
    return schema


def _by_numbers(path: Path) -> list[str | int]:
    pieces = re.split(r"(\d+)", path.as_posix())
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]
