"""Times fitting, the default model and prediction on more and more threads.

LightGBM and XGBoost have the settings of `libraries.py`, and each counts at its own best number of
threads. The tables are printed as Markdown.
"""

import argparse
import math
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from cases import Case
from libraries import LIBRARIES, Trees
from markdown_table import print_table
from matrix import Row
from timing import time_call

from stagewise import GradientBoostingClassifier
from stagewise.threads import usable_threads

_PEERS = "LightGBM", "XGBoost"
_BASE = Case(100_000, 25)
_FITS = (
    *(Row(replace(_BASE, rows=rows)) for rows in (10_000, 100_000, 1_000_000, 4_000_000)),
    *(Row(replace(_BASE, columns=columns)) for columns in (5, 500)),
    Row(replace(_BASE, classes=5)),
    *(Row(_BASE, Trees(depth=None, leaves=leaves)) for leaves in (31, 255)),
    Row(_BASE, Trees(share=0.6)),
    Row(replace(_BASE, form="pandas", levels=800)),
    Row(replace(_BASE, columns=3000, density=0.006)),
)
_DEFAULT_MODELS = Case(10_000, 25), Case(200_000, 25)
_BATCHES = (10_000, 100), (100_000, 100), (1_000_000, 100), (100_000, 1000)
"""Rows and trees."""
_MOST_RUNS, _ENOUGH_SECONDS = 15, 0.4

Job = Callable[[int], Any]
"""Does the work on the given number of threads."""
Line = tuple[str, dict[str, str]]


def _time(job: Job, threads: int) -> tuple[float, Any]:
    """Return a job's median seconds and its result. Only a quick job is repeated."""
    times: list[float] = []
    while len(times) < _MOST_RUNS and sum(times) < _ENOUGH_SECONDS:
        seconds, result = time_call(partial(job, threads))
        times.append(seconds)
    return statistics.median(times), result


def _time_ours(job: Job, counts: list[int], read: Callable[[Any], Any]) -> dict[int, float]:
    """Time a job on each number of threads, and check that its result `read`s the same on all."""
    runs = {threads: _time(job, threads) for threads in counts}
    first, *others = (read(result) for _, result in runs.values())
    if not all(np.array_equal(first, other) for other in others):
        raise AssertionError("The number of threads changed a result.")
    return {threads: seconds for threads, (seconds, _) in runs.items()}


def _time_peer(job: Job, counts: list[int]) -> tuple[float, int]:
    """Return the best seconds and threads, trying fewer threads for as long as that helps."""
    best = math.inf, 0
    for threads in reversed(counts):
        if (seconds := _time(job, threads)[0]) > best[0]:
            break
        best = seconds, threads
    time.sleep(0.1)  # Its threads may still be spinning.
    return best


def _cells(ours: dict[int, float], peers: dict[str, tuple[float, int]]) -> dict[str, str]:
    def milliseconds(seconds: float) -> str:
        return f"{seconds * 1e3:,.{0 if seconds >= 0.01 else 1}f}"

    on_fewest, on_most = ours[min(ours)], ours[max(ours)]
    cells = {f"On {threads}": milliseconds(seconds) for threads, seconds in ours.items()}
    cells["Speed-up"] = f"{on_fewest / on_most:.1f}×"
    for name, (seconds, threads) in peers.items():
        cells[name] = f"{milliseconds(seconds)} on {threads}"
    if peers:
        cells["Against the faster"] = f"{min(peers.values())[0] / on_most:.1f}×"
    return cells


def _fitter(library: str, row: Row, rows: Any, targets: Any) -> Job:
    return lambda threads: LIBRARIES[library](True, threads, row.trees).fit(rows, targets)


def _predict(model: Any, rows: Any, threads: int) -> Any:
    return model.set_params(n_jobs=threads).predict_proba(rows)


def _time_fits(counts: list[int], pattern: str, seed: int) -> Iterator[Line]:
    for row in (row for row in _FITS if re.search(pattern, f"fit {row}")):
        small, large = row.table.miniature().make(seed), row.table.make(seed)
        for library in "stagewise", *_PEERS:  # No library is timed loading its code.
            _fitter(library, Row(row.table, Trees(rounds=2)), *small[:2])(counts[-1])
        read = partial(_predict, rows=large.test_rows[:1000], threads=1)
        ours = _time_ours(_fitter("stagewise", row, *large[:2]), counts, read)
        peers = {name: _time_peer(_fitter(name, row, *large[:2]), counts) for name in _PEERS}
        yield str(row), _cells(ours, peers)


def _fit_default(rows: Any, targets: Any, threads: int) -> Any:
    return GradientBoostingClassifier(n_jobs=threads).fit(rows, targets)


def _time_default_models(counts: list[int], pattern: str, seed: int) -> Iterator[Line]:
    for case in (case for case in _DEFAULT_MODELS if re.search(pattern, f"default {case}")):
        _fit_default(*replace(case, rows=300).make(seed)[:2], 1)
        data = case.make(seed)
        read = partial(_predict, rows=data.test_rows[:1000], threads=1)
        yield str(case), _cells(_time_ours(partial(_fit_default, *data[:2]), counts, read), {})


def _time_batches(counts: list[int], pattern: str, seed: int) -> Iterator[Line]:
    for n_rows, n_trees in _BATCHES:
        title = f"{n_rows:,} × {_BASE.columns}, {n_trees:,} trees"
        if not re.search(pattern, f"predict {title}"):
            continue
        row, jobs = Row(replace(_BASE, rows=n_rows), Trees(rounds=n_trees)), {}
        rows, targets, *_ = row.table.make(seed)
        for library in "stagewise", *_PEERS:
            model = _fitter(library, row, rows[:10_000], targets[:10_000])(min(4, counts[-1]))
            jobs[library] = partial(_predict, model, rows)
            jobs[library](counts[-1])
        ours = _time_ours(jobs.pop("stagewise"), counts, np.asarray)
        yield title, _cells(ours, {name: _time_peer(job, counts) for name, job in jobs.items()})


def main() -> None:
    """Run the benchmark."""
    cores, parser = usable_threads(-1), argparse.ArgumentParser(description=__doc__)
    doublings = [2**power for power in range(cores.bit_length())]
    parser.add_argument("--threads", type=int, nargs="+", default=[*doublings, cores])
    parser.add_argument(
        "--only", metavar="PATTERN", default="", help="such as 'fit.*leaves|default|predict'"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    parts = {
        "Fitting": _time_fits,
        "Predicting": _time_batches,
        "Fitting the default model": _time_default_models,
    }
    for title, part in parts.items():
        lines = {}
        for name, cells in part(sorted(set(options.threads)), options.only, options.seed):
            lines[name] = cells
            print(name, *cells.values(), sep=" | ", file=sys.stderr)
        if lines:
            print_table(f"{title}, in milliseconds by number of threads", lines)


if __name__ == "__main__":
    main()
