"""A sparse matrix gives the model of its dense form."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from tables import assert_same_trees, estimator, raw


def make_sparse(n_rows, n_columns, density, n_classes=0):
    random = np.random.default_rng(0)
    X = sparse.random_array((n_rows, n_columns), density=density, format="csr", random_state=random)
    X.data = np.round(random.normal(size=X.nnz), 2)
    y = X @ random.normal(size=n_columns) + 0.1 * random.normal(size=n_rows)
    X.data[::50] = np.nan
    return X, np.digitize(y, [-0.1, 0.1][: n_classes - 1]) if n_classes else y


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize(
    ("shape", "n_classes", "params"),
    [
        ((400, 30, 0.05), 0, {"max_depth": None}),
        ((400, 10, 0.6), 3, {}),
        ((3000, 700, 0.04), 2, {"max_leaf_nodes": 20, "subsample": 0.7, "max_features": 0.5}),
        ((4000, 40, 0.1), 0, {"method": "friedman"}),
        ((90_000, 12, 0.1), 2, {}),
        ((90_000, 20, 0.0001), 0, {}),
    ],
)
def test_same_model_as_the_dense_form(shape, n_classes, params, n_jobs):
    X, y = make_sparse(*shape, n_classes)
    for weights in None, np.arange(len(y)) % 3:
        model = estimator(n_classes, n_estimators=3, n_jobs=n_jobs, **params).fit(X, y, weights)
        dense = estimator(n_classes, n_estimators=3, **params).fit(X.toarray(), y, weights)
        assert_same_trees(model, dense)
        assert_array_equal(raw(model, X), raw(dense, X.toarray()))
    assert_array_equal(list(model.staged_predict(X))[1], dense.predict(X.toarray(), n_trees=2))


@pytest.mark.parametrize("kind", [np.float32, np.int64, bool])
@pytest.mark.parametrize(
    "form", [sparse.csc_matrix, sparse.coo_array, sparse.lil_array, sparse.dok_matrix]
)
def test_formats_and_types(form, kind):
    X, y = make_sparse(300, 20, 0.1)
    dense = np.nan_to_num(3 * X.toarray()).astype(kind)
    assert_same_trees(estimator().fit(form(dense), y), estimator().fit(dense, y))


def test_repeated_entries_are_summed_and_the_input_is_untouched():
    X = sparse.csr_array(([1.0, 2.0, 1.0, 2.0], [1, 1, 1, 1], [0, 2, 3, 4, 4]), (4, 30))
    assert_same_trees(estimator().fit(X, [3, 1, 2, 0]), estimator().fit(X.toarray(), [3, 1, 2, 0]))
    assert X.nnz == 4


def test_large_integers_are_told_apart():
    X = sparse.csr_array(np.array([[2**60], [2**60 + 1]] + [[0]] * 30))
    y = np.array([1.0, 2.0] + [0.0] * 30)
    model = estimator(method="friedman", n_estimators=1, learning_rate=1).fit(X, y)
    assert model.predict(X) == pytest.approx(y)


def test_is_never_made_dense():
    X, y = make_sparse(200_000, 3000, 0.0002)
    estimator().fit(X[:100], y[:100]).predict(X[:100])
    tracemalloc.start()
    estimator(n_estimators=2).fit(X, y).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.shape[0] * X.shape[1] / 5
