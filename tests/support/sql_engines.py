"""Runs exported queries in DuckDB, SQLite and PostgreSQL, and compares them with `predict`."""

import atexit
import contextlib
import datetime
import functools
import importlib.util
import os
import re
import sqlite3

import duckdb
import numpy as np
import pandas as pd
import postgresql_server
import pyarrow as pa
import pytest
from tables import estimator

from stagewise.losses.links import LogLink

ERRORS = duckdb.Error, sqlite3.Error
with contextlib.suppress(ImportError):
    import psycopg

    ERRORS += (psycopg.Error,)

_POSTGRESQL_TYPES = {
    "bool": "boolean",
    "float": "real",
    "double": "float8",
    "u?int(8|16)|int32": "integer",
    "uint32|int64": "bigint",
    "uint64|decimal.*": "numeric",
    "(large_)?string|null": "text",
    "date.*": "date",
    "timestamp.*tz=.*": "timestamptz",
    "timestamp.*": "timestamp",
    "time.*": "time",
    "duration.*": "interval",
}


@functools.cache
def postgresql_address():
    """Start this process's server, or skip the test. Under `.ci/run` it fails instead."""
    programs = postgresql_server.find_programs()
    if not (programs and importlib.util.find_spec("psycopg")):
        stop = pytest.fail if os.environ.get("REQUIRE_POSTGRESQL") else pytest.skip
        stop("PostgreSQL's server or psycopg is not installed.")
    atexit.register((stack := contextlib.ExitStack()).close)
    return stack.enter_context(postgresql_server.start_server(programs))


def quote(name):
    return '"' + name.replace('"', '""') + '"'


class Engine:
    """An empty database."""

    def __init__(self, dialect):
        self.dialect, self.schema = dialect, "main"
        if dialect == "duckdb":
            self.connection = duckdb.connect(config={"threads": 1})
        elif dialect == "postgresql":
            self.connection = postgresql_server.connect(postgresql_address())
            schema = f"session{self.connection.info.backend_pid}"
            self.connection.execute(f"CREATE SCHEMA {schema}; SET search_path = {schema}")
            self.schema = schema
        else:
            self.connection = sqlite3.connect(":memory:")
            for name in "exp", "ln", "log", "pow", "power", "floor":  # As in a build without them.
                self.connection.create_function(name, 1 + name.startswith("pow"), None)

    def store(self, rows, table="rows"):
        frame = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows).add_prefix("x")
        names = [quote(str(name)) for name in frame.columns]
        self.connection.execute(f"DROP TABLE IF EXISTS {table}")
        if self.dialect == "postgresql":
            self._copy(table, names, _to_arrow(frame))
            return
        if self.dialect == "duckdb":
            columns = _to_arrow(frame)
            self.connection.register("given", pa.table(columns, [*map(str, range(len(names)))]))
            select = f"SELECT * FROM given AS given({', '.join(names)})"
            self.connection.execute(f"CREATE TABLE {table} AS {select}")
            return
        cells = [[_to_cell(value) for value in one.tolist()] for _, one in frame.items()]
        self.connection.execute(f"CREATE TABLE {table} ({', '.join(names)})")
        insert = f"INSERT INTO {table} VALUES ({', '.join('?' * len(names))})"
        self.connection.executemany(insert, zip(*cells, strict=True))

    def _copy(self, table, names, columns):
        types, cells = zip(*map(_to_postgresql, columns), strict=True)
        declared = ", ".join(f"{name} {kind}" for name, kind in zip(names, types, strict=True))
        # Within one transaction, no row fills a gap in an earlier page, so they stay in order.
        command, cursor = f"COPY {table} FROM STDIN", self.connection.cursor()
        with self.connection.transaction():
            cursor.execute(f"CREATE TABLE {table} ({declared})")
            with cursor.copy(command) as copy:
                for row in zip(*cells, strict=True):
                    copy.write_row(row)

    def storable(self, rows):
        """Return those of some `rows` that the engine can hold. PostgreSQL's text has no NUL."""
        has_nul = rows.map(lambda cell: "\0" in str(cell)).any(axis=1).to_numpy()
        return rows[~has_nul] if self.dialect == "postgresql" else rows

    def run(self, query):
        cursor = self.connection.execute(query)
        return pd.DataFrame(cursor.fetchall(), columns=[one[0] for one in cursor.description])

    def predict(self, model, table="rows", **options):
        return self.run(model.to_sql(table, self.dialect, **options))

    def check(self, model, rows, **options):
        self.store(rows)
        assert_agrees(self.predict(model, **options), model, rows, **options)


def _to_arrow(frame):
    """Through Arrow, NaN stays apart from NULL."""
    return [pa.array(one, from_pandas=one.dtype.kind != "f") for _, one in frame.items()]


def _to_postgresql(column):
    """Return the type and the cells for a column of Arrow."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_timestamp(column.type):  # It holds microseconds, to which NumPy rounds down.
        times = column.to_numpy(zero_copy_only=False).astype("M8[us]")
        column = pa.array(times, pa.timestamp("us", column.type.tz and "UTC"))
    types = _POSTGRESQL_TYPES.items()
    kind = next(kind for pattern, kind in types if re.fullmatch(pattern, str(column.type)))
    return kind, column.to_pylist()


def _to_cell(value):
    if pd.isna(value):
        return None
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else value


def memorise(X, **params):
    """Fit one tree that gives each distinct row a leaf of its own."""
    X = pd.DataFrame(X)
    y = np.random.default_rng(0).normal(size=len(X))
    twice = pd.concat([X, X]), np.append(y, y + 1e-3)  # A level of one row would not be kept.
    model = estimator(n_jobs=1, method="friedman", n_estimators=1, max_depth=None, **params)
    return model.fit(*twice), X


def assert_agrees(result, model, rows, **options):
    """Sums must have the same bits, which shows that every row reached the same leaves."""
    expected = model.predict(rows, **options).reshape(len(rows), -1)
    numbers, predicted = np.split(result.to_numpy(object), [-expected.shape[1]], axis=1)
    if isinstance(model._plan_export(None).link, LogLink):
        np.testing.assert_allclose(predicted.astype(float), expected, rtol=1e-14)
    else:
        np.testing.assert_array_equal(predicted, expected.astype(object))
    if hasattr(model, "predict_proba"):
        shares = model.predict_proba(rows, **options)
        np.testing.assert_allclose(numbers.astype(float), shares, rtol=1e-14, atol=1e-300)
    elif hasattr(model, "classes_"):
        scores = model.decision_function(rows, **options)
        np.testing.assert_array_equal(numbers.astype(float), scores.reshape(len(rows), -1))
