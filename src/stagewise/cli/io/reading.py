"""Opens a text file, a workbook, a Parquet file or a Parquet folder as a table."""

import contextlib
import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import polars as pl

from stagewise.cli.io import cells, parquet
from stagewise.cli.io.batches import Batch, Examiner, select, type_columns
from stagewise.cli.io.labelled import LeftOut, is_filled, keep_labelled, keep_labelled_text
from stagewise.cli.io.layout import NO_HEADER_HINT, find_layout, fold
from stagewise.cli.io.text import TextTable
from stagewise.cli.io.unpacking import WORKBOOKS, as_plain_text
from stagewise.data.cell_formats import CellFormat, DateFormat, TableFormat, TextFormat
from stagewise.data.source import listed, match_rewritten
from stagewise.data.type_inference import AmbiguousCellError, StrayCellError, TypeInference
from stagewise.params.declaration import suggest
from stagewise.threads import blocks

_BATCH_CELLS, _LEAST_BATCH_ROWS = 2**23, 1000


@dataclass(frozen=True)
class TextOptions:
    """The flags that decide what a file's text leaves open."""

    encoding: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    missing: tuple[str, ...] = ()
    has_header: bool | None = None

    @classmethod
    def take(cls, flags: dict[str, Any]) -> Self:
        """Remove them from a command's `flags`."""
        return cls(*(flags.pop(option.name) for option in fields(cls)))


@dataclass(frozen=True)
class KnownFormats:
    """What a model or a flag says of a file's columns, under the file's names for them."""

    kinds: Mapping[Hashable, str] = field(default_factory=dict)
    fitted: TableFormat = field(default_factory=TableFormat)


class Labelled(NamedTuple):
    """A file's rows that have a target, and how they were read."""

    batches: list[Batch]
    format: TableFormat
    left_out: LeftOut


class DataFile(ABC):
    """An open table. `folder` is for its temporary files."""

    separator: str | None = None

    def __init__(self, name: str, names: list[str], options: TextOptions, folder: Path) -> None:
        self.name, self.names, self.options, self._folder = name, names, options, folder

    def find(self, names: Sequence[str]) -> list[str]:
        """Return some columns' `names` as this file spells them, or say which it lacks."""
        spellings, found = defaultdict(list), []
        for name in self.names:
            spellings[fold(name)].append(name)
        rewritten = match_rewritten(set(self.names), names)
        for name in names:
            alike = spellings[fold(name)] or ([rewritten[name]] if name in rewritten else [])
            found.append(name if name in alike else alike[0] if len(alike) == 1 else None)
        if absent := [name for name, match in zip(names, found, strict=True) if match is None]:
            hint = suggest(absent[0], self.names) or f" Its columns are {listed(self.names)}."
            is_numeric = absent[0].isdigit() or any(name[:1].isdigit() for name in self.names)
            if is_numeric and isinstance(self, _TextFile) and self.options.has_header:
                hint += f" {NO_HEADER_HINT}"
            raise ValueError(f"{self.name} has no column {listed(absent)}.{hint}")
        return [match for match in found if match is not None]

    @abstractmethod
    def stream(
        self, names: list[str], known: KnownFormats, carried: Sequence[str] = ()
    ) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        """Yield every row in one pass: the named columns typed, and those `carried` as written."""

    def read_labelled(
        self,
        names: list[str],
        targets: list[str],
        known: KnownFormats,
        map_batches: Callable[[Any, list[Batch]], Iterable[Any]] = map,
    ) -> Labelled:
        """Return the named columns, with the types that the whole file decides."""
        inference, left_out = replace(self._start_inference(known), targets=targets), LeftOut()
        batches, formats = self._read_typed(names, targets, inference, left_out)
        table_format = self._describe(inference, formats)
        batches = [batch.then(partial(cells.clean, table_format)) for batch in batches]
        if not (batches := keep_labelled(batches, targets, left_out, map_batches)):
            lack = f" with a value of {listed(targets)}" * bool(left_out.n_unlabelled)
            raise ValueError(f"{self.name} has no rows{lack}.")
        return Labelled(batches, table_format, left_out)

    def place(self, column: Hashable, cell: str) -> str:
        """Say where a `cell` of a `column` is, if the file has lines."""
        return ""

    @abstractmethod
    def _read_typed(
        self, names: list[str], targets: list[str], inference: TypeInference, left_out: LeftOut
    ) -> tuple[list[Batch], dict[Any, CellFormat]]:
        """Return the named columns, and the formats of those that were text."""

    def _start_inference(self, known: KnownFormats) -> TypeInference:
        options, is_text = self.options, isinstance(self, _TextFile)
        flags = options.decimal, options.date_format, tuple(map(str.strip, options.missing))
        return TypeInference(known.kinds, known.fitted, *flags, self.separator, is_text)

    def _describe(self, inference: TypeInference, formats: dict[Any, CellFormat]) -> TableFormat:
        missing = tuple(dict.fromkeys([*inference.fitted.missing, *inference.missing]))
        if not (has_header := self.options.has_header is not False):
            # Later files are matched by how many columns they have, so all are listed.
            formats = {name: formats.get(name, TextFormat()) for name in self.names}
        return TableFormat(formats, missing, self.separator, has_header)

    def _type_batch(self, examiner: Examiner, rows: pl.DataFrame) -> pl.DataFrame:
        """Return some `rows` with the types that they and the rows before them decide."""
        is_text = examiner.inference.is_text_file
        texts = rows if is_text else pl.DataFrame([one for one in rows if one.dtype == pl.String])
        drafts, formats = examiner.add(texts), examiner.decide()
        table_format = self._describe(examiner.inference, formats)
        usable = {draft.column.name: draft.column for draft in drafts if draft.suits(formats)}
        columns = (examiner.finish(usable.get(column.name, column), formats) for column in rows)
        return pl.DataFrame([cells.clean(table_format, column) for column in columns])


class _TextFile(DataFile):
    def __init__(self, table: TextTable, options: TextOptions, folder: Path) -> None:
        super().__init__(table.name, [name for name in table.layout.names if name], options, folder)
        self._table = table
        self.separator = table.layout.separator if len(table.layout.names) > 1 else None

    def stream(
        self, names: list[str], known: KnownFormats, carried: Sequence[str] = ()
    ) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        inference, is_empty = self._start_inference(known), True
        floats = self._find_floats(set(names) - set(carried), inference)
        examiner = Examiner(inference, floats)
        # Where even ids and targets are blank, the last rows are only a spreadsheet's leftovers.
        batches = self._table.read(floats)
        for rows in batches if len(names) == len(self.names) else _without_blank_end(batches):
            if len(rows):
                yield self._type_batch(examiner, select(rows, names)), rows
                is_empty = False
        if is_empty:
            raise ValueError(f"{self.name} has no rows.")

    def place(self, column: Hashable, cell: str) -> str:
        return self._table.place(column, cell)

    def _read_typed(
        self, names: list[str], targets: list[str], inference: TypeInference, left_out: LeftOut
    ) -> tuple[list[Batch], dict[Any, CellFormat]]:
        floats = self._find_floats(set(names), inference)

        def read_text(kept_as_text: Set[str]) -> Iterator[pl.DataFrame]:
            batches = self._table.read(floats.keys() - kept_as_text)
            return (select(rows, names) for rows in keep_labelled_text(batches, targets, left_out))

        return type_columns(read_text, partial(Examiner, inference, floats), self._folder)

    def _find_floats(self, names: Set[str], inference: TypeInference) -> dict[str, str]:
        def is_plain(name: str) -> bool:
            fitted = inference.fitted.columns.get(name)
            is_special = getattr(fitted, "decimal", ".") == "," or getattr(fitted, "unit", "")
            return inference.kinds.get(name, "number") == "number" and not is_special

        found = {} if inference.decimal == "," else self._table.find_floats()
        return {name: cell for name, cell in found.items() if name in names and is_plain(name)}


class _ParquetTable(DataFile):
    def __init__(self, path: Path, options: TextOptions, folder: Path) -> None:
        files = parquet.list_files(path)
        self._schema = parquet.find_schema(files)
        keys = {
            name: _type_keys(pl.Series(name, [file.keys[name] for file in files], pl.String))
            for name in files[0].keys
            if name not in self._schema
        }
        self._schema.update({name: column.dtype for name, column in keys.items()})
        self._files = [
            replace(file, keys={name: column[at] for name, column in keys.items()})
            for at, file in enumerate(files)
        ]
        super().__init__(path.name, self._schema.names(), replace(options, has_header=True), folder)

    def stream(
        self, names: list[str], known: KnownFormats, carried: Sequence[str] = ()
    ) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        examiner = Examiner(self._start_inference(known))
        for batch in self._list_batches():
            rows = batch.read(list(dict.fromkeys([*names, *carried])))
            yield self._type_batch(examiner, select(rows, names)), rows

    def _read_typed(
        self, names: list[str], targets: list[str], inference: TypeInference, left_out: LeftOut
    ) -> tuple[list[Batch], dict[Any, CellFormat]]:
        if nested := [name for name in names if self._schema[name].is_nested()]:
            raise ValueError(
                f"Lists, structs and intervals cannot be used. --drop {listed(nested)}."
            )
        batches = self._list_batches()
        texts = [name for name in names if self._schema[name] == pl.String]
        # The first batch nearly always shows that text is only words, which spares a pass.
        first = batches[0].read(texts) if texts else ()
        texts = [
            column.name
            for column in first
            if inference.kinds.get(column.name) != "category"
            and cells.examine(inference, column)[0].may_have_type
        ]
        if not texts:
            return batches, {}
        has_numbers = any(self._schema[name].is_numeric() for name in set(names) - set(targets))
        typed, formats = type_columns(
            lambda _: (batch.read(texts) for batch in batches),
            partial(Examiner, inference),
            self._folder,
            has_numbers,
        )
        if not formats:
            return batches, {}
        read, pairs = partial(_read_either, set(formats)), zip(typed, batches, strict=True)
        return [replace(one, read=partial(read, one, stored)) for one, stored in pairs], formats

    def _list_batches(self) -> list[Batch]:
        size, batches = max(_LEAST_BATCH_ROWS, _BATCH_CELLS // len(self.names)), []
        for file in self._files:
            for rows in blocks(file.scan().select(pl.len()).collect().item(), size):
                n_rows = rows.stop - rows.start
                batches.append(Batch(n_rows, partial(file.read, self._schema, rows.start, n_rows)))
        if not batches:
            raise ValueError(f"{self.name} has no rows.")
        return batches


@contextlib.contextmanager
def open_data(
    path: Path, expected: Sequence[str], options: TextOptions, namings: Sequence[list[str]] = ()
) -> Iterator[DataFile]:
    """Open a table whose header should have the `expected` names.

    A file without a header takes the first of the `namings` that has its number of columns.
    """
    file: DataFile | None = None
    with tempfile.TemporaryDirectory(prefix="stagewise-") as folder:
        try:
            if path.suffix.lower() in parquet.SUFFIXES or path.is_dir():
                file = _ParquetTable(path, options, Path(folder))
            else:
                file = _open_text(path, expected, options, namings, Path(folder))
            yield file
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise ValueError(f"Cannot read {path.name}: {str(error).splitlines()[0]}") from error
        except (StrayCellError, AmbiguousCellError) as error:
            if file is None or error.column not in file.names:
                raise
            where = file.place(error.column, error.cell)
            raise ValueError(f"{error.describe(where)} {_suggest_flags(error)}") from error
        except UnicodeError as error:
            if isinstance(error, UnicodeEncodeError):
                raise
            raise ValueError(
                f"{path.name} is not {options.encoding or 'UTF-8'} text. If it is CSV or TSV, name "
                "its encoding, such as --encoding cp1252 or --encoding utf-16."
            ) from error


def _open_text(
    path: Path,
    expected: Sequence[str],
    options: TextOptions,
    namings: Sequence[list[str]],
    folder: Path,
) -> DataFile:
    options = replace(options, has_header=options.has_header is not False)
    if path.suffix.lower() in WORKBOOKS:
        options = replace(options, decimal=options.decimal or ".")
    (copies := folder / "text").mkdir()
    plain = as_plain_text(path, options.encoding, options.decimal or ".", copies / path.name)
    layout = find_layout(plain, expected, bool(options.has_header))
    if namings and not options.has_header:
        width = sum(map(bool, layout.names))
        if (names := next((one for one in namings if len(one) == width), None)) is None:
            widths = " or ".join(map(str, sorted(set(map(len, namings)))))
            raise ValueError(
                f"{path.name} has {width} columns, but with no header it needs {widths}."
            )
        layout = replace(layout, names=names + layout.names[width:])
    return _TextFile(TextTable(path.name, plain, layout, folder / "unpadded.csv"), options, folder)


def _suggest_flags(error: StrayCellError | AmbiguousCellError) -> str:
    if isinstance(error, AmbiguousCellError):
        flags = (
            f"--date-format '{one.day}'"
            if isinstance(one, DateFormat)
            else f"--decimal '{getattr(one, 'decimal', '.')}'"
            for one in error.formats
        )
        return f"Pass {' or '.join(flags)}."
    fixes = [f"--missing {error.cell!r} if it means missing"]
    fixes += ["--date-format if dates are spelt otherwise"] * (error.kind == "dates")
    fixes += [f"--categorical-features {error.column!r} if the column is text"] * error.may_be_text
    return f"Mend it, or pass {' or '.join(fixes)}."


def _without_blank_end(batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    blank: list[pl.DataFrame] = []
    for rows in batches:
        filled = is_filled(rows, len(rows)).arg_true()
        end = filled[-1] + 1 if len(filled) else 0
        if end:
            yield from [*blank, rows[:end]]
            blank.clear()
        blank.append(rows[end:])


def _type_keys(keys: pl.Series) -> pl.Series:
    """Type a folder's `keys` over all its files. Programs wrote them, so none is a stray cell."""
    examiner = Examiner(TypeInference(decimal=".", is_text_file=True))
    examiner.add(keys.to_frame())
    with contextlib.suppress(StrayCellError, AmbiguousCellError):
        keys = examiner.finish(keys, examiner.decide())
    return keys.cast(pl.Categorical) if keys.dtype == pl.String else keys


def _read_either(chosen: set[str], first: Batch, second: Batch, names: list[str]) -> pl.DataFrame:
    """Read the `chosen` among some `names` from the `first` batch, and the rest from `second`."""
    sides = ([name for name in names if (name in chosen) == side] for side in (True, False))
    parts = (batch.read(side) for batch, side in zip((first, second), sides, strict=True) if side)
    return select(pl.DataFrame([column for part in parts for column in part]), names)
