"""`apply` names the leaves whose values make up each prediction."""

import numpy as np
import polars as pl
import pytest
from derived_models import fit_every_kind
from edges import edge_rows
from scipy import sparse
from sklearn.exceptions import NotFittedError
from tables import estimator, make_mixed, make_table

from stagewise import GradientBoostingClassifier
from stagewise.explain import leaves


def assert_leaves_add_up(model, X, **options):
    found, n_outputs = model.apply(X, **options), model.forest_.n_outputs
    scores = np.tile(model.forest_.intercept, (len(found), 1))
    for index, nodes in enumerate(found.T):
        table = model.tree_table(index)[nodes]
        assert table["node"].to_list() == nodes.tolist()
        assert table["left"].is_null().all()
        scores[:, index % n_outputs] += table["value"].to_numpy()
    np.testing.assert_array_equal(scores.squeeze(), model.predict_raw(X, **options).squeeze())


@pytest.mark.parametrize("n_classes", [0, 3])
@pytest.mark.parametrize("n_trees", [None, 0, 3])
def test_leaves_add_up_to_the_raw_score(n_classes, n_trees):
    X, y = make_mixed(600, n_classes)
    model = estimator(n_classes).fit(X, y)
    n_columns = (8 if n_trees is None else n_trees) * (n_classes or 1)
    assert model.apply(X, n_trees=n_trees).shape == (600, n_columns)
    assert_leaves_add_up(model, edge_rows(model, X, most=5), n_trees=n_trees)


def test_training_rows_fill_each_leaf_as_the_table_says():
    X, y = make_table(missing=0.1)
    model = estimator().fit(X, y)
    for index, nodes in enumerate(model.apply(X).T):
        table = model.tree_table(index).filter(pl.col("left").is_null())
        assert np.bincount(nodes)[table["node"]].tolist() == table["rows"].to_list()


def test_derived_inputs_and_shared_trees():
    model, _, rows = fit_every_kind()
    assert_leaves_add_up(model, rows)
    X, y = make_table(500, 3, 12)
    model = GradientBoostingClassifier(effort="low", learning_rate=0.7, cv=2, n_jobs=1).fit(X, y)
    assert model.forest_.shares_trees
    assert_leaves_add_up(model, X[:50], n_trees=2)


@pytest.mark.parametrize("n_leaves", [600, 9000])
def test_large_trees(n_leaves):
    X, y = make_table(12_000, 4)
    params = {"max_depth": None, "min_samples_leaf": 1, "l2_regularization": 0}
    model = estimator(n_estimators=2, max_leaf_nodes=n_leaves, **params).fit(X, y)
    assert len(model.tree_table(0)) > 1.8 * n_leaves
    assert_leaves_add_up(model, X[:700])


def test_any_table_in_any_blocks_gives_the_same_leaves(monkeypatch):
    X, y = make_table()
    model = estimator().fit(X, y)
    expected = model.apply(X)
    monkeypatch.setattr(leaves, "_BLOCK_CELLS", 1)
    monkeypatch.setattr(leaves, "_LEAST_BLOCK_ROWS", 70)
    for rows in X, sparse.csr_array(X), pl.DataFrame(X), pl.LazyFrame(X):
        np.testing.assert_array_equal(model.apply(rows), expected)
    model.best_iteration_ = 2
    np.testing.assert_array_equal(model.apply(X[:1]), expected[:1, :2])
    with pytest.raises(NotFittedError):
        estimator().apply(X)


def test_a_dask_array_gives_lazy_results():
    array = pytest.importorskip("dask.array")
    X, y = make_table()
    model, lazy = estimator().fit(X, y), array.from_array(X, (100, -1))
    np.testing.assert_array_equal(model.apply(lazy).compute(scheduler="sync"), model.apply(X))
    np.testing.assert_array_equal(model.tree_inputs(lazy).compute(scheduler="sync"), X)
