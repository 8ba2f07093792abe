"""The thread pool of one fit or prediction, and how many threads it has by default.

Threads are started for the call and joined at its end. Nothing is shared between calls, so there
is no state to repair after a fork, and none for concurrent calls to contend for.
"""

import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from queue import SimpleQueue
from typing import Any, ClassVar, Self, TypeVar

import threadpoolctl

from stagewise.interrupts import cancel_when, deferring_ctrl_c

Item = TypeVar("Item")
Result = TypeVar("Result")


def blocks(total: int, size: int) -> list[slice]:
    """Cut `range(total)` into slices of at most `size`."""
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


class OptionalJob:
    """Work that the calling thread can finish by itself, but that others may join."""

    def __init__(
        self, job: Callable[[int], object], dismiss: Callable[[], None], size: int
    ) -> None:
        """`job(worker)` must not raise, and must end soon after `dismiss` is called."""
        self.job, self.dismiss, self.absent = job, dismiss, list(range(1, size))

    def join(self, worker: int) -> None:
        """Run the job as `worker`, and then mark that worker absent."""
        self.job(worker)
        self.absent.append(worker)


class Threads:
    """A pool of `size` threads: the calling one is worker 0, and the others start when needed."""

    def __init__(self, size: int, stopped: threading.Event | None = None) -> None:
        self.size, self._stopped = size, stopped or threading.Event()
        self._is_root = stopped is None
        self._helpers: list[tuple[threading.Thread, SimpleQueue[Any]]] = []
        self._outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
        self._optional: OptionalJob | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is not None and self._is_root:
            self._stopped.set()
        self.withdraw()
        for _, inbox in self._helpers:
            inbox.put(None)
        for thread, _ in self._helpers:
            thread.join()

    def offer(self, optional: OptionalJob) -> None:
        """Wake the workers that are absent from `optional`. Nothing waits for them."""
        if optional is not self._optional:
            self.withdraw()
            self._optional = optional
        while optional.absent:
            self._inbox(optional.absent[0]).put(optional.join)
            del optional.absent[0]

    def withdraw(self) -> None:
        """Make the workers leave any job that was offered."""
        if self._optional is not None:
            self._optional.dismiss()
            self._optional = None

    def map_nested(
        self, job: Callable[[Item, "Threads"], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return `job(item, threads)` for each of `items`: long jobs that can use several threads.

        One thread for each job wastes least. The jobs that are left over divide all the threads.
        """

        def run(item: Item, worker: int, size: int) -> Result:
            with self.child(size) as threads:
                return job(item, threads)

        n_left = len(items) % self.size
        first, last = items[: len(items) - n_left], items[len(items) - n_left :]
        results = self.map(partial(run, size=1), first)
        return results + self.map(partial(run, size=self.size // (n_left or 1)), last)

    def raise_if_stopped(self) -> None:
        """Raise `CancelledError` if the fit or prediction has failed or was interrupted."""
        if self._stopped.is_set():
            raise CancelledError

    def child(self, size: int) -> "Threads":
        """Return a pool of `size` threads for a job that runs in this pool. Both stop together."""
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
        queues = [deque(range(*bounds)) for bounds in itertools.pairwise(ends)]

        def work(worker: int) -> None:
            # A worker starts with the same items each time, whose rows its core has cached.
            # Then it steals from the others.
            for owner in (*range(worker, size), *range(worker)):
                take = queues[owner].popleft if owner == worker else queues[owner].pop
                while True:
                    try:
                        index = take()
                    except IndexError:
                        break
                    results[index] = job(items[index], worker)

        try:
            self.withdraw()
            for worker in range(1, size):
                self._inbox(worker).put(partial(self._report, work))
            work(0)
            for _ in range(1, size):
                if (error := self._outcomes.get()) is not None:
                    raise error
        finally:  # After an error or Ctrl-C, the other workers must find nothing left to take.
            for queue in queues:
                queue.clear()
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


def usable_threads(n_jobs: int | None) -> int:
    """Count the threads for `n_jobs`. None obeys the container, OpenMP and threadpoolctl."""
    if n_jobs is None:
        return _cores_within(_Controller.limit or _omp_num_threads())
    return n_jobs if n_jobs > 0 else max(1, _count_cores() + 1 + n_jobs)


def _count_cores() -> int:
    import joblib  # It is slow to import, and `import stagewise` imports this module.

    return joblib.cpu_count()


def _cores_within(limit: int | None) -> int:
    cores = _count_cores()
    return min(cores, limit or cores)


def _omp_num_threads() -> int | None:
    """Read the variable, by which a parallel search gives each worker its share of the cores."""
    value = _OMP_AT_IMPORT if _is_left_by_dask() else os.environ.get("OMP_NUM_THREADS", "")
    return int(value) if value.isdecimal() else None


def _is_left_by_dask() -> bool:
    """Say whether this process has the variables that a local cluster set for its workers.

    Dask sets those that are unset here, so that the workers inherit them, and never removes them.
    """
    if "distributed" not in sys.modules:
        return False
    import multiprocessing

    import dask.config

    variables = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    are_set = all(name in os.environ for name, value in variables.items() if value is not None)
    is_dasks = os.environ.get("OMP_NUM_THREADS") == str(variables.get("OMP_NUM_THREADS"))
    return are_set and is_dasks and multiprocessing.parent_process() is None


class _Controller(threadpoolctl.LibController):
    """Lets `threadpool_limits` treat stagewise's threads as it does OpenMP's.

    threadpoolctl finds a controller through a loaded library. stagewise has none, so it names
    NumPy's, which unlike Numba's is loaded before the first estimator is.
    """

    user_api, internal_api, filename_prefixes = "openmp", "stagewise", ("_multiarray_umath",)
    limit: ClassVar[int | None] = None

    def get_num_threads(self) -> int:
        return usable_threads(None)

    def set_num_threads(self, num_threads: int) -> None:
        # threadpoolctl lifts a limit by setting the number that it read before.
        is_default = num_threads == _cores_within(_omp_num_threads())
        _Controller.limit = None if is_default else max(1, num_threads)

    def get_version(self) -> None:
        return None


_OMP_AT_IMPORT = "" if _is_left_by_dask() else os.environ.get("OMP_NUM_THREADS", "")
threadpoolctl.register(_Controller)
