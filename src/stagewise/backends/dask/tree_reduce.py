"""Passes a question down the tree of workers, and sums the answers on their way back."""

import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from stagewise.backends.cpu.tree_loop import ADD
from stagewise.backends.dask.remote_calls import Answer, Question
from stagewise.backends.dask.routes import Addition
from stagewise.backends.dask.worker_state import WorkerState

Child = Callable[[bytes], Future[bytes]]
"""Starts to send a message to another worker's `Relay.answer`."""


class Relay:
    """One worker's place in the tree. It waits only for its children, so none wait in a circle."""

    def __init__(self, holder: WorkerState, children: Sequence[Child]) -> None:
        self.holder, self._children = holder, children

    def ask(self, additions: list[Addition], question: Question[Answer]) -> Answer:
        """Have everyone add any tree that is just finished, and then answer a question."""
        message = pickle.dumps((additions, question)) if self._children else b""
        return self._consult(message, additions, question)

    def answer(self, message: bytes) -> bytes:
        """Reply to the parent's message, for this worker and all below it."""
        additions, question = pickle.loads(message)
        return pickle.dumps(question.reply(self._consult(message, additions, question)), 5)

    def _consult(
        self, message: bytes, additions: list[Addition], question: Question[Answer]
    ) -> Answer:
        self.holder.threads.raise_if_stopped()
        replies = [send(message) for send in self._children]
        self.holder.add_trees(additions, ADD)
        answer = question.put(self.holder)
        for reply in replies:
            answer = question.merge(answer, pickle.loads(reply.result()))
        return answer
