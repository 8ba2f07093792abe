"""Measures how far SHAP values are from brute-force Shapley values of the same model.

The distance is the mean absolute difference, over the mean absolute Shapley value. It is given for
the default model and for a plain one of 100 trees, against two sizes of background.
"""

import argparse
import math
from typing import Any

import numpy as np
import pandas as pd
from markdown_table import print_table

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor

KINDS = (
    "sum",
    "product",
    "ratio",
    "category pairs",
    "correlated",
    "flags and counts",
    "missing values",
    "slopes by level",
    "product of three",
    "saturating sum",
    "two classes",
    "three classes",
    "ten columns",
)
_WIDTHS = {"saturating sum": 8, "ten columns": 10}


def make_table(kind: str, n_rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a table of one of `KINDS`, and its target. The last column never matters."""
    random, width = np.random.default_rng(seed), _WIDTHS.get(kind, 5)
    X = pd.DataFrame(random.normal(size=(n_rows, width)), columns=[*"abcdefghij"[:width]])
    noise = 0.3 * random.normal(size=n_rows)
    match kind:
        case "sum":
            signal = X.a + X.b + X.c
        case "product":
            signal = X.a * X.b + X.c
        case "ratio":
            X = np.exp(X / 2)
            signal = X.a / X.b + X.c / 2
        case "category pairs":
            a, b = random.integers(12, size=(2, n_rows))
            signal = random.normal(size=(12, 12))[a, b] + random.normal(size=12)[a] + X.c
            X = X.assign(a=pd.Categorical(a.astype(str)), b=pd.Categorical(b.astype(str)))
        case "correlated":
            X = 0.55 * X + 0.83 * random.normal(size=(n_rows, 1))
            signal = X.a - X.b + np.sin(2 * X.c) + X.d / 2
        case "flags and counts":
            X = X.assign(a=1.0 * (X.a > 0.8), b=random.poisson(1.5, n_rows), c=X.c.clip(0.5) ** 2)
            signal = 2 * X.a + X.b + X.c + X.d
        case "missing values":
            signal = X.a + X.b + X.c * X.d
            X = X.mask(random.random(X.shape) < [0.3, 0.1, 0.1, 0, 0.5])
        case "slopes by level":
            level = random.choice(6, n_rows, p=[0.5, 0.2, 0.1, 0.1, 0.05, 0.05])
            signal = (X.a + X.b) * np.array([1, 2, 0, -1, 1, 3])[level] + X.c
            X = X.assign(d=pd.Categorical(level.astype(str)))
        case "product of three":
            signal = X.a * X.b * X.c + X.d
        case "saturating sum":
            signal = 2 * np.tanh(X @ [0.7, 0.5, 0.4, 0.3, 0.3, 0.2, 0, 0])
        case "two classes":
            return X, np.asarray(X.a + X.b - X.c / 2 + 3 * noise > 0)
        case "three classes":
            return X, np.digitize(X.a + X.b - X.c + X.a * X.d / 2 + 2 * noise, [-0.8, 0.8])
        case "ten columns":
            signal = X @ np.linspace(1, 0, 10) + X.a * X.b
    return X, np.asarray(signal + noise)


def brute_force(
    model: Any, X: pd.DataFrame, background: pd.DataFrame, **options: Any
) -> np.ndarray:
    """Return interventional Shapley values, by predicting every coalition of the columns."""
    n_columns, (rows, others) = X.shape[1], np.indices((len(X), len(background))).reshape(2, -1)
    sides = background.iloc[others].reset_index(drop=True), X.iloc[rows].reset_index(drop=True)
    worths = []
    for coalition in range(2**n_columns):
        hybrids = pd.DataFrame(
            {name: sides[coalition >> at & 1][name] for at, name in enumerate(X)}
        )
        scores = model.predict_raw(hybrids, **options)
        worths.append(scores.reshape(len(X), len(background), *scores.shape[1:]).mean(axis=1))

    def value(bit: int) -> np.ndarray:
        return sum(
            (worths[rest | bit] - worths[rest]) / math.comb(n_columns - 1, rest.bit_count())
            for rest in range(2**n_columns)
            if not rest & bit
        )

    return np.stack([value(1 << at) / n_columns for at in range(n_columns)], axis=1)


def measure(kind: str, seed: int, backgrounds: list[int], n_explained: int = 30) -> np.ndarray:
    """Return the distances of the default model and a plain one, as `(backgrounds, 2)`."""
    X, y = make_table(kind, 1000 + n_explained, seed)
    rows = X[1000:][: n_explained // 3 if X.shape[1] > 5 else None]
    estimator = GradientBoostingClassifier if "classes" in kind else GradientBoostingRegressor
    distances = np.empty((len(backgrounds), 2))
    for at, n_estimators in enumerate(["auto", 100]):
        model = estimator(n_estimators=n_estimators, n_jobs=1).fit(X[:1000], y[:1000])
        for place, size in enumerate(backgrounds):
            truth = brute_force(model, rows, X[:size])
            distances[place, at] = (
                np.abs(model.shap_values(rows) - truth).sum() / np.abs(truth).sum()
            )
    return distances


def main() -> None:
    """Measure every kind of table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2)
    seed, sizes, results = parser.parse_args().seed, [100, 1000], {}
    for kind in KINDS:
        results[kind] = {
            f"{size:,} background rows": f"{ours:.1%} and {plain:.1%} ({ours / plain:.2f}×)"
            for size, (ours, plain) in zip(sizes, measure(kind, seed, sizes), strict=True)
        }
    print_table("The default model's distance, and a plain model's", results)


if __name__ == "__main__":
    main()
