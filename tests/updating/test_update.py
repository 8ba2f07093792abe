"""`update` helps where it can, and otherwise leaves the model as it was."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from dated import coverage, rmse
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from shops import NOISE, QUICK, make_sales
from sklearn.exceptions import NotFittedError
from tasks import TASKS_OF_EVERY_LOSS, outputs

import stagewise
from stagewise import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    GradientBoostingSurvival,
)

SAVED = Path(__file__).parents[1] / "saved"


@pytest.fixture(scope="module")
def fitted():
    return GradientBoostingRegressor(**QUICK).fit(*make_sales(800, 0))


@pytest.fixture
def model(fitted):
    return copy.copy(fitted)


@pytest.fixture(scope="module")
def updated(fitted):
    return copy.copy(fitted).update(*make_sales(800, 1, drift=3))


@pytest.mark.parametrize("task", TASKS_OF_EVERY_LOSS, ids=str)
def test_every_loss_learns_a_new_effect_and_keeps_its_constraint(task, tmp_path):
    X = np.random.default_rng(0).normal(size=(600, 3))
    signal = X[:, 0] + X[:, 1] * np.where(np.arange(600) < 200, 0, 2) + 0.1 * X[:, 2]
    y, is_single = task.make_y(signal), task.make_y.__name__ != "three"
    options = {"learning_rate": 0.5, "max_depth": 2, "n_iter_no_change": "auto", "n_jobs": 1}
    constraint = {"monotonic_cst": [0, 0, -1]} if is_single else {}
    model = task.fit(X[:200, :], signal[:200], **options, **constraint)
    before, queries = model._scores(X, None, None), task.queries(200)
    assert model.set_params(n_iter_no_change=2).update(X[200:400], y[200:400], **queries) is model
    assert_array_equal(model._scores(X, 8, None), before)
    test = np.column_stack([y[400:], *queries.values()]) if queries else y[400:]
    evaluate = model._loss.bind(test, None).evaluate
    scores = model._scores(X, None, None)
    assert evaluate(scores[:, 400:])[0] < evaluate(before[:, 400:])[0]
    assert not is_single or (model._scores(X + np.eye(3)[2], None, None) <= scores + 1e-12).all()
    model.save(path := tmp_path / "model.json")
    loaded = stagewise.load(path, loss=None if isinstance(task.loss, str) else task.loss)
    assert_array_equal(outputs(loaded, X), outputs(model, X))


def test_what_describes_the_model_is_measured_again(fitted, updated):
    (X, y), test = make_sales(800, 1, drift=3), make_sales(2000, 2, drift=3)
    record, n_before = updated.last_update_, fitted.best_iteration_
    assert rmse(updated, *test) < 1.5 * NOISE
    assert 0.87 < coverage(updated, *test) < 0.96
    assert fitted.relative_influence()["b"] < 1 < 30 < updated.relative_influence()["b"]
    assert updated.best_iteration_ == n_before + record.n_rounds == updated.n_estimators_
    staged = [np.mean((one - y) ** 2) for one in updated.staged_predict(X)]
    assert_allclose(updated.train_loss_, staged)
    assert_allclose(updated.cv_loss_[-1], np.mean((updated.oof_prediction_ - y) ** 2))
    assert_allclose([record.loss_before, record.loss_after], updated.cv_loss_[[n_before - 1, -1]])
    assert str(record) in updated.summary()
    assert f"800 new rows, in rounds {n_before + 1} to" in str(record)


def test_threads_and_a_file_change_nothing(fitted, updated, tmp_path):
    fitted.save(tmp_path / "model.json")
    X, y = make_sales(800, 1, drift=3)
    other = stagewise.load(tmp_path / "model.json").set_params(n_jobs=2)
    other.update(pl.DataFrame(X.to_dict("list")).lazy(), y).save(tmp_path / "model.json")
    loaded = stagewise.load(tmp_path / "model.json")
    assert_array_equal(loaded.predict_interval(X), updated.predict_interval(X))
    assert loaded.last_update_ == updated.last_update_


@pytest.mark.parametrize(
    ("n_rows", "change", "reason"),
    [
        (300, lambda y: y, "no more than chance"),
        (10, lambda y: y, "no more than chance"),
        (4, lambda y: y + 50, "5 distinct rows"),
        (50, lambda y: 0 * y, "the same target"),
    ],
)
def test_rows_that_cannot_help_change_nothing(model, fitted, n_rows, change, reason):
    X, y = make_sales(n_rows, 3)
    record = model.update(X, change(y)).last_update_
    assert model._model is fitted._model
    assert not record.is_applied
    assert reason in str(record)


def test_a_few_rows_move_the_level_and_keep_the_intervals(model, fitted):
    (X, y), (test, truth) = make_sales(12, 3), make_sales(1000, 4)
    model.update(X, y + 10)
    assert rmse(model, test, truth + 10) < 1.2 * rmse(fitted, test, truth)
    assert coverage(model, test, truth + 10) > 0.85
    assert "Not measured again, as too few rows could be held out" in model.summary()


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_failure_at_the_last_step_changes_nothing(model, monkeypatch, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(type(model), "_calibrate", fail)
    before, (X, _) = dict(vars(model)), make_sales(50, 2, range(12))
    bounds = model.predict_interval(X)
    with pytest.raises(error):
        model.update(*make_sales(150, 1, range(12), drift=3))
    assert all(one is before[name] for name, one in vars(model).items())
    assert_array_equal(model.predict_interval(X), bounds)


@pytest.mark.parametrize("by_groups", [False, True])
def test_no_target_reaches_its_own_row_or_its_copies(model, by_groups):
    """Each unit's error is its own, so only a leak through its level could predict it."""
    X, y = make_sales(150, 5)
    X["shop"], y = (
        [f"new {one}" for one in range(150)],
        y + np.random.default_rng(0).normal(0, 9, 150),
    )
    rows = np.arange(150).repeat(4)
    X, y = X.iloc[rows], y[rows]
    X = X.assign(b=np.linspace(0, 1e-9, 600)) if by_groups else X
    record = model.update(X, y + 20, groups=rows if by_groups else None).last_update_
    assert record.is_applied
    assert record.loss_after > 0.95 * np.var(
        y + 20 - model.predict(X, n_trees=record.first_round - 1)
    )
    assert "new 1" not in model.schema_.column(2).levels


def test_weights_and_exposures_count_as_in_a_fit():
    random, (X, y) = np.random.default_rng(0), make_sales(1500, 0)
    exposure, weights = random.uniform(0.5, 2, 1500), np.arange(1500) % 2
    counts = random.poisson(exposure * np.exp(y / 5) * np.where(np.arange(1500) < 500, 1, 10))
    model = GradientBoostingRegressor(loss="poisson", n_estimators=20, **QUICK)
    model.fit(X[:500], counts[:500], exposure=exposure[:500])
    with pytest.raises(ValueError, match="fitted with an exposure"):
        model.update(X, counts)
    model.update(
        X[500:], np.where(weights, counts, 999)[500:], weights[500:], exposure=exposure[500:]
    )
    predicted = model.predict(X[500:], exposure=exposure[500:])
    assert predicted.sum() == pytest.approx(counts[500:].sum(), rel=0.03)
    assert_array_equal(np.isnan(model.oof_prediction_), weights[500:] == 0)


def test_classes_that_are_new_or_missing_change_nothing():
    (X, y), names = make_sales(900, 0), np.array(["low", "middle", "high"])
    labels = names[np.digitize(y, [-1, 1])]
    model = GradientBoostingClassifier(n_estimators=10, class_weight="balanced", **QUICK)
    before = model.fit(X[:400], labels[:400])._model
    X, labels = X[400:], labels[400:]
    with pytest.raises(ValueError, match="no training row has, such as 'other'"):
        model.update(X, np.where(labels == "low", "other", labels))
    for kept, reason in (labels == "low", "the same class"), (labels != "low", "the class 'low'"):
        assert reason in model.update(X[kept], labels[kept]).last_update_.reason
    assert model._model is before


def test_survival_curves_follow_the_new_rows_and_last_as_long_as_the_old():
    random = np.random.default_rng(0)
    X, draws = random.normal(size=(2000, 2)), random.exponential(size=2000)
    hazards = np.exp(X[:, 0] / 2 + (np.arange(2000) >= 800) * (X[:, 1] + 0.7))
    ends = np.where(np.arange(2000) < 800, 3.0, 0.5)
    y = np.column_stack([np.minimum(draws / hazards, ends), draws / hazards < ends])
    model = GradientBoostingSurvival(n_estimators=10, max_depth=2, **QUICK).fit(X[:800], y[:800])
    curves = model.update(X[800:], y[800:]).predict_survival(X[800:], [0.3, 2.0])
    truth = np.exp(-np.outer(hazards[800:], [0.3, 2.0]))
    assert_allclose(curves.mean(axis=0), truth.mean(axis=0), atol=0.04)


def test_sparse_rows():
    (X, y), (new, targets) = make_sales(300, 0, [0]), make_sales(300, 1, [0], drift=3)
    X, new = (sparse.csr_array(one[["a", "b"]].to_numpy()) for one in (X, new))
    model = GradientBoostingRegressor(n_estimators=10, **QUICK).fit(X, y)
    assert rmse(model.update(new, targets), new, targets) < 2 * NOISE


def test_a_model_of_the_first_release():
    model = stagewise.load(SAVED / "version3_default.json").set_params(**QUICK)
    X = pd.read_csv(SAVED / "version3_default.csv")
    before, labels = model.predict_proba(X), np.array(["top", "low", "middle"]).repeat(20)
    model.update(X := X.assign(kind=np.char.add("new ", labels)), labels)
    assert model.score(X, labels) > 0.9
    assert_array_equal(
        model.predict_proba(pd.read_csv(SAVED / "version3_default.csv"), n_trees=8), before
    )


def test_mistakes(updated):
    X, y = make_sales(50, 0)
    with pytest.raises(NotFittedError):
        GradientBoostingRegressor().update(X, y)
    with pytest.raises(ValueError, match="shop"):
        copy.copy(updated).update(X.assign(shop=1.5), y)
    with pytest.raises(ValueError, match="has been updated"):
        copy.copy(updated).set_params(warm_start=True, n_estimators=999).fit(X, y)
    assert copy.copy(updated).set_params(n_estimators=1).fit(X, y).last_update_ is None


def test_the_command_replaces_the_model_only_if_it_gains(run, fitted, updated):
    fitted.save("model.json")
    original = Path("model.json").read_bytes()
    for name, (X, y) in {"same": make_sales(50, 3), "new": make_sales(800, 1, drift=3)}.items():
        X.assign(sales=y).to_csv(f"{name}.csv", index=False)
    status, printed, _ = run("update model.json same.csv --target sales --groups shop")
    assert (status, printed.split(":")[0]) == (0, "Not updated with 50 new rows")
    for flags in (
        "--target profit",
        "--target sales --out new.csv",
        "--target sales --out no/m.json",
    ):
        status, printed, complaint = run(f"update model.json new.csv {flags}")
        assert (status, printed, complaint.count("\n")) == (1, "", 1)
    assert run("update model.json same.csv --target sales --out copy.json")[0] == 0
    assert Path("model.json").read_bytes() == original
    assert_array_equal(stagewise.load("copy.json").predict(X), fitted.predict(X))
    assert run("update model.json new.csv --target sales")[:2] == (0, f"{updated.last_update_}\n")
    assert_allclose(stagewise.load("model.json").predict(X), updated.predict(X))
