"""The time between two dates, as an input and in the default model."""

import functools
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from derived_models import fit_on_schema
from numpy.testing import assert_array_equal
from shap_accuracy import brute_force
from tables import make_orders
from workflows import WORKFLOWS

from stagewise import GradientBoostingRegressor, load
from stagewise.auto.effort import EFFORTS, Effort
from stagewise.data.calendar import ALL_PARTS
from stagewise.data.columns import DateColumn
from stagewise.data.derived import Difference
from stagewise.data.schema import Schema
from stagewise.data.source import open_source
from stagewise.model.file import read_file, write_file
from stagewise.model.serialization import to_document

NAME, NOISE = "shipped - ordered", 0.3


@functools.cache
def fit_dates():
    """Return a model that splits a difference and every calendar part, its table and other rows."""
    X = make_orders(400)[0].assign(size=np.arange(400.0) % 7)
    X["ordered"] = X["ordered"].dt.tz_localize("UTC").dt.tz_convert("Europe/Paris")
    X["shipped"] = X["shipped"].dt.tz_localize("UTC")
    X.loc[::13, "shipped"], X.loc[::17, "ordered"] = pd.NaT, pd.NaT
    schema = Schema(3, tuple(X), {0: DateColumn("Europe/Paris", ALL_PARTS), 1: DateColumn("UTC")})
    difference = Difference.between(1, 0, schema.reader(open_source(X)))
    model = fit_on_schema(replace(schema, derived=(difference,)), X, n_estimators=40)
    assert model.forest_.gains(40).all()
    moved = [
        X[:60].assign(ordered=X["ordered"] + shift, shipped=X["shipped"] + shift)
        for shift in pd.to_timedelta([0, 9000, -20_000], "D")
    ]
    # A microsecond either side of each threshold.
    cuts = np.ceil(model.forest_.thresholds[-1]).astype(np.int64)
    waits = np.concatenate([cuts - 1, cuts, [0, -(10**15), 10**15]]).view("m8[us]")
    edges = X.iloc[[1] * len(waits)]
    edges = edges.assign(shipped=edges["ordered"].dt.tz_convert("UTC") + waits)
    return model, X, pd.concat([*moved, edges], ignore_index=True)


@pytest.fixture(scope="module")
def default():
    X, y = make_orders(3000, NOISE)
    return GradientBoostingRegressor(n_jobs=1).fit(X[:2000], y[:2000]), X, y


def list_differences(X, y, **params):
    model = GradientBoostingRegressor(n_jobs=1, cv=2, learning_rate=0.5, **params).fit(X, y)
    return [name for name in model.schema_.input_names() if re.fullmatch(r"\w+ - \w+", name)]


def test_a_difference_is_exact_and_never_clipped():
    model, _, rows = fit_dates()
    found = model.schema_.read(open_source(rows)).column(model.schema_.n_inputs - 1)
    assert_array_equal(found, (rows["shipped"] - rows["ordered"]) / pd.Timedelta(1, "us"))


@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_every_workflow(workflow, tmp_path):
    workflow(*fit_dates(), tmp_path)


def test_thresholds_print_as_durations_and_times_of_day():
    text = "\n".join(map(fit_dates()[0].tree_text, range(40)))
    assert re.search(rf"{NAME} < \d days, \d+:\d\d:\d\d", text)
    assert re.search(r"ordered \(minute of day\) < \d\d:\d\d ", text)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"columns": np.array([0, 2])}, "does not suit"),
        ({"limits": np.array([[0, 1.0], [0, 1]])}, "limits are wrong"),
        ({"quantiles": np.empty((2, 0))}, "not a valid model"),
        ({"quantiles": np.ones(3)}, "not a valid model"),
        ({"quantiles": np.full((2, 1), np.inf)}, "quantiles are wrong"),
    ],
)
def test_a_damaged_difference_is_refused(change, message, tmp_path):
    model = fit_dates()[0]
    schema = replace(model.schema_, derived=(replace(model.schema_.derived[0], **change),))
    model.save(path := tmp_path / "model.json")
    write_file(path, read_file(path)[0] | to_document(replace(model._model, schema=schema)))
    with pytest.raises(ValueError, match=message):
        load(path)


def test_the_default_model_learns_a_difference_for_later_rows(default):
    model, X, y = default
    assert np.std(y) > 3 * NOISE
    assert np.sqrt(np.mean((model.predict(X[2000:]) - y[2000:]) ** 2)) < 1.15 * NOISE
    assert min(model.relative_influence().values()) > 40


def test_shap_estimates_are_near_the_values_against_the_training_rows(default):
    model, X, _ = default
    expected = brute_force(model, X[::150], X[:2000:4])
    assert np.abs(model.shap_values(X[::150]) - expected).sum() < 0.15 * np.abs(expected).sum()


def test_a_difference_is_found_among_many_dates_and_numbers():
    (X, y), random = make_orders(1000), np.random.default_rng(1)
    for at in range(5):
        X.insert(0, f"date{at}", random.permutation(X["ordered"].to_numpy()))
        X[f"x{at}"] = random.normal(size=1000)
    assert NAME in list_differences(X, y)


@pytest.mark.parametrize("preset", EFFORTS["high"].presets, ids=lambda preset: preset.name)
def test_every_preset_but_the_plain_ones_splits_a_difference(preset, monkeypatch):
    monkeypatch.setitem(EFFORTS, "medium", Effort((preset,)))
    assert list_differences(*make_orders(300)) == [NAME] * ("plain" not in preset.name)


def test_dates_without_gain_are_subtracted():
    X, y = make_orders(300)
    # Only the difference has a split that gains this much.
    plain = GradientBoostingRegressor(n_estimators=5, min_impurity_decrease=0.2).fit(X, y)
    assert not plain.feature_importances_.any()
    assert list_differences(X, y, min_impurity_decrease=0.2) == [NAME]


@pytest.mark.parametrize(
    "params",
    [
        {"derived_inputs": False},
        {"monotonic_cst": {"shipped": 1}},
        {"interaction_cst": "no_interactions"},
        {"max_depth": 1},
    ],
)
def test_no_difference_where_it_is_forbidden(params):
    assert not list_differences(*make_orders(300), **params)


def test_no_difference_that_is_constant_or_always_missing():
    X, y = make_orders(300)
    assert not list_differences(X.assign(shipped=X["ordered"] + pd.Timedelta(2, "D")), y)
    X.loc[::2, "shipped"], X.loc[1::2, "ordered"] = pd.NaT, pd.NaT
    assert not list_differences(X, y)
