"""`stagewise warmup`."""

import tempfile
import time

import click
import numpy as np

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.jit.cache import cache_folder


@click.command()
def warmup() -> None:
    """Compile every kernel now, so that no later fit or prediction waits for one."""
    folder, start = cache_folder(), time.perf_counter()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise click.ClickException(
            f"Cannot write to {folder}: {error.strerror}. Set NUMBA_CACHE_DIR to another folder."
        ) from error
    rows = np.arange(2.0**17)[:, np.newaxis]
    for kind, n_classes in (np.float32, 2), (np.float64, 3):
        few, labels = rows[:30].astype(kind), np.arange(30) % n_classes
        GradientBoostingClassifier(n_estimators=1).fit(few, labels).predict(few)
    # Prediction has a kernel for each width of code, which follows the thresholds in a column.
    for many in rows[:300], rows:
        model = GradientBoostingRegressor(method="friedman", n_estimators=1, max_depth=None)
        model.fit(many, many[:, 0]).predict(many[:1])
    click.echo(f"Kernels are ready in {folder} ({time.perf_counter() - start:.1f} s).")
