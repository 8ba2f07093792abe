"""Times fitting and prediction beside other libraries, and prints Markdown tables.

Each library gets a process of its own for each table. The libraries take turns, so that a slow
spell of the machine falls on all of them, and each figure is the median of its repeats.
CatBoost keeps memory between fits, so its memory figure holds only with `--repeats 1`.
"""

import argparse
import ctypes
import multiprocessing
import re
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from cases import GROUPS, Case
from libraries import ESTABLISHED, LIBRARIES
from markdown_table import print_table
from sklearn.metrics import log_loss, root_mean_squared_error

_loaded: dict[str, Any] = {}


class Result(NamedTuple):
    """One library's figures on one table."""

    fit: float
    predict: float
    memory: float
    loss: float


def _load(case: Case, library: str, seed: int, threads: int) -> None:
    """Make the table, and fit a small one so that no library is timed loading its code."""
    _loaded["new"] = lambda: LIBRARIES[library](case.classes > 0, threads)
    rows, targets, weights, _, _ = replace(case, rows=600, columns=5).make(seed)
    _loaded["new"]().fit(rows, targets, sample_weight=weights).predict(rows)
    _loaded["data"] = case.make(seed)


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _measure(classify: bool) -> Result:
    rows, targets, weights, test_rows, test_targets = _loaded["data"]
    model, before, has_meter = _loaded["new"](), 0, sys.platform == "linux"
    if has_meter:
        ctypes.CDLL(None).malloc_trim(0)  # Or memory freed earlier would be reused unseen.
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident_bytes("VmRSS")
    start = time.perf_counter()
    model.fit(rows, targets, sample_weight=weights)
    fit = time.perf_counter() - start
    memory = _resident_bytes("VmHWM") - before if has_meter else float("nan")
    start = time.perf_counter()
    predictions = model.predict_proba(test_rows) if classify else model.predict(test_rows)
    predict = time.perf_counter() - start
    loss = (log_loss if classify else root_mean_squared_error)(test_targets, predictions)
    return Result(fit, predict, memory, loss)


def _compare(case: Case, options: argparse.Namespace) -> dict[str, Result]:
    runs: dict[str, list[Result]] = {library: [] for library in options.libraries}
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in runs}
        for library, pool in pools.items():
            pool.submit(_load, case, library, options.seed, options.threads).result()
        for _ in range(options.repeats * (3 if case.rows * case.columns < 300_000 else 1)):
            for library, pool in pools.items():
                runs[library].append(pool.submit(_measure, case.classes > 0).result())
    return {
        name: Result(*map(statistics.median, zip(*results, strict=True)))
        for name, results in runs.items()
    }


def _ratios(case: Case, results: dict[str, Result]) -> dict[str, str]:
    ours = results["stagewise"]

    def speedup(*names: str) -> str:
        times = [results[name].fit for name in names if name in results]
        return f"{min(times) / ours.fit:.2f}×" if times else ""

    reference = results.get("LightGBM")
    return {
        "Fastest of four": speedup(*ESTABLISHED),
        "hessboost": speedup("hessboost"),
        "One thread": speedup("stagewise, 1 thread"),
        "Loss against LightGBM": f"{ours.loss / reference.loss - 1:+.2%}" if reference else "",
        "Bytes a row beyond 2 a cell": f"{ours.memory / case.rows - 2 * case.columns:.0f}",
    }


def main() -> None:
    """Run the chosen groups of tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.libraries = list(dict.fromkeys(["stagewise", *options.libraries]))
    results = {}
    for case in (case for group in options.groups for case in GROUPS[group]):
        results[case] = _compare(case, options)
        print(case, *_ratios(case, results[case]).values(), sep="  ", file=sys.stderr)
    print_table("Ratios", {case: _ratios(case, found) for case, found in results.items()})
    for title, show in (
        ("Fit, seconds", lambda result: f"{result.fit:.3g}"),
        ("Predict, milliseconds", lambda result: f"{1000 * result.predict:.0f}"),
        ("Peak memory beyond the input, MB", lambda result: f"{result.memory / 1e6:.0f}"),
        ("Held-out log loss or RMSE", lambda result: f"{result.loss:.4f}"),
    ):
        cells = {
            case: {name: show(result) for name, result in found.items()}
            for case, found in results.items()
        }
        print_table(title, cells)


if __name__ == "__main__":
    main()
