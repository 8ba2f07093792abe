"""The same results on any number of threads, in forks, side by side and after Ctrl-C."""

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal
from tables import assert_same_trees, ctrl_c, estimator, make_table, raw

from stagewise.threads import Threads, usable_threads


@pytest.mark.parametrize(
    ("shape", "n_classes", "params"),
    [
        ((140_000, 6), 2, {}),
        ((70_000, 20), 0, {"max_leaf_nodes": 20}),
        ((45_000, 4), 2, {"loss": "hinge", "max_bins": 1000}),
        ((6_000, 70), 3, {"max_depth": 9}),
        ((90_000, 12), 0, {"subsample": 1.0}),
        ((5_000, 20), 0, {"method": "friedman", "max_depth": None}),
    ],
)
def test_threads_do_not_change_the_model(shape, n_classes, params):
    X, y = make_table(*shape, n_classes, missing=0.05)
    params = {"n_estimators": 3, "subsample": 0.7, "max_features": 0.6, **params}
    one, *others = (estimator(n_classes, n_jobs=n, **params).fit(X, y) for n in (1, 2, 7))
    for other in others:
        assert_same_trees(one, other)
        assert_array_equal(one.train_loss_, other.train_loss_)
        assert_array_equal(raw(one, X), raw(other, X))


@pytest.mark.parametrize("n_jobs", [2, 3, 5])
def test_classes_side_by_side_give_the_same_model(n_jobs):
    (X, y), (X_val, y_val) = make_table(3000, 8, 5), make_table(5000, 8, 5, seed=1)
    fit = {"sample_weight": 1 + abs(X[:, 0]), "X_val": X_val, "y_val": y_val}
    one, many = (
        estimator(5, n_jobs=n, n_estimators=10, subsample=0.8).fit(X, y, **fit) for n in (1, n_jobs)
    )
    assert_same_trees(one, many)
    assert_array_equal(one.validation_loss_, many.validation_loss_)


def test_helpers_that_leave_during_a_slow_callback_change_nothing():
    X, y = make_table(20_000, 10)
    slow = estimator(n_jobs=3, n_estimators=8).fit(X, y, callbacks=lambda _: time.sleep(0.01))
    assert_same_trees(slow, estimator(n_jobs=1, n_estimators=8).fit(X, y))


def fit_and_predict(seed):
    X, y = make_table(45_000, 8, seed=seed)
    return estimator(n_jobs=2, n_estimators=20).fit(X, y).predict(X)


def test_concurrent_calls():
    X, y = make_table(60_000)
    shared = estimator(n_estimators=30, n_jobs=2).fit(X, y)
    with ThreadPoolExecutor(4) as pool:
        fits, predictions = (
            list(pool.map(fit_and_predict, range(4))),
            pool.map(shared.predict, [X] * 4),
        )
    assert_array_equal(fits, [fit_and_predict(seed) for seed in range(4)])
    assert_array_equal(list(predictions), [shared.predict(X)] * 4)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")  # Other libraries' idle threads trigger it.
def test_forked_child():
    expected = fit_and_predict(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(fit_and_predict, [0]).get(120), expected)


def test_ctrl_c_leaves_no_thread_and_no_model():
    expected, (X, y) = fit_and_predict(0), make_table(45_000, 8)
    model = estimator(n_estimators=10**5, n_jobs=3)
    with ctrl_c(0.3):
        model.fit(X, y)
    assert not hasattr(model, "forest_")
    assert_array_equal(fit_and_predict(0), expected)


def test_an_error_in_any_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError), Threads(3) as threads:
        threads.map(lambda item, worker: 1 / item, range(50, -1, -1))


def test_default_threads_respect_limits(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert [usable_threads(n_jobs) for n_jobs in (None, -1, -2, -99, 12)] == [8, 8, 7, 1, 12]
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert [usable_threads(n_jobs) for n_jobs in (None, 4)] == [2, 4]
