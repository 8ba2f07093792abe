"""How our own time and memory grow with the job."""

from collections.abc import Callable

from cases import Case
from fitting import run_row
from libraries import Trees
from markdown_table import Cells
from matrix import Row
from timing import Subprocess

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


def measure_growth(ours: Subprocess, threads: int, seed: int) -> Cells:
    """Fit each job at one size and at ten times that."""
    cells = {}
    for name, (size, make_row) in _SIZES.items():
        small, large = (
            run_row(make_row(scale), {"stagewise": ours}, threads, seed)["stagewise"]
            for scale in (size, 10 * size)
        )
        cells[f"{size:,} to {10 * size:,} {name}"] = {
            "Seconds": f"{small.seconds:.3g} to {large.seconds:.3g}",
            "Time": f"{large.seconds / small.seconds:.1f}×",
            "MB": f"{small.memory / 1e6:,.0f} to {large.memory / 1e6:,.0f}",
            "Memory": f"{large.memory / small.memory:.1f}×",
        }
    return cells
