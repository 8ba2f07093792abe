"""Times each loss, form of target and constraint beside every library that offers it.

Settings are those of `libraries.py`. With `--data`, it also scores counts on `car_claims` and
quantiles on `flights`, at those settings and at each library's defaults.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from cases import Case
from libraries import LIBRARIES
from markdown_table import print_table
from scipy import special
from sklearn import metrics
from sklearn.model_selection import KFold
from timing import print_timings, time_jobs

import stagewise

_THREADS, _LEVELS = 2, [0.1, 0.5, 0.9]


class Exponential(stagewise.Loss):
    """AdaBoost's loss in NumPy, as a user would write it for any of the libraries."""

    link = "identity"

    def value(self, y: Any, raw: Any) -> Any:
        return np.exp((1 - 2 * y) * raw)

    def gradient(self, y: Any, raw: Any) -> Any:
        return (1 - 2 * y) * self.value(y, raw)

    def hessian(self, y: Any, raw: Any) -> Any:
        return self.value(y, raw)


def _exponential(y: Any, raw: Any) -> tuple[Any, Any]:
    hessian = Exponential().value(y, raw)
    return (1 - 2 * y) * hessian, hessian


def _pinball(levels: list[float], y: Any, said: Any) -> float:
    errors = y[:, np.newaxis] - said.reshape(len(y), -1)
    return float((errors * (levels - (errors < 0).astype(float))).mean())


def _names(ours: Any, xgboost: Any, lightgbm: Any, catboost: Any, sklearn: Any) -> dict[str, Any]:
    """Return each library's extra settings. A word is its loss, and None leaves it out."""
    given = {
        "stagewise": ("loss", ours),
        "XGBoost": ("objective", xgboost),
        "hessboost": ("objective", xgboost),
        "LightGBM": ("objective", lightgbm),
        "CatBoost": ("loss_function", catboost),
        "scikit-learn": ("loss", sklearn),
    }
    return {
        name: value if isinstance(value, dict) else {key: value}
        for name, (key, value) in given.items()
        if value is not None
    }


def _quantiles(levels: list[float]) -> dict[str, Any]:
    is_one, text = len(levels) == 1, ",".join(map(str, levels))
    return _names(
        {"loss": "quantile", "quantile": levels},
        {"objective": "reg:quantileerror", "quantile_alpha": levels},
        {"objective": "quantile", "alpha": levels[0]} if is_one else None,
        f"{'Quantile' if is_one else 'MultiQuantile'}:alpha={text}",
        {"loss": "quantile", "quantile": levels[0]} if is_one else None,
    )


class Task(NamedTuple):
    """What to fit, how to make its `y` from three noisy signals, and how to score predictions."""

    settings: dict[str, Any]
    make_y: Callable[[Any, np.random.Generator], Any]
    score: Callable[[Any, Any], float]
    classify: bool = False


def _list_tasks(n_columns: int) -> dict[str, Task]:
    def first(signals: Any, random: Any) -> Any:
        return signals[:, 0]

    def counts(signals: Any, random: Any) -> Any:
        return random.poisson(np.exp(signals[:, 0] / 4))

    def signs(signals: Any, random: Any) -> Any:
        return (signals[:, 0] > 0).astype(int)

    def error_rate(y: Any, said: Any) -> float:
        return float(np.mean(y != said))

    rising = [1, -1, 0, 0] * (n_columns // 4) + [0] * (n_columns % 4)
    groups = [list(range(first, n_columns, 2)) for first in range(2)]
    custom = {name: {"objective": _exponential} for name in ("XGBoost", "LightGBM")}
    squared = metrics.mean_squared_error
    return {
        "absolute_error": Task(
            _names("absolute_error", "reg:absoluteerror", "l1", "MAE", "absolute_error"),
            first,
            metrics.mean_absolute_error,
        ),
        "huber": Task(
            _names(
                {"loss": "huber", "huber_delta": 1.0},
                "reg:pseudohubererror",
                {"objective": "huber", "alpha": 1.0},
                "Huber:delta=1",
                None,
            ),
            first,
            lambda y, said: special.huber(1.0, y - said).mean(),
        ),
        "quantile": Task(_quantiles([0.9]), first, partial(_pinball, [0.9])),
        "quantiles": Task(_quantiles(_LEVELS), first, partial(_pinball, _LEVELS)),
        "poisson": Task(
            _names("poisson", "count:poisson", "poisson", "Poisson", "poisson"),
            counts,
            metrics.mean_poisson_deviance,
        ),
        "gamma": Task(
            _names("gamma", "reg:gamma", "gamma", None, "gamma"),
            lambda signals, random: np.exp(signals[:, 0] / 4),
            metrics.mean_gamma_deviance,
        ),
        "tweedie": Task(
            _names("tweedie", "reg:tweedie", "tweedie", "Tweedie:variance_power=1.5", None),
            lambda signals, random: random.gamma(counts(signals, random)),
            partial(metrics.mean_tweedie_deviance, power=1.5),
        ),
        "targets": Task(_names({}, {}, None, "MultiRMSE", None), lambda y, _: y, squared),
        "labels": Task(
            {"stagewise": {}, "XGBoost": {}, "CatBoost": {"loss_function": "MultiLogloss"}},
            lambda signals, random: (signals > 0).astype(int),
            error_rate,
            classify=True,
        ),
        "exponential": Task(
            {"stagewise": {"loss": "exponential"}} | custom, signs, error_rate, True
        ),
        "custom": Task({"stagewise": {"loss": Exponential()}} | custom, signs, error_rate, True),
        "monotone": Task(
            _names(
                {"monotonic_cst": rising},
                *[{"monotone_constraints": tuple(rising)}] * 2,
                {"monotone_constraints": rising},
                {"monotonic_cst": rising},
            ),
            first,
            squared,
        ),
        "interactions": Task(
            _names(
                {"interaction_cst": groups},
                {"interaction_constraints": str(groups)},
                {"interaction_constraints": groups},
                None,
                {"interaction_cst": groups},
            ),
            first,
            squared,
        ),
    }


def _make(name: str, settings: dict[str, Any], classify: bool, is_equal: bool = True) -> Any:
    model = LIBRARIES[name](classify, _THREADS)
    if not is_equal:
        quiet = "n_jobs", "thread_count", "verbose", "allow_writing_files"
        model = type(model)(
            **{key: value for key, value in model.get_params().items() if key in quiet}
        )
    if name == "hessboost" and "quantile_alpha" in settings:
        settings = {
            "objective": settings["objective"],
            "params": {"quantile_alpha": settings["quantile_alpha"]},
        }
    return model.set_params(**settings)


def _time(title: str, task: Task, options: argparse.Namespace) -> None:
    case, random = Case(options.rows, options.columns, 0), np.random.default_rng(options.seed)
    rows, noisy, _, test_rows, test_noisy = case.make(options.seed)

    def make_y(values: Any, signal: Any) -> Any:
        more = np.sin(values[:, [0, 4]] * values[:, [3, 0]]) + random.normal(size=(len(signal), 2))
        return task.make_y(np.column_stack([signal, more + signal[:, np.newaxis] / 2]), random)

    y, test_y = make_y(rows, noisy), make_y(test_rows, test_noisy)
    makers = {
        name: partial(_make, name, settings, task.classify)
        for name, settings in task.settings.items()
    }
    makers["stagewise"]().fit(rows[:5000], y[:5000])
    jobs = {name: lambda make=make: make().fit(rows, y) for name, make in makers.items()}
    timings = time_jobs(jobs, options.repeats)

    def predict(name: str, model: Any) -> Any:
        if name == "LightGBM" and callable(model.objective):  # It then returns raw scores.
            return model.predict(test_rows, raw_score=True) > 0
        return model.predict(test_rows)

    losses = {
        name: task.score(test_y, predict(name, model)) for name, (_, model) in timings.items()
    }
    print_timings(f"{title}, {case.rows:,} × {case.columns}", timings, losses)


def _fit_table(name: str, model: Any, rows: pd.DataFrame, y: Any, **arguments: Any) -> Any:
    if name == "CatBoost":
        arguments["cat_features"] = list(rows.select_dtypes("category"))
    elif name == "XGBoost":
        model.set_params(enable_categorical=True)
    return model.fit(rows, y, **arguments)


def _read_table(path: Path) -> pd.DataFrame:
    table = pd.read_parquet(path)
    texts = table.select_dtypes(exclude="number")
    return table.assign(
        **{name: text.fillna("?").astype("category") for name, text in texts.items()}
    )


def _score_claims(name: str, is_equal: bool, table: pd.DataFrame, train: Any, test: Any) -> float:
    rows, claims, years = (
        table.drop(columns=["numclaims", "exposure"]),
        table["numclaims"].to_numpy(),
        table["exposure"].to_numpy(),
    )
    model = _make(name, _list_tasks(0)["poisson"].settings[name], False, is_equal)
    if name == "stagewise":
        model.fit(rows.iloc[train], claims[train], exposure=years[train])
        said = model.predict(rows.iloc[test], exposure=years[test])
    else:  # Rates weighted by the exposure have the same likelihood, and every library takes them.
        rates = (claims / years)[train]
        _fit_table(name, model, rows.iloc[train], rates, sample_weight=years[train])
        said = model.predict(rows.iloc[test]) * years[test]
    return metrics.mean_poisson_deviance(claims[test], said)


def _score_flights(name: str, is_equal: bool, table: pd.DataFrame, train: Any, test: Any) -> float:
    rows, delays = table.drop(columns="arr_delay"), table["arr_delay"].to_numpy()
    lists = [_LEVELS] if name != "LightGBM" else [[level] for level in _LEVELS]
    models = [_make(name, _quantiles(levels)[name], False, is_equal) for levels in lists]
    fitted = [_fit_table(name, model, rows.iloc[train], delays[train]) for model in models]
    return _pinball(
        _LEVELS, delays[test], np.column_stack([one.predict(rows.iloc[test]) for one in fitted])
    )


def _score(options: argparse.Namespace) -> None:
    for file, measure, score, n_fitted in (
        ("car_claims", "Poisson deviance", _score_claims, 5),
        ("flights", f"pinball loss at {_LEVELS}", _score_flights, 1),
    ):
        table = _read_table(options.data / f"{file}.parquet")
        folds = list(KFold(5, shuffle=True, random_state=options.seed).split(table))[:n_fitted]
        lines: dict[str, dict[str, str]] = {}
        score("stagewise", True, table, *(rows[:5000] for rows in folds[0]))
        for name in "stagewise", "LightGBM", "XGBoost", "CatBoost":
            for heading, is_equal in ("Equal settings", True), ("Defaults", False):
                if name == "CatBoost" and not is_equal and len(table) > options.catboost_rows:
                    lines[name][heading] = "Not run"
                    continue
                jobs = {
                    str(at): partial(score, name, is_equal, table, *fold)
                    for at, fold in enumerate(folds)
                }
                seconds, loss = np.mean(list(time_jobs(jobs, 1).values()), axis=0)
                lines.setdefault(name, {})[heading] = f"{loss:.5g} in {seconds:.3g} s"
        print_table(f"{file}: held-out {measure}", lines)


def main() -> None:
    """Run the comparisons."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder that holds the two tables")
    parser.add_argument("--tasks", nargs="*", choices=list(_list_tasks(0)), help="by default, all")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--catboost-rows", type=int, default=100_000, help="most, at its defaults")
    parser.add_argument("--columns", type=int, default=28)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for title, task in _list_tasks(options.columns).items():
        if options.tasks is None or title in options.tasks:
            _time(title, task, options)
    if options.data:
        _score(options)


if __name__ == "__main__":
    main()
