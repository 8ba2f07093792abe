"""What only PostgreSQL has: settings, types, errors in arithmetic, limits and JIT compilation.

The other files run their tests of SQL in it too.
"""

import datetime
import decimal
import itertools
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from dated import make_panel, rising
from derived_models import describe, fit_every_kind, fit_on_schema
from edges import edge_rows
from sql_engines import ERRORS, Engine, assert_agrees, memorise
from tables import estimator, make_mixed, make_table

from stagewise import GradientBoostingRegressor
from stagewise.data.derived import Ratio, Sum, no_limits
from stagewise.data.schema import Schema
from stagewise.export.sql import DIALECTS, start_query

DIALECT = DIALECTS["postgresql"]
LARGEST = np.finfo(float).max
SIZES = [0, 5e-324, 1e-323, 1.5e-323, 2.0**-1022, 1e-200, 2.0**-52, 2.0**-51, 0.3, 0.5, 1, 2, 3]
SIZES += [1 - 2.0**-53, 1e200, 2.0**970, 2.0**1023, LARGEST / 3, LARGEST / 2, LARGEST, np.inf]
PAIRS = np.array([*itertools.product([*SIZES, *np.negative(SIZES)], repeat=2)])
ODD_SETTINGS = """
SET extra_float_digits = -12; SET standard_conforming_strings = off; SET backslash_quote = off;
SET TimeZone = 'Asia/Kolkata'; SET DateStyle = 'SQL, DMY'; SET IntervalStyle = sql_standard;
SET array_nulls = off; SET transform_null_equals = on; SET bytea_output = escape;
SET join_collapse_limit = 100
"""


@pytest.fixture
def engine():
    engine = Engine("postgresql")
    yield engine
    engine.connection.close()


def compute(engine, rows, expression):
    """Return an `expression` of `a` and `b`, which are the columns of `rows`."""
    engine.store(rows)
    query = start_query(DIALECT, "rows")
    query.add({"a": DIALECT.read_number("x0"), "b": DIALECT.read_number("x1")})
    return engine.run(query.finish([("found", expression)]))["found"].to_numpy(float)


@np.errstate(all="ignore")
def test_arithmetic_overflows_and_underflows_as_in_numpy(engine):
    a, b = PAIRS.T
    for expression, expected, is_allowed in (
        (DIALECT.subtract("a", "b"), a - b, a == a),
        (DIALECT.divide("a", "b"), a / b, b != 0),
        (DIALECT.multiply("a", "b"), a * b, (a >= 0) & (b >= 0)),
    ):
        found = compute(engine, PAIRS[is_allowed], expression)
        np.testing.assert_array_equal(found, expected[is_allowed])
    for first, second in (1, 1), (0.5, -0.3), (-3, 2), (1e-300, 1e300), (0, 5e-324):
        total = DIALECT.weighted_sum([first, second, 1], ["a", "b", "a"], [np.inf] * 3)
        np.testing.assert_array_equal(compute(engine, PAIRS, total), first * a + second * b + a)


def test_exponential_at_the_ends_of_its_range(engine):
    ends = [-745.1332191019412, 709.782712893384]
    x = np.ravel([end + np.spacing(end) * np.arange(-3, 4) for end in ends])
    with np.errstate(over="ignore"):
        expected = np.exp(x)
    np.testing.assert_allclose(compute(engine, np.c_[x, x], DIALECT.exp("a")), expected, rtol=1e-15)


def test_derived_inputs_without_limits(engine):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["a", "b"])
    common = *describe(X, "a", "b")[:2], no_limits(2)
    derived = Sum(*common, np.array([3, -0.2]), np.zeros(2)), Ratio(*common)
    model = fit_on_schema(Schema(2, ("a", "b"), {}, derived), X)
    engine.check(model, pd.DataFrame(PAIRS, columns=["a", "b"]))


def test_offsets_and_exposures_of_any_size(engine):
    X, y = make_table(60, 3)
    rows = PAIRS[(np.abs(PAIRS) <= 1e140).all(axis=1)]
    rows = np.c_[rows, np.resize([-800, -740, 0, 700], len(rows))]
    for loss in "log_loss", "exponential":
        model = estimator(3, n_estimators=1, loss=loss).fit(X, np.arange(60) % 3, offset=X)
        engine.store(rows)
        with np.errstate(over="ignore"):
            result = engine.predict(model, offset=["x0", "x1", "x2"])
            assert_agrees(result, model, rows, offset=rows)
    model = estimator(n_estimators=1, loss="poisson").fit(X, np.exp(y))
    engine.store(rows := rows[rows[:, 0] > 0])
    result = engine.predict(model, offset="x2", exposure="x0")["prediction"]
    with np.errstate(over="ignore"):
        expected = model.predict(rows, offset=rows[:, 2]) * rows[:, 0]
    np.testing.assert_allclose(result, expected, rtol=1e-14)


def test_no_setting_changes_a_prediction(engine):
    random, n_rows = np.random.default_rng(0), 200
    moments = pd.Series(random.integers(-(10**15), 2 * 10**15, n_rows).view("M8[us]"))
    X = pd.DataFrame(
        {
            "double": random.normal(size=n_rows) * 10.0 ** random.integers(-320, 300, n_rows),
            "real": (random.normal(size=n_rows) * 10.0 ** random.integers(-44, 30, n_rows)),
            "plain": moments,
            "zoned": moments.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris"),
            "day": moments.dt.date,
            "clock": moments.dt.time,
            "span": moments - moments[0],
            "a\\'%s": random.choice(["\\", "\\\\", "\\'", "\\n", "\n", "NULL"], n_rows),
        }
    ).astype({"real": np.float32})
    for name in X:
        model, rows = memorise(X[[name]])
        if name not in ("day", "clock"):
            rows = pd.concat([rows, edge_rows(model, rows)])
        engine.store(rows)
        engine.connection.execute(ODD_SETTINGS)
        query = model.to_sql("rows", "postgresql")
        engine.connection.execute(f"CREATE TABLE scored AS {query}; RESET extra_float_digits")
        assert_agrees(engine.run("TABLE scored"), model, rows)
        engine.connection.execute("DROP TABLE scored")


@pytest.mark.parametrize("kind", ["numeric", "text"])
def test_decimals_beyond_the_range_of_doubles(kind, engine):
    cells = ["1e400", "-1e400", "1e-400", "3e-324", "NaN", "Infinity", "-inf", "0." + "3" * 400]
    model, _ = memorise({"x": [-np.inf, -1e308, 0, 5e-324, 1 / 3, 0.34, 1e308, np.inf, np.nan]})
    engine.store(pd.DataFrame({"x": cells}))
    engine.connection.execute(f"ALTER TABLE rows ALTER x TYPE {kind} USING CAST(x AS {kind})")
    numbers = [float(decimal.Decimal(cell)) for cell in cells]
    assert_agrees(engine.predict(model), model, pd.DataFrame({"x": numbers}))


def test_a_month_has_thirty_days(engine):
    model, _ = memorise({"x": pd.to_timedelta([29, 30, 31, 359, 360, 361], "D")})
    engine.connection.execute("CREATE TABLE rows(x) AS VALUES (interval '1 month'), ('1 year')")
    assert_agrees(
        engine.predict(model), model, pd.DataFrame({"x": pd.to_timedelta([30, 360], "D")})
    )


@pytest.mark.parametrize(
    ("fitted", "given"),
    [
        ([1.0, 2.0], "CAST(1 AS money)"),
        ([1.0, 2.0], "ARRAY[1]"),
        ([1.0, 2.0], "text 'word'"),
        (["a", "b"], "current_date"),
        (np.array([1, 2], "M8[s]"), "timestamp 'infinity'"),
        (np.array([1, 2], "M8[s]"), "date '-infinity'"),
        ([datetime.time(1), datetime.time(2)], "timetz '01:00+02'"),
    ],
)
def test_other_types_and_infinite_dates_stop_the_query(fitted, given, engine):
    engine.connection.execute(f"CREATE VIEW rows AS SELECT {given} AS x")
    with pytest.raises(ERRORS, match="Column 'x' must hold"):
        engine.predict(memorise({"x": fitted})[0])


def test_constant_columns_do_not_stop_the_planner(engine):
    X = pd.DataFrame({"flag": [True, False] * 2, "word": [*"aabb"], "size": [0, 1e300, 2**60, 1]})
    model = fit_on_schema(memorise(X)[0].schema_, pd.concat([X] * 9), min_samples_leaf=1)
    query = model.to_sql("rows", "postgresql")
    given = "WITH rows AS (SELECT true AS flag, 'a' AS word, 0 AS size)"
    assert_agrees(engine.run(f"{given} {query}"), model, X[:1])


@pytest.mark.parametrize("most_nodes", [0, 10**6], ids=["arrays", "cases"])
def test_a_view_scores_only_the_rows_that_are_asked_for(most_nodes, engine, monkeypatch):
    monkeypatch.setattr("stagewise.export.sql.postgresql.trees.MOST_NODES_AS_CASES", most_nodes)
    model, _, rows = fit_every_kind()
    engine.store(rows.assign(id=rows.index, a=rows["a"].map(repr).mask(rows.index == 3, "word")))
    query = model.to_sql("rows", "postgresql", keep="id")
    engine.connection.execute(f"CREATE VIEW scored AS {query}")
    # A dump holds the view as the server prints it.
    [[printed]] = engine.run("SELECT pg_get_viewdef('scored')").to_numpy()
    engine.connection.execute(f"CREATE VIEW restored AS {printed}")
    for view in "scored", "restored":
        assert_agrees(engine.run(f"SELECT prediction FROM {view} WHERE id > 3"), model, rows[4:])


def test_trees_are_not_compiled_and_add_nothing_to_the_cost(engine):
    X, y = make_mixed(300)
    model = estimator(n_estimators=60, n_jobs=1).fit(X, y)
    engine.store(X)
    engine.connection.execute("SET jit_above_cost = 0")
    [few], [many] = (
        engine.run(f"EXPLAIN (FORMAT JSON) {model.to_sql('rows', 'postgresql', n_trees=n)}").iloc[
            0, 0
        ]
        for n in (30, 60)
    )
    assert few["Plan"]["Total Cost"] == many["Plan"]["Total Cost"] < few["Plan"]["Plan Rows"]
    assert few.get("JIT", {}).get("Functions") == many.get("JIT", {}).get("Functions")
    assert_agrees(engine.predict(model), model, X)


def test_drivers_find_no_parameter(engine):
    odd = ["%s", "100%", ":name", "a ? b", "$1", "%(x)s\\", "::"]
    X = pd.DataFrame({name: np.roll(odd, at) for at, name in enumerate(odd)})
    rows = pd.concat([X] * 9).assign(when=pd.date_range("2020", periods=63, freq="7h"))
    model = estimator(3, n_estimators=9, max_features=0.2, min_samples_leaf=1, n_jobs=1)
    model.fit(rows, np.resize(odd[:5], 63))
    engine.store(rows)
    query = model.to_sql("rows", "postgresql")
    assert not re.search(r"[%?]|:\w|\$\d", query)
    found = engine.connection.execute(f"{query} LIMIT %s", [63]).fetchall()
    assert_agrees(pd.DataFrame(found), model, rows)


def test_names_keep_their_case_and_63_bytes(engine):
    X, y = make_table(60, 3)
    long = "é" * 31
    model = estimator(n_estimators=9).fit(rows := pd.DataFrame(X, columns=["a", "A", long * 2]), y)
    engine.check(model, rows)
    for model, message in (
        (memorise({f"{long}é1": X[:, 0], f"{long}è2": X[:, 1]})[0], "cannot tell column"),
        (estimator(2).fit(X, np.where(y > 0, f"{long}1", f"{long}2")), "only 63 bytes"),
        (estimator(2).fit(X, np.array(["a\0b", "c"] * 30, object)), "holds a NUL"),
    ):
        with pytest.raises(ValueError, match=message):
            model.to_sql("rows", "postgresql")


def test_the_widest_table_and_a_sum_of_all_its_columns(engine):
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.integers(9, size=(40, 1600), dtype=np.int8)).add_prefix("x")
    total = Sum(*describe(X, *X), random.normal(size=1600), np.zeros(1600))
    model = fit_on_schema(Schema(1600, tuple(X), {}, (total,)), X, min_samples_leaf=5)
    forest, middle = model.forest_, np.median(X @ total.weights, keepdims=True)
    forest = replace(
        forest,
        thresholds=(*forest.thresholds[:1600], middle),
        column=np.where(forest.column < 0, -1, 1600),
        cut=forest.cut.clip(0, 1),
    )
    engine.check(model._adopt(replace(model._model, forest=forest)), X)
    with pytest.raises(ValueError, match="PostgreSQL allows 1,664"):
        model.to_sql("rows", "postgresql", keep=[f"key{at}" for at in range(1664)])


def test_a_forecast(engine):
    X, y = make_panel(rising, n_days=200, n_series=3)
    model = GradientBoostingRegressor(learning_rate=0.5, n_jobs=1).fit(X, y)
    later = X.assign(day=X["day"] + pd.Timedelta(days=150))
    assert model.predict(later).max() > model.predict(X).max()
    engine.check(model, later[::5])
