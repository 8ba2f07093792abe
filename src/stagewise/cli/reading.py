"""Reads a CSV, TSV or Parquet file, a batch of typed rows at a time."""

import contextlib
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from stagewise.cli.cells import CellReader
from stagewise.cli.layout import Layout, find_layout, fold, require_even_rows
from stagewise.data.columns import Column
from stagewise.data.source import listed
from stagewise.params.declaration import suggest

_LINE = "\0line"
_BATCH_CELLS = 2**22


@dataclass(frozen=True)
class TextOptions:
    """The flags that settle what a text file leaves open."""

    encoding: str | None
    decimal: str | None
    date_format: str | None
    missing: tuple[str, ...]


class DataFile:
    """An open table. `layout` is None for Parquet, whose columns have their own types."""

    def __init__(self, path: Path, layout: Layout | None, options: TextOptions) -> None:
        self._path, self._layout, self._options = path, layout, options
        if layout is None:
            self._frame = pl.scan_parquet(path, glob=False)
            self.names = [
                name for name in self._frame.collect_schema() if name != "__index_level_0__"
            ]
            return
        self.names = [name for name in layout.names if name]
        self._frame = pl.scan_csv(
            path,
            has_header=False,
            separator=layout.separator,
            eol_char=layout.line_end,
            skip_lines=layout.header_end,
            schema={name or f"\0{at}": pl.String for at, name in enumerate(layout.names)},
            row_index_name=_LINE,
            row_index_offset=layout.header_end + 1,
            raise_if_empty=False,
            glob=False,
        )

    def find(self, names: Sequence[str]) -> list[str]:
        """Return some columns' names as this file spells them, or say which it lacks."""
        spellings, found = defaultdict(list), []
        for own in self.names:
            spellings[fold(own)].append(own)
        for name in names:
            alike = spellings[fold(name)]
            found.append(name if name in alike else alike[0] if len(alike) == 1 else None)
        if absent := [name for name, own in zip(names, found, strict=True) if own is None]:
            hint = suggest(absent[0], self.names) or f" Its columns are {listed(self.names)}."
            raise ValueError(f"{self._path.name} has no column {listed(absent)}.{hint}")
        return [own for own in found if own is not None]

    def batches(
        self, names: list[str], known: Mapping[str, Column], *, whole: bool = False
    ) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        """Yield the named columns with their types, beside all the columns as they are written."""
        size, options, is_empty = max(1000, _BATCH_CELLS // len(self.names)), self._options, True
        parts = [self._frame.collect()] if whole else self._frame.collect_batches(chunk_size=size)
        separator = self._layout.separator if self._layout else ""
        cells = CellReader(known, separator, options.decimal, options.date_format, options.missing)
        self._rows_are_even = False
        for part in parts:
            rows = part if self._layout is None else self._check_rows(part, self._layout)
            if len(rows):
                is_empty, chosen = False, rows.select(pl.selectors.by_name(names))
                yield (chosen if self._layout is None else cells.read(chosen, rows[_LINE])), rows
        if is_empty:
            raise ValueError(f"{self._path.name} has no rows.")

    def _check_rows(self, rows: pl.DataFrame, layout: Layout) -> pl.DataFrame:
        cells = pl.exclude(_LINE)
        if len(layout.names) > 1:  # In a single column, a blank row is a missing value.
            rows = rows.filter(pl.any_horizontal(cells.str.contains(r"\S").fill_null(False)))
        if rows[:, -1].has_nulls() and not self._rows_are_even:  # Short rows are padded with nulls.
            require_even_rows(self._path, layout)
            self._rows_are_even = True
        for at, name in enumerate(layout.names):
            if at and not name and rows[f"\0{at}"].str.contains(r"\S").any():
                raise ValueError(f"Column {at + 1} of {self._path.name} has values but no name.")
        return rows


@contextlib.contextmanager
def open_data(path: Path, expected: Sequence[str], options: TextOptions) -> Iterator[DataFile]:
    """Open a table whose header should have the `expected` names."""
    layout = None
    with tempfile.TemporaryDirectory() as folder:
        try:
            if path.suffix.lower() not in (".parquet", ".pq"):
                if options.encoding or not path.is_file():  # A pipe can be read only once.
                    path = _copy_as_utf8(path, options.encoding or "utf-8", Path(folder, path.name))
                layout = find_layout(path, expected)
            try:
                yield DataFile(path, layout, options)
            except pl.exceptions.PolarsError as error:
                if layout is not None:
                    require_even_rows(path, layout)
                raise ValueError(
                    f"Cannot read {path.name}: {str(error).splitlines()[0]}"
                ) from error
        except UnicodeError as error:
            raise ValueError(
                f"{path.name} is not {options.encoding or 'UTF-8'} text. If it is CSV or TSV, name "
                "its encoding, such as --encoding cp1252 or --encoding utf-16."
            ) from error


def _copy_as_utf8(path: Path, encoding: str, copy: Path) -> Path:
    with path.open(encoding=encoding) as source, copy.open("w", encoding="utf-8") as target:
        shutil.copyfileobj(source, target)
    return copy
