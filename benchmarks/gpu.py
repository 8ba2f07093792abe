"""Times a fit on the GPU, beside the same fit on 1 to all of the CPU's threads.

Usage: python benchmarks/gpu.py [--rows N] [--trees N] [--seed N]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import cupy
import joblib
import numpy as np
from cases import Case
from markdown_table import print_table

from stagewise import GradientBoostingClassifier

COLUMNS, DEPTH, SCALING_TREES = 28, 8, 20


def timed(job: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """Return the median seconds of a job, and its result."""
    seconds = []
    for _ in range(repeats):
        start, result = time.perf_counter(), job()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


def new_model(n_trees: int, **params: Any) -> GradientBoostingClassifier:
    """Return the model that is timed."""
    return GradientBoostingClassifier(n_estimators=n_trees, max_depth=DEPTH, **params)


def copy_rate() -> float:
    """Return the bytes a second, read and written, of a large copy within the GPU."""
    source = cupy.ones(2**28)
    target = source.copy()

    def copy() -> None:
        target.data.copy_from_device(source.data, source.nbytes)
        cupy.cuda.Device().synchronize()

    return 2 * source.nbytes / timed(copy, 9)[0]


def least_bytes(forest: Any, n_rows: int) -> int:
    """Return the bytes that these trees move if no read is ever wasted.

    A summed row, in the root or a smaller child, reads its bins and two derivatives. A split row
    reads a bin and rewrites a two-byte label. Once a tree, each row reads its class, rewrites its
    score, and writes its derivatives and reads them back for the leaves.
    """
    summed = split = 0
    for start, stop in pairwise(forest.tree_starts):
        left, rows = forest.left[start:stop], forest.rows[start:stop].astype(np.int64)
        depths = np.zeros(len(left), int)
        for node in np.flatnonzero(left):
            depths[left[node] : left[node] + 2] = depths[node] + 1
        searched = left[(left > 0) & (depths < DEPTH - 1)]
        summed += n_rows + np.minimum(rows[searched], rows[searched + 1]).sum()
        split += rows[left > 0].sum()
    return summed * (COLUMNS + 16) + split * 5 + forest.n_rounds * n_rows * (1 + 16 + 32)


def measure_scaling(X: Any, y: Any) -> None:
    """Print the CPU's time before the second tree, and for each later one."""
    counts = [2**power for power in range(joblib.cpu_count().bit_length())]
    found = {}
    for count in counts:
        times = [time.perf_counter()]
        model = new_model(SCALING_TREES, n_jobs=count)
        model.fit(X, y, callbacks=lambda _, times=times: times.append(time.perf_counter()))
        each = (times[-1] - times[1]) / (SCALING_TREES - 1)
        found[count] = times[1] - times[0] - each, each
    rows = {
        f"{count} threads": {
            "Before the first tree (s)": f"{setup:.2f}",
            "A tree (ms)": f"{1000 * each:.1f}",
            "Speed-up": f"{found[1][1] / each:.1f}",
        }
        for count, (setup, each) in found.items()
    }
    print_table("The CPU's scaling", rows)


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("rows", 10_000_000), ("trees", 500), ("seed", 11):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    X, y, *_ = Case(options.rows, COLUMNS).make(options.seed)
    for device in "cpu", "cuda":  # Compile, and start the GPU.
        new_model(2, device=device).fit(X[:100_000], y[:100_000]).predict_proba(X[:100_000])
    on_gpu = cupy.asarray(X)
    new_model(1, device="cuda").fit(on_gpu[:100_000], y[:100_000])
    runs = {"CPU": ("cpu", X, 1), "GPU": ("cuda", X, 3), "GPU, from CuPy": ("cuda", on_gpu, 3)}
    rows, results = {}, {}
    for name, (device, own, repeats) in runs.items():
        model = new_model(options.trees, device=device)
        fitting, _ = timed(lambda model=model, own=own: model.fit(own, y), repeats)
        predicting, scores = timed(lambda model=model, own=own: model.predict_proba(own), 3)
        results[name] = fitting, model.forest_.value, scores
        is_same = all(map(np.array_equal, results[name][1:], results["CPU"][1:]))
        rows[name] = {
            "Fit (s)": f"{fitting:.2f}",
            "Speed-up": f"{results['CPU'][0] / fitting:.1f}",
            "Predict (s)": f"{predicting:.2f}",
            "Same as the CPU's": "yes" if is_same else "no",
        }
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print_table(f"{name}, and {joblib.cpu_count()} threads", rows)
    moved, rate = least_bytes(model.forest_, options.rows), copy_rate()
    print(f"Floor: {moved / 1e9:,.0f} GB at {rate / 1e12:.2f} TB/s is {moved / rate:.2f} s.\n")
    measure_scaling(X, y)


if __name__ == "__main__":
    main()
