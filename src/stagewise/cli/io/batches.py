"""A table as batches of typed rows, and how batches of text become those in one pass.

Each column is converted as soon as its batch allows only one reading. Should the whole file then
decide otherwise, as when a word follows a million numbers, the file is read once more.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from stagewise.cli.io import cells
from stagewise.data.cell_formats import CellFormat, NumberFormat, TextFormat
from stagewise.data.scans import Scan
from stagewise.data.type_inference import Evidence, TypeInference

_MOST_BYTES_HELD = 2**29
"""A larger table waits in temporary files, which are many times quicker to read than text is."""


@dataclass(frozen=True)
class Batch:
    """Some rows of a table."""

    n_rows: int
    read: Callable[[list[str]], pl.DataFrame]
    """Returns the named columns, in the types that they have in all the batches."""
    is_local: bool = False
    """Whether only this process can read it."""

    def then(self, step: Callable[[pl.Series], pl.Series]) -> "Batch":
        """Return the batch with a `step` applied to each column that is read."""
        return replace(self, read=partial(_read_then, self.read, step))

    def in_memory(self, names: list[str]) -> "Batch":
        """Return a batch that holds its columns of these `names`."""
        return Batch(self.n_rows, partial(select, self.read(names)))


def select(table: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    """Return some columns. Polars' own `select` would take a name such as `^a$` for a pattern."""
    return pl.DataFrame([table.get_column(name) for name in names])


def scan(names: list[str], batches: Sequence[Batch]) -> Scan:
    """Return `batches` as a table whose columns of these `names` are read whenever needed."""
    n_rows = sum(batch.n_rows for batch in batches)
    return Scan(names, n_rows, lambda wanted: (batch.read(wanted) for batch in batches))


class Examiner:
    """Gathers the evidence of a table's text columns, batch by batch.

    `floats` has a cell of each column that the reader may have converted from plain numbers.
    """

    def __init__(self, inference: TypeInference, floats: Mapping[str, str] | None = None) -> None:
        self._floats = floats or {}
        self.inference, self._evidence = inference, dict[Any, Evidence]()
        self._with_blanks, self._with_na = set[str](), set[str]()

    def add(self, rows: pl.DataFrame, kept_as_text: Set[str] = frozenset()) -> list[cells.Draft]:
        """Examine some `rows` of text, and return a draft of each column."""
        texts = [column for column in rows if column.dtype == pl.String]
        examined = iter(cells.map_columns(partial(cells.examine, self.inference), texts))
        drafts = []
        for column in rows:
            is_text = column.dtype == pl.String
            evidence, draft = next(examined) if is_text else self._take_floats(column)
            earlier = self._evidence.get(name := column.name, Evidence())
            self._evidence[name] = self.inference.merge(name, earlier, evidence)
            drafts.append(draft := cells.Draft(column) if name in kept_as_text else draft)
            if not draft.formats and self.inference.is_text_file:
                self._note_gaps(name, cells.unnamed(column))
        return drafts

    def _note_gaps(self, name: str, texts: pl.Series) -> None:
        suspects = texts.filter(texts.str.starts_with("NA") | texts.str.starts_with(" "))
        if has_na := "NA" in suspects.str.strip_chars():
            self._with_na.add(name)
        if texts.has_nulls() or (has_na and "" in texts.str.strip_chars()):
            self._with_blanks.add(name)

    def _take_floats(self, column: pl.Series) -> tuple[Evidence, cells.Draft]:
        plain, n_rows = NumberFormat("."), column.count()
        evidence = Evidence((self._floats[column.name],), n_rows, Counter({plain: n_rows}), None)
        return evidence, cells.Draft(column, frozenset([plain]))

    def decide(self, has_typed_numbers: bool = False) -> dict[Any, CellFormat]:
        """Return each column's format, given the rows so far."""
        formats = self.inference.decide(self._evidence, has_typed_numbers)
        for name in [name for name, one in formats.items() if isinstance(one, TextFormat)]:
            fitted = self.inference.fitted.columns.get(name)
            if not self.inference.is_text_file:
                del formats[name]
            elif isinstance(fitted, TextFormat):
                formats[name] = fitted
            else:  # R writes NA for what is missing. Where blanks do that job, it is a word.
                formats[name] = TextFormat(name not in self._with_blanks & self._with_na)
        return formats

    def finish(self, column: pl.Series, formats: Mapping[Any, CellFormat]) -> pl.Series:
        """Return a draft's `column` in its format, unless it has values already."""
        cell_format = formats.get(column.name, TextFormat())
        if column.dtype != pl.String or isinstance(cell_format, TextFormat):
            return column
        return cells.parse(self.inference, column, cell_format)


def type_columns(
    read_text: Callable[[Set[str]], Iterable[pl.DataFrame]],
    new_examiner: Callable[[], Examiner],
    folder: Path,
    has_typed_numbers: bool = False,
) -> tuple[list[Batch], dict[Any, CellFormat]]:
    """Return the batches of `read_text` with their types, and each column's format.

    `read_text` is told which columns it must not convert. A large table is kept in `folder`.
    """
    kept_as_text: set[str] = set()
    while True:
        examiner, store, drafts = new_examiner(), _Store(folder), list[cells.Draft]()
        for number, rows in enumerate(read_text(kept_as_text)):
            found = examiner.add(rows, kept_as_text)
            store.put(number, pl.DataFrame([draft.column for draft in found]))
            drafts += [draft._replace(column=draft.column.clear()) for draft in found]
        formats = examiner.decide(has_typed_numbers)
        wrong = {draft.column.name for draft in drafts if not draft.suits(formats)}
        if not wrong:
            break
        kept_as_text |= wrong
    typed = {name for name, one in formats.items() if not isinstance(one, TextFormat)}
    for number, schema in store.schemas.items():
        if any(schema[name] == pl.String for name in typed):
            columns = store.batch(number).read(schema.names())
            finish = partial(examiner.finish, formats=formats)
            store.put(number, pl.DataFrame(cells.map_columns(finish, columns)))
    cast = partial(_cast, store.find_dtypes())
    return [store.batch(number).then(cast) for number in store.schemas], formats


class _Store:
    """Frames by number, which move from memory to files once they are too many."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._held, self._is_on_disk = folder, dict[int, pl.DataFrame](), False
        self.schemas, self._sizes = dict[int, pl.Schema](), dict[int, int]()
        self._filled, self._negative = dict[int, pl.Schema](), set[str]()

    def put(self, number: int, rows: pl.DataFrame) -> None:
        self.schemas[number], self._sizes[number] = rows.schema, len(rows)
        self._filled[number] = pl.Schema({one.name: one.dtype for one in rows if one.count()})
        self._negative |= {
            one.name for one in rows if one.dtype == pl.Int64 and (cells.unnamed(one) < 0).any()
        }
        self._held[number] = rows
        size = sum(frame.estimated_size() for frame in self._held.values())
        self._is_on_disk |= size > _MOST_BYTES_HELD
        while self._is_on_disk and self._held:
            number, rows = self._held.popitem()
            rows.write_ipc(self._folder / f"{number}.arrow", compression="lz4")

    def batch(self, number: int) -> Batch:
        if self._is_on_disk:
            path = self._folder / f"{number}.arrow"
            read = partial(_read_file, path, self.schemas[number].names())
        else:
            read = partial(select, self._held[number])
        return Batch(self._sizes[number], read, is_local=True)

    def find_dtypes(self) -> dict[str, Any]:
        """Return the type that holds each column's values in all the frames."""
        found: dict[str, set[Any]] = {name: set() for name in self.schemas.get(0, ())}
        for name, dtype in itertools.chain(*(schema.items() for schema in self._filled.values())):
            found[name].add(dtype)
        dtypes: dict[str, Any] = {}
        for name, kinds in found.items():
            if len(kinds) < 2:
                dtypes[name] = next(iter(kinds), self.schemas[0][name])
            else:
                is_whole = kinds == {pl.Int64, pl.UInt64} and name not in self._negative
                dtypes[name] = pl.UInt64 if is_whole else pl.Float64
        return dtypes


def _read_file(path: Path, stored: list[str], names: list[str]) -> pl.DataFrame:
    wanted = set(names)
    positions = [at for at, name in enumerate(stored) if name in wanted]
    return select(pl.read_ipc(path, columns=positions), names)


def _cast(dtypes: Mapping[str, Any], column: pl.Series) -> pl.Series:
    return column if column.dtype == dtypes[column.name] else column.cast(dtypes[column.name])


def _read_then(
    read: Callable[[list[str]], pl.DataFrame],
    step: Callable[[pl.Series], pl.Series],
    names: list[str],
) -> pl.DataFrame:
    rows = read(names)
    columns = cells.map_columns(step, rows) if pl.String in rows.dtypes else map(step, rows)
    return pl.DataFrame(list(columns))
