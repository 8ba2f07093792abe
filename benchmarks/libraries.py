"""Each library at the same settings: rate 0.1, 255 bins, L2 of 1, and the same `Trees`.

Leaves hold at least 20 rows where a library counts rows; XGBoost and hessboost keep their default
limit on a leaf's hessian instead. Each library is imported only in the process that runs it.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

_CATBOOST_DEEPEST = 16


class Trees(NamedTuple):
    """How many trees to grow, and of what shape."""

    rounds: int = 100
    depth: int | None = 6
    leaves: int | None = None
    """Grows them best-first."""
    share: float = 1.0
    """Of the rows for each tree, and of the columns for each node."""

    def __str__(self) -> str:
        notes = [
            f"{self.rounds:,} rounds" if self.rounds != USUAL.rounds else "",
            f"depth {self.depth}" if self.depth not in (None, USUAL.depth) else "",
            f"{self.leaves} leaves" if self.leaves else "",
            f"{self.share:.0%} of rows and columns" if self.share < 1 else "",
        ]
        return ", ".join(filter(None, notes))


USUAL = Trees()


def _estimator(module: str, prefix: str, classify: bool, **settings: Any) -> Any:
    name = prefix + ("Classifier" if classify else "Regressor")
    return getattr(import_module(module), name)(learning_rate=0.1, **settings)


def _stagewise(classify: bool, threads: int, trees: Trees = USUAL) -> Any:
    return _estimator(
        "stagewise",
        "GradientBoosting",
        classify,
        n_estimators=trees.rounds,
        max_depth=trees.depth,
        max_leaf_nodes=trees.leaves,
        subsample=trees.share,
        max_features=trees.share,
        min_samples_leaf=20,
        l2_regularization=1.0,
        n_jobs=threads,
    )


def _lightgbm_settings(threads: int, trees: Trees) -> dict[str, Any]:
    return {
        "n_estimators": trees.rounds,
        "max_depth": trees.depth or -1,
        "num_leaves": trees.leaves or 2**trees.depth,
        "subsample": trees.share,
        "subsample_freq": int(trees.share < 1),
        "feature_fraction_bynode": trees.share,
        "reg_lambda": 1.0,
        "n_jobs": threads,
        "verbose": -1,
    }


def _xgboost_settings(threads: int, trees: Trees) -> dict[str, Any]:
    best_first = {"max_leaves": trees.leaves, "grow_policy": "lossguide"} if trees.leaves else {}
    return best_first | {
        "n_estimators": trees.rounds,
        "max_depth": trees.depth or 0,
        "subsample": trees.share,
        "colsample_bynode": trees.share,
        "max_bin": 255,
        "n_jobs": threads,
    }


def _lightgbm(classify: bool, threads: int, trees: Trees = USUAL) -> Any:
    return _estimator("lightgbm", "LGBM", classify, **_lightgbm_settings(threads, trees))


def _xgboost(classify: bool, threads: int, trees: Trees = USUAL) -> Any:
    settings = _xgboost_settings(threads, trees)
    return _estimator("xgboost", "XGB", classify, **settings, enable_categorical=True)


def _dask_lightgbm(classify: bool, threads: int) -> Any:
    return _estimator("lightgbm.dask", "DaskLGBM", classify, **_lightgbm_settings(threads, USUAL))


def _dask_xgboost(classify: bool, threads: int) -> Any:
    tracker = import_module("xgboost.collective").Config(tracker_host_ip="127.0.0.1")
    settings = _xgboost_settings(threads, USUAL)
    return _estimator("xgboost.dask", "DaskXGB", classify, **settings, coll_cfg=tracker)


def _hessboost(classify: bool, threads: int, trees: Trees = USUAL) -> Any:
    settings = _xgboost_settings(threads, trees)
    return _estimator("hessboost.sklearn", "Hessboost", classify, **settings)


def _catboost(classify: bool, threads: int, trees: Trees = USUAL) -> Any:
    settings: dict[str, Any] = {"bootstrap_type": "No"}
    if trees.share < 1:
        settings = {"bootstrap_type": "Bernoulli", "subsample": trees.share, "rsm": trees.share}
    if trees.leaves:
        settings |= {"grow_policy": "Lossguide", "max_leaves": trees.leaves, "min_data_in_leaf": 20}
    return _estimator(
        "catboost",
        "CatBoost",
        classify,
        **settings,
        n_estimators=trees.rounds,
        max_depth=trees.depth or _CATBOOST_DEEPEST,
        border_count=254,
        l2_leaf_reg=1.0,
        boosting_type="Plain",
        leaf_estimation_iterations=1,
        random_strength=0,
        thread_count=threads,
        verbose=False,
        allow_writing_files=False,
    )


def _scikit_learn(classify: bool, threads: int, trees: Trees = USUAL) -> Any:
    if trees.share < 1:
        raise ValueError("scikit-learn's histogram booster does not sample rows.")
    model = _estimator(
        "sklearn.ensemble",
        "HistGradientBoosting",
        classify,
        max_iter=trees.rounds,
        max_depth=trees.depth,
        max_leaf_nodes=trees.leaves,
        l2_regularization=1.0,
        early_stopping=False,
    )
    import_module("threadpoolctl").threadpool_limits(threads, "openmp")
    return model


def fit_arguments(library: str, rows: Any, weights: Any) -> dict[str, Any]:
    """Return what a library's `fit` takes after the rows and the targets."""
    if library == "CatBoost" and hasattr(rows, "select_dtypes"):
        return {"sample_weight": weights, "cat_features": list(rows.select_dtypes("category"))}
    return {"sample_weight": weights}


ESTABLISHED = ("LightGBM", "XGBoost", "scikit-learn", "CatBoost")
LIBRARIES: dict[str, Callable[..., Any]] = {
    "stagewise": _stagewise,
    "LightGBM": _lightgbm,
    "XGBoost": _xgboost,
    "scikit-learn": _scikit_learn,
    "CatBoost": _catboost,
    "hessboost": _hessboost,
}
ON_DASK: dict[str, Callable[[bool, int], Any]] = {
    "stagewise": _stagewise,
    "lightgbm.dask": _dask_lightgbm,
    "xgboost.dask": _dask_xgboost,
}
