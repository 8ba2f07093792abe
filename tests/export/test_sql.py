"""Exported queries give what `predict` does, in the real engines."""

import contextlib
import datetime
import decimal
import functools
import math
import unicodedata
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from derived_models import (
    fit_every_kind,
    fit_few_levels,
    fit_ignoring_a_number,
    fit_many_inputs,
    fit_on_schema,
)
from edges import edge_rows
from sql_engines import ERRORS, Engine, assert_agrees, memorise, quote
from tables import estimator, make_mixed, make_table
from tasks import TASKS, Counts, every_task

import stagewise
from stagewise.data.calendar import ALL_PARTS
from stagewise.data.columns import DateColumn
from stagewise.data.derived import Lookup, Ratio, Sum
from stagewise.data.schema import Schema
from stagewise.export.sql import DIALECTS, start_query
from stagewise.export.sql.duckdb import spell_list
from stagewise.export.sql.postgresql.syntax import spell_array

HOSTILE = ['a"b', "it's", "x; DROP TABLE rows; --", "/* c", "line\r\nend", "名前", "a\\", "$1 ? %s"]
typed_dialects = pytest.mark.parametrize("dialect", ["duckdb", "postgresql"])


@pytest.fixture(scope="module")
def engines():
    """Give each dialect's engine, which starts when it is first asked for."""
    with contextlib.ExitStack() as stack:

        class Engines(dict):
            def __missing__(self, dialect):
                self[dialect] = Engine(dialect)
                stack.callback(self[dialect].connection.close)
                return self[dialect]

        yield Engines()


@pytest.fixture(params=DIALECTS)
def engine(request, engines):
    return engines[request.param]


@pytest.fixture(params=[*DIALECTS, "arrays"])
def tree_engine(request, engines, monkeypatch):
    """Also give PostgreSQL with small forests in the form of large ones."""
    if request.param == "arrays":
        monkeypatch.setattr("stagewise.export.sql.postgresql.trees.MOST_NODES_AS_CASES", 0)
    return engines[request.param.replace("arrays", "postgresql")]


def fit(X, y, n_classes=0, **params):
    return estimator(n_classes, **{"n_jobs": 1, "max_depth": 3, **params}).fit(X, y)


def with_forest(model, **changes):
    return model._adopt(replace(model._model, forest=replace(model.forest_, **changes)))


@functools.cache
def fit_task(task):
    X, signal = make_table(120, 3, missing=0.1)
    model = task.fit(X, signal, n_estimators=3, max_depth=2, n_jobs=1)
    return model, edge_rows(model, X)


@every_task
def test_every_loss_and_form_of_target(task, tree_engine):
    tree_engine.check(*fit_task(task))


@pytest.mark.parametrize("n_trees", [0, 2])
@pytest.mark.parametrize("task", [TASKS[0], TASKS[5], TASKS[14]], ids=str)
def test_first_rounds(task, n_trees, engine):
    engine.check(*fit_task(task), n_trees=n_trees)


@pytest.mark.parametrize("loss", ["cox", "aft", "ndcg"])
def test_survival_and_ranking(loss, engine):
    X, y = make_table(120, 3)
    if loss == "ndcg":
        model = stagewise.GradientBoostingRanker(n_estimators=3, max_depth=2, n_jobs=1)
        model.fit(X, np.digitize(y, [0, 1]), groups=np.arange(120) // 10)
    else:
        noise = {"aft_distribution": "extreme"} if loss == "aft" else {}
        model = stagewise.GradientBoostingSurvival(loss=loss, n_estimators=3, n_jobs=1, **noise)
        model.set_params(max_depth=2).fit(X, np.column_stack([np.exp(y), X[:, 0] < 1]))
    engine.check(model, edge_rows(model, X))
    with pytest.raises(ValueError, match="needs a regressor with a log link"):
        model.to_sql("rows", engine.dialect, exposure="x0")


@functools.cache
def fit_default(n_classes):
    X, y = make_mixed(900)
    random = np.random.default_rng(1)
    X["above"], X["below"] = random.uniform(1, 9, (2, len(X)))
    X["code"] = random.integers(34, size=len(X)) / 10
    X["kind"] = random.choice([*"uvwxyz"], len(X))
    pair = pd.factorize(X["colour"].fillna("") + X["kind"])[0]
    y = y + 3 * (X["above"] > X["below"]) + 2 * np.sin(X["code"] * 990) + 2 * np.sin(pair * 5)
    X.loc[::9, "above"] = np.nan
    y = pd.qcut(y, n_classes, labels=False) if n_classes else y
    params = {"n_estimators": "auto", "learning_rate": 0.7, "cv": 2, "n_iter_no_change": 2}
    lenient = {"SIGNIFICANT": -math.inf, "_ROWS_PER_VALUE": 1}  # So few rows earn no lookups.
    with mock.patch.multiple("stagewise.auto.features", **lenient):
        model = fit(X, y, n_classes, **params)
    return model, edge_rows(model, X, most=12)


@pytest.mark.parametrize("n_classes", [0, 3])
def test_default_model_with_every_kind_of_derived_input(n_classes, tree_engine):
    model, rows = fit_default(n_classes)
    schema, gains = model.schema_, model.forest_.gains(model.best_iteration_)
    owners = [one for one in schema.derived for _ in range(one.n_inputs)]
    used = [one for one, gain in zip(owners, gains[-len(owners) :], strict=True) if gain]
    kinds = {(type(one), len(one.columns)) for one in used}
    assert kinds >= {(Sum, 2), (Ratio, 2), (Lookup, 1), (Lookup, 2)}
    tree_engine.check(model, rows)


def test_limits_and_rounded_keys(engine):
    model, X, rows = fit_every_kind()
    engine.check(model, pd.concat([rows, edge_rows(model, X, repeats=3)]))


def test_a_default_model_of_format_3(engine):
    saved = Path(__file__).parents[1] / "saved" / "version3_default.json"
    engine.check(stagewise.load(saved), pd.read_csv(saved.with_suffix(".csv")))


def test_single_levels_and_ignored_numbers(tree_engine):
    tree_engine.check(*fit_few_levels())
    tree_engine.check(fit_ignoring_a_number(X := make_table()[0]), X)


@pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])
def test_more_statistics_than_the_engine_has_columns(dialect, engines):
    model, X = fit_many_inputs()
    assert np.count_nonzero(model.forest_.gains(model.n_estimators_)) > 2000
    engines[dialect].check(model, X)


def test_ratios_and_sums_of_zeros_and_infinities(engine):
    model, rows = fit_default(0)
    special = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e308, 5e-324]
    rows = rows[: len(special) ** 2].copy()
    rows["above"], rows["below"] = np.repeat(special, len(special)), special * len(special)
    engine.check(model, rows)
    engine.check(model, rows.assign(above=np.arange(len(rows)) % 9, below=np.arange(len(rows)) % 7))


def test_literals_are_read_back_exactly(engine):
    random, dialect = np.random.default_rng(0), DIALECTS[engine.dialect]
    anything = random.integers(2**64, size=600, dtype=np.uint64).view(np.float64)
    usual = random.normal(size=600) * 10.0 ** random.integers(-9, 9, 600)
    special = [0.1, 2.5, 1e22, 1e23, 5e-324, 2.0**-1022, 1.7976931348623157e308, 2.0**63, 0.0]
    values = [*anything[np.isfinite(anything)].tolist(), *usual.tolist(), *special]
    spelt = [(dialect.number(value), value) for value in [*values, math.inf, -math.inf]]
    if engine.dialect == "sqlite":
        spelt += [(dialect.leaf(value), value) for value in values]
    else:
        spell = spell_list if engine.dialect == "duckdb" else spell_array
        spelt.append((spell(np.array(values)), values))
    for text, value in spelt:
        assert engine.connection.execute(f"SELECT {text}").fetchone() == (value,)


def test_exponential_spans_all_doubles(engine):
    engine.store(x := np.r_[np.linspace(-760, 720, 2001), 0, 1e-20, 1e300, -1e300][:, np.newaxis])
    query = start_query(dialect := DIALECTS[engine.dialect], "rows")
    query.add({"x": dialect.read_number("x0")})
    found = engine.run(query.finish([("exp", dialect.exp("x"))]))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(found, np.exp(x), rtol=5e-16, atol=1e-323)


NUMBERS = {
    "float32": np.random.default_rng(0).normal(size=20).astype(np.float32),
    "neighbours": 1 + np.arange(20) * 2.0**-52,
    "extremes": [-np.inf, -1e308, -5e-324, 0, 5e-324, 1e-49, 2e-49, 1e308, np.inf, np.nan],
    "int8": np.arange(-128, 128, 15).astype(np.int8),
    "large": pd.array([None, *range(2**60, 2**60 + 9), -(2**63), 2**63 - 1], "Int64"),
    "flags": pd.array([True, False, None], "boolean"),
}


@pytest.mark.parametrize("kind", NUMBERS)
def test_numbers_keep_their_precision(kind, engine):
    model, X = memorise({"x": NUMBERS[kind]})
    engine.check(model, pd.concat([X, edge_rows(model, X)]))


def test_large_integer_thresholds_meet_floats(engine):
    model, _ = memorise({"x": [2**60 - 1, 2**60, 2**60 + 1, 0, 1, -1]})
    values = [2.0**60, 2.0**60 + 256, 0.5, -0.5, 1, np.inf, -np.inf, 1e300, np.nan]
    engine.check(model, pd.DataFrame({"x": values}))


@typed_dialects
def test_unsigned_integers_and_decimals(dialect, engines):
    model, X = memorise({"x": np.arange(2**64 - 9, 2**64 - 1, dtype=np.uint64)})
    engines[dialect].check(model, X)
    with pytest.raises(ValueError, match=r"SQLite's end at 2\*\*63"):
        model.to_sql("rows", "sqlite")
    steps = [decimal.Decimal(f"0.7{step * 37:019d}") for step in range(300)]
    engines[dialect].check(*memorise({"x": steps}))


LEVELS = {
    "hostile": [
        *HOSTILE,
        "",
        " ",
        "a",
        "A",
        "a ",
        "nan",
        "a\0b",
        "a\0c",
        "é\0d",
        "é\0e",
        "한",
        None,
    ],
    "numbers": [1, 2.5, -0.1, 0, 1e300, np.inf, None],
    "large": [2**60, 2**60 + 1, 1],
    "flags": [True, False],
}


@pytest.mark.parametrize("is_many", [False, True])
@pytest.mark.parametrize("kind", LEVELS)
def test_levels_match_by_value(kind, is_many, engine):
    more = {"hostile": map(str, range(40)), "flags": []}.get(kind, range(200, 240))
    levels = pd.Series([*LEVELS[kind], *(more if is_many else [])])
    X = pd.DataFrame({"x": levels.repeat(12)})
    y = np.repeat(np.random.default_rng(0).normal(size=len(levels)), 12)
    model = fit(X, y, categorical_features=["x"], n_estimators=2, max_depth=8, min_samples_leaf=1)
    assert (0 in model.schema_.target_encoded) == (len(levels) > 30)
    rows = engine.storable(pd.concat([X[::12], edge_rows(model, X)])).copy()
    engine.check(model, rows)
    if kind == "hostile":
        rows["x"] = rows["x"].map(lambda one: unicodedata.normalize("NFD", one), "ignore")
    engine.check(model, rows.astype(float) + 0.5 if kind == "large" else rows)


POSTGRESQL_TYPES = """
CREATE COLLATION nocase (provider = icu, locale = 'und-u-ks-level1', deterministic = false);
CREATE TYPE letters AS ENUM ('b ', 'b', 'a', 'A');
CREATE DOMAIN label AS text COLLATE "tr-x-icu";
CREATE DOMAIN amount AS smallint
"""


def test_declared_types_and_collations_change_nothing(engine):
    X = pd.DataFrame(
        {"few": ["a", "A", "b", "b "] * 80, "many": [*HOSTILE, *"aAbBcCdDeEfFgGhHiIjJkKlL"] * 10}
    )
    X["number"] = np.arange(len(X)) % 13
    model = fit(X, X.map(lambda one: np.sin(sum(str(one).encode()))).sum(axis=1), max_depth=4)
    engine.store(X, "plain")
    declared = ["few TEXT COLLATE NOCASE, many TEXT COLLATE NOCASE, number TEXT"]
    if engine.dialect == "duckdb":
        declared.append("few ENUM('b ', 'b', 'a', 'A'), many TEXT, number DECIMAL(4, 1)")
    elif engine.dialect == "postgresql":
        engine.connection.execute(POSTGRESQL_TYPES)
        declared = [
            "few text COLLATE nocase, many varchar(99) COLLATE nocase, number text COLLATE nocase",
            "few letters, many char(30), number numeric(4, 1)",
            "few label, many name, number amount",
        ]
    else:
        declared.append("few COLLATE RTRIM, many NUMERIC, number REAL")
    for columns in declared:
        engine.connection.execute("DROP TABLE IF EXISTS rows")
        engine.connection.execute(f"CREATE TABLE rows ({columns})")
        few = "CAST(few AS letters)" if "letters" in columns else "few"
        engine.connection.execute(f"INSERT INTO rows SELECT {few}, many, number FROM plain")
        assert_agrees(engine.predict(model), model, X)


def test_thousands_of_levels_keep_the_order_of_rows(engine):
    random, levels = np.random.default_rng(0), np.char.add("é", np.arange(22_000).astype(str))
    model = fit({"x": np.tile(levels[:20_000], 3)}, np.tile(random.normal(size=20_000), 3))
    assert len(model.schema_.column(0).levels) == 20_000
    engine.store(rows := pd.DataFrame({"x": random.choice(levels, 5000)}))
    query = model.to_sql("rows", engine.dialect)
    if engine.dialect == "sqlite":
        assert "USING AUTOMATIC" in "".join(engine.run(f"EXPLAIN QUERY PLAN {query}")["detail"])
    assert_agrees(engine.run(query), model, rows)


@pytest.mark.parametrize("zone", [None, "UTC", "America/St_Johns", "+05:45"])
def test_dates_and_their_calendar_parts(zone, engine):
    random = np.random.default_rng(0)
    times = pd.Series(random.integers(-(10**15), 2 * 10**15, 600).view("M8[us]"))
    around = pd.Series(pd.date_range("2021-03-14", "2021-03-15", freq="10min", unit="us"))
    X, more = (
        pd.DataFrame({"x": stamps.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else stamps})
        for stamps in (times, pd.concat([around, around - pd.Timedelta(1, "us")]))
    )
    parts = X["x"].dt
    y = parts.hour % 2 + parts.day_of_week % 2 + parts.month % 2 + parts.year / 30
    model = fit(X, y, n_estimators=12)
    assert model.forest_.gains(12).all()
    engine.check(model, pd.concat([X, more, edge_rows(model, X)]))
    if zone == "America/St_Johns":
        for wrong, message in (
            (X["x"].dt.tz_localize(None), "must hold"),
            (X["x"] + pd.Timedelta(days=60_000), "outside the years"),
        ):
            engine.store(wrong.to_frame())
            with pytest.raises(ERRORS, match=message):
                engine.predict(model)


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_every_calendar_part(zone, engine):
    days = pd.to_datetime(["1900-03-01", "1968-03-01", "1970-01-01", "2001-01-01", "2024-03-10"])
    steps = np.arange(-100, 100) * np.timedelta64(1800, "s")
    near = (days.to_numpy("M8[us]")[:, np.newaxis] + steps).ravel()
    spread = np.random.default_rng(0).integers(-(10**15), 2 * 10**15, 600).view("M8[us]")
    stamps = pd.Series(np.concatenate([near, near - np.timedelta64(1, "us"), spread]))
    X = pd.DataFrame({"x": stamps.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else stamps})
    model = fit_on_schema(Schema(1, ("x",), {0: DateColumn(zone, ALL_PARTS)}), X, n_estimators=40)
    assert model.forest_.gains(40).all()
    engine.check(model, X.mask(X.index.to_frame().to_numpy() % 50 == 0))


@pytest.mark.parametrize(
    "values",
    [
        [datetime.date(year, 1 + year % 12, 28) for year in (1, 1582, 1969, 1970, 2024, 9999)],
        [datetime.time(7, 0, 0, step) for step in (0, 1, 2, 499, 500, 999_999)],
        np.array([-1001, -1000, -999, -1, 0, 1, 999, 1000, 1999], "M8[ns]"),
    ],
    ids=["days", "times", "nanoseconds"],
)
def test_other_kinds_of_time(values, engine):
    engine.check(*memorise({"x": values}))


@typed_dialects
def test_durations(dialect, engines):
    model, X = memorise({"x": pd.to_timedelta([-1, 0, 1, 2, 10**11, 10**13, None], "us")})
    engines[dialect].check(model, edge_rows(model, X))
    with pytest.raises(ValueError, match="'x' holds durations"):
        model.to_sql("rows", "sqlite")


@pytest.mark.parametrize(
    ("fitted", "given"),
    [
        ([1.0, 2.0], "word"),
        ([1.0, 2.0], ""),
        (["1", "2"], 1),
        (pd.Categorical([1, 2]), "1"),
        (np.array([1, 2], "M8[s]"), 1),
        (np.array([1, 2], "M8[s]"), "now"),
    ],
)
def test_values_of_another_kind_stop_the_query(fitted, given, engine):
    model, _ = memorise({"amount": fitted})
    engine.store(pd.DataFrame({"amount": [given]}))
    with pytest.raises(ERRORS, match="amount"):
        engine.predict(model)
    engine.check(model, pd.DataFrame({"amount": [None]}))


def test_absent_column_stops_the_query(engine):
    model, X = memorise({"amount": ["a", "b"]})
    engine.store(X.add_prefix("other"))
    with pytest.raises(ERRORS, match="amount"):
        engine.predict(model)


@pytest.mark.parametrize(
    ("table", "spelt"),
    [
        ("step1", "step1"),
        ("main.source", "source"),
        ('main."a.""b"', '"a.""b"'),
        (hostile := "\"t'; --\n/*", quote(hostile)),
    ],
)
def test_hostile_names_stay_names(table, spelt, engine):
    names = [*HOSTILE, "c0", "score0", "place", "prediction", "source", "select", "part", 7]
    X = pd.DataFrame(np.random.default_rng(0).integers(2, size=(300, len(names))), columns=names)
    odd = "a\1b" if engine.dialect == "postgresql" else "a\0b"
    labels = np.array(["it's", odd, '"; --\n'], object)[np.digitize(X.sum(axis=1), [7, 9])]
    model = fit(X, labels, 3, max_depth=2)
    engine.store(X, spelt)
    result = engine.predict(model, table.replace("main", engine.schema), keep=[*HOSTILE, "place"])
    titles = [
        'probability_"; --\n',
        f"probability_{odd}".replace("\0", "\\x00"),
        "probability_it's",
        "prediction",
    ]
    assert list(result) == [*HOSTILE, "place", *titles]
    np.testing.assert_array_equal(result[[*HOSTILE, "place"]], X[[*HOSTILE, "place"]])
    assert_agrees(result[titles], model, X)


@pytest.mark.parametrize("classes", [[False, True], [-1, 1], [0.0, 2.0, 5.0], ["a", "A", "é"]])
def test_classes_come_back_as_given(classes, engine):
    X, y = make_table(60, 2, len(classes))
    engine.check(fit(X, np.array(classes)[y], 2, n_estimators=2), X)


def test_ties_go_to_the_first_class(engine):
    for n_classes in 2, 3:
        X = np.zeros((6, 1))
        engine.check(fit(X, np.arange(6) % n_classes, n_classes), X, n_trees=0)


def test_trees_without_splits_and_tables_without_rows(tree_engine):
    X = np.zeros((6, 1))
    for model in fit(X, np.arange(6)), fit(X, np.arange(6) % 3, 3):
        tree_engine.check(model, X)
        tree_engine.store(X[:0])
        assert tree_engine.predict(model).empty


def test_more_classes_than_a_function_has_arguments(engine):
    X = np.arange(390.0)[:, np.newaxis]
    engine.check(fit(X, np.arange(390) // 3, 130, n_estimators=1, max_depth=1), X[::20])


def test_offsets_and_exposures(engine):
    X, y = make_table(100, 3)
    known = {"offset": X[:, 1] / 9, "exposure": np.exp(X[:, 2])}
    rows = pd.DataFrame(X).add_prefix("x").assign(**known)
    model = estimator(loss="poisson", n_estimators=2).fit(X, np.exp(y), **known)
    engine.store(rows)
    result = engine.predict(model, offset="offset", exposure="exposure")
    assert_agrees(result, model, X, **known)
    with pytest.raises(ValueError, match="fitted with an exposure"):
        engine.predict(model, offset="offset")
    for wrong in {"offset": np.nan}, {"offset": np.inf}, {"exposure": 0}:
        engine.store(rows.assign(**wrong))
        with pytest.raises(ERRORS, match="must hold"):
            engine.predict(model, offset="offset", exposure="exposure")


def test_an_offset_for_each_class_may_be_huge(tree_engine):
    X, y = make_table(100, 3, 3)
    for loss in "log_loss", "exponential":
        model = estimator(3, n_estimators=2, max_depth=2, loss=loss).fit(X, y, offset=X / 9)
        tree_engine.store(rows := X * 10.0 ** (np.arange(100) % 5)[:, np.newaxis])
        assert_agrees(
            tree_engine.predict(model, offset=["x0", "x1", "x2"]), model, rows, offset=rows
        )
    with pytest.raises(ValueError, match="each of the model's 3 raw scores"):
        tree_engine.predict(model, offset="x0")


def make_tree(n_leaves, split):
    """Return a model whose one tree tells whole numbers apart, with ranges parted by `split`."""
    model, _ = memorise({"x": [0.0, 1.0]})
    ranges, left, cut = [(0, n_leaves)], [], []
    for low, high in ranges:
        middle = split(low, high) if high - low > 1 else 0
        left.append(len(ranges) if middle else 0)
        cut.append(middle)
        ranges += [(low, middle), (middle, high)] if middle else []
    left, count = np.array(left, np.int32), len(left)
    return with_forest(
        model,
        thresholds=(np.arange(1.0, n_leaves),),
        tree_starts=np.array([0, count]),
        left=left,
        column=np.where(left > 0, 0, -1).astype(np.int32),
        cut=np.array(cut, np.int32),
        missing_left=np.arange(count) % 3 == 0,
        left_levels=np.zeros(count, np.uint32),
        value=np.sin(np.arange(count)),
        gain=np.ones(count),
    )


@pytest.mark.parametrize(
    "split",
    [
        lambda low, high: (low + high) // 2,
        lambda low, high: low + 1 if (high - low) % 2 else high - 1,
    ],
    ids=["full", "zigzag"],
)
def test_deep_trees(split, tree_engine):
    tree_engine.check(make_tree(1100, split), pd.DataFrame({"x": [*range(1100), np.nan]}))


def test_thousands_of_trees(engine):
    X, y = make_table(60, 2)
    engine.check(fit(X, y, n_estimators=4100, max_depth=1), X)


def test_more_lookups_than_sqlite_can_join(engine):
    codes = np.random.default_rng(0).permuted(np.tile(np.arange(3400) % 32, (76, 1)), axis=1).T
    model = fit(
        codes,
        np.sin(codes).sum(axis=1),
        categorical_features=list(range(76)),
        n_estimators=30,
        max_features=0.05,
    )
    assert model.to_sql("rows", "sqlite").count("JOIN") > 64
    engine.check(model, codes[:50])


def test_what_sql_cannot_express_is_refused():
    class Squares(Counts):
        def inverse_link(self, raw):
            return raw**2

    X, y = make_table(60, 2)
    mixed, _ = memorise({"x": pd.Series([1, "a"], dtype=object)}, categorical_features=["x"])
    for model, message in (
        (fit(X, np.exp(y), loss=Squares()), "inverse_link is Python code"),
        (fit(pd.DataFrame(X, columns=["a", "A"]), y), "cannot tell column 'a' from 'A'"),
        (fit(pd.DataFrame(X, columns=["a\0", "b"]), y), "cannot spell the name"),
        (fit(pd.DataFrame(X, columns=["", "b"]), y), "cannot spell the name"),
        (fit(X, (y > 0).astype(int).astype("M8[D]"), 2), "classes that are text"),
        (mixed, "mix numbers and text"),
    ):
        with pytest.raises(ValueError, match=message):
            model.to_sql("rows")


def test_sqlite_holds_mixed_levels_but_only_so_many_columns(engines):
    model, X = memorise(
        {"x": pd.Series([1, "1", "a", 2.5], dtype=object)}, categorical_features=["x"]
    )
    engines["sqlite"].check(model, X)
    with pytest.raises(ValueError, match="SQLite allows 2,000"):
        model.to_sql("rows", "sqlite", keep=[f"key{at}" for at in range(2000)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dialect": "sqlite3"}, "Did you mean 'sqlite'"),
        ({"table": ""}, "table must be a name"),
        ({"table": "a..b"}, "table must be a name"),
        ({"table": None}, "table must be the name"),
        ({"keep": "Prediction"}, "cannot tell column 'Prediction'"),
        ({"offset": np.zeros(3)}, "offset must name columns"),
        ({"exposure": "x"}, "log link"),
        ({"n_trees": 2}, "n_trees must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        memorise({"x": [1, 2]})[0].to_sql(**{"table": "rows", **arguments})


def test_command_writes_or_prints_the_query(run, engine):
    X, y = make_mixed(200, 2)
    (model := fit(X, y, 2)).save("model.json")
    command = f"export model.json --to sql --table rows --dialect {engine.dialect} --n-trees 3"
    status, printed, _ = run(f"{command} --id shop")
    assert run(f"{command} --keep shop --out model.sql") == (0, "", "")
    assert (status, printed) == (0, Path("model.sql").read_text(encoding="utf-8"))
    engine.store(X)
    result = engine.run(printed)
    assert result.pop("shop").tolist() == X["shop"].tolist()
    assert_agrees(result, model, X, n_trees=3)
