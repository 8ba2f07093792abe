"""Every kernel, on sizes at the edges of its vectors and blocks.

`.ci/run` runs this file again under `NUMBA_BOUNDSCHECK=1`, where a stray index raises `IndexError`.
"""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from tables import assert_same_trees, estimator, make_mixed, make_table, raw
from texts import make_messages

from stagewise import GradientBoostingRanker, GradientBoostingRegressor, GradientBoostingSurvival

ROWS = [2, 7, 8, 9, 15, 17, 31, 33, 100, 511, 512, 513, 1025, 2047, 2049, 2561, 8191, 8193]


def check_fit(X, y, n_classes=0, weights=None, **params):
    """Fit on one thread and on several, and predict a batch and single rows."""
    params = {"n_estimators": 2, "min_samples_leaf": 1, **params}
    one, many = (
        estimator(n_classes, n_jobs=n_jobs, **params).fit(X, y, weights, X_val=X[1:], y_val=y[1:])
        for n_jobs in (1, 3)
    )
    assert_same_trees(one, many)
    assert_array_equal(raw(one, X)[-1:], raw(many, X[-1:]))
    return one


@pytest.mark.parametrize("n_rows", [*ROWS, 65_537])
@pytest.mark.parametrize("weighted", [False, True])
def test_rows(n_rows, weighted):
    X, y = make_table(n_rows, 5, missing=0.1)
    weights = 1.5 + np.arange(n_rows) % 3 if weighted else None
    check_fit(X, y, 0, weights)
    check_fit(X.astype(np.float32), np.arange(n_rows) % 2, 2, weights, subsample=0.9)


@pytest.mark.parametrize("n_columns", [1, 7, 8, 9, 16, 17, 33, 63, 64, 65, 129])
@pytest.mark.parametrize("n_rows", [33, 8193])
def test_columns(n_columns, n_rows):
    X = np.random.default_rng(0).normal(size=(n_rows, n_columns))
    check_fit(X, np.arange(n_rows) % 3, 3, max_features=0.7)
    check_fit(np.asfortranarray(X), X[:, -1])
    check_fit(X, X[:, -1], max_features_per_tree=0.5, l1_regularization=0.1)


@pytest.mark.parametrize("n_rows", [9, 513, 8193])
@pytest.mark.parametrize("max_bins", [2, 255, 256, 1000, None])
def test_bins(n_rows, max_bins):
    X, y = make_table(n_rows, 9, missing=0.1)
    check_fit(X, y, max_bins=max_bins, monotonic_cst={0: 1}, interaction_cst=[[0, 1], [2, 8]])
    check_fit(X, y, method="friedman", max_bins=max_bins, max_depth=None)


@pytest.mark.parametrize("shape", [(9, 1), (100, 17), (513, 300), (8193, 65)])
def test_sparse_rows(shape):
    X = sparse.random_array(shape, density=0.05, random_state=0).tocsr()
    check_fit(X, X.sum(axis=1) + np.arange(shape[0]) % 2, weights=1.5 + np.arange(shape[0]) % 3)


@pytest.mark.parametrize(("n_rows", "n_columns"), [(9, 1), (100, 9), (513, 17), (8193, 8)])
def test_symmetric_trees(n_rows, n_columns):
    X, y = make_table(n_rows, n_columns, missing=0.1)
    params = {"n_estimators": "auto", "effort": "low", "learning_rate": 1.0, "n_iter_no_change": 1}
    for rows in X, sparse.csr_array(np.where(X > 1, X, 0)), make_mixed(n_rows)[0]:
        [style] = check_fit(rows, y, **params).params_["styles"]
        assert style["style"] == "symmetric plain"


@pytest.mark.parametrize("cell", ["", "a", "!", "a1" * 99, "好" * 99, "abcdefgh" * 9, "İ " * 9])
def test_text(cell):
    X, y = make_messages(200)
    X.loc[::5, "message"] = cell
    model = check_fit(X, y)
    assert_array_equal(raw(model, X)[:1], raw(model, X[:1]))


@pytest.mark.parametrize("n_rows", [9, 513])
def test_losses(n_rows):
    X, numbers = make_table(n_rows, 5)[0], np.arange(n_rows)
    weights, times = 1.5 + numbers // 4 % 3, np.c_[numbers + 1, numbers % 2]
    tasks = [
        (GradientBoostingRegressor, numbers + 1, {}),
        (type(estimator(2)), numbers % 2, {}),
        (GradientBoostingRanker, numbers % 3, {"groups": numbers // 4}),
        (GradientBoostingSurvival, times, {}),
        (GradientBoostingSurvival, np.ceil(times / [n_rows / 3, 1]), {}),
    ]
    for kind, y, more in tasks:
        for loss in kind._losses:
            model = kind(loss=loss, n_estimators=2, min_samples_leaf=1).fit(X, y, weights, **more)
            assert np.isfinite(model.score(X, y, **more))


@pytest.mark.parametrize(("n_rows", "n_classes"), [(33, 0), (513, 3), (1025, 0)])
def test_the_default_model_and_its_explanations(n_rows, n_classes):
    X, y = make_mixed(n_rows, n_classes=n_classes)
    model = estimator(n_classes, n_estimators="auto", learning_rate=0.9).fit(X, y)
    assert_array_equal(raw(model, X)[:1], raw(model, X[:1]))
    assert_allclose(model.shap_values(X[:33])[:1], model.shap_values(X[:1]), atol=1e-12)
    assert np.isfinite(model.partial_dependence(X, 0).values).all()


@pytest.mark.parametrize("n_rows", [1, 7, 9, 31, 33, 63, 65, 511, 513])
def test_explanations(n_rows):
    X, y = make_table(600, 30, missing=0.1)
    model, some = estimator(n_estimators=3).fit(X, y), X[:n_rows]
    for background in None, some:
        explained = model.shap_values(some, background=background)
        assert_allclose(
            explained.sum(axis=1) + model.expected_value(background=background), raw(model, some)
        )
    assert np.isfinite(model.shap_interaction_values(some)).all()
    assert np.isfinite(model.partial_dependence(X[: n_rows + 1], 0).values).all()


_STRAY_INDICES = """
import numpy as np
from stagewise.jit import address_of, kernel
from stagewise.jit.intrinsics import call_at, prefetch
from stagewise.jit.vectors import load, store

@kernel
def copy_vector(values, index):
    prefetch(values, 99)
    store(values, 0, load(values, index))

@kernel
def copy_through(address, values, index):
    call_at(address, values, index)

values = np.zeros(32)[8:24]
for index in 8, 9, -1:
    try:
        copy_through(address_of(copy_vector, values, 0), values, index)
        print("inside")
    except IndexError:
        print("outside")
"""


def test_the_check_covers_vectors_and_is_cached_apart(tmp_path):
    def run(checks):
        environment = os.environ | {"NUMBA_BOUNDSCHECK": checks, "NUMBA_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", _STRAY_INDICES]
        return subprocess.check_output(command, env=environment, text=True).split()

    assert run("0") == ["inside"] * 3
    assert run("1") == ["inside", "outside", "outside"]
    assert run("0") == ["inside"] * 3
