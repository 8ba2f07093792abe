"""Watches a cluster's workers during a fit, and raises an error once waiting is in vain."""

from collections.abc import Sequence
from typing import Any

import dask.config
from dask.utils import parse_timedelta

from stagewise.backends.dask import internals
from stagewise.backends.dask.payloads import is_ours
from stagewise.clock import now

_TIMEOUT_SETTING = "distributed.deploy.lost-worker-timeout"
_SECONDS_TO_SCALE_UP = 600.0
SECONDS_TO_RESUME = 3.0
"""How long a paused worker keeps its work. Many pauses end as soon as data is spilled to disk."""


class Monitor:
    """Remembers since when the cluster has had no worker, and since when each has been paused."""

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
        """Return the same for the workers that take tasks, which paused or retiring ones do not."""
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
        if stranded := [key for key in blocked.on_lost_workers if not is_ours(key)]:
            raise RuntimeError(
                f"The table's task {stranded[0]} may run only on a worker that has gone, so Dask "
                "cannot compute it again. Persist the table with allow_other_workers=True."
            )
        if not blocked.is_stalled:
            return now()
        if since <= latest and any(map(is_ours, blocked.on_paused_workers)):
            raise ConnectionError("A worker was paused, for lack of memory, as it took its rows.")
        self.require_resumed(since)
        return since

    def require_resumed(self, since: float) -> None:
        """Raise if the fit has waited too long for paused workers, which it has done `since`."""
        if self._paused_since and now() - since > (timeout := _read_timeout()):
            raise RuntimeError(
                f"The fit has waited {timeout:g} seconds for paused Dask workers, such as "
                f"{min(self._paused_since)}. Dask pauses a worker that is short of memory. Give "
                f"the workers more, or wait longer by raising Dask's setting {_TIMEOUT_SETTING}."
            )


def _read_timeout() -> float:
    return parse_timedelta(dask.config.get(_TIMEOUT_SETTING))
