"""`threshold`: given, from costs, or tuned on held-out rows."""

import numpy as np
import pandas as pd
import pytest
from loans import make_loans
from numpy.testing import assert_allclose, assert_array_equal
from onnx_sessions import assert_agrees, open_session
from sklearn import metrics
from sklearn.metrics import f1_score, fbeta_score, get_scorer, make_scorer
from sql_engines import Engine

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor, load
from stagewise.scoring.formulas import OF_COUNTS
from stagewise.scoring.scorers import ClassEcho
from stagewise.scoring.threshold import tune_threshold

X, y, weights, _ = make_loans()
X_new, y_new, weights_new, chances_new = make_loans(seed=1)
COSTS = {"false_positive": 1, "false_negative": 4}


def make(**params):
    return GradientBoostingClassifier(**{"n_estimators": 40, "max_depth": 2} | params)


def best_f1(truth, probabilities, given=None):
    precision, recall, _ = metrics.precision_recall_curve(truth, probabilities, sample_weight=given)
    return (2 * precision * recall / np.maximum(precision + recall, 1e-300)).max()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
@pytest.mark.parametrize("name", [*OF_COUNTS, "f1_weighted"])
def test_tuning_finds_what_trying_every_threshold_does(name):
    rows, classes = slice(300), np.arange(2)
    probabilities, truth, given = chances_new[rows].round(1), y_new[rows], weights_new[rows]

    def measure(threshold):
        said = (probabilities >= threshold) * 1
        return get_scorer(name)(ClassEcho(classes), said, truth, sample_weight=given)

    found = tune_threshold(name, classes, truth, probabilities, given)
    assert measure(found) == pytest.approx(max(map(measure, [*np.unique(probabilities), 1.0])))


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_it_is_tuned_on_held_out_rows_with_their_own_weights(class_weight):
    model = make(threshold="f1", class_weight=class_weight, cv=3).fit(X, y, weights)
    held = model.oof_prediction_[:, 1]
    found = f1_score(y, held >= model.threshold_, sample_weight=weights)
    assert found == pytest.approx(best_f1(y, held, weights))
    model.set_params(cv=None).fit(X, y, X_val=X_new, y_val=y_new)
    best = best_f1(y_new, model.predict_proba(X_new)[:, 1])
    assert f1_score(y_new, model.predict(X_new)) == pytest.approx(best)
    model.calibrate(X_new[:900], y_new[:900])
    best = best_f1(y_new[:900], model.predict_proba(X_new[:900])[:, 1])
    assert f1_score(y_new[:900], model.predict(X_new[:900])) == pytest.approx(best)


def test_a_function_sees_the_labels_and_is_saved_by_name(tmp_path):
    labels, scorer = np.array(["good", "bad"]), make_scorer(fbeta_score, beta=2, pos_label="bad")
    model = make(threshold=scorer).fit(X, labels[y], X_val=X_new, y_val=labels[y_new])
    precision, recall, _ = metrics.precision_recall_curve(y_new, model.predict_proba(X_new)[:, 0])
    best = (5 * precision * recall / np.maximum(4 * precision + recall, 1e-300)).max()
    assert scorer(model, X_new, labels[y_new]) == pytest.approx(best, abs=2e-3)
    model.save(tmp_path / "model.json")
    loaded = load(tmp_path / "model.json")
    assert loaded.threshold_ == model.threshold_ > 0.5
    with pytest.raises(ValueError, match=r"make_scorer\(fbeta_score\), which its file cannot"):
        loaded.calibrate(X_new, labels[y_new])


def test_costs_allow_for_class_weights():
    assert make(threshold=COSTS).fit(X, y).threshold_ == 0.2
    model = make(class_weight={1: 8}).fit(X, y).set_params(threshold=COSTS)
    assert model.threshold_ == pytest.approx(2 / 3)
    assert np.mean(model.predict(X_new) == (chances_new >= 0.2)) > 0.93
    assert model.calibrate(X_new, y_new, probabilities=True).threshold_ == 0.2


@pytest.mark.parametrize("loss", ["log_loss", "exponential"])
def test_every_way_to_predict_agrees_even_at_a_tie(loss, tmp_path):
    model, rows = make(loss=loss, n_estimators=8).fit(X, y), X_new[:200]
    probabilities = model.predict_proba(rows)[:, 1]
    for threshold in float(np.sort(probabilities)[150]), 0, 1:
        model.set_params(threshold=threshold).save(tmp_path / "model.json")
        expected = probabilities >= threshold
        assert_array_equal(load(tmp_path / "model.json").predict(rows), expected)
        assert_array_equal([*model.staged_predict(rows)][-1], expected)
        assert_array_equal([model.predict(row[np.newaxis])[0] for row in rows], expected)
        assert model.score(rows, y_new[:200]) == np.mean(expected == y_new[:200])
        Engine("sqlite").check(model, rows)
        Engine("duckdb").check(model, rows)
    model.threshold_ = 0.21
    model.to_onnx(tmp_path / "model.onnx")
    assert_agrees(open_session((tmp_path / "model.onnx").read_bytes()), model, rows)


def test_the_default_keeps_a_tie_for_the_first_class():
    assert not make().fit(np.zeros((4, 1)), [0, 1, 0, 1]).predict([[0.0]]).any()


def test_update_tunes_it_again_and_compact_keeps_it():
    model = make(threshold="f1", cv=2).fit(X, y)
    before, shifted = model.threshold_, y_new | (X_new[:, 3] > 0.8)
    assert model.compact(X, max_bytes=30_000).threshold_ == before
    assert model.update(X_new, shifted).last_update_.is_applied
    held = ~np.isnan(probabilities := model.oof_prediction_[:, 1])
    found = f1_score(shifted[held], probabilities[held] >= model.threshold_)
    assert found == pytest.approx(best_f1(shifted[held], probabilities[held]))


@pytest.mark.parametrize(
    ("params", "targets", "message"),
    [
        ({"threshold": "f1"}, y, "held-out rows, but this fit has none"),
        ({"threshold": "roc_auc", "cv": 2}, y, "which no threshold changes"),
        ({"threshold": "balanced_acuracy", "cv": 2}, y, "Did you mean 'balanced_accuracy'"),
        ({"threshold": f1_score, "cv": 2}, y, r"make_scorer\(f\)"),
        ({"threshold": "f1", "cv": [(X[:, 0] > -2, (X[:, 0] < -2) & (y == 0))]}, y, "class 1"),
        ({"threshold": 1.5}, y, "threshold must be"),
        ({"threshold": {"false_positive": 1}}, y, "false_negative"),
        ({"threshold": 0.2}, np.arange(len(y)) % 3, "y has 3 classes"),
        ({"threshold": 0.2}, np.column_stack([y, y_new]), "several labels"),
        ({"threshold": 0.2, "loss": "hinge"}, y, "gives only scores"),
    ],
)
def test_what_cannot_work_is_refused_before_training(params, targets, message):
    with pytest.raises(ValueError, match=message):
        make(**params).fit(X, targets, callbacks=lambda _: pytest.fail("It trained."))


def test_a_wrong_value_leaves_a_fitted_model_as_it_was():
    model = make(n_estimators=2, threshold=0.3).fit(X, y)
    with pytest.raises(ValueError, match="threshold must be"):
        model.set_params(threshold=30)
    assert model.threshold == model.threshold_ == 0.3
    assert make(n_estimators=2).fit(X, np.arange(len(y)) % 3).threshold_ is None


@pytest.mark.parametrize("params", [{"n_estimators": 5}, {"method": "friedman"}])
def test_an_effort_that_would_be_ignored_is_refused(params):
    with pytest.raises(ValueError, match="effort='high' has no effect"):
        GradientBoostingRegressor(effort="high", **params).fit(X, y)


def test_the_command_line(run):
    pd.DataFrame(X).add_prefix("x").assign(bad=y).to_csv("loans.csv", index=False)
    costs = "--threshold false_positive=1 --threshold false_negative=4"
    scoring = "--scoring roc_auc --scoring f1"
    fit = f"fit loans.csv --target bad --n-estimators 20 --cv 2 --out m.json {costs} {scoring}"
    assert run(fit)[0] == 0
    model = load("m.json")
    assert model.scoring == ["roc_auc", "f1"]
    assert_allclose(model.threshold_, 0.2)
    for flags, threshold in ("", 0.2), ("--threshold 0.1 --coverage 0.9 --per-class", 0.1):
        assert run(f"predict m.json loans.csv --out p.csv {flags}")[0] == 0
        found = pd.read_csv("p.csv")
        assert_array_equal(found["prediction"], found["probability_1"] >= threshold)
    assert found["in_set_1"][y == 1].mean() > 0.85
