"""Reads a column of a pandas, Polars or Arrow frame, through Narwhals."""

from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from stagewise.data.values import Levels, Numbers, Times, Values, as_levels, from_array


def from_series(series: "nw.Series[Any]", categorical: bool) -> Values:
    """Read one column. If it is `categorical`, it may mix text and numbers."""
    native_kind = getattr(series.to_native(), "dtype", None)
    if isinstance(native_kind, np.dtype) and native_kind.kind in "biuf":  # Narwhals would be slow.
        return Numbers(series.to_native().to_numpy())
    kind = series.dtype
    if kind in (nw.Int128, nw.UInt128):  # NumPy has no such integers.
        return from_series(series.cast(nw.Float64), categorical)
    if kind.is_float():
        return from_array(series.name, series.to_numpy())
    if kind.is_integer() or kind == nw.Boolean:
        if not series.null_count():
            return from_array(series.name, series.to_numpy())
        # A mask, because floats with NaN would merge neighbouring large integers.
        filled = series.fill_null(False if kind == nw.Boolean else 0)
        return Numbers(np.ma.array(filled.to_numpy(), mask=series.is_null().to_numpy()))
    if kind in (nw.String, nw.Categorical, nw.Enum) and not _holds_objects(series):
        return replace(_factorize(series), is_declared=categorical or kind != nw.String)
    if _holds_periods(series):
        return from_array(series.name, series.to_native().dt.to_timestamp().to_numpy())
    if isinstance(kind, nw.Datetime) and kind.time_zone:
        instants = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        times = from_array(series.name, instants.to_numpy())
        return (
            Times("date", times.microseconds, kind.time_zone) if isinstance(times, Times) else times
        )
    if kind.is_nested():
        raise ValueError(f"Column {series.name!r} has type {kind}, which cannot be used. Drop it.")
    return from_array(series.name, series.to_numpy(), categorical)


def _holds_periods(series: "nw.Series[Any]") -> bool:
    is_pandas = series.implementation.is_pandas_like()
    return is_pandas and str(series.to_native().dtype).startswith("period")


def _holds_objects(series: "nw.Series[Any]") -> bool:
    """Narwhals calls a pandas column of objects text if its first values are."""
    return series.implementation.is_pandas_like() and series.to_native().dtype == object


def _factorize(series: "nw.Series[Any]") -> Levels:
    """Give the levels numbers without making a Python object for each row."""
    if series.implementation.is_pandas_like():
        values = series.to_native().array
        if hasattr(values, "categories") and len(values.categories) <= len(values):
            codes, distinct = values.codes.astype(np.intp), values.categories
        else:
            codes, distinct = values.factorize()
        return Levels(codes, as_levels(np.asarray(distinct.astype(object)).tolist()))
    if (
        series.implementation.is_pyarrow()
    ):  # Its dictionaries may hold numbers, and differ by chunk.
        native = series.to_native()
        native = native.cast(getattr(native.type, "value_type", native.type))
        encoded = native.combine_chunks().dictionary_encode()
        return Levels(
            encoded.indices.fill_null(-1).to_numpy(), as_levels(encoded.dictionary.to_pylist())
        )
    polars = nw.get_native_namespace(series)
    own = polars.Categories.random()  # Its shared categories would hold other columns' levels.
    encoded = series.to_native().cast(polars.String).cast(polars.Categorical(own))
    codes = encoded.to_physical().cast(polars.Int64).fill_null(-1).to_numpy()
    return Levels(codes, as_levels(own.to_series().to_list()))


def is_frame(data: Any) -> bool:
    """Say whether this is any library's data frame. Narwhals is slow to rule out an array."""
    return not isinstance(data, np.ndarray) and nw.dependencies.is_into_dataframe(data)


def is_series(data: Any) -> bool:
    """Say whether this is a column of any library's data frame."""
    return not isinstance(data, np.ndarray) and nw.dependencies.is_into_series(data)
