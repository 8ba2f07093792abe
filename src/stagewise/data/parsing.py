"""Gives a source's text columns their types: as inferred at a fit, and later as at the fit."""

import functools
from collections.abc import Callable, Hashable, Mapping, Set
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from stagewise.data.cell_formats import (
    CellFormat,
    NumberFormat,
    TableFormat,
    TextFormat,
    ValueFormat,
)
from stagewise.data.imported_columns import GroupedColumn
from stagewise.data.imported_rows import require_codes
from stagewise.data.joining import take_values
from stagewise.data.schema import Schema
from stagewise.data.source import Source, open_source
from stagewise.data.type_inference import Evidence, Examined, TypeInference
from stagewise.data.values import Levels, Numbers, Times, Values, is_all_missing
from stagewise.jit import Array

Parse = Callable[[Source], Source]
"""Turns one partition of a table, or all of one in memory, into the same with its types."""


class ParsedTable(NamedTuple):
    """An `X` for `fit` whose text has been given its types already, and how that was done."""

    table: Any
    format: TableFormat


def infer_types(source: Source, categorical: Set[int]) -> tuple[Source, TableFormat, Parse]:
    """Return a training table with its types, how it was read, and how to read each partition.

    The `categorical` positions stay as they are.
    """
    inference, positions = TypeInference(), sorted(set(range(source.n_columns)) - categorical)
    if not source.is_in_memory:
        formats = _only_typed(_infer_in_parts(inference, source, positions))
        parse = partial(_parse_part, formats)
        return source.map_partitions(parse) if formats else source, TableFormat(formats), parse
    cached = source.read_once(categorical)
    formats, columns = _parse_table(inference, cached, positions)
    return _with_columns(cached, columns), TableFormat(formats), partial(_parse_part, formats)


def parse_as_fitted(schema: Schema, source: Source) -> Source:
    """Return new rows in which text and missing codes mean what they did when `schema` was made."""
    return source.map_partitions(partial(_parse_new_rows, schema))


def _parse_new_rows(schema: Schema, source: Source) -> Source:
    if source.is_matrix:
        if schema.format.missing:
            source = open_source(_mask_matrix(schema, source.matrix))
        return schema.reopen(source)

    for position, column in schema.columns_of(GroupedColumn).items():
        if not column.has_names:
            require_codes(schema.name(position), source.read(position, False))

    parsed: dict[int, Values] = {}  # A cached function could not travel to a Dask worker.

    def parse_all() -> dict[int, Values]:
        if not parsed:  # All at once, since one column's decimal mark bears on the others'.
            kinds = {at: schema.column(at).parsed_kind for at in range(schema.n_columns)}
            by_name = {schema.name(at): kind for at, kind in kinds.items() if kind}
            named = replace(source, names=schema.names)
            positions = [at for at in kinds if kinds[at]]
            parsed.update(_parse_table(TypeInference(by_name, schema.format), named, positions)[1])
        return parsed

    return _read_as_fitted(schema, parse_all, source, ())


def _read_as_fitted(
    schema: Schema,
    parse_all: Callable[[], Mapping[int, Values]],
    source: Source,
    takes: tuple[slice | Array, ...],
) -> Source:
    """Wrap the `source` that some `takes` of rows have made of the one that `parse_all` reads."""

    def read(position: int, categorical: bool) -> Values:
        values = source.read(position, categorical)
        if schema.column(position).parsed_kind and _holds_text(values):
            values = functools.reduce(take_values, takes, parse_all()[position])
        return mask_missing(values, schema.format, schema.name(position))

    def take(rows: slice | Array) -> Source:
        return _read_as_fitted(schema, parse_all, source.take(rows), (*takes, rows))

    return replace(source, read=read, take=take)


def mask_missing(values: Values, table_format: TableFormat, name: Hashable) -> Values:
    """Return column `name` with the codes that mean missing taken out."""
    if isinstance(values, Levels):
        if not (texts := table_format.missing_texts(name)):
            return values
        codes = {*texts, *table_format.missing_values(name, "number")}
        kept = [
            None if (level.strip() if isinstance(level, str) else level) in codes else level
            for level in values.levels
        ]
        return replace(values, levels=kept)
    if not table_format.missing:
        return values
    if isinstance(values, Times):
        is_code = np.isin(values.microseconds, table_format.missing_values(name, values.kind))
        return replace(values, microseconds=np.where(is_code, np.nan, values.microseconds))
    return Numbers(_mask_numbers(values.values, table_format.missing_values(name, "number")))


def _mask_numbers(numbers: Array, codes: list[float]) -> Array:
    # A Python number is compared at the array's precision, so -999.9 is found in float32 too.
    is_code = np.any([np.asarray(numbers) == code for code in codes], axis=0)
    if not is_code.any():
        return numbers
    masked = np.ma.masked_where(is_code, numbers)
    return masked.filled(np.nan) if numbers.dtype.kind == "f" else masked


def _mask_matrix(schema: Schema, matrix: Any) -> Any:
    codes = schema.format.missing_values(None, "number")
    if not sparse.issparse(matrix) or 0 in codes:
        return _mask_numbers(matrix.toarray() if sparse.issparse(matrix) else matrix, codes)
    masked = matrix.astype(np.result_type(matrix.dtype, np.float32))
    masked.data = _mask_numbers(masked.data, codes)
    return masked


def _holds_text(values: Values) -> bool:
    return isinstance(values, Levels) and any(isinstance(level, str) for level in values.levels)


def _read_texts(
    inference: TypeInference, source: Source, positions: list[int]
) -> dict[int, Levels]:
    """Return the text columns among `positions`. A declared category is text only if it must be."""
    found = {}
    for position in positions:
        values, is_typed = source.read(position, False), source.name(position) in inference.kinds
        if isinstance(values, Levels) and (is_typed or not values.is_declared):
            found[position] = values
    return found


def _examine(inference: TypeInference, name: Hashable, values: Levels) -> Examined:
    counts = np.bincount(values.codes + 1, minlength=len(values.levels) + 1)[1:]
    cells, places = _list_cells(values)
    return inference.examine(name, cells, counts[places])


def _list_cells(values: Levels) -> tuple[list[str], Array]:
    """Return the levels that are text, and their positions among all."""
    levels: Any = values.levels
    if {str}.issuperset(map(type, levels)):
        return levels, np.arange(len(levels))
    places = [at for at, level in enumerate(levels) if isinstance(level, str)]
    return [levels[at] for at in places], np.array(places, np.intp)


def _parse_table(
    inference: TypeInference, source: Source, positions: list[int]
) -> tuple[dict[Hashable, CellFormat], dict[int, Values]]:
    """Return the formats and the values of the columns at `positions` whose text has a type."""
    texts = _read_texts(inference, source, positions)
    if not texts:
        return {}, {}
    examined = {at: _examine(inference, source.name(at), values) for at, values in texts.items()}
    evidence = {source.name(at): one.evidence for at, one in examined.items()}
    formats = inference.decide(evidence, not inference.kinds and _has_numbers(source, positions))
    columns = {}
    for position, values in texts.items():
        name, readings = source.name(position), examined[position].readings
        if values.has_numbers and isinstance(formats[name], TextFormat):
            are_numbers = NumberFormat().parse(evidence[name].examples).fits.all()
            formats[name] = NumberFormat() if are_numbers else TextFormat()
        cell_format = formats[name]
        if values.has_numbers and cell_format.kind != "number":
            example = "".join(f", such as {cell!r}" for cell in evidence[name].examples[:1])
            raise ValueError(
                f"Column {name!r} mixes numbers and text{example}. Replace what means missing with "
                "None, or list the column in categorical_features."
            )
        if not isinstance(cell_format, TextFormat):
            distinct = readings.get(cell_format)
            columns[position] = _parse(inference, name, values, cell_format, distinct)
    return _only_typed(formats), columns


def _parse(
    inference: TypeInference,
    name: Hashable,
    values: Levels,
    cell_format: ValueFormat,
    distinct: Values | None = None,
) -> Values:
    """Return a text column's values, given those of its `distinct` levels if they are known."""
    (cells, places), n_entries = _list_cells(values), len(values.levels) + 1
    distinct = distinct or inference.parse(name, cells, cell_format)
    if isinstance(distinct, Times):
        times = np.full(n_entries, np.nan)
        times[places] = distinct.microseconds
        return replace(distinct, microseconds=times[values.codes])
    assert isinstance(distinct, Numbers)
    levels = enumerate(values.levels if values.has_numbers else ())
    given = {at: level for at, level in levels if isinstance(level, int | float)}
    dtype = np.result_type(distinct.values, *[np.array([*given.values()])] * bool(given))
    zeros = np.zeros(n_entries, float if dtype.kind == "O" else dtype)
    numbers: Any = np.ma.array(zeros, mask=True)
    numbers[places], numbers[list(given)] = distinct.values, list(given.values())
    if numbers.dtype.kind == "f":
        return Numbers(numbers.filled(np.nan)[values.codes])
    column = numbers[values.codes]
    return Numbers(column if np.ma.is_masked(column) else column.data)


def _infer_in_parts(
    inference: TypeInference, source: Source, positions: list[int]
) -> dict[Hashable, CellFormat]:
    def examine(chosen: list[int], part: Source) -> dict[int, Evidence]:
        texts = _read_texts(inference, part, chosen)
        return {at: _examine(inference, part.name(at), one).evidence for at, one in texts.items()}

    def find_open(part: Source) -> tuple[list[int], bool]:
        found = examine(positions, part := part.read_once())
        chosen = [
            at
            for at in positions
            if (found[at].may_have_type if at in found else is_all_missing(part.read(at, False)))
        ]
        return chosen, _has_numbers(part, positions)

    names = [source.name(position) for position in range(source.n_columns)]

    def merge(first: dict[int, Evidence], second: dict[int, Evidence]) -> dict[int, Evidence]:
        both = first.keys() & second.keys()
        merged = {at: inference.merge(names[at], first[at], second[at]) for at in both}
        return first | second | merged

    # The first partition nearly always spares a pass, by showing only words and typed columns.
    [(chosen, has_numbers)] = source.partitions().only([0]).map(find_open).gather()
    evidence = source.partitions().map(partial(examine, chosen)).reduce(merge) if chosen else {}
    return inference.decide({names[at]: evidence[at] for at in sorted(evidence)}, has_numbers)


def _has_numbers(source: Source, positions: list[int]) -> bool:
    columns = (source.read(position, False) for position in positions)
    return any(isinstance(one, Numbers) and not is_all_missing(one) for one in columns)


def _parse_part(formats: Mapping[Hashable, CellFormat], source: Source) -> Source:
    def read(position: int, categorical: bool) -> Values:
        values, name = source.read(position, categorical), source.name(position)
        if isinstance(values, Levels) and isinstance(one := formats.get(name), ValueFormat):
            return _parse(TypeInference(), name, values, one)
        return values

    return replace(source, read=read, take=lambda rows: _parse_part(formats, source.take(rows)))


def _with_columns(source: Source, columns: Mapping[int, Values]) -> Source:
    def read(position: int, categorical: bool) -> Values:
        return columns[position] if position in columns else source.read(position, categorical)

    def take(rows: slice | Array) -> Source:
        taken = {position: take_values(values, rows) for position, values in columns.items()}
        return _with_columns(source.take(rows), taken)

    return replace(source, read=read, take=take) if columns else source


def _only_typed(formats: Mapping[Hashable, CellFormat]) -> dict[Hashable, CellFormat]:
    return {name: one for name, one in formats.items() if not isinstance(one, TextFormat)}
