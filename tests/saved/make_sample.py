"""Writes a small default model in the present format, and rows with its raw scores.

Run it when the format gets a new version, and never for a version that is released.
"""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd

from stagewise import GradientBoostingClassifier, load
from stagewise.model.file import VERSION

N_ROWS = 4000
FAR = [-999, 9999, np.inf, -np.inf, np.nan, 0]


def make_table():
    """Return a table that calls for sums, ratios, both kinds of lookup and target encoding."""
    random = np.random.default_rng(0)
    price, colour, kind, shop = (random.integers(n, size=N_ROWS) for n in (34, 6, 6, 35))
    X = pd.DataFrame(
        {
            "above": random.uniform(1, 9, N_ROWS),
            "below": random.uniform(1, 9, N_ROWS),
            "size": random.normal(size=N_ROWS),
            "price": price / 10 + 0.99,
            "colour": [f"c{level}" for level in colour],
            "kind": [f"k{level}" for level in kind],
            "shop": [f"s{level}" for level in shop],
            "id": [f"r{row}" for row in range(N_ROWS)],
        }
    )
    y = 3 * (X["above"] > X["below"]) + X["above"] / X["below"] + X["size"]
    y += sum(2 * random.normal(size=36)[level] for level in (price, 6 * colour + kind, shop))
    X.loc[::9, "above"] = np.nan
    return X, pd.qcut(y, 3, labels=["low", "middle", "top"]).astype(str)


def main():
    X, y = make_table()
    params = {"learning_rate": 1, "cv": 2, "n_iter_no_change": 1, "max_depth": 3}
    model = GradientBoostingClassifier(n_jobs=1, random_state=0, **params).fit(X, y)
    rows = X[:60].copy()
    for place, name in enumerate(["above", "below", "size", "price"]):
        rows.loc[range(6 * place, 6 * place + 6), name] = FAR
    rows.loc[24:39, "price"] = rows["price"].astype("float32").astype(float)
    rows.loc[40:42, "shop"], rows.loc[43:44, "colour"] = "new", None
    rows[model.classes_.tolist()] = model.decision_function(rows)
    path = Path(__file__).parent / f"version{VERSION}_default.json"
    model.save(path)
    path.with_suffix(".pickle").write_bytes(pickle.dumps(load(path)))
    rows.to_csv(path.with_suffix(".csv"), index=False)
    print(*model.schema_.input_names(), sep="\n")


if __name__ == "__main__":
    main()
