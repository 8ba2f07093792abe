"""The files that a command writes, which are checked before any work."""

import contextlib
import json
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl

from stagewise.cli.io.cells import unnamed
from stagewise.cli.io.parquet import SUFFIXES
from stagewise.files import replacing

_OTHER_SUFFIXES = ".xlsx", ".json", ".gz", ".zip", ".bz2", ".xz"


def require_other_file(out: Path | None, *inputs: Path) -> None:
    """Refuse an output that cannot be written or would destroy an input."""
    if out is None or (out.exists() and not out.is_file()):
        return
    folder = out.resolve().parent
    if not folder.is_dir():
        raise ValueError(f"Cannot write {out}: there is no folder {out.parent}.")
    if not os.access(folder, os.W_OK):
        raise ValueError(f"Cannot write {out}: the folder {folder} is read-only.")
    is_inside = any(out.resolve().is_relative_to(path.resolve()) for path in inputs)
    is_part = is_inside and out.suffix.lower() in SUFFIXES
    if is_part and not out.exists():
        raise ValueError(f"{out} would become a part of an input folder. Write it elsewhere.")
    if out.is_file() and (is_part or any(map(out.samefile, inputs))):
        raise ValueError(f"Writing {out} would overwrite an input. Choose another name.")


def require_table_output(what: str, out: Path | None, *inputs: Path) -> None:
    """Do the same, and refuse a name that belies a text or Parquet file."""
    require_other_file(out, *inputs)
    if out is not None and out.suffix.lower() in _OTHER_SUFFIXES:
        raise ValueError(
            f"{what} are written as text or Parquet. Name the file .csv, .tsv or .parquet, not "
            f"{out.suffix}."
        )


def open_output(path: Path | None) -> contextlib.AbstractContextManager[BinaryIO]:
    """Open a file, which is replaced only once all is written, or else standard output."""
    return contextlib.nullcontext(sys.stdout.buffer) if path is None else replacing(path)


@contextlib.contextmanager
def open_table_output(path: Path | None) -> Iterator[Callable[[list[pl.Series]], None]]:
    """Yield a function that writes the columns of some more rows, in the format of `path`."""
    suffix, writer, is_first = path.suffix.lower() if path else "", None, True
    with open_output(path) as stream, contextlib.ExitStack() as writers:

        def write_text(columns: list[pl.Series]) -> None:
            nonlocal is_first
            names = _defuse(pl.Series([column.name for column in columns]))
            rows = _to_frame(names, [_as_text(unnamed(column)) for column in columns])
            separator = "\t" if suffix == ".tsv" else ","
            stream.write(rows.write_csv(include_header=is_first, separator=separator).encode())
            is_first = False

        def write_parquet(columns: list[pl.Series]) -> None:
            from pyarrow.parquet import ParquetWriter

            nonlocal writer
            rows = _to_frame(pl.Series([column.name for column in columns]), columns).to_arrow()
            writer = writer or writers.enter_context(ParquetWriter(stream, rows.schema))
            writer.write_table(rows)

        yield write_parquet if suffix in SUFFIXES else write_text


def _to_frame(names: pl.Series, columns: list[pl.Series]) -> pl.DataFrame:
    if len(repeated := names.filter(names.is_duplicated())):
        raise ValueError(f"The output would have two columns named {repeated[0]!r}.")
    return pl.DataFrame(dict(zip(names, columns, strict=True)))


def _as_text(column: pl.Series) -> pl.Series:
    """Return a `column` in a type that CSV can hold, and that no spreadsheet runs as a formula."""
    dtype = column.dtype
    if isinstance(dtype, pl.Datetime) and (dtype.time_zone or "").startswith(("+", "-")):
        return column.to_physical().cast(pl.Datetime(dtype.time_unit, "UTC"))
    if dtype.is_nested() or dtype in (pl.Binary, pl.Duration):
        column = pl.Series([_spell(value) for value in column.to_list()], dtype=pl.String)
    is_text = column.dtype in (pl.String, pl.Categorical, pl.Enum)
    return _defuse(column.cast(pl.String)) if is_text else column


def _spell(value: Any) -> str | None:
    if isinstance(value, bytes):  # Parquet stores a UUID as 16 bytes.
        return str(uuid.UUID(bytes=value)) if len(value) == 16 else value.hex()
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_spell)
    return None if value is None else str(value)


def _defuse(texts: pl.Series) -> pl.Series:
    """Put an apostrophe before any of some `texts` that a spreadsheet would run as a formula."""
    is_number = texts.str.contains(r"^[+-]\d+([.,]\d+)?([eE][+-]?\d+)?$")
    risky = texts.str.contains(r"^(\s*[=+\-@]|[\t\r])") & ~is_number
    return pl.select(pl.when(risky).then("'" + texts).otherwise(texts)).to_series()
