"""Partial dependence and Friedman's H, against plain prediction on edited tables."""

import datetime
import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError
from tables import estimator, make_mixed, make_table, raw


def edited(X, changes):
    X = X.copy()
    for column, value in changes.items():
        if isinstance(X, pd.DataFrame):
            X[column] = pd.Series([value] * len(X), index=X.index)
        else:
            X[:, column] = value
    return X


def brute_force(predict, X, columns, grids, weights=None):
    means = [
        np.average(predict(edited(X, dict(zip(columns, point, strict=True)))), 0, weights)
        for point in itertools.product(*grids)
    ]
    return np.reshape(means, (*map(len, grids), *np.shape(means[0])))


def check(model, X, columns, **options):
    grid, values = model.partial_dependence(X, columns, **options)
    passed = {name: options[name] for name in ("n_trees", "offset") if name in options}

    def predict(rows):
        if options.get("scale") == "probability":
            found = model.predict_proba(rows, **passed)
            return found[:, 1] if found.shape[1] == 2 else found
        return raw(model, rows, **passed)

    grids = grid if len(columns) == 2 else [grid]
    expected = brute_force(predict, X, columns, grids, options.get("sample_weight"))
    assert values.shape == expected.shape
    assert_allclose(values, expected, rtol=1e-12, atol=1e-12)
    return grid, values


@pytest.fixture(scope="module", params=[0, 3])
def mixed(request):
    X, y = make_mixed(n_classes=request.param)
    X.loc[::17, "size"], X.loc[::19, "visit"], X.loc[::23, "shop"] = np.nan, pd.NaT, None
    X["id"] = [f"row {row}" for row in range(len(X))]
    model = estimator(request.param).fit(X, y)
    assert 2 in model.schema_.target_encoded
    return model, X[:70]


@pytest.mark.parametrize(
    "columns",
    [
        ["size"],
        ["colour"],
        ["shop"],
        ["member"],
        ["visit"],
        ["id"],
        ["member", "size"],
        ["visit", "colour"],
    ],
    ids="-".join,
)
def test_every_kind_of_column(mixed, columns):
    _, values = check(*mixed, columns, grid_resolution=6)
    assert (np.ptp(values, axis=0).max() == 0) == (columns == ["id"])


def test_grids_hold_the_users_values(mixed):
    model, X = mixed
    assert model.partial_dependence(X, "colour").grid.tolist() == [*"abcdefgé", None]
    assert model.partial_dependence(X, "member").grid.dtype == bool
    assert_array_equal(model.partial_dependence(X, 0).grid, np.unique(X["size"]))
    assert_array_equal(model.partial_dependence(X, "visit").grid, np.unique(X["visit"]))
    sizes = model.partial_dependence(X, "size", grid_resolution=3, percentiles=(0.1, 0.9)).grid
    quantiles = np.nanquantile(X["size"], [0.1, 0.5, 0.9], method="inverted_cdf")
    assert_array_equal(sizes, [*quantiles, np.nan])


def test_own_grids_and_other_frames(mixed):
    model, X = mixed
    check(model, X, ["colour", "size"], grid=(["b", "new", None], [np.inf, 0, -1.5, None]))
    check(model, X, ["member", "visit"], grid=(None, [datetime.datetime(2022, 5, 1, 20)]))
    for column in X:
        expected = model.partial_dependence(X, column).values
        assert_array_equal(model.partial_dependence(pl.from_pandas(X), column).values, expected)


@pytest.mark.parametrize("scale", ["raw", "probability"])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("n_trees", [0, 5])
def test_weights_offsets_and_rounds(n_classes, scale, n_trees):
    X, y = make_table(333, n_classes=n_classes, missing=0.1)
    random = np.random.default_rng(0)
    offset = random.normal(size=(333, 3) if n_classes == 3 else 333)
    weights = random.exponential(size=333) * (random.random(333) < 0.8)
    model = estimator(n_classes).fit(X, y, offset=offset)
    options = {"sample_weight": weights, "offset": offset, "n_trees": n_trees, "scale": scale}
    for columns in [0], [4, 1]:
        check(model, X, columns, grid_resolution=5, **options)
    with pytest.raises(ValueError, match="fitted with an offset"):
        model.partial_dependence(X, 0)


def test_the_best_round_is_the_default():
    X, y = make_table()
    model = estimator(learning_rate=1, cv=3).fit(X, y)
    assert (best := model.best_iteration_) < 8
    check(model, X, [0], grid_resolution=3)
    assert model.interaction_strength(X, 0) == model.interaction_strength(X, 0, n_trees=best)


def test_whole_weights_are_repeated_rows():
    X, y = make_table()
    model, weights = estimator().fit(X, y), np.arange(len(y)) % 3
    weighted = model.partial_dependence(X, 0, sample_weight=weights)
    assert_allclose(weighted, model.partial_dependence(X.repeat(weights, axis=0), 0), atol=1e-14)


@pytest.mark.parametrize("scale", ["raw", "probability"])
def test_many_rows_deep_trees_and_threads(scale):
    X, y = make_table(20_001, n_classes=2, missing=0.05)
    model = estimator(2, method="friedman", max_depth=None, n_estimators=2).fit(X[:9000], y[:9000])
    assert max(map(len, model.forest_.thresholds)) > 255
    options = {"grid_resolution": 3, "scale": scale, "sample_weight": 1 + np.sin(np.arange(20_001))}
    _, values = check(model.set_params(n_jobs=1), X, [0, 2], **options)
    assert_array_equal(
        model.set_params(n_jobs=3).partial_dependence(X, [0, 2], **options)[1], values
    )


def test_a_long_columns_grid_keeps_its_rare_values():
    X, y = make_table(30_000)
    X[7, :2], X[8, :2], X[9, 1] = np.nan, 99, 0.5
    model = estimator().fit(X, y)
    grid = model.partial_dependence(X, 0).grid
    assert_array_equal(grid[[0, -2, -1]], [np.nanmin(X[:, 0]), 99, np.nan])
    ranks = np.searchsorted(np.sort(X[:, 0]), grid[:-1]) / len(X)
    assert_allclose(ranks, np.linspace(0, 1, 100), atol=0.03)
    assert_array_equal(model.partial_dependence(X, 1).grid, np.unique(X[:, 1]))


def test_a_large_grid():
    X, y = make_table(20_000, n_columns=2)
    model = estimator(method="friedman", max_depth=12).fit(X[:, [0, 0]] + [0, 1] * y[:, None], y)
    (first, second), values = model.partial_dependence(X[:, [0, 0]], [0, 1], grid_resolution=200)
    points = np.array(list(itertools.product(first, second)))
    assert_allclose(values.ravel(), model.predict(points), atol=1e-12)


def test_huge_integers():
    steps = np.arange(200) % 5
    X = pd.DataFrame({"key": pd.array(2**60 + steps, "Int64"), "other": np.arange(200) % 3})
    X.loc[::9, "key"] = None
    model = estimator().fit(X, steps * X["other"])
    grid, values = check(model, X, ["key"])
    assert grid.tolist() == [*range(2**60, 2**60 + 5), None]
    assert (np.diff(values[:5]) > 0).all()


@pytest.mark.parametrize("kind", ["zone", "duration", "time"])
def test_other_times(kind):
    dates = pd.Series(pd.date_range("2026-03-20", periods=300, freq="5h", tz="Europe/Paris"))
    column = {"zone": dates, "duration": dates - dates[9], "time": dates.dt.time}[kind]
    X = pd.DataFrame({"when": column.where(dates.index % 11 > 0), "other": dates.index % 3})
    model = estimator().fit(X, dates.dt.hour * X["other"] + dates.index / 30)
    grid, values = check(model, X, ["when"], grid_resolution=7)
    assert set(pd.Series(grid[:-1])) <= set(column)
    assert_array_equal(model.partial_dependence(X, "when", grid=grid).values, values)


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_sparse_rows(precision):
    X, y = make_table(n_classes=2)
    X = (X * (np.abs(X) > 1)).astype(precision)
    model = estimator(2).fit(sparse.csr_array(X), y)
    for scale in "raw", "probability":
        _, values = check(model, X, [0, 4], grid_resolution=6, scale=scale)
        found = model.partial_dependence(
            sparse.csc_array(X), [0, 4], grid_resolution=6, scale=scale
        )
        assert_array_equal(found.values, values)
    assert model.interaction_strength(sparse.csr_array(X), 0) == model.interaction_strength(X, 0)


def test_a_model_without_splits():
    X = np.ones((20, 2))
    model = estimator(2).fit(X, np.arange(20) < 5)
    assert model.partial_dependence(X, 0, scale="probability").values == pytest.approx([0.25])
    check(model, X, [0, 1])
    assert model.interaction_strength(X, [0, 1]) == 0


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ("Colur", {}, "Did you mean 'colour'"),
        (6, {}, "position from 0 to 5"),
        (True, {}, "neither a column"),
        ([], {}, "empty"),
        (["size", 0], {}, "'size' twice"),
        ([0, 1, 2], {}, "one column or two"),
        (0, {"grid": []}, "one or more values"),
        (0, {"grid": ["a"]}, "'size' holds numbers, but 'a'"),
        ([0, 1], {"grid": [1, 2, 3]}, "must be a pair"),
        ([0, 3], {"grid": [range(3000)] * 2}, "3,000 × 3,000 points"),
        (0, {"grid_resolution": 1}, "at least 2"),
        (0, {"percentiles": (5, 95)}, "shares from 0 to 1"),
        (0, {"scale": "probabilty"}, "Did you mean 'probability'"),
        (0, {"n_trees": 9}, "from 0 to 8"),
        (0, {"sample_weight": -np.ones(70)}, "negative"),
    ],
)
def test_mistakes(mixed, features, options, message):
    with pytest.raises(ValueError, match=message):
        mixed[0].partial_dependence(mixed[1], features, **options)


def test_no_probabilities_and_no_fit():
    X, y = make_table()
    with pytest.raises(ValueError, match="no probabilities"):
        estimator().fit(X, y).partial_dependence(X, 0, scale="probability")
    for method in estimator().partial_dependence, estimator().interaction_strength:
        with pytest.raises(NotFittedError):
            method(X, 0)


def slow_dependence(model, X, columns, weights):
    """Return the centred partial dependence at each row's own values."""
    n_rows = len(X)
    pairs = X.iloc[np.tile(np.arange(n_rows), n_rows)].reset_index(drop=True)
    for column in columns:
        pairs[column] = X[column].repeat(n_rows).reset_index(drop=True)
    means = np.average(raw(model, pairs).reshape(n_rows, n_rows, -1), 1, weights)
    return means - np.average(means, 0, weights)


@pytest.mark.parametrize("weights", [None, np.arange(70) % 4])
def test_h_follows_friedman_and_popescu(mixed, weights):
    model, X = mixed

    def f(*columns):
        return slow_dependence(model, X, columns, weights)

    a, b, c = "size", "member", "visit"
    cases = [
        ([a, b], f(a, b), f(a) + f(b)),
        ([a, b, c], f(a, b, c), f(a, b) + f(a, c) + f(b, c) - f(a) - f(b) - f(c)),
        (c, f(*X), f(c) + f(*X.drop(columns=c))),
    ]
    for features, joint, explained in cases:
        ratio = np.average((joint - explained) ** 2, 0, weights) / np.average(joint**2, 0, weights)
        found = model.interaction_strength(X, features, sample_weight=weights)
        assert_allclose(found, np.sqrt(ratio).squeeze(), atol=1e-9, strict=True)


def test_h_of_known_functions():
    X = np.random.default_rng(0).choice([-1.0, 1.0], (30_000, 3))
    y = X[:, 0] + 2 * X[:, 1] + 2 * X[:, 0] * X[:, 1] + X[:, 2]
    model = estimator(learning_rate=1).fit(X, y)
    assert model.interaction_strength(X, [0, 1]) == pytest.approx(2 / 3, abs=0.01)
    assert model.interaction_strength(X, [0, 1]) == model.interaction_strength(X, ["x0", "x1"])
    assert model.interaction_strength(X, 2, max_rows=None) < 1e-3
    stumps = estimator(max_depth=1, learning_rate=1).fit(X, 1e9 + y)
    assert [stumps.interaction_strength(X, some) for some in (0, [0, 1], [0, 1, 2])] == [0, 0, 0]
