"""Check the default model on generated tables, against LightGBM, CatBoost and a constant.

    python benchmarks/robustness.py --first-seed 0 --tables 300 --workers 4 --cache peers.jsonl
    python benchmarks/robustness.py --dated --tables 10 --cache peers.jsonl

A table fails if it breaks any of these rules, or if the model raises an error. Every mean is
weighted if the table has weights.

**Accuracy.** The test loss (RMSE, mean Poisson deviance or log loss) is at most 1.1 times the
lowest of three: LightGBM's default, CatBoost's default and the best constant for the training
rows. Both libraries are told the objective and which columns are categories.

**Reported loss.** `cv_loss_` at the best round is within sampling error of the test loss on the
same scale (squared error, Poisson deviance or log loss).

- Each side's relative standard error is the coefficient of variation of the rows' losses over the
  root of its effective number of rows (Kish's, with the copies of a row as one heavier row).
- The held-out rows' losses come from `oof_prediction_`. An honest model's losses have one
  distribution on both sides, so one coefficient serves both. For the lower bound it is the test
  rows', since held-out rows that miss the rare large losses understate it. For the upper bound it
  is the larger of the two, since one such loss among the held-out rows lifts their mean.
- A mean of losses is skewed. Each is taken as a gamma variable with its standard error, so that
  their ratio has an F distribution. A ratio in its outer 0.05% at either end is too low or too
  high, so an honest model fails about 1 table in 1,000.
- Where training targets were corrupted, `cv_loss_` counts errors of a kind that the test rows
  lack. The mean loss of `oof_prediction_` on the other training rows then takes its place.

**Coverage.** 90% intervals or sets hold enough test targets. The share that a conformal method
holds has a beta distribution, here with the binomial variance of the held-out rows plus that of
the test rows. A share in its lowest 0.1% fails. A high share does not, since sets and intervals of
counts cannot be cut finely enough to avoid one. Here a training weight counts as no more than the
largest test weight, or one huge weight would excuse any coverage.

**Dated tables.** `--dated` runs each seed of each family of `dated_tables.py` instead. The other
libraries get a date as days, month, weekday and hour. `future_loss_` is the reported loss where
the model has one. Later rows share their errors of trend and level, which sampling error leaves
out. So the bounds on the reported loss widen by a factor of 1.5 (as RMSE, for regression), and the
lowest coverage falls by 0.1. The noise floor is shown, and no rule uses it.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dated_tables
import generated_tables
import numpy as np
import pandas as pd
from dated_tables import FAMILIES, DatedTable, generate_dated_table
from generated_tables import GeneratedTable, Rows, count_rows, generate_table
from scipy import special, stats
from suite import expand_dates

LOSS_RATIO = 1.1
COVERAGE = 0.9
FALSE_ALARMS = 0.001
DATED_LOSS_FACTOR = 1.5
DATED_COVERAGE_MARGIN = 0.1
RULES = ("accuracy", "reported too low", "reported too high", "coverage", "error")
_CALIBRATION_ROWS = 32_768  # The most held-out rows that size an interval or a set.


class TableKey(NamedTuple):
    """A table's seed, and its family if it is dated."""

    seed: int
    family: str | None = None


class Result(NamedTuple):
    """The figures of one table, and those of `RULES` that it breaks."""

    seed: int
    traits: str
    failures: list[str]
    figures: str
    loss_ratio: float = np.nan
    reported_ratio: float = np.nan
    coverage: float = np.nan
    seconds: float = np.nan


def row_losses(task: str, y: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return each row's loss on the scale of `cv_loss_`.

    `y` has shape (n_rows,). So has `predictions`, or (n_rows, n_classes) for probabilities.
    """
    if task == "regression":
        return (y - predictions) ** 2
    if task == "counts":
        return 2 * special.kl_div(y, np.maximum(predictions, 1e-15))
    return -np.log(np.maximum(predictions[np.arange(len(y)), y], 1e-15))


def measure_test_loss(table: GeneratedTable | DatedTable, predictions: np.ndarray) -> float:
    """Return the RMSE, mean Poisson deviance or log loss of `predictions` for the test rows."""
    losses = row_losses(table.task, table.test.y, predictions)
    mean = np.average(losses, weights=table.test.weights)
    return float(np.sqrt(mean) if table.task == "regression" else mean)


def measure_constant(table: GeneratedTable) -> float:
    """Return the test loss of the training rows' mean, or of their shares of the classes."""
    _, y, weights = table.train
    constant = np.average(np.eye(y.max() + 1)[y] if table.task == "classes" else y, 0, weights)
    return measure_test_loss(table, np.repeat([constant], len(table.test.y), axis=0))


def measure_peers(table: GeneratedTable) -> dict[str, float]:
    """Return the test losses of LightGBM's and CatBoost's defaults, on one thread."""
    # The tests import this module, and have neither library.
    import catboost
    import lightgbm

    _, y, weights = table.train
    X, test_X = expand_dates(table.train.X), expand_dates(table.test.X)
    categories = list(X.select_dtypes(exclude="number"))
    coded = dict.fromkeys(categories, "category")
    filled = dict.fromkeys(categories, "missing")  # CatBoost refuses a missing level.
    light = {"n_jobs": 1, "verbose": -1}
    cat = {"thread_count": 1, "verbose": 0, "allow_writing_files": False}
    if table.task == "classes":
        models = lightgbm.LGBMClassifier(**light), catboost.CatBoostClassifier(**cat)
    else:
        if table.task == "counts":
            light["objective"], cat["loss_function"] = "poisson", "Poisson"
        models = lightgbm.LGBMRegressor(**light), catboost.CatBoostRegressor(**cat)
    models[0].fit(X.astype(coded), y, sample_weight=weights)
    losses = {"LightGBM": _measure_model(table, models[0], test_X.astype(coded))}
    try:
        models[1].fit(X.fillna(filled), y, cat_features=categories, sample_weight=weights)
    except catboost.CatBoostError:  # Its Poisson fit can diverge.
        return {**losses, "CatBoost": np.inf}
    return {**losses, "CatBoost": _measure_model(table, models[1], test_X.fillna(filled))}


def _predict(task: str, model: Any, X: pd.DataFrame) -> np.ndarray:
    return model.predict_proba(X) if task == "classes" else model.predict(X)


def _measure_model(table: GeneratedTable, model: Any, X: pd.DataFrame) -> float:
    loss = measure_test_loss(table, _predict(table.task, model, X))
    return loss if np.isfinite(loss) else np.inf


class LossSample(NamedTuple):
    """The weighted mean of some rows' losses, and what its standard error is made from."""

    mean: float
    relative_variance: float
    effective_rows: float


def summarise_losses(
    losses: np.ndarray, weights: np.ndarray | None, originals: np.ndarray | None = None
) -> LossSample:
    """Summarise `losses`. All arrays have shape (n_rows,), and equal `originals` mark copies."""
    weights = np.ones(len(losses)) if weights is None else weights
    mean = np.average(losses, weights=weights)
    variance = np.average((losses - mean) ** 2, weights=weights)
    merged = weights if originals is None else np.bincount(originals, weights)
    return LossSample(mean, variance / mean**2, merged.sum() ** 2 / np.sum(merged**2))


def bound_reported_ratio(held_out: LossSample, test: LossSample) -> tuple[float, float]:
    """Return the lowest and highest ratio of reported to test loss that chance explains."""

    def quantile(level: float, relative_variance: float) -> float:
        shapes = np.array([held_out.effective_rows, test.effective_rows])
        return stats.f.ppf(level, *(2 * shapes / max(relative_variance, 1e-12)))

    larger = max(held_out.relative_variance, test.relative_variance)
    low = quantile(FALSE_ALARMS / 2, test.relative_variance)
    return low, quantile(1 - FALSE_ALARMS / 2, larger)


def bound_coverage(held_out: LossSample, test: LossSample) -> float:
    """Return the lowest share of covered test rows that chance explains."""
    n_rows = 1 / (1 / min(held_out.effective_rows, _CALIBRATION_ROWS) + 1 / test.effective_rows)
    return stats.beta.ppf(FALSE_ALARMS, COVERAGE * (n_rows + 1), (1 - COVERAGE) * (n_rows + 1))


def fit_default(table: GeneratedTable) -> Any:
    """Return the default model, fitted on one thread."""
    # A run that only fills the cache has no need to load the library.
    from stagewise import GradientBoostingClassifier, GradientBoostingRegressor

    if table.task == "classes":
        return GradientBoostingClassifier(n_jobs=1).fit(*table.train)
    loss = "poisson" if table.task == "counts" else "squared_error"
    return GradientBoostingRegressor(loss=loss, n_jobs=1).fit(*table.train)


def _summarise_held_out(
    table: GeneratedTable, model: Any, max_weight: float = np.inf
) -> LossSample:
    predictions, (_, y, weights) = model.oof_prediction_, table.train
    # The folds of a large table do not hold out every row.
    rows = ~np.isnan(predictions.reshape(len(y), -1)[:, 0]) & ~table.corrupted
    losses = row_losses(table.task, y[rows], predictions[rows])
    weights = None if weights is None else np.minimum(weights[rows], max_weight)
    return summarise_losses(losses, weights, table.originals[rows])


def measure_coverage(model: Any, rows: Rows) -> float:
    """Return the share of the targets that the model's intervals or sets hold."""
    X, y, weights = rows
    if hasattr(model, "classes_"):
        covered = model.predict_set(X, COVERAGE)[np.arange(len(y)), y]
    else:
        low, high = model.predict_interval(X, COVERAGE).T
        covered = (low <= y) & (y <= high)
    return float(np.average(covered, weights=weights))


def _read_reported_loss(model: Any) -> float:
    future = model.future_loss_
    return model.cv_loss_[model.best_iteration_ - 1] if future is None else future


def check_table(table: GeneratedTable, peers: dict[str, float], is_dated: bool = False) -> Result:
    """Fit the default model and apply the rules. `peers` has test losses by name, or is empty."""
    start = time.process_time()
    model = fit_default(table)
    seconds = time.process_time() - start
    predictions = _predict(table.task, model, table.test.X)
    loss = measure_test_loss(table, predictions)
    others = {**peers, "constant": measure_constant(table)}
    loss_ratio = loss / min(others.values())

    held_out = _summarise_held_out(table, model)
    test = summarise_losses(row_losses(table.task, table.test.y, predictions), table.test.weights)
    reported = held_out.mean if table.corrupted.any() else _read_reported_loss(model)
    reported_ratio, (low, high) = reported / test.mean, bound_reported_ratio(held_out, test)
    max_weight = np.inf if table.test.weights is None else table.test.weights.max()
    least = bound_coverage(_summarise_held_out(table, model, max_weight), test)
    coverage = measure_coverage(model, table.test)
    if is_dated:
        factor = DATED_LOSS_FACTOR ** (2 if table.task == "regression" else 1)
        low, high, least = low / factor, high * factor, least - DATED_COVERAGE_MARGIN

    # Each rule says when it holds, so that a NaN breaks it.
    holds = {
        "accuracy": loss_ratio <= LOSS_RATIO,
        "reported too low": reported_ratio >= low,
        "reported too high": reported_ratio <= high,
        "coverage": coverage >= least,
    }
    figures = (
        f"loss {loss_ratio:.3f} x best ({_list_losses({'stagewise': loss, **others})}); "
        f"reported {reported_ratio:.3f} x test ({low:.3f} to {high:.3f}); "
        f"covers {coverage:.3f} (at least {least:.3f})"
    )
    failures = [rule for rule, is_met in holds.items() if not is_met]
    measures = loss_ratio, reported_ratio, coverage, seconds
    return Result(table.seed, table.traits, failures, figures, *measures)


def _list_losses(losses: dict[str, float]) -> str:
    return ", ".join(f"{name} {loss:.4g}" for name, loss in losses.items())


def make_table(key: TableKey) -> GeneratedTable:
    """Return a generated table, or a dated one in the same form."""
    if key.family is None:
        return generate_table(key.seed)
    dated = generate_dated_table(key.family, key.seed)
    traits = f"{dated.traits}, noise floor {measure_test_loss(dated, dated.expected):.4g}"
    n_rows = len(dated.train.y)
    originals, corrupted = np.arange(n_rows), np.zeros(n_rows, bool)
    return GeneratedTable(
        key.seed, dated.task, dated.train, dated.test, originals, corrupted, traits
    )


def load_peers(table: GeneratedTable, family: str | None, cache: Path | None) -> dict[str, float]:
    """Return the peers' test losses from the file `cache`, or compute them and append them."""
    source = Path((dated_tables if family else generated_tables).__file__).read_bytes()
    key = {"seed": table.seed, "generator": hashlib.sha256(source).hexdigest()[:12]}
    if family:
        key["family"] = family
    if cache is not None and cache.exists():
        # What follows the last newline is a record that another process is still writing.
        for record in map(json.loads, cache.read_text().split("\n")[:-1]):
            if key.items() <= record.items():
                return record["losses"]
    start = time.process_time()
    losses = measure_peers(table)
    if cache is not None:
        record = {**key, "losses": losses, "seconds": round(time.process_time() - start, 1)}
        with cache.open("a") as file:
            file.write(json.dumps(record) + "\n")
    return losses


def _run_table(options: argparse.Namespace, key: TableKey) -> Result:
    table = make_table(key)
    peers = {} if options.no_peers else load_peers(table, key.family, options.cache)
    if options.peers_only:
        return Result(key.seed, table.traits, [], _list_losses(peers))
    try:
        return check_table(table, peers, is_dated=key.family is not None)
    except Exception as error:  # noqa: BLE001  One table's error must not end a long run.
        return Result(key.seed, table.traits, ["error"], repr(error))


def _run_tables(options: argparse.Namespace, keys: list[TableKey]) -> Iterator[Result]:
    if options.workers == 1:
        yield from map(partial(_run_table, options), keys)
        return
    # New processes read these as they load their numerical libraries.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", POLARS_MAX_THREADS="1")
    with multiprocessing.get_context("spawn").Pool(options.workers) as pool:
        yield from pool.imap_unordered(partial(_run_table, options), keys)


def _list_keys(options: argparse.Namespace) -> list[TableKey]:
    seeds = options.seeds or range(options.first_seed, options.first_seed + options.tables)
    if options.dated is None:
        return [TableKey(seed) for seed in seeds if count_rows(seed) <= options.max_rows]
    keys = [TableKey(seed, family) for seed in seeds for family in options.dated or FAMILIES]
    return [key for key in keys if len(make_table(key).train.y) <= options.max_rows]


def write_summary(results: list[Result]) -> str:
    """Return Markdown that counts the failures of each rule, and lists every failing table."""
    failing = sorted(result for result in results if result.failures)
    lines = [f"{len(failing)} of {len(results)} tables fail ({len(failing) / len(results):.1%})."]
    lines += ["", "| Rule | Tables that fail |", "|---|---|"]
    lines += [f"| {rule} | {sum(rule in r.failures for r in results)} |" for rule in RULES]
    lines += ["", "| Figure | Lowest | 5% | Median | 95% | Highest |", "|---|---|---|---|---|---|"]
    for name, values in {
        "Test loss over the best other": [result.loss_ratio for result in results],
        "Reported loss over test loss": [result.reported_ratio for result in results],
        "Coverage": [result.coverage for result in results],
        "CPU seconds to fit": [result.seconds for result in results],
    }.items():
        cells = [f"{value:.3f}" for value in np.nanpercentile(values, [0, 5, 50, 95, 100])]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    if failing:
        lines += ["", "| Seed | Fails | Traits | Figures |", "|---|---|---|---|"]
        lines += [
            f"| {r.seed} | {', '.join(r.failures)} | {r.traits} | {r.figures} |" for r in failing
        ]
    return "\n".join(lines)


def main() -> None:
    """Print a line for each table as it ends, and then the summary."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--tables", type=int, default=300, help="how many seeds in a row to run")
    parser.add_argument("--seeds", type=int, nargs="+", help="run these seeds instead")
    parser.add_argument("--dated", nargs="*", choices=FAMILIES, help="run these families, or all")
    parser.add_argument("--max-rows", type=int, default=np.inf, help="skip larger tables")
    parser.add_argument("--workers", type=int, default=1, help="processes, of one thread each")
    parser.add_argument("--cache", type=Path, help="a file that keeps the peers' losses")
    parser.add_argument("--summary", type=Path, help="also write the summary to this file")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--peers-only", action="store_true", help="only fill the cache")
    mode.add_argument("--no-peers", action="store_true", help="compare with the constant only")
    options = parser.parse_args()
    results = []
    for result in _run_tables(options, _list_keys(options)):
        status = f"FAIL ({', '.join(result.failures)})" if result.failures else "ok"
        print(result.seed, status, result.figures, "|", result.traits, flush=True)
        results.append(result)
    if results and not options.peers_only:
        summary = write_summary(results)
        print(f"\n{summary}")
        if options.summary:
            options.summary.write_text(summary + "\n")


if __name__ == "__main__":
    main()
