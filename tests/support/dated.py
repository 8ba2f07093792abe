"""Small dated tables whose later rows have a known mean."""

import numpy as np
import pandas as pd

START = pd.Timestamp("2021-01-01")


def make_panel(mean, n_days=400, n_series=6, noise=1.0, seed=0):
    """Return daily rows of some shops, and targets. `mean` gets the day, the shop and `x`."""
    random = np.random.default_rng(seed)
    shop, day = np.divmod(np.arange(n_series * n_days), n_days)
    x = random.normal(size=len(day))
    X = pd.DataFrame(
        {"shop": [f"shop {one}" for one in shop], "day": START + pd.to_timedelta(day, "D"), "x": x}
    )
    return X, mean(day, shop, x) + noise * random.normal(size=len(day))


def rising(day, shop, x):
    return 50 + 4 * shop + 2 * x + 0.1 * day


def growing(day, shop, x):
    return (20 + 12 * shop + 30 * (x > 0)) * (1 + day / 300)


def diverging(day, shop, x):
    return 100 + 2 * x + 0.03 * (shop - 2.5) * day


def split(X, y, column="day"):
    """Return the first three quarters in time, and then the last."""
    is_late = (X[column] > X[column].quantile(0.75)).to_numpy()
    return X[~is_late], y[~is_late], X[is_late], y[is_late]


def rmse(model, X, y):
    return float(np.sqrt(np.mean((model.predict(X) - y) ** 2)))


def coverage(model, X, y):
    low, high = model.predict_interval(X).T
    return float(np.mean((low <= y) & (y <= high)))
