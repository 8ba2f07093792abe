"""Checks the inputs that have one value a row: targets, weights and offsets."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import column_or_1d

from stagewise.data.frames import as_frame, plain_series
from stagewise.data.source import is_frame, is_series, keep_types
from stagewise.data.values import is_missing
from stagewise.jit import Array
from stagewise.params.limits import LARGEST_SIZE, MAX_CLASSES, MAX_TARGETS, require_within
from stagewise.threads import blocks

_BLOCK_ROWS = 2**15
_FEWEST_IDS, _LEAST_SHARE_OF_IDS = 100, 0.9
_IF_A_QUANTITY = "If it is a quantity, use GradientBoostingRegressor."


def collect(values: Any) -> Any:
    """Read targets, weights or the like into memory, if the `values` are a `LazyFrame`."""
    if not nw.dependencies.is_polars_lazyframe(values):
        return values
    frame = values.collect(engine="streaming")
    return frame.to_series() if frame.width == 1 else frame


def as_numbers(name: str, values: Any, shape: tuple[int, ...]) -> Array:
    """Return finite numbers of the given shape, copied only if they are not floats already."""
    array = _to_array(name, values)
    if array.ndim == len(shape) + 1 and array.shape[-1] == 1 and name == "y":
        array = column_or_1d(array, warn=True)
    _require_shape(name, array, shape)
    if array.dtype.kind not in "biufO":
        raise ValueError(f"{name} must hold real numbers, not values of type {array.dtype}.")
    if array.dtype not in (np.float32, np.float64):
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold only numbers: {error}.") from error
    _require_finite(name, array)
    largest = max(-float(array.min()), float(array.max()))
    if largest > LARGEST_SIZE or (name == "y" and 0 < largest < 1 / LARGEST_SIZE):
        raise ValueError(
            f"The largest size in {name} is {largest:.3g}, outside the limits of "
            f"{1 / LARGEST_SIZE:.0e} and {LARGEST_SIZE:.0e}. Rescale it."
        )
    return array


def as_columns(y: Any, n_rows: int) -> Array:
    """Return a table of targets, or a vector if there is only one column."""
    values = _to_array("y", y)
    if values.ndim != 2:
        return values
    if values.shape[1] == 1:
        return column_or_1d(values, warn=True)
    if not values.shape[1]:
        raise ValueError("y has no columns.")
    require_within(values.shape[1], MAX_TARGETS, "y has {} columns")
    if len(values) != n_rows:
        raise ValueError(f"y has {len(values):,} rows, but X has {n_rows:,}.")
    return values


def as_offsets(offset: Any, n_rows: int, n_outputs: int, may_share: bool = False) -> Array | None:
    """Return any offsets in the shape `(outputs, rows)`. Outputs `may_share` a single vector."""
    if offset is None:
        return None
    is_vector = np.ndim(offset) != 2 and (may_share or n_outputs == 1)
    offsets = as_numbers("offset", offset, (n_rows,) if is_vector else (n_rows, n_outputs))
    by_output = np.broadcast_to(offsets.reshape(n_rows, -1).T, (n_outputs, n_rows))
    return np.array(by_output, np.float64, order="C")


def as_exposures(exposure: Any, n_rows: int) -> Array:
    """Return each row's exposure. A single number stands for every row's."""
    given = np.full(n_rows, exposure) if isinstance(exposure, Real) else exposure
    exposures = as_numbers("exposure", given, (n_rows,))
    if empty := np.count_nonzero(exposures <= 0):
        raise ValueError(
            f"exposure is zero or negative in {empty:,} rows, but must be positive. Drop them."
        )
    return exposures


def as_labels(values: Any, n_rows: int) -> Array:
    """Return one class label a row."""
    labels = _to_array("y", values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = column_or_1d(labels, warn=True)
    _require_shape("y", labels, (n_rows,))
    if labels.dtype.kind == "c":
        raise ValueError("Complex data not supported: y must hold class labels.")
    if labels.dtype.kind == "f":
        _require_finite("y", labels)
        if fractional := np.count_nonzero(labels != np.rint(labels)):
            raise ValueError(
                f"Unknown label type: y looks continuous, with {fractional:,} values that are not "
                "whole. Use GradientBoostingRegressor, or give the classes as integers or text."
            )
    return labels


def distinct_labels(labels: Array) -> Array:
    """Return each label once. They are sorted unless they are Python objects."""
    if labels.dtype == object:  # Hashing spares a sort of every row's text.
        try:
            return np.array(list(set(labels)), object)
        except TypeError as error:
            raise ValueError(f"y must hold one class label a row: {error}.") from error
    parts = blocks(len(labels), _BLOCK_ROWS)
    # Asked for counts, NumPy sorts, which for few distinct numbers is far faster than its hashing.
    found = (np.unique(labels[part], return_counts=True)[0] for part in parts)
    return np.unique(np.concatenate([labels[:0], *found]))


def find_classes(labels: Array) -> Array:
    """Do as `distinct_labels` does, unless there are too many to train on."""
    distinct = distinct_labels(labels)
    require_within(len(distinct), MAX_CLASSES, "y has {} classes", _IF_A_QUANTITY)
    return distinct


def require_shared_classes(n_classes: int, n_rows: int) -> None:
    """Refuse training labels that hardly any two rows share, which no tree could learn."""
    if n_classes > max(_FEWEST_IDS, _LEAST_SHARE_OF_IDS * n_rows):
        raise ValueError(
            f"y has {n_classes:,} classes in {n_rows:,} rows, so it looks like an id. Beyond "
            f"{_FEWEST_IDS} classes, the limit is {_LEAST_SHARE_OF_IDS:.0%} of the rows. "
            + _IF_A_QUANTITY
        )


def encode_labels(labels: Array) -> tuple[Array, Array]:
    """Return the sorted classes, and each row's position among them."""
    distinct, parts = find_classes(labels), blocks(len(labels), _BLOCK_ROWS)
    try:
        classes = np.unique(distinct)
    except TypeError as error:
        kinds = ", ".join(sorted({type(label).__name__ for label in distinct}))
        raise ValueError(f"y mixes labels of types {kinds}. Convert them to one type.") from error
    if len(classes) < 2:
        raise ValueError(
            f"y has only one class, {classes.tolist()[0]!r}, among the rows that have weight. "
            "A classifier needs at least two."
        )
    kind = np.min_scalar_type(len(classes))
    if labels.dtype != object:
        found = [np.searchsorted(classes, labels[part]).astype(kind) for part in parts]
        return classes, np.concatenate(found)
    codes = {label: code for code, label in enumerate(classes)}
    # Numbers in an object array become a numeric one, which scikit-learn's metrics require.
    typed = keep_types(classes.tolist())
    classes = typed if typed.dtype.kind in "biuf" else classes
    return classes, np.fromiter(map(codes.__getitem__, labels), kind, len(labels))


def _to_array(name: str, values: Any) -> Array:
    if values is None:
        raise ValueError(f"This requires {name} to be passed, but the target {name} is None.")
    values = collect(values)
    if is_series(values):
        series = plain_series(values)
        _refuse_missing(name, series.null_count())
        return series.to_numpy()
    if isinstance(values, Mapping):
        return np.column_stack([_to_array(name, column) for column in values.values()])
    if is_frame(values):
        columns = as_frame(values).iter_columns()
        return np.column_stack([_to_array(name, column.to_native()) for column in columns])
    if sparse.issparse(values):
        require_within(math.prod(values.shape[1:]), MAX_TARGETS, name + " has {} columns")
        return values.toarray()
    if np.ma.isMaskedArray(values):
        _refuse_missing(name, np.count_nonzero(np.ma.getmaskarray(values)))
    array = np.asarray(keep_types(values))
    if array.dtype == object:
        _refuse_missing(name, sum(map(is_missing, array.flat)))
    return array


def _require_shape(name: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        each = "one value" if len(shape) == 1 else f"{shape[1]:,} values"
        raise ValueError(
            f"{name} has shape {array.shape}, but needs {each} for each of the {shape[0]:,} rows "
            f"of X: shape {shape}."
        )


def _require_finite(name: str, array: Array) -> None:
    _refuse_missing(name, array.size - np.count_nonzero(np.isfinite(array)))


def _refuse_missing(name: str, count: Any) -> None:
    if count:
        raise ValueError(
            f"{name} contains NaN, infinity or a missing value in {count:,} of its entries. "
            "Fill them in, or drop those rows."
        )
