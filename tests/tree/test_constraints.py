"""Monotone and interaction constraints, under every loss and method."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from tables import assert_same_trees, estimator, make_mixed, make_table
from tasks import fits_by_method, outputs

from stagewise import (
    GradientBoostingRanker,
    GradientBoostingRegressor,
    GradientBoostingSurvival,
    load,
)

GRID = np.r_[-np.inf, np.linspace(-3, 3, 25), np.inf]


def sweep(model, X, column, values=GRID, **options):
    """Predict some rows at each value of a column, in the shape (values, rows, ...)."""
    rows = X.iloc[np.tile(np.arange(40), len(values))].assign(**{column: np.repeat(values, 40)})
    found = outputs(model, rows, **options)
    return found.reshape(len(values), 40, *found.shape[1:])


def wavy(n_rows=600):
    """Return a table whose target goes up and down with every column, and in their products."""
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(n_rows, 4)), columns=[*"abcd"])
    y = X.a - X.b + np.sin(3 * X.a) * X.c + np.cos(3 * X.b) + X.c * X.d + X.a * X.d
    y += random.normal(size=n_rows)
    return X.mask(random.random(X.shape) < 0.05), y.to_numpy() / 2


@pytest.mark.parametrize(("task", "params"), fits_by_method(two_classes=True), ids=str)
def test_constraints_hold_under_every_loss_and_method(task, params):
    X, signal = wavy()
    rules = {"monotonic_cst": {"a": 1, "b": -1}, "interaction_cst": [["a", "c"], ["b", "c"]]}
    model = task.fit(X, signal, **params, **rules, subsample=0.7)
    for n_trees in 1, None:
        assert (np.diff(sweep(model, X, "a", n_trees=n_trees), axis=0) >= 0).all()
        assert (np.diff(sweep(model, X, "b", n_trees=n_trees), axis=0) <= 0).all()
    assert model.feature_importances_[:2].sum() > 0.1
    for pair in ["a", "b"], ["a", "d"], ["c", "d"]:
        assert_allclose(model.interaction_strength(X[:50], pair), 0, atol=1e-6)


@pytest.mark.parametrize("params", [{"n_estimators": 9}, {"learning_rate": 0.5, "cv": 2}], ids=str)
@pytest.mark.parametrize("loss", ["ndcg", "cox", "aft"])
def test_constraints_hold_in_ranking_and_survival(loss, params):
    (X, signal), rows = wavy(), np.arange(600)
    params = params | {"monotonic_cst": {"a": 1}, "interaction_cst": "no_interactions"}
    if loss == "ndcg":
        model = GradientBoostingRanker(**params).fit(X, signal.clip(0, 3), groups=rows % 40)
    else:
        y = np.column_stack([np.exp(signal if loss == "aft" else -signal), rows % 4 > 0])
        model = GradientBoostingSurvival(loss=loss, **params).fit(X, y)
    # Survival curves fall as the Cox model's hazard rises.
    rises = np.diff(sweep(model, X, "a"), axis=0) * (-1 if loss == "cox" else 1)
    assert rises.min() >= 0 < rises.max()
    assert max(map(len, paths(model.forest_))) == 1


def paths(forest):
    """Yield the inputs on each path from a root to a leaf."""
    for root in forest.tree_starts[:-1]:
        stack = [(root, set())]
        while stack:
            node, above = stack.pop()
            if not (left := forest.left[node]):
                yield above
            else:
                stack += [(root + left + side, above | {forest.column[node]}) for side in (0, 1)]


@pytest.mark.parametrize(
    ("given", "groups"),
    [
        ("no_interactions", [{column} for column in range(14)]),
        ("pairwise", list(map(set, itertools.combinations(range(14), 2)))),
        ([[0, 1], [1, 2], {0, 2}], [{0, 1}, {1, 2}, {0, 2}, set(range(3, 14))]),
    ],
)
@pytest.mark.parametrize("params", [{}, {"max_features": 1}, {"max_leaf_nodes": 30}])
def test_every_path_stays_in_a_group_and_some_fill_one(given, groups, params):
    X, y = make_table(800, 14, n_classes=3)
    found = list(paths(estimator(3, interaction_cst=given, **params).fit(X, y).forest_))
    assert all(any(path <= group for group in groups) for path in found)
    assert any(path in groups for path in found)


def test_the_default_model_derives_only_inputs_that_obey():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(1500, 5)), columns=[*"abcde"])
    y = np.sin(2 * (X.a + X.b)) + np.sin(2 * (X.c + X.d)) + np.sin(2 * (X.d - X.e)) + X.a
    rules = {"monotonic_cst": {"a": 1}, "interaction_cst": [[*"abcd"]]}
    model = GradientBoostingRegressor(learning_rate=0.3, **rules).fit(X, y)
    used = {column for one in model.schema_.derived for column in one.columns.tolist()}
    assert {2, 3} <= used <= {1, 2, 3}
    assert (np.diff(sweep(model, X, "a"), axis=0) >= 0).all()
    assert model.interaction_strength(X[:50], "e") < 1e-6


@pytest.mark.parametrize("rounds", [20, "auto"])
def test_a_monotone_date_gives_up_its_calendar_parts(rounds):
    X, y = make_mixed(800)
    y += np.linspace(0, 1, 800)[X["visit"].rank().astype(int) - 1]
    rules = {"visit": 1, "member": -1}
    model = estimator(n_estimators=rounds, learning_rate=0.3, monotonic_cst=rules).fit(X, y)
    times = pd.date_range("2020-09-01", "2023-12-01", periods=301).to_numpy()
    rises = np.diff(sweep(model, X, "visit", times), axis=0)
    assert rises.min() >= 0 < rises.max()
    assert (np.diff(sweep(model, X, "member", np.array([False, True])), axis=0) <= 0).all()


def bounded_tree(X, y, directions, depth, low=-np.inf, high=np.inf):
    """Return a greedy monotone tree's fitted values, by trying every split."""
    fitted, best = np.full(len(y), y.mean().clip(low, high)), None
    least = ((y - fitted) ** 2).sum() - 1e-9
    for column, direction in enumerate(directions if depth else []):
        for cut in np.unique(X[:, column])[1:]:
            right = X[:, column] >= cut
            means = np.clip([y[~right].mean(), y[right].mean()], low, high)
            error = ((y - means[right * 1]) ** 2).sum()
            if error < least and direction * (means[1] - means[0]) >= 0:
                least, best = error - 1e-9, (right, direction, means.mean())
    for side in (-1, 1) if best else ():
        rows, order, middle = best[0] == (side > 0), best[1] * side, best[2]
        bounds = middle if order > 0 else low, middle if order < 0 else high
        fitted[rows] = bounded_tree(X[rows], y[rows], directions, depth - 1, *bounds)
    return fitted


@pytest.mark.parametrize("method", ["newton", "friedman"])
def test_monotone_splits_are_the_best_within_their_bounds(method):
    X, y = wavy()
    X, directions = X.fillna(0).round(1).to_numpy(), [1, -1, 0, 0]
    params = {"n_estimators": 1, "learning_rate": 1, "max_depth": 4, "l2_regularization": 0}
    model = estimator(method=method, monotonic_cst=directions, **params).fit(X, y)
    assert_allclose(model.predict(X), bounded_tree(X, y, directions, 4), atol=1e-9)


@pytest.mark.parametrize("level", [-5, 5])
def test_missing_values_stand_outside_the_order(level):
    x = np.tile([0, 1, 2, np.nan], 50)
    y = np.nan_to_num(x, nan=level)
    model = estimator(n_estimators=60, learning_rate=0.5, monotonic_cst=[1]).fit(x[:, None], y)
    assert_allclose(model.predict(x[:4, None]), y[:4], atol=1e-3)


def test_constraints_survive_threads_sparsity_saving_and_warm_starts(tmp_path):
    X, y = make_table(20_000, 6)
    X[np.random.default_rng(0).random(X.shape) < 0.9] = 0
    rules = {"monotonic_cst": {0: 1, 3: -1}, "interaction_cst": "pairwise", "max_features": 0.7}
    whole = estimator(n_jobs=1, **rules).fit(X, y)
    estimator(n_estimators=3, n_jobs=3, **rules).fit(sparse.csr_array(X), y).save(tmp_path / "m")
    resumed = load(tmp_path / "m").set_params(warm_start=True, n_estimators=8)
    assert resumed.monotonic_cst == rules["monotonic_cst"]
    with pytest.raises(ValueError, match="same monotonic_cst"):
        resumed.set_params(monotonic_cst={0: -1}).fit(X, y)
    assert_same_trees(whole, resumed.set_params(**rules).fit(X, y))


def test_constraints_that_ask_nothing_change_nothing():
    X, y = make_table()
    free = estimator(max_features=3).fit(X, y)
    same = estimator(max_features=3, monotonic_cst=[0] * 5, interaction_cst=[range(5)]).fit(X, y)
    assert_array_equal(free.predict(X), same.predict(X))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"monotonic_cst": {"Size": 1}}, "names 'Size'.*Did you mean 'size'"),
        ({"monotonic_cst": {"size": 2}}, "is 2 for 'size'"),
        ({"monotonic_cst": {"size": 1, 0: -1}}, "'size' twice"),
        ({"monotonic_cst": [1, 0]}, "2 entries, but X has 5"),
        ({"monotonic_cst": {"colour": 1}}, "'colour', whose levels have no order"),
        ({"monotonic_cst": {"size": 1}, "n_classes": 3}, "two classes, not 3"),
        ({"interaction_cst": ["size", "shop"]}, "list of lists.*'size'"),
        ({"interaction_cst": [["size", 7]]}, "names 7"),
        ({"interaction_cst": "pairs"}, "Did you mean 'pairwise'"),
    ],
)
def test_bad_constraints_are_refused(params, message):
    X, y = make_mixed(100, n_classes=params.get("n_classes", 0))
    with pytest.raises(ValueError, match=message):
        estimator(**params).fit(X, y)


def test_too_many_groups_are_refused():
    with pytest.raises(ValueError, match="more than 50,000 groups"):
        estimator(interaction_cst="pairwise").fit(*make_table(10, 5000))
