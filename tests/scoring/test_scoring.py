"""`scoring`, against scikit-learn's scorers applied to the fitted model."""

import copy

import numpy as np
import pytest
from loans import make_loans
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import (
    average_precision_score,
    get_scorer,
    make_scorer,
    mean_pinball_loss,
    roc_auc_score,
)
from sklearn.model_selection import KFold, cross_val_score

from stagewise import (
    GradientBoostingClassifier,
    GradientBoostingRanker,
    GradientBoostingRegressor,
    GradientBoostingSurvival,
    load,
)
from stagewise.scoring.formulas import OF_COUNTS, OF_NUMBERS, OF_PROBABILITIES
from stagewise.scoring.ranks import RankedClasses

X, y, weights, chances = make_loans(1500)
FIT, VAL = slice(900), slice(900, None)
SMALL = {"n_estimators": 6, "max_depth": 2, "learning_rate": 0.7}
AMOUNTS = np.exp(X[:, 0]) * weights
THREE = np.digitize(X[:, 0] + weights, [0.5, 1.5])


def fit_held(model, targets, given=None, callbacks=None, **by_row):
    by_row["sample_weight"] = given
    arguments = {name: one[FIT] for name, one in by_row.items() if one is not None}
    arguments |= {f"{name}_val": one[VAL] for name, one in by_row.items() if one is not None}
    held = {"X_val": X[VAL], "y_val": targets[VAL]}
    return model.fit(X[FIT], targets[FIT], **held, **arguments, callbacks=callbacks)


def at_round(model, number):
    other = copy.copy(model)
    other.best_iteration_ = number
    return other


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
@pytest.mark.parametrize("given", [None, weights], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    ("model", "targets", "scorers"),
    [
        (
            GradientBoostingClassifier(class_weight={1: 3}, threshold=0.4),
            y,
            ["roc_auc", "average_precision", *OF_COUNTS, *OF_PROBABILITIES, "f1_weighted"],
        ),
        (
            GradientBoostingClassifier(),
            THREE,
            ["roc_auc_ovr", "accuracy", "f1_macro", "neg_log_loss"],
        ),
        (
            GradientBoostingClassifier(),
            np.column_stack([y, THREE > 0, THREE > 1]),
            ["roc_auc", "f1_micro"],
        ),
        (
            GradientBoostingRegressor(loss="gamma"),
            AMOUNTS,
            [*OF_NUMBERS, "neg_mean_gamma_deviance"],
        ),
        (GradientBoostingRegressor(), np.column_stack([AMOUNTS, y]), ["r2"]),
        (
            GradientBoostingRegressor(),
            AMOUNTS,
            [make_scorer(mean_pinball_loss, alpha=0.9, greater_is_better=False)],
        ),
    ],
    ids=["two", "three", "labels", "amounts", "targets", "function"],
)
def test_each_round_is_scored_as_scikit_learn_would(model, targets, scorers, given):
    seen, options = [], {} if given is None else {"sample_weight": given[VAL]}
    model = fit_held(clone(model).set_params(**SMALL, scoring=scorers), targets, given, seen.append)
    for progress in seen[::5]:  # The first round has many ties.
        staged = at_round(model, progress.round)
        expected = [get_scorer(one)(staged, X[VAL], targets[VAL], **options) for one in scorers]
        assert_allclose([*progress.scores.values()], expected, rtol=1e-9)
    assert [next(iter(one.scores.values())) for one in seen] == model.validation_score_.tolist()
    assert model.best_iteration_ == model.validation_score_.argmax() + 1
    assert model.cv_score_ is None


def test_ranks_that_differ_in_their_last_bits_or_tie_at_zero():
    scores = np.round(X[:, 0]) * (1 + np.round(X[:, 1]) * 2.0**-50)
    expected = [
        one(y, scores, sample_weight=weights) for one in (roc_auc_score, average_precision_score)
    ]
    assert_allclose(RankedClasses(y > 0, weights).measure(scores), expected)


def test_rankers_and_survival_models():
    groups, seen = np.arange(len(y)) // 10, []
    ranker = GradientBoostingRanker(**SMALL, scoring=["ndcg@3", "ndcg", "r2"])
    fit_held(ranker, THREE, callbacks=seen.append, groups=groups)
    ndcg = ranker.evaluate(X[VAL], THREE[VAL], groups=groups[VAL]).ndcg
    r2 = get_scorer("r2")(ranker, X[VAL], THREE[VAL])
    expected = {"ndcg@3": ndcg[3], "ndcg": ndcg[10], "r2": r2}
    assert seen[ranker.best_iteration_ - 1].scores == pytest.approx(expected)
    outcomes = np.column_stack([AMOUNTS, X[:, 3] > -1])
    for loss in "cox", "aft":
        model = GradientBoostingSurvival(**SMALL, loss=loss, scoring="concordance")
        fit_held(model, outcomes, weights)
        best = model.score(X[VAL], outcomes[VAL], weights[VAL])
        assert model.validation_score_.max() == pytest.approx(best)


def test_an_exposure_is_part_of_what_is_scored():
    counts, model = np.round(AMOUNTS), GradientBoostingRegressor(**SMALL, loss="poisson")
    fit_held(model.set_params(scoring="neg_mean_absolute_error"), counts, exposure=weights)
    errors = model.predict(X[VAL], exposure=weights[VAL]) - counts[VAL]
    assert model.validation_score_.max() == pytest.approx(-np.abs(errors).mean())


def test_a_tuned_threshold_is_tuned_in_each_round():
    model = fit_held(GradientBoostingClassifier(**SMALL, scoring="f1", threshold="f1"), y)
    assert model.validation_score_.max() == pytest.approx(get_scorer("f1")(model, X[VAL], y[VAL]))


def test_folds_stop_together_and_change_no_tree(tmp_path):
    plain = GradientBoostingClassifier(n_estimators=60, max_depth=3, learning_rate=0.3)
    whole = clone(plain).set_params(cv=KFold(3), scoring="roc_auc", n_jobs=1).fit(X, y)
    expected = cross_val_score(clone(plain), X, y, cv=KFold(3), scoring="roc_auc").mean()
    assert whole.cv_score_[-1] == pytest.approx(expected)
    assert_array_equal(whole.predict_proba(X, n_trees=60), plain.fit(X, y).predict_proba(X))
    model = clone(whole).set_params(n_estimators=10**9, n_iter_no_change=9, n_jobs=3).fit(X, y)
    assert model.best_iteration_ == model.cv_score_.argmax() + 1 == model.n_estimators_ - 9
    assert_array_equal(model.cv_score_, whole.cv_score_[: model.n_estimators_])
    assert_array_equal(model.oof_prediction_, whole.oof_prediction_)
    model.save(tmp_path / "model.json")
    assert_array_equal(load(tmp_path / "model.json").cv_score_, model.cv_score_)
    model.set_params(scoring=None).fit(X, y)
    assert model.best_iteration_ == model.cv_loss_.argmin() + 1 == model.n_estimators_ - 9


def test_a_callback_prunes_the_folds():
    calls, seen = [], []

    def area(truth, scores):
        calls.append(len(truth))
        return roc_auc_score(truth, scores)

    def prune(progress):
        seen.append((progress.validation_loss, progress.scores["area"]))
        return progress.round == 3 and progress.snapshot().n_estimators_ == 3

    scorer = make_scorer(area, response_method="decision_function")
    model = GradientBoostingClassifier(n_estimators=500, cv=3, scoring=scorer)
    model.fit(X, y, callbacks=prune)
    assert_array_equal(seen, np.column_stack([model.cv_loss_, model.cv_score_]))
    assert len(calls) < 20


@pytest.mark.parametrize("cv", [None, 2])
def test_a_warm_start_equals_an_unbroken_fit(cv):
    whole = fit_held(GradientBoostingClassifier(**SMALL, scoring="roc_auc", cv=cv), y)
    model = fit_held(clone(whole).set_params(n_estimators=3, warm_start=True), y)
    fit_held(model.set_params(n_estimators=6, n_iter_no_change=9), y)
    assert_array_equal(model.validation_score_, whole.validation_score_)
    assert_array_equal(model.cv_score_, whole.cv_score_)


def test_the_default_model():
    model, seen = GradientBoostingClassifier(effort="low", scoring="average_precision"), []
    model.set_params(cv=KFold(3), threshold="f1").fit(X, y, callbacks=seen.append)
    scorer, held = average_precision_score, model.oof_prediction_[:, 1]
    expected = np.mean([scorer(y[test], held[test]) for _, test in KFold(3).split(X)])
    assert model.cv_score_[model.best_iteration_ - 1] == model.cv_score_.max()
    assert model.cv_score_.max() == pytest.approx(expected)
    assert seen[-1].scores["average_precision"] == pytest.approx(expected, abs=0.03)
    assert model.threshold_ < 0.4
    fit_held(model.set_params(cv=None), y, weights)
    found = scorer(y[VAL], model.decision_function(X[VAL]), sample_weight=weights[VAL])
    assert model.validation_score_.max() == pytest.approx(found)


def test_a_fold_that_lacks_a_class_is_left_out():
    rare = np.arange(len(y)) % 700 == 1
    model = GradientBoostingClassifier(**SMALL, cv=KFold(5), scoring="roc_auc").fit(X, rare)
    assert np.isfinite(model.cv_score_).all()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"scoring": "roc_auc", "cv": None}, "no effect without held-out rows"),
        ({"scoring": "auc"}, "Did you mean 'roc_auc'"),
        ({"scoring": roc_auc_score}, r"make_scorer\(f\)"),
        ({"scoring": []}, "scoring must be"),
        ({"scoring": "neg_log_loss", "loss": "hinge"}, "needs probabilities"),
        ({"scoring": make_scorer(lambda truth, said: 1.0)}, "takes no sample_weight"),
        (
            {"scoring": "roc_auc", "cv": [(np.arange(700), 700 + np.flatnonzero(y[700:]))]},
            "undefined",
        ),
        ({"scoring": "concordance", "n_estimators": "auto"}, "get_scorer_names"),
    ],
)
def test_what_cannot_work_is_refused_before_training(params, message):
    model = GradientBoostingClassifier(**SMALL | {"cv": 2} | params)
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, weights, callbacks=lambda _: pytest.fail("It trained."))
