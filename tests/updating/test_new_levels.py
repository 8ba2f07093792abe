"""An update takes in new levels, columns and words, and the result is one model."""

import copy

import numpy as np
import pandas as pd
import pytest
from dated import rmse
from numpy.testing import assert_allclose, assert_array_equal
from onnx_sessions import assert_agrees, open_session
from shops import NOISE, QUICK, make_sales
from sql_engines import Engine
from texts import make_messages

import stagewise
from stagewise import GradientBoostingRegressor
from stagewise.estimators.arguments import FitArguments
from stagewise.updating.merging import BaseModel


def fit(X, y, **params):
    return GradientBoostingRegressor(**{"n_estimators": 20, "max_depth": 3} | QUICK | params).fit(
        X, y
    )


def assert_is_one_model(model, X, folder, exports=True):
    model.save(folder / "model.json")
    predictions = model.predict(X)
    assert_array_equal(stagewise.load(folder / "model.json").predict(X), predictions)
    assert_array_equal(model.predict(X[-1:]), predictions[-1:])
    shap_values = np.asarray(model.shap_values(X[:10]))
    assert_allclose(shap_values.sum(axis=1) + model.expected_value_, predictions[:10])
    if exports:
        model.to_onnx(folder / "model.onnx")
        assert_agrees(open_session((folder / "model.onnx").read_bytes()), model, X)
        Engine("sqlite").check(model, X)


@pytest.mark.parametrize(
    ("n_old", "n_new"), [(8, 14), (25, 50), (40, 70)], ids=["sets", "beyond sets", "encoded"]
)
def test_new_levels_are_learnt_and_old_ones_read_as_before(n_old, n_new, tmp_path):
    model = fit(*make_sales(1200, 0, range(n_old)))
    test, truth = make_sales(300, 2, range(n_new))
    X = pd.concat([test, test[:2].assign(shop=[None, "never seen"])])
    before = model.predict(X)
    rows, y = make_sales(1200, 1, range(n_new))
    rows.loc[0, "shop"] = "only once"
    assert model.update(rows, y).last_update_.new_levels == {"shop": n_new - n_old}
    assert rmse(model, test, truth) < 1.7 * NOISE
    assert_array_equal(model.predict(X, n_trees=20), before)
    assert_is_one_model(model, X, tmp_path)


@pytest.mark.parametrize("shops", [[9], [9, 10, 11], [2]])
def test_rows_of_a_few_levels_leave_the_others_alone(shops):
    model, (X, y) = fit(*make_sales(500, 0)), make_sales(300, 1, shops)
    others = make_sales(100, 2, [0, 1, 7])[0]
    before = model.predict(others)
    assert rmse(model.update(X, y + 5), X, y + 5) < 1.5 * NOISE
    assert_array_equal(model.predict(others), before)


def test_pairs_of_levels_and_intervals_are_restated(tmp_path):
    def make(n_rows, seed, n_shops, n_items):
        random, effects = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(60, 6))
        shop, item = random.integers(n_shops, size=n_rows), random.integers(n_items, size=n_rows)
        X = pd.DataFrame({"shop": [f"s{one}" for one in shop], "item": np.array([*"fedcba"])[item]})
        noise = random.normal(size=n_rows) * np.where((item == 1) | (shop % 2 == 0), 1.5, 0.1)
        return X, 3 * effects[shop, item] + noise

    fitted = GradientBoostingRegressor(**QUICK).fit(*make(1500, 0, 35, 3))
    assert any("&" in name for name in fitted.params_["derived_inputs"])
    (X, y), known = make(1500, 1, 50, 5), make(200, 2, 35, 3)[0]
    known.loc[:5, "item"] = None
    base = BaseModel.restate(fitted._model, fitted._read_update(FitArguments(X, y)).schema)
    restated = copy.copy(fitted)._adopt(base.with_trees(base.schema, base.forest))
    assert_array_equal(restated.predict_interval(known), fitted.predict_interval(known))
    model, test = copy.copy(fitted).update(X, y), make(500, 3, 50, 5)
    assert rmse(model, *test) < 0.7 * rmse(fitted, *test)
    assert_array_equal(model.predict(known, n_trees=fitted.best_iteration_), fitted.predict(known))
    assert_is_one_model(model, test[0][:50], tmp_path)


def test_a_column_that_was_empty_or_constant_is_taken_up(tmp_path):
    (X, y), (rows, targets) = make_sales(300, 0), make_sales(600, 1, drift=2)
    model = fit(X.assign(b=np.nan, kind="old"), y)
    rows["kind"] = np.where(is_new := np.arange(600) % 2, "new", "old")
    assert rmse(model.update(rows, targets + 4 * is_new), rows, targets + 4 * is_new) < 2 * NOISE
    assert [*model.column_kinds_.values()] == ["number", "number", "category", "category"]
    assert_is_one_model(model, rows[:20], tmp_path, exports=False)


def test_known_words_change_their_meaning(tmp_path):
    model, (X, y) = fit(*make_messages(400)), make_messages(700, 1)
    before = model.predict(X)
    assert rmse(model.update(X[:400], -y[:400]), X[400:], -y[400:]) < 0.3
    assert_array_equal(model.predict(X, n_trees=20), before)
    assert_is_one_model(model, X[:20], tmp_path, exports=False)
