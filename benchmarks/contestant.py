"""A library in a process of its own, where its fits are timed."""

import ctypes
import multiprocessing
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cases import Data
from libraries import LIBRARIES, Trees, fit_arguments
from sklearn.metrics import log_loss, root_mean_squared_error

Run = tuple[float, float | None]
_held: dict[str, Any] = {}


class Job(NamedTuple):
    """A fit."""

    library: str
    classify: bool
    threads: int
    trees: Trees
    file: Path | None = None
    """The training rows as CSV, if a whole command is to be timed."""


class Contestant:
    """A process that is kept from table to table, unless it has to be stopped."""

    def __init__(self) -> None:
        self._pool: Any = None

    def call(
        self, function: Callable[..., Any], *arguments: Any, limit: float | None = None
    ) -> Any:
        """Run a function there, or raise `multiprocessing.TimeoutError` after `limit` seconds."""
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


def load(job: Job, miniature: Data, data: Data) -> None:
    """Take a table, and first fit a small one so that no library is timed loading its code."""
    warnings.simplefilter("ignore")
    _held.update(job=job._replace(trees=job.trees._replace(rounds=2)), data=miniature)
    _fit()
    _held.update(job=job, data=data)


def unload() -> None:
    """Free the table."""
    _held.clear()


def time_fit() -> Run:
    """Return a fit's seconds, and the most bytes that it added to the process, on Linux."""
    job, before, has_meter = _held["job"], 0, sys.platform == "linux"
    fit = partial(_run_command, job) if job.file else _fit
    _held.pop("model", None)
    if has_meter:
        ctypes.CDLL(None).malloc_trim(0)  # Or memory freed earlier would be reused unseen.
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident_bytes("VmRSS")
    seconds = fit()
    return seconds, _resident_bytes("VmHWM") - before if has_meter and not job.file else None


def held_out_loss() -> float:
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
    arguments, start = fit_arguments(job.library, data.rows, data.weights), time.perf_counter()
    model.fit(data.rows, data.targets, **arguments)
    return time.perf_counter() - start


def _run_command(job: Job) -> float:
    out = job.file.with_name(job.library)
    script = Path(__file__).with_name("fit_file.py")
    command = [script, job.library, job.classify, job.threads, job.file, out]
    if job.library == "stagewise":
        command = ["-m", "stagewise", "fit", job.file, "--target", "target", "--out", out]
        command += ["--n-estimators", job.trees.rounds, "--n-jobs", job.threads]
        command += ["--min-samples-leaf", 20]
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - start


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
