"""Models with chosen derived inputs, and a slow, plain reading of those inputs as an oracle."""

import functools
import math
from dataclasses import replace

import numpy as np
import pandas as pd
from tables import estimator

from stagewise.data.columns import CategoryColumn, IgnoredColumn, TargetEncodedColumn
from stagewise.data.derived import Lookup, Ratio, Sum, no_limits
from stagewise.data.schema import Schema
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
    return model._adopt(replace(model._model, schema=schema, training=None))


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


@functools.cache
def fit_few_levels():
    """Return a model whose categories kept one level or only counts, and its table."""
    random, n_rows = np.random.default_rng(0), 300
    X = pd.DataFrame(
        {
            "id": np.arange(n_rows),
            "direct": random.choice(["kept", "rare", None], n_rows),
            "encoded": random.choice([7, 8, np.nan], n_rows),
            "counted": random.choice([*"abc"], n_rows),
            "x": random.normal(size=n_rows),
        }
    )
    special = {
        0: IgnoredColumn("id"),
        1: CategoryColumn(("kept",)),
        2: TargetEncodedColumn((7,), tables=random.normal(size=(3, 3))),
        3: TargetEncodedColumn(("a", "b"), tables=np.array([[90.0, 110, 0, 0]])),
    }
    schema = Schema(5, tuple(X.columns), special)
    pair = make_lookup(X, schema.reader(open_source(X)), ["direct", "counted"], 1)
    return fit_on_schema(replace(schema, derived=(pair,)), X, max_features=0.4), X


def fit_ignoring_a_number(X):
    """Return a model of the array `X` that ignores its first column."""
    special = {0: IgnoredColumn("id")}
    ratio = Ratio(np.array([1, 2]), np.full(2, 0.5), no_limits(2))
    return fit_on_schema(Schema(X.shape[1], None, special, (ratio,), X.dtype.name), X)


@functools.cache
def fit_many_inputs():
    """Return a model that splits more than 2,000 inputs, and its table."""
    random, n_rows, levels = np.random.default_rng(0), 200, tuple(range(40))
    X = pd.DataFrame(random.integers(42, size=(n_rows, 86)) * 1.0).add_prefix("x")
    special = {
        at: TargetEncodedColumn(levels, tables=random.normal(size=(30, 42))) for at in range(70)
    }
    schema, numbers = Schema(86, tuple(X.columns), special), X.columns[70:]
    derived = [make_lookup(X, schema.reader(open_source(X)), [name], 11) for name in numbers]
    for fold in np.split(np.arange(n_rows), 5):
        common, fills = describe(X.iloc[fold], *numbers), random.normal(size=16)
        derived += [Sum(*common, random.normal(size=16), fills) for _ in range(26)]
    params = {"n_estimators": 600, "max_features": 0.002, "min_samples_leaf": 1}
    return fit_on_schema(replace(schema, derived=tuple(derived)), X, **params), X
