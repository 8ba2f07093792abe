"""The ranker, against scikit-learn's NDCG and a slow loop over pairs."""

import inspect
import itertools
import json
import math

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn.metrics import ndcg_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold

from stagewise import GradientBoostingRanker, load
from stagewise.losses import lambdas, queries
from stagewise.losses.ndcg import NDCG
from stagewise.threads import Threads


def make_queries(n_queries=60, size=12, seed=0):
    random = np.random.default_rng(seed)
    groups = np.repeat(np.arange(n_queries), random.integers(2, 2 * size, n_queries))
    X = random.normal(size=(len(groups), 4))
    merit = X[:, 0] + np.abs(X[:, 1]) + 0.3 * random.normal(size=len(groups))
    return X, np.digitize(merit, [0.8, 1.5, 2.2]), groups


X, Y, GROUPS = make_queries()
TEST_X, TEST_Y, TEST_GROUPS = make_queries(seed=1)


def fit(X=X, y=Y, groups=GROUPS, arguments=None, **params):
    model = GradientBoostingRanker(**{"n_estimators": 10, "max_depth": 3} | params)
    return model.fit(X, y, groups=groups, **(arguments or {}))


def mean_ndcg(scores, gains, groups, cutoff=10, weights=None):
    masks = [groups == one for one in np.unique(groups) if gains[groups == one].any()]
    found = [ndcg_score([gains[rows]], [scores[rows]], k=cutoff) for rows in masks]
    return np.average(found, weights=None if weights is None else [weights[q][0] for q in masks])


def differentiate(relevances, scores, cutoff, gain="linear"):
    loss, derivatives = NDCG(ndcg_cutoff=cutoff, ndcg_gain=gain), np.empty((1, len(scores), 2))
    objective = loss.bind(np.column_stack([relevances, np.zeros(len(scores))]), None)
    value = objective.differentiate(np.array([scores], float), derivatives, Threads(1))
    return value, derivatives[0]


def slow_derivatives(gains, scores, cutoff):
    """Average the textbook's pair loop over every order that the scores allow."""
    size = len(gains)
    discounts = (np.arange(size) < cutoff) / np.log2(2 + np.arange(size))
    ties = [np.flatnonzero(scores == score) for score in np.unique(scores)[::-1]]
    orders = list(itertools.product(*map(itertools.permutations, ties)))
    best, found = np.sort(gains)[::-1] @ discounts, np.zeros((size, 2))
    for order in orders:
        placed = discounts[np.argsort(np.concatenate(order))]
        for better, worse in zip(*np.nonzero(gains[:, None] > gains), strict=True):
            change = (gains[better] - gains[worse]) * abs(placed[better] - placed[worse]) / best
            wrong = special.expit(scores[worse] - scores[better])
            found[better] += -change * wrong, change * wrong * (1 - wrong)
            found[worse] += change * wrong, change * wrong * (1 - wrong)
    found /= len(orders)
    total = np.abs(found[:, 0]).sum()
    return found * (math.log1p(total) / total if total else 1)


@pytest.mark.parametrize("cutoff", [1, 3, 5, 50])
@pytest.mark.parametrize(
    "scores",
    [
        np.sin(np.arange(21)),
        np.sin(np.arange(70) % 68),
        np.zeros(5),
        np.array([0, 1, 0, 2, 1, -1, 0, -2, -2, 3.0]),
        np.array([1e6, 0.5, -1e6, 0.0, 900, 0.5, -1e6 + 1, 901]),
    ],
    ids=["distinct", "long", "equal", "tied", "far apart"],
)
def test_derivatives_are_those_of_a_loop_over_pairs(scores, cutoff):
    random = np.random.default_rng(cutoff)
    for relevances in random.permutation(len(scores)) % 3, 3 * random.random(len(scores)):
        for gain, gains in ("linear", relevances), ("exponential", 2.0**relevances - 1):
            loss, derivatives = differentiate(relevances, scores, cutoff, gain)
            assert_allclose(derivatives, slow_derivatives(gains, scores, cutoff), atol=1e-10)
            assert loss == pytest.approx(1 - ndcg_score([gains], [scores], k=cutoff))
            assert (derivatives[:, 1] >= 0).all()


@pytest.mark.parametrize("n_scores", [1, 3, 10**9])
def test_a_long_query_is_walked_once_for_each_top_place(n_scores, monkeypatch):
    random = np.random.default_rng(0)
    relevances, scores = random.random(200_000), random.integers(n_scores, size=200_000) / n_scores
    query = queries.gather_queries(np.column_stack([relevances, 0 * scores]), None, 10, "linear")
    pairs, walks = lambdas.new_pair_buffers(query), []
    queries._measure(query, scores, pairs.ranking, np.empty(1))
    with monkeypatch.context() as patch:  # The loop over places runs in Python, to be counted.
        for name in "_pair_top_row", "_pair_tied":
            patch.setattr(lambdas, name, lambda *_: walks.append(1))
        patch.setattr(lambdas, "store", lambda *_: None)
        patch.setattr(lambdas, "exp", math.exp)
        inspect.unwrap(lambdas._add_pairs)(pairs, query.gains, len(scores), query.discounts)
    assert len(walks) == (10 if n_scores > 3 else 2)
    loss, derivatives = differentiate(relevances, scores, 10)
    assert loss == pytest.approx(1 - ndcg_score([relevances], [scores], k=10))
    assert abs(derivatives[:, 0].sum()) < 1e-5 * np.abs(derivatives[:, 0]).sum()


def test_losses_and_reports_are_scikit_learns_ndcg():
    weights = 0.5 + GROUPS % 4
    model = fit(arguments={"sample_weight": weights}, ndcg_cutoff=4, max_depth=1, n_estimators=3)
    stages = list(model.staged_predict(X))
    assert_array_equal(stages[1], model.predict(X, n_trees=2))
    expected = [mean_ndcg(scores, 2.0**Y - 1, GROUPS, 4, weights) for scores in stages]
    assert_allclose(1 - model.train_loss_, expected)
    report = model.evaluate(X, Y, weights, groups=GROUPS)
    assert list(report.ndcg) == [1, 3, 4, 5, 10]
    for found, scores in (report.ndcg, stages[-1]), (report.baseline, np.zeros(len(Y))):
        assert found[10] == pytest.approx(mean_ndcg(scores, 2.0**Y - 1, GROUPS, 10, weights))
    assert report.headline == {"NDCG@4": model.score(X, Y, weights, groups=GROUPS)}
    assert report.headline["NDCG@4"] == pytest.approx(expected[-1])
    assert model.evaluate(X, Y, weights, groups=GROUPS, n_trees=0).ndcg == report.baseline
    assert f"{len(Y)} weighted rows in 60 queries" in repr(report)
    assert json.loads(json.dumps(report.to_dict()))["n_rows"] == len(Y)


def test_row_order_and_query_ids_do_not_change_the_model():
    expected = fit().predict(TEST_X)
    for order in np.random.default_rng(0).permutation(len(Y)), np.argsort(-Y):
        ids = pd.Series([f"query {number}" for number in GROUPS[order]])
        assert_array_equal(fit(X[order], Y[order], ids).predict(TEST_X), expected)


@pytest.mark.parametrize("size", [30, 300])
def test_tied_rows_in_any_order_get_the_same_bits(size):
    random = np.random.default_rng(0)
    relevances, order = random.integers(3, size=size), random.permutation(size)
    scores = np.sin(random.integers(size // 3, size=size))
    for cutoff in 4, 10, 11:
        loss, derivatives = differentiate(relevances, scores, cutoff)
        other_loss, others = differentiate(relevances[order], scores[order], cutoff)
        assert other_loss == loss
        assert_array_equal(others, derivatives[order])


def test_a_table_sorted_by_relevance_does_not_look_perfect():
    order = np.argsort(-Y)
    model = fit(np.ones((len(Y), 1)), Y[order], GROUPS[order])
    assert_allclose(1 - model.train_loss_, mean_ndcg(np.zeros(len(Y)), 2.0**Y - 1, GROUPS))


def test_a_weight_of_zero_leaves_a_row_out_of_its_query():
    kept = np.arange(len(Y)) % 7 > 0
    weighted = fit(arguments={"sample_weight": 1.0 * kept})
    assert_array_equal(weighted.predict(X), fit(X[kept], Y[kept], GROUPS[kept]).predict(X))


def test_an_offset_is_where_boosting_goes_on_from():
    first, both = fit(n_estimators=4), fit(n_estimators=10)
    offset = first.predict(X)
    second = fit(n_estimators=6, arguments={"offset": offset})
    assert_allclose(second.predict(X, offset=offset), both.predict(X), atol=1e-9)
    assert second.score(X, Y, groups=GROUPS, offset=offset) == pytest.approx(
        1 - both.train_loss_[-1]
    )


def test_a_saved_model_keeps_its_definition_of_ndcg(tmp_path):
    params = {"ndcg_cutoff": 3, "ndcg_gain": "linear"}
    model = fit(n_estimators=5, **params)
    model.save(tmp_path / "model.json")
    loaded = load(tmp_path / "model.json")
    assert loaded.score(X, Y, groups=GROUPS) == model.score(X, Y, groups=GROUPS)
    with pytest.raises(ValueError, match="same ndcg_cutoff"):
        loaded.set_params(warm_start=True, ndcg_cutoff=4).fit(X, Y, groups=GROUPS)


def test_folds_hold_out_whole_queries():
    model = fit(cv=GroupKFold(3))
    for train, test in GroupKFold(3).split(X, Y, GROUPS):
        held_out = fit(X[train], Y[train], GROUPS[train]).predict(
            X[test], n_trees=model.best_iteration_
        )
        assert_allclose(model.oof_prediction_[test], held_out)
    pooled = mean_ndcg(model.oof_prediction_, 2.0**Y - 1, GROUPS)
    assert 1 - model.cv_loss_.min() == pytest.approx(pooled, abs=0.002)


def test_a_validation_set_stops_the_fit():
    held = {"X_val": TEST_X, "y_val": TEST_Y, "groups_val": TEST_GROUPS}
    model = fit(arguments=held, n_estimators=500, n_iter_no_change=5)
    assert model.n_estimators_ == model.best_iteration_ + 5
    best = model.score(TEST_X, TEST_Y, groups=TEST_GROUPS)
    assert 1 - model.validation_loss_.min() == pytest.approx(best)


def test_the_default_fit_learns_from_categories(tmp_path):
    random = np.random.default_rng(0)
    shops, groups = random.integers(300, size=6000), random.integers(400, size=6000)
    table = pd.DataFrame({"shop": shops.astype(str), "price": random.normal(size=6000)})
    y, train = (shops % 3) + (table["price"] < 0), groups < 300
    model = GradientBoostingRanker().fit(table[train], y[train], groups=groups[train])
    model.save(tmp_path / "model.json")
    report = load(tmp_path / "model.json").evaluate(table[~train], y[~train], groups=groups[~train])
    assert report.baseline[10] < 0.7 < 0.95 < report.ndcg[10]


def test_a_search_routes_the_queries_to_fit_and_score():
    with sklearn.config_context(enable_metadata_routing=True):
        model = GradientBoostingRanker(n_estimators=5)
        model.set_fit_request(groups=True).set_score_request(groups=True)
        search = GridSearchCV(model, {"max_depth": [1, 3]}, cv=GroupKFold(2))
        assert search.fit(X, Y, groups=GROUPS).best_params_ == {"max_depth": 3}


def test_queries_with_nothing_to_order():
    y, groups = np.array([0, 1, 2, 0, 0, 3, 0]), np.array([0, 0, 0, 1, 1, 2, 3])
    model = fit(y[:, None], y, groups, cv=4)
    report = model.evaluate(y[:, None], y, groups=groups)
    assert (report.n_queries, report.n_skipped, report.baseline[1]) == (
        4,
        2,
        pytest.approx(13 / 18),
    )
    assert "no relevant row: 2" in repr(report)
    assert np.isfinite(model.cv_loss_).all()
    assert math.isnan(model.score(y[:, None], 0 * y, groups=groups))


@pytest.mark.parametrize(("groups", "n_estimators"), [([0, 0, 0, 1, 1], "auto"), ([0] * 5, 20)])
def test_five_rows_fit(groups, n_estimators):
    y = np.array([0, 2, 1, 0, 2])
    model = GradientBoostingRanker(n_estimators=n_estimators).fit(y[:, None], y, groups=groups)
    report = model.evaluate(y[:, None], y, groups=groups)
    assert report.baseline[1] < report.ndcg[1] == pytest.approx(1)


@pytest.mark.parametrize("scale", [1e-12, 1e30])
def test_relevances_of_any_size(scale):
    expected = fit(ndcg_gain="linear").predict(X)
    assert_allclose(fit(y=Y * scale, ndcg_gain="linear").predict(X), expected, atol=1e-8)
    assert fit(y=Y * scale).score(X, Y, groups=GROUPS) > 0.9


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": None}, "needs each row's query"),
        ({"groups": GROUPS[1:]}, "groups has .* values"),
        ({"groups": np.where(GROUPS, GROUPS, np.nan)}, "groups is missing"),
        ({"groups": np.arange(len(Y))}, "y does not vary within any query"),
        ({"y": Y - 1}, f"{np.count_nonzero(Y == 0)} negative values"),
        ({"y": np.where(Y, Y, np.nan)}, "y contains NaN"),
        ({"y": np.column_stack([Y, Y])}, "needs one value"),
        ({"arguments": {"sample_weight": 1 + Y * (GROUPS == 0)}}, "varies within 1 of the queries"),
        ({"arguments": {"X_val": X, "y_val": Y}}, "validation set.*groups_val"),
        ({"arguments": {"X_val": X, "y_val": 0 * Y, "groups_val": GROUPS}}, "y_val does not vary"),
        ({"arguments": {"exposure": 2.0}}, "log link"),
        ({"cv": list(KFold(3, shuffle=True, random_state=0).split(X))}, "keeps groups whole"),
        ({"method": "friedman"}, "needs method='newton'"),
        ({"ndcg_cutoff": 0}, "ndcg_cutoff must be"),
        ({"ndcg_gain": "liner"}, "Did you mean 'linear'"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        fit(**changes)
