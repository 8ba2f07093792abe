"""The Dask actor that trains on each worker, and the client's handle on a group of them."""

import asyncio
import contextlib
import copy
import functools
import pickle
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from distributed import get_worker

from stagewise.backends.dask.coordinator import Coordinator
from stagewise.backends.dask.internals import call_actor, count_worker_threads, run_on_loop
from stagewise.backends.dask.payloads import Payload, new_key
from stagewise.backends.dask.session import Check, Session
from stagewise.backends.dask.shards import Shard
from stagewise.backends.dask.tree_reduce import TreeReduce
from stagewise.backends.dask.worker_state import WorkerConfig, WorkerState
from stagewise.threads import Threads

FAN_IN = 4
"""Each actor's number of children. More would make the tree lower, but each parent busier."""
_SECONDS_TO_CLOSE = 0.5


class TrainingActor:
    """Holds one worker's rows, and replies to its parent, or to the client if it is the root.

    Its methods are coroutines that wait for a private thread. All of a worker's other actors share
    one thread, so two fits that waited there for each other's workers would deadlock.
    """

    def __init__(
        self,
        worker_config: Payload[WorkerConfig],
        children: Sequence[tuple[str, str]],
        is_root: bool,
        training: Payload[Shard],
        held_out: Payload[Shard] | None,
    ) -> None:
        worker, self._closed = get_worker(), threading.Event()
        threads = Threads(count_worker_threads(worker), self._closed)
        # A client that dies closes nothing, and Dask then only drops the actor.
        self._join_threads = weakref.finalize(self, threads.__exit__, None)
        self._thread = ThreadPoolExecutor(1, "stagewise")
        self._calls: set[asyncio.Task[Any]] = set()
        held_out_shard = None if held_out is None else held_out.value
        state = WorkerState(worker_config.value, training.value, held_out_shard, threads)
        # Not a bound method: that cycle would keep the rows after Dask drops the actor.
        send = partial(_send, worker, self._closed, self._calls)
        self._reducer = TreeReduce(state, [partial(send, child) for child in children])
        self._coordinator = Coordinator(worker_config.value, self._reducer) if is_root else None

    async def reduce(self, message: bytes) -> bytes:
        """Run a pickled `RemoteCall` here and on all the workers below."""
        return await self._run(lambda: self._reducer.handle(message))

    async def coordinate(self, message: bytes) -> bytes:
        """Call a `Coordinator` method. The method, its arguments and its result are pickled."""
        method, arguments = pickle.loads(message)
        return await self._run(lambda: pickle.dumps(method(self._coordinator, *arguments)))

    async def close(self) -> None:
        """Give up any work in progress, and free the rows."""
        self._closed.set()
        for call in self._calls:
            call.cancel()
        await asyncio.get_running_loop().run_in_executor(self._thread, self._free)

    def _free(self) -> None:
        self._join_threads()
        vars(self).pop("_reducer", None)
        self._coordinator = None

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


def _send(
    worker: Any,
    closed: threading.Event,
    calls: set[asyncio.Task[Any]],
    child: tuple[str, str],
    message: bytes,
) -> Future[bytes]:
    """Start to call `child`, a worker's address and an actor's key. `calls` allows cancelling."""

    async def send() -> bytes:
        if closed.is_set() or (call := asyncio.current_task()) is None:
            raise asyncio.CancelledError
        calls.add(call)
        call.add_done_callback(calls.discard)
        address, key = child
        return await call_actor(worker, address, key, "reduce", message)

    return run_on_loop(worker, send())


class ActorGroup:
    """The actors as the client sees them. Its calls raise `ConnectionError` once one is lost."""

    def __init__(
        self,
        session: Session,
        configs: Mapping[str, WorkerConfig],
        training: Mapping[str, Any],
        held_out: Mapping[str, Any],
    ) -> None:
        """Start an actor on each worker of `training`, with its shards. The first is the root."""
        self._session, self._workers = session, list(training)
        send = functools.cache(session.send)  # Most workers share one.
        addresses = [(worker, new_key("actor")) for worker in training]
        self._futures = [
            session.client.submit(
                TrainingActor,
                send(configs[worker]),
                addresses[FAN_IN * at + 1 : FAN_IN * (at + 1) + 1],
                at == 0,
                training[worker],
                held_out.get(worker),
                key=key,
                workers=[worker],
                actor=True,
            )
            for at, (worker, key) in enumerate(addresses)
        ]
        self._actors: list[Any] = []

    def start(self, suppliers: Iterable[str]) -> None:
        """Wait until every actor has its rows, which come from the workers in `suppliers`."""
        with self._watching([*self._workers, *suppliers]) as check:
            actors = self._session.fetch(self._futures, check)
        with self._session.client.as_current():  # A copy belongs to the current client.
            self._actors = [copy.copy(actor) for actor in actors]

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call `method` of the `Coordinator` with `arguments`, and return its result."""
        with self._watching(self._workers) as check:
            reply = self._actors[0].coordinate(pickle.dumps((method, arguments)))
            return pickle.loads(self._session.wait(reply, check))

    def close(self) -> None:
        """Stop the actors and free their memory."""
        if self._session.client.status != "running":
            return
        pairs = zip(self._actors, self._futures, strict=False)
        try:
            with contextlib.suppress(RuntimeError, TimeoutError):
                replies = [actor.close() for actor, future in pairs if future.status == "finished"]
                self._session.wait(_await_all(replies))
        finally:
            self._actors = []
            self._session.client.cancel(self._futures)

    @contextlib.contextmanager
    def _watching(self, workers: list[str]) -> Iterator[Check]:
        """Tell the many ways in which Dask reports a lost worker from a step's own errors."""

        def check(present: Mapping[str, int]) -> None:
            if gone := [worker for worker in workers if worker not in present]:
                raise ConnectionError(f"The worker at {gone[0]} has gone.")
            # Its successor may have taken the same address.
            if self._actors and any(future.status != "finished" for future in self._futures):
                raise ConnectionError("A worker was restarted.")

        try:
            yield check
        except OSError as error:
            raise ConnectionError(str(error)) from None
        except Exception:
            check(self._session.count_threads())
            raise


async def _await_all(replies: list[Any]) -> None:
    await asyncio.wait_for(asyncio.gather(*replies, return_exceptions=True), _SECONDS_TO_CLOSE)
