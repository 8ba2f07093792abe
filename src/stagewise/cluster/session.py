"""One fit's use of a cluster: what it has put there, and waiting that never hangs."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Self

import dask.config
from dask.task_spec import Task, TaskRef
from dask.utils import parse_timedelta

from stagewise.clock import now
from stagewise.cluster.boxes import apply, constant, new_key
from stagewise.extras import needs_extra

with needs_extra("dask", "Training on Dask"):
    import distributed

Check = Callable[[Mapping[str, int]], None]
"""Is shown the workers' threads now and then while a result is awaited, and may raise an error."""

_SECONDS_BETWEEN_CHECKS, _CHECKS_BETWEEN_SEARCHES = 0.25, 4
_CONFIGURING = threading.Lock()  # Dask's settings belong to the whole process.


class Session:
    """The current client. Leaving this frees all that was computed through it."""

    def __init__(self) -> None:
        try:
            self.client = distributed.get_client()
        except ValueError:
            raise ValueError(
                "X is a Dask collection, but there is no Dask client to train on. Start one with "
                "distributed.Client(), or pass X.compute()."
            ) from None
        if self.client.asynchronous:
            raise ValueError("fit cannot use an asynchronous Dask client. Start a blocking one.")
        self._futures: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._closing = contextlib.ExitStack()
        self._deserted_since: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._closing.close()
        finally:  # A traceback may refer to them for a long time yet.
            for future in list(self._futures.values()):
                future.release()

    def on_close(self, close: Callable[[], None]) -> None:
        """Call a function when the fit ends, however it does."""
        self._closing.callback(close)

    def start(self, graph: Mapping[Any, Any], keys: Sequence[Any], **options: Any) -> list[Any]:
        """Start to compute some keys, and return their futures."""
        futures = self.client.get(dict(graph), list(keys), sync=False, **options) if keys else []
        self._futures.update({id(future): future for future in futures})
        return futures

    def follow(self, graph: Mapping[Any, Any], keys: Sequence[Any], **options: Any) -> list[Any]:
        """Start tasks of our own, which go before reading more of the table, to save memory."""
        # Their constants are in the graph on purpose: what is scattered cannot be recovered.
        quiet = {"distributed.admin.large-graph-warning-threshold": "1 PB"}
        with _CONFIGURING, dask.config.set(quiet):
            return self.start(graph, keys, priority=1, **options)

    def send(self, value: Any) -> Any:
        """Return the future of a value in a box."""
        key = new_key("constant")
        return self.follow({key: constant(value, key)}, [key])[0]

    def submit(self, step: Callable[..., Any], futures: Sequence[Any], worker: str | None) -> Any:
        """Start a step on the contents of some boxes, on one worker or else on any."""
        key, references = new_key("gather"), [TaskRef(future.key) for future in futures]
        task = Task(key, apply, constant(step), *references)
        return self.follow({key: task}, [key], workers=worker and [worker])[0]

    def locate(self, futures: Sequence[Any]) -> list[str | None]:
        """Return for each future a worker that has its result, if any has."""
        # The client's own method refuses futures whose data is gone.
        found = self.wait(self.client.scheduler.who_has(keys=[own.key for own in futures]))
        return [min(found.get(future.key, ()), default=None) for future in futures]

    def fetch(self, futures: Sequence[Any], check: Check | None = None) -> list[Any]:
        """Return the results of some futures."""
        turns = itertools.count(1)

        def check_all(threads: Mapping[str, int]) -> None:
            if check is not None:
                check(threads)
            if next(turns) % _CHECKS_BETWEEN_SEARCHES == 0:
                self._require_runnable([future.key for future in futures])

        try:
            return self.wait(self.client.gather(list(futures), asynchronous=True), check_all)
        except concurrent.futures.CancelledError as error:
            raise RuntimeError(
                "Some of the table is gone from the cluster, and Dask cannot compute it again. "
                "Data that was scattered is lost with its worker; data read from files is not."
            ) from error

    def wait(self, awaited: Awaitable[Any], check: Check | None = None) -> Any:
        """Await something on the client's event loop, for as long as there are workers."""

        async def finish() -> Any:
            return await awaited

        outcome = asyncio.run_coroutine_threadsafe(finish(), self.client.loop.asyncio_loop)
        try:
            while not concurrent.futures.wait([outcome], _SECONDS_BETWEEN_CHECKS).done:
                threads = self.count_threads()
                if check is not None:
                    check(threads)
            return outcome.result()
        finally:
            outcome.cancel()

    def await_workers(self) -> dict[str, int]:
        """Return each worker's count of threads, once there is a worker."""
        while not (threads := self.count_threads()):
            time.sleep(_SECONDS_BETWEEN_CHECKS)
        return threads

    def count_threads(self) -> dict[str, int]:
        """Return each worker's count of threads, unless waiting for one is in vain."""
        if self.client.status != "running":
            raise RuntimeError("The Dask client was closed, or lost its scheduler, during the fit.")
        if threads := self.client.nthreads():
            self._deserted_since = None
            return threads
        self._deserted_since = self._deserted_since or now()
        patience = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
        if now() - self._deserted_since > patience:
            raise RuntimeError(
                f"The Dask cluster has had no worker for {patience:g} seconds. If its workers are "
                "slow to start, raise Dask's setting distributed.deploy.lost-worker-timeout."
            )
        return threads

    def _require_runnable(self, keys: list[Any]) -> None:
        """Refuse to wait for a task of the user's that may run only on workers that have gone."""

        def find_stranded(dask_scheduler: Any) -> Any:  # Nested, so it needs no stagewise there.
            tasks, workers = dask_scheduler.tasks, dask_scheduler.workers.keys()
            waiting = [tasks[key] for key in keys if dask_scheduler.unrunnable and key in tasks]
            seen = set(waiting)
            for task in waiting:
                allowed = task.worker_restrictions
                is_stranded = task.state == "no-worker" and allowed and workers.isdisjoint(allowed)
                if is_stranded and not (task.loose_restrictions or "stagewise_" in str(task.key)):
                    return task.key
                waiting += (new := set(task.waiting_on or ()) - seen)
                seen |= new
            return None

        if (key := self.client.run_on_scheduler(find_stranded)) is not None:
            raise RuntimeError(
                f"The table's task {key} may run only on a worker that has gone, so Dask cannot "
                "compute it again. Persist the table with allow_other_workers=True."
            )
