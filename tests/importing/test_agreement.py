"""An imported model predicts and explains as the library that trained it does."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from originals import (
    ACCENTED,
    LIBRARIES,
    XGBOOST_RELEASE,
    Original,
    as_codes,
    assert_close,
    lightgbm,
    make_frame,
    make_numbers,
    predict_numbers,
    xgboost,
)
from scipy import sparse

import stagewise

X, SIGNAL = make_numbers()
TARGETS = {
    "number": SIGNAL,
    "positive": np.exp(SIGNAL / 2),
    "share": 1 / (1 + np.exp(-SIGNAL)),
    "binary": (SIGNAL > 0) * 1,
    "class": np.digitize(SIGNAL, [-0.3, 0.5]),
    "targets": np.c_[SIGNAL, X[:, 0]],
    "labels": np.c_[SIGNAL > 0, X[:, 0] > 0] * 1,
}
QUERIES, VECTORS = {"groups": [20] * 30}, {"multi_strategy": "multi_output_tree"}
LIGHTGBM = [
    *((name, "number", {}) for name in ("l2", "l1", "huber", "fair", "mape", "quantile")),
    *((name, "positive", {}) for name in ("poisson", "gamma", "tweedie")),
    *((name, "class", QUERIES) for name in ("lambdarank", "rank_xendcg")),
    ("cross_entropy", "share", {}),
    ("binary", "binary", {"sigmoid": 0.7}),
    ("multiclass", "class", {"num_class": 3}),
    ("multiclassova", "class", {"num_class": 3, "sigmoid": 2}),
    ("binary", "binary", {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.6}),
    ("l2", "number", {"boosting": "dart", "drop_rate": 0.5}),
    ("l2", "number", {"zero_as_missing": True}),
    ("l2", "number", {"use_missing": False}),
    ("l2", "number", {"min_gain_to_split": 1e9}),
]
DART = {"rate_drop": 0.5} | ({"booster": "dart"} if XGBOOST_RELEASE < (3, 3) else {})
XGBOOST = [
    *((f"reg:{name}error", "number", {}) for name in ("squared", "absolute", "pseudohuber")),
    *((name, "positive", {}) for name in ("count:poisson", "reg:gamma", "reg:tweedie")),
    *((f"rank:{name}", "binary", QUERIES) for name in ("ndcg", "map", "pairwise")),
    ("reg:squaredlogerror", "positive", {}),
    ("reg:quantileerror", "number", {"quantile_alpha": 0.8}),
    ("reg:quantileerror", "number", {"quantile_alpha": [0.1, 0.5, 0.9]}),
    ("reg:logistic", "share", {}),
    ("binary:logistic", "binary", {"base_score": 0.2}),
    ("binary:logistic", "labels", {}),
    ("binary:hinge", "binary", {}),
    ("multi:softprob", "class", {"num_class": 3, "num_parallel_tree": 2, "subsample": 0.6}),
    ("multi:softprob", "class", {"num_class": 3, **VECTORS}),
    ("reg:squarederror", "targets", {}),
    ("reg:squarederror", "targets", VECTORS),
    ("reg:squarederror", "number", DART),
    ("reg:squarederror", "number", {"tree_method": "exact", "gamma": 2}),
    ("reg:squarederror", "number", {"gamma": 1e9}),
]
CASES = [("lightgbm", *case) for case in LIGHTGBM] + [("xgboost", *case) for case in XGBOOST]


@pytest.mark.parametrize(("library", "objective", "target", "params"), CASES, ids=str)
def test_predictions_agree_on_thresholds(tmp_path, library, objective, target, params):
    original = Original(library, tmp_path, X, TARGETS[target], objective=objective, **params)
    model = original.load()
    is_bare = "multi_strategy" in params or 1e9 in params.values()  # No table of splits.
    rows = X if is_bare else original.on_thresholds(X)
    for given in rows, rows.astype(np.float32), rows[:3]:
        assert_close(predict_numbers(model, given), original.predict(given))
    model.save(tmp_path / "ours.json")
    again = stagewise.load(tmp_path / "ours.json")
    assert np.array_equal(predict_numbers(again, X), predict_numbers(model, X))


@pytest.mark.parametrize(
    ("library", "params"),
    [
        ("lightgbm", {"objective": "multiclass"}),
        ("xgboost", {"objective": "multi:softprob"}),
        ("xgboost", {"objective": "multi:softprob", **VECTORS}),
    ],
)
def test_a_softmax_of_two_classes_has_one_score(tmp_path, library, params):
    original = Original(library, tmp_path, X, TARGETS["binary"], num_class=2, **params)
    assert_close(original.load().predict_proba(X), original.predict(X))


def test_raw_outputs_are_scores_or_classes(tmp_path):
    original = Original("xgboost", tmp_path, X, TARGETS["binary"], objective="binary:logitraw")
    assert_close(original.load().decision_function(X), original.predict(X))
    params = {"objective": "multi:softmax", "num_class": 3}
    original = Original("xgboost", tmp_path, X, TARGETS["class"], **params)
    assert np.array_equal(original.load().predict(X), original.predict(X))


def test_infinities_agree_with_lightgbm(tmp_path):
    original = Original("lightgbm", tmp_path, X, SIGNAL)
    rows = np.where(np.abs(X) > 1, np.copysign(np.inf, X), X)
    assert_close(original.load().predict(rows), original.predict(rows))
    # Both spellings occur for a split of missing values from all others.
    text = original.path.read_text()
    assert "inf" in text.partition("Tree=0")[2].partition("end of trees")[0]


@pytest.mark.parametrize("library", LIBRARIES)
def test_large_integers_are_rounded_as_in_the_library(tmp_path, library):
    numbers = 2**30 + np.arange(600)[:, np.newaxis]
    original = Original(library, tmp_path, numbers.astype(float), np.arange(600) / 600)
    for given in numbers, numbers[95:105], pd.DataFrame(numbers):
        assert_close(original.load().predict(given), original.predict(given))


@pytest.mark.parametrize("library", LIBRARIES)
def test_named_categories_agree_from_any_table(tmp_path, library):
    frame, y = make_frame()
    original = Original(library, tmp_path, frame, y, rounds=20)
    model, expected = original.load(), original.predict(frame)
    assert model.schema_.column(2).n_inputs > 1
    reordered = frame.assign(
        town=frame.town.cat.reorder_categories(frame.town.cat.categories[::-1])
    )
    plain = frame.astype({"shop name": object, "town": object, "size": float, "grade": object})
    polars = pl.from_pandas(plain)
    for given in frame, reordered[frame.columns[::-1]], plain, polars, polars.lazy():
        assert_close(model.predict(given), expected)
    for row in range(5):
        for given in frame[row : row + 1], polars.row(row, named=True):
            assert_close(model.predict(given), expected[row : row + 1])
    codes = original.on_thresholds(as_codes(frame))
    for given in codes, codes[:1], as_codes(frame):
        assert_close(model.predict(given), original.predict(given))


def test_a_new_level_is_not_taken_for_one_that_is_spelt_alike(tmp_path):
    frame, y = make_frame()
    original = Original("lightgbm", tmp_path, frame, y)
    for name in "town", "grade":
        frame[name] = frame[name].cat.rename_categories(lambda one: one.replace("1", "1 ").title())
    assert_close(original.load().predict(frame), original.predict(frame))


@pytest.mark.parametrize("library", LIBRARIES)
def test_codes_agree_however_odd(tmp_path, library):
    frame, y = make_frame()
    codes = as_codes(frame) * [1, 1, 3, 1, 1]
    original = Original(library, tmp_path, codes, y, rounds=20, categories=(1, 2, 3))
    model, rows = original.load(), original.on_thresholds(codes)
    for given in rows, rows.astype(np.float32), pd.DataFrame(rows):
        assert_close(model.predict(given), original.predict(np.asarray(given)))
    with pytest.raises(ValueError, match="no names for its levels"):
        model.predict(frame.assign(**{"shop name": 0}).assign(town=0))


@pytest.mark.parametrize(
    ("library", "params"),
    [("lightgbm", {}), ("lightgbm", {"zero_as_missing": True}), ("xgboost", {})],
)
@pytest.mark.parametrize("categories", [(), (1, 2)])
def test_absent_entries_follow_the_library(tmp_path, library, params, categories):
    frame, y = make_frame()
    matrix = sparse.csr_matrix(as_codes(frame))
    original = Original(library, tmp_path, matrix, y, categories=categories, **params)
    matrix.data[::7] = 0  # To XGBoost, a stored zero is not missing.
    model = original.load()
    assert_close(model.predict(matrix), original.predict(matrix))
    expected = sparse.csr_array(original.contributions(matrix[:50])).toarray()
    assert_close(model.shap_values(matrix[:50]), expected[:, :-1])


@pytest.mark.parametrize(
    ("library", "params"),
    [
        ("lightgbm", {"objective": "l2"}),
        ("lightgbm", {"objective": "multiclass", "num_class": 3}),
        ("xgboost", {"objective": "reg:squarederror"}),
        ("xgboost", {"objective": "multi:softprob", "num_class": 3}),
    ],
)
def test_shap_values_are_the_librarys_contributions(tmp_path, library, params):
    frame, y = make_frame()
    y = np.digitize(y, [-0.3, 0.3]) if "num_class" in params else y
    original = Original(library, tmp_path, frame, y, **params)
    model, expected = original.load(), original.contributions(frame[:100]).reshape(100, -1, 6)
    values = model.shap_values(frame[:100]).reshape(100, 5, -1)
    assert_close(values.swapaxes(1, 2), expected[..., :-1])
    assert_close(np.ravel(model.expected_value_), expected[0, :, -1])


def test_early_stopping_is_followed_as_by_the_class_that_saved_it(tmp_path):
    original = xgboost.XGBRegressor(learning_rate=0.9, early_stopping_rounds=3, n_jobs=1)
    original.fit(X[:300], SIGNAL[:300], eval_set=[(X[300:], SIGNAL[300:])], verbose=False)
    original.save_model(path := tmp_path / "model.json")
    model = stagewise.load(path)
    assert model.best_iteration_ == original.best_iteration + 1 < model.n_estimators_
    assert_close(model.predict(X), original.predict(X))
    original.get_booster().save_model(path)
    assert_close(stagewise.load(path).predict(X), original.get_booster().inplace_predict(X))


def test_load_takes_what_the_file_leaves_out(tmp_path):
    frame = pd.DataFrame(np.nan_to_num(X, nan=-999))
    original = xgboost.XGBClassifier(n_estimators=5, missing=-999, n_jobs=1)
    original.fit(frame.to_numpy(), TARGETS["binary"]).save_model(path := tmp_path / "model.json")
    model = stagewise.load(path, feature_names=[*"abcd"], classes=["no", "yes"], missing=-999)
    named = frame.set_axis([*"abcd"], axis=1)[[*"dcba"]]
    assert_close(model.predict_proba(named), original.predict_proba(frame.to_numpy()))
    assert (model.predict(named) == "yes").tolist() == original.predict(frame.to_numpy()).tolist()
    for wrong in {"feature_names": ["a"]}, {"classes": [1, 1]}, {"category_columns": []}:
        with pytest.raises(ValueError, match=next(iter(wrong))):
            stagewise.load(path, **wrong)
    model.save(path)
    with pytest.raises(ValueError, match="are for the files of LightGBM and XGBoost"):
        stagewise.load(path, missing=0)


@pytest.mark.parametrize("library", LIBRARIES)
def test_names_are_matched_as_the_library_rewrote_them(tmp_path, library):
    assert not hasattr(Original(library, tmp_path, X, SIGNAL).load(), "feature_names_in_")
    frame = pd.DataFrame(X)
    original = Original(library, tmp_path, frame, SIGNAL)
    assert_close(original.load().predict(frame[[3, 2, 1, 0]]), original.predict(frame))


def test_lists_of_levels_find_their_columns_or_ask(tmp_path):
    random = np.random.default_rng(0)
    columns = {
        "constant": pd.Categorical(["only"] * 600),
        "count": random.integers(3, size=600),
        "shop": pd.Categorical.from_codes(random.integers(3, size=600), [*"xyz"]),
        "flag": random.integers(2, size=600),
        "band": pd.Categorical.from_codes(random.integers(2, size=600), [*"lh"], ordered=True),
    }
    frame = pd.DataFrame(columns)
    y = as_codes(frame).sum(axis=1)
    original = Original("lightgbm", tmp_path, frame, y)
    with pytest.raises(ValueError, match=r"which of .*'flag', 'band' were pandas categories"):
        original.load()
    model = original.load(category_columns=["shop", "band", "constant"])
    assert_close(model.predict(frame), original.predict(frame))
    original = Original("lightgbm", tmp_path, frame := frame.drop(columns="flag"), y)
    assert_close(original.load().predict(frame), original.predict(frame))


def test_a_custom_objective_gives_raw_scores(tmp_path):
    def objective(scores, data):
        return scores - SIGNAL, np.ones(len(scores))

    booster = lightgbm.train(
        {"objective": objective, "verbose": -1}, lightgbm.Dataset(X, SIGNAL), 3
    )
    booster.save_model(path := tmp_path / "model.txt")
    assert_close(stagewise.load(path).predict(X), booster.predict(X))


@pytest.mark.parametrize("library", LIBRARIES)
def test_line_ends_and_a_byte_order_mark_change_nothing(tmp_path, library):
    frame, y = make_frame()
    original = Original(library, tmp_path, frame, y)
    text = original.path.read_text()
    text = json.dumps(json.loads(text), indent=2) if library == "xgboost" else text
    original.path.write_text(text, "utf-8-sig", newline="\r\n")
    assert_close(original.load().predict(frame), original.predict(frame))


def test_earlier_releases_of_xgboost_keep_their_own_rules(tmp_path):
    def load_as_of(version, original):
        content = json.loads(original.path.read_text()) | {"version": version}
        original.path.write_text(json.dumps(content))
        return original.load()

    params = {"objective": "reg:quantileerror", "quantile_alpha": [0.49, 0.5]}
    original = Original("xgboost", tmp_path, X, SIGNAL, **params)
    assert_close(
        load_as_of([3, 3, 0], original).predict(X), original.predict(X, output_margin=True)
    )
    # Those releases cut the names of levels short unless they are ASCII.
    frame, y = make_frame()
    frame["shop name"] = frame["shop name"].cat.rename_categories({ACCENTED: "é"})
    model = load_as_of([3, 3, 0], original := Original("xgboost", tmp_path, frame, y))
    assert_close(model.predict(as_codes(frame)), original.predict(frame))
    with pytest.raises(ValueError, match=r"'shop name' .* no names for its levels"):
        model.predict(frame)


def test_only_the_rounding_of_xgboosts_sums_differs(tmp_path):
    original = Original("xgboost", tmp_path, X, 1e4 * SIGNAL, rounds=50, base_score=0)
    trees = json.loads(original.path.read_text())["learner"]["gradient_booster"]["model"]["trees"]
    leaves = original.predict(X, pred_leaf=True).astype(int).T
    values = [
        np.float32(one["split_conditions"])[at] for one, at in zip(trees, leaves, strict=True)
    ]
    assert np.array_equal(original.load().predict(X), sum(np.float64(values)))
