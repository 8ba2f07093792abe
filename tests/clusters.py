"""A real cluster of worker processes, and tables to train on it."""

import contextlib
import logging

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask import delayed
from distributed import Client, LocalCluster


@contextlib.contextmanager
def start_cluster(n_workers, threads=1):
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        LocalCluster(n_workers=n_workers, threads_per_worker=threads, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def make_table(n_rows, seed=0):
    """Return a frame of numbers, missing values and text, and a number that depends on them."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(n_rows, 10)), columns=list("abcdefghij"))
    frame["town"] = random.choice(["Oslo", "Rome", "Bern", "Riga"], n_rows)
    signal = frame.a + frame.b * frame.c + (frame.town == "Rome") + random.normal(size=n_rows) / 2
    frame.loc[random.random(n_rows) < 0.1, "a"] = np.nan
    return frame, signal.rename("y")


def cut(values, *ends):
    """Return a Dask collection whose partitions end at these rows, and then at the last."""
    bounds = list(zip((0, *ends), (*ends, len(values)), strict=True))
    if isinstance(values, np.ndarray):
        sizes = tuple(stop - start for start, stop in bounds)
        return da.from_array(values, (sizes, *values.shape[1:]))
    return dd.from_delayed([delayed(values.iloc[slice(*own)]) for own in bounds], values.iloc[:0])
