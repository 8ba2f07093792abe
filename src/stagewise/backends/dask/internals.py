"""Every use of Dask that its manual does not promise. Check this file against each new release.

Functions that run on the scheduler or a worker are nested, so that they travel by value and work
where stagewise is missing or differs.
"""

import asyncio
import functools
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from dask.array.core import concatenate_lookup
from dask.base import collections_to_expr
from dask.optimization import cull
from dask.utils import key_split

Result = TypeVar("Result")

_BARRIER_NAMES = "shuffle-barrier", "barrier"
_SECONDS_BETWEEN_POLLS = 0.1


class Blocked(NamedTuple):
    """Tasks that a result is waiting for, and that cannot start."""

    on_lost_workers: list[Any]
    """The keys of those that are restricted to workers that have gone."""
    on_paused_workers: list[Any]
    """The keys of those that are restricted to paused workers."""
    is_stalled: bool
    """Whether nothing that the result needs can run until a paused worker resumes."""


def lower_frames(frames: Sequence[Any]) -> tuple[dict[Any, Any], list[list[Any]]]:
    """Return one graph for all of `frames`, and the keys of each frame's partitions."""
    together = collections_to_expr(list(frames)).simplify().lower_completely()
    return dict(together.__dask_graph__()), together.__dask_keys__()


def concatenate(blocks: Sequence[Any], axis: int) -> Any:
    """Join dense or sparse blocks as a Dask array would."""
    first = max(blocks, key=lambda block: getattr(block, "__array_priority__", 0))
    return concatenate_lookup.dispatch(type(first))(blocks, axis=axis)


def _is_shuffle_barrier(key: Any, dependencies: Collection[Any]) -> bool:
    """Say whether a task is named as a shuffle's barrier. Rechunking has one, but keeps order."""
    return key_split(key) in _BARRIER_NAMES and not any(
        "rechunk" in key_split(dependency) for dependency in dependencies
    )


def run_on_loop(owner: Any, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Start `coroutine` on the event loop of `owner`, a client or worker, from another thread."""
    return asyncio.run_coroutine_threadsafe(coroutine, owner.loop.asyncio_loop)


def is_adaptive(client: Any) -> bool:
    """Say whether the client's own cluster object starts workers when there are tasks."""
    adaptive = getattr(client.cluster, "_adaptive", None)
    return getattr(adaptive, "periodic_callback", None) is not None


def count_running_threads(client: Any) -> dict[str, int]:
    """Return the threads of each worker that takes tasks: one that is not paused or retiring."""
    return client.sync(client.scheduler.ncores_running)


async def find_holders(client: Any, keys: Sequence[Any]) -> dict[Any, list[str]]:
    """Return the workers that have each key. `Client.who_has` refuses keys whose data is gone."""
    return await client.scheduler.who_has(keys=keys)


def count_worker_threads(worker: Any) -> int:
    """Return how many tasks a worker runs at once."""
    return worker.state.nthreads


async def call_actor(worker: Any, address: str, key: str, method: str, message: bytes) -> bytes:
    """Call an actor's method from another worker, on the connections that the worker keeps.

    An `Actor` handle would do the same, but starts a client on each worker, cannot be cancelled,
    and waits for ever once a connection breaks.
    """
    match await worker.rpc(address).actor_execute(actor=key, function=method, args=[message]):
        case {"status": "OK", "result": bytes(result)}:
            return result
        case {"exception": BaseException() as error}:
            raise error
    raise RuntimeError("This version of Dask calls actors in a way that stagewise does not know.")


def make_keepalive_task() -> Callable[[], None]:
    """Return a task that runs, outside the worker's thread pool, until its future is released."""

    def keep_alive() -> None:
        import distributed

        worker = distributed.get_worker()
        task = worker.state.tasks[worker.get_current_task()]
        distributed.secede()
        # A `distributed.Event` would never be set by a client that is killed.
        while task.state in ("executing", "long-running") and worker.status.name in (
            "running",
            "paused",
            "closing_gracefully",
        ):
            time.sleep(_SECONDS_BETWEEN_POLLS)

    return keep_alive


def unblock(client: Any, keys: Sequence[Any], paused: Collection[str]) -> Blocked:
    """Reschedule what `keys` need from the queues of `paused` workers, and say what is left.

    Dask gives no new task to a paused worker, but leaves it those that it has not yet started.
    """

    def search(dask_scheduler: Any) -> tuple[list[Any], list[Any], bool]:
        workers = dask_scheduler.workers
        running = {worker.address for worker in dask_scheduler.running}
        has_paused = len(running) < len(workers)
        if not (has_paused or dask_scheduler.unrunnable):
            return [], [], False
        needed = [dask_scheduler.tasks[key] for key in keys if key in dask_scheduler.tasks]
        seen, unstarted = set(needed), []
        on_lost: list[Any] = []
        on_paused: list[Any] = []
        can_run = is_waiting = False
        for task in needed:
            needed += (new := set(task.waiting_on or ()) - seen)
            seen |= new
            allowed = None if task.loose_restrictions else task.worker_restrictions
            is_waiting |= task.state in ("processing", "queued", "no-worker")
            if task.state == "processing":
                worker = task.processing_on
                if worker.address in running or task in worker.executing:
                    can_run = True
                elif worker.address in paused:
                    unstarted.append(task.key)
            elif task.state == "queued":
                can_run |= bool(running)
            elif task.state == "no-worker" and allowed and running.isdisjoint(allowed):
                (on_lost if allowed.isdisjoint(workers) else on_paused).append(task.key)
        dask_scheduler.transitions(dict.fromkeys(unstarted, "released"), f"unblock-{time.time()}")
        can_run |= bool(unstarted and running)
        return on_lost, on_paused, has_paused and is_waiting and not can_run

    return Blocked(*client.run_on_scheduler(search))


def find_shuffles(graph: dict[Any, Any], keys: list[Any]) -> set[Any]:
    """Return the barriers of the shuffles that lead to `keys`. A shuffle's row order may vary.

    Dask marks them only by name. Should it rename them, every task that combines partitions is
    taken for one, so that rows are refused rather than paired wrongly.
    """
    tasks = cull(graph, keys)[1]
    barriers = {key for key, needed in tasks.items() if _is_shuffle_barrier(key, needed)}
    combining = {key for key, needed in tasks.items() if _has_several_partitions(needed)}
    if combining and "dask.dataframe" in sys.modules and not _are_barrier_names_known():
        return barriers | combining
    return barriers


def _has_several_partitions(keys: Collection[Any]) -> bool:
    counts = Counter(key[0] for key in keys if isinstance(key, tuple))
    return any(count > 1 for count in counts.values())


@functools.cache
def _are_barrier_names_known() -> bool:
    """Say whether a barrier is found in a tiny shuffle by each method that reorders rows."""
    import dask.dataframe as dd  # Arrays must do without it.

    frame = dd.from_dict({"a": range(4)}, npartitions=2)
    for method in "disk", "p2p":
        graph, [keys] = lower_frames([frame.shuffle("a", shuffle_method=method)])
        if not any(_is_shuffle_barrier(*task) for task in cull(graph, keys)[1].items()):
            return False
    return True
