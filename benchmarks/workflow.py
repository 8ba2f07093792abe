"""Times 10-fold cross-validation and Friedman's exact algorithm beside other libraries.

Cross-validation has the settings of `libraries.py`. Our time includes the final model on all rows
and the out-of-fold predictions, which `lightgbm.cv` and `xgboost.cv` do not make.
"""

import argparse
from functools import partial
from typing import Any

import lightgbm
import xgboost
from cases import Case
from libraries import LIBRARIES
from sklearn import ensemble
from sklearn.metrics import log_loss
from timing import print_timings, time_jobs

import stagewise

_FOLDS, _ROUNDS, _THREADS = 10, 100, 2


def _our_folds(rows: Any, targets: Any) -> float:
    model = LIBRARIES["stagewise"](True, _THREADS).set_params(cv=_FOLDS)
    return model.fit(rows, targets).cv_loss_.min()


def _lightgbm_folds(rows: Any, targets: Any) -> float:
    settings = {"objective": "binary", "max_depth": 6, "num_leaves": 64, "lambda_l2": 1.0}
    settings |= {"num_threads": _THREADS, "verbose": -1}
    found = lightgbm.cv(settings, lightgbm.Dataset(rows, targets), _ROUNDS, nfold=_FOLDS)
    return min(found["valid binary_logloss-mean"])


def _xgboost_folds(rows: Any, targets: Any) -> float:
    settings = {"objective": "binary:logistic", "eta": 0.1, "max_bin": 255, "nthread": _THREADS}
    found = xgboost.cv(
        settings, xgboost.DMatrix(rows, targets), _ROUNDS, nfold=_FOLDS, stratified=True
    )
    return found["test-logloss-mean"].min()


def _cross_validate(case: Case, options: argparse.Namespace) -> None:
    rows, targets, *_ = case.make(options.seed)
    jobs = {"stagewise": _our_folds, "lightgbm.cv": _lightgbm_folds, "xgboost.cv": _xgboost_folds}
    _our_folds(rows[:500], targets[:500])
    timings = time_jobs(
        {name: partial(job, rows, targets) for name, job in jobs.items()}, options.repeats
    )
    print_timings(
        f"{_FOLDS} folds, {case}", timings, {name: loss for name, (_, loss) in timings.items()}
    )


def _fit_exactly(case: Case, options: argparse.Namespace) -> None:
    rows, targets, _, test_rows, test_targets = case.make(options.seed)
    models = {
        "stagewise": stagewise.GradientBoostingClassifier(method="friedman", n_jobs=_THREADS),
        "scikit-learn": ensemble.GradientBoostingClassifier(),
    }
    models["stagewise"].fit(rows[:500], targets[:500])
    jobs = {name: partial(model.fit, rows, targets) for name, model in models.items()}
    timings = time_jobs(jobs, options.repeats)
    losses = {
        name: log_loss(test_targets, model.predict_proba(test_rows))
        for name, model in models.items()
    }
    print_timings(f"Exact splits, {case}", timings, losses)


def main() -> None:
    """Run every comparison."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000, 200_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for n_rows in options.rows:
        for n_columns in 10, 28:
            _cross_validate(Case(n_rows, n_columns), options)
    _fit_exactly(Case(20_000, 20), options)


if __name__ == "__main__":
    main()
