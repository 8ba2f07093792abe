"""A real cluster of worker processes, and tables to train on it."""

import contextlib
import gc
import logging
import os
import threading
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from dask import delayed
from distributed import Client, LocalCluster
from distributed.utils import get_mp_context
from tables import assert_same_trees

from stagewise.training.remote.holder import Holder

_PRELOADED = ["dask.dataframe", "pytest", "stagewise.estimators.classifier", Holder.__module__]


@contextlib.contextmanager
def start_cluster(n_workers, threads=1):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    options |= {"scheduler_kwargs": {"dashboard": False}, "silence_logs": logging.CRITICAL}
    settings = {"distributed.worker.multiprocessing-method": "forkserver"}
    settings["distributed.deploy.lost-worker-timeout"] = "1h"  # Or it may close a later successor.
    settings["distributed.scheduler.active-memory-manager.start"] = False  # It would move data.
    with dask.config.set(settings):  # Each worker, and each successor, is then spared the imports.
        get_mp_context().set_forkserver_preload(_PRELOADED)
    with (
        dask.config.set(settings),
        LocalCluster(n_workers=n_workers, threads_per_worker=threads, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def make_table(n_rows, seed=0):
    """Return a frame of numbers, missing values and text, and a number that depends on them."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(n_rows, 10)), columns=list("abcdefghij"))
    frame["town"] = random.choice(["Oslo", "Rome", "Bern", "Riga"], n_rows)
    signal = frame.a + frame.b * frame.c + (frame.town == "Rome") + random.normal(size=n_rows) / 2
    frame.loc[random.random(n_rows) < 0.1, "a"] = np.nan
    return frame, signal.rename("y")


def cut(values, *ends):
    """Return a Dask collection whose partitions end at these rows, and then at the last."""
    bounds = list(zip((0, *ends), (*ends, len(values)), strict=True))
    if isinstance(values, np.ndarray):
        sizes = tuple(stop - start for start, stop in bounds)
        return da.from_array(values, (sizes, *values.shape[1:]))
    return dd.from_delayed([delayed(values.iloc[slice(*own)]) for own in bounds], values.iloc[:0])


def await_workers(client, count):
    """Wait for killed workers' successors. The cluster's own method may trust an old count."""
    for _ in range(1200):
        nannies = {nanny.worker_address for nanny in client.cluster.workers.values()}
        if len(nannies & client.nthreads().keys()) == count:
            return
        time.sleep(0.05)
    raise TimeoutError(client.nthreads())


def kill(client, *workers):
    """End some workers' processes at once, as the system does when memory runs out."""
    for process in client.run(os.getpid, workers=list(workers)).values():
        psutil.Process(process).kill()


def drop_copies(client, collection, worker):
    """Leave a collection on one worker alone. Dask copies data to wherever it runs a task."""
    keys = [future.key for future in client.futures_of(collection)]

    def drop(dask_scheduler):
        for key in keys:
            for other in {own.address for own in dask_scheduler.tasks[key].who_has} - {worker}:
                dask_scheduler.request_remove_replicas(other, [key], stimulus_id="test")

    client.run_on_scheduler(drop)


def sabotage(client, worker, step, action):
    """Have a worker do something else the next time that it is to take a step with its rows."""

    def replace(dask_worker):
        (member,) = dask_worker.state.actors.values()
        setattr(member._relay.holder, step, lambda *arguments: action())

    client.run(replace, workers=[worker])


def _list_leftovers(dask_worker):
    keys = [
        key for key in (*dask_worker.data, *dask_worker.state.actors) if "stagewise" in str(key)
    ]
    holders = [own for own in gc.get_objects() if type(own) is Holder]
    threads = [own.name for own in threading.enumerate() if own.name.startswith("stagewise-")]
    return [*keys, *map(repr, holders), *threads]


def assert_freed(client):
    """Wait until no worker has anything of a fit's, without the help of the garbage collector."""
    for _ in range(100):
        if not any((left := client.run(_list_leftovers)).values()):
            return
        time.sleep(0.1)
    raise AssertionError(left)


def find_members(client):
    """Return the workers that hold rows, the leader first."""

    def find(dask_worker):
        return [own._leader is not None for own in dask_worker.state.actors.values()]

    found = {worker: leads for worker, leads in client.run(find).items() if leads}
    return sorted(found, key=found.get, reverse=True)


def assert_same_model(first, second):
    assert_same_trees(first, second)
    np.testing.assert_array_equal(first.train_loss_, second.train_loss_)
    assert first.best_iteration_ == second.best_iteration_
