"""Recalibrated probabilities, and sets that cover each class."""

import numpy as np
import pytest
from loans import make_loans
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from sql_engines import Engine

from stagewise import GradientBoostingClassifier, load

(X, y, _, _), (X_held, y_held, weights, _) = make_loans(), make_loans(seed=1)
X_new, y_new, _, _ = make_loans(10_000, seed=2)


def make(**params):
    return GradientBoostingClassifier(**{"n_estimators": 40, "max_depth": 2} | params)


def add_class(rows, bad):
    return np.where(bad, 2, rows[:, 3] > 0.5)


@pytest.mark.parametrize("loss", ["log_loss", "exponential"])
def test_it_is_platt_scaling_inside_the_trees(loss, tmp_path):
    model = make(class_weight="balanced", loss=loss, cv=2).fit(X, y)
    before, out_of_fold = model.decision_function(X_held)[:, np.newaxis], model.oof_prediction_
    assert out_of_fold[:, 1].mean() > 2 * y.mean()
    model.calibrate(X_held, y_held, weights, probabilities=True).save(tmp_path / "model.json")
    model, platt = load(tmp_path / "model.json"), LogisticRegression(tol=1e-9)
    expected = platt.fit(before, y_held, 1e6 * weights).predict_proba(before)
    assert_allclose(model.predict_proba(X_held), expected, atol=2e-3)
    assert model.oof_prediction_[:, 1].mean() == pytest.approx(y.mean(), abs=0.02)
    explained = model.shap_values(X_new[:50]).sum(axis=1) + model.expected_value_
    assert_allclose(explained, model.decision_function(X_new[:50]))
    Engine("sqlite").check(model, X_new[:50])
    assert model.predict_set(X_new)[np.arange(len(y_new)), y_new].mean() > 0.88
    with pytest.raises(ValueError, match="were recalibrated"):
        model.set_params(warm_start=True, n_estimators=50).fit(X, y)


@pytest.mark.parametrize("loss", ["log_loss", "exponential"])
def test_several_classes_get_their_shares_back(loss):
    model = make(class_weight="balanced", loss=loss).fit(X, add_class(X, y))
    model.calibrate(X_held, truth := add_class(X_held, y_held), probabilities=True)
    assert_allclose(model.predict_proba(X_held).mean(axis=0), np.bincount(truth) / 3000, atol=0.01)


def test_an_offset_keeps_its_scale():
    model = make(class_weight="balanced").fit(X[:, 1:], y, offset=1.2 * X[:, 0])
    rows, offset = X_held[:, 1:], 1.2 * X_held[:, 0]
    model.calibrate(rows, y_held, offset=offset, probabilities=True)
    found = model.predict_proba(rows, offset=offset)[:, 1].mean()
    assert found == pytest.approx(y_held.mean(), abs=1e-4)


def test_an_update_does_not_weigh_the_classes_again():
    model = make(class_weight="balanced").fit(X, y).calibrate(X_held, y_held, probabilities=True)
    rows, bad = X_new[:1500], y_new[:1500] | (X_new[:1500, 3] > 1.3)
    assert model.update(rows, bad).last_update_.is_applied
    assert model.predict_proba(rows)[:, 1].mean() == pytest.approx(bad.mean(), abs=0.02)


def test_what_cannot_be_recalibrated_stays_as_it_was():
    model = make(n_estimators=3).fit(X, y)
    before = model.predict_proba(X)
    with pytest.raises(ValueError, match="all have one class"):
        model.calibrate(X_held[y_held == 0], y_held[y_held == 0], probabilities=True)
    assert_array_equal(model.calibrate(X_held, y_held).predict_proba(X), before)
    with pytest.raises(ValueError, match="gives no probabilities"):
        make(loss="hinge", n_estimators=3).fit(X, y).calibrate(X, y, probabilities=True)


@pytest.mark.parametrize("label", [lambda rows, bad: bad, add_class], ids=["two", "three"])
def test_sets_can_cover_each_class(label, tmp_path):
    model = make(n_estimators=150, max_depth=3, learning_rate=0.03).fit(X, label(X, y))
    model.calibrate(X_held, label(X_held, y_held)).save(tmp_path / "model.json")
    model, truth = load(tmp_path / "model.json"), label(X_new, y_new)

    def cover(model, **options):
        is_held = model.predict_set(X_new, **options)[np.arange(len(truth)), truth]
        return np.bincount(truth, is_held) / np.bincount(truth)

    assert cover(model)[-1] < 0.5
    for one in model, model.compact(X, max_bytes=40_000):
        assert cover(one, per_class=True).min() > 0.87
        assert cover(one, per_class=True)[-1] < 0.95


def test_a_class_that_was_not_held_out_is_in_every_set():
    model = make(n_estimators=5).fit(X, y).calibrate(X_held[y_held == 0], y_held[y_held == 0])
    assert model.predict_set(X_new[:50], per_class=True)[:, 1].all()
    model.fit(X, both := np.column_stack([y, y_held]), X_val=X, y_val=both)
    with pytest.raises(ValueError, match="several labels"):
        model.predict_set(X, per_class=True)
