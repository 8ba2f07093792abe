"""Lays a column's grid along one axis of a picture: its places, its ticks and a histogram."""

import datetime
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import dates as untyped_dates
from matplotlib import ticker

from stagewise.data.calendar import find_zone
from stagewise.data.values import Levels, Numbers, is_missing
from stagewise.inspection.grids import Grid, ValueCounts
from stagewise.jit import Array
from stagewise.names import shorten
from stagewise.plot.text_grid import WordCounts

dates: Any = untyped_dates

MISSING = "‹missing›"
_HOUR = 3.6e9
_UNITS = {"days": 24 * _HOUR, "hours": _HOUR, "minutes": 6e7, "seconds": 1e6, "microseconds": 1.0}
_BARS = 40

Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class GridAxis:
    """A column's grid, laid along one axis."""

    title: str
    points: Array
    """The entries of the grid that are drawn, in order."""
    places: Array
    ticks: Ticks
    bars: tuple[Array, Array] | None = None
    """For numbers and times, a histogram's heights and edges. Levels state their shares."""
    has_missing: bool = False
    """Whether the last place is for missing values, and lies apart from the others."""
    skips_dates: bool = False
    """Whether the grid skips dates, whose hours and weekdays then make a line meaningless."""

    @property
    def n_joined(self) -> int:
        return len(self.places) - self.has_missing


def has_levels(counts: ValueCounts) -> bool:
    """Say whether a column is drawn as a list of levels."""
    return counts.kind == "category" or counts.distinct.dtype.kind == "b"


def level_axis(name: str, counts: ValueCounts, grid: Grid, order: Array, width: int) -> GridAxis:
    """Space levels evenly in the given order, and label each with its share of the rows."""
    are_words = isinstance(counts, WordCounts)
    total = 1.0 if are_words else counts.weights.sum() + counts.missing
    weights = dict(zip(counts.distinct.tolist(), counts.weights, strict=True))
    levels = grid.shown[order].tolist()
    labels = shorten([MISSING if is_missing(level) else level for level in levels], width)
    masses = [counts.missing if is_missing(one) else weights.get(one, 0) for one in levels]
    texts = [f"{one} ({_percent(mass / total)})" for one, mass in zip(labels, masses, strict=True)]
    n_shown = sum(level in weights for level in levels)
    title = name if n_shown == len(weights) else f"{name} ({n_shown} of {len(weights):,} levels)"
    title += " (these words alone)" * are_words
    return GridAxis(title, order, np.arange(len(order), dtype=float), list(enumerate(texts)))


def line_axis(name: str, counts: ValueCounts, grid: Grid) -> GridAxis:
    """Place finite numbers or times to scale, and any missing value beyond them."""
    if isinstance(grid.values, Levels):
        raise ValueError(f"The grid for column {name!r} must hold numbers or times.")
    column = grid.values.values if isinstance(grid.values, Numbers) else grid.values.microseconds
    values, masked = np.asarray(column), np.ma.getmaskarray(column)
    finite, gaps = np.flatnonzero(np.isfinite(values) & ~masked), np.isnan(values) | masked
    points = finite[np.argsort(values[finite], kind="stable")]
    places, ticks, bars = np.empty(0), Ticks(), (np.empty(0), np.zeros(1))
    skips_dates = False
    if len(points):
        note, convert = _choose_unit(counts.kind, values[points])
        places = convert(values[points])
        ticks, period = _choose_ticks(counts, places)
        name += f" ({note or period})" if note or period else ""
        inside = (values[points[0]] <= counts.distinct) & (counts.distinct <= values[points[-1]])
        bars = _histogram(convert(counts.distinct[inside]), counts.weights[inside], places)
        skips_dates = counts.kind == "date" and len(points) < int(inside.sum())
    if has_missing := bool(gaps.any()):
        place = places[-1] + 0.19 * (np.ptp(places) or 1.0) if len(places) else 0.0
        share = counts.missing / (counts.weights.sum() + counts.missing)
        ticks.append((place, f"{MISSING}\n({_percent(share)})"))
        points, places = np.append(points, gaps.argmax()), np.append(places, place)
    return GridAxis(name, points, places, ticks, bars, has_missing, skips_dates)


def cell_edges(places: Array) -> Array:
    """Return the edges of cells that meet midway between rising places."""
    if len(places) < 2:
        return np.concatenate([places - 0.04, places + 0.04])
    middles = places[:-1] / 2 + places[1:] / 2
    margin = np.diff(places).min() / 2
    return np.concatenate([places[:1] - margin, middles, places[-1:] + margin])


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 or not share else f"{share:.1%}".replace("0.0", "<0.1")


def _choose_unit(kind: str, values: Array) -> tuple[str, Callable[[Array], Array]]:
    """Return a note for the axis' title, and what turns values into places."""
    if kind == "date":
        epoch = dates.date2num(datetime.date(1970, 1, 1))
        return "", lambda shown: shown / _UNITS["days"] + epoch
    if kind == "time":
        return "hour of the day", lambda shown: shown / _HOUR
    low, high = values[0].item(), values[-1].item()
    if kind == "duration":
        fitting = (unit for unit, size in _UNITS.items() if max(-low, high) >= 3 * size)
        unit = next(fitting, "microseconds")
        return unit, lambda shown: shown / _UNITS[unit]
    if 0 < high - low < 1e-6 * abs(low):  # Ticks, and even floats, could not tell these apart.
        return f"above {low!r}", lambda shown: (shown.astype(object) - low).astype(np.float64)
    return "", lambda shown: shown.astype(np.float64)


def _choose_ticks(counts: ValueCounts, places: Array) -> tuple[Ticks, str]:
    """Return ticks, and what their labels leave out of a date."""
    low, high, period = places[0], places[-1], ""
    if counts.kind == "date":
        zone = find_zone(counts.zone or "UTC")
        calendar = dates.AutoDateLocator(zone, minticks=3, maxticks=7)
        ends = dates.num2date([low, max(high, low + 1e-4)], zone)
        found = [at for at in calendar.tick_values(*ends) if low <= at <= high] or [low]
        speller = dates.ConciseDateFormatter(calendar, zone)
        labels, period = speller.format_ticks(found), speller.get_offset()
    else:
        whole = bool((places == np.rint(places)).all())
        most_ticks = 7 if 0.01 < high - low < 1e4 else 5
        locator = ticker.MaxNLocator(most_ticks, steps=[1, 2, 5, 10], integer=whole)
        found = [at for at in locator.tick_values(low, high) if low <= at <= high]
        found = found if low < high else [low]
        style = ",.10g" if max(-low, high) >= 1e4 else ".10g"
        labels = [format(at + 0.0, style).replace("-", "−") for at in found]
    return list(zip(found, labels, strict=True)), period


def _histogram(values: Array, weights: Array, places: Array) -> tuple[Array, Array]:
    if len(values) <= _BARS and np.array_equal(values, places):
        edges = cell_edges(places)
        if np.allclose(np.diff(edges), edges[1] - edges[0], atol=0):
            return weights, edges
    low, high = (places[0], places[-1]) if len(places) > 1 else cell_edges(places)
    if (values == np.rint(values)).all() and 1 <= high - low < 1e9:
        step = np.ceil((high - low + 1) / _BARS)  # Equal numbers of integers, or bars would comb.
        return np.histogram(values, np.arange(low - 0.5, high + step, step), weights=weights)
    return np.histogram(values, _BARS, (low, high), weights=weights)
