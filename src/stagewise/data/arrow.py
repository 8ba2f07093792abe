"""Reads an Arrow column, which pandas may hold too. PyArrow is loaded already if there is one."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from stagewise.data.values import (
    Level,
    Levels,
    Numbers,
    Times,
    Values,
    as_levels,
    from_array,
    from_instants,
)


def from_arrow(name: Hashable, column: Any, categorical: bool) -> Values:
    """Read `column`, a chunked array. If it is `categorical`, its text is never parsed."""
    pa = nw.dependencies.get_pyarrow()
    plain, types = decode(column), pa.types
    kind = plain.type
    if types.is_nested(kind):
        raise ValueError(f"Column {name!r} has type {kind}, which cannot be used. Drop it.")
    if types.is_dictionary(column.type):
        orders = partial(_list_dictionaries, column) if column.type.ordered else None
        return Levels(*_factorize(plain), True, orders)
    if types.is_string(kind) or types.is_large_string(kind):
        return Levels(*_factorize(plain), categorical)
    if (types.is_integer(kind) or types.is_boolean(kind)) and plain.null_count:
        # A mask, because floats with NaN would merge neighbouring large integers.
        filled = plain.fill_null(False if types.is_boolean(kind) else 0)
        return Numbers(np.ma.array(filled.to_numpy(), mask=plain.is_null().to_numpy()))
    if types.is_time(kind):
        return Times("time", plain.cast(pa.int64()).cast(pa.float64()).to_numpy())
    if types.is_timestamp(kind) and kind.tz:
        return from_instants(name, plain.cast(pa.timestamp(kind.unit)).to_numpy(), kind.tz)
    if types.is_decimal(kind) or types.is_interval(kind) or is_extension(kind):
        return from_array(name, np.fromiter(_to_objects(plain), object), categorical)
    return from_array(name, plain.to_numpy(), categorical)


def is_encoded(kind: Any) -> bool:
    """Say whether `kind` is a layout, such as runs or views, that few Arrow functions take."""
    types = nw.dependencies.get_pyarrow().types
    tests = types.is_run_end_encoded, types.is_string_view, types.is_binary_view, types.is_float16
    return any(test(kind) for test in tests) or is_extension(kind)


def decode(column: Any) -> Any:
    """Return the values of `column`, a chunked array, in their plainest type."""
    pa, kind = nw.dependencies.get_pyarrow(), column.type
    if not (pa.types.is_dictionary(kind) or pa.types.is_time(kind) or is_encoded(kind)):
        return column
    return pa.chunked_array(list(map(_decode_chunk, column.chunks or [pa.nulls(0, kind)])))


def _decode_chunk(chunk: Any) -> Any:
    pa, kind = nw.dependencies.get_pyarrow(), chunk.type
    if pa.types.is_dictionary(kind):
        return _decode_chunk(chunk.dictionary).take(chunk.indices)
    if pa.types.is_run_end_encoded(kind):
        rows = np.arange(chunk.offset, chunk.offset + len(chunk))
        runs = np.searchsorted(chunk.run_ends.to_numpy(), rows, side="right")
        return _decode_chunk(chunk.values).take(runs)
    if pa.types.is_string_view(kind):
        return chunk.cast(pa.large_string())
    if pa.types.is_binary_view(kind):
        return chunk.cast(pa.large_binary())
    if pa.types.is_float16(kind):
        return chunk.cast(pa.float32())
    if pa.types.is_time(kind):  # Python's times have no nanoseconds.
        return chunk.cast(pa.time64("us"), safe=False)
    if not is_extension(kind) or kind.extension_name == "pandas.interval":
        return chunk
    if kind.extension_name == "pandas.period":  # Its storage only counts the periods.
        return pa.array(chunk.to_pandas().dt.to_timestamp())
    if kind.extension_name == "arrow.bool8":
        return chunk.storage.cast(pa.bool_())
    return _decode_chunk(chunk.storage)


def is_extension(kind: Any) -> bool:
    """Say whether `kind` is an extension type. Of those, `decode` leaves only pandas' intervals."""
    return isinstance(kind, nw.dependencies.get_pyarrow().BaseExtensionType)


def _to_objects(values: Any) -> list[Any]:
    return values.to_pandas().tolist() if is_extension(values.type) else values.to_pylist()


def _factorize(plain: Any) -> tuple[Any, list[Level | None]]:
    if is_extension(plain.type):  # Arrow cannot hash intervals, as from `pandas.cut`.
        codes, distinct = plain.to_pandas().factorize()
        return codes, as_levels(distinct)
    encoded = plain.combine_chunks().dictionary_encode()
    return encoded.indices.fill_null(-1).to_numpy(), as_levels(encoded.dictionary.to_pylist())


def _list_dictionaries(column: Any) -> list[list[Level | None]]:
    return [as_levels(_to_objects(_decode_chunk(chunk.dictionary))) for chunk in column.chunks]
