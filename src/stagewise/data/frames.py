"""Reads a column of a pandas, Polars or Arrow frame, through Narwhals."""

from functools import partial
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from stagewise.data.arrow import decode, from_arrow, is_encoded, is_extension
from stagewise.data.values import (
    Level,
    Levels,
    Numbers,
    Values,
    as_levels,
    from_array,
    from_instants,
)
from stagewise.jit import Array


def from_series(series: "nw.Series[Any]", categorical: bool) -> Values:
    """Read one column. If it is `categorical`, it may mix text and numbers."""
    name, native = series.name, series.to_native()
    native_kind = getattr(native, "dtype", None)
    if isinstance(native_kind, np.dtype) and native_kind.kind in "biuf":  # Narwhals would be slow.
        return Numbers(native.to_numpy())
    if (arrow := _find_arrow(native)) is not None:
        return from_arrow(name, arrow, categorical)
    if zone := getattr(native_kind, "tz", None):  # Narwhals knows only some of pandas' zones.
        return from_instants(name, native.dt.tz_convert(None).to_numpy(), zone)
    series = _simplify(series)
    kind = series.dtype
    if kind.is_float():
        return from_array(name, series.to_numpy())
    if kind.is_integer() or kind == nw.Boolean:
        if not series.null_count():
            return from_array(name, series.to_numpy())
        # A mask, because floats with NaN would merge neighbouring large integers.
        filled = series.fill_null(False if kind == nw.Boolean else 0)
        return Numbers(np.ma.array(filled.to_numpy(), mask=series.is_null().to_numpy()))
    if kind in (nw.String, nw.Categorical, nw.Enum) and not _holds_objects(series):
        orders = partial(_list_categories, series.to_native().dtype) if kind == nw.Enum else None
        return Levels(*_factorize(series), categorical or kind != nw.String, orders)
    if str(native_kind).startswith("period"):  # Only pandas has these.
        return from_array(name, native.dt.to_timestamp().to_numpy())
    if isinstance(kind, nw.Datetime) and kind.time_zone:
        instants = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return from_instants(name, instants.to_numpy(), kind.time_zone)
    if kind.is_nested():
        raise ValueError(f"Column {name!r} has type {kind}, which cannot be used. Drop it.")
    return from_array(name, series.to_numpy(), categorical)


def plain_series(values: Any) -> "nw.Series[Any]":
    """Return `values`, any library's column, in a type whose nulls and array Narwhals can give."""
    series = as_series(values)
    if (arrow := _find_arrow(series.to_native())) is None:
        return _simplify(series)
    plain = decode(arrow)
    return as_series(plain.to_pandas() if is_extension(plain.type) else plain)


def as_series(values: Any) -> "nw.Series[Any]":
    """Wrap `values`, for which `is_series` is true."""
    if is_arrow(values, "Array"):
        values = nw.dependencies.get_pyarrow().chunked_array([values])
    elif is_pandas_array(values):
        values = nw.dependencies.get_pandas().Series(values, copy=False)
    return nw.from_native(values, series_only=True)


def as_frame(data: Any) -> "nw.DataFrame[Any]":
    """Wrap `data`, for which `is_frame` is true."""
    if is_arrow(data, "RecordBatch"):
        data = nw.dependencies.get_pyarrow().Table.from_batches([data])
    return nw.from_native(data, eager_only=True)


def can_pick_rows(data: "nw.DataFrame[Any] | nw.Series[Any]") -> bool:
    """Say whether the library of `data` can take rows of every column by their positions."""
    native, is_column = data.to_native(), isinstance(data, nw.Series)
    if data.implementation.is_pyarrow():
        return not any(map(is_encoded, [native.type] if is_column else native.schema.types))
    if not data.implementation.is_pandas_like():
        return True
    kinds = [native.dtype] if is_column else native.dtypes
    return not any(is_encoded(one.pyarrow_dtype) for one in kinds if hasattr(one, "pyarrow_dtype"))


def is_arrow(data: Any, class_name: str) -> bool:
    """Say whether `data` is of a class of PyArrow's, without importing it."""
    pa = nw.dependencies.get_pyarrow()
    return pa is not None and isinstance(data, getattr(pa, class_name))


def is_pandas_array(data: Any) -> bool:
    """Say whether `data` is one of the array types that pandas adds to NumPy's."""
    pd = nw.dependencies.get_pandas()
    kinds = (pd.api.extensions.ExtensionArray, pd.CategoricalIndex) if pd else ()
    return isinstance(data, kinds)


def _find_arrow(native: Any) -> Any:
    """Return the chunked array that a column is or holds, or else None."""
    if hasattr(getattr(native, "dtype", None), "pyarrow_dtype"):
        return native.array.__arrow_array__()
    return native if nw.dependencies.is_pyarrow_chunked_array(native) else None


def _simplify(series: "nw.Series[Any]") -> "nw.Series[Any]":
    """Return the same values in a type that both Narwhals and NumPy know."""
    native = series.to_native()
    if series.implementation.is_pandas_like():
        is_sparse = hasattr(native.dtype, "fill_value")
        return as_series(native.sparse.to_dense()) if is_sparse else series
    if series.implementation.is_polars():
        # Polars takes a name such as `^c$` or `*` for a pattern, even within a series' methods.
        if native.name.startswith(("^", "*")):
            return _simplify(series.alias(""))
        if native.dtype.is_extension():
            return _simplify(as_series(native.ext.storage()))
    return series.cast(nw.Float64) if series.dtype in (nw.Int128, nw.UInt128) else series


def _holds_objects(series: "nw.Series[Any]") -> bool:
    """Narwhals calls a pandas column of objects text if its first values are."""
    return series.implementation.is_pandas_like() and series.to_native().dtype == object


def _factorize(series: "nw.Series[Any]") -> tuple[Array, list[Level | None]]:
    """Give the levels numbers without making a Python object for each row."""
    if series.implementation.is_pandas_like():
        values = series.to_native().array
        if hasattr(values, "categories") and len(values.categories) <= len(values):
            codes, distinct = values.codes.astype(np.intp), values.categories
        else:
            codes, distinct = values.factorize()
        return codes, as_levels(np.asarray(distinct.astype(object)).tolist())
    polars = nw.get_native_namespace(series)
    found = polars.Categories.random()  # Its shared categories would hold other columns' levels.
    encoded = series.to_native().cast(polars.String).cast(polars.Categorical(found))
    codes = encoded.to_physical().cast(polars.Int64).fill_null(-1).to_numpy()
    # Polars would list the categories with a Python call for each.
    examples = np.zeros(codes.max(initial=-1) + 2, np.intp)
    examples[codes] = np.arange(len(codes))
    return codes, as_levels(encoded.gather(examples[:-1]).cast(polars.String).to_list())


def _list_categories(kind: Any) -> list[list[Level | None]]:
    return [as_levels(kind.categories.to_list())]
