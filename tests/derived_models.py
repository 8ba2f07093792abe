"""Models with chosen derived inputs, and a slow, plain reading of those inputs as an oracle."""

import functools
import math
from dataclasses import replace

import numpy as np
import pandas as pd
from tables import estimator

from stagewise.data.derived import Lookup, Ratio, Sum, no_limits
from stagewise.data.source import open_source

FAR = [-np.inf, -1e308, -999.0, -0.0, 5e-324, 9999.0, 1e308, np.inf, np.nan]


def describe(X, *names):
    """Return the `columns`, `shares` and `limits` of a derived input of some columns."""
    limits = no_limits(len(names))
    for place, name in enumerate(names):
        if X[name].dtype.kind in "fi":
            limits[place] = X[name].min(), X[name].max()
    return X.columns.get_indexer(names), np.full(len(names), 1 / len(names)), limits


def make_lookup(X, read, names, n_tables=2, seed=0):
    blank = Lookup(*describe(X, *names), np.empty(0), np.empty((0, 1)))
    keys = np.unique(blank.read_keys(read))
    keys = keys[~np.isnan(keys)]
    tables = np.random.default_rng(seed).normal(size=(n_tables, len(keys) + 1))
    return replace(blank, keys=keys, tables=tables)


def fit_on_schema(schema, X, **params):
    """Return a regressor with this schema, whose trees were grown on all its inputs."""
    table = schema.read(open_source(X))
    inputs = np.column_stack([table.column(at) for at in range(table.n_columns)])
    y = np.random.default_rng(0).normal(size=len(X))
    params = {"n_jobs": 1, "n_estimators": 20, "max_depth": 4, "max_features": 0.2, **params}
    model = estimator(categorical_features=list(schema.level_counts), **params).fit(inputs, y)
    return model._adopt(replace(model._model, schema=schema))


@functools.cache
def fit_every_kind():
    """Return a model that splits every kind of derived input, its table, and rows to try it on."""
    random, n_rows = np.random.default_rng(0), 400
    X = pd.DataFrame(
        {
            "a": random.normal(size=n_rows),
            "b": random.uniform(0, 5, n_rows).round(1),
            "price": random.integers(20, size=n_rows) / 2 + 0.99,
            "code": 123_456_780.0 + random.integers(20, size=n_rows),
            "budget": 2e7 + 1000.1 * random.integers(20, size=n_rows),
            "single": (3e8 + 1000.1 * random.integers(20, size=n_rows)).astype(np.float32),
            "colour": random.choice([*"rgb"], n_rows),
            "kind": random.choice([*"uvwx"], n_rows),
        }
    ).astype({"single": float})
    X.loc[::11, ["a", "price"]] = np.nan
    schema = estimator(n_estimators=1, n_jobs=1).fit(X, X["b"]).schema_
    read, keyed = schema.reader(open_source(X)), ["price", "code", "budget", "single"]
    derived = (
        Sum(*describe(X, "b", "a", "price"), random.normal(size=3), random.normal(size=3)),
        Sum(*describe(X[:30], "a", "b"), np.array([1, -0.3]), np.array([0.0, 2.5])),
        Ratio(*describe(X, "price", "b")),
        *(make_lookup(X, read, [name]) for name in keyed),
        make_lookup(X, read, ["colour", "kind"], 3),
    )
    parts = [X[: len(FAR)].assign(**{name: FAR}) for name in ("a", "b", *keyed)]
    parts.append(X[:40].astype(dict.fromkeys(keyed, np.float32)))
    parts.append(X[:40].assign(single=X["single"] + 1.5, code=X["code"] + 0.5, kind="new"))
    rows = pd.concat([X[:40], *parts], ignore_index=True)
    return fit_on_schema(replace(schema, derived=derived), X), X, rows


def read_slowly(derived, values):
    """Return the inputs of one row, given the value of each of the columns of `derived`."""
    values = [
        value if math.isnan(value) else min(max(value, low), high)
        for value, (low, high) in zip(values, derived.limits.tolist(), strict=True)
    ]
    if isinstance(derived, Sum):
        total = 0.0
        for value, weight, fill in zip(values, derived.weights, derived.fills, strict=True):
            total += weight * (fill if math.isnan(value) else value)
        return [total]
    if isinstance(derived, Ratio):
        with np.errstate(all="ignore"):
            return [np.float64(values[0]) / (values[1] or 0.0)]
    key, keys = values[0] * 2**26 + values[1] if values[1:] else values[0], derived.keys.tolist()
    matches = [at for at, known in enumerate(keys) if known == key]
    if len(values) == 1 and not matches:
        single, singles = float(np.float32(key)), np.float32(keys).tolist()
        if abs(key) < 2**24 or singles == keys or single == key:
            matches = [at for at, known in enumerate(singles) if known == single]
    return derived.tables[:, matches[0] if len(matches) == 1 else -1].tolist()
