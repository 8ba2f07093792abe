"""Sales of some shops, whose true mean is known, for a model and its updates."""

import numpy as np
import pandas as pd

NOISE = 0.5
QUICK = {"learning_rate": 0.3, "n_jobs": 1}
_EFFECTS = np.random.default_rng(99).normal(0, 2, 200)


def make_sales(n_rows, seed, shops=range(8), drift=0.0):
    """Return rows and targets. `drift` is the slope on a column that otherwise has none."""
    random = np.random.default_rng(seed)
    X, shop = (
        pd.DataFrame(random.normal(size=(n_rows, 2)), columns=["a", "b"]),
        random.choice(shops, n_rows),
    )
    y = 2 * X["a"] + drift * X["b"] + _EFFECTS[shop] + NOISE * random.normal(size=n_rows)
    return X.assign(shop=[f"shop {one}" for one in shop]), y.to_numpy()
