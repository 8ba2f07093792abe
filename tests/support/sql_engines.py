"""Runs exported queries in DuckDB and SQLite, and compares them with `predict`."""

import datetime
import sqlite3

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa

from stagewise.losses.links import LogLink

ERRORS = duckdb.Error, sqlite3.Error


def quote(name):
    return '"' + name.replace('"', '""') + '"'


class Engine:
    """A database in memory."""

    def __init__(self, dialect):
        self.dialect = dialect
        if dialect == "duckdb":
            self.connection = duckdb.connect(config={"threads": 1})
        else:
            self.connection = sqlite3.connect(":memory:")
            for name in "exp", "ln", "log", "pow", "power", "floor":  # As in a build without them.
                self.connection.create_function(name, 1 + name.startswith("pow"), None)

    def store(self, rows, table="rows"):
        frame = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows).add_prefix("x")
        names = [quote(str(name)) for name in frame.columns]
        self.connection.execute(f"DROP TABLE IF EXISTS {table}")
        if self.dialect == "duckdb":
            # Through Arrow, NaN stays apart from NULL.
            columns = [pa.array(one, from_pandas=one.dtype.kind != "f") for _, one in frame.items()]
            self.connection.register("given", pa.table(columns, [*map(str, range(len(names)))]))
            select = f"SELECT * FROM given AS given({', '.join(names)})"
            self.connection.execute(f"CREATE TABLE {table} AS {select}")
            return
        cells = [[_to_cell(value) for value in one.tolist()] for _, one in frame.items()]
        self.connection.execute(f"CREATE TABLE {table} ({', '.join(names)})")
        insert = f"INSERT INTO {table} VALUES ({', '.join('?' * len(names))})"
        self.connection.executemany(insert, zip(*cells, strict=True))

    def run(self, query):
        cursor = self.connection.execute(query)
        return pd.DataFrame(cursor.fetchall(), columns=[one[0] for one in cursor.description])

    def predict(self, model, table="rows", **options):
        return self.run(model.to_sql(table, self.dialect, **options))

    def check(self, model, rows, **options):
        self.store(rows)
        assert_agrees(self.predict(model, **options), model, rows, **options)


def _to_cell(value):
    if pd.isna(value):
        return None
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else value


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
