"""One fit's use of a cluster: the tasks that it starts, and waits that never hang."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, Self

import dask.config
from dask.task_spec import Task, TaskRef
from dask.utils import parse_timedelta

from stagewise.backends.dask import internals
from stagewise.backends.dask.payloads import (
    apply_step,
    constant_task,
    describe_version,
    is_our_key,
    make_version_probe,
    mismatch_error,
    new_key,
)
from stagewise.clock import now
from stagewise.extras import needs_extra

with needs_extra("dask", "Training on Dask"):
    import distributed

Check = Callable[[Mapping[str, int]], None]
"""Called with each worker's thread count at intervals during a wait. It may raise an error."""

_SECONDS_BETWEEN_CHECKS, _CHECKS_BETWEEN_SEARCHES = 0.25, 4
_CONFIGURING = threading.Lock()  # Dask's settings belong to the whole process.
_TIMEOUT_SETTING = "distributed.deploy.lost-worker-timeout"
_SECONDS_TO_SCALE_UP = 600.0
SECONDS_TO_RESUME = 3.0
"""How long a paused worker keeps its work. Many pauses end as soon as data is spilled to disk."""
_KEEPALIVE_PRIORITY = 100


class Session:
    """One fit's use of the current client. Leaving it frees all that the fit put there."""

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
        self.busy = Counter[str]()
        """How many of the fit's models each worker is training."""
        self.lock = threading.RLock()
        """Guards that count and the keep-alive tasks, since folds may train side by side."""
        self._monitor, self._keepalive = _Monitor(self.client), _KeepAlive(self.client)
        self.on_close(self._keepalive.close)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.await_workers()
            undo.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._closing.close()
        finally:  # A traceback may refer to them for a long time yet.
            for future in list(self._futures.values()):
                future.release()

    def on_close(self, close: Callable[[], None]) -> None:
        """Call `close` when the fit ends, however it does."""
        self._closing.callback(close)

    def start(self, graph: Mapping[Any, Any], keys: Sequence[Any], **options: Any) -> list[Any]:
        """Start to compute `keys` of `graph`, and return their futures."""
        futures = self.client.get(dict(graph), list(keys), sync=False, **options) if keys else []
        self._futures.update({id(future): future for future in futures})
        return futures

    def start_first(
        self, graph: Mapping[Any, Any], keys: Sequence[Any], **options: Any
    ) -> list[Any]:
        """Start our own tasks, ahead of those that read more of the table, to save memory."""
        # Their constants are in the graph on purpose: what is scattered cannot be recovered.
        quiet = {"distributed.admin.large-graph-warning-threshold": "1 PB"}
        with _CONFIGURING, dask.config.set(quiet):
            return self.start(graph, keys, priority=1, **options)

    def send(self, value: Any) -> Any:
        """Return the future of a `Payload` of `value`."""
        key = new_key("constant")
        return self.start_first({key: constant_task(value, key)}, [key])[0]

    def submit(self, step: Callable[..., Any], futures: Sequence[Any], worker: str | None) -> Any:
        """Start `step` on the payloads of `futures`, on `worker` if one is given."""
        key, references = new_key("gather"), [TaskRef(future.key) for future in futures]
        task = Task(key, apply_step, constant_task(step), *references)
        return self.start_first({key: task}, [key], workers=worker and [worker])[0]

    def locate(self, futures: Sequence[Any]) -> list[str | None]:
        """Return for each future a worker that has its result, if any has."""
        found = self.wait(internals.find_holders(self.client, [future.key for future in futures]))
        return [min(found.get(future.key, ()), default=None) for future in futures]

    def fetch(self, futures: Sequence[Any], check: Check | None = None) -> list[Any]:
        """Return the results of `futures`."""
        turns, keys, last_progress = itertools.count(1), [future.key for future in futures], now()

        def check_all(threads: Mapping[str, int]) -> None:
            nonlocal last_progress
            if check is not None:
                check(threads)
            if next(turns) % _CHECKS_BETWEEN_SEARCHES == 0:
                last_progress = self._monitor.require_progress(keys, last_progress)

        async def gather() -> list[Any]:
            # If cancelled it would log a traceback for each future, so it is left to fail quietly
            # when they are released.
            task = asyncio.ensure_future(self.client.gather(list(futures), asynchronous=True))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            return await asyncio.shield(task)

        try:
            return self.wait(gather(), check_all)
        except concurrent.futures.CancelledError as error:
            raise RuntimeError(
                "Some of the table is gone from the cluster, and Dask cannot compute it again. "
                "Data that was scattered is lost with its worker; data read from files is not."
            ) from error

    def wait(self, awaited: Awaitable[Any], check: Check | None = None) -> Any:
        """Await `awaited` on the client's event loop, for as long as there are workers."""

        async def finish() -> Any:
            return await awaited

        outcome = internals.run_on_loop(self.client, finish())
        try:
            while not concurrent.futures.wait([outcome], _SECONDS_BETWEEN_CHECKS).done:
                threads = self.count_threads()
                if check is not None:
                    check(threads)
            return outcome.result()
        finally:
            outcome.cancel()

    def await_workers(self) -> dict[str, int]:
        """Return the threads of each worker that takes tasks, once there is one.

        Those workers are kept from being scaled down, and are known to have the client's version.
        """
        since = now()
        while True:
            if present := self.count_threads():
                self._require_same_version(present)
            running = self._monitor.count_running_threads()
            with self.lock:
                self._keepalive.cover(running)
            if running:
                return running
            since = since if present else now()
            self._monitor.require_resumed(since)
            time.sleep(_SECONDS_BETWEEN_CHECKS)

    def count_threads(self) -> dict[str, int]:
        """Return each worker's count of threads, unless waiting for one is in vain."""
        threads = self._monitor.count_threads()
        with self.lock:
            self._keepalive.release_except(threads)
        return threads

    def _require_same_version(self, workers: Collection[str]) -> None:
        """Name any worker that differs, before it fails to unpickle a task. Payloads check too."""

        def check(present: Mapping[str, int]) -> None:
            if any(worker not in present for worker in workers):
                raise ConnectionError

        probe, wanted = make_version_probe(), describe_version()
        with contextlib.suppress(ConnectionError):  # A worker that has gone may never reply.
            replies = self.client.run(
                probe, workers=[*workers], on_error="ignore", asynchronous=True
            )
            for worker, found in self.wait(replies, check).items():
                if found != wanted:
                    raise mismatch_error(
                        f"The client has {wanted}, but the worker at {worker} has {found}."
                    )


class _Monitor:
    """Tracks how long the cluster has been empty or paused, and raises once waiting is futile."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._empty_since: float | None = None
        self._paused_since: dict[str, float] = {}

    def count_threads(self) -> dict[str, int]:
        """Return each worker's count of threads, paused or not."""
        if self._client.status != "running":
            raise RuntimeError("The Dask client was closed, or lost its scheduler, during the fit.")
        if threads := self._client.nthreads():
            self._empty_since = None
            return threads
        self._empty_since, timeout = self._empty_since or now(), _read_timeout()
        if internals.is_adaptive(self._client):
            timeout = max(timeout, _SECONDS_TO_SCALE_UP)
        if now() - self._empty_since > timeout:
            raise RuntimeError(
                f"The Dask cluster has had no worker for {timeout:g} seconds. If its workers are "
                f"slow to start, raise Dask's setting {_TIMEOUT_SETTING}."
            )
        return threads

    def count_running_threads(self) -> dict[str, int]:
        """Return the thread count of each worker that is neither paused nor retiring."""
        present, running = self.count_threads(), internals.count_running_threads(self._client)
        paused = present.keys() - running.keys()
        self._paused_since = {worker: self._paused_since.get(worker, now()) for worker in paused}
        return running

    def require_progress(self, keys: Sequence[Any], since: float) -> float:
        """Move the tasks that `keys` need off paused workers, and raise if they cannot run.

        `since` is the last time that any of them could run. Its new value is returned.
        """
        self.count_running_threads()
        latest = now() - SECONDS_TO_RESUME
        overdue = {worker for worker, start in self._paused_since.items() if start <= latest}
        blocked = internals.unblock(self._client, keys, overdue)
        if stranded := [key for key in blocked.on_lost_workers if not is_our_key(key)]:
            raise RuntimeError(
                f"The table's task {stranded[0]} may run only on a worker that has gone, so Dask "
                "cannot compute it again. Persist the table with allow_other_workers=True."
            )
        if not blocked.is_stalled:
            return now()
        if since <= latest and any(map(is_our_key, blocked.on_paused_workers)):
            raise ConnectionError("A worker was paused, for lack of memory, as it took its rows.")
        self.require_resumed(since)
        return since

    def require_resumed(self, since: float) -> None:
        """Raise if the wait for paused workers, which began at `since`, has timed out."""
        if self._paused_since and now() - since > (timeout := _read_timeout()):
            raise RuntimeError(
                f"The fit has waited {timeout:g} seconds for paused Dask workers, such as "
                f"{min(self._paused_since)}. Dask pauses a worker that is short of memory. Give "
                f"the workers more, or wait longer by raising Dask's setting {_TIMEOUT_SETTING}."
            )


def _read_timeout() -> float:
    return parse_timedelta(dask.config.get(_TIMEOUT_SETTING))


class _KeepAlive:
    """A long-running task on each worker that the fit uses. They occupy no thread of Dask's.

    Dask counts only tasks as work. Without these, it could reach its idle timeout during actor
    calls or callbacks, and an adaptive cluster would retire the workers.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self._futures: dict[str | None, Any] = {}

    def cover(self, workers: Collection[str]) -> None:
        """Have a task on each of `workers`, and one that may run anywhere.

        That one outlasts any worker, and makes an adaptive cluster start a worker if it has none.
        """
        for worker in None, *workers:
            if worker not in self._futures or self._futures[worker].done():
                self._futures[worker] = self._client.submit(
                    internals.make_keepalive_task(),
                    key=new_key("keepalive"),
                    workers=worker,
                    priority=_KEEPALIVE_PRIORITY,
                )

    def release_except(self, workers: Collection[str]) -> None:
        """End the tasks of all other workers."""
        for worker in self._futures.keys() - {None, *workers}:
            self._futures.pop(worker).release()

    def close(self) -> None:
        """End all the tasks."""
        futures, self._futures = list(self._futures.values()), {}
        for future in futures:
            future.release()
