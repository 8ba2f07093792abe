"""One fit's use of a cluster: what it has put there, and waiting that never hangs."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, Self

import dask.config
from dask.task_spec import Task, TaskRef

from stagewise.backends.dask import internals
from stagewise.backends.dask.keepalive import KeepAlive
from stagewise.backends.dask.monitor import Monitor
from stagewise.backends.dask.payloads import apply, constant, new_key
from stagewise.backends.dask.versions import describe_version, make_version_probe, mismatch_error
from stagewise.clock import now
from stagewise.extras import needs_extra

with needs_extra("dask", "Training on Dask"):
    import distributed

Check = Callable[[Mapping[str, int]], None]
"""Is shown the workers' threads now and then while a result is awaited, and may raise an error."""

_SECONDS_BETWEEN_CHECKS, _CHECKS_BETWEEN_SEARCHES = 0.25, 4
_CONFIGURING = threading.Lock()  # Dask's settings belong to the whole process.


class Session:
    """The current client. The cluster counts as busy until this is left, which frees it."""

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
        self._monitor, self._keepalive = Monitor(self.client), KeepAlive(self.client)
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
        found = self.wait(internals.find_holders(self.client, [own.key for own in futures]))
        return [min(found.get(future.key, ()), default=None) for future in futures]

    def fetch(self, futures: Sequence[Any], check: Check | None = None) -> list[Any]:
        """Return the results of some futures."""
        turns, keys, last_progress = itertools.count(1), [own.key for own in futures], now()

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
        """Await something on the client's event loop, for as long as there are workers."""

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
            self._keepalive.cover(running := self._monitor.count_running_threads())
            if running:
                return running
            since = since if present else now()
            self._monitor.require_resumed(since)
            time.sleep(_SECONDS_BETWEEN_CHECKS)

    def count_threads(self) -> dict[str, int]:
        """Return each worker's count of threads, unless waiting for one is in vain."""
        threads = self._monitor.count_threads()
        self._keepalive.release_except(threads)
        return threads

    def _require_same_version(self, workers: Collection[str]) -> None:
        """Name any worker that differs, before it fails to unpickle a task. Boxes check too."""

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
