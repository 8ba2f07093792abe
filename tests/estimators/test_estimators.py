"""The scikit-learn surface: parameters, staged prediction, sampling and composition."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator
from tables import METHODS, assert_same_trees, estimator, make_table, raw

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor


@pytest.mark.filterwarnings("ignore")  # The checks provoke warnings on purpose.
@pytest.mark.parametrize(
    "model",
    [
        GradientBoostingRegressor(),
        GradientBoostingClassifier(),
        GradientBoostingClassifier(n_estimators=20),
        GradientBoostingRegressor(method="line_search", n_estimators=30),
        GradientBoostingClassifier(method="friedman", n_estimators=20),
        GradientBoostingClassifier(loss="hinge", n_estimators=20),
    ],
    ids=str,
)
def test_scikit_learn_checks(model):
    passed = 0
    for instance, check in estimator_checks_generator(model):
        # Without a penalty, a leaf of one class predicts it, however light that class is made.
        is_moot = model.method == "friedman" and "class_weight" in check.func.__name__
        if "array_api" not in check.func.__name__ and not is_moot:
            check(instance)
            passed += 1
    assert passed > 50


def test_works_in_a_search_over_a_pipeline():
    X, y = make_table(n_classes=3)
    grid = {"gradientboostingclassifier__n_estimators": [1, 30]}
    search = GridSearchCV(make_pipeline(StandardScaler(), estimator(3)), grid, cv=3).fit(X, y)
    assert search.best_estimator_[-1].n_estimators_ == 30


def test_automatic_values_are_shown():
    X, y = make_table(n_classes=2)

    def chosen(**params):
        values = GradientBoostingClassifier(**params).fit(X, y).params_
        return [values[name] for name in ("method", "max_depth", "max_bins", "l2_regularization")]

    assert chosen(n_estimators=5) == ["newton", 6, 255, 1]
    assert chosen(method="friedman") == ["friedman", 3, None, 0]
    assert chosen(loss="hinge") == ["line_search", 3, None, 0]
    assert chosen(n_estimators=5, max_leaf_nodes=9) == ["newton", None, 255, 1]
    assert chosen(n_estimators=5, max_leaf_nodes=9, max_depth=2, max_bins=9) == ["newton", 2, 9, 1]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"loss": "hnige"}, "Did you mean 'hinge'"),
        ({"method": "freidman"}, "Did you mean 'friedman'"),
        ({"loss": "hinge", "method": "newton"}, "needs method='line_search'"),
        ({"learning_rate": 0}, "learning_rate must be a number > 0"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"n_estimators": 2.5}, "n_estimators must be an integer"),
        ({"max_depth": True}, "max_depth must be"),
        ({"subsample": 1.5}, "subsample must be"),
        ({"min_samples_split": 1}, "min_samples_split must be"),
        ({"max_features": 6}, "only 5 columns"),
        ({"n_jobs": 0}, "n_jobs must be"),
        ({"device": "cuda"}, 'device must be "cpu"'),
    ],
)
def test_bad_parameters_are_named(params, message):
    with pytest.raises(ValueError, match=message):
        estimator(2, **params).fit(*make_table(n_classes=2))


def test_misspelt_parameters_get_the_nearest_name():
    with pytest.raises(TypeError, match="Did you mean 'max_depth'"):
        GradientBoostingRegressor(max_dept=3)
    with pytest.raises(ValueError, match="Did you mean 'learning_rate'"):
        GradientBoostingRegressor().set_params(learningrate=3)


@pytest.mark.parametrize("loss", ["hinge", "squared_error"])
def test_margin_losses_have_no_probabilities(loss):
    model = estimator(2, loss=loss)
    assert not hasattr(model, "predict_proba")
    model.fit(*make_table(n_classes=2)).set_params(loss="log_loss")
    assert not hasattr(model, "staged_predict_proba")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_stages_equal_shorter_fits(n_classes, method):
    X, y = make_table(n_classes=n_classes, missing=0.1)
    params = {"method": method, "subsample": 0.8, "max_features": 3}
    model = estimator(n_classes, **params).fit(X, y)
    short = estimator(n_classes, n_estimators=3, **params).fit(X, y)
    for name in ["predict", "predict_proba", "decision_function"][: 3 if n_classes else 1]:
        stages = list(getattr(model, f"staged_{name}")(X))
        assert len(stages) == 8
        assert_array_equal(stages[2], getattr(short, name)(X))
        assert_array_equal(stages[2], getattr(model, name)(X, n_trees=3))
        assert_array_equal(stages[-1], getattr(model, name)(X))
    assert np.ptp(raw(model, X, n_trees=0), axis=0).max() == 0
    with pytest.raises(ValueError, match="from 0 to 8"):
        model.predict(X, n_trees=9)


@pytest.mark.parametrize("max_bins", [255, None])
@pytest.mark.parametrize("max_depth", [3, 12])
def test_training_and_prediction_send_every_row_the_same_way(max_depth, max_bins):
    X, y = make_table(3000, missing=0.01)
    weights = np.random.default_rng(0).exponential(size=len(y))
    model = estimator(subsample=0.5, max_depth=max_depth, max_bins=max_bins).fit(X, y, weights)
    losses = [np.average((y - stage) ** 2, weights=weights) for stage in model.staged_predict(X)]
    assert_allclose(model.train_loss_, losses, rtol=1e-12)
    assert_array_equal([model.predict(row[None])[0] for row in X[:30]], model.predict(X)[:30])


def test_sampling_follows_the_seed():
    X, y = make_table(4000)
    first, again, other = (
        estimator(subsample=0.25, random_state=seed).fit(X, y) for seed in (1, 1, 2)
    )
    assert_same_trees(first, again)
    assert not np.allclose(first.predict(X), other.predict(X))
    sampled = first.forest_.rows[first.forest_.tree_starts[:-1]]
    assert len(set(sampled)) > 1
    assert sampled.mean() == pytest.approx(1000, rel=0.05)


@pytest.mark.parametrize(
    ("max_features", "share"), [(1, 0.1), (0.5, 0.5), ("sqrt", 0.3), (None, 1)]
)
def test_a_column_is_offered_to_its_share_of_the_nodes(max_features, share):
    X = np.random.default_rng(0).normal(size=(200, 10))
    params = {"n_estimators": 600, "max_depth": 1, "learning_rate": 1e-6}
    forest = estimator(max_features=max_features, **params).fit(X, X[:, 8]).forest_
    assert np.mean(forest.column[forest.tree_starts[:-1]] == 8) == pytest.approx(share, abs=0.06)


def test_a_failed_fit_leaves_the_earlier_model():
    X, y = make_table()
    model = estimator().fit(X, y)
    expected = model.predict(X)
    with pytest.raises(ValueError, match="diverges"):
        model.set_params(learning_rate=1e30, n_estimators=50).fit(X[:, :2], y)
    assert_array_equal(model.predict(X), expected)


def test_progress_shows_only_when_asked_for_or_watched(capsys):
    estimator().fit(*make_table())
    assert "Boosting" not in capsys.readouterr().err
    estimator(verbose=True).fit(*make_table())
    shown = capsys.readouterr()
    assert "8/8" in shown.err
    assert "loss" in shown.err
    assert not shown.out


@pytest.mark.parametrize("params", [{"cv": 2}, {"n_estimators": "auto", "learning_rate": 0.5}])
def test_a_fit_lets_go_of_its_table_at_once(params):
    X, y = make_table()
    table = weakref.ref(X)
    gc.disable()
    try:
        model = estimator(**params).fit(X, y)
        del X
        assert model.n_estimators_
        assert table() is None
    finally:
        gc.enable()


def test_a_classifier_with_an_offset_can_be_scored():
    X, y = make_table(n_classes=2)
    model = estimator(2).fit(X, y, offset=X[:, 0])
    assert model.score(X, y, offset=X[:, 0]) == np.mean(model.predict(X, offset=X[:, 0]) == y)
