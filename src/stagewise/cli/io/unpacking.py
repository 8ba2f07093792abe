"""Turns a compressed file, a workbook, a pipe or another encoding into a plain UTF-8 text file."""

import bz2
import csv
import gzip
import io
import lzma
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from stagewise.data.source import listed
from stagewise.extras import needs_extra

WORKBOOKS = ".xlsx", ".xlsm"
_UNREADABLE = ".xls", ".ods", ".json", ".jsonl", ".ndjson", ".arrow", ".feather", ".tar", ".tgz"
_DAMAGE = zipfile.BadZipFile, gzip.BadGzipFile, lzma.LZMAError, zlib.error, EOFError, KeyError


def as_plain_text(path: Path, encoding: str | None, decimal: str, copy: Path) -> Path:
    """Return `path` if it is plain UTF-8 text, and otherwise `copy`, to which that is written.

    A workbook's numbers are written with the `decimal` mark.
    """
    suffix = path.suffix.lower()
    if refused := [one for one in map(str.lower, path.suffixes[-2:]) if one in _UNREADABLE]:
        raise ValueError(f"Cannot read {refused[0]} files. Save it as CSV, Parquet or .xlsx.")
    if suffix not in (*_OPENERS, *WORKBOOKS) and encoding is None and path.is_file():
        return path
    try:
        if suffix in WORKBOOKS:
            _copy_first_sheet(path, decimal, copy)
            return copy
        with (
            _OPENERS.get(suffix, open)(path, "rb") as raw,
            io.TextIOWrapper(raw, encoding or "utf-8", newline="") as text,
            copy.open("w", encoding="utf-8", newline="") as target,
        ):
            shutil.copyfileobj(text, target)
    except _DAMAGE as error:
        raise ValueError(f"{path.name} is damaged, or is no {suffix} file: {error}") from error
    return copy


def write_csv(rows: Iterable[Iterable[Any]], path: Path) -> None:
    """Write some `rows` to `path`, with commas between their cells."""
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def _open_zipped(path: Path, mode: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        # macOS adds hidden files of its own.
        names = [
            entry.filename
            for entry in archive.infolist()
            if not entry.is_dir() and not Path(entry.filename).name.startswith(".")
        ]
        if len(names) != 1 or names[0].lower().endswith((".parquet", *WORKBOOKS)):
            raise ValueError(
                f"{path.name} must hold one text file, but holds {listed(names) or 'none'}. "
                "Unpack it, and name the file to read."
            )
        try:
            return archive.open(names[0])
        except RuntimeError as error:  # It needs a password, or an unusual kind of compression.
            raise ValueError(f"Cannot unpack {path.name}: {error}") from error


def _copy_first_sheet(path: Path, decimal: str, copy: Path) -> None:
    with needs_extra("excel", f"Reading {path.name}"):
        import openpyxl

    def spell(value: Any) -> Any:
        return repr(value).replace(".", decimal) if isinstance(value, float) else value

    with path.open("rb") as file:
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        sheet = next((one for one in sheets if one.sheet_state == "visible"), sheets[0])
        sheet.reset_dimensions()  # Some programs state a wrong size, which would cut off rows.
        rows = [list(map(spell, row)) for row in sheet.iter_rows(values_only=True)]
    width = max(map(len, rows), default=0)
    write_csv((row + [None] * (width - len(row)) for row in rows), copy)


_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zipped,
}
