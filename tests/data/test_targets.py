"""Awkward targets, weights and offsets."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import Oracle
from tables import METHODS, assert_same_trees, estimator, make_table, raw


@pytest.mark.parametrize("bad", [np.nan, np.inf, None])
@pytest.mark.parametrize("n_classes", [0, 2])
@pytest.mark.parametrize("name", ["y", "sample_weight", "offset"])
def test_values_that_are_not_finite_are_counted(name, n_classes, bad):
    X, y = make_table(n_classes=n_classes)
    given = {"y": y, name: [bad] * 3 + [0.0, 1.0] * 148 + [1.0]}
    with pytest.raises(ValueError, match=f"{name} contains .* in 3 of"):
        estimator(n_classes).fit(X, **given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sample_weight": [1, -1, -2, 1]}, "2 negative"),
        ({"sample_weight": [0, 0, 0, 0]}, "All 4 sample weights are zero"),
        ({"sample_weight": [1, 1]}, "4 rows"),
        ({"y": [1, 1, 1, 1]}, "one class"),
        ({"sample_weight": [1, 0, 1, 0]}, "one class"),
        ({"y": [0.5, 1, 2, 3]}, "continuous"),
        ({"y": ["a", "b", float("nan"), "a"]}, "missing value in 1"),
        ({"y": pd.Series(["a", "b", None, "a"])}, "missing value in 1"),
        ({"y": pl.Series(["a", "b", None, "a"])}, "missing value in 1"),
        ({"y": np.array(["a", "b", pd.NA, "a"], object)}, "missing value in 1"),
        ({"y": ["a", 1, "a", 1]}, "mixes labels"),
        ({"y": [0, 1, 2, 0], "offset": np.zeros(4)}, r"shape \(4, 3\)"),
    ],
)
def test_bad_targets_and_weights_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        estimator(2).fit(np.eye(4), **{"y": [0, 1, 0, 1], **given})


@pytest.mark.parametrize("n_rows", [300, 70_000])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("scale", "shift"), [(1e-12, 0), (1e30, 0), (1, 1e9)])
def test_the_fit_follows_the_scale_of_y(scale, shift, method, n_rows):
    X, y = make_table(n_rows)
    params = {"method": method, "max_bins": 255, "min_samples_leaf": 5}
    expected = estimator(**params).fit(X, y).predict(X)
    found = estimator(**params).fit(X, y * scale + shift).predict(X)
    assert_allclose((found - shift) / scale, expected, atol=1e-5 if shift else 1e-10)


@pytest.mark.parametrize("trouble", ["outlier", "rare class", "uneven weights"])
def test_rounding_is_as_accurate_as_float64(trouble):
    X, y = make_table(70_000, 4)
    X, weights, n_classes = np.round(X.clip(-2, 2) * 2), np.ones(len(y)), 0
    if trouble == "outlier":
        y[0] = 1e6
    elif trouble == "rare class":
        y, n_classes = (y > np.quantile(y, 1 - 1 / 5000)).astype(float), 2
    else:
        weights = 10 ** np.random.default_rng(0).uniform(-3, 3, len(y))
    loss = "log_loss" if n_classes else "squared_error"
    params = {"method": "newton", "loss": loss, "n_estimators": 3, "max_depth": 3}
    params["l2_regularization"] = 1.0
    expected = Oracle(**params).fit(X, y[:, None], weights)
    model = estimator(n_classes, **params).fit(X, y, weights)
    assert_allclose(raw(model, X), expected.scores[:, 0], atol=1e-7)


@pytest.mark.parametrize("n_classes", [0, 2])
def test_tiny_weights_learn_just_as_well(n_classes):
    X, y = make_table(n_classes=n_classes)
    uneven = np.random.default_rng(0).uniform(0.1, 1, len(y))
    for weights in np.ones(len(y)), uneven / uneven.mean():
        expected, found = (estimator(n_classes).fit(X, y, weights * scale) for scale in (1, 1e-9))
        assert_allclose(raw(found, X), raw(expected, X), atol=1e-9)


def test_huge_weights_only_weaken_the_penalty():
    X, y = make_table()
    weights = np.random.default_rng(0).uniform(1, 2, len(y))
    expected = estimator(l2_regularization=3).fit(X, y, weights)
    found = estimator(l2_regularization=3e20).fit(X, y, weights * 1e20)
    assert_allclose(found.predict(X), expected.predict(X), atol=1e-9)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n_classes", [0, 3])
def test_rows_of_weight_zero_are_as_if_absent(n_classes, method):
    X, y = make_table(600, n_classes=n_classes, missing=0.1)
    weights = np.random.default_rng(0).choice([0, 0.7, 2.5], len(y))
    X[weights == 0] *= 100
    y[weights == 0] = 99
    params = {"method": method, "min_samples_leaf": 0.03, "subsample": 0.7, "max_features": 2}
    kept = weights > 0
    expected = estimator(n_classes, **params).fit(X[kept], y[kept], weights[kept])
    assert_same_trees(estimator(n_classes, **params).fit(X, y, weights), expected)


@pytest.mark.parametrize(
    ("n_rows", "params"),
    [(900, {"method": method}) for method in METHODS]
    + [(900, {"max_bins": 16}), (50_000, {"max_depth": 8})],
)
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_integer_weights_equal_repeated_rows(n_classes, n_rows, params):
    X, y = make_table(n_rows, n_classes=n_classes)
    counts = np.random.default_rng(0).integers(0, 5, n_rows)
    weighted = estimator(n_classes, **params).fit(X, y, counts)
    repeated = estimator(n_classes, **params).fit(X.repeat(counts, 0), y.repeat(counts))
    unseen = make_table(seed=1, missing=0.2)[0]
    assert_allclose(raw(weighted, unseen), raw(repeated, unseen), atol=1e-9)


@pytest.mark.parametrize("loss", ["log_loss", "hinge", "squared_error"])
@pytest.mark.parametrize(
    "labels",
    [[0, 2, 5], ["no", "yes", "é"], [False, True], [-1, 1], [1.0, 3.0], [2**60, 2**60 + 1]],
)
@pytest.mark.parametrize("holder", [list, np.array, pd.Series, pl.Series, pd.Categorical])
def test_labels_come_back_as_given(holder, labels, loss):
    X = np.arange(10 * len(labels))[:, None] % len(labels)
    predicted = estimator(2, loss=loss).fit(X, holder(labels * 10)).predict(X).tolist()
    assert [(type(label), label) for label in predicted] == [
        (type(one), one) for one in labels * 10
    ]


@pytest.mark.parametrize("method", METHODS)
def test_the_smallest_tables_fit(method):
    X = np.arange(5.0)[:, None]
    for n_classes, y in (0, X[:, 0]), (2, [0, 0, 0, 0, 1]), (3, [0, 0, 1, 1, 2]):
        model = estimator(n_classes, method=method, n_estimators=100).fit(X, y)
        assert model.score(X, y) > 0.95
    assert estimator(method=method).fit([[1.0]], [3.0]).predict([[2.0]]) == 3
    assert np.isfinite(estimator(method=method, subsample=0.01).fit(X, X[:, 0]).predict(X)).all()


def test_an_offset_is_a_known_part_of_the_score():
    X, y = make_table()
    offset = 10 * X[:, 0] ** 2
    model = estimator().fit(X, y + offset, offset=offset)
    assert_allclose(model.predict(X, offset=offset), estimator().fit(X, y).predict(X) + offset)
    assert_array_equal(
        list(model.staged_predict(X, offset=offset))[-1], model.predict(X, offset=offset)
    )
    with pytest.raises(ValueError, match="fitted with an offset"):
        model.predict(X)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_targets_whose_squares_are_out_of_range_are_refused(scale):
    with pytest.raises(ValueError, match="Rescale it"):
        estimator().fit([[0], [1]], [0, scale])


def test_divergence_is_an_error():
    with pytest.raises(ValueError, match="diverges at learning_rate"):
        estimator(learning_rate=50, n_estimators=500).fit(*make_table())
