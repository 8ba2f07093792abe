"""Runs one row of the training benchmark, and judges it."""

import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import contestant
import polars as pl
from contestant import Contestant, Job, Run
from libraries import ESTABLISHED
from matrix import Row

_RUNS = (0.1, 7), (2.0, 3), (math.inf, 1)
"""How many times a row is run, if our first fit is quicker than so many seconds."""
_HOPELESS_RATIO, _GRACE_SECONDS = 1.15, 2.0


class Result(NamedTuple):
    """One library's figures on one row."""

    seconds: float
    memory: float | None
    """The peak bytes beyond the input, where that can be measured."""
    loss: float


def run_row(
    row: Row, contestants: dict[str, Contestant], threads: int, seed: int
) -> dict[str, Result]:
    """Return the results of the libraries that take the row and are not far too slow to count."""
    miniature, data = row.table.miniature().make(seed), row.table.make(seed)
    runs: dict[str, list[Run]] = {}
    losses: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.csv") if row.from_file else None
        if file:
            pl.from_pandas(data.rows.assign(target=data.targets)).write_csv(file)
        for name, own in contestants.items():
            rivals = [runs[other][0][0] for other in ESTABLISHED if other in runs]
            limit = min(rivals, default=math.inf) * _HOPELESS_RATIO + _GRACE_SECONDS
            job = Job(name, row.table.classify, threads, row.trees, file)
            try:
                own.call(contestant.load, job, miniature, data)
                # A stopped process would leave its command running.
                stops = name in ESTABLISHED and rivals and not file
                runs[name] = [own.call(contestant.time_fit, limit=limit if stops else None)]
                losses[name] = own.call(contestant.held_out_loss)
            except multiprocessing.TimeoutError:
                continue
            except Exception as error:
                if name == "stagewise":
                    raise
                runs.pop(name, None)
                print(f"  {name} refuses: {str(error)[:90]!r}", file=sys.stderr)
        _repeat(contestants, runs)
    for name in runs:
        contestants[name].call(contestant.unload)
    return {
        name: Result(statistics.median(seconds for seconds, _ in own), own[0][1], losses[name])
        for name, own in runs.items()
    }


def _repeat(contestants: dict[str, Contestant], runs: dict[str, list[Run]]) -> None:
    """Let quick fits take turns, so that a slow spell of the machine falls on all of them."""
    best = min((runs[name][0][0] for name in ESTABLISHED if name in runs), default=math.inf)
    close = [
        name
        for name in runs
        if name not in ESTABLISHED or runs[name][0][0] < best * _HOPELESS_RATIO
    ]
    for _ in range(1, next(count for seconds, count in _RUNS if runs["stagewise"][0][0] < seconds)):
        for name in close:
            time.sleep(0.03)  # The last library's threads may still be spinning.
            runs[name].append(contestants[name].call(contestant.time_fit))
