"""Small tables and comparisons that several test files use."""

import _thread
import contextlib
import gc
import signal
import threading

import numpy as np
import pandas as pd
import pytest

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor

METHODS = ["newton", "friedman", "line_search"]


def make_table(n_rows=300, n_columns=5, n_classes=0, seed=0, missing=0.0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, n_columns))
    X[:, 1::3] = np.round(2 * X[:, 1::3])
    y = X @ random.normal(size=n_columns) / n_columns**0.5 + np.sin(2 * X[:, 0]) * X[:, -1]
    y += random.normal(scale=0.5, size=n_rows)
    if n_classes:
        y = np.searchsorted(np.quantile(y, np.arange(1, n_classes) / n_classes), y)
    X[random.random(X.shape) < missing] = np.nan
    return X, y


def estimator(n_classes=0, **params):
    kind = GradientBoostingClassifier if n_classes else GradientBoostingRegressor
    return kind(**{"n_estimators": 8, **params})


def raw(model, X, **options):
    return getattr(model, "decision_function", model.predict)(X, **options)


def assert_same_trees(first, second):
    for name, values in vars(first.forest_).items():
        np.testing.assert_equal(values, getattr(second.forest_, name), err_msg=name)


def make_mixed(n_rows=3000, n_classes=0, seed=0):
    """Return an analyst's table: numbers, a flag, text with few and many levels, and dates."""
    random = np.random.default_rng(seed)
    colours, shops = random.integers(9, size=n_rows), random.integers(120, size=n_rows)
    X = pd.DataFrame(
        {
            "size": random.normal(size=n_rows),
            "colour": np.array([*"abcdefg", "é", None], object)[colours],
            "shop": [f"shop {shop}" for shop in shops],
            "member": random.random(n_rows) < 0.3,
            "visit": pd.to_datetime(random.integers(16 * 10**8, 17 * 10**8, n_rows), unit="s"),
        }
    )
    y = (
        X["size"] * X["member"]
        + np.sin(colours * 7)
        + np.sin(shops * 3)
        + (X["visit"].dt.hour > 17)
    )
    y = y.to_numpy() + random.normal(scale=0.5, size=n_rows)
    if n_classes:
        y = np.searchsorted(np.quantile(y, np.arange(1, n_classes) / n_classes), y)
    return X, y


def make_orders(n_rows, noise=0.3):
    """Return orders from first to last, and a target that depends only on the time to ship."""
    random = np.random.default_rng(0)
    ordered = np.sort(random.integers(16 * 10**14, 17 * 10**14, n_rows))
    wait = random.integers(10 * 86_400 * 10**6, size=n_rows)
    X = pd.DataFrame(
        {"ordered": ordered.view("M8[us]"), "shipped": (ordered + wait).view("M8[us]")}
    )
    days = wait / 86_400e6
    return X, np.sin(days) + 0.3 * days + noise * random.normal(size=n_rows)


@contextlib.contextmanager
def ctrl_c(seconds):
    """Expect a Ctrl-C, which comes after some seconds, to end the block and all its threads."""
    gc.collect()  # Python drops an interrupt that lands in the finaliser of other tests' garbage.
    before, timer = set(threading.enumerate()), threading.Timer(seconds, _thread.interrupt_main)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    gc.disable()
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        timer.cancel()
        timer.join()
        gc.enable()
        signal.signal(signal.SIGINT, handler)
    assert set(threading.enumerate()) <= before
