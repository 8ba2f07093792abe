"""Runs one row of the training benchmark, with each library in a process of its own."""

import ctypes
import math
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from cases import Data
from libraries import ESTABLISHED, LIBRARIES, Trees, fit_arguments
from matrix import Row
from sklearn.metrics import log_loss, root_mean_squared_error
from timing import Subprocess, Timing, take_turns, time_call

_RUNS = (0.1, 7), (2.0, 3), (math.inf, 1)
"""How many times a row is run, if our first fit is quicker than the seconds given."""
_CUTOFF_RATIO, _GRACE_SECONDS = 1.15, 2.0
_QUICK_SECONDS, _ENOUGH_TEST_ROWS, _SEEDS = 1.0, 20_000, 8
"""One seed says little of the loss on few test rows."""
_held: dict[str, Any] = {}


class Result(NamedTuple):
    """One library's figures on one row."""

    seconds: float
    memory: float | None
    """The peak bytes beyond the input, where that can be measured."""
    loss: float


def run_row(
    row: Row, processes: dict[str, Subprocess], threads: int, seed: int
) -> dict[str, Result]:
    """Return the results of the libraries that take the row and are not far too slow to count."""
    miniature, data = row.table.miniature().make(seed), row.table.make(seed)
    first_runs: dict[str, Timing] = {}
    losses: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.csv") if row.from_file else None
        if file:
            pl.from_pandas(data.rows.assign(target=data.targets)).write_csv(file)
        for name, process in processes.items():
            peers = [first_runs[other].seconds for other in ESTABLISHED if other in first_runs]
            limit = min(peers, default=math.inf) * _CUTOFF_RATIO + _GRACE_SECONDS
            job = FitJob(name, row.table.classify, threads, row.trees, file)
            try:
                process.call(_load, job, miniature, data)
                # A stopped process would leave its command running.
                stops = name in ESTABLISHED and peers and not file
                first_runs[name] = process.call(_time_fit, limit=limit if stops else None)
                losses[name] = process.call(_held_out_loss)
            except multiprocessing.TimeoutError:
                continue
            except Exception as error:
                if name == "stagewise":
                    raise
                first_runs.pop(name, None)
                print(f"  {name} refuses: {str(error)[:90]!r}", file=sys.stderr)
        seconds = _repeat(processes, first_runs)
    if seconds["stagewise"] < _QUICK_SECONDS and len(data.test_targets) < _ENOUGH_TEST_ROWS:
        losses |= _average_losses(row, processes, seconds, losses, seed)
    for name in first_runs:
        processes[name].call(_unload)
    return {
        name: Result(seconds[name], run.result, losses[name]) for name, run in first_runs.items()
    }


def _average_losses(
    row: Row,
    processes: dict[str, Subprocess],
    seconds: dict[str, float],
    losses: dict[str, float],
    seed: int,
) -> dict[str, float]:
    """Return the mean losses over more seeds, of ours and of the peers that may be the fastest."""
    peers = [name for name in ESTABLISHED if name in seconds and name != "CatBoost"]
    fastest = min((seconds[name] for name in peers), default=0)
    found = {name: [losses[name]] for name in seconds if seconds[name] <= fastest}
    found["stagewise"] = [losses["stagewise"]]
    for other in range(seed + 1, seed + _SEEDS):
        data = row.table.make(other)
        for name in found:
            found[name].append(processes[name].call(_refit, data))
    return {name: statistics.mean(values) for name, values in found.items()}


def _refit(data: Data) -> float:
    _held["data"] = data
    _fit()
    return _held_out_loss()


def _repeat(processes: dict[str, Subprocess], first_runs: dict[str, Timing]) -> dict[str, float]:
    """Repeat the fits that are quick and may be the fastest. Return every fit's median seconds."""
    times = {name: [run.seconds] for name, run in first_runs.items()}
    best = min((times[name][0] for name in ESTABLISHED if name in times), default=math.inf)
    timers = {
        name: partial(processes[name].call, _time_fit)
        for name in times
        if name not in ESTABLISHED or times[name][0] < best * _CUTOFF_RATIO
    }
    n_runs = next(count for seconds, count in _RUNS if times["stagewise"][0] < seconds)
    for name, (more, _) in take_turns(timers, n_runs - 1, pause=0.03).items():
        times[name] += more
    return {name: statistics.median(seconds) for name, seconds in times.items()}


class FitJob(NamedTuple):
    """A fit."""

    library: str
    classify: bool
    threads: int
    trees: Trees
    file: Path | None = None
    """The training rows as CSV, if a whole command is to be timed."""


def _load(job: FitJob, miniature: Data, data: Data) -> None:
    """Take a table, and first fit a small one so that no library is timed loading its code."""
    warnings.simplefilter("ignore")
    _held.update(job=job._replace(trees=job.trees._replace(rounds=2)), data=miniature)
    _fit()
    _held.update(job=job, data=data)


def _unload() -> None:
    """Free the table."""
    _held.clear()


def _time_fit() -> Timing:
    """Time a fit. The result is the most bytes that it added to the process, on Linux."""
    job, before, has_meter = _held["job"], 0, sys.platform == "linux"
    _held.pop("model", None)
    if has_meter:
        ctypes.CDLL(None).malloc_trim(0)  # Or memory freed earlier would be reused unseen.
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident_bytes("VmRSS")
    seconds = _run_command(job) if job.file else _fit()
    return Timing(
        seconds, _resident_bytes("VmHWM") - before if has_meter and not job.file else None
    )


def _held_out_loss() -> float:
    """Return the log loss or RMSE of the last fit, or of its equal in this process."""
    if "model" not in _held:
        _fit()
    model, data = _held["model"], _held["data"]
    if not _held["job"].classify:
        return root_mean_squared_error(data.test_targets, model.predict(data.test_rows))
    return log_loss(data.test_targets, model.predict_proba(data.test_rows), labels=model.classes_)


def _fit() -> float:
    job, data = _held["job"], _held["data"]
    _held["model"] = model = LIBRARIES[job.library](job.classify, job.threads, job.trees)
    arguments = fit_arguments(job.library, data.rows, data.weights)
    return time_call(partial(model.fit, data.rows, data.targets, **arguments)).seconds


def _run_command(job: FitJob) -> float:
    out = job.file.with_name(job.library)
    script = Path(__file__).with_name("fit_file.py")
    command = [script, job.library, job.classify, job.threads, job.file, out]
    if job.library == "stagewise":
        command = ["-m", "stagewise", "fit", job.file, "--target", "target", "--out", out]
        command += ["--n-estimators", job.trees.rounds, "--n-jobs", job.threads]
        command += ["--min-samples-leaf", 20]
    command = [sys.executable, *map(str, command)]
    return time_call(partial(subprocess.run, command, check=True, capture_output=True)).seconds


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
