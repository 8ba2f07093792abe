"""Awkward columns: extreme numbers, missing values, layouts, frames and names."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numba.core import event
from numpy.testing import assert_allclose, assert_array_equal
from tables import METHODS, assert_same_trees, estimator, make_table

NEIGHBOURS = {
    "seconds": np.array([1_700_000_000, 1_700_000_001, 1_700_000_002]),
    "int64": np.array([2**60, 2**60 + 1, 2**60 + 2]),
    "int64 with zero": np.array([0, 2**60, 2**60 + 1]),
    "int64 extremes": np.array([-(2**63), 2**63 - 2, 2**63 - 1]),
    "uint64": np.array([2**64 - 3, 2**64 - 2, 2**64 - 1], np.uint64),
    "tiny": np.array([1e-49, 2e-49, 3e-49]),
    "denormal": np.array([0, 5e-324, 1e-323]),
    "close": np.array([1, 1 + 1e-10, 1 + 2e-10]),
    "adjacent float64": 1 + np.arange(3) * 2.0**-52,
    "adjacent float32": (1 + np.arange(3) * 2.0**-23).astype(np.float32),
    "huge": np.array([-1.7e308, 1.6e308, 1.7e308]),
    "infinite": np.array([-np.inf, 0, np.inf]),
    "infinite float32": np.array([-np.inf, -3.4028235e38, np.inf], np.float32),
    "infinite and missing": np.array([-np.inf, np.nan, np.inf]),
}


def one_tree(**params):
    return estimator(n_estimators=1, learning_rate=1, l2_regularization=0, **params)


@pytest.mark.parametrize("max_bins", [255, None])
@pytest.mark.parametrize("as_frame", [False, True])
@pytest.mark.parametrize("name", NEIGHBOURS)
def test_neighbouring_values_are_told_apart(name, as_frame, max_bins):
    column, y = np.tile(NEIGHBOURS[name], 10), np.tile([1.0, 5.0, 2.0], 10)
    X = pd.DataFrame({"x": column, "other": 0.5}) if as_frame else column[:, None]
    model = pickle.loads(pickle.dumps(one_tree(max_bins=max_bins).fit(X, y)))
    assert_allclose(model.predict(X), y)


@pytest.mark.parametrize(
    "make", [lambda v: pd.DataFrame({"x": pd.array(v)}), lambda v: pl.DataFrame({"x": v})]
)
def test_large_integers_stay_exact_beside_nulls(make):
    X, y = make([2**60, None, 2**60 + 1] * 5), [1.0, 2.0, 3.0] * 5
    model = one_tree().fit(X, y)
    assert_allclose(model.predict(X), y)
    assert_allclose(model.predict({"x": [2.0**60, np.nan, 2.0**61]}), y[:3])


def test_either_precision_can_be_predicted_from_the_other():
    X, y = make_table()
    model, narrow = estimator().fit(X, y), X.astype(np.float32)
    narrow[:50, 0] = np.resize(model.forest_.thresholds[0], 50)  # As near to them as float32 gets.
    assert_array_equal(model.predict(narrow), model.predict(narrow.astype(np.float64)))


def test_a_value_on_a_threshold_goes_right():
    model = one_tree().fit([[1.0], [2.0]], [0.0, 1.0])
    assert model.predict([[np.nextafter(1.5, 0)], [1.5]]).tolist() == [0, 1]


@pytest.mark.parametrize("like", [-1.0, 1.0])
def test_missing_values_learn_their_direction(like):
    X, y = np.array([[-1.0], [1.0], [np.nan]] * 9), np.array([-1.0, 1.0, like] * 9)
    assert_allclose(one_tree(max_depth=1).fit(X, y).predict(X), y)


@pytest.mark.parametrize("shift", [-1e6, 0, 1e6])
@pytest.mark.parametrize("n_low", [10, 90])
def test_unseen_missing_values_follow_the_larger_child(n_low, shift):
    y = (np.arange(100) >= n_low).astype(float)
    model = one_tree(max_depth=1).fit(np.arange(100.0)[:, None] + shift, y)
    assert model.predict([[np.nan]]) == pytest.approx(np.median(y))


@pytest.mark.parametrize("method", METHODS)
def test_constant_and_empty_columns_are_ignored(method):
    X, y = make_table()
    padded = np.column_stack([np.full(len(y), 7.0), X, np.full(len(y), np.nan)])
    plain, model = (estimator(method=method, max_features=0.5).fit(rows, y) for rows in (X, padded))
    assert_array_equal(model.predict(padded), plain.predict(X))
    assert model.feature_importances_[[0, -1]].tolist() == [0, 0]
    only = estimator(method=method).fit(padded[:, [0, -1]], y)
    assert_allclose(only.predict(X[:, :2]), y.mean())


def test_rare_values_are_found_in_a_large_table():
    X = np.zeros((400_000, 2), np.float32)
    X[::2, 1], X[1234, 0], X[4321, 1] = 1, 1, 2
    y = 5.0 * X[:, 0] + 3.0 * (X[:, 1] == 2)
    assert_allclose(one_tree().fit(X, y).predict(X), y, atol=1e-9)


@pytest.mark.parametrize("max_bins", [2, 16, 255, 300])
def test_a_heavy_value_does_not_waste_bins(max_bins):
    x = np.concatenate([np.zeros(9000), np.arange(1.0, 1001)])
    model = one_tree(max_bins=max_bins, max_depth=None).fit(x[:, None], x)
    assert max_bins - 1 <= len(np.unique(model.predict(x[:, None]))) <= max_bins


def test_layouts_give_the_same_model_without_compiling(tmp_path):
    X, y = make_table(missing=0.1)
    expected = estimator().fit(X, y)
    predictions = expected.predict(X)
    np.save(tmp_path / "X.npy", X)
    frozen, y = X.copy(), np.repeat(y, 2)[::2]
    frozen.flags.writeable = y.flags.writeable = False
    layouts = [
        frozen,
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        np.load(tmp_path / "X.npy", mmap_mode="r"),
        X.astype(">f8"),
        np.ma.array(np.nan_to_num(X), mask=np.isnan(X)),
        X.tolist(),
    ]
    with event.install_recorder("numba:compile") as compiled:
        for layout in layouts:
            model = estimator().fit(layout, y)
            assert_same_trees(model, expected)
            assert_array_equal(model.predict(layout), predictions)
    assert not compiled.buffer


def test_float32_is_never_copied_to_float64():
    X, y = make_table(200_000, 40)
    X = X.astype(np.float32)
    estimator().fit(X[:100], y[:100]).predict(X[:100])
    tracemalloc.start()
    estimator(n_estimators=1, n_jobs=1).fit(X, y).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * X.nbytes


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table, dict])
def test_frames_are_matched_by_name(frame):
    X, y = make_table(missing=0.1)
    columns = dict(zip(['a "b"', "<c>", "$d\n", "é[0]", "日本"], X.T.copy(), strict=True))
    model = estimator().fit(frame(columns), y)
    expected = estimator().fit(X, y).predict(X)
    shuffled = {"extra": ["text"] * len(y), **dict(reversed(columns.items()))}
    assert_array_equal(model.predict(frame(shuffled)), expected)
    assert_array_equal(model.predict(X), expected)
    assert model.predict({name: values[3] for name, values in columns.items()}) == expected[3]
    assert list(model.feature_names_in_) == list(columns)
    assert model.relative_influence().keys() == columns.keys()
    del shuffled["<c>"]
    with pytest.raises(ValueError, match=r"lacks columns.*'<c>'"):
        model.predict(frame(shuffled))


def test_numbered_columns_are_matched_by_label():
    X, y = make_table()
    model = estimator().fit(pd.DataFrame(X), y)
    assert_array_equal(model.predict(pd.DataFrame(X).iloc[:, ::-1]), model.predict(X))


def test_nullable_columns_equal_floats_with_nan():
    values = {"count": [1, None, 3, 4] * 9, "flag": [True, False, None, True] * 9}
    y, floats = np.arange(36) % 4, np.array(list(values.values()), float).T
    for frame in (
        pd.DataFrame(values).convert_dtypes(),
        pl.DataFrame(values),
        pd.DataFrame(values),
        values,
    ):
        assert_same_trees(estimator().fit(frame, y), estimator().fit(floats, y))


def test_bad_tables_are_refused():
    X, y = make_table()
    with pytest.raises(ValueError, match="more than one column named 'a'"):
        estimator().fit(pd.DataFrame(X, columns=list("aabcd")), y)
    with pytest.raises(ValueError, match=r"has 4 features.*expecting 5"):
        estimator().fit(X, y).predict(X[:, :4])
    with pytest.raises(ValueError, match="no rows"):
        estimator().fit(pd.DataFrame(X[:0]), y[:0])
    with pytest.raises(ValueError, match="differ in length"):
        estimator().fit({"a": [1, 2], "b": [1]}, [1, 2])
