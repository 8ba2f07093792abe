"""Carries XGBoost's tuned settings over, and compares the held-out loss with XGBoost's own.

Units are converted as docs/other-libraries.md says, for several classes and for Poisson.
Both libraries get the same matrix of numbers, with categories as their codes. Each figure is how
far our loss is above XGBoost's, over several splits. The last column is the same for XGBoost
against itself with other seeds, which is as close as two fits that sample can be expected to come.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from markdown_table import print_table
from sklearn import metrics
from suite import list_tables, read_index

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor

_OURS = {
    "n_estimators": "n_estimators",
    "learning_rate": "learning_rate",
    "max_depth": "max_depth",
    "min_child_weight": "min_hessian_leaf",
    "reg_alpha": "l1_regularization",
    "reg_lambda": "l2_regularization",
    "subsample": "subsample",
    "colsample_bytree": "max_features_per_tree",
    "colsample_bynode": "max_features",
}
_SETTINGS = {
    "mild": (300, 0.05, 6, 3, 0.5, 1, 0.8, 0.8, 1.0),
    "deep": (200, 0.05, 10, 10, 1, 5, 0.7, 0.6, 1.0),
    "strong": (300, 0.1, 4, 30, 5, 10, 0.9, 0.5, 0.8),
    "no sampling": (200, 0.1, 6, 5, 2, 2, 1.0, 1.0, 1.0),
}
"""In the order of `_OURS`."""
_OTHER_LOSSES = {
    "car_claims": ["poisson", "tweedie"],
    "abalone": ["poisson"],
    "diamonds": ["gamma"],
}
_OBJECTIVES = {
    "squared_error": "reg:squarederror",
    "poisson": "count:poisson",
    "gamma": "reg:gamma",
    "tweedie": "reg:tweedie",
}
_DEVIANCE_POWERS = {"squared_error": 0, "poisson": 1, "tweedie": 1.5, "gamma": 2}


def carry_over(settings: dict[str, Any], loss: str, y: np.ndarray, converts: bool) -> Any:
    """Return our estimator for XGBoost's `settings`, in our units if it `converts` them."""
    params = {_OURS[name]: value for name, value in settings.items()}
    curvature = 0.5 if loss == "poisson" else 1.0
    if loss == "log_loss" and (n_classes := len(np.unique(y))) > 2:
        curvature = n_classes / (2 * n_classes - 2)
    for name in ("learning_rate", "l2_regularization", "min_hessian_leaf") if converts else ():
        params[name] *= curvature
    kind = GradientBoostingClassifier if loss == "log_loss" else GradientBoostingRegressor
    return kind(loss=loss, **params)


def _make_xgboost(settings: dict[str, Any], loss: str) -> Any:
    if loss == "log_loss":
        return xgboost.XGBClassifier(**settings)
    return xgboost.XGBRegressor(objective=_OBJECTIVES[loss], **settings)


def _read(folder: Path, entry: dict[str, Any], most_rows: int) -> tuple[np.ndarray, np.ndarray]:
    table = pd.read_parquet(folder / entry["file"])
    table = table.sample(min(most_rows, len(table)), random_state=0)
    y = table.pop(entry["target"]).to_numpy()
    for name in table.select_dtypes(exclude="number"):
        table[name] = pd.factorize(table[name], sort=True)[0]
    if entry["task"] == "regression":
        return table.to_numpy(np.float32), y
    _, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    is_kept = counts[codes] >= 10  # XGBoost needs every class in every training set.
    return table.to_numpy(np.float32)[is_kept], np.unique(y[is_kept], return_inverse=True)[1]


def _measure(model: Any, loss: str, X: np.ndarray, y: np.ndarray, seed: int) -> float:
    order = np.random.default_rng(seed).permutation(len(y))
    test, train = order[: len(y) // 4], order[len(y) // 4 :]
    model.fit(X[train], y[train])
    if loss == "log_loss":
        chances = model.predict_proba(X[test]).astype(np.float64)[np.arange(len(test)), y[test]]
        return -np.log(chances).mean()
    power = _DEVIANCE_POWERS[loss]
    return metrics.mean_tweedie_deviance(y[test], model.predict(X[test]), power=power)


def _compare(X: np.ndarray, y: np.ndarray, loss: str, options: Any) -> list[float]:
    """Return the excess of our loss for each setting, and then XGBoost's mean gap to itself."""
    excesses, own_gaps = [], []
    for values in _SETTINGS.values():
        settings, totals = dict(zip(_OURS, values, strict=True)), np.zeros(3)
        ours, theirs = (
            carry_over(settings, loss, y, not options.as_given),
            _make_xgboost(settings, loss),
        )
        for seed in range(options.seed, options.seed + options.splits):
            for at, (model, draw) in enumerate([(ours, seed), (theirs, seed), (theirs, seed + 99)]):
                model.set_params(random_state=draw, n_jobs=options.threads)
                totals[at] += _measure(model, loss, X, y, seed)
        excesses.append(totals[0] / totals[1] - 1)
        own_gaps += [abs(totals[2] / totals[1] - 1)] * (settings["subsample"] < 1)
    return [*excesses, float(np.mean(own_gaps))]


def main() -> None:
    """Compare on each table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="The one that holds index.json.")
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--rows", type=int, default=20_000, help="The most to take of a table.")
    parser.add_argument("--as-given", action="store_true", help="Convert no units.")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    index, suite, found = read_index(options.folder), list_tables(options.folder), {}
    for name in options.tables or dict.fromkeys([*suite, *_OTHER_LOSSES]):
        X, y = _read(options.folder, index[name], options.rows)
        usual = "squared_error" if index[name]["task"] == "regression" else "log_loss"
        for loss in [usual] * (name in suite) + _OTHER_LOSSES.get(name, []):
            found[f"{name}, {loss}"] = _compare(X, y, loss, options)
    found["mean"] = np.mean(list(found.values()), axis=0).tolist()
    titles = [*_SETTINGS, "XGBoost, other seeds"]
    rows = {
        name: {title: f"{gap:+.1%}" for title, gap in zip(titles, gaps, strict=True)}
        for name, gaps in found.items()
    }
    print_table("Held-out loss above XGBoost's", rows)


if __name__ == "__main__":
    main()
