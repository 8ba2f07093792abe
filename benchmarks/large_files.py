"""Times `stagewise fit` on a file that is larger than the memory it may use.

    python benchmarks/large_files.py FOLDER [--rows 30000000] [--cap-gib 4] [flags of fit]

It writes the file to FOLDER unless it is there, and leaves it. The cap counts memory that is
reserved but never touched too, so it is stricter than a container's. Linux only.
"""

import argparse
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from markdown_table import print_table

_COLUMNS, _GROUP_ROWS = 30, 1_000_000


def _write(path: Path, n_rows: int) -> None:
    """Write float64 columns and two targets, in row groups as large as Arrow's default."""
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet

    def make(first: int) -> pa.Table:
        random = np.random.default_rng(first)
        X = random.standard_normal((_COLUMNS, min(_GROUP_ROWS, n_rows - first)))
        signal = X[0] * X[1] + np.sin(2 * X[2]) + (X[3] > 0.5) + X[4:12].sum(axis=0) / 3
        amount = signal + random.standard_normal(len(signal))
        columns = {f"x{at}": values for at, values in enumerate(X)}
        return pa.table({**columns, "amount": amount, "label": (amount > 0).astype(np.int64)})

    schema = make(n_rows - 1).schema
    with (csv.CSVWriter if path.suffix == ".csv" else parquet.ParquetWriter)(path, schema) as file:
        for first in range(0, n_rows, _GROUP_ROWS):
            file.write_table(make(first))


def _fit(path: Path, flags: list[str], cap: int) -> dict[str, str]:
    """Run the command. The kernel refuses it any memory beyond `cap` bytes, touched or not."""

    def limit() -> None:
        if cap:
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    start, command = time.perf_counter(), [sys.executable, "-m", "stagewise", "fit", path, *flags]
    # Polars' allocator would keep addresses that it has freed, and the cap would count those.
    os.environ["_RJEM_MALLOC_CONF"] = "retain:false"
    child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=limit)  # noqa: PLW1509
    with child.stdout as output:
        lines = output.read().splitlines()
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    return {
        "Seconds": f"{time.perf_counter() - start:.0f}",
        "Peak resident GB": f"{usage.ru_maxrss * 1024 / 1e9:.2f}",
        "Result": f"failed ({child.returncode})" if child.returncode else lines[1],
    }


def main() -> None:
    """Print the time and the peak memory of each fit."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=30_000_000)
    parser.add_argument("--format", choices=["parquet", "csv"], default="parquet")
    parser.add_argument("--targets", nargs="*", default=["label", "amount"])
    parser.add_argument("--cap-gib", type=float, default=4, help="0 for no cap")
    options, given = parser.parse_known_args()
    path = options.folder / f"{options.rows}.{options.format}"
    if not path.exists():  # In another process, whose peak the fits then do not inherit.
        options.folder.mkdir(parents=True, exist_ok=True)
        writer = multiprocessing.Process(target=_write, args=(path, options.rows))
        writer.start()
        writer.join()
    results = {}
    for target in options.targets:
        other = "amount" if target == "label" else "label"
        flags = ["--target", target, "--drop", other, *given]
        results[target] = _fit(path, flags, int(options.cap_gib * 2**30))
    size = f"{options.rows:,} rows × {_COLUMNS} columns, {path.stat().st_size / 1e9:.1f} GB"
    print_table(f"{size}: {' '.join(given)}", results)


if __name__ == "__main__":
    main()
