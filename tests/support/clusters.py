"""A real cluster of worker processes, and tables to train on it."""

import contextlib
import gc
import logging
import os
import subprocess
import sys
import threading
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from dask import delayed
from distributed import Client, LocalCluster, Status
from distributed.utils import get_mp_context
from tables import assert_same_trees

from stagewise.backends.dask.worker_state import WorkerState

_PRELOADED = ["dask.dataframe", "pytest", "stagewise.estimators.classifier", WorkerState.__module__]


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


@contextlib.contextmanager
def start_worker(client, **environment):
    """Add a worker in a new interpreter with some environment variables, and yield its address."""
    before = set(client.nthreads())
    command = [sys.executable, "-m", "distributed.cli.dask_worker", client.scheduler.address]
    command += ["--host", "127.0.0.1", "--nthreads", "1", "--no-nanny", "--no-dashboard"]
    command += ["--dashboard-address", "127.0.0.1:0"]
    with subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL) as one:
        try:
            (address,) = wait_until(lambda: client.nthreads().keys() - before)
            yield address
        finally:
            one.kill()
    wait_until(lambda: address not in client.nthreads())


def wait_until(condition):
    """Return the first true result of a function."""
    for _ in range(2400):
        if result := condition():
            return result
        time.sleep(0.05)
    raise TimeoutError(condition)


def set_paused(client, workers, paused=True):
    """Pause or resume workers as their memory monitors would."""

    def change(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = False  # Or it would resume them.
        dask_worker.status = Status.paused if paused else Status.running

    client.run(change, workers=list(workers))
    known = client.cluster.scheduler.workers
    wait_until(lambda: all((known[one].status == Status.paused) == paused for one in workers))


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
    return dd.from_delayed([delayed(values.iloc[slice(*one)]) for one in bounds], values.iloc[:0])


def await_workers(client, count):
    """Wait for killed workers' successors. The cluster's own method may trust an old count."""
    for _ in range(1200):
        nannies = {nanny.worker_address for nanny in client.cluster.workers.values()}
        if len(nannies & client.nthreads().keys()) == count:
            return
        time.sleep(0.05)
    raise TimeoutError(client.nthreads())


def kill(client, *workers):
    """End some workers' processes at once, as the system does when memory ranges out."""
    for process in client.run(os.getpid, workers=list(workers)).values():
        psutil.Process(process).kill()


def drop_copies(client, collection, worker):
    """Leave a collection on one worker alone. Dask copies data to wherever it ranges a task."""
    keys = [future.key for future in client.futures_of(collection)]

    def drop(dask_scheduler):
        for key in keys:
            for other in {one.address for one in dask_scheduler.tasks[key].who_has} - {worker}:
                dask_scheduler.request_remove_replicas(other, [key], stimulus_id="test")

    client.run_on_scheduler(drop)


def sabotage(client, worker, step, action):
    """Have a worker do something else the next time that it is to take a step with its rows."""

    def replace():
        original = getattr(WorkerState, step)

        def act_once(*arguments, **options):
            setattr(WorkerState, step, original)
            return action()

        setattr(WorkerState, step, act_once)

    client.run(replace, workers=[worker])


def _list_leftovers(dask_worker):
    held = *dask_worker.data, *dask_worker.state.actors, *dask_worker.active_keys
    keys = [key for key in held if "stagewise" in str(key)]
    states = [one for one in gc.get_objects() if type(one) is WorkerState]
    threads = [one.name for one in threading.enumerate() if one.name.startswith("stagewise-")]
    return [*keys, *map(repr, states), *threads]


def _list_unfinished(dask_scheduler):
    waiting = [*dask_scheduler.queued, *dask_scheduler.unrunnable]
    running = [task for worker in dask_scheduler.workers.values() for task in worker.processing]
    return [task.key for task in waiting + running if "stagewise" in str(task.key)]


def assert_freed(client):
    """Wait until no worker has anything of a fit's, without the help of the garbage collector."""
    for _ in range(100):
        left = client.run(_list_leftovers)
        left["scheduler"] = client.run_on_scheduler(_list_unfinished)
        if not any(left.values()):
            return
        time.sleep(0.1)
    raise AssertionError(left)


def find_actor_workers(client):
    """Return the workers that hold rows, the coordinator first."""

    def find(dask_worker):
        return [one._coordinator is not None for one in dask_worker.state.actors.values()]

    found = {worker: is_root for worker, is_root in client.run(find).items() if is_root}
    return sorted(found, key=found.get, reverse=True)


def assert_same_model(first, second):
    assert_same_trees(first, second)
    np.testing.assert_array_equal(first.train_loss_, second.train_loss_)
    assert first.best_iteration_ == second.best_iteration_
