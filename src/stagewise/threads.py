"""The threads of one fit or prediction.

They are started for the call and joined at its end. Nothing is shared between calls, so there is
no state to repair after a fork, and none for concurrent calls to fight over.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar

import joblib

from stagewise.interrupts import cancel_when, deferring_ctrl_c
from stagewise.thread_limits import default_threads

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_threads(n_jobs: int | None) -> int:
    """Turn `n_jobs` into a count of threads, within the container's limit unless it names one."""
    if n_jobs is None:
        return default_threads()
    return n_jobs if n_jobs > 0 else max(1, joblib.cpu_count() + 1 + n_jobs)


def blocks(total: int, size: int) -> list[slice]:
    """Cut `range(total)` into slices of at most `size`."""
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


class Offer:
    """Work that the calling thread can finish by itself, but that others may join."""

    def __init__(
        self, job: Callable[[int], object], dismiss: Callable[[], None], size: int
    ) -> None:
        """`job(worker)` must not raise, and must end soon after `dismiss` is called."""
        self.job, self.dismiss, self.absent = job, dismiss, list(range(1, size))

    def take(self, worker: int) -> None:
        """Take part, and then wait to be asked again."""
        self.job(worker)
        self.absent.append(worker)


class Threads:
    """A team of `size` threads: the calling one is worker 0, and the others start when needed."""

    def __init__(self, size: int, stopped: threading.Event | None = None) -> None:
        self.size, self._stopped = size, stopped or threading.Event()
        self._owns_stopping = stopped is None
        self._helpers: list[tuple[threading.Thread, SimpleQueue[Any]]] = []
        self._outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
        self._offer: Offer | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is not None and self._owns_stopping:
            self._stopped.set()
        self.withdraw()
        for _, inbox in self._helpers:
            inbox.put(None)
        for thread, _ in self._helpers:
            thread.join()

    def run(self, job: Callable[[int], object], stop: Callable[[], None], workers: int) -> None:
        """Run `job(worker)` on several workers. On an error or Ctrl-C, `stop` must end them."""
        workers = min(workers, self.size)
        try:
            self.withdraw()
            for worker in range(1, workers):
                self._inbox(worker).put(partial(self._report, job))
            job(0)
            for _ in range(1, workers):
                if (error := self._outcomes.get()) is not None:
                    raise error
        except BaseException:
            stop()
            raise

    def invite(self, offer: Offer) -> None:
        """Wake the workers that have left an offer. Nothing waits for them to come or to go."""
        if offer is not self._offer:
            self.withdraw()
            self._offer = offer
        while offer.absent:
            self._inbox(offer.absent[0]).put(offer.take)
            del offer.absent[0]

    def withdraw(self) -> None:
        """Free the workers from any offer."""
        if self._offer is not None:
            self._offer.dismiss()
            self._offer = None

    def map_nested(
        self, job: Callable[[Item, "Threads"], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return `job(item, team)` for each of some long jobs, which run side by side.

        A thread a job wastes least. The jobs that are left over divide all the threads.
        """

        def run(item: Item, worker: int, size: int) -> Result:
            with self.child(size) as team:
                return job(item, team)

        n_left = len(items) % self.size
        first, last = items[: len(items) - n_left], items[len(items) - n_left :]
        results = self.map(partial(run, size=1), first)
        return results + self.map(partial(run, size=self.size // (n_left or 1)), last)

    def raise_if_stopped(self) -> None:
        """End this job if the call that it serves has failed or was interrupted."""
        if self._stopped.is_set():
            raise CancelledError

    def child(self, size: int) -> "Threads":
        """Return a team for a job that runs on one of these threads, and stops when they do."""
        return Threads(size, self._stopped)

    def map(
        self, job: Callable[[Item, int], Result], items: Sequence[Item], parallel: bool = True
    ) -> list[Result]:
        """Return `job(item, worker)` for each item, in order."""
        self.raise_if_stopped()
        if not parallel or self.size == 1 or len(items) < 2:
            return [job(item, 0) for item in items]
        results: list[Any] = [None] * len(items)
        size = min(self.size, len(items))
        ends = [len(items) * worker // size for worker in range(size + 1)]
        runs = [deque(range(*bounds)) for bounds in itertools.pairwise(ends)]

        def work(worker: int) -> None:
            # Its own run first, so that a core meets the same rows each time; then the others'.
            for owner in (*range(worker, size), *range(worker)):
                take = runs[owner].popleft if owner == worker else runs[owner].pop
                while True:
                    try:
                        index = take()
                    except IndexError:
                        break
                    results[index] = job(items[index], worker)

        def stop() -> None:
            for run in runs:
                run.clear()

        self.run(work, stop, size)
        return results

    def _inbox(self, worker: int) -> "SimpleQueue[Any]":
        if worker > len(self._helpers):
            inbox: SimpleQueue[Any] = SimpleQueue()
            thread = threading.Thread(
                target=self._serve, args=(worker, inbox), name=f"stagewise-{worker}", daemon=True
            )
            with deferring_ctrl_c():  # `start` waits on a lock that is written in Python.
                thread.start()
                self._helpers.append((thread, inbox))
        return self._helpers[worker - 1][1]

    def _serve(self, worker: int, inbox: "SimpleQueue[Any]") -> None:
        cancel_when(self._stopped)
        while (job := inbox.get()) is not None:
            job(worker)
            del job  # While the thread waits, it would keep the job's rows in memory.

    def _report(self, job: Callable[[int], object], worker: int) -> None:
        try:
            job(worker)
        except BaseException as error:  # noqa: BLE001 - raised again in the calling thread
            self._outcomes.put(error)
        else:
            self._outcomes.put(None)
