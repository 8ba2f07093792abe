"""Cross-validation and early stopping, against fits that are made by hand."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import GroupKFold, KFold, RepeatedKFold, TimeSeriesSplit
from tables import METHODS, assert_same_trees, ctrl_c, estimator, make_mixed, make_table, raw

from stagewise import Checkpoint, GradientBoostingClassifier, load

FOLDER = Path(__file__).parents[1] / "reference"


def staged_losses(model, X, y, weights=None, **options):
    options["n_trees"] = model.n_estimators_
    if hasattr(model, "classes_"):
        stages = model.staged_predict_proba(X, **options)
        return [log_loss(y, one, sample_weight=weights, labels=model.classes_) for one in stages]
    stages = model.staged_predict(X, **options)
    return [mean_squared_error(y, one, sample_weight=weights) for one in stages]


def find_folds(n_classes, y, cv, **options):
    """With no predictor to split on, each fold predicts a constant of its own."""
    jitter = np.random.default_rng(0).normal(scale=1e-3, size=len(y))
    weights = 1 + np.abs(jitter)
    model = estimator(n_classes, n_estimators=1, cv=cv)
    predictions = model.fit(np.zeros((len(y), 1)), y, weights, **options).oof_prediction_
    return np.unique(predictions.reshape(len(y), -1)[:, 0], return_inverse=True)[1]


def test_gbm_cross_validation_on_pima():
    expected = json.loads((FOLDER / "lecture.json").read_text())["pima"]
    train = pd.read_csv(FOLDER / "pima.csv").query("split == 'train'")
    folds = [(train["fold"] != fold, train["fold"] == fold) for fold in range(1, 11)]
    model = GradientBoostingClassifier(
        method="friedman", n_estimators=200, max_leaf_nodes=9, min_samples_leaf=10, cv=folds
    ).fit(train[expected["features"]], train["Outcome"])
    assert model.best_iteration_ == expected["best_iteration"]
    assert_allclose(2 * model.cv_loss_, expected["cv_deviance"], rtol=0, atol=0.02)
    assert_array_equal(model.predict_proba(train), model.predict_proba(train, n_trees=21))
    assert model.relative_influence() == pytest.approx(expected["relative_influence_21"])
    for part in "log_loss", "fitted: 200", "cross-validation: 21", "7 of 7":
        assert part in model.summary()


@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("params", [{"subsample": 0.7}, {"method": "friedman"}], ids=str)
def test_folds_equal_separate_fits(n_classes, params):
    X, y = make_mixed(900, n_classes)
    random = np.random.default_rng(1)
    weights = random.uniform(0.2, 3, len(y)) * (random.random(len(y)) > 0.1)
    offset = random.normal(scale=0.2, size=(len(y), 3) if n_classes == 3 else len(y))
    splitter, plain = KFold(3), estimator(n_classes, learning_rate=0.7, **params)
    model = clone(plain).set_params(cv=splitter).fit(X, y, weights, offset=offset)
    assert_same_trees(model, clone(plain).fit(X, y, weights, offset=offset))
    pooled = 0
    for train, test in splitter.split(X):
        entry = clone(plain).fit(X.iloc[train], y[train], weights[train], offset=offset[train])
        test = test[weights[test] > 0]  # noqa: PLW2901
        losses = staged_losses(entry, X.iloc[test], y[test], weights[test], offset=offset[test])
        pooled += np.array(losses) * weights[test].sum() / weights.sum()
        predict = getattr(entry, "predict_proba", entry.predict)
        expected = predict(X.iloc[test], n_trees=model.best_iteration_, offset=offset[test])
        assert_allclose(model.oof_prediction_[test], expected, rtol=1e-12)
    assert_allclose(model.cv_loss_, pooled, rtol=1e-10)
    assert model.best_iteration_ == pooled.argmin() + 1
    assert np.isnan(model.oof_prediction_[weights == 0]).all()


def test_a_fold_learns_nothing_from_its_own_targets():
    X, y = make_mixed(1500)
    changed = np.concatenate([y[:500][::-1] + 5, y[500:]])
    first, second = (estimator(n_estimators=1, cv=KFold(3)).fit(X, entry) for entry in (y, changed))
    assert_array_equal(first.oof_prediction_[:500], second.oof_prediction_[:500])


def test_folds_are_shuffled_and_stratified():
    y = np.repeat([0, 1, 2], [200, 37, 10])
    counts = pd.crosstab(find_folds(3, y, 5), y)
    assert len(counts) == 5
    assert (counts.max() - counts.min() <= 1).all()
    assert np.ptp(counts.sum(axis=1)) <= 1
    assert np.count_nonzero(np.diff(find_folds(0, np.arange(200.0), 5))) > 100


@pytest.mark.parametrize("wrap", [np.asarray, list, pd.Categorical, pl.Series])
@pytest.mark.parametrize("n_classes", [0, 2])
def test_groups_stay_whole(n_classes, wrap):
    _, y = make_table(600, n_classes=n_classes)
    numbers = np.random.default_rng(0).integers(60, size=600)
    folds = find_folds(n_classes, y, 4, groups=wrap([f"p{number}" for number in numbers]))
    assert_array_equal(folds, find_folds(n_classes, y, 4, groups=numbers))
    assert (pd.Series(folds).groupby(numbers).nunique() == 1).all()
    assert np.ptp(np.bincount(folds)) < 15


def test_splitters_of_every_kind():
    X, y = make_table(240)
    ordered = estimator(cv=TimeSeriesSplit(3)).fit({"a": X[:, 0], "b": X[:, 1]}, y)
    assert_array_equal(np.isnan(ordered.oof_prediction_), np.arange(240) < 60)
    twice = estimator(cv=[*KFold(3).split(X)] * 2).fit(X, y)
    assert_allclose(
        twice.oof_prediction_, estimator(cv=KFold(3).split(X)).fit(X, y).oof_prediction_
    )
    assert np.isfinite(estimator(cv=RepeatedKFold(n_repeats=2)).fit(X, y).oof_prediction_).all()
    assert estimator(cv=GroupKFold(3)).fit(X, y, groups=np.arange(240) // 8).cv_loss_.shape == (8,)


@pytest.mark.parametrize("loss", ["log_loss", "hinge"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_class_with_one_row(n_classes, loss):
    X, _ = make_table(40)
    y = np.append(np.arange(39) % (n_classes - 1), 7)
    model = estimator(n_classes, cv=4, loss=loss).fit(X, y)
    assert np.isfinite(model.cv_loss_).all()
    assert np.isfinite(model.oof_prediction_).all()


def test_threads_and_rows_of_no_weight_change_nothing():
    X, y = make_mixed(1200, 2)
    kept = np.arange(1200) % 7 > 0
    expected = estimator(2, cv=5, subsample=0.8, n_jobs=1).fit(X[kept], y[kept])
    for n_jobs in 2, 3, 12:
        model = estimator(2, cv=5, subsample=0.8, n_jobs=n_jobs).fit(X, y, kept)
        assert_array_equal(model.cv_loss_, expected.cv_loss_)
        assert_array_equal(model.oof_prediction_[kept], expected.oof_prediction_)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ({"cv": 1}, {}, "cv must be"),
        ({"cv": "five"}, {}, "cv must be"),
        ({"cv": KFold}, {}, "cv must be"),
        ({"cv": 31}, {}, "only 30 rows"),
        ({"cv": 4}, {"groups": np.arange(30) % 3}, "only 3 groups"),
        ({"cv": 2}, {"groups": [1, 2]}, "2 values, but X has 30"),
        ({"cv": 2}, {"groups": [None, 1, 2] * 10}, "missing in 10 rows"),
        ({"cv": np.arange(30) % 3}, {}, "not such a pair"),
        ({"cv": iter([])}, {}, "no folds"),
        ({"cv": [([0, 1], [30])]}, {}, "from 0 to 29"),
        ({"cv": [([0, 1], [])]}, {}, "no held-out rows"),
        ({"cv": [([0, 1, 2], [2, 3])]}, {}, "both trains on and holds out 1"),
        ({"cv": TimeSeriesSplit(2).split(range(30))}, {"groups": np.arange(30) % 3}, "whole"),
        ({}, {"groups": np.arange(30)}, "no effect"),
        ({}, {"X_val": np.ones((2, 5))}, "both X_val and y_val"),
        ({}, {"X_val": np.ones((2, 4)), "y_val": [0, 1]}, "X_val.*4 columns"),
        ({}, {"X_val": np.ones((2, 5)), "y_val": [0, np.nan]}, "y_val.*NaN.* 1 of"),
        ({}, {"X_val": np.ones((2, 5)), "y_val": [0, 3]}, "1 labels that no training row has"),
        ({}, {"X_val": np.ones((2, 5)), "y_val": ["0", "1"]}, "such as '0'"),
        ({}, {"X_val": np.ones((1, 5)), "y_val": [0], "offset": np.ones(30)}, "offset_val"),
    ],
)
def test_mistakes_are_named(params, options, message):
    with pytest.raises(ValueError, match=message):
        estimator(2, **params).fit(*make_table(30, n_classes=2), **options)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("method", METHODS)
def test_validation_loss_is_that_of_predictions(method, n_classes):
    X, y = make_mixed(900, n_classes)
    X.loc[600::5, ["size", "colour"]] = np.nan, "unseen"
    random = np.random.default_rng(2)
    weights = random.exponential(size=900) ** 2
    offset = random.normal(scale=0.2, size=(900, 3) if n_classes == 3 else 900)
    train = X[:600], y[:600], weights[:600]
    model = estimator(n_classes, method=method, max_depth=5, learning_rate=0.5).fit(
        *train,
        offset=offset[:600],
        X_val=X[600:].iloc[:, ::-1],
        y_val=y[600:],
        sample_weight_val=weights[600:],
        offset_val=offset[600:],
    )
    expected = staged_losses(model, X[600:], y[600:], weights[600:], offset=offset[600:])
    assert_allclose(model.validation_loss_, expected, rtol=1e-9)
    assert_same_trees(model, clone(model).fit(*train, offset=offset[:600]))


@pytest.mark.parametrize("max_bins", [None, 255])
def test_sparse_and_long_validation_sets(max_bins):
    X, y = make_table(70_000, 6)
    X[np.random.default_rng(0).random(X.shape) < 0.9] = 0
    for train, test in (sparse.csr_array, np.asarray), (np.asarray, sparse.csr_array):
        model = estimator(max_bins=max_bins, n_jobs=3)
        model.fit(train(X[:2000]), y[:2000], X_val=test(X[2000:]), y_val=y[2000:])
        assert_allclose(model.validation_loss_, staged_losses(model, X[2000:], y[2000:]))


def test_early_stopping(tmp_path):
    X, y = make_table(400)
    parts, seen = {"X": X[:300], "y": y[:300], "X_val": X[300:], "y_val": y[300:]}, []
    model = estimator(n_estimators=500, learning_rate=0.3, n_iter_no_change=7)
    model.fit(**parts, callbacks=[seen.append, Checkpoint(tmp_path / "m.json", every=1000)])
    assert model.best_iteration_ == model.validation_loss_.argmin() + 1 == model.n_estimators_ - 7
    assert [progress.validation_loss for progress in seen] == model.validation_loss_.tolist()
    assert_array_equal(model.predict(X), model.predict(X, n_trees=model.best_iteration_))
    assert_array_equal(load(tmp_path / "m.json").predict(X), model.predict(X))
    assert model.set_params(n_iter_no_change="auto").fit(**parts).params_["n_iter_no_change"] == 17
    assert model.set_params(n_iter_no_change=None).fit(**parts).n_estimators_ == 500
    assert model.best_iteration_ < 100


@pytest.mark.parametrize("cv", [None, 3])
def test_warm_start_equals_an_unbroken_fit(cv):
    X, y = make_table(400)
    parts = {"X": X[:300], "y": y[:300], "X_val": X[300:], "y_val": y[300:]}
    whole = estimator(n_estimators=12, learning_rate=0.5, subsample=0.8, cv=cv).fit(**parts)
    model = clone(whole).set_params(n_estimators=5, warm_start=True).fit(**parts)
    model.set_params(n_estimators=12).fit(**parts)
    assert_same_trees(model, whole)
    assert_allclose(model.validation_loss_, whole.validation_loss_)
    assert_array_equal(model.cv_loss_, whole.cv_loss_)
    assert model.best_iteration_ == whole.best_iteration_
    with pytest.raises(ValueError, match="same rows"):
        model.set_params(n_estimators=14, cv=3).fit(X, y)


@pytest.mark.parametrize("cv", [3, TimeSeriesSplit(3)], ids=["count", "splitter"])
def test_the_choice_survives_saving(cv, tmp_path):
    X, y = make_table(300, n_classes=3)
    model = estimator(3, n_estimators=30, learning_rate=0.8, cv=cv).fit(X, y)
    model.save(tmp_path / "first.json")
    load(tmp_path / "first.json").save(tmp_path / "second.json")
    for copy in load(tmp_path / "second.json"), pickle.loads(pickle.dumps(model)):
        assert copy.best_iteration_ == model.best_iteration_ < 30
        assert_array_equal(raw(copy, X), raw(model, X))
        assert_array_equal(copy.cv_loss_, model.cv_loss_)
        assert_array_equal(copy.oof_prediction_, model.oof_prediction_)
    if cv != 3:
        with pytest.raises(ValueError, match="TimeSeriesSplit"):
            load(tmp_path / "second.json").fit(X, y)


def test_patience_without_a_validation_set_watches_the_training_loss():
    model = estimator(n_estimators=100, learning_rate=1, l2_regularization=0, n_iter_no_change=3)
    with pytest.warns(UserWarning, match="watches the training loss"):
        model.fit([[0], [0], [1], [1]], [0, 2, 4, 6])
    assert model.n_estimators_ == 4


def test_ctrl_c_stops_every_fold():
    X, y = make_table(500)
    estimator(cv=4).fit(X, y)  # An interrupt may also be lost in the compiler's callbacks.
    with ctrl_c(0.3):
        estimator(n_estimators=10**5, cv=4, n_jobs=3).fit(X, y)


def test_the_bar_shows_losses_and_is_quiet_in_a_pipe(capsys):
    X, y = make_table()
    estimator(cv=2).fit(X, y)
    assert "Boosting" not in capsys.readouterr().err
    estimator(cv=2, verbose=True).fit(X, y, X_val=X, y_val=y)
    shown = capsys.readouterr().err
    assert "24/24" in shown
    assert "held-out loss" in shown
