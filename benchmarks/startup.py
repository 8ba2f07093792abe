"""Times a new process that imports stagewise, fits and predicts, with an empty and a full cache."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from timing import time_call

_FIRST_USE = """
import numpy as np
from stagewise import GradientBoostingClassifier
X = np.random.default_rng(0).normal(size=(500, 8))
GradientBoostingClassifier(n_estimators=100).fit(X, X[:, 0] > X[:, 1]).predict_proba(X)
"""


def _seconds(code: str, cache: str) -> float:
    command, env = [sys.executable, "-c", code], {**os.environ, "NUMBA_CACHE_DIR": cache}
    run = partial(subprocess.run, command, env=env, check=True, capture_output=True)
    return time_call(run).seconds


def main() -> None:
    """Print the medians of five rounds."""
    compileall.compile_dir(Path(find_spec("stagewise").origin).parent, quiet=1)  # As pip does.
    rounds = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            codes = "import sklearn.ensemble", _FIRST_USE, _FIRST_USE
            rounds.append([_seconds(code, cache) for code in codes])
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    print("| Process | Seconds | Ratio |\n| --- | --- | --- |")
    names = "`import sklearn.ensemble`", "First use, empty cache", "First use, full cache"
    for name, seconds in zip(names, medians, strict=True):
        print(f"| {name} | {seconds:.2f} | {seconds / medians[0]:.1f}× |")


if __name__ == "__main__":
    main()
