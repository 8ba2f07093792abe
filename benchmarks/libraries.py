"""Each library at the same settings: 100 trees of depth 6, rate 0.1, 255 bins, L2 of 1.

Leaves hold at least 20 rows where a library counts rows; XGBoost and hessboost keep their default
limit on a leaf's hessian instead. Each library is imported only in the process that runs it.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

_COMMON = {"n_estimators": 100, "max_depth": 6, "learning_rate": 0.1}


def _estimator(module: str, prefix: str, classify: bool, **settings: Any) -> Any:
    name = prefix + ("Classifier" if classify else "Regressor")
    return getattr(import_module(module), name)(**settings)


def _stagewise(classify: bool, threads: int) -> Any:
    settings = {**_COMMON, "min_samples_leaf": 20, "l2_regularization": 1.0, "n_jobs": threads}
    return _estimator("stagewise", "GradientBoosting", classify, **settings)


def _lightgbm(classify: bool, threads: int) -> Any:
    settings = {**_COMMON, "num_leaves": 64, "reg_lambda": 1.0, "n_jobs": threads, "verbose": -1}
    return _estimator("lightgbm", "LGBM", classify, **settings)


def _xgboost(classify: bool, threads: int) -> Any:
    return _estimator("xgboost", "XGB", classify, **_COMMON, max_bin=255, n_jobs=threads)


def _dask_lightgbm(classify: bool, threads: int) -> Any:
    settings = _lightgbm(classify, threads).get_params()
    return _estimator("lightgbm.dask", "DaskLGBM", classify, **settings)


def _dask_xgboost(classify: bool, threads: int) -> Any:
    tracker = import_module("xgboost.collective").Config(tracker_host_ip="127.0.0.1")
    settings = {**_COMMON, "max_bin": 255, "n_jobs": threads, "coll_cfg": tracker}
    return _estimator("xgboost.dask", "DaskXGB", classify, **settings)


def _hessboost(classify: bool, threads: int) -> Any:
    settings = {**_COMMON, "max_bin": 255, "n_jobs": threads}
    return _estimator("hessboost.sklearn", "Hessboost", classify, **settings)


def _catboost(classify: bool, threads: int) -> Any:
    return _estimator(
        "catboost",
        "CatBoost",
        classify,
        **_COMMON,
        border_count=254,
        l2_leaf_reg=1.0,
        bootstrap_type="No",
        boosting_type="Plain",
        leaf_estimation_iterations=1,
        random_strength=0,
        thread_count=threads,
        verbose=False,
        allow_writing_files=False,
    )


def _scikit_learn(classify: bool, threads: int) -> Any:
    model = _estimator(
        "sklearn.ensemble",
        "HistGradientBoosting",
        classify,
        max_depth=6,
        max_leaf_nodes=None,
        l2_regularization=1.0,
        early_stopping=False,
    )
    import_module("threadpoolctl").threadpool_limits(threads, "openmp")
    return model


ESTABLISHED = ("LightGBM", "XGBoost", "CatBoost", "scikit-learn")
LIBRARIES: dict[str, Callable[[bool, int], Any]] = {
    "stagewise": _stagewise,
    "stagewise, 1 thread": lambda classify, threads: _stagewise(classify, 1),
    "LightGBM": _lightgbm,
    "XGBoost": _xgboost,
    "CatBoost": _catboost,
    "scikit-learn": _scikit_learn,
    "hessboost": _hessboost,
}
ON_DASK: dict[str, Callable[[bool, int], Any]] = {
    "stagewise": _stagewise,
    "lightgbm.dask": _dask_lightgbm,
    "xgboost.dask": _dask_xgboost,
}
