"""Tree reduce: broadcasts a call down the tree of actors, and merges the results on the way up."""

import operator
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from stagewise.backends.cpu.tree_loop import ADD
from stagewise.backends.dask.messages import TreeUpdate
from stagewise.backends.dask.worker_state import WorkerState

Result = TypeVar("Result")

Sender = Callable[[bytes], Future[bytes]]
"""Starts to send a message to a child's `TreeReduce.handle`."""


@dataclass(frozen=True)
class RemoteCall(Generic[Result]):
    """A step that every worker takes. Its functions must be picklable by name."""

    run: Callable[[WorkerState], Result]
    merge: Callable[[Result, Any], Result] = operator.add
    """Combines a result with a child's reply. The order of the replies must not matter."""
    encode: Callable[[Result], Any] | None = None
    """Turns a result into a smaller reply."""


class TreeReduce:
    """One worker's node of the tree. It waits only for its children, so it cannot deadlock."""

    def __init__(self, state: WorkerState, children: Sequence[Sender]) -> None:
        self.state, self._children = state, children

    def call(self, updates: list[TreeUpdate], call: RemoteCall[Result]) -> Result:
        """Have every worker add the trees in `updates` and run `call`. Return the merged result."""
        message = pickle.dumps((updates, call)) if self._children else b""
        return self._reduce(message, updates, call)

    def handle(self, message: bytes) -> bytes:
        """Reply to the parent's `message`, for this worker and all below it."""
        updates, call = pickle.loads(message)
        result = self._reduce(message, updates, call)
        return pickle.dumps(result if call.encode is None else call.encode(result), 5)

    def _reduce(
        self, message: bytes, updates: list[TreeUpdate], call: RemoteCall[Result]
    ) -> Result:
        self.state.threads.raise_if_stopped()
        replies = [send(message) for send in self._children]
        self.state.add_trees(updates, ADD)
        result = call.run(self.state)
        for reply in replies:
            result = call.merge(result, pickle.loads(reply.result()))
        return result
