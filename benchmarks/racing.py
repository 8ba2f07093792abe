"""Times jobs that take turns in one process."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from markdown_table import print_table


def race(jobs: dict[str, Callable[[], Any]], repeats: int) -> dict[str, tuple[float, Any]]:
    """Return each job's median seconds and its last result."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    results = {}
    for _ in range(repeats):
        for name, job in jobs.items():
            time.sleep(0.3)  # The last library's threads may still be spinning.
            start = time.perf_counter()
            results[name] = job()
            times[name].append(time.perf_counter() - start)
    return {name: (statistics.median(times[name]), results[name]) for name in jobs}


def report(title: str, raced: dict[str, tuple[float, Any]], losses: dict[str, float]) -> None:
    """Print each job's time beside the first one's."""
    ours = next(iter(raced.values()))[0]
    rows = {
        name: {"Seconds": f"{seconds:.3g}", "Times ours": f"{seconds / ours:.2f}×"}
        | ({"Held-out loss": f"{losses[name]:.4g}"} if losses else {})
        for name, (seconds, _) in raced.items()
    }
    print_table(title, rows)
