"""How our own time and memory grow with the job, and how much of a fit one thread does alone."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

from cases import Case
from contest import run_row
from contestant import Contestant
from libraries import LIBRARIES, Trees
from markdown_table import Cells
from matrix import Row

_SIZES: dict[str, tuple[int, Callable[[int], Row]]] = {
    "rows, of 20 columns": (200_000, lambda size: Row(Case(size, 20))),
    "columns, of 50,000 rows": (80, lambda size: Row(Case(50_000, size))),
    "levels in each of two columns, of 500,000 rows": (
        20_000,
        lambda size: Row(Case(500_000, 6, form="pandas", levels=size)),
    ),
    "trees, on 40,000 × 20": (300, lambda size: Row(Case(40_000, 20), Trees(rounds=size))),
    "classes, on 30,000 × 20": (3, lambda size: Row(Case(30_000, 20, size))),
}
_SHARED = Case(10_000, 30), Case(100_000, 30), Case(100_000, 200), Case(2_000_000, 30)
_CORES, _REPEATS = (8, 64), 3


def measure_growth(ours: Contestant, threads: int, seed: int) -> Cells:
    """Fit each job at one size and at ten times that."""
    cells = {}
    for name, (size, make_row) in _SIZES.items():
        small, large = (
            run_row(make_row(own), {"stagewise": ours}, threads, seed)["stagewise"]
            for own in (size, 10 * size)
        )
        cells[f"{size:,} to {10 * size:,} {name}"] = {
            "Seconds": f"{small.seconds:.3g} to {large.seconds:.3g}",
            "Time": f"{large.seconds / small.seconds:.1f}×",
            "MB": f"{small.memory / 1e6:,.0f} to {large.memory / 1e6:,.0f}",
            "Memory": f"{large.memory / small.memory:.1f}×",
        }
    return cells


def measure_sharing(threads: int, seed: int) -> Cells:
    """Find each fit's serial share, and the speed-up that it allows on more cores."""
    cells = {}
    for case in _SHARED:
        rows, targets, *_ = case.make(seed)
        runs = [_time_threads(rows, targets, threads) for _ in range(_REPEATS)]
        share, speed_up, ceiling = map(statistics.median, zip(*runs, strict=True))
        cells[case] = {
            "Serial share": f"{share:.1%}",
            **{f"At most, on {n} cores": f"{1 / (share + (1 - share) / n):.1f}×" for n in _CORES},
            f"Measured, on {threads} threads": f"{speed_up:.2f}×",
            f"{threads} separate fits": f"{ceiling:.2f}×",
        }
    return cells


def _time_threads(rows: Any, targets: Any, threads: int) -> tuple[float, float, float]:
    """Return the serial share, the speed-up, and that of fits that need no cooperation."""
    from stagewise.threads import Threads
    from stagewise.training.crew import Crew

    shared = []

    def fit(n_threads: int) -> float:
        model, start = LIBRARIES["stagewise"](True, n_threads), time.perf_counter()
        model.fit(rows, targets)
        return time.perf_counter() - start

    def timing(owner: type, name: str) -> Any:
        method = getattr(owner, name)

        def timed(*arguments: Any) -> None:
            start = time.perf_counter()
            method(*arguments)
            shared.append(time.perf_counter() - start)

        return mock.patch.object(owner, name, timed)

    alone = fit(1)
    with timing(Threads, "run"), timing(Crew, "_open"):
        together = fit(threads)
    with ThreadPoolExecutor(threads) as pool:
        ceiling = sum(alone / seconds for seconds in pool.map(fit, [1] * threads))
    return (together - sum(shared)) / alone, alone / together, ceiling
