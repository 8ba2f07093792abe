"""Shows the scheduler that a fit is under way.

Dask counts only tasks as work. During actor calls, callbacks and the client's own steps it would
reach its idle timeout, and an adaptive cluster would retire the workers.
"""

from collections.abc import Collection
from typing import Any

from stagewise.backends.dask.internals import make_keepalive_task
from stagewise.backends.dask.payloads import new_key

_PRIORITY = 100


class KeepAlive:
    """A long-running task on each worker that the fit uses. They occupy no thread of Dask's."""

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
                    make_keepalive_task(),
                    key=new_key("keepalive"),
                    workers=worker,
                    priority=_PRIORITY,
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
