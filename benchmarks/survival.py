"""Times Cox and accelerated failure time fits beside other libraries, and scores them on flchain.

Equal settings are those of `libraries.py`, with normal noise of scale 1, since the other libraries
cannot estimate it. LightGBM and scikit-learn offer neither loss.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import catboost
import hessboost
import numpy as np
import pandas as pd
import xgboost
from cases import Case
from markdown_table import print_table
from sklearn.model_selection import StratifiedKFold
from timing import print_timings, time_jobs

import stagewise
from stagewise.evaluation.survival import concordance
from stagewise.losses import ScoredTargets
from stagewise.losses.aft import AcceleratedFailure
from stagewise.losses.cox import Cox

_ROUNDS, _THREADS, _HORIZON_DAYS = 100, 2, 3650
_LOSSES = {"cox": Cox(), "aft": AcceleratedFailure(aft_scale=1.0)}

Scorer = Callable[[Any], Any]
"""Gives the raw scores of some rows."""


def _ours(loss: str, is_equal: bool, rows: Any, y: Any) -> Any:
    settings = {"n_estimators": _ROUNDS, "min_samples_leaf": 20} if is_equal else {}
    settings |= {"aft_scale": 1.0} if is_equal and loss == "aft" else {}
    model = stagewise.GradientBoostingSurvival(loss=loss, n_jobs=_THREADS, **settings)
    return model.fit(rows, y).decision_function


def _positive_times(y: Any) -> Any:
    """Replace times of zero, which the other libraries cannot take, as stagewise does."""
    return np.maximum(y[:, 0], y[y[:, 0] > 0, 0].min() / 2)


def _xgboost_like(library: Any, loss: str, is_equal: bool, rows: Any, y: Any) -> Scorer:
    times, settings = _positive_times(y), {"objective": f"survival:{loss}", "nthread": _THREADS}
    if is_equal:
        settings |= {"eta": 0.1, "max_depth": 6, "max_bin": 255}
    if loss == "cox":
        labels = {"label": np.where(y[:, 1], times, -times)}
    else:
        labels = {"label_lower_bound": times, "label_upper_bound": np.where(y[:, 1], times, np.inf)}
        settings["base_score"] = float(np.exp(np.log(times).mean()))  # It would start from 0.5.
    model = library.train(settings, library.DMatrix(rows, **labels), _ROUNDS)
    return lambda new: model.predict(library.DMatrix(new), output_margin=True)


def _catboost(loss: str, is_equal: bool, rows: Any, y: Any) -> Scorer:
    times = _positive_times(y)
    settings = {"thread_count": _THREADS, "verbose": False, "allow_writing_files": False}
    if is_equal:
        settings |= {"iterations": _ROUNDS, "learning_rate": 0.1, "depth": 6, "l2_leaf_reg": 1.0}
        settings |= {"bootstrap_type": "No", "boosting_type": "Plain", "random_strength": 0}
        settings |= {"border_count": 254, "leaf_estimation_iterations": 1}
    # It starts from a score of zero, so its times are put in a unit where that is typical.
    unit, name = (1.0, "Cox") if loss == "cox" else (np.exp(np.log(times).mean()), "SurvivalAft")
    bounds = np.column_stack([times / unit, np.where(y[:, 1], times / unit, -1)])
    labels = np.where(y[:, 1], times, -times) if loss == "cox" else bounds
    try:
        model = catboost.CatBoostRegressor(loss_function=name, **settings).fit(rows, labels)
    except catboost.CatBoostError as error:  # Its Cox fit can diverge.
        print(f"CatBoost failed: {error}", file=sys.stderr)
        return lambda new: np.full(len(new), np.nan)
    return lambda new: model.predict(new, prediction_type="RawFormulaVal") + np.log(unit)


_LIBRARIES = {
    "stagewise": _ours,
    "XGBoost": partial(_xgboost_like, xgboost),
    "hessboost": partial(_xgboost_like, hessboost),
    "CatBoost": _catboost,
}


def _concordance(loss: str, y: Any, scores: Any) -> float:
    risks = _LOSSES[loss].risk_sign * scores
    return np.nan if np.isnan(risks).any() else concordance(y, risks, None)


def _censor(noisy: Any, random: np.random.Generator) -> Any:
    """Turn a regression target into log times, of which about two in five are censored."""
    ends = random.normal(0.3, 1.0, len(noisy))
    return np.column_stack([np.exp(np.minimum(noisy / 2, ends)), noisy / 2 <= ends])


def _time(loss: str, options: argparse.Namespace) -> None:
    case = Case(options.rows, options.columns, classes=0)
    rows, noisy, _, test_rows, test_noisy = case.make(options.seed)
    random = np.random.default_rng(options.seed)
    y, test_y = _censor(noisy, random), _censor(test_noisy, random)
    _ours(loss, True, rows[:5000], y[:5000])
    jobs = {name: partial(fit, loss, True, rows, y) for name, fit in _LIBRARIES.items()}
    timings = time_jobs(jobs, options.repeats)
    found = {name: _concordance(loss, test_y, timings[name].result(test_rows)) for name in jobs}
    print_timings(f"{loss}, {case.rows:,} × {case.columns}", timings, found, "concordance")


def _brier(y: Any, chances: Any) -> float:
    """Score chances of outlasting the horizon, with rows weighed up to stand for the censored."""
    times, events = y[:, 0], y[:, 1] > 0
    order = np.lexsort((~events, times))
    followed = np.empty(len(y))
    followed[order] = np.cumprod(1 - ~events[order] / np.arange(len(y), 0, -1))
    outlasts = times > _HORIZON_DAYS
    failed = events & ~outlasts
    total = ((1 - chances[outlasts]) ** 2).sum() / followed[~outlasts].min()
    return (total + (chances[failed] ** 2 / followed[failed]).sum()) / len(y)


def _evaluate(
    loss: str, score: Any, rows: Any, y: Any, train: Any, test: Any
) -> tuple[float, float]:
    if np.isnan(scores := np.asarray(score(rows), np.float64)).any():
        return np.nan, np.nan
    if hasattr(model := getattr(score, "__self__", None), "predict_survival"):
        chances = model.predict_survival(rows[test], _HORIZON_DAYS)
    else:  # The others give no curves: add Breslow's baseline, or use the scale that they assumed.
        learnt = _LOSSES[loss].fit_curve(ScoredTargets(y[train], scores[None, train], None))
        chances = _LOSSES[loss].survival(scores[test], np.array([_HORIZON_DAYS]), learnt)
    return _concordance(loss, y[test], scores[test]), _brier(y[test], chances[:, 0])


def _score(loss: str, is_equal: bool, options: argparse.Namespace) -> None:
    table = pd.read_parquet(options.data / "flchain.parquet")
    y = table[["futime", "death"]].to_numpy(float)
    rows = pd.get_dummies(table.drop(columns=["futime", "death"]), drop_first=True).to_numpy(float)
    folds = StratifiedKFold(options.folds, shuffle=True, random_state=options.seed)
    found = {
        name: np.array(
            [
                _evaluate(loss, fit(loss, is_equal, rows[train], y[train]), rows, y, train, test)
                for train, test in folds.split(rows, y[:, 1])
            ]
        )
        for name, fit in _LIBRARIES.items()
    }
    lines: dict[str, dict[str, str]] = {name: {} for name in found}
    for name, figures in found.items():
        for place, measure in enumerate(["Concordance", "Brier score at ten years"]):
            gaps = (figures - found["stagewise"])[:, place]
            error = gaps.std(ddof=1) / np.sqrt(len(gaps))
            gap = f" ({gaps.mean():+.4f} ± {error:.4f})" * (name != "stagewise")
            failures = np.isnan(figures[:, place]).sum()
            figure = f"{figures[:, place].mean():.4f}{gap}"
            lines[name][measure] = f"Failed in {failures} of the folds" if failures else figure
    settings = "equal settings" if is_equal else "defaults"
    print_table(f"{loss} on flchain, {settings}, {options.folds} folds (gap ± its error)", lines)


def main() -> None:
    """Run every comparison."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder that holds flchain.parquet")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--columns", type=int, default=28)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for loss in _LOSSES:
        _time(loss, options)
    for loss in _LOSSES if options.data else ():
        for is_equal in True, False:
            _score(loss, is_equal, options)


if __name__ == "__main__":
    main()
