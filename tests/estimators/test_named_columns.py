"""A column's name for a weight, offset, exposure or group does what its values would."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from tables import assert_same_trees, estimator

from stagewise import GradientBoostingRanker, GradientBoostingSurvival, load

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": RANDOM.normal(size=600),
        "years": RANDOM.uniform(0.2, 3, 600),
        "area": RANDOM.choice([*"abc"], 600),
        "weight": RANDOM.integers(0, 4, 600).astype(float),
        "known": RANDOM.normal(0, 0.3, 600),
        "holder": np.arange(600) // 4,
    }
)
Y = RANDOM.poisson(TABLE.years * np.exp(TABLE.age + TABLE.known))
X = TABLE[["age", "area"]]
NAMES = {"sample_weight": "weight", "offset": "known", "exposure": "years", "groups": "holder"}
VALUES = {role: TABLE[name] for role, name in NAMES.items()}
KNOWN = {"offset": TABLE.known, "exposure": TABLE.years}
FORMS = {
    "pandas": lambda rows: rows,
    "polars": lambda rows: pl.DataFrame(rows.to_dict("list")),
    "lazy": lambda rows: pl.LazyFrame(rows.to_dict("list")),
    "dict": lambda rows: rows.to_dict("list"),
    "records": lambda rows: rows.to_dict("records"),
}


def counts(**params):
    return estimator(loss="poisson", **params)


@pytest.fixture(scope="module")
def pair():
    return counts(cv=3).fit(TABLE, Y, **NAMES), counts(cv=3).fit(X, Y, **VALUES)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_names_give_the_model_of_their_values(form, pair):
    model, rows = counts(cv=3).fit(form(TABLE), Y, **NAMES), form(TABLE)
    assert_same_trees(model, pair[1])
    assert_array_equal(model.cv_loss_, pair[1].cv_loss_)
    assert model.feature_names_in_.tolist() == ["age", "area"]
    assert_array_equal(model.predict(rows), pair[1].predict(X, **KNOWN))
    assert model.score(rows, Y) == pair[1].score(X, Y, TABLE.weight, **KNOWN)


def test_every_call_reads_the_remembered_columns(pair):
    named, plain = pair
    rows = TABLE.drop(columns=["weight", "holder"])
    for method in "predict", "predict_raw", "predict_interval":
        assert_array_equal(getattr(named, method)(rows), getattr(plain, method)(X, **KNOWN))
    assert_array_equal([*named.staged_predict(rows)], [*plain.staged_predict(X, **KNOWN)])
    assert_array_equal(named.shap_values(rows), plain.shap_values(X))
    assert_array_equal(
        named.partial_dependence(rows, "age").values,
        plain.partial_dependence(X, "age", **KNOWN).values,
    )
    assert named.evaluate(rows, Y).loss == plain.evaluate(X, Y, **KNOWN).loss
    assert str(named.evaluate(TABLE, Y, by="area")) == str(
        plain.evaluate(X, Y, TABLE.weight, by="area", **KNOWN)
    )


def test_one_row(pair):
    expected = pair[0].predict(TABLE)[:1]
    for row in TABLE[:1], TABLE.iloc[0], TABLE.iloc[0].to_dict(), next(TABLE.itertuples()):
        assert_allclose(pair[0].predict(row), expected)


def test_given_values_or_names_come_before_the_remembered_ones(pair):
    named, plain = pair
    rate = plain.predict(X, offset=TABLE.known, exposure=1)
    assert_array_equal(named.predict(TABLE, exposure=1), rate)
    assert_array_equal(plain.predict(TABLE.assign(one=1.0), offset="known", exposure="one"), rate)


def test_they_survive_saving_pickling_and_compacting(pair, tmp_path):
    pair[0].save(tmp_path / "model.json")
    for model in load(tmp_path / "model.json"), pickle.loads(pickle.dumps(pair[0])):
        assert_array_equal(model.predict(TABLE), pair[0].predict(TABLE))
    small = pair[0].compact(TABLE)
    assert_array_equal(small.predict(TABLE), small.predict(X, **KNOWN))


def test_a_validation_set_and_a_warm_start_read_them():
    names, first, later = (
        {"sample_weight": "weight", "exposure": "years"},
        slice(400),
        slice(400, None),
    )
    columns = ["age", "area", "weight", "years"]
    named, held = counts(warm_start=True), {"X_val": TABLE[later], "y_val": Y[later]}
    named.fit(TABLE[columns][first], Y[first], **names, **held)
    named.set_params(n_estimators=12).fit(TABLE[first], Y[first], **held)
    values = {role: TABLE[name][first] for role, name in names.items()}
    values |= {f"{role}_val": TABLE[name][later] for role, name in names.items()}
    plain = counts(n_estimators=12).fit(X[first], Y[first], **values, **held)
    assert_allclose(named.validation_loss_, plain.validation_loss_)
    assert_allclose(named.predict(TABLE), plain.predict(X, exposure=TABLE.years))


def test_the_default_model_its_update_and_calibration():
    params, first, later = {"n_estimators": "auto", "effort": "low"}, slice(80), slice(80, None)
    named = counts(**params).fit(TABLE[first], Y[first], **NAMES)
    plain = counts(**params).fit(X[first], Y[first], **{r: v[first] for r, v in VALUES.items()})
    for method in "update", "calibrate":
        getattr(named, method)(TABLE[later], Y[later])
        getattr(plain, method)(X[later], Y[later], **{r: v[later] for r, v in VALUES.items()})
        assert_array_equal(named.predict_interval(TABLE), plain.predict_interval(X, **KNOWN))
    assert named.last_update_.is_applied


def test_cross_validation_and_searches():
    rows, scoring = TABLE[["age", "years", "area"]], "neg_mean_poisson_deviance"
    expected = []
    for train, test in KFold(3).split(X):
        model = counts(max_depth=2).fit(X.iloc[train], Y[train], exposure=TABLE.years[train])
        predicted = model.predict(X.iloc[test], exposure=TABLE.years[test])
        expected.append(-mean_poisson_deviance(Y[test], predicted))
    options = {"cv": KFold(3), "scoring": scoring}
    found = cross_val_score(counts(max_depth=2), rows, Y, params={"exposure": "years"}, **options)
    assert_allclose(found, expected)
    search = GridSearchCV(counts(), {"max_depth": [2]}, **options).fit(rows, Y, exposure="years")
    assert search.best_score_ == pytest.approx(np.mean(expected))
    assert search.predict(rows).shape == (600,)


def test_classes_with_an_offset_each():
    rows, y = TABLE.assign(zero=0.0, half=TABLE.known / 2), Y.clip(0, 2)
    names = ["zero", "known", "half"]
    named = estimator(3).fit(rows, y, "weight", offset=names)
    offset, others = rows[names].to_numpy(), rows.drop(columns=[*names, "weight"])
    plain = estimator(3).fit(others, y, rows.weight, offset=offset)
    assert_array_equal(named.predict_proba(rows), plain.predict_proba(others, offset=offset))
    assert named.score(rows, y) == plain.score(others, y, rows.weight, offset=offset)
    assert named.reasons(rows).equals(plain.reasons(others, offset=offset))


def test_a_ranker_and_a_survival_model():
    rows, y = TABLE[["age", "holder"]], Y.clip(0, 3)
    ranker = GradientBoostingRanker(n_estimators=3).fit(rows, y, groups="holder")
    assert ranker.score(rows, y) == ranker.score(rows[["age"]], y, groups=rows.holder)
    outcomes = np.c_[TABLE.years, Y > 0]
    model = GradientBoostingSurvival(n_estimators=3).fit(TABLE, outcomes, "weight", offset="known")
    bare = TABLE.drop(columns=["weight", "known"])
    assert model.score(TABLE, outcomes) == model.score(
        bare, outcomes, TABLE.weight, offset=TABLE.known
    )


def test_routing_passes_groups_on_without_a_request():
    groups = TABLE.holder.to_numpy()
    options = {"cv": GroupKFold(2), "params": {"groups": groups}, "error_score": "raise"}
    train, test = next(GroupKFold(2).split(X, Y, groups))
    for model in estimator(cv=3), GradientBoostingRanker(n_estimators=3):
        model.fit(X.iloc[train], Y[train], groups=groups[train])
        queries = {"groups": groups[test]} if model._task == "ranking" else {}
        with sklearn.config_context(enable_metadata_routing=True):
            found = cross_val_score(model, X, Y, **options)
        assert found[0] == model.score(X.iloc[test], Y[test], **queries)
    with sklearn.config_context(enable_metadata_routing=True):  # This fit makes no folds.
        assert np.isfinite(cross_val_score(estimator(), X, Y, **options)).all()


@pytest.mark.parametrize(
    ("params", "rows", "name", "message"),
    [
        ({}, TABLE, "year", "not a column of X. Did you mean 'years'"),
        ({}, TABLE[["age"]].to_numpy(), "years", "X has no names"),
        ({}, TABLE[["years"]], "years", "X has no columns"),
        ({}, TABLE, "area", "exposure must hold only numbers"),
        ({"monotonic_cst": {"years": 1}}, TABLE, "years", "'years', which is no predictor"),
        ({"categorical_features": [2]}, TABLE, "years", "position 2, which may or may not count"),
    ],
)
def test_refusals(params, rows, name, message):
    with pytest.raises(ValueError, match=message):
        counts(**params).fit(rows, Y, exposure=name)


def test_a_missing_column_is_named(pair):
    with pytest.raises(ValueError, match="an exposure from 'years', which X lacks"):
        pair[0].predict(TABLE.drop(columns="years"))


def test_commands_and_sql_read_the_named_columns(run):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.uniform(1, 2, (200, 3)), columns=["age", "years", "weight"])
    claims = pd.Series(random.poisson(rows["age"] * rows["years"]), name="claims")
    model = estimator(loss="poisson", n_estimators=5)
    model.fit(rows, claims, exposure="years", sample_weight="weight").save("model.json")
    rows.assign(claims=claims).to_csv("rows.csv", index=False)
    assert run("predict model.json rows.csv --out found.csv")[0] == 0
    assert_allclose(pd.read_csv("found.csv")["prediction"], model.predict(rows))
    named = run("evaluate model.json rows.csv")
    assert named[0] == 0
    assert named == run("evaluate model.json rows.csv --exposure years --weight weight")
    assert model.to_sql("rows") == model.to_sql("rows", exposure="years")
