"""Rows on the edges of a model's splits, where an export is most likely to take a wrong turn."""

import numpy as np
import pandas as pd

from stagewise.data.derived import Ratio, Sum
from stagewise.data.source import open_source

UNSEEN_TEXT, UNSEEN_NUMBER = "never seen", 113


def edge_rows(model, X, *, repeats=1, most=None, seed=0):
    """Return rows of `X`, an array or a pandas frame, each with one cell moved to an edge.

    Numbers and times go on each threshold and one step to either side, in the column's own type.
    Floats also go where a sum or ratio meets its thresholds, and to zero and the infinities.
    Categories get an unseen level, and every column whose type allows it gets a missing value.

    Each edge is tried in `repeats` random rows, since only some rows reach its split. `most`
    limits the thresholds that are taken from each input.
    """
    random, schema = np.random.default_rng(seed), model.schema_
    is_frame = isinstance(X, pd.DataFrame)
    frame = X if is_frame else pd.DataFrame(X)
    labels = list(schema.names if is_frame and schema.names else frame.columns)

    def thresholds(of_input):
        entry = model.forest_.thresholds[of_input]
        return (
            entry
            if most is None or len(entry) <= most
            else random.choice(entry, most, replace=False)
        )

    def draw(n_rows):
        return frame.iloc[random.integers(len(frame), size=n_rows)].reset_index(drop=True)

    parts = []
    for position, label in enumerate(labels):
        edges = _edges(schema.column(position), frame[label], thresholds(position)).repeat(repeats)
        parts.append(draw(len(edges)))
        parts[-1][label] = edges.reset_index(drop=True)

    first = len(schema.input_columns())
    for derived in schema.derived:
        label, targets = labels[derived.columns[0]], np.repeat(thresholds(first), repeats)
        first += derived.n_inputs
        if isinstance(derived, Sum | Ratio) and frame[label].dtype.kind == "f" and len(targets):
            rows = draw(len(targets))
            read = schema.reader(open_source(rows[labels]))
            for values in _beside(_solve(derived, read, targets), _plain_type(frame[label])):
                parts.append(rows.copy())
                parts[-1][label] = pd.Series(values).astype(frame[label].dtype)

    rows = pd.concat([part for part in parts if len(part)] or [frame], ignore_index=True)
    for label in labels:
        if isinstance(frame[label].dtype, pd.CategoricalDtype):
            rows[label] = rows[label].astype("category")
    return rows if is_frame else rows.to_numpy(X.dtype)


def _edges(column, series, thresholds):
    """Return the values to try in one column, in its type."""
    dtype = series.dtype
    holds_missing = not isinstance(dtype, np.dtype) or dtype.kind not in "biu"
    missing = [None] * holds_missing
    if column.kind == "ignored":
        return series[:0]
    if column.kind == "category":
        unseen = UNSEEN_TEXT if isinstance(column.levels[-1], str) else UNSEEN_NUMBER
        values = [unseen] * (not isinstance(column.levels[-1], bool)) + missing
        if isinstance(dtype, pd.CategoricalDtype):
            dtype = object
    elif dtype.kind in "Mm":
        return _times(series, thresholds)
    elif dtype.kind == "b":
        values = [False, True, *missing]
    elif dtype.kind in "iu":
        limits = np.iinfo(_plain_type(series))
        near = {
            int(one) + step for one in thresholds[np.isfinite(thresholds)] for step in (-1, 0, 1)
        }
        values = [one for one in sorted(near | {0}) if limits.min <= one <= limits.max] + missing
    elif dtype.kind == "f":
        near = _beside(thresholds, _plain_type(series)).ravel().tolist()
        values = [*near, 0.0, -0.0, np.inf, -np.inf, None]
    else:
        values = missing
    return pd.Series(values, dtype=dtype)


def _plain_type(series):
    return getattr(series.dtype, "numpy_dtype", series.dtype)


def _beside(values, dtype):
    """Return three rows: the floats below, nearest to and above some values."""
    with np.errstate(all="ignore"):
        nearest, far = values.astype(dtype), dtype.type(np.inf)
        return np.array([np.nextafter(nearest, -far), nearest, np.nextafter(nearest, far)])


def _times(series, microseconds):
    unit = series.dt.unit if series.dt.unit != "ns" else "us"
    step = {"s": 10**6, "ms": 10**3, "us": 1}[unit]
    near = (microseconds.astype(np.int64) // step + np.array([[-1], [0], [1]])).ravel()
    times = pd.Series(np.append(near, np.iinfo(np.int64).min).view(f"{series.dtype.kind}8[{unit}]"))
    if zone := getattr(series.dtype, "tz", None):
        times = times.dt.tz_localize("UTC").dt.tz_convert(zone)
    return times.astype(series.dtype)


def _solve(derived, read, targets):
    """Return the values of a derived input's first column that bring it to some targets."""
    with np.errstate(all="ignore"):
        if isinstance(derived, Ratio):
            return targets * read(derived.columns[1])
        entry = np.nan_to_num(read(derived.columns[0]), nan=derived.fills[0])
        return entry + (targets - derived.inputs(read)[0]) / derived.weights[0]
