"""Reads the rows of a text table as text, a batch at a time.

Arrow's reader alone decides what a row is. The file is read again, by line, only to place a fault.
"""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from stagewise.cli.io.cells import unnamed
from stagewise.cli.io.layout import TextLayout, is_remark
from stagewise.cli.io.unpacking import write_csv

_BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN = 2**22, 2**11
"""What Arrow reads at once, which is also the longest row that it is sure to take."""
_BLOCKS_PER_BATCH, _ROWS_SEARCHED = 8, 40
_PLAIN_LINES = re.compile(r"(?:(?:-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?)?(?:\n|\Z))++")
_CLEAR_FRACTION = re.compile(r"(?m)^-?(?:\d+\.(?:\d\d?|\d{4,})|0\.\d+)$")
"""A point that cannot mark thousands."""


@dataclass(frozen=True)
class TextTable:
    """A plain UTF-8 file and its layout. `name` is that of the user's file, and `copy` is free."""

    name: str
    path: Path
    layout: TextLayout
    copy: Path

    def find_floats(self) -> dict[str, str]:
        """Return the columns that start with plain fractions, each with a cell that proves it."""
        rows = itertools.islice(self.layout.read_rows(self.path), _ROWS_SEARCHED)
        whole = (cells for _, cells in rows if len(cells) == len(self.layout.names))
        found = {}
        for name, cells in zip(self.layout.names, zip(*whole, strict=True), strict=False):
            lines = "\n".join(cells)
            if name and _PLAIN_LINES.fullmatch(lines) and (clear := _CLEAR_FRACTION.search(lines)):
                found[name] = clear.group()
        return found

    def read(self, floats: Collection[str] = ()) -> Iterator[pl.DataFrame]:
        """Yield the named columns of all rows but empty lines. An empty cell is null.

        The `floats` come as numbers, which is quicker, until any of them has another cell.
        """
        batches = self._read_batches(floats)
        # Reading uses one core, so the next batch is read while the caller works.
        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(next, batches, None)
            while (batch := coming.result()) is not None:
                coming = pool.submit(next, batches, None)
                yield batch

    def place(self, column: Any, cell: str) -> str:
        """Say on which line `column` first has a `cell` that starts so."""
        position, start = self.layout.names.index(column), cell.removesuffix("…")
        for line, cells in self.layout.read_rows(self.path):
            found = cells[position] if len(cells) > position else ""
            if found == cell or (start != cell and found.startswith(start)):
                return f" on line {line}"
        return ""

    def _read_batches(self, floats: Collection[str], n_done: int = 0) -> Iterator[pl.DataFrame]:
        import pyarrow as pa

        n_read, are_quotes_checked = 0, False
        try:
            for table in self._read_tables(floats):
                if (n_read := n_read + len(table)) > n_done:
                    rows = self._to_frame(table.slice(max(0, len(table) - (n_read - n_done))))
                    if not are_quotes_checked and _has_line_breaks(table):
                        are_quotes_checked = self._check_quotes(rows)
                    yield rows
        except pa.ArrowInvalid as error:
            if "Empty CSV" in str(error):
                return
            if floats and "conversion error" in str(error):
                yield from self._read_batches((), n_read)
                return
            self._require_whole_rows()
            reason = str(error).splitlines()[0]
            if "straddl" in reason:
                reason = f"a row is longer than the limit of {_BLOCK_BYTES:,} bytes."
            raise ValueError(f"Cannot read {self.name}: {reason}") from error

    def _read_tables(self, floats: Collection[str]) -> Iterator[Any]:
        import pyarrow as pa
        from pyarrow import csv as arrow_csv

        layout, path = self.layout, self.path
        separator, n_skipped = layout.separator, layout.header_end
        if layout.is_padded:
            if not self.copy.exists():
                write_csv((cells for _, cells in self._read_filled()), self.copy)
            path, separator, n_skipped = self.copy, ",", 0
        names = list(map(str, range(len(layout.names))))
        size = max(_BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN * len(names))
        types = [pa.float64() if name in floats else pa.string() for name in layout.names]
        options = (
            arrow_csv.ReadOptions(block_size=size, skip_rows=n_skipped, column_names=names),
            arrow_csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                # In a single column, an empty line is a missing value.
                ignore_empty_lines=len(names) > 1,
                invalid_row_handler=lambda row: (
                    "skip" if is_remark(row.text, separator) else "error"
                ),
            ),
            arrow_csv.ConvertOptions(
                column_types=dict(zip(names, types, strict=True)),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        with pa.input_stream(path, compression=None) as stream:
            if path.stat().st_size <= 4 * _BLOCKS_PER_BATCH * size:  # Only this uses all cores.
                yield arrow_csv.read_csv(stream, *options)
                return
            # Arrow's own pool would keep what it frees, while the fit needs that memory.
            blocks = iter(arrow_csv.open_csv(stream, *options, pa.system_memory_pool()))
            while some := list(itertools.islice(blocks, _BLOCKS_PER_BATCH)):
                yield pa.Table.from_batches(some)

    def _to_frame(self, table: Any) -> pl.DataFrame:
        columns = pl.DataFrame(table).get_columns()
        for position, (name, column) in enumerate(zip(self.layout.names, columns, strict=True)):
            if position and not name and column.str.contains(r"\S").any():
                raise ValueError(f"Column {position + 1} of {self.name} has values but no name.")
        pairs = zip(self.layout.names, columns, strict=True)
        return pl.DataFrame([column.alias(name) for name, column in pairs if name])

    def _check_quotes(self, rows: pl.DataFrame) -> bool:
        """Refuse an open quote that took in other rows. Say whether the file was searched."""
        separator = "," if self.layout.is_padded else self.layout.separator
        for column in map(unnamed, rows):
            if column.dtype != pl.String:
                continue
            lines = column.filter(column.str.contains("\n", literal=True))
            if (lines.str.count_matches(separator, literal=True) >= rows.width - 1).any():
                self._require_whole_rows(is_strict=True)
                return True
        return False

    def _read_filled(self, is_strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Yield the rows but remarks, and raise an error for the first of the wrong length."""
        names, separator, line = self.layout.names, self.layout.separator, self.layout.header_end
        try:
            for line, cells in self.layout.read_rows(self.path, is_strict):
                if len(cells) == len(names):
                    yield line, cells
                elif not is_remark(separator.join(cells), separator):
                    raise ValueError(
                        f"Line {line} of {self.name} has {len(cells)} cells, but the table has "
                        f"{len(names)} columns. Mend or remove that line."
                    )
        except csv.Error as error:
            raise ValueError(
                f"The row that starts on line {line + 1} of {self.name} has a quote that is not "
                "closed where its cell ends. Mend it."
            ) from error

    def _require_whole_rows(self, is_strict: bool = False) -> None:
        for _ in self._read_filled(is_strict):
            pass


def _has_line_breaks(table: Any) -> bool:
    """Search the bytes of an Arrow `table`'s text, which is far quicker than its cells."""
    texts = (column for column in table.columns if column.type == "string")
    return any(b"\n" in bytes(chunk.buffers()[2] or b"") for text in texts for chunk in text.chunks)
