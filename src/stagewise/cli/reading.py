"""Reads a CSV, TSV or Parquet file, or a Parquet folder, a batch of typed rows at a time."""

import contextlib
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import polars as pl

from stagewise.cli import parquet
from stagewise.cli.cells import CellReader, Reading
from stagewise.cli.layout import Layout, find_layout, fold, require_even_rows
from stagewise.cli.settling import Rows, settle_columns
from stagewise.cli.text import TextBlock, cut_blocks, is_filled, read_ahead, whole_block
from stagewise.data.columns import Column
from stagewise.data.scans import Scan
from stagewise.data.source import listed
from stagewise.params.declaration import suggest
from stagewise.threads import blocks

_BATCH_CELLS, _LEAST_BATCH_ROWS = 2**23, 1000
_BYTES_PER_CELL, _LEAST_BLOCK_BYTES = 4, 2**12
_MOST_TEXT_HELD = 2**27
"""A file up to this size is read in one piece."""
_MOST_TEXT_KEPT, _MOST_CELLS_KEPT = 2**30, 2**26
"""Up to these sizes a file's values stay in memory, since reading takes longer than most fits."""


@dataclass(frozen=True)
class TextOptions:
    """The flags that settle what a text file leaves open."""

    encoding: str | None
    decimal: str | None
    date_format: str | None
    missing: tuple[str, ...]

    @classmethod
    def take(cls, flags: dict[str, Any]) -> Self:
        """Remove them from a command's flags."""
        return cls(*(flags.pop(own.name) for own in fields(cls)))


@dataclass(frozen=True)
class Batch:
    """Some rows, which any process that sees the file can read."""

    n_rows: int
    read: Callable[[list[str]], pl.DataFrame]
    """Returns the named columns, in the types that they have in all the batches."""


class DataFile(ABC):
    """An open table. Its methods' `known` has the columns whose kind a model or a flag settles."""

    def __init__(self, path: Path, names: list[str]) -> None:
        self._path, self.names = path, names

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

    @abstractmethod
    def stream(
        self, names: list[str], known: Mapping[str, Column]
    ) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        """Yield, in one pass, the named columns with their types beside all as they are written."""

    @abstractmethod
    def batches(self, names: list[str], known: Mapping[str, Column]) -> list[Batch]:
        """Return the ways to read the named columns, whose kinds the whole file decides."""

    def scan(self, names: list[str], known: Mapping[str, Column]) -> Scan:
        """Return the named columns as a table that is read whenever it is needed."""
        return _scan_batches(names, self.batches(names, known))

    def _require_rows(self, n_rows: int) -> None:
        if not n_rows:
            raise ValueError(f"{self._path.name} has no rows.")


class _ParquetData(DataFile):
    def __init__(self, path: Path) -> None:
        self._files = parquet.list_files(path)
        self._schema = parquet.find_schema(self._files)
        super().__init__(path, self._schema.names())

    def stream(
        self, names: list[str], known: Mapping[str, Column]
    ) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        for batch in self.batches(names, known):
            rows = batch.read(self.names)
            yield rows.select(pl.selectors.by_name(names)), rows

    def batches(self, names: list[str], known: Mapping[str, Column]) -> list[Batch]:
        size, batches = max(_LEAST_BATCH_ROWS, _BATCH_CELLS // len(self.names)), []
        for file in self._files:
            for rows in blocks(file.scan().select(pl.len()).collect().item(), size):
                n_rows = rows.stop - rows.start
                batches.append(Batch(n_rows, partial(file.read, self._schema, rows.start, n_rows)))
        self._require_rows(len(batches))
        return batches


class _TextData(DataFile):
    def __init__(self, path: Path, layout: Layout, options: TextOptions) -> None:
        super().__init__(path.absolute(), [name for name in layout.names if name])
        self._layout, self._options, self._rows_are_even = layout, options, False

    def stream(
        self, names: list[str], known: Mapping[str, Column]
    ) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        cells = self._new_reader(known)
        for _, rows, lines in self._go_through(self._cut()):
            yield cells.read(rows.select(pl.selectors.by_name(names)), lines), rows

    def batches(self, names: list[str], known: Mapping[str, Column]) -> list[Batch]:
        return self._settle(names, known, room=0)[0]

    def scan(self, names: list[str], known: Mapping[str, Column]) -> Scan:
        if (size := self._path.stat().st_size) <= _MOST_TEXT_HELD:
            [(_, rows, lines)] = self._go_through([whole_block(self._path, self._layout)])
            cells = self._new_reader(known)
            return _scan_table(cells.read(rows.select(pl.selectors.by_name(names)), lines))
        room = _MOST_CELLS_KEPT if size <= _MOST_TEXT_KEPT else 0
        batches, kept = self._settle(names, known, room)
        if (scan := _scan_batches(names, batches)).n_rows * len(names) > room:
            return scan
        if others := [name for name in names if name not in kept]:
            kept |= scan.select(others).collect().to_dict()
        return _scan_table(pl.DataFrame({name: kept[name] for name in names}))

    def _settle(
        self, names: list[str], known: Mapping[str, Column], room: int
    ) -> tuple[list[Batch], dict[str, pl.Series]]:
        """Go through the file to decide its columns. Return its batches, and any columns kept."""
        filled: list[_Filled] = []

        def look() -> Iterator[Rows]:
            for block, rows, lines in self._go_through(self._cut()):
                filled.append(block)
                yield rows, lines

        def read_alone(name: str) -> Rows:
            texts, lines = zip(*(block.read([name]) for block in filled), strict=True)
            return pl.concat(texts), pl.concat(lines)

        new_reader = partial(self._new_reader, known)
        readings, kept = settle_columns(new_reader, names, look(), read_alone, room)
        read = partial(_read_typed, new_reader(), readings)
        return [Batch(block.n_rows, partial(read, block)) for block in filled], kept

    def _new_reader(self, known: Mapping[str, Column]) -> CellReader:
        own = self._options
        return CellReader(known, self._layout.separator, own.decimal, own.date_format, own.missing)

    def _cut(self) -> Iterator[TextBlock]:
        size = max(_LEAST_BLOCK_BYTES, _BYTES_PER_CELL * _BATCH_CELLS)
        return cut_blocks(self._path, self._layout, min(size, self._path.stat().st_size + 1))

    def _go_through(
        self, blocks: Iterable[TextBlock]
    ) -> Iterator[tuple["_Filled", pl.DataFrame, pl.Series]]:
        """Check the blocks, and yield those that have rows, with their text and their lines."""
        line, n_rows = self._layout.header_end + 1, 0
        for block, whole in read_ahead(blocks):
            blanks = (~is_filled(whole)).arg_true()
            filled = _Filled(block, line, len(whole) - len(blanks), blanks.to_list())
            line, n_rows = line + len(whole), n_rows + filled.n_rows
            if filled.n_rows:
                rows, lines = filled.keep(whole)
                self._check_rows(rows)
                yield filled, rows, lines
        self._require_rows(n_rows)

    def _check_rows(self, rows: pl.DataFrame) -> None:
        if rows[:, -1].has_nulls() and not self._rows_are_even:  # Short rows are padded with nulls.
            require_even_rows(self._path, self._layout)
            self._rows_are_even = True
        for at, name in enumerate(self._layout.names):
            if at and not name and rows[f"\0{at}"].str.contains(r"\S").any():
                raise ValueError(f"Column {at + 1} of {self._path.name} has values but no name.")


class _Filled(NamedTuple):
    """The rows of a block that are not blank."""

    block: TextBlock
    first_line: int
    n_rows: int
    blanks: list[int]

    def read(self, names: list[str]) -> Rows:
        return self.keep(self.block.read(names))

    def keep(self, whole: pl.DataFrame) -> Rows:
        places = pl.int_range(len(whole), eager=True)
        kept = ~places.is_in(self.blanks)
        return whole.filter(kept), places.filter(kept) + self.first_line


def _scan_batches(names: list[str], batches: list[Batch]) -> Scan:
    n_rows = sum(batch.n_rows for batch in batches)
    return Scan(names, n_rows, lambda wanted: (batch.read(wanted) for batch in batches))


def _scan_table(table: pl.DataFrame) -> Scan:
    whole = Batch(len(table), lambda wanted: table.select(pl.selectors.by_name(wanted)))
    return _scan_batches(table.columns, [whole])


def _read_typed(
    cells: CellReader, readings: Mapping[str, Reading], block: _Filled, names: list[str]
) -> pl.DataFrame:
    return cells.apply(*block.read(names), readings)


@contextlib.contextmanager
def open_data(path: Path, expected: Sequence[str], options: TextOptions) -> Iterator[DataFile]:
    """Open a table whose header should have the `expected` names."""
    layout = None
    with tempfile.TemporaryDirectory() as folder:
        try:
            if path.suffix.lower() not in parquet.SUFFIXES and not path.is_dir():
                if options.encoding or not path.is_file():  # A pipe can be read only once.
                    path = _copy_as_utf8(path, options.encoding or "utf-8", Path(folder, path.name))
                layout = find_layout(path, expected)
            try:
                yield _ParquetData(path) if layout is None else _TextData(path, layout, options)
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
