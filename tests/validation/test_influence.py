"""The default model's influence: from held-out rows, so that noise earns almost none."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from tables import estimator, make_mixed, make_table
from tasks import TASKS

from stagewise import GradientBoostingRanker, GradientBoostingSurvival, load

QUICK_RECIPE = {"n_estimators": "auto", "learning_rate": 0.4, "cv": 2, "n_jobs": 1}


def make_signal(n_rows=800):
    """Return four columns, of which the first two matter, and a noisy sum of those."""
    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows, 4))
    return X, X[:, 0] + 0.6 * X[:, 1] + 0.4 * random.normal(size=n_rows)


def assert_finds_the_signal(model):
    first, second, *noise = model.feature_importances_
    assert first > second > 0.1
    assert sum(noise) < 0.03


@pytest.mark.parametrize("n_levels", [25, 400])
def test_noise_earns_no_influence(n_levels):
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(8000, 3)), columns=list("abc"))
    X["colour"] = random.choice([f"c{i}" for i in range(n_levels)], 8000)
    y = random.random(8000) < 1 / (1 + np.exp(2 - 0.5 * X.a - 0.3 * X.b - 0.3 * X.c))
    assert estimator(2, n_estimators="auto", n_jobs=1).fit(X, y).relative_influence()["colour"] < 3


def test_shares_are_those_of_the_variance_and_noise_in_a_derived_input_gets_none():
    X, y = make_signal(2000)
    model = estimator(n_estimators="auto", n_jobs=1).fit(X, y)
    assert any({0, 3} <= set(derived.columns) for derived in model.schema_.derived)
    assert_allclose(model.feature_importances_, np.array([1, 0.36, 0, 0]) / 1.36, atol=0.04)
    assert model.feature_importances_[2:].sum() < 0.005


def test_a_model_of_pure_noise_has_no_influence():
    X, _ = make_signal()
    model = estimator(**QUICK_RECIPE).fit(X, np.random.default_rng(1).normal(size=len(X)))
    assert not model.feature_importances_.any()
    assert "Predictors with influence: 0 of 4" in model.summary()


def test_a_column_that_matters_in_few_rows_keeps_its_influence():
    X, y = make_signal()
    X[:, 2] = np.arange(len(X)) % 80 == 0
    assert estimator(**QUICK_RECIPE).fit(X, y + 20 * X[:, 2]).feature_importances_[2] > 0.5


@pytest.mark.parametrize("task", [task for task in TASKS if "newton" in task.methods], ids=str)
def test_every_loss(task):
    assert_finds_the_signal(task.fit(*make_signal(), **QUICK_RECIPE))


def test_rankers_and_survival_models(tmp_path):
    X, y = make_signal(1200)
    ranker = GradientBoostingRanker(**QUICK_RECIPE)
    assert_finds_the_signal(ranker.fit(X, np.digitize(y, [0, 1]), groups=np.arange(1200) // 10))
    for loss in "cox", "aft":
        model = GradientBoostingSurvival(loss=loss, **QUICK_RECIPE)
        model.fit(X, np.column_stack([np.exp(y), np.arange(1200) % 4 > 0])).save(
            tmp_path / "m.json"
        )
        assert_finds_the_signal(load(tmp_path / "m.json"))


def test_validation_sets_weights_offsets_and_sparse_tables():
    X, y = make_signal()
    model = estimator(**QUICK_RECIPE | {"cv": None})
    assert_finds_the_signal(model.fit(X[:500], y[:500], X_val=X[500:], y_val=y[500:]))
    model, is_light = estimator(**QUICK_RECIPE), np.arange(len(X)) % 4 == 0
    assert_finds_the_signal(model.fit(X, y + 4 * X[:, 2] * is_light, np.where(is_light, 1e-4, 1)))
    assert_finds_the_signal(model.fit(X, y + 3 * X[:, 3], offset=3 * X[:, 3]))
    assert_finds_the_signal(model.fit(sparse.csr_array(X), y))


def test_scoring_one_column_at_a_time_changes_nothing(monkeypatch):
    X, y = make_table(400, 30)
    model = estimator(**QUICK_RECIPE, max_leaf_nodes=3)
    expected = model.fit(X, y).feature_importances_
    monkeypatch.setattr("stagewise.model.hybrids._BLOCK_HYBRIDS", 1)
    assert_allclose(model.fit(X, y).feature_importances_, expected, atol=1e-12)


def test_it_is_the_same_on_any_threads_and_after_saving(tmp_path):
    X, y = make_mixed(800, 3)
    model = estimator(3, **QUICK_RECIPE).fit(X, y)
    other = estimator(3, **QUICK_RECIPE | {"n_jobs": 2}).fit(X, y)
    assert_array_equal(other.feature_importances_, model.feature_importances_)
    model.save(tmp_path / "model.json")
    assert load(tmp_path / "model.json").relative_influence() == model.relative_influence()
    model._adopt(replace(model._model, learnt={"influence": np.ones(2)})).save(
        tmp_path / "bad.json"
    )
    with pytest.raises(ValueError, match="influence"):
        load(tmp_path / "bad.json")


def test_early_rounds_favour_the_strongest_column():
    model = estimator(**QUICK_RECIPE, max_depth=1).fit(*make_signal())
    assert not any(model.relative_influence(0).values())
    first, best = model.relative_influence(1), model.relative_influence()
    assert sum(first.values()) == pytest.approx(100)
    assert first["x0"] > best["x0"]
    assert model.relative_influence(model.n_estimators_) == best


def test_single_models_and_format_3_files_keep_their_gain():
    saved = load(Path(__file__).parents[1] / "saved" / "version3_default.json")
    for model in saved, estimator(cv=2).fit(*make_signal()):
        gains = model.schema_.credit_columns(model.forest_.gains(model.best_iteration_))
        assert_allclose(model.feature_importances_, gains / gains.sum())


def test_an_export_of_a_default_count_model_still_takes_exposure():
    X, y = make_signal()
    model = estimator(**QUICK_RECIPE, loss="poisson").fit(X, np.exp(y), exposure=np.full(len(X), 2))
    assert "years" in model.to_sql("t", exposure="years")
