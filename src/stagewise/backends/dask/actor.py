"""The Dask actor that holds one worker's rows."""

import asyncio
import pickle
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from distributed import get_worker

from stagewise.backends.dask.coordinator import Coordinator
from stagewise.backends.dask.internals import call_actor, count_worker_threads, run_on_loop
from stagewise.backends.dask.payloads import Box
from stagewise.backends.dask.shards import Bale
from stagewise.backends.dask.tree_reduce import Relay
from stagewise.backends.dask.worker_state import Briefing, WorkerState
from stagewise.threads import Threads


class Seat(NamedTuple):
    """Where a member is to be found."""

    worker: str
    key: str


class TrainingActor:
    """Answers its parent, or the client if it leads.

    Its methods are coroutines that wait for a thread of its own. All of a worker's other actors
    share one thread, so two fits that waited there for each other's workers would deadlock.
    """

    def __init__(
        self,
        briefing: Box[Briefing],
        children: Sequence[tuple[str, str]],
        leads: bool,
        training: Box[Bale],
        held_out: Box[Bale] | None,
    ) -> None:
        worker, self._closed = get_worker(), threading.Event()
        threads = Threads(count_worker_threads(worker), self._closed)
        # A client that dies closes nothing, and Dask then only drops the actor.
        self._join_threads = weakref.finalize(self, threads.__exit__, None)
        self._thread = ThreadPoolExecutor(1, "stagewise")
        self._post = _Post(worker, self._closed)
        bales = training.value, None if held_out is None else held_out.value
        holder = WorkerState(briefing.value, *bales, threads)
        senders = [partial(self._post.send, Seat(*child)) for child in children]
        self._relay = Relay(holder, senders)
        self._leader = Coordinator(briefing.value, self._relay) if leads else None

    async def answer(self, message: bytes) -> bytes:
        """Reply to a question."""
        return await self._run(lambda: self._relay.answer(message))

    async def lead(self, message: bytes) -> bytes:
        """Call a method of the `Coordinator`, pickled with its arguments, as its result is."""
        method, arguments = pickle.loads(message)
        return await self._run(lambda: pickle.dumps(method(self._leader, *arguments)))

    async def close(self) -> None:
        """Give up any work in hand, and free the rows."""
        self._closed.set()
        self._post.cancel()
        await asyncio.get_running_loop().run_in_executor(self._thread, self._free)

    def _free(self) -> None:
        self._join_threads()
        vars(self).pop("_relay", None)
        self._leader = None

    async def _run(self, job: Callable[[], bytes]) -> bytes:
        def run() -> bytes | Exception:
            try:
                if self._closed.is_set():
                    raise CancelledError
                return job()
            except CancelledError:  # It would be taken for the end of Dask's own coroutine.
                return ConnectionAbortedError("The fit has left this worker.")
            except Exception as error:  # noqa: BLE001 - raised below, without the frames' rows
                error.add_note(f"On a worker:\n{traceback.format_exc()}")
                return error.with_traceback(None)

        result = await asyncio.get_running_loop().run_in_executor(self._thread, run)
        if isinstance(result, Exception):
            raise result
        return result


class _Post:
    """Calls other members, and can cancel the calls that are under way."""

    def __init__(self, worker: Any, closed: threading.Event) -> None:
        self._worker, self._closed = worker, closed
        self._calls: set[asyncio.Task[Any]] = set()

    def send(self, seat: Seat, message: bytes) -> Future[bytes]:
        return run_on_loop(self._worker, self._call(seat, message))

    def cancel(self) -> None:
        for call in self._calls:
            call.cancel()

    async def _call(self, seat: Seat, message: bytes) -> bytes:
        if self._closed.is_set() or (call := asyncio.current_task()) is None:
            raise asyncio.CancelledError
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return await call_actor(self._worker, seat.worker, seat.key, "answer", message)
