"""Agreement with R's gbm, the JavaScript line-search booster and scikit-learn."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import ensemble
from sklearn.tree import DecisionTreeRegressor
from tables import make_table

import stagewise
from stagewise import GradientBoostingClassifier, GradientBoostingRegressor

FOLDER = Path(__file__).parents[1] / "reference"
LECTURE = json.loads((FOLDER / "lecture.json").read_text())
LINE_SEARCH = json.loads((FOLDER / "linesearch_runs.json").read_text())["runs"]


def test_ten_row_example():
    toy = pd.read_csv(FOLDER / "toy.csv")
    X = toy.drop(columns="Outcome")
    model = GradientBoostingClassifier(
        method="friedman", n_estimators=2, learning_rate=1, max_depth=1, min_samples_leaf=3
    ).fit(X, toy["Outcome"])
    forest = model.forest_
    rules = [
        (
            X.columns[forest.column[root]],
            forest.thresholds[forest.column[root]][forest.cut[root] - 1],
        )
        for root in forest.tree_starts[:2]
    ]
    assert rules == [("Glucose", 136), ("Pregnancies", 7.5)]
    assert_allclose(forest.value[1:3], [-4 / 3, 2], atol=1e-12)
    expected = LECTURE["toy"]["exact"]["final_probabilities"]
    assert_allclose(model.predict_proba(X)[:, 1], expected, atol=1e-12)


def test_gbm_on_pima():
    pima, expected = pd.read_csv(FOLDER / "pima.csv"), LECTURE["pima"]
    train, test = pima[pima["split"] == "train"], pima[pima["split"] == "test"]
    model = GradientBoostingClassifier(
        method="friedman", n_estimators=200, max_leaf_nodes=9, min_samples_leaf=10
    ).fit(train[expected["features"]], train["Outcome"])
    for n_trees in 21, 200:
        found = model.predict_proba(test, n_trees=n_trees)[:, 1]
        assert_allclose(found, expected[f"test_{n_trees}"]["probabilities"], rtol=0, atol=1e-10)
    assert_allclose(2 * model.train_loss_, expected["train_deviance"], atol=1e-10)
    assert model.relative_influence() == pytest.approx(expected["relative_influence"], abs=1e-8)
    assert model.relative_influence(21) == pytest.approx(
        expected["relative_influence_21"], abs=1e-8
    )
    assert next(iter(model.relative_influence())) == "Glucose"


def fit_as_gbm(name, kind, **params):
    """Return one of gbm's runs, its table, and our fit with the same settings."""
    run = json.loads((FOLDER / "gbm_runs.json").read_text())[name]
    table = pd.read_csv(FOLDER / run["file"])
    table = table[table["split"] == "train"] if run["rows"] else table
    known = (
        {"exposure": table["Holders"], "sample_weight": table["weight"]} if run["offset"] else {}
    )
    limits = {"max_leaf_nodes": 4, "min_samples_leaf": run["n.minobsinnode"]}
    model = kind(method="friedman", n_estimators=20, **limits, **params)
    return run, table, model.fit(table[run["features"]], table[run["target"]], **known)


def test_gbm_least_squares():
    run, table, model = fit_as_gbm("gaussian", GradientBoostingRegressor)
    assert_allclose(model.predict(table), run["fitted"], atol=1e-9)
    assert_allclose(model.train_loss_, run["train_error"], atol=1e-9)
    assert model.forest_.gain.sum() == pytest.approx(sum(run["relative_influence_raw"].values()))


def test_gbm_poisson():
    run, table, model = fit_as_gbm("poisson", GradientBoostingRegressor, loss="poisson")
    assert_allclose(np.log(model.predict(table, exposure=1)), run["fitted"], rtol=0, atol=1e-9)
    # gbm's deviance lacks a constant.
    assert_allclose(np.diff(model.train_loss_), np.diff(run["train_error"]), atol=1e-9)


def test_gbm_adaboost():
    run, table, model = fit_as_gbm("adaboost", GradientBoostingClassifier, loss="exponential")
    assert_allclose(model.decision_function(table), run["fitted"], rtol=0, atol=1e-9)
    assert_allclose(model.train_loss_, run["train_error"], atol=1e-9)


@pytest.mark.parametrize(
    ("name", "params"),
    [("laplace", {"loss": "absolute_error"}), ("quantile", {"loss": "quantile", "quantile": 0.75})],
)
def test_gbm_with_tied_gains(name, params):
    run, _, model = fit_as_gbm(name, GradientBoostingRegressor, **params)
    assert model.forest_.intercept == pytest.approx(run["init"])
    assert model.train_loss_[-1] < 1.02 * run["train_error"][-1]


@pytest.mark.parametrize("name", LINE_SEARCH)
def test_line_search_runs(name):
    run = LINE_SEARCH[name]
    # The original fits twice the residual, so its impurities are four times ours.
    params = {**run["params"], "min_impurity_decrease": run["params"]["min_impurity_decrease"] / 4}
    model = getattr(stagewise, run["estimator"])(method="line_search", **params)
    model.fit(run["X"], run["y"])
    for rows, part in (run["X"], "train"), (run["X_test"], "test"):
        if "models" in run:
            expected = np.transpose([one[f"raw_{part}"] for one in run["models"]])
            assert_allclose(model.decision_function(rows), expected, rtol=0, atol=1e-6)
            assert model.predict(rows).tolist() == run[f"predict_{part}"]
        else:
            assert_allclose(model.predict(rows), run[f"raw_{part}"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_friedman_agrees_with_scikit_learn(n_classes):
    X, y = make_table(400, n_classes=n_classes)
    X, weights = X.astype(np.float32), np.random.default_rng(0).uniform(1, 2, 400)
    params = {"n_estimators": 10, "min_samples_leaf": 10}
    ours = GradientBoostingClassifier(method="friedman", **params).fit(X, y, weights)
    theirs = ensemble.GradientBoostingClassifier(**params).fit(X, y, weights)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-9)


@pytest.mark.parametrize(
    "limits",
    [
        {"max_depth": 4},
        {"max_depth": None, "min_samples_split": 0.13},
        {"max_depth": None, "min_samples_split": 25, "min_samples_leaf": 0.02},
        {"max_depth": None, "min_impurity_decrease": 0.01},
        {"max_depth": 5, "max_leaf_nodes": 11},
    ],
)
def test_tree_limits_mean_what_they_do_in_scikit_learn(limits):
    X, y = make_table()
    X, weights = X.astype(np.float32), np.random.default_rng(0).uniform(1, 3, len(y))
    ours = GradientBoostingRegressor(
        method="line_search", n_estimators=1, learning_rate=1, **limits
    )
    theirs = DecisionTreeRegressor(**limits).fit(X, y, weights)
    assert_allclose(ours.fit(X, y, weights).predict(X), theirs.predict(X), atol=1e-9)


def test_line_search_splits_without_gain_as_scikit_learn_does():
    X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    assert GradientBoostingClassifier(loss="hinge", max_depth=2).fit(X, y).predict(X).tolist() == y


def test_line_search_step_has_no_cap():
    X, y = np.zeros((2001, 1)), np.arange(2001) % 2
    X[0] = 1  # One row apart, so the other leaf's mean gradient is small and its step large.
    weights = np.where(y, 1.001, 1.0)
    weights[0] = 1e-6
    model = GradientBoostingClassifier(loss="hinge", n_estimators=1, learning_rate=1)
    assert model.fit(X, y, weights).decision_function(X[1:2]) == pytest.approx(1.0)
