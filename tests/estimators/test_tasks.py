"""Laws that every loss obeys in a fit, and what is particular to some."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.metrics import d2_pinball_score
from sklearn.model_selection import KFold
from sklearn.utils.class_weight import compute_sample_weight
from tables import assert_same_trees, estimator, make_mixed, make_table
from tasks import (
    TASKS,
    TASKS_OF_EVERY_LOSS,
    Counts,
    LogCosh,
    Logistic,
    every_loss,
    fits_by_method,
    outputs,
)

import stagewise
from stagewise import GradientBoostingRegressor, load

X, SIGNAL = make_table(400, missing=0.05)


def reload(model, path, **options):
    model.save(path / "model.json")
    return load(path / "model.json", **options)


@pytest.mark.parametrize(("task", "params"), fits_by_method(tasks=TASKS_OF_EVERY_LOSS), ids=str)
def test_learns_from_a_mixed_table_and_survives_saving(task, params, tmp_path):
    table, signal = make_mixed(500)
    weights = task.as_weights(np.random.default_rng(0).uniform(0.5, 2, 500))
    model = task.fit(table, signal - 0.3, {"sample_weight": weights}, **{"cv": 2, **params})
    assert model.cv_loss_.min() < model.cv_loss_[0]
    assert model.train_loss_[-1] < model.train_loss_[0]
    assert np.isfinite(model.oof_prediction_).all()
    for again in reload(model, tmp_path), pickle.loads(pickle.dumps(model)):
        assert_array_equal(outputs(again, table), outputs(model, table))
        assert_array_equal(again.oof_prediction_, model.oof_prediction_)
        assert again.params_ == model.params_
    assert_array_equal([*model.staged_predict(table)][-1], model.predict(table))


@every_loss
def test_whole_weights_are_repeated_rows(task):
    copies = task.as_weights(np.random.default_rng(0).integers(4, size=len(X)))
    limits = {"max_depth": 2, "n_estimators": 4, "min_samples_leaf": 1}
    weighted = task.fit(X, SIGNAL, {"sample_weight": copies}, **limits)
    rows = np.repeat(np.arange(len(X)), copies)
    nth_copy = np.arange(len(rows)) - np.searchsorted(rows, rows)
    queries = {name: 4 * ids[rows] + nth_copy for name, ids in task.queries(len(X)).items()}
    repeated = task.fit(X[rows], SIGNAL[rows], queries, **limits)
    assert_allclose(weighted.train_loss_, repeated.train_loss_, rtol=1e-6)
    assert_allclose(outputs(weighted, X[rows]), outputs(repeated, X[rows]), atol=1e-6)


@every_loss
def test_an_offset_stands_for_earlier_rounds(task):
    """A model with its own first rounds as the offset has next to no intercept left to learn."""
    first = task.fit(X, SIGNAL)
    offset = np.squeeze(first._scores(X, None, None).T)
    given = {"offset": offset, "X_val": X, "y_val": task.make_y(SIGNAL), "offset_val": offset}
    second = task.fit(X, SIGNAL, given | task.queries(len(X), "groups_val"))
    assert second.train_loss_[-1] < first.train_loss_[-1]
    assert_allclose(second.validation_loss_, second.train_loss_)
    with pytest.raises(ValueError, match="Pass offset="):
        second.predict(X)


@every_loss
def test_cross_validation_is_a_fit_to_each_fold(task):
    y, folds = task.make_y(SIGNAL), list(KFold(2).split(X))
    model = task.make(n_iter_no_change=None, min_samples_leaf=5)
    queries = task.queries(len(X) // 2) | task.queries(len(X) // 2, "groups_val")
    each = [
        clone(model).fit(X[train], y[train], X_val=X[test], y_val=y[test], **queries)
        for train, test in folds
    ]
    expected = np.mean([one.validation_loss_ for one in each], axis=0)
    model.set_params(cv=folds).fit(X, y, **task.queries(len(X)))
    # The prior of an automatic scale comes from all the rows, and not from each fold's.
    assert_allclose(model.cv_loss_, expected, rtol=1e-5 if task.loss == "aft" else 1e-7)


@every_loss
def test_threads_and_warm_starts_change_nothing(task, tmp_path):
    table, signal = make_table(
        31_000 if task in TASKS else 70_000, 3
    )  # Enough for several threads.
    whole = task.fit(table, signal, n_estimators=3, subsample=0.7, n_jobs=1)
    begun = task.fit(table, signal, n_estimators=1, subsample=0.7, n_jobs=3)
    resumed = reload(begun, tmp_path, loss=None if isinstance(task.loss, str) else task.loss)
    resumed.set_params(warm_start=True, n_estimators=3)
    resumed.fit(table, task.make_y(signal), **task.queries(len(signal)))
    assert_same_trees(whole, resumed)
    assert_array_equal(outputs(resumed, table[:50]), outputs(whole, table[:50]))
    assert_array_equal(resumed.train_loss_, whole.train_loss_)


@every_loss
def test_five_rows_fit_with_defaults(task):
    queries = dict.fromkeys(task.queries(5), np.array([0, 0, 0, 1, 1]))
    signal = [-2.0001, 0, 2.0001, 0.2, 1]
    model = task.fit(X[:5, :1], signal, queries, n_estimators="auto", learning_rate=0.3)
    assert np.isfinite(outputs(model, X[:, :1])).all()


NUMERIC = [task for task in TASKS if task.kind is GradientBoostingRegressor]
REFITTED = [task for task in NUMERIC if task.loss != "squared_error"]


@pytest.mark.parametrize("method", ["newton", "friedman"])
@pytest.mark.parametrize(
    "task", [task for task in REFITTED if not isinstance(task.loss, Counts)], ids=str
)
def test_leaves_minimise_the_loss(task, method):
    weights, y = np.random.default_rng(0).uniform(0.1, 2, len(X)), task.make_y(SIGNAL)
    params = {"n_estimators": 1, "learning_rate": 1, "max_depth": 2, "l2_regularization": 0}
    model = task.make(method=method, min_samples_leaf=30, **params).fit(X, y, weights)
    scores, objective = model._scores(X, None, None), model._loss.bind(y, weights)
    best = objective.evaluate(scores)[0]
    for output, values in enumerate(scores):
        for value in np.unique(values):
            move = np.eye(len(scores))[output][:, None] * (values == value) * 1e-4
            assert best < min(objective.evaluate(scores + way * move)[0] for way in (1, -1)) + 1e-12


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**100])
@pytest.mark.parametrize("task", [task for task in NUMERIC if isinstance(task.loss, str)], ids=str)
def test_the_unit_of_y_does_not_matter(task, scale):
    params = {"min_samples_leaf": 20} | ({"huber_delta": "auto"} if task.loss == "huber" else {})
    y = task.make_y(SIGNAL)
    plain, scaled = (task.make(**params).fit(X, y * factor).predict(X) for factor in (1, scale))
    assert_allclose(scaled / scale, plain, rtol=1e-7)


@pytest.mark.parametrize("loss", ["squared_error", "huber", "tweedie"])
def test_several_targets_are_each_their_own_fit(loss):
    y = pd.DataFrame({"small": np.exp(SIGNAL), "large": 1e6 * np.exp(np.nan_to_num(X[:, 2]))})
    apart = np.column_stack([estimator(loss=loss).fit(X, y[name]).predict(X) for name in y])
    for table in y, pl.from_pandas(y), y.to_numpy(), y.to_dict("list"):
        assert_allclose(estimator(loss=loss).fit(X, table).predict(X), apart)


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, sparse.csr_array])
@pytest.mark.parametrize("dtype", [int, bool])
def test_several_labels_are_each_their_own_fit(convert, dtype):
    y = np.column_stack([SIGNAL > 0, X[:, 0] > 1, np.zeros(len(X))]).astype(dtype)
    model = estimator(2).fit(X, convert(y))
    apart = [estimator(2).fit(X, y[:, label]) for label in range(2)]
    assert_allclose(model.predict_proba(X)[:, :2].T, [one.predict_proba(X)[:, 1] for one in apart])
    assert_array_equal(model.predict(X), model.predict_proba(X) > 0.5)
    assert model.predict(X).dtype == dtype
    assert not model.predict(X)[:, 2].any()


@pytest.mark.parametrize("rounds", [60, "auto"])
def test_quantiles_never_cross_and_keep_their_order(rounds):
    model = estimator(loss="quantile", quantile=[0.6, 0.4, 0.5], learning_rate=0.3, cv=2)
    model.set_params(n_estimators=rounds)
    rows = make_table(1000, seed=1)[0]
    for stage in [*model.fit(X, SIGNAL).staged_predict(rows), model.oof_prediction_]:
        assert (np.diff(stage[:, [1, 2, 0]]) >= 0).all()
    assert_allclose(
        (SIGNAL[:, None] <= model.oof_prediction_).mean(axis=0), model.quantile, atol=0.1
    )
    each = [
        d2_pinball_score(SIGNAL, said, alpha=level)
        for level, said in zip(model.quantile, model.predict(X).T, strict=True)
    ]
    assert min(each) <= model.score(X, SIGNAL) <= max(each)
    assert model.set_params(quantile=[0.5]).fit(X, SIGNAL).predict(X).shape == (len(X), 1)


@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
@pytest.mark.parametrize("rounds", [100, "auto"])
def test_robust_losses_shrug_off_outliers(loss, rounds):
    table, y = make_table(1500)
    spoilt = y[:1000] + 1000 * (np.arange(1000) % 20 == 0)
    model = estimator(loss=loss, n_estimators=rounds).fit(table[:1000], spoilt)
    assert np.mean((model.predict(table[1000:]) - y[1000:]) ** 2) < 0.5 * y.var()


@pytest.mark.parametrize("loss", ["poisson", "gamma", "tweedie", Counts()], ids=str)
def test_exposure_multiplies_the_mean(loss, tmp_path):
    exposure = np.random.default_rng(0).uniform(0.1, 5, len(X))
    y = exposure * np.exp(SIGNAL / 2)
    model = reload(estimator(loss=loss).fit(X, y, exposure=exposure), tmp_path)
    by_offset = estimator(loss=loss).fit(X, y, offset=np.log(exposure))
    assert_allclose(
        model.predict(X, exposure=exposure), by_offset.predict(X, offset=np.log(exposure))
    )
    assert_allclose(
        model.predict(X, exposure=2 * exposure), 2 * exposure * model.predict(X, exposure=1)
    )
    for known in {}, {"offset": exposure}:
        with pytest.raises(ValueError, match="Pass exposure="):
            model.predict(X, **known)


@pytest.mark.parametrize("class_weight", ["balanced", {"b": 3}, {"a": 1, "b": 2, "c": 0.5, "z": 9}])
def test_class_weights_multiply_sample_weights(class_weight, tmp_path):
    y = np.array([*"abc"])[np.digitize(SIGNAL, [-1, 0.2])]
    weights, held = np.arange(len(X)) % 3 + 1, {"X_val": X, "y_val": y}
    if class_weight == "balanced":
        factors = compute_sample_weight("balanced", np.repeat(y, weights))[np.cumsum(weights) - 1]
    else:
        factors = np.array([class_weight.get(label, 1) for label in y])
    model = reload(estimator(3, class_weight=class_weight).fit(X, y, weights, **held), tmp_path)
    expected = estimator(3).fit(X, y, weights * factors, **held, sample_weight_val=factors)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X))
    assert_allclose(model.validation_loss_, expected.validation_loss_)
    assert model.class_weight == class_weight


def test_exponential_probabilities_are_the_shares_of_the_classes():
    x, y = np.repeat([0, 1], 60)[:, None], np.repeat([0, 1, 2, 0, 1, 2], [30, 20, 10, 6, 12, 42])
    for labels in y, y == 2:
        model = estimator(2, loss="exponential", n_estimators=60, learning_rate=0.5).fit(x, labels)
        expected = pd.crosstab(x[:, 0], labels, normalize="index")
        assert_allclose(model.predict_proba([[0], [1]]), expected, atol=1e-6)


def test_a_custom_loss_equals_the_built_in_one_that_it_restates():
    given = {"offset": X[:, 0].clip(-1, 1, where=X[:, 0] == X[:, 0], out=np.zeros(len(X)))}
    ours, theirs = (
        estimator(2, loss=loss).fit(X, SIGNAL > 1, **given) for loss in (Logistic(), "log_loss")
    )
    assert_allclose(ours.forest_.intercept, theirs.forest_.intercept, atol=1e-7)
    assert_allclose(ours.predict_proba(X, **given), theirs.predict_proba(X, **given), atol=1e-7)
    assert isinstance(clone(ours).loss, Logistic)


class Squares(stagewise.Loss):
    def value(self, y, raw):
        return (raw - np.sqrt(y)) ** 2

    def gradient(self, y, raw):
        return 2 * (raw - np.sqrt(y))

    def inverse_link(self, raw):
        return raw**2


def test_what_load_needs_for_a_custom_loss(tmp_path):
    y = 1e4 * np.exp(SIGNAL)
    without = reload(estimator(loss=Counts()).fit(X, y), tmp_path)
    assert_array_equal(reload(without, tmp_path).predict(X), without.predict(X))
    with pytest.raises(ValueError, match=r"Fitting needs.*load\(path, loss=Counts"):
        without.fit(X, y)
    with pytest.raises(ValueError, match="instance of Counts"):
        reload(without, tmp_path, loss=LogCosh())
    with pytest.raises(ValueError, match="this model's is 'squared_error'"):
        reload(estimator().fit(X, y), tmp_path, loss=LogCosh())
    model = estimator(loss=Squares()).fit(X, y)
    roots = estimator(l2_regularization=0).fit(X, np.sqrt(y))
    assert_allclose(model.predict(X), roots.predict(X) ** 2, rtol=1e-4)
    with pytest.raises(ValueError, match=r"inverse_link needs.*load\(path, loss=Squares"):
        reload(model, tmp_path)
    assert_array_equal(reload(model, tmp_path, loss=Squares()).predict(X), model.predict(X))


def altered(**members):
    return type("Mine", (LogCosh,), members)()


@pytest.mark.parametrize(
    ("params", "arguments", "message"),
    [
        ({"loss": "poisson"}, {"y": [-1, -2, 0, 1]}, "y >= 0, but y has 2"),
        ({"loss": "gamma"}, {}, "y > 0, but y has 1"),
        ({"loss": "tweedie"}, {"y": [0, 0, 0, 0]}, "All 4 values of y are zero"),
        ({"loss": "poisson"}, {"X_val": [[1]], "y_val": [-1]}, "y_val.*y >= 0"),
        ({"loss": "poisson"}, {"exposure": [1, 0, -1, 1]}, "zero or negative in 2 rows"),
        ({"loss": "poisson"}, {"exposure": 1, "X_val": [[1]], "y_val": [1]}, "exposure_val"),
        ({}, {"exposure": [1, 1, 1, 1]}, "log link"),
        ({"quantile": 0.9}, {}, "no effect unless loss='quantile'"),
        ({"loss": "poisson", "tweedie_power": 1.1}, {}, "no effect unless loss='tweedie'"),
        ({"loss": "tweedie", "tweedie_power": 2}, {}, "between 1 and 2"),
        ({"loss": "quantile", "quantile": 90}, {}, "between 0 and 1"),
        ({"loss": "quantile", "quantile": [0.5, 0.5]}, {}, "different"),
        ({"loss": "quantile", "quantile": [0.1]}, {"y": np.eye(4)}, "single target"),
        ({}, {"y": np.eye(4), "X_val": [[1]], "y_val": [1]}, "1 columns, but had 4"),
        ({}, {"y": np.ones((4, 1001))}, "1,001 columns"),
        ({"loss": "poison"}, {}, "Did you mean 'poisson'"),
        ({"loss": LogCosh}, {}, "an instance of a stagewise.Loss"),
        ({"loss": altered(link="logit")}, {}, "'identity' or 'log' in a regressor"),
        ({"loss": altered(value=lambda *given: 1.0)}, {}, r"Mine.value must .* shape \(4,\)"),
        ({"loss": altered(gradient=lambda self, y, raw: y * np.nan)}, {}, "Mine.gradient .* NaN"),
        ({"n_classes": 2, "class_weight": {"1": 2}}, {}, "names '1', but the classes are"),
        ({"n_classes": 2, "class_weight": {1: -2}}, {}, "numbers > 0"),
        ({"n_classes": 2, "class_weight": "balanced"}, {"y": np.eye(4)}, "several labels"),
        ({"n_classes": 2}, {"y": np.arange(8).reshape(4, 2)}, "whether a label applies"),
    ],
)
def test_bad_input_is_refused(params, arguments, message):
    with pytest.raises(ValueError, match=message):
        estimator(**params).fit(**{"X": [[1], [2], [3], [4]], "y": [0, 1, 2, 3], **arguments})
