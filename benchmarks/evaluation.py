"""Times `evaluate` on a million rows, beside `predict` and scikit-learn's AUC alone.

Run it with no arguments. It takes about half a minute.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn.metrics import roc_auc_score

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor

N_ROWS, N_TRAINED = 1_000_000, 20_000


def seconds(call: Callable[[], object]) -> float:
    """Return the shorter of two runs, so that loading kernels does not count."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    """Print a line for each task."""
    random = np.random.default_rng(0)
    X = random.normal(size=(N_ROWS, 10))
    signal = X[:, :5].sum(axis=1) / 2
    noisy = signal + random.logistic(size=N_ROWS)
    days = np.datetime64("2022-01-01") + random.integers(730, size=N_ROWS)
    tasks = {
        "rare class": (GradientBoostingClassifier(), noisy > 4),
        "even classes": (GradientBoostingClassifier(), noisy > 0),
        "10 classes": (GradientBoostingClassifier(), np.digitize(noisy, np.linspace(-3, 3, 9))),
        "counts": (GradientBoostingRegressor(loss="poisson"), random.poisson(np.exp(signal - 2))),
    }
    for name, (model, y) in tasks.items():
        model.set_params(n_estimators=50).fit(X[:N_TRAINED], y[:N_TRAINED])
        calls = {
            "predict": partial(model.predict, X),
            "evaluate": partial(model.evaluate, X, y),
            "by month": partial(model.evaluate, X, y, by=days),
        }
        if y.dtype == bool:
            calls["roc_auc_score"] = partial(roc_auc_score, y, model.decision_function(X))
        print(f"{name}:", ", ".join(f"{key} {seconds(one):.2f} s" for key, one in calls.items()))


if __name__ == "__main__":
    main()
