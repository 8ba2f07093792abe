"""Dated tables, tested on their last quarter in time. Each is a pure function of family and seed.

Every table has the time column `date` and the numbers `x0` to `x2`, of which `x2` is useless. One
with several series also has `series`, and `kind`, which explains part of a series' level. The
peers' cached losses are keyed by a digest of this file, so any edit makes them be computed again.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from generated_tables import Rows
from numpy.random import Generator
from scipy import signal, special, stats
from suite import mark_latest_quarter

_MOST_ROWS = 30_000
# Each spacing's pandas frequency, and its shortest and longest period in days.
_SPACINGS = {
    "hourly": ("h", 45, 300),
    "daily": ("D", 500, 2200),
    "working days": ("B", 700, 2200),
    "weekly": ("W", 1400, 3650),
    "monthly": ("MS", 3650, 7300),
    "irregular": (None, 400, 2200),
}


class DatedTable(NamedTuple):
    """A task ("regression", "counts" or "classes"), its rows, and a line that lists its traits.

    `expected` has the true means of the test targets, or their probabilities of shape (n_rows, 2).
    Its loss is the noise floor, which no model reaches where levels wander or series are new.
    """

    task: str
    train: Rows
    test: Rows
    expected: np.ndarray
    traits: str


class _Layout(NamedTuple):
    """The inputs, with each row's series code and its time as a share of the whole period."""

    X: pd.DataFrame
    series: np.ndarray
    elapsed: np.ndarray


def _draw_size(random: Generator) -> float:
    """Return the size of an effect, in standard deviations of the noise."""
    return random.choice([-1, 1]) * random.uniform(1, 3)


def _no_effect(random: Generator, layout: _Layout) -> np.ndarray:
    return np.zeros(len(layout.X))


def _trend(random: Generator, layout: _Layout) -> np.ndarray:
    return _draw_size(random) * stats.zscore(layout.elapsed)


def _trend_by_series(random: Generator, layout: _Layout) -> np.ndarray:
    slopes = random.normal(size=layout.series.max() + 1)
    return slopes[layout.series] * _trend(random, layout)


def _levelling_trend(random: Generator, layout: _Layout) -> np.ndarray:
    return _draw_size(random) * stats.zscore(np.tanh(layout.elapsed / random.uniform(0.2, 0.5)))


def _weekly_season(random: Generator, layout: _Layout) -> np.ndarray:
    return _draw_size(random) * stats.zscore(random.normal(size=7)[layout.X.date.dt.day_of_week])


def _monthly_season(random: Generator, layout: _Layout) -> np.ndarray:
    day = layout.X.date.dt.day.to_numpy()
    return _draw_size(random) * stats.zscore(np.exp(-((day - random.integers(1, 29)) % 31) / 3))


def _yearly_season(random: Generator, layout: _Layout) -> np.ndarray:
    day = layout.X.date.dt.day_of_year.to_numpy()
    holiday = np.abs(day - random.integers(10, 355)) <= 5
    wave = np.sin(2 * np.pi * (day / 365.25 + random.random()))
    return _draw_size(random) * stats.zscore(wave + 2 * holiday)


def _wander(random: Generator, elapsed: np.ndarray, paths: np.ndarray) -> np.ndarray:
    """Return AR(1) levels of variance 1. Rows with one code in `paths` share a process."""
    n_steps = 2000
    correlation = np.exp(-1 / (n_steps * stats.loguniform.rvs(0.02, 0.5, random_state=random)))
    shocks = random.normal(size=(paths.max() + 1, n_steps + 1))
    shocks[:, 1:] *= np.sqrt(1 - correlation**2)
    levels = signal.lfilter([1], [1, -correlation], shocks)
    return levels[paths, np.round(elapsed * n_steps).astype(int)]


def _wandering_level(random: Generator, layout: _Layout) -> np.ndarray:
    return _draw_size(random) * _wander(random, layout.elapsed, np.zeros_like(layout.series))


def _wandering_by_series(random: Generator, layout: _Layout) -> np.ndarray:
    return _draw_size(random) * _wander(random, layout.elapsed, layout.series)


def _regime_change(random: Generator, layout: _Layout) -> np.ndarray:
    # The change is in the training period, since no model could foresee a later one.
    is_after = layout.elapsed > random.uniform(0.3, 0.65)
    return is_after * (_draw_size(random) + _draw_size(random) * layout.X.x0.to_numpy())


def _date_difference(random: Generator, layout: _Layout) -> np.ndarray:
    """Add the column `ordered`, and return an effect of the days from it to `date`."""
    days = np.ceil(random.exponential(random.uniform(5, 60), len(layout.X)))
    layout.X["ordered"] = layout.X.date - pd.to_timedelta(days, unit="D")
    return _draw_size(random) * stats.zscore(np.log(days))


class _Family(NamedTuple):
    effect: Callable[[Generator, _Layout], np.ndarray]
    target: str = "additive"
    spacings: tuple[str, ...] = tuple(_SPACINGS)
    fewest_days: int = 0
    needs_series: bool = False
    starts_late: bool = False


_EVERY_DAY = ("daily", "working days", "irregular")
FAMILIES = {
    "additive_trend": _Family(_trend),
    "multiplicative_trend": _Family(_trend, "multiplicative"),
    "trend_by_series": _Family(_trend_by_series, needs_series=True),
    "levelling_trend": _Family(_levelling_trend),
    "weekly_season": _Family(_weekly_season, spacings=("hourly", *_EVERY_DAY)),
    "monthly_season": _Family(_monthly_season, spacings=_EVERY_DAY),
    "yearly_season": _Family(_yearly_season, spacings=("weekly", *_EVERY_DAY), fewest_days=1460),
    "wandering_level": _Family(_wandering_level),
    "wandering_by_series": _Family(_wandering_by_series, needs_series=True),
    "regime_change": _Family(_regime_change),
    "new_series": _Family(_no_effect, needs_series=True, starts_late=True),
    "date_difference": _Family(_date_difference),
    "drifting_classes": _Family(_trend, "classes"),
    "counts_with_trend": _Family(_trend, "counts"),
    "meaningless_dates": _Family(_no_effect),
}


def generate_dated_table(family: str, seed: int) -> DatedTable:
    """Return the table `seed` of one of `FAMILIES`."""
    # Seeding by name leaves a family's tables as they are when another is added.
    random, rules = np.random.default_rng([seed, zlib.crc32(family.encode())]), FAMILIES[family]
    traits = [family]
    layout = _draw_layout(random, rules, traits)
    X, series, _ = layout
    scores = X.x0.to_numpy() + np.sin(2 * X.x1.to_numpy()) + rules.effect(random, layout)
    if series.any():
        kinds = series % 3
        X["series"], X["kind"] = (np.char.add("s", series.astype(str)), np.array([*"abc"])[kinds])
        scores += random.normal(size=3)[kinds] + random.normal(size=series.max() + 1)[series]
    task, y, expected = _draw_target(random, rules.target, scores)

    order = _draw_order(random, layout, traits)
    is_test = mark_latest_quarter(X.date)[order]
    train, test, drawn = order[~is_test], order[is_test], Rows(X, y, None)
    description = ", ".join([*traits, f"{len(train):,} rows"])
    return DatedTable(task, drawn.take(train), drawn.take(test), expected[test], description)


def _draw_layout(random: Generator, rules: _Family, traits: list[str]) -> _Layout:
    """Return rows in time order."""
    spacing = str(random.choice(rules.spacings))
    frequency, shortest, longest = _SPACINGS[spacing]
    start = pd.Timestamp("2005-01-01") + pd.Timedelta(days=random.integers(2000))
    period = pd.Timedelta(days=random.integers(max(shortest, rules.fewest_days), longest))
    n_rows = round(stats.loguniform.rvs(600, _MOST_ROWS, random_state=random))
    has_series = rules.needs_series or random.random() < 0.6
    if frequency is None:
        dates = (start + pd.Series(np.sort(random.random(n_rows))) * period).dt.floor("min")
        series = random.integers(random.integers(4, 60) if has_series else 1, size=n_rows)
    else:
        steps = pd.Series(pd.date_range(start, start + period, freq=frequency))
        n_series = max(4, n_rows // len(steps)) if has_series else 1
        dates, series = steps.repeat(n_series), np.tile(np.arange(n_series), len(steps))
    traits += [spacing, f"{period.days:,} days", f"{series.max() + 1} series"]
    elapsed = ((dates - start) / period).to_numpy()
    first = np.zeros(series.max() + 1)
    if rules.starts_late:
        first[1::2] = random.uniform(0.5, 0.95, len(first) // 2)
    kept = elapsed >= first[series]
    X = pd.DataFrame(random.normal(size=(kept.sum(), 3))).add_prefix("x")
    X.insert(0, "date", dates.to_numpy()[kept])
    return _Layout(X, series[kept], elapsed[kept])


def _draw_target(
    random: Generator, kind: str, scores: np.ndarray
) -> tuple[str, np.ndarray, np.ndarray]:
    """Return the task, the targets, and their means or probabilities."""
    if kind == "classes":
        chances = special.expit(0.5 * (scores - scores.mean()))
        return kind, random.binomial(1, chances), np.column_stack([1 - chances, chances])
    if kind == "additive":
        means = random.choice([0, 50]) + scores
        return "regression", random.normal(means), means
    means = stats.loguniform.rvs(1, 50, random_state=random) * np.exp(0.15 * scores)
    if kind == "counts":
        return kind, random.poisson(means).astype(float), means
    return "regression", random.normal(means, 0.15 * means), means


def _draw_order(random: Generator, layout: _Layout, traits: list[str]) -> np.ndarray:
    rows = np.arange(len(layout.X))
    orders = {
        "oldest first": rows,
        "newest first": rows[::-1],
        "sorted by series": np.argsort(layout.series, kind="stable"),
        "shuffled": random.permutation(rows),
    }
    name = str(random.choice(list(orders)))
    traits.append(name)
    return orders[name]
