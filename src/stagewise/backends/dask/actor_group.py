"""One tree of members, from their start until any of them is lost."""

import asyncio
import contextlib
import copy
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from stagewise.backends.dask.actor import Seat, TrainingActor
from stagewise.backends.dask.payloads import new_key
from stagewise.backends.dask.session import Check, Session
from stagewise.backends.dask.worker_state import Briefing

CHILDREN = 4
"""Each worker hears from so many others. More would make the tree lower, but the parent busier."""
_SECONDS_TO_CLOSE = 0.5


class ActorGroup:
    """The members as the client sees them. Its calls raise `ConnectionError` once one is lost."""

    def __init__(
        self,
        session: Session,
        briefing: Briefing,
        training: Mapping[str, Any],
        held_out: Mapping[str, Any],
    ) -> None:
        """Seat a member on each worker that has a bale of training rows. The first one leads."""
        self._session, self._workers, told = session, list(training), session.send(briefing)
        seats = [Seat(worker, new_key("member")) for worker in training]
        self._futures = [
            session.client.submit(
                TrainingActor,
                told,
                [tuple(child) for child in seats[CHILDREN * at + 1 : CHILDREN * (at + 1) + 1]],
                at == 0,
                training[worker],
                held_out.get(worker),
                key=key,
                workers=[worker],
                actor=True,
            )
            for at, (worker, key) in enumerate(seats)
        ]
        self._members: list[Any] = []

    def start(self, suppliers: Iterable[str]) -> None:
        """Wait until every member has its rows, which come from these workers."""
        with self._watching([*self._workers, *suppliers]) as check:
            members = self._session.fetch(self._futures, check)
        with self._session.client.as_current():  # A copy belongs to the current client.
            self._members = [copy.copy(member) for member in members]

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Return the result of a method of the `Coordinator`."""
        with self._watching(self._workers) as check:
            reply = self._members[0].lead(pickle.dumps((method, arguments)))
            return pickle.loads(self._session.wait(reply, check))

    def close(self) -> None:
        """Stop the members and free their memory."""
        if self._session.client.status != "running":
            return
        pairs = zip(self._members, self._futures, strict=False)
        try:
            with contextlib.suppress(RuntimeError, TimeoutError):
                replies = [member.close() for member, own in pairs if own.status == "finished"]
                self._session.wait(_await_all(replies))
        finally:
            self._members = []
            self._session.client.cancel(self._futures)

    @contextlib.contextmanager
    def _watching(self, workers: list[str]) -> Iterator[Check]:
        """Tell the many ways in which Dask reports a lost worker from a step's own errors."""

        def check(present: Mapping[str, int]) -> None:
            if gone := [worker for worker in workers if worker not in present]:
                raise ConnectionError(f"The worker at {gone[0]} has gone.")
            # Its successor may have taken the same address.
            if self._members and any(own.status != "finished" for own in self._futures):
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
