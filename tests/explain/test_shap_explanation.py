"""`explanation` gives the shap package what its plots need."""

import sys

import numpy as np
import polars as pl
import pytest
from matplotlib import pyplot
from scipy import sparse
from tables import estimator, make_mixed, make_table


@pytest.fixture
def shap():
    pyplot.switch_backend("agg")
    yield pytest.importorskip("shap")
    pyplot.close("all")


def list_labels():
    texts = [label.get_text() for ax in pyplot.gcf().axes for label in ax.get_yticklabels()]
    return texts + [label.get_text() for label in pyplot.gcf().axes[0].get_xticklabels()]


@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("has_background", [False, True])
def test_it_adds_up_to_the_raw_score(shap, n_classes, has_background):
    X, y = make_table(100, 3, n_classes, missing=0.1)
    model, background = estimator(n_classes).fit(X, y), X[:5] if has_background else None
    for rows in X, X[:1], X[:3]:
        found = model.explanation(rows, background, n_trees=4)
        assert isinstance(found, shap.Explanation)
        np.testing.assert_array_equal(found.values, model.shap_values(rows, background, n_trees=4))
        totals = found.base_values + found.values.sum(axis=1)
        np.testing.assert_allclose(totals, model.predict_raw(rows, n_trees=4), atol=1e-12)
        np.testing.assert_array_equal(found.data, rows)
        np.testing.assert_array_equal(found[:, "x1"].values, found.values[:, 1])
    np.testing.assert_array_equal(model.explanation(sparse.csr_array(X)).data, X)


def test_classes_are_picked_by_name(shap):
    X, y = make_table(100, 3, 3)
    found = estimator(3).fit(X, np.array(["a", "b", "c"])[y]).explanation(X)
    np.testing.assert_array_equal(found[:, :, "b"].values, found.values[:, :, 1])
    assert found[4, :, "b"].base_values == found.base_values[4, 1]


def test_plots_show_the_users_cells(shap):
    X, y = make_mixed(300)
    model = estimator().fit(X.assign(same=1), y)
    X.loc[0, ["colour", "visit"]] = "never seen", np.datetime64("2021-03-04")
    found = model.explanation(pl.from_pandas(X.assign(same=1)[X.columns[::-1].insert(0, "same")]))
    shap.plots.waterfall(found[0], show=False)
    assert {"never seen = colour", "2021-03-04 = visit"} <= set(list_labels())
    pyplot.close("all")
    shap.plots.scatter(found[:, "colour"], show=False)
    assert {"a", "é"} <= set(list_labels())
    for draw in shap.plots.beeswarm, shap.plots.bar:
        pyplot.close("all")
        draw(found, show=False)
        assert set(X.columns) <= set(list_labels())


def test_without_shap_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "shap", None)
    monkeypatch.delitem(sys.modules, "stagewise.explain.shap_explanation", raising=False)
    X, y = make_table(50)
    with pytest.raises(ModuleNotFoundError, match="needs stagewise's shap extra"):
        estimator().fit(X, y).explanation(X)
