"""Text and categorical columns, with few levels and with many."""

import itertools
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tables import METHODS, assert_same_trees, estimator, make_mixed, raw


@pytest.mark.parametrize("seed", range(8))
def test_a_split_on_few_levels_is_the_best_of_all_subsets(seed):
    random = np.random.default_rng(seed)
    codes, weights = random.integers(7, size=200), random.uniform(1, 4, 200)
    y = random.normal(size=7)[codes] + random.normal(size=200)
    X = {"level": np.array([*"abcdef", None], object)[codes]}
    model = estimator(method="friedman", n_estimators=1, max_depth=1, learning_rate=1)

    def error(subset):
        sides = np.isin(codes, subset), ~np.isin(codes, subset)
        return sum(weights[s] @ (y[s] - np.average(y[s], weights=weights[s])) ** 2 for s in sides)

    subsets = (one for size in (1, 2, 3) for one in itertools.combinations(range(7), size))
    found = weights @ (y - model.fit(X, y, weights).predict(X)) ** 2
    assert found == pytest.approx(min(map(error, subsets)))


@pytest.mark.parametrize("subsample", [1.0, 0.5])
@pytest.mark.parametrize("max_bins", [255, None])
@pytest.mark.parametrize("max_depth", [4, None])
def test_training_and_prediction_part_levels_alike(max_depth, max_bins, subsample):
    X, y = make_mixed(5000)
    X, weights = X.drop(columns="shop"), np.random.default_rng(0).exponential(size=len(y))
    model = estimator(max_depth=max_depth, max_bins=max_bins, subsample=subsample).fit(
        X, y, weights
    )
    assert model.train_loss_[-1] == pytest.approx(
        np.average((y - model.predict(X)) ** 2, 0, weights)
    )


@pytest.mark.parametrize("n_classes", [0, 2, 4])
@pytest.mark.parametrize("n_levels", [5, 30, 31, 400])
def test_levels_are_learnt(n_levels, n_classes):
    random = np.random.default_rng(0)
    codes, effects = (
        random.integers(n_levels, size=12_000),
        random.permutation(n_levels) % (n_classes or 9),
    )
    X = pd.DataFrame({"noise": random.normal(size=len(codes)), "level": codes.astype(str)})
    model = estimator(n_classes, n_estimators=40).fit(X[:10_000], effects[codes][:10_000])
    assert model.score(X[10_000:], effects[codes][10_000:]) > 0.97
    assert list(model.relative_influence()) == ["level", "noise"]
    assert model.feature_importances_.sum() == pytest.approx(1)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("n_ids", [None, 20_000, 2_000, 300])
def test_an_id_earns_nothing_and_costs_nothing(n_ids, n_classes):
    X, y = make_mixed(20_000, n_classes)
    ids = (
        np.arange(len(y))
        if n_ids is None
        else np.random.default_rng(5).integers(n_ids, size=len(y))
    )
    with_id = X.assign(id=[f"id{number}" for number in ids])
    model = estimator(n_classes).fit(with_id, y)
    assert model.relative_influence()["id"] == 0
    assert_array_equal(raw(model, with_id), raw(estimator(n_classes).fit(X, y), X))


def test_a_row_never_sees_its_own_target():
    random = np.random.default_rng(0)
    codes = random.integers(3000, size=12_000)
    X, y = (
        {"level": codes.astype(str)},
        0.5 * random.normal(size=3000)[codes] + random.normal(size=12_000),
    )
    model = estimator(n_estimators=50, max_depth=3).fit(X, y)
    assert model.relative_influence()["level"] == 100
    assert model.train_loss_[-1] > 1  # With its own target, a row's noise would be fitted.


def test_weights_that_follow_the_class_do_not_give_it_away():
    random = np.random.default_rng(0)
    codes = random.integers(6000, size=12_000)
    y = random.random(12_000) < np.where(codes % 2, 0.6, 0.1)
    weights = np.where(y, 7.0, 1.0)
    model = estimator(2, n_estimators=60).fit({"level": codes.astype(str)}, y, weights)
    # Even knowing every level's true rate leaves a weighted log loss of 0.42.
    assert model.relative_influence()["level"] == 100
    assert model.train_loss_[-1] > 0.42


@pytest.mark.parametrize("column", ["colour", "shop"])
def test_an_unseen_level_is_neutral_however_it_is_spelt(column):
    X, y = make_mixed()
    model = estimator(n_estimators=40).fit(X[[column]], y)
    unseen = model.predict({column: ["", "AAA", "nan", "zzz", "è"]})
    assert np.ptp(unseen) == 0
    assert model.predict(X).min() <= unseen[0] <= model.predict(X).max()


def test_an_unseen_level_follows_the_heavier_child():
    X, y = {"level": ["a"] * 6 + ["b"] * 3 + [None] * 2}, [0.0] * 6 + [1.0] * 3 + [5.0] * 2
    model = estimator(method="friedman", n_estimators=1, learning_rate=1)
    assert model.fit(X, y).predict({"level": "c"}) == pytest.approx(0)
    assert model.fit(X, y, [1] * 6 + [9] * 3 + [1] * 2).predict({"level": "c"}) == pytest.approx(1)


def test_every_library_and_type_gives_the_same_model():
    X, y = make_mixed()
    text = ["colour", "shop"]
    backwards = {
        name: [*sorted(X[name].dropna().unique(), reverse=True), "unused"] for name in text
    }
    polars = pl.from_pandas(X)
    arrow = pa.Table.from_pandas(X)
    frames = [
        X.astype(dict.fromkeys(text, object)),
        X.convert_dtypes(),
        X.convert_dtypes(dtype_backend="pyarrow"),
        X.astype({name: pd.CategoricalDtype(backwards[name], ordered=True) for name in text}),
        X.set_axis(np.arange(len(X))[::-1]),
        polars,
        polars.cast(dict.fromkeys(text, pl.Categorical)),
        polars.cast({name: pl.Enum(backwards[name]) for name in text}),
        arrow,
        pa.concat_tables(
            pa.Table.from_pandas(part.astype(dict.fromkeys(text, "category")), preserve_index=False)
            for part in (X[:900], X[900:])
        ),
        polars.to_dict(as_series=False),
    ]
    expected = estimator().fit(X, y)
    for frame in frames:
        assert_same_trees(estimator().fit(frame, y), expected)
        assert_array_equal(expected.predict(frame), expected.predict(X))


def test_one_row_at_a_time_and_bare_arrays():
    X, y = make_mixed()
    model = estimator().fit(X, y)
    expected = model.predict(X)[:25]
    assert_array_equal([model.predict(row)[0] for row in X[:25].to_dict("records")], expected)
    assert_array_equal(
        [model.predict(pl.DataFrame([row]))[0] for row in pl.from_pandas(X[:25]).to_dicts()],
        expected,
    )
    assert_array_equal(model.predict(X[:25].to_numpy()), expected)
    with pytest.raises(ValueError, match="'colour' holds numbers"):
        model.predict(np.ones((3, X.shape[1])))


def test_words_that_look_missing_are_levels():
    words = np.array(["NA", "nan", "None", "", None, np.nan, pd.NA] * 5, object)
    X, y = pd.DataFrame({"word": words}, dtype=object), np.array([1.0, 2, 3, 4, 9, 9, 9] * 5)
    model = estimator(method="friedman", n_estimators=1, learning_rate=1, max_depth=4).fit(X, y)
    assert_allclose(model.predict(X), y)


def test_accents_match_in_either_unicode_form():
    model = estimator().fit({"town": ["Sète", "Sete", "Nice"] * 9}, [1.0, 0.0, 0.0] * 9)
    assert model.predict({"town": unicodedata.normalize("NFD", "Sète")}) == model.predict(
        {"town": "Sète"}
    )


def test_numbered_levels_match_by_value_or_not_at_all():
    y = [0.0, 5.0, 1.0] * 9
    model = estimator().fit(pd.DataFrame({"code": pd.Categorical([1, 2, 3] * 9)}), y)
    expected = model.predict({"code": [1, 2, 3]})
    assert len(set(expected)) == 3
    assert_array_equal(model.predict({"code": [1.0, 2.0, 3.0]}), expected)
    assert_array_equal(model.predict({"code": ["1", "2.0", " 3"]}), expected)
    with pytest.raises(ValueError, match="holds numbers, but 'one' is not one"):
        model.predict({"code": ["one"]})
    with pytest.raises(ValueError, match="holds numbers, such as 1234"):
        estimator().fit({"code": ["01234", "b", "c"] * 9}, y).predict({"code": [1234]})


@pytest.mark.parametrize("marks", [[1], [False, True], np.array([1]), ["code"], ("code",)])
def test_integer_codes_can_be_marked(marks):
    random = np.random.default_rng(0)
    codes, x = random.integers(12, size=500), random.normal(size=500)
    X, y = np.column_stack([x, codes]), codes % 2 + x
    given = pd.DataFrame(X, columns=["x", "code"]) if "code" in list(marks) else X
    model = estimator(categorical_features=marks).fit(given, y)
    assert_same_trees(model, estimator().fit({"x": x, "code": [f"{code:02}" for code in codes]}, y))


def test_wrong_columns_are_named():
    X, y = make_mixed()
    with pytest.raises(ValueError, match="Did you mean 'colour'"):
        estimator(categorical_features=["color"]).fit(X, y)
    with pytest.raises(ValueError, match="'size' holds numbers, but 'big' is not one"):
        estimator().fit(X, y).predict(X.assign(size="big"))
    with pytest.raises(ValueError, match="'x' mixes numbers and text"):
        estimator().fit(pd.DataFrame({"x": [1.5, 2.5, "?"]}), [1, 2, 3])
    with pytest.raises(ValueError, match="'x' has type List"):
        estimator().fit(pl.DataFrame({"x": [[1], [2]]}), [1, 2])


@pytest.mark.parametrize("method", METHODS)
def test_rows_of_weight_zero_leave_no_trace_in_levels(method):
    X, y = make_mixed()
    weights = np.random.default_rng(0).choice([0, 1, 2.5], len(y))
    X.loc[weights == 0, "colour"], kept = "ghost", weights > 0
    model, expected = estimator(method=method).fit(X, y, weights), estimator(method=method)
    expected.fit(X[kept], y[kept], weights[kept])
    assert_same_trees(model, expected)
    assert_array_equal(model.predict(X), expected.predict(X))


@pytest.mark.parametrize(("scale", "shift"), [(1e-12, 0), (1e30, 0), (1, 1e9)])
def test_statistics_follow_the_scale_of_y(scale, shift):
    X, y = make_mixed()
    found = (estimator().fit(X, y * scale + shift).predict(X) - shift) / scale
    assert_allclose(found, estimator().fit(X, y).predict(X), atol=1e-5)


def test_threads_do_not_change_a_model_with_levels():
    X, y = make_mixed(60_000, 3)
    params = {"n_estimators": 3, "subsample": 0.8, "max_features": 0.7}
    one, *others = (estimator(3, n_jobs=n_jobs, **params).fit(X, y) for n_jobs in (1, 2, 7))
    for other in others:
        assert_same_trees(one, other)
