"""A fit outlasts idle timeouts, scaling and paused workers, and needs the same code everywhere."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import numpy as np
import pytest
from clusters import (
    assert_freed,
    assert_same_model,
    await_workers,
    cut,
    find_actor_workers,
    kill,
    make_table,
    set_paused,
    start_cluster,
    start_worker,
    wait_until,
)
from distributed import Client, Event
from numpy.testing import assert_array_equal
from sklearn.base import clone

import stagewise
from stagewise import GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.backends.dask import backend
from stagewise.backends.dask.session import Session
from stagewise.backends.dask.shards import ShardStore

X, Y = make_table(2000)
MODEL = GradientBoostingRegressor(n_estimators=3)
IMPATIENT = {"distributed.deploy.lost-worker-timeout": "0.3s"}


@pytest.fixture(autouse=True)
def _use_every_worker(monkeypatch):
    monkeypatch.setattr(backend, "CELLS_PER_CALL", 1)
    monkeypatch.setattr("stagewise.backends.dask.session.SECONDS_TO_RESUME", 0.1)


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(2) as client:
        yield client


@pytest.fixture
def client(cluster):
    await_workers(cluster, 2)
    yield cluster
    set_paused(cluster, cluster.nthreads(), False)
    assert_freed(cluster)


@pytest.fixture
def empty():
    with start_cluster(0) as client:
        yield client


def check_fit(rows=None, **options):
    remote = clone(MODEL).fit(cut(X, 500, 999) if rows is None else rows, Y, **options)
    assert_same_model(remote, clone(MODEL).fit(X, Y))


def once_before(monkeypatch, owner, name, action):
    """Take an action just before the next call of a method."""
    method = getattr(owner, name)

    def replacement(*arguments, **options):
        monkeypatch.setattr(owner, name, method)
        action()
        return method(*arguments, **options)

    monkeypatch.setattr(owner, name, replacement)


def test_the_idle_timeout_waits_for_a_slow_callback_and_the_clients_own_steps(empty, monkeypatch):
    scheduler, statuses = empty.cluster.scheduler, []

    def dawdle(progress=None):
        scheduler.idle_timeout = 0.01
        time.sleep(0.8)
        scheduler.idle_timeout = None
        statuses.append(scheduler.status.name)
        return True

    empty.cluster.scale(1)
    for step in "start", "__exit__":
        once_before(monkeypatch, Session, step, dawdle)
    GradientBoostingRegressor().fit(cut(X, 999), Y, callbacks=dawdle)
    clone(MODEL).fit(cut(X, 999), Y, callbacks=dawdle)
    assert statuses == ["running"] * 4
    wait_until(lambda: scheduler.idle_since)


def test_an_adaptive_cluster_starts_a_worker_and_keeps_it_until_the_end(empty):
    seen = []

    def dawdle(progress):
        time.sleep(0.3)
        seen.append((*find_actor_workers(empty),))

    empty.cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=1)
    with dask.config.set(IMPATIENT):
        check_fit(callbacks=dawdle)
    assert len(seen[0]) == 1
    assert len(set(seen)) == 1
    wait_until(lambda: not empty.nthreads())


def test_no_worker_of_a_fit_is_offered_for_scaling_down(client):
    offered = []

    def ask(progress):
        offered.extend(client.sync(client.scheduler.workers_to_close, target=0))

    check_fit(callbacks=ask)
    assert offered == []


def test_a_client_that_disconnects_leaves_the_cluster_idle(client):
    with Client(client.scheduler.address) as other, other.as_current():
        session = Session().__enter__()
        workers = client.cluster.scheduler.workers.values()
        wait_until(lambda: all(worker.long_running for worker in workers))
    assert_freed(client)
    assert session.client is other


def test_a_worker_that_was_paused_before_the_fit_only_sends_its_rows(client):
    paused, other = client.nthreads()
    rows, workers = client.persist(cut(X, 999), workers=[paused], allow_other_workers=True), []
    rows.compute()
    set_paused(client, [paused])
    check_fit(rows, callbacks=lambda progress: workers.extend(find_actor_workers(client)))
    assert set(workers) == {other}


@pytest.mark.parametrize(
    "step", [(ShardStore, "rebalance"), (backend.DaskBackend, "_start_actors")]
)
def test_a_worker_that_is_paused_as_rows_are_shared_is_left_out(client, monkeypatch, step):
    once_before(monkeypatch, *step, lambda: set_paused(client, [min(client.nthreads())]))
    check_fit()


def test_tasks_that_wait_on_a_paused_worker_are_moved(client):
    paused, release = min(client.nthreads()), Event()
    known = client.cluster.scheduler.workers[paused]
    blocker = client.submit(release.wait, workers=[paused])
    wait_until(lambda: known.executing)
    with dask.annotate(workers=[paused], allow_other_workers=True):
        rows = cut(X.iloc[:, :3].to_numpy(), 999).map_blocks(np.copy)
    rows = client.persist(rows, optimize_graph=False)
    with ThreadPoolExecutor(1) as pool:
        fit = pool.submit(clone(MODEL).fit, rows, Y)
        wait_until(lambda: len(known.processing) > 1)
        set_paused(client, [paused])
        release.set()
        assert blocker.result()
        assert_same_model(fit.result(), clone(MODEL).fit(X.iloc[:, :3].to_numpy(), Y))


def test_workers_that_are_paused_between_trees_go_on(client):
    check_fit(callbacks=lambda progress: set_paused(client, client.nthreads()))


@pytest.mark.parametrize(
    "step", [(Session, "__enter__"), (Session, "start"), (ShardStore, "rebalance")]
)
def test_with_every_worker_paused_the_error_says_so(client, monkeypatch, step):
    once_before(monkeypatch, *step, lambda: set_paused(client, client.nthreads()))
    with dask.config.set(IMPATIENT), pytest.raises(RuntimeError, match="for paused Dask workers"):
        check_fit()
    assert_freed(client)


def test_a_table_that_is_tied_to_a_paused_worker_is_an_error(client):
    set_paused(client, [paused := min(client.nthreads())])
    tied = client.persist(cut(X.iloc[:, :3].to_numpy()).map_blocks(np.copy), workers=[paused])
    with dask.config.set(IMPATIENT), pytest.raises(RuntimeError, match=f"such as {paused}"):
        check_fit(tied)


def test_a_paused_worker_is_left_out_after_another_is_lost(client):
    def strike(progress):
        if progress.round == 1:
            first, second = find_actor_workers(client)
            set_paused(client, [first])
            kill(client, second)

    check_fit(callbacks=strike)


def test_workers_may_be_retired_before_and_during_training(empty, monkeypatch):
    empty.cluster.scale(3)
    await_workers(empty, 3)

    def close(dask_worker):  # As at the end of its lifetime, which does not wait for actors.
        dask_worker.loop.add_callback(dask_worker.close_gracefully)

    def strike(progress):
        if progress.round == 1:
            empty.run(close, workers=[coordinator := find_actor_workers(empty)[0]])
            wait_until(lambda: coordinator not in empty.nthreads())

    retiring = [min(empty.nthreads())]
    once_before(monkeypatch, ShardStore, "rebalance", lambda: empty.retire_workers(retiring))
    check_fit(callbacks=strike)
    assert len(empty.nthreads()) == 1


@pytest.mark.parametrize("change", ["version", "code", "older"])
def test_a_worker_with_another_stagewise_is_refused(empty, tmp_path, change):
    package = shutil.copytree(Path(stagewise.__file__).parent, tmp_path / "stagewise")
    with (package / "__init__.py").open("a") as file:
        file.write('__version__ = "0.0.1"\n' if change != "code" else "EDITED = True\n")
    if change == "older":
        (package / "backends" / "dask" / "payloads.py").unlink()
    version = stagewise.__version__ if change == "code" else "0.0.1"
    with start_worker(empty, PYTHONPATH=str(tmp_path)) as worker:
        with pytest.raises(RuntimeError, match=f"worker at {worker} has stagewise {version} "):
            check_fit()
        if change == "code":  # No check precedes these tasks, as none does a late worker's.
            with pytest.raises(RuntimeError, match="Install the same version"):
                clone(MODEL).fit(X, Y).predict(cut(X)).compute()


def test_a_worker_with_other_vector_instructions_gives_the_same_bits(empty):
    features = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", []))
    amounts, offset = np.exp(Y / 2), X.e / 3
    cases = [
        (GradientBoostingRegressor(loss=loss), amounts, {"offset": offset})
        for loss in ("poisson", "gamma", "tweedie")
    ]
    cases += [
        (GradientBoostingClassifier(loss=loss), Y > 0, {"offset": offset})
        for loss in ("log_loss", "exponential")
    ]
    # NumPy's logs of about one number in a thousand depend on the processor.
    exposure = np.random.default_rng(0).uniform(0.5, 2, len(X))
    cases += [(GradientBoostingRegressor(loss="poisson"), amounts, {"exposure": exposure})]
    with start_worker(empty, NPY_DISABLE_CPU_FEATURES=features):
        for model, y, more in cases:
            remote = clone(model.set_params(n_estimators=5)).fit(cut(X, 999), y, **more)
            assert_same_model(remote, model.fit(X, y, **more))
            predictions = remote.predict(cut(X), **more).compute()
            assert_array_equal(predictions, model.predict(X, **more))
