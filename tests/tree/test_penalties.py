"""The L1 penalty, the least hessian in a leaf and each tree's columns, against XGBoost and laws."""

import numpy as np
import pytest
from engine import SUBTRACTING, Engine, random_problem
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from tables import assert_same_trees, estimator, make_table, raw

from stagewise import load

ALL_THREE = {"l1_regularization": 2.0, "min_hessian_leaf": 3.0, "max_features_per_tree": 0.5}


def columns_by_tree(forest):
    return [set(tree[tree >= 0]) for tree in np.split(forest.column, forest.tree_starts[1:-1])]


@pytest.mark.parametrize("n_classes", [0, 2, 4])
@pytest.mark.parametrize(("l1", "least"), [(3, 0.01), (0, 8), (1.5, 4)])
def test_the_same_model_as_xgboost(n_classes, l1, least):
    xgboost = pytest.importorskip("xgboost")
    X, y = make_table(600, 6, n_classes)
    X, weights = np.round(4 * X), np.random.default_rng(0).uniform(1, 3, len(y))
    factor = 2 / 3 if n_classes == 4 else 1  # XGBoost's softmax has larger hessians.
    ours = estimator(
        n_classes,
        max_depth=4,
        learning_rate=0.3 * factor,
        l1_regularization=l1,
        l2_regularization=2 * factor,
        min_hessian_leaf=least * factor,
    ).fit(X, y, weights)
    kind = xgboost.XGBClassifier if n_classes else xgboost.XGBRegressor
    theirs = kind(n_estimators=8, max_depth=4, reg_alpha=l1, reg_lambda=2, min_child_weight=least)
    start = np.tile(ours.forest_.intercept, (len(y), 1))
    theirs.set_params(n_jobs=1).fit(X, y, sample_weight=weights, base_margin=start)
    expected = theirs.predict(X, output_margin=True, base_margin=start)
    assert_allclose(raw(ours, X), expected, atol=2e-5)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_stump_has_the_best_penalised_gain(symmetric, seed):
    X, gradients, hessians = random_problem(300, 10, seed=seed)
    gradients += 0.1 * seed

    def shrunk(rows):
        return np.sign(gradients[rows].sum()) * max(abs(gradients[rows].sum()) - 4, 0)

    def score(rows):
        return shrunk(rows) ** 2 / (hessians[rows].sum() + 1)

    sides = [column <= value for column in X.T for value in range(11)]
    allowed = [one for one in sides if min(hessians[one].sum(), hessians[~one].sum()) >= 40]
    left = max(allowed, key=lambda one: score(one) + score(~one))
    options = {"pool": SUBTRACTING._replace(slots_per_batch=128), "symmetric": symmetric}
    engine = Engine(X, gradients, hessians, l1_regularization=4.0, min_hessian_leaf=40.0, **options)
    assert engine.fit_tree().gain[0] == pytest.approx(score(left) + score(~left) - score(...))
    for side in left, ~left:
        assert_allclose(engine.scores[side], -shrunk(side) / (hessians[side].sum() + 1))


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "huber", "poisson"])
def test_the_l1_penalty_shrinks_the_leaves_of_any_loss_to_nothing(loss):
    X, y = np.arange(200.0)[:, None] // 100, np.arange(200) / 50
    params = {"loss": loss, "n_estimators": 1, "l2_regularization": 0}
    spreads = [
        np.ptp(estimator(l1_regularization=l1, **params).fit(X, y).predict(X))
        for l1 in (0, 1e-9, 10, 1e3, 1e308)
    ]
    assert spreads[1] == pytest.approx(spreads[0])
    assert spreads[1] > spreads[2] > spreads[3] == spreads[4] == 0


def test_counts_are_penalised_in_their_own_units():
    X, random = np.repeat([[0.0], [1.0]], 200, 0), np.random.default_rng(0)
    y = random.poisson((1 + X) * [0.2, 30]).astype(float)
    params = {"loss": "poisson", "n_estimators": 1, "learning_rate": 1, "l2_regularization": 0}
    # Each leaf expects its own count, less the penalty.
    expected = (y.reshape(2, 200, 2).sum(axis=1) + np.array([[5], [-5]])) / 200
    assert_allclose(estimator(l1_regularization=5, **params).fit(X, y).predict(X[::200]), expected)
    half = y[:, 0].sum() / 2
    for least, splits in (0.99 * half, [True, True]), (1.01 * half, [False, True]):
        found = estimator(min_hessian_leaf=least, **params).fit(X, y).predict(X)
        assert_array_equal(np.ptp(found, axis=0) > 0, splits)


def test_whole_weights_equal_repeated_rows():
    (X, y), counts = make_table(200, 6, 2), 1 + np.arange(200) % 3
    weighted = estimator(2, **ALL_THREE).fit(X, y, counts)
    repeated = estimator(2, **ALL_THREE).fit(X.repeat(counts, 0), y.repeat(counts))
    assert_allclose(raw(weighted, X), raw(repeated, X), atol=1e-9)


def test_constraints_hold_under_them():
    X, y = make_table(500, 6)
    groups = [[0, 1, 2], [3, 4, 5]]
    model = estimator(n_estimators=30, monotonic_cst={0: -1}, interaction_cst=groups, **ALL_THREE)
    values = model.fit(X, y).partial_dependence(X, 0).values
    assert np.diff(values).max() <= 1e-12 < np.ptp(values)
    assert model.interaction_strength(X, [0, 5]) < 1e-6
    assert max(map(len, columns_by_tree(model.forest_))) <= 3


def test_sparse_rows_and_threads_give_the_same_trees():
    X, y = make_table(3000, 40)
    X[np.abs(X) < 1.9] = 0
    dense = estimator(n_jobs=1, **ALL_THREE).fit(X, y)
    assert_same_trees(dense, estimator(n_jobs=3, **ALL_THREE).fit(sparse.csr_array(X), y))


@pytest.mark.parametrize(("wanted", "count"), [(0.25, 5), (3, 3), ("sqrt", 4)])
def test_each_tree_draws_its_own_columns_evenly(wanted, count):
    X = np.random.default_rng(0).normal(size=(400, 21))
    params = {"n_estimators": 200, "learning_rate": 0.001, "max_features_per_tree": wanted}
    trees = columns_by_tree(estimator(**params).fit(X[:, :20], X[:, 20]).forest_)
    assert max(map(len, trees)) == count
    uses = np.bincount([column for tree in trees for column in tree], minlength=20)
    assert 0.4 < uses.min() / (10 * count) < uses.max() / (10 * count) < 1.6


def test_nodes_draw_from_their_trees_columns():
    engine = Engine(
        *random_problem(500, 20), max_depth=4, max_features=0.5, max_features_per_tree=8
    )
    engine.fit_tree()
    usable = engine.grower.usable[:2, :20] > 0
    assert_array_equal(usable.sum(axis=1), [4, 4])
    assert engine.grower.in_tree[usable.any(axis=0)].all()


@pytest.mark.parametrize("n_classes", [0, 5])
def test_every_tree_of_the_default_model_obeys_them(n_classes):
    X, y = make_table(400, 8, n_classes)
    params = ALL_THREE | {"min_hessian_leaf": 15, "max_features_per_tree": 2}
    model = estimator(n_classes, n_estimators="auto", **params).fit(X, y)
    assert max(map(len, columns_by_tree(model.forest_))) == 2
    assert model.forest_.rows.min() >= 15
    flat = model.set_params(l1_regularization=1e6).fit(X, y)
    assert not np.ptp(raw(flat, X), axis=0).any()


def test_a_saved_model_continues_as_one_fit_would(tmp_path):
    X, y = make_table()
    estimator(n_estimators=3, **ALL_THREE).fit(X, y).save(tmp_path / "model.json")
    continued = load(tmp_path / "model.json").set_params(warm_start=True, n_estimators=8).fit(X, y)
    assert_allclose(continued.predict(X), estimator(**ALL_THREE).fit(X, y).predict(X))


def test_a_model_from_before_they_existed_continues_with_folds():
    X, y = make_table()
    model = estimator(n_estimators=3, cv=2, warm_start=True).fit(X, y)
    for name in ALL_THREE:
        del model._model.settings[name]
    assert model.set_params(n_estimators=5).fit(X, y).n_estimators_ == 5


def test_an_update_obeys_them():
    X, y = make_table(900, 8)
    model = estimator(max_features_per_tree=2).fit(X[:300], y[:300]).update(X[300:], y[300:])
    assert model.last_update_.is_applied
    assert max(map(len, columns_by_tree(model.forest_))) == 2


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"min_hessian_leaf": 1, "method": "friedman"}, "min_hessian_leaf needs method='newton'"),
        ({"max_features_per_tree": 6}, "max_features_per_tree is 6, but X has only 5"),
        ({"l1_regularization": -1}, "l1_regularization must be a number >= 0"),
    ],
)
def test_refusals(params, message):
    with pytest.raises(ValueError, match=message):
        estimator(2, **params).fit(*make_table(n_classes=2))
