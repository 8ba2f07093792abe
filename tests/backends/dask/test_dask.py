"""A cluster of real processes trains the very model that one machine does, whatever befalls it."""

import _thread
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.dataframe as dd
import dated
import numpy as np
import pandas as pd
import pytest
import tables
import texts
from clusters import (
    assert_freed,
    assert_same_model,
    await_workers,
    cut,
    drop_copies,
    find_actor_workers,
    kill,
    make_table,
    sabotage,
    start_cluster,
)
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GroupKFold

from stagewise import GradientBoostingClassifier, GradientBoostingRanker, GradientBoostingRegressor
from stagewise.auto import fit as automatic
from stagewise.auto import fold_data
from stagewise.backends.dask import actors, backend
from stagewise.backends.dask.messages import add_packed, pack
from stagewise.backends.dask.shards import ShardLocation, assign_rows
from stagewise.data import scans
from stagewise.forecast import fit as forecasting

X, Y = make_table(3000)
X_VAL, Y_VAL = make_table(500, seed=1)
CLASSES, CLASSES_VAL = ((one > -1).astype(int) + (one > 1) for one in (Y, Y_VAL))
WEIGHTS = (X.d.abs() - 0.2).clip(lower=0)
ENDS = 0, 1, 700, 700
SAMPLED = {"n_estimators": 4, "subsample": 0.7, "max_features": 0.6}


def test_without_a_client_the_error_says_what_to_do():
    with pytest.raises(ValueError, match="there is no Dask client"):
        GradientBoostingRegressor().fit(cut(X), cut(Y))


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(3, threads=2) as client:
        yield client


@pytest.fixture
def client(cluster, monkeypatch):
    """Three workers, which all take part however few the rows, and pass their sums in a chain."""
    monkeypatch.setattr(backend, "CELLS_PER_CALL", 1)
    monkeypatch.setattr(actors, "FAN_IN", 1)
    await_workers(cluster, 3)
    return cluster


def fit_both(model, *ends, callbacks=None, **given):
    """Check that a model is the same with every argument cut into partitions, and return it."""
    scattered = {name: cut(one, *(() if "_val" in name else ends)) for name, one in given.items()}
    remote = clone(model).fit(**scattered, callbacks=callbacks)
    assert_same_model(remote, model.fit(**given))
    np.testing.assert_equal(remote.validation_loss_, model.validation_loss_)
    assert remote.drift(given["X"][::2]).columns == model.drift(given["X"][::2]).columns
    return remote


def test_sampled_classes_with_weights_and_early_stopping(client):
    model = GradientBoostingClassifier(**SAMPLED, learning_rate=1, n_iter_no_change=1)
    model.set_params(n_estimators=12, min_samples_leaf=2)
    held = {"X_val": X_VAL, "y_val": CLASSES_VAL, "sample_weight_val": X_VAL.d.abs()}
    counts = []
    watch = [lambda progress: counts.append(len(find_actor_workers(client)))]
    remote = fit_both(model, *ENDS, X=X, y=CLASSES, sample_weight=WEIGHTS, **held, callbacks=watch)
    assert remote.n_estimators_ < 12
    assert set(counts) == {3}
    assert_freed(client)


@pytest.mark.parametrize(
    "params",
    [
        {"max_leaf_nodes": 12, "monotonic_cst": {"a": 1}, "interaction_cst": [["b", "c"]]},
        {"loss": "poisson", "max_bins": 1000, "max_depth": 9, "min_samples_leaf": 1},
        {"min_samples_leaf": 2000},
        {"loss": "tweedie", "l1_regularization": 5, "min_hessian_leaf": 40},
        {"max_features_per_tree": 0.6, "max_features": 0.7},
    ],
)
def test_ways_to_grow(client, params):
    model = GradientBoostingRegressor(n_estimators=2, **params)
    fit_both(model, 5, X=X, y=Y.abs(), offset=X.e / 9)


def test_named_columns_are_no_predictors(client):
    rows, model = X.assign(weight=WEIGHTS, known=X.e / 9), GradientBoostingRegressor(n_estimators=2)
    remote = clone(model).fit(cut(rows, 700), cut(Y, 700), "weight", offset="known")
    model.fit(X, Y, WEIGHTS, offset=rows.known)
    np.testing.assert_equal(remote.predict(rows), model.predict(X, offset=rows.known))


def test_many_rows_on_one_worker_with_a_class_missing_from_a_part(client, monkeypatch):
    monkeypatch.setattr(actors, "FAN_IN", 4)
    rows, y = tables.make_table(150_000, 9, 2, missing=0.1)
    rows, y = rows[y.argsort()], np.sort(y)
    with dask.annotate(workers=min(client.nthreads())):
        held = da.from_array(rows, (40_000, 9)).map_blocks(np.copy)
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 GB"}):
        held = held.persist(optimize_graph=False)
    model = GradientBoostingClassifier(**SAMPLED)
    assert_same_model(clone(model).fit(held, y), model.fit(rows, y))


def test_scoring_and_a_tuned_threshold(client):
    model = GradientBoostingClassifier(n_estimators=3, scoring="roc_auc", threshold="f1")
    held = {"X_val": X_VAL, "y_val": Y_VAL > 1, "sample_weight_val": X_VAL.d.abs()}
    remote = fit_both(model, 999, X=X, y=Y > 1, **held)
    np.testing.assert_array_equal(remote.validation_score_, model.validation_score_)
    assert remote.threshold_ == model.threshold_ != 0.5
    np.testing.assert_array_equal(remote.predict(cut(X, 999)).compute(), model.predict(X))


def test_a_warm_start_continues_bit_for_bit(client):
    model = GradientBoostingRegressor(**SAMPLED, warm_start=True).set_params(n_estimators=2)
    model.fit(X, Y).set_params(n_estimators=4).fit(cut(X, 999), cut(Y, 999))
    assert_same_model(model, GradientBoostingRegressor(**SAMPLED).fit(X, Y))


def test_the_default_model_shares_trees_among_classes(client):
    held = {"X_val": X_VAL, "y_val": CLASSES_VAL, "callbacks": lambda progress: progress.round > 3}
    model = GradientBoostingClassifier(learning_rate=0.5)
    remote = clone(model).fit(cut(X, 999), cut(CLASSES, 999), **held)
    local = model.fit(X, CLASSES, **held)
    assert remote.forest_.value.shape[1:] == (3,)
    assert remote.validation_loss_[-1] == pytest.approx(local.validation_loss_[-1], rel=0.05)


def test_symmetric_trees(client):
    model = GradientBoostingClassifier(effort="low", learning_rate=0.5)
    held = {"X_val": X_VAL, "y_val": CLASSES_VAL, "callbacks": lambda progress: progress.round > 3}
    remote = clone(model).fit(cut(X, 999), cut(CLASSES, 999), **held)
    assert remote.params_["styles"][0]["style"] == "symmetric plain"
    assert_same_model(remote, model.fit(X, CLASSES, **held))


def test_the_default_model_subtracts_dates(client):
    dates, y = tables.make_orders(1500)
    model = GradientBoostingRegressor(learning_rate=0.5)
    model.fit(cut(dates[:1000], 300), cut(y[:1000], 300), X_val=dates[1000:], y_val=y[1000:])
    assert "shipped - ordered" in model.schema_.input_names()
    assert model.score(dates[1000:], y[1000:]) > 0.8


def test_text(client):
    X, y = texts.make_messages(1500)
    model = fit_both(GradientBoostingRegressor(n_estimators=3), *ENDS, X=X, y=y)
    assert model.score(X, y) > 0.4
    assert_array_equal(model.predict(cut(X)).compute(), model.predict(X))


@pytest.fixture
def all_large(monkeypatch):
    """The default model leaves even these few rows on the cluster."""
    monkeypatch.setattr(scans, "_MOST_CELLS_HELD", 0)
    for module in automatic, fold_data, forecasting:
        monkeypatch.setattr(module, "SAMPLE_ROWS", 700)


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({"loss": "absolute_error", "monotonic_cst": {"a": 1}}, None),
        ({"loss": "quantile", "quantile": [0.1, 0.75], "l2_regularization": 3}, WEIGHTS),
        ({"loss": "huber"}, WEIGHTS),
    ],
)
def test_robust_losses(client, params, weights):
    model = GradientBoostingRegressor(**SAMPLED, **params).set_params(n_estimators=2, max_depth=3)
    given = {"X": X, "y": Y.round(1), "offset": X.e.round()}
    fit_both(model, *ENDS, **given, **({} if weights is None else {"sample_weight": weights}))


QUERIES = np.arange(len(X)) // 23
GRADES = Y.round().clip(0, 3)
SHOPS = X.assign(shop=(X.b * 30).round().astype(str) + "th")


@pytest.mark.parametrize("queries", [QUERIES, np.arange(len(X)) % 97], ids=["sorted", "scattered"])
def test_queries_may_span_workers(client, queries):
    held = {"X_val": SHOPS[:500], "y_val": GRADES[:500], "groups_val": queries[:500]}
    given = {"X": SHOPS, "y": GRADES, "groups": queries, "sample_weight": queries % 4 / 3}
    fit_both(GradientBoostingRanker(**SAMPLED, max_depth=3), *ENDS, **given, **held)
    assert_freed(client)


def test_a_ranker_outlasts_its_actors(client):
    def strike(progress):
        if progress.round == 2:
            kill(client, find_actor_workers(client)[-1])

    model = GradientBoostingRanker(n_estimators=3, max_depth=2)
    fit_both(model, 999, X=X, y=GRADES, groups=QUERIES, callbacks=strike)


@pytest.mark.parametrize("cv", [2, GroupKFold(2)])
def test_folds_keep_groups_whole(client, cv):
    model = GradientBoostingClassifier(n_estimators=3, max_depth=2, cv=cv, threshold="f1")
    rows = SHOPS.assign(patient=pd.Series(QUERIES).map("no. {}".format))
    remote = clone(model).fit(cut(rows, *ENDS), cut(Y > 0, 9), groups="patient")
    assert_same_model(remote, model.fit(rows, Y > 0, groups="patient"))
    assert_array_equal(remote.cv_loss_, model.cv_loss_)
    assert_array_equal(remote.oof_prediction_, model.oof_prediction_)
    assert_array_equal(remote.predict_set(rows), model.predict_set(rows))
    assert remote.threshold_ == model.threshold_
    assert_freed(client)


def test_folds_in_time_order_give_the_same_intervals(client):
    rows, y, late, _ = dated.split(*dated.make_panel(dated.growing, 300))
    model = GradientBoostingRegressor(n_estimators=3, max_depth=2, cv=2, time_column="day")
    remote = fit_both(model.set_params(n_iter_no_change=1), 500, X=rows, y=y)
    assert_array_equal(remote.predict_interval(late), model.predict_interval(late))


@pytest.mark.parametrize(
    "model", [GradientBoostingRanker(), GradientBoostingRegressor(loss="absolute_error")]
)
def test_the_default_model_takes_groups(client, all_large, model):
    model = clone(model).set_params(effort="low", learning_rate=0.5)
    watch = {"groups": QUERIES, "callbacks": lambda progress: progress.round > 2}
    remote = clone(model).fit(cut(SHOPS, 999), cut(GRADES, 999), **watch)
    assert remote.cv_loss_[-1] == pytest.approx(
        model.fit(SHOPS, GRADES, **watch).cv_loss_[-1], rel=0.1
    )
    assert_freed(client)


def test_the_default_model_forecasts(client, all_large):
    X, y, X_late, y_late = dated.split(*dated.make_panel(dated.growing, 300))
    model = GradientBoostingRegressor(learning_rate=0.8, n_iter_no_change=1, max_depth=4)
    model.fit(cut(X, 500), cut(y, 500))
    assert model.params_["forecast"]["trend"] == "multiplicative"
    assert dated.rmse(model, X, y) < 2
    assert dated.rmse(model, X_late, y_late) < 5


def test_arguments_may_be_cut_in_other_places(client):
    rows, model = X.iloc[:, :10].to_numpy(), GradientBoostingRegressor(n_estimators=2)
    array, kept = da.from_array(rows, (1700, 6)), rows[:, 1] > 0
    lazy, weights = array[array[:, 1] > 0], WEIGHTS[kept].tolist()
    remote = clone(model).fit(lazy, cut(Y[kept], 9, 9, 1200), weights)
    assert_same_model(remote, model.fit(rows[kept], Y[kept], weights))
    assert remote.score(lazy, cut(Y[kept], 50), weights) == model.score(
        rows[kept], Y[kept], weights
    )


def test_measures_equal_local_ones(client):
    model, rows = GradientBoostingClassifier(n_estimators=2).fit(X, CLASSES), cut(X, *ENDS)
    assert model.score(rows, cut(CLASSES, 7)) == model.score(X, CLASSES)
    assert str(model.evaluate(rows, CLASSES, n_trees=1)) == str(
        model.evaluate(X, CLASSES, n_trees=1)
    )
    assert_array_equal(model.predict(rows).compute(), model.predict(X))
    assert model.drift(cut(X[::3], 7, 7)).to_dict() == model.drift(X[::3]).to_dict()
    assert model.reasons(cut(X[:50], 7, 7)).equals(model.reasons(X[:50]))
    model = GradientBoostingRegressor(n_estimators=2).fit(X, Y, offset=X.b)
    remote = model.evaluate(rows, cut(Y), cut(WEIGHTS), offset=rows.b)
    assert str(remote) == str(model.evaluate(X, Y, WEIGHTS, offset=X.b))
    local = str(model.evaluate(X, Y, offset=X.b, by="b"))
    for by in "b", rows.b, X.b:
        assert str(model.evaluate(rows, Y, offset=rows.b, by=by)) == local


def test_rows_that_may_not_belong_together_are_refused(client):
    model, rows = GradientBoostingRegressor(n_estimators=1), cut(X, 999)
    with pytest.raises(ValueError, match="y has 2,999 rows, but X has 3,000"):
        model.fit(rows, cut(Y[1:], 999))
    with pytest.raises(ValueError, match="y has the index of X in another order"):
        model.fit(dd.from_pandas(X[::-1], 2), Y[::-1])
    with pytest.raises(ValueError, match="X and y do not come from the same shuffle"):
        model.fit(rows.shuffle("town"), Y.to_numpy())
    noisy = rows.map_partitions(lambda part: part.assign(b=np.random.default_rng().random()))
    with pytest.raises(ValueError, match="X had other rows when Dask computed it again"):
        model.fit(noisy, Y)
    with pytest.raises(ValueError, match="X has no rows"):
        model.fit(cut(X[:0]), Y[:0])


def test_a_shuffled_frame_keeps_its_targets(client):
    frame = cut(X.assign(y=X.b > 0), 999, 2000).shuffle("c")
    model = GradientBoostingClassifier(n_estimators=2).fit(frame[["b", "c"]], frame.y)
    assert model.score(X, X.b > 0) > 0.99


def test_fits_side_by_side_do_not_wait_for_each_other(client):
    def fit(seed):
        return fit_both(GradientBoostingRegressor(**SAMPLED, random_state=seed), 9, X=X, y=Y)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(fit, range(2))
    assert first.train_loss_[-1] != second.train_loss_[-1]


def test_an_error_on_a_worker_is_raised_and_frees_them_all(client):
    def strike(progress):
        sabotage(client, find_actor_workers(client)[-1], "build_histograms", lambda: 1 / 0)

    with pytest.raises(ZeroDivisionError, match="On a worker") as kept:
        GradientBoostingRegressor(n_estimators=3).fit(cut(X, 9), cut(Y, 9), callbacks=strike)
    assert_freed(client)
    assert kept.traceback  # It refers to the whole fit, and frees nothing by being dropped.


def test_ctrl_c_frees_the_workers(client):
    timer = threading.Timer(0.05, _thread.interrupt_main)

    def arm(progress):
        if progress.round == 1:
            timer.start()

    with tables.ctrl_c(120):
        GradientBoostingRegressor(n_estimators=10**5).fit(cut(X, 9), cut(Y, 9), callbacks=arm)
    assert_freed(client)


def test_new_actors_reach_the_same_scores_at_any_step(client, monkeypatch):
    call = backend.DaskBackend._call

    def call_new_actors(self, *arguments):
        self._stop_actors()
        return call(self, *arguments)

    monkeypatch.setattr(backend.DaskBackend, "_call", call_new_actors)
    model = GradientBoostingClassifier(**SAMPLED).set_params(n_estimators=2, max_depth=3)
    fit_both(model, X=X, y=CLASSES)


def test_killed_workers_cost_only_time(client):
    struck = []

    def strike(progress):
        workers = find_actor_workers(client)
        if progress.round == 1:  # The coordinator, between two trees.
            kill(client, workers[0])
            struck.append(workers[0])
        if progress.round == 3:  # Another, once the rest have added a tree that the client lacks.
            sabotage(client, workers[-1], "compute_gradients", lambda: os._exit(1))
            struck.append(workers[-1])

    model = GradientBoostingClassifier(**SAMPLED).set_params(n_estimators=5)
    given = {"X": X, "y": CLASSES, "sample_weight": WEIGHTS, "X_val": X_VAL, "y_val": CLASSES_VAL}
    fit_both(model, 999, **given, callbacks=strike)
    assert len(set(struck) - set(client.nthreads())) == 2
    assert_freed(client)


def test_what_cannot_be_recovered_is_an_error(client):
    model = GradientBoostingRegressor(n_estimators=3)
    (future,) = client.scatter([X], workers=[holder := min(client.nthreads())], hash=False)

    def strike(progress):
        drop_copies(client, future, holder)
        kill(client, holder)

    with pytest.raises(RuntimeError, match="Dask cannot compute it again"):
        model.fit(dd.from_delayed([future], X[:0]), Y, callbacks=strike)
    fit_both(model, 999, X=X, y=Y)
    assert_freed(client)


def test_losing_the_only_possible_worker_and_then_all_are_errors(client):
    """It leaves no worker, so it is the last test to use the cluster."""
    model, nannies = GradientBoostingRegressor(n_estimators=3), [*client.cluster.workers.values()]

    def end(*some):
        for nanny in some:
            client.sync(nanny.close)

    def strike(progress):
        drop_copies(client, tied, nannies[0].worker_address)
        end(nannies[0])

    tied = cut(X.iloc[:, :3].to_numpy()).map_blocks(np.copy)
    tied = client.persist(tied, workers=[nannies[0].worker_address])
    with pytest.raises(RuntimeError, match="may run only on a worker that has gone"):
        model.fit(tied, Y, callbacks=strike)
    patience = dask.config.set({"distributed.deploy.lost-worker-timeout": "0.3s"})
    with patience, pytest.raises(RuntimeError, match="has had no worker"):
        model.fit(cut(X), cut(Y), callbacks=lambda progress: end(*nannies[1:]))
    assert client.nthreads() == {}


def test_packing_loses_nothing():
    random = np.random.default_rng(0)
    edges = np.add.outer(np.outer([1, -1], 2.0 ** np.arange(51)), [-1, 0])
    drawn = np.rint(random.normal(size=(49, 8)) * 2.0 ** np.arange(49)[:, np.newaxis])
    values = np.concatenate([edges.repeat(8), np.zeros(16), drawn.ravel()])
    summed = np.ones_like(values)
    add_packed(summed, pack(values))
    assert_array_equal(summed, values + 1)
    assert len(pack(np.zeros(800))) < 110


def test_rows_are_assigned_by_threads_and_few_move():
    locations = [
        ShardLocation([range(70)], "a"),
        ShardLocation([range(70, 80), range(90, 100)], "b"),
    ]
    assignments = assign_rows(
        [*locations, ShardLocation([range(80, 90)], "gone")], {"a": 2, "b": 2, "c": 1}, 5
    )
    ranges = {
        name: [run for one in assignment.values() for run in one]
        for name, assignment in assignments.items()
    }
    assert [sum(map(len, one)) for one in ranges.values()] == [43, 38, 19]
    assert sorted(row for one in ranges.values() for run in one for row in run) == [*range(100)]
    assert (assignments["a"], assignments["b"][1]) == ({0: [range(43)]}, locations[1].ranges)
