"""LightGBM itself reads an exported model, and gives our scores to the last bit."""

import functools
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from dated import diverging, make_panel
from derived_models import fit_every_kind, fit_few_levels
from edges import edge_rows
from scipy import sparse
from sklearn.exceptions import NotFittedError
from tables import estimator, make_mixed, make_table
from tasks import Counts, every_loss
from texts import make_messages

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor

lightgbm = pytest.importorskip("lightgbm")


@pytest.fixture
def export(tmp_path):
    def export(model, **options):
        model.to_lightgbm(tmp_path / "model.txt", **options)
        return lightgbm.Booster(model_file=tmp_path / "model.txt")

    export.path = tmp_path / "model.txt"
    return export


def raw_scores(booster, rows):
    return booster.predict(rows, raw_score=True, num_threads=1)


def assert_same_scores(booster, model, X, **options):
    found = raw_scores(booster, model.tree_inputs(X))
    np.testing.assert_array_equal(found, model.predict_raw(X, **options))


@functools.cache
def fit_mixed(n_classes=0, dates=True):
    X, y = make_mixed(1500, n_classes)
    X = X if dates else X.drop(columns="visit")
    return estimator(n_classes, n_estimators=12, max_depth=5).fit(X, y), X


@functools.cache
def fit_forecast():
    X, y = make_panel(diverging, n_days=200, n_series=4)
    model = GradientBoostingRegressor(effort="low", learning_rate=0.5, n_jobs=1).fit(X, y)
    assert model.time_column_ == "day"
    return model, pd.concat([X[::9], X[::9].assign(day=X["day"] + pd.Timedelta(days=200))])


@every_loss
def test_every_loss_keeps_its_scores_and_any_link_that_lightgbm_has(task, export):
    X, signal = make_table(200, missing=0.1)
    model = task.fit(X, signal)
    booster, scores = export(model), model.predict_raw(X)
    assert_same_scores(booster, model, edge_rows(model, X, most=5))
    predict = model.decision_function if hasattr(model, "classes_") else model.predict
    expected = getattr(model, "predict_proba", predict)(X)
    if scores.ndim < expected.ndim:
        expected = expected[:, 1]
    without_link = (
        model.params_.get("own_link")
        or str(task).startswith(("quantile-numbers-[", "poisson-count_pairs", "exponential-three"))
        or str(task).endswith("extreme")
    )
    predicted = booster.predict(X, num_threads=1)
    np.testing.assert_allclose(predicted, scores if without_link else expected, rtol=1e-12)


def test_offsets_and_exposures_are_left_out(export):
    X, y = make_table(100)
    model = estimator(loss="poisson").fit(X, np.exp(y), exposure=np.exp(X[:, 0]))
    np.testing.assert_allclose(
        export(model).predict(X), model.predict(X, exposure=np.ones(100)), 1e-14
    )
    custom = estimator(loss=Counts()).fit(X, np.exp(y), offset=X[:, 0])
    assert_same_scores(export(custom), custom, X, offset=np.zeros(100))


@pytest.mark.parametrize("n_classes", [0, 3])
@pytest.mark.parametrize("n_trees", [None, 0, 1, 5])
def test_categories_and_dates_on_their_edges(n_classes, n_trees, export):
    model, X = fit_mixed(n_classes)
    rows = edge_rows(model, X, repeats=4, most=20)
    assert_same_scores(export(model, n_trees=n_trees), model, rows, n_trees=n_trees)


def test_derived_inputs(export):
    model, _, rows = fit_every_kind()
    assert_same_scores(export(model), model, rows)
    model, X = fit_few_levels()
    assert_same_scores(export(model), model, X)


def test_the_default_model_with_vector_leaves_and_after_an_update(export):
    X, y = make_mixed(700, 12)
    X = X.drop(columns="visit")
    model = GradientBoostingClassifier(effort="low", learning_rate=0.7, cv=2, n_jobs=1).fit(X, y)
    assert model.forest_.shares_trees
    assert_same_scores(export(model), model, edge_rows(model, X, most=5))


def test_updated_and_compacted_models(export):
    X, y = make_mixed(1200)
    X = X.drop(columns="visit")
    model = estimator().fit(X[:600], y[:600])
    later = X[600:].assign(colour=[f"new {at % 40}" for at in range(600)])
    model.update(later, y[600:] + np.arange(600) % 40)
    rows = pd.concat([X, later, edge_rows(model, X, most=5)])
    assert model.n_estimators_ > 8
    assert_same_scores(export(model), model, rows)
    small = model.compact(rows[:1000], max_bytes=30_000)
    assert_same_scores(export(small), small, rows)


def test_forecasts_and_text(export):
    model, rows = fit_forecast()
    assert_same_scores(export(model), model, rows)
    X, y = make_messages(400)
    model = estimator(text_features=["message"]).fit(X, y)
    assert_same_scores(export(model), model, make_messages(100, seed=1)[0])


EXTREMES = {
    "near zero": np.array(
        [-1, -2e-35, -1e-35, -1e-40, -5e-324, 0, 5e-324, 1e-300, 1e-35, 2e-35, 1]
    ),
    "around zero": np.array([-1.0, 1.0]),
    "at the zero threshold": 1.0000000180025095e-35 * (1 + 2e-16 * np.arange(-4, 5)),
    "infinite": np.array([-np.inf, -1.7976931348623157e308, 0, 1.7976931348623157e308, np.inf]),
    "only missing": np.array([np.nan, 3.0]),
    "huge integers": np.append(2**62 + np.arange(9), [-(2**63), 1 - 2**63, -1, 0, 1, 2**63 - 1]),
    "unsigned": np.uint64(2**64 - 1) - np.arange(9, dtype=np.uint64),
    "float32": np.float32([-3e38, -1e-45, 0, 1e-45, 0.1, np.nextafter(0.1, 1), 3e38]),
}


@pytest.mark.parametrize("values", EXTREMES.values(), ids=EXTREMES)
@pytest.mark.parametrize("max_bins", [None, 255])
def test_values_that_lightgbm_cannot_tell_apart(values, max_bins, export):
    X, y = np.tile(values, 5)[:, np.newaxis], np.tile(np.sin(np.arange(len(values))), 5)
    model = estimator(max_bins=max_bins, min_samples_leaf=1, max_depth=8, l2_regularization=0).fit(
        X, y
    )
    assert len(np.unique(model.predict(X))) == len(np.unique(values))
    booster = export(model)
    for rows in X, edge_rows(model, X), np.concatenate(list(EXTREMES.values()))[:, np.newaxis]:
        assert_same_scores(booster, model, rows)
        assert_same_scores(booster, model, sparse.csr_array(rows))
    assert booster.dump_model()["tree_info"]


def test_a_threshold_of_minus_infinity_sends_no_value_left(export):
    X = np.tile([[-np.inf], [0.0], [np.nan]], (20, 1))
    model = estimator(max_depth=1).fit(X, np.tile([0, 5, 6], 20))
    forest = replace(model.forest_, thresholds=(np.array([-np.inf]),))
    model._adopt(replace(model._model, forest=forest))
    assert_same_scores(export(model), model, X)


def test_numbers_are_taken_as_they_are(export):
    X, y = make_table(missing=0.1)
    model = estimator().fit(X, y)
    np.testing.assert_array_equal(model.tree_inputs(X), X)
    np.testing.assert_array_equal(raw_scores(export(model), X), model.predict(X))
    assert (model.tree_inputs(sparse.csc_array(np.nan_to_num(X))) != np.nan_to_num(X)).sum() == 0


def test_a_frame_of_categories_is_taken_as_it_is(export):
    X, y = make_mixed(1500)
    random = np.random.default_rng(0)
    X = X.drop(columns="visit").assign(
        year=random.choice([2019, 2021, 2024], len(X)),
        zip=random.choice([94110, -5, 10001], len(X)),
        flag=random.random(len(X)) < 0.5,
        dose=random.choice([0.5, 1, 2.5], len(X)),
        grade=pd.Categorical(random.choice([*"LMH"], len(X)), [*"LMH"], ordered=True),
    )
    y = y + X["year"] % 3 + X["zip"] % 7 + X["flag"] + X["dose"] + X["grade"].cat.codes
    names = ["colour", "shop", "year", "zip", "flag", "dose"]
    X = X.astype(dict.fromkeys(names, "category"))
    model = estimator(n_estimators=30).fit(X, y)
    assert model.schema_.target_encoded
    booster = export(model)
    assert booster.feature_name() == list(X.columns)
    rows = X[:200].copy()
    for name in names:  # Neither the order of the levels nor their number matters.
        rows[name] = rows[name].cat.reorder_categories(rows[name].cat.categories[::-1])
        rows[name] = rows[name].cat.remove_unused_categories()
    rows.loc[::7, ["shop", "year", "grade"]] = None
    np.testing.assert_array_equal(raw_scores(booster, rows), model.predict(rows))
    assert_same_scores(booster, model, edge_rows(model, X, repeats=30, most=3))
    np.testing.assert_array_equal(model.tree_inputs(pl.from_pandas(X)), model.tree_inputs(X))


@pytest.mark.parametrize("n_levels", [4, 60])
@pytest.mark.parametrize(("n_rare", "n_missing"), [(150, 20), (20, 150), (0, 0)])
def test_a_frame_is_exact_for_the_commoner_of_unseen_and_missing(
    n_levels, n_rare, n_missing, export
):
    cells = [f"level {at % n_levels}" for at in range(900)]
    cells += [f"rare {at}" for at in range(n_rare)] + [None] * n_missing
    y = np.concatenate([np.sin(np.arange(900) % n_levels), [3] * n_rare, [-3] * n_missing])
    model = estimator(text_features=None).fit(pd.DataFrame({"x": cells}, dtype="category"), y)
    rows = pd.DataFrame({"x": ["level 1", "new", None]}, dtype="category")
    booster, (known, unseen, missing) = export(model), model.predict(rows)
    assert (unseen == missing) == (n_rare == n_missing)
    assert_same_scores(booster, model, rows)
    commoner = unseen if n_rare > n_missing else missing
    assert raw_scores(booster, rows).tolist() == [known, commoner, commoner]


def test_an_array_of_whole_categories_is_taken_as_it_is(export):
    random = np.random.default_rng(0)
    X = np.column_stack([random.choice([1, 5, 40, np.nan], 900), random.integers(90, size=900) * 3])
    y = np.sin(np.nan_to_num(X)).sum(axis=1)
    model = estimator(categorical_features=[0, 1]).fit(X, y)
    np.testing.assert_array_equal(model.tree_inputs(X), X)
    rows = np.vstack([X, [[2, 4], [0, np.nan]]])
    np.testing.assert_array_equal(raw_scores(export(model), rows), model.predict(rows))


def test_odd_names_and_levels(export):
    names = ["a b", "a_b", "", 'say "x"\\', "new\nTree=0", "größe 年", "[1:2],{}", 7, "7", "\x00\t"]
    X, y = make_table(200, len(names))
    X = pd.DataFrame(X, columns=names).assign(kind=np.where(y > 0, 'é"\n]', "unseen 2"))
    model = estimator().fit(X, y)
    booster = export(model)
    assert len(set(booster.dump_model()["feature_names"])) == len(names) + 1
    assert booster.feature_name()[5] == "größe_年"
    rows = X.astype({"kind": "category"})
    np.testing.assert_array_equal(raw_scores(booster, rows), model.predict(X))


@pytest.mark.parametrize("weights", [None, "whole", "uneven"])
@pytest.mark.parametrize("n_classes", [0, 3])
def test_lightgbms_shap_values_are_ours(weights, n_classes, export):
    X, y = make_mixed(500, n_classes)
    X, random = X[["size", "colour", "member"]], np.random.default_rng(0)
    given = {"whole": random.integers(1, 4, 500), "uneven": random.exponential(0.01, 500)}
    model = estimator(n_classes).fit(X, y, given.get(weights))
    parts = export(model).predict(model.tree_inputs(X), pred_contrib=True).reshape(len(X), -1, 4)
    ours = model.shap_values(X).reshape(len(X), 3, -1).transpose(0, 2, 1)
    np.testing.assert_allclose(parts[..., :3], ours, atol=1e-6 if weights == "uneven" else 1e-12)


@pytest.mark.parametrize("fit", [fit_forecast, functools.partial(fit_mixed, dates=False)])
def test_counts_are_positive_and_add_up(fit, export):
    model, X = fit()
    booster = export(model)

    def count(node):
        if "leaf_value" in node:
            assert node["leaf_count"] > 0
            return node["leaf_count"]
        assert node["internal_count"] == count(node["left_child"]) + count(node["right_child"])
        return node["internal_count"]

    for tree in booster.dump_model()["tree_info"]:
        count(tree["tree_structure"])
    parts = booster.predict(model.tree_inputs(X[-20:]), pred_contrib=True)
    np.testing.assert_allclose(parts.sum(axis=1), model.predict_raw(X[-20:]), atol=1e-8)


def test_tree_explainer_reads_the_file(export):
    shap = pytest.importorskip("shap")
    X, y = make_mixed(500, 2)
    X = X[["size", "colour", "member"]]
    model = estimator(2).fit(X, y)
    booster, inputs = export(model), model.tree_inputs(X)
    np.testing.assert_allclose(shap.TreeExplainer(booster)(inputs).values, model.shap_values(X))
    pytest.importorskip("shap", "0.55")  # With a background, 0.51 misreads any set of levels.
    found = shap.TreeExplainer(booster, inputs[:20]).shap_values(inputs[:50])
    np.testing.assert_allclose(found, model.shap_values(X[:50], X[:20]), atol=1e-6)
    explainer = shap.TreeExplainer(booster, inputs[:20], model_output="probability")
    totals = explainer.expected_value + explainer.shap_values(inputs[:50]).sum(axis=1)
    np.testing.assert_allclose(totals, model.predict_proba(X[:50])[:, 1], atol=1e-6)


@pytest.mark.parametrize(("n_classes", "dates"), [(0, True), (2, False), (3, True)])
def test_treelite_reads_the_file(n_classes, dates, export):
    treelite = pytest.importorskip("treelite")
    model, X = fit_mixed(n_classes, dates)
    rows = edge_rows(model, X, repeats=4, most=20)
    export(model)
    loaded = treelite.frontend.load_lightgbm_model(export.path)
    found = treelite.gtil.predict(loaded, model.tree_inputs(rows), nthread=1)[:, 0]
    expected = model.predict_proba(rows) if n_classes else model.predict(rows)[:, np.newaxis]
    np.testing.assert_allclose(found, expected[:, -found.shape[1] :], rtol=1e-6)


def test_compiled_c_gives_the_same_scores(export, tmp_path):
    tl2cgen, treelite = pytest.importorskip("tl2cgen"), pytest.importorskip("treelite")
    rows, y = make_mixed(600)
    rows["size"] = np.where(y < -1, -np.inf, rows["size"].mask(y > 2))
    model = estimator().fit(rows, y)
    export(model, n_trees=4)
    loaded = treelite.frontend.load_lightgbm_model(export.path)
    tl2cgen.export_lib(loaded, "gcc", tmp_path / "model.so", options=["-O0"])
    found = tl2cgen.Predictor(tmp_path / "model.so", nthread=1).predict(
        tl2cgen.DMatrix(model.tree_inputs(rows))
    )
    np.testing.assert_array_equal(found.ravel(), model.predict(rows, n_trees=4))


def test_mistakes_leave_the_old_file(export):
    export.path.write_text("old")
    with pytest.raises(NotFittedError):
        export(estimator())
    with pytest.raises(NotFittedError):
        estimator().tree_inputs([[1.0]])
    with pytest.raises(ValueError, match="n_trees must be"):
        export(fit_mixed()[0], n_trees=99)
    assert export.path.read_text() == "old"
