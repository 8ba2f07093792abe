"""The timing harness: jobs take turns, so that a slow spell of the machine falls on all of them.

A job runs in this process, or in a `Subprocess` if it needs a time limit or a memory measurement.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from markdown_table import print_table


class Timing(NamedTuple):
    """How long a job took, and what it returned."""

    seconds: float
    result: Any


def time_call(job: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> Timing:
    """Run `job` once."""
    start = clock()
    result = job()
    return Timing(clock() - start, result)


def take_turns(
    timers: dict[str, Callable[[], Timing]], repeats: int, pause: float
) -> dict[str, tuple[list[float], Any]]:
    """Return the seconds of all `repeats` of each of `timers`, and its last result."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    results = dict.fromkeys(timers)
    for _ in range(repeats):
        for name, timer in timers.items():
            time.sleep(pause)  # The last library's threads may still be spinning.
            seconds, results[name] = timer()
            times[name].append(seconds)
    return {name: (times[name], results[name]) for name in timers}


def time_jobs(jobs: dict[str, Callable[[], Any]], repeats: int) -> dict[str, Timing]:
    """Return each job's median seconds and its last result."""
    runs = take_turns({name: partial(time_call, job) for name, job in jobs.items()}, repeats, 0.3)
    return {name: Timing(statistics.median(times), last) for name, (times, last) in runs.items()}


def print_timings(
    title: str, timings: dict[str, Timing], losses: dict[str, float], measure: str = "loss"
) -> None:
    """Print each job's time beside the first one's, and any held-out `losses`."""
    ours = next(iter(timings.values())).seconds
    rows = {
        name: {"Seconds": f"{seconds:.3g}", "Times ours": f"{seconds / ours:.2f}×"}
        | ({f"Held-out {measure}": f"{losses[name]:.4g}"} if losses else {})
        for name, (seconds, _) in timings.items()
    }
    print_table(title, rows)


class Subprocess:
    """A process that is kept from table to table, unless it has to be stopped."""

    def __init__(self) -> None:
        self._pool: Any = None

    def call(
        self, function: Callable[..., Any], *arguments: Any, limit: float | None = None
    ) -> Any:
        """Run `function` there, or raise `multiprocessing.TimeoutError` after `limit` seconds."""
        self._pool = self._pool or multiprocessing.get_context("spawn").Pool(1)
        try:
            return self._pool.apply_async(function, arguments).get(limit)
        except multiprocessing.TimeoutError:
            self.close()
            raise

    def close(self) -> None:
        """End the process."""
        if self._pool:
            self._pool.terminate()
        self._pool = None
