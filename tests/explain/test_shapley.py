"""SHAP values, with and without a background, against brute force on `predict_raw`."""

import io
import pickle
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import shap_accuracy
from derived_models import describe, fit_every_kind, fit_on_schema
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from shap_accuracy import brute_force
from tables import estimator, make_mixed, make_table
from tasks import every_task

from stagewise import GradientBoostingRegressor, load, plot
from stagewise.data.derived import Ratio, Sum
from stagewise.data.schema import Schema

SAVED = Path(__file__).parents[1] / "saved"
QUICK_RECIPE = {"n_estimators": "auto", "learning_rate": 0.5, "cv": 2, "n_jobs": 1}


def assert_close(found, expected):
    assert np.shape(found) == np.shape(expected)
    assert_allclose(found, expected, rtol=0, atol=1e-10)


def assert_adds_up(model, X, background=None, n_trees=None):
    values = model.shap_values(X, background, n_trees=n_trees)
    baseline = model.expected_value(n_trees, background=background)
    assert_close(baseline + values.sum(axis=1), model.predict_raw(X, n_trees=n_trees))


def distance(values, truth):
    return np.abs(values - truth).sum() / np.abs(truth).sum()


def read_saved():
    model = load(SAVED / "version3_default.json")
    return model, pd.read_csv(SAVED / "version3_default.csv")[list(model.feature_names_in_)]


def fit_with_score(n_columns, n_scored):
    """Return a table, and a model that splits a ratio, a sum and a score of `n_scored` columns."""
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(300, n_columns))).add_prefix("x")
    derived = (
        Sum(*describe(X, *X.columns[:n_scored]), random.normal(size=n_scored), np.zeros(n_scored)),
        Sum(*describe(X, "x2", "x0"), np.array([1, -0.5]), np.zeros(2)),
        Ratio(*describe(X, "x0", "x1")),
    )
    schema = Schema(n_columns, tuple(X), {}, derived)
    return X, fit_on_schema(schema, X, max_depth=3, max_features=0.5)


@pytest.fixture(scope="module")
def product():
    X, y = shap_accuracy.make_table("product", 1500, 0)
    return X, GradientBoostingRegressor(n_jobs=1).fit(X, y)


@pytest.fixture
def walks_every_table(monkeypatch):
    monkeypatch.setattr("stagewise.explain.interventional._MOST_COLUMNS_NOT_TRAVERSED", 0)


def test_shap_values_follow_the_row():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(1500, 4)), columns=["a", "b", "c", "noise"])
    y = X.a + X.b + X.c + 0.3 * random.normal(size=1500)
    model = GradientBoostingRegressor(n_jobs=1).fit(X, y)
    # In the last two rows the terms cancel.
    for terms in [-1.0, 2.0, 2.0], [1.5, -1.5, 0.0], [1.0, -0.5, -0.5 + 1e-12]:
        values = model.shap_values(dict(zip(X, [*terms, 0.0], strict=True)))
        assert values[0] == pytest.approx([*terms, 0], abs=0.3)


@pytest.mark.parametrize(
    "kind", ["product", "ratio", "category pairs", "correlated", "flags and counts", "two classes"]
)
def test_the_default_model_is_about_as_near_as_a_plain_one(kind):
    [(default, plain)] = shap_accuracy.measure(kind, 0, [100])
    assert default < 1.25 * plain


def test_estimates_are_near_the_values_against_all_the_training_rows(product):
    X, model = product
    assert distance(model.shap_values(X[:10]), brute_force(model, X[:10], X)) < 0.08


def test_interactions_belong_to_the_columns_that_interact(product):
    X, model = product
    pairs = model.shap_interaction_values(rows := X[:100])
    assert_array_equal(pairs, pairs.swapaxes(1, 2))
    assert_close(pairs.sum(axis=2), model.shap_values(rows))
    assert distance(pairs[:, 0, 1], rows.a * rows.b / 2) < 0.3
    assert distance(pairs[:, 2, 2], rows.c) < 0.2
    assert np.abs(pairs[:, 2, [0, 1, 3, 4]]).mean() < 0.03


@pytest.mark.parametrize("n_classes", [0, 3])
def test_estimates_add_up_beside_other_columns_after_any_rounds(n_classes):
    X, y = make_mixed(800, n_classes)
    X = X.assign(more=y + X["size"] + np.random.default_rng(0).normal(size=800), constant=1.0)
    model = estimator(n_classes, **QUICK_RECIPE).fit(X, y)
    assert model.schema_.derived
    for n_trees in 0, 1, 3, None:
        assert_adds_up(model, X[:20], n_trees=n_trees)
        pairs = model.shap_interaction_values(X[:20], n_trees=n_trees)
        assert_close(pairs, pairs.swapaxes(1, 2))
        assert_close(pairs.sum(axis=2), model.shap_values(X[:20], n_trees=n_trees))
        assert not pairs[:, -1].any()


def test_a_saved_model_of_format_3_and_extreme_values():
    for model, rows in read_saved(), fit_every_kind()[::2]:
        assert_adds_up(model, rows)
        assert_adds_up(model, rows, rows[::7])
        assert_close(model.shap_interaction_values(rows).sum(axis=1), model.shap_values(rows))


def test_sparse_rows_get_the_values_of_dense_ones():
    X, y = make_table(400)
    X[np.abs(X) < 0.5] = 0
    model, rows = estimator(**QUICK_RECIPE).fit(sparse.csr_array(X), y), sparse.csr_array(X[:9])
    assert model.schema_.derived
    assert_close(model.shap_values(rows), model.shap_values(X[:9]))
    assert_close(model.shap_values(rows, rows), model.shap_values(X[:9], X[:9]))


@pytest.mark.parametrize("n_background", [0, 5])
def test_any_threads_and_blocks_give_the_same_bits(n_background, monkeypatch):
    X, model = fit_with_score(12, 3)
    background = X[:n_background] if n_background else None
    expected = model.shap_values(X, background)
    assert_array_equal(model.shap_values(X[5:40], background), expected[5:40])
    monkeypatch.setattr("stagewise.explain.explainer._BLOCK_ROWS", 70)
    fresh = pickle.loads(pickle.dumps(model)).set_params(n_jobs=2)
    assert_array_equal(fresh.shap_values(X, background), expected)


@pytest.mark.parametrize("walks", [False, True])
@pytest.mark.parametrize("n_classes", [0, 3])
@pytest.mark.parametrize("params", [{"n_estimators": 5}, QUICK_RECIPE], ids=["plain", "default"])
def test_a_background_gives_exact_values(params, n_classes, walks, request):
    if walks:
        request.getfixturevalue("walks_every_table")
    X, y = make_mixed(600, n_classes)
    X["more"] = y + X["size"] + np.random.default_rng(0).normal(size=600)
    X.loc[::3, "size"], X.loc[::4, "visit"] = np.nan, pd.NaT
    model, rows, background = estimator(n_classes, **params).fit(X, y), X[:6].copy(), X[6:13]
    rows.loc[1, ["colour", "shop"]] = "unseen"
    for n_trees in 2, None:
        truth = brute_force(model, rows, background, n_trees=n_trees)
        assert_close(model.shap_values(rows, background=background, n_trees=n_trees), truth)
        assert_adds_up(model, rows, background, n_trees)
    assert not model.shap_values(rows, background, n_trees=0).any()


@pytest.mark.usefixtures("walks_every_table")
def test_a_background_gives_exact_values_for_every_kind_of_derived_input():
    model, _, rows = fit_every_kind()
    truth = brute_force(model, rows[::23], rows[3::31])
    assert_close(model.shap_values(rows[::23], rows[3::31]), truth)


def test_ten_columns_are_exact_and_more_are_sampled():
    X, model = fit_with_score(10, 10)
    assert_close(model.shap_values(X[:3], X[3:6]), brute_force(model, X[:3], X[3:6]))
    X, model = fit_with_score(11, 11)
    assert distance(model.shap_values(X[:3], X[3:6]), brute_force(model, X[:3], X[3:6])) < 0.15
    assert_adds_up(model, X[:20], X[20:120])


@every_task
def test_values_against_a_background_add_up_for_every_loss(task):
    X, signal = make_table(100, 11, missing=0.05)
    assert_adds_up(task.fit(X, signal, n_estimators=3), X[:9], X[9:20])


def test_a_model_without_splits_has_no_values():
    X, y = make_table()
    assert not estimator(min_samples_split=1000).fit(X, y).shap_values(X, X[:3]).any()


def test_mistakes_in_a_background_are_named(product):
    X, model = product
    for background, kind, said in [
        (X[:0], ValueError, "background .* no rows"),
        (X.drop(columns="b"), ValueError, "background .* lacks columns .* 'b'"),
        (X.assign(a="text"), ValueError, "background .* 'a' holds numbers, but 'text'"),
        (100, ValueError, "background must be rows"),
        (dd.from_pandas(X, 2), TypeError, "background is a Dask collection"),
    ]:
        with pytest.raises(kind, match=said):
            model.shap_values(X[:1], background)


@pytest.mark.parametrize("n_background", [0, 5])
def test_dask_rows_are_explained_lazily(product, n_background):
    X, model = product
    background = X[:n_background] if n_background else None
    with dask.config.set(scheduler="synchronous"):
        lazy = model.shap_values(dd.from_pandas(X[:30], 3), background)
        assert_close(lazy.compute(), model.shap_values(X[:30], background))


@pytest.mark.parametrize("n_background", [0, 5])
def test_pictures_draw_the_same_values(product, n_background):
    X, model = product
    options = {"background": X[:n_background] if n_background else None}
    values = model.shap_values(X[:30], **options)
    bars = plot.waterfall(model, X, 7, ax=Figure().add_subplot(), **options).patches
    assert_close(bars[0].get_x(), model.expected_value(**options))
    assert_close(sorted(bar.get_width() for bar in bars), np.sort(values[7]))
    ax = plot.shap_summary(model, X[:30], ax=Figure().add_subplot(), **options)
    assert_close(np.sort(ax.collections[0].get_offsets()[:, 0]), np.sort(values.ravel()))


def test_the_command_takes_a_background_file(run):
    X, y = make_mixed(300)
    X, years = X.drop(columns="visit"), np.linspace(1, 2, 300)
    model = estimator(loss="poisson").fit(X, np.exp(y), exposure=years)
    model.save("model.json")
    X.assign(years=years)[:20].to_csv("rows.csv", index=False)
    X.iloc[20:30, ::-1].to_csv("others.csv", index=False)
    command = "explain model.json rows.csv --exposure years --background others.csv"
    table = pd.read_csv(io.StringIO(run(command)[1]))
    assert_close(table.filter(like="shap_"), model.shap_values(X[:20], X[20:30]))
    assert_close(table.iloc[:, :-1].sum(axis=1), table["raw_score"])
    assert "overwrite an input" in run(command + " --out others.csv")[2]
    X.drop(columns="shop").to_csv("others.csv", index=False)
    assert "others.csv has no column 'shop'" in run(command)[2]
