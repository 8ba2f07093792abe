"""Compares a tall fit with the fastest that this machine can update histogram bins.

The limit is a loop that only adds a number to 16 random bins for each row, with everything in the
nearest cache, on every thread at once. A fit must make one such update for each feature of each row
of the root, and of the smaller child of every split above the last level.
"""

import argparse
from functools import partial

import numpy as np
from cases import Case
from libraries import LIBRARIES, USUAL
from markdown_table import print_table
from timing import time_jobs

from stagewise.jit import Array, kernel
from stagewise.jit.intrinsics import read_long
from stagewise.jit.vectors import add_at, aligned_zeros
from stagewise.model.forest import Forest
from stagewise.threads import Threads

_FEATURES, _ROWS, _PASSES = 16, 512, 200_000


@kernel
def _update(bins: Array, codes: Array) -> None:
    for _ in range(_PASSES):
        for row in range(_ROWS):
            low, high = read_long(codes, row * _FEATURES), read_long(codes, row * _FEATURES + 8)
            for lane in range(8):
                add_at(bins, (low >> 8 * lane & 255) * 8 + lane, row)
            for lane in range(8):
                add_at(bins, 2048 + (high >> 8 * lane & 255) * 8 + lane, row)


def _saturate(n_threads: int) -> None:
    codes = np.random.default_rng(0).integers(256, size=_ROWS * _FEATURES, dtype=np.uint8)
    with Threads(n_threads) as threads:
        threads.map(lambda *_: _update(aligned_zeros(4096, np.int64), codes), range(n_threads))


def _count_rows_summed(forest: Forest) -> int:
    roots = nodes = forest.tree_starts[:-1]
    total = forest.rows[nodes].sum(dtype=np.int64)
    for _ in range(USUAL.depth - 1):
        is_split = forest.left[nodes] > 0
        roots = roots[is_split]
        lefts = roots + forest.left[nodes[is_split]]
        total += np.minimum(forest.rows[lefts], forest.rows[lefts + 1]).sum(dtype=np.int64)
        nodes, roots = np.append(lefts, lefts + 1), np.tile(roots, 2)
    return int(total)


def main() -> None:
    """Print both rates."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--columns", type=int, default=28)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    case = Case(options.rows, options.columns)
    model = LIBRARIES["stagewise"](True, options.threads)
    jobs = partial(_saturate, options.threads), partial(model.fit, *case.make(0)[:2])
    limit, fit = time_jobs(dict(enumerate(jobs)), 3).values()
    most = options.threads * _PASSES * _ROWS * _FEATURES / limit.seconds
    reached = _count_rows_summed(model.forest_) * options.columns / fit.seconds
    cells = {
        name: {"Billion updates a second": f"{rate / 1e9:.2f}", "Share": f"{rate / most:.0%}"}
        for name, rate in (("The machine's limit", most), (f"A whole fit of {case}", reached))
    }
    print_table("Histogram updates", cells)


if __name__ == "__main__":
    main()
