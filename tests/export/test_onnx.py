"""The ONNX export, in ONNX Runtime."""

import datetime
import decimal
import importlib
import json
import sys
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from derived_models import fit_every_kind, fit_few_levels, fit_ignoring_a_number, fit_many_inputs
from edges import edge_rows
from numpy.testing import assert_allclose, assert_array_equal
from onnx_sessions import assert_agrees, feed, list_inputs, open_session
from scipy import sparse
from tables import estimator, make_mixed, make_table
from tasks import LogCosh, every_task

import stagewise
from stagewise.data.calendar import ALL_PARTS, calendar_parts
from stagewise.data.derived import Lookup, Ratio, Sum, no_limits
from stagewise.data.source import open_source
from stagewise.export.onnx import calendar, graph, trees
from stagewise.export.onnx.inputs import FeatureWriter

SAVED = Path(__file__).parents[1] / "saved"


@pytest.fixture
def export(tmp_path):
    def export(model, **options):
        model.to_onnx(tmp_path / "model.onnx", **options)
        return open_session((tmp_path / "model.onnx").read_bytes())

    return export


def fit(X, y, n_classes=0, **params):
    return estimator(n_classes, n_jobs=1, **params).fit(X, y)


def fit_levels(levels):
    """Fit a model that tells the levels apart: all of a few, or most of many."""
    X = pd.DataFrame({"level": pd.Series(list(levels) * 120, dtype=object)})
    y = np.tile(np.arange(len(levels)), 120) * 1.0
    model = fit(X, y, categorical_features=["level"], n_estimators=3, max_depth=None)
    assert len(set(model.predict(X))) >= min(len(levels), 20)
    return model, X


@every_task
def test_every_task_agrees_on_the_edges_and_takes_no_rows(task, export):
    X, signal = make_mixed(1500)
    model = task.fit(X, signal / 2, n_jobs=1, max_depth=4)
    session, rows = export(model), edge_rows(model, X, repeats=3)
    assert_agrees(session, model, rows)
    some, none = (session.run(None, feed(session, part)) for part in (rows[:1], rows[:0]))
    assert [one.shape for one in none] == [(0, *one.shape[1:]) for one in some]


@pytest.mark.parametrize("n_classes", [0, 2, 4])
def test_the_default_model_agrees(n_classes, export):
    X, y = make_mixed(1500, n_classes)
    X[["a", "b"]] = make_table(1500, 2, missing=0.1)[0] + y[:, np.newaxis] / 3
    model = fit(X, y, n_classes, n_estimators="auto", learning_rate=0.3, cv=2)
    assert model.schema_.derived
    assert_agrees(export(model), model, edge_rows(model, X, repeats=2, most=60))


def test_rankers_and_survival_models_agree(export):
    X, y = make_table(missing=0.1)
    times, common = np.column_stack([np.exp(y), np.arange(300) % 4 > 0]), {"n_estimators": 5}
    for model in (
        stagewise.GradientBoostingRanker(**common).fit(X, y > 0, groups=np.arange(300) // 10),
        stagewise.GradientBoostingSurvival(loss="cox", **common).fit(X, times),
        stagewise.GradientBoostingSurvival(loss="aft", aft_distribution="extreme", **common).fit(
            X, times
        ),
    ):
        assert_agrees(export(model), model, edge_rows(model, X))


def test_limits_and_rounded_keys_agree(export):
    model, X, rows = fit_every_kind()
    assert_agrees(export(model), model, pd.concat([rows, edge_rows(model, X, repeats=3)]))


@pytest.mark.parametrize("make", [fit_few_levels, fit_many_inputs])
def test_single_levels_and_thousands_of_inputs_agree(make, export):
    model, X = make()
    assert_agrees(export(model), model, X)


def test_an_ignored_column_of_an_array_keeps_its_place(export):
    X = make_table()[0].astype(np.float32)
    model = fit_ignoring_a_number(X)
    assert_agrees(export(model), model, X)


def test_derived_inputs_are_the_same_bit_for_bit():
    random = np.random.default_rng(0)
    X = make_mixed(2000)[0]
    odd = [0.0, -0.0, np.inf, -np.inf, np.nan, 5e-324, 1e308, 1.0, 1 + 2**-52]
    X[["a", "b", "c"]] = random.normal(size=(2000, 3)) * 10.0 ** random.integers(9, size=(2000, 3))
    X.loc[:999, ["a", "b", "c"]] = random.choice(odd, (1000, 3))
    model = fit(X, make_mixed(2000)[1])._model
    numbers, pair_keys = np.array([-np.inf, 0.0, 5e-324, 1.0]), 2.0**26 * np.arange(10) + 3
    limits, weights = np.array([[-5, 1e3], [0, np.inf], [-1e6, 0], [-1, 1]]), [1, -1, 0.1, 0]
    derived = (
        Sum(np.array([7, 5, 6, 0]), np.ones(4), limits, np.array(weights), random.normal(size=4)),
        Ratio(np.array([5, 6]), np.ones(2), no_limits(2)),
        Lookup(np.array([5]), np.ones(1), no_limits(1), numbers, random.normal(size=(2, 5))),
        Lookup(np.array([1, 2]), np.ones(2), no_limits(2), pair_keys, random.normal(size=(2, 11))),
    )
    schema, first = replace(model.schema, derived=derived), len(model.forest.thresholds)
    forest = replace(model.forest, thresholds=model.forest.thresholds + (np.empty(0),) * 6)
    model, built = replace(model, schema=schema, forest=forest), graph.Graph()
    matrix, order = FeatureWriter(built, model).stack([*range(first, first + 6)])
    built.add_output("features", matrix, np.float64, [None, 6])
    session, table = open_session(built.to_file({"missing_text": ""})), schema.read(open_source(X))
    expected = np.column_stack([table.column(feature) for feature in order])
    assert_array_equal(session.run(None, feed(session, X))[0], expected)


@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "float16", "int64", "int32", "int8", "uint8", "uint64", "bool"]
)
def test_an_array_is_one_input_of_its_type(dtype, export, tmp_path):
    X, y = make_table(missing=0.1 * ("float" in dtype))
    X = X > 0 if dtype == "bool" else np.abs(4 * X).astype(dtype)
    fit(X, y, categorical_features=[1]).save(tmp_path / "model.json")
    model = stagewise.load(tmp_path / "model.json")
    session = export(model)
    assert list_inputs(session) == {
        "X": {"float64": "double", "float32": "float"}.get(dtype, dtype)
    }
    assert session.get_inputs()[0].shape == ["rows", 5]
    assert_agrees(session, model, X if dtype == "float16" else edge_rows(model, X, repeats=3))


def test_other_arrays(export):
    X, y = make_table()
    model = fit(sparse.csr_array((X * (X > 1)).astype(np.float32)), y)
    assert_agrees(export(model), model, X.astype(np.float32))
    masked = np.ma.array((4 * X).astype(int), mask=X > 1)
    model = fit(masked, y)
    assert_agrees(export(model), model, masked.astype(float).filled(np.nan))
    words = np.where(X > 0, "up", "down")
    model = fit(words, y)
    assert_agrees(export(model), model, words.astype(object))
    mixed = pd.DataFrame({"x0": X[:, 0], "x1": words[:, 4]})
    model = fit(mixed.to_numpy(), y)
    session = export(model)
    assert list_inputs(session) == {"x0": "double", "x1": "string"}
    assert_agrees(session, model, mixed)


@pytest.mark.parametrize("name", ["version3", "version3_default"])
def test_saved_models_of_every_version_agree(name, export):
    model, rows = stagewise.load(SAVED / f"{name}.json"), pd.read_csv(SAVED / f"{name}.csv")
    options = {"exposure": rows["exposure"].to_numpy()} if "exposure" in rows else {}
    assert_agrees(export(model), model, rows, **options)


def test_extreme_numbers_and_missing_against_the_rest(export):
    values = [-np.inf, -1e308, 0, 1e-49, 2e-49, 1, 1 + 2**-52, 1.7e308, np.inf, np.nan]
    X = np.array(values * 5)[:, np.newaxis]
    model = fit(X, np.where(np.isnan(X[:, 0]), 99, np.arange(50) % 10), max_bins=None)
    assert ((model.forest_.cut == 0) & (model.forest_.left > 0)).any()
    assert_agrees(export(model), model, edge_rows(model, X))


@pytest.mark.parametrize(
    ("dtype", "start"), [("Int64", 2**60), ("Int64", -(2**62)), ("UInt64", 2**63 - 6)]
)
def test_large_integers_stay_distinct(dtype, start, export):
    values = [start + step for step in range(13)]
    X, y = pd.DataFrame({"n": pd.array([*values, None] * 5, dtype)}), np.arange(70) % 14
    for table, targets in (X, y), (np.array(values, dtype.lower())[:, np.newaxis], y[:13]):
        for categorical in None, [0]:
            model = fit(table, targets, categorical_features=categorical)
            session = export(model)
            assert [*list_inputs(session).values()] == [dtype.lower()]
            assert_agrees(session, model, edge_rows(model, table))
            assert_agrees(session, model, table)


HOSTILE = [
    "",
    " ",
    "nan",
    "None",
    "NA",
    "<NA>",
    "é",
    "한글",
    "'\"\\",
    "a\nb",
    "a\0b",
    "a",
    "A",
    "1",
]


@pytest.mark.parametrize("n_more", [0, 25], ids=["few", "many"])
def test_hostile_levels(n_more, export):
    model, X = fit_levels([*HOSTILE, *(f"more {at}" for at in range(n_more)), None])
    session = export(model)
    assert session.get_modelmeta().custom_metadata_map["missing_text"] == "<NA>_"
    decomposed = [unicodedata.normalize("NFD", text) for text in HOSTILE]
    rows = pd.DataFrame({"level": [*X["level"][:60], *decomposed, "new", "a\0", "1.0"]})
    assert_agrees(session, model, rows)


def test_pythons_missing_values_pass_as_they_are(export):
    model, _ = fit_levels(["a", "b", None])
    texts = np.array([[""], [None], [np.nan], [pd.NA], ["new"]], object)
    found = export(model).run(None, {"level": texts})[0]
    assert_allclose(found, model.predict({"level": [None] * 4 + ["new"]}), rtol=1e-12)
    assert found[0] != found[-1]


@pytest.mark.parametrize(
    ("levels", "others", "kind"),
    [
        ([0, 1, 2.5, 0.1, np.inf, 1e300, None], [-0.0, 1 + 2**-52, -np.inf], "double"),
        ([False, True, None], [0, 1.0, 2], "double"),
        ([1, 2.5, "one", None], [1.0, 3, "two"], "string"),
    ],
)
def test_levels_that_are_not_text(levels, others, kind, export):
    model, _ = fit_levels(levels)
    session = export(model)
    assert list_inputs(session) == {"level": kind}
    assert_agrees(session, model, pd.DataFrame({"level": levels + others}, dtype=object))


def test_hostile_names(export):
    kept = ["x0", "3", "label", "probabilities", "offset", "block", "sums", "rows", "Cast_20"]
    kept += ['a "b"\n<$日本>', "X", " "]
    names = ["", 3, ("a", 1), *kept]
    X, y = make_table(n_columns=len(names), n_classes=2)
    X, offset = pd.DataFrame(X, columns=names).assign(block=["a", "b", "c"] * 100), y / 3
    model = estimator(2).fit(X, y, offset=offset)
    session, spelt = export(model), ["x0_", "3_", "('a', 1)", *kept]
    assert [*list_inputs(session)] == [*spelt, "offset_"]
    assert [one.name for one in session.get_outputs()] == ["label_", "probabilities_"]
    inputs = feed(session, X.set_axis(spelt, axis=1).assign(offset_=offset))
    assert_allclose(session.run(None, inputs)[1], model.predict_proba(X, offset=offset), rtol=1e-12)


def test_unused_columns_are_inputs_and_ignored_ones_are_not(export):
    X, y = make_mixed(300)
    X = X.assign(id=[f"row {row}" for row in range(300)], empty=np.nan, one=1.0).drop(
        columns="shop"
    )
    model = fit(X, y, n_estimators=1, max_depth=1)
    kinds = {"size": "double", "colour": "string", "member": "double", "visit": "int64"}
    session = export(model)
    assert list_inputs(session) == {**kinds, "one": "double"}
    assert_agrees(session, model, X)
    model = fit(X[["empty", "id"]], y)
    assert_agrees(export(model), model, X)


def test_dates_durations_and_times_of_day(export):
    X = make_mixed(1000)[0][["visit"]]
    X["local"] = X["visit"][::-1].to_numpy()
    X["local"] = X["local"].dt.tz_localize("UTC").dt.tz_convert("Australia/Lord_Howe")
    X["wait"] = X["visit"] - X["visit"].shift()
    y = X["local"].dt.hour % 5 + X["visit"].dt.month % 3 + X["local"].dt.day_of_week % 2
    model = fit(X, y + (X["wait"] > pd.Timedelta(0)), n_estimators=20)
    assert_agrees(export(model), model, pd.concat([X, edge_rows(model, X, repeats=3)]))
    clock = {"at": [datetime.time(hour, 0, 0, 1) for hour in range(24)]}
    model = fit(clock, np.arange(24.0))
    inputs = {"at": np.arange(24)[:, np.newaxis] * 3_600_000_000 + 1}
    assert_agrees(export(model), model, clock, inputs)


@pytest.mark.parametrize("zone", [None, "UTC", "UTC-03:30", "Australia/Lord_Howe", "Asia/Gaza"])
def test_calendar_parts_are_exact_in_any_year(zone):
    built = graph.Graph()
    minutes = calendar.count_minutes(built, built.add_input("at", np.int64, [None]), zone)
    for part in ALL_PARTS:
        built.add_output(part, calendar.find_part(built, minutes, part), np.int64, [None])
    random, day = np.random.default_rng(0), 86_400 * 10**6
    years = np.array(["1900", "1969", "2000", "2024", "2100", "2500", "9997"], "M8[us]")
    instants = (years.view(np.int64)[:, np.newaxis] + np.arange(-400, 24 * 366) * day // 24).ravel()
    instants = np.concatenate([instants, instants - 1, random.integers(-4e17, 4e17, 5000)])
    instants = instants.astype(np.float64)
    found = open_session(built.to_file({})).run(None, {"at": instants.astype(np.int64)})
    assert_array_equal(found, calendar_parts(instants, zone, ALL_PARTS))


def test_clocks_without_a_rule_are_refused(monkeypatch):
    monkeypatch.setattr(calendar, "find_offsets", lambda instants, zone: instants // 10**15)
    with pytest.raises(ValueError, match="'Europe/Oslo' follow no rule"):
        calendar.count_minutes(graph.Graph(), "at", "Europe/Oslo")


def test_offsets_and_exposures(export):
    X, y = make_table(n_classes=3)
    both = {"offset": X[:, 0] / 3, "exposure": np.exp(X[:, 2])}
    model = estimator(loss="poisson").fit(X, y, **both)
    assert_agrees(export(model), model, X, **both)
    model = estimator(3).fit(X, y, offset=X[:, :3])
    assert_agrees(export(model), model, X, offset=X[:, :3])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.array(["", "é\n"]), ["", "é\n"]),
        (np.array([False, True]), [False, True]),
        (np.array([3, 200], np.uint8), [3, 200]),
        (np.array([-1, 2**60 + 1], object), [-1, 2**60 + 1]),
        (np.array([2**63 + 1, 2**64 - 1], np.uint64), [2**63 + 1, 2**64 - 1]),
        (np.array([1, 2**64 - 1], np.uint64), [1, 2**64 - 1]),
        (np.array([-1, 2**70], object), ["-1", str(2**70)]),
        (np.array([-1.0, 1.0], np.float32), [-1.0, 1.0]),
        (np.array(["2020-01-01", "2021-01-01"], "M8[D]"), ["2020-01-01", "2021-01-01"]),
        (np.array([decimal.Decimal("0.1"), decimal.Decimal(2)]), ["0.1", "2"]),
    ],
)
def test_labels_of_any_type(labels, expected, export):
    session = export(fit([[0.0], [1.0]] * 5, np.tile(labels, 5), 2))
    found = session.run(["label"], {"X": np.array([[0.0], [1.0]])})[0].tolist()
    assert (found, [*map(type, found)]) == (expected, [*map(type, expected)])
    assert json.loads(session.get_modelmeta().custom_metadata_map["columns"]) == expected


@pytest.mark.parametrize("n_classes", [0, 3])
def test_any_number_of_rounds(n_classes, export):
    X, y = make_mixed(600, n_classes)
    model = fit(X, y, n_classes, n_estimators=40, learning_rate=0.9, cv=2)
    assert model.best_iteration_ < 40
    for n_trees in None, 0, 1, 40:
        assert_agrees(export(model, n_trees=n_trees), model, X, n_trees=n_trees)


def test_trees_of_one_leaf_and_lopsided_ones(export):
    X, y = make_table()
    for params in {"min_impurity_decrease": 0.02}, {"min_samples_leaf": 300}, {"max_leaf_nodes": 3}:
        model = fit(X, y, n_estimators=40, **params)
        assert np.diff(model.forest_.tree_starts).min() in (1, 5)
        assert_agrees(export(model), model, X)


@pytest.mark.parametrize("shares_trees", [False, True])
def test_groups_of_trees_and_blocks_of_rows(shares_trees, export, monkeypatch):
    monkeypatch.setattr(trees, "_GROUP_COLUMNS", 7)
    monkeypatch.setattr(trees, "_GROUP_NODES", 100)
    X, y = make_mixed(1000, 5)
    params = {"n_estimators": "auto", "learning_rate": 0.5, "cv": 2} if shares_trees else {}
    model = fit(X, y, 5, **params)
    assert model.forest_.shares_trees == shares_trees
    session = export(model)
    for n_rows in 1, 255, 256, 257, 1000:
        assert_agrees(session, model, X[:n_rows])


def test_thousands_of_trees_with_deep_splits_on_levels(export):
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.integers(28, size=(400, 4)).astype(str), columns=[*"abcd"])
    model = fit(X, random.normal(size=400), n_estimators=2000, learning_rate=0.001, subsample=0.3)
    assert np.count_nonzero(model.forest_.left_levels) > 30_000
    assert_agrees(export(model), model, X)


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        ([1, "1"], "'level' has both the number 1 and the text '1'"),
        ([-1, 2**70 + 1], "all the levels of column 'level'"),
        (["a", "\udc80"], r"UTF-8, which cannot spell '\\udc80'"),
    ],
)
def test_levels_that_onnx_cannot_hold_are_refused(levels, message, export):
    with pytest.raises(ValueError, match=message):
        export(fit_levels(levels)[0])


def test_a_link_in_python_is_refused(export):
    class Cubed(LogCosh):
        def inverse_link(self, raw):
            return raw**3

    with pytest.raises(ValueError, match="Python code"):
        export(fit(*make_table(), loss=Cubed()))


def test_a_file_above_the_limit_is_refused(tmp_path, monkeypatch):
    model, path = fit(*make_mixed(500)), tmp_path / "model.onnx"
    model.to_onnx(path)
    before = path.read_bytes()
    monkeypatch.setattr(graph, "MOST_BYTES", len(before))
    with pytest.raises(ValueError, match=r"2 GB.*n_trees"):
        model.to_onnx(path)
    assert path.read_bytes() == before


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "stagewise.export.onnx")
    with pytest.raises(ModuleNotFoundError, match=r'onnx extra. Run: pip install "onnx>=[\d.]+"$'):
        importlib.import_module("stagewise.export.onnx")
