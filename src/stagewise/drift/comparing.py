"""The report of `drift`: how far each column and the prediction are from the training rows'."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from scipy.special import chdtri

from stagewise.data.columns import NUMBER, Column
from stagewise.data.source import listed
from stagewise.data.text.column import TextColumn
from stagewise.data.values import Level
from stagewise.drift.counting import Counts
from stagewise.evaluation.printing import Report, Section, count_rows
from stagewise.inspection.bands import name_band, spell_bound
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel, name_outputs
from stagewise.model.training_summary import MISSING, OUTSIDE, Histograms

MODERATE, LARGE = 0.1, 0.25
"""The customary bounds of the population stability index."""
_CHANCE, _MOST_PRINTED = 0.001, 30
_HEADER = "", "PSI", "Shift", "Missing", "Unseen", "Out of range"


@dataclass(frozen=True)
class Shift:
    """How one column, or one output's raw score, differs from the training rows'."""

    psi: float
    """The population stability index over the `bands`."""
    chance_psi: float
    """What so many rows would pass once in a thousand times, were nothing changed."""
    missing: float
    unseen: float
    out_of_range: float
    training_missing: float
    training_unseen: float
    training_out_of_range: float
    bands: list[str] = field(repr=False)
    shares: list[float] = field(repr=False)
    training_shares: list[float] = field(repr=False)

    @property
    def size(self) -> str:
        """One of "small", "moderate" and "large", or "unclear" if chance could explain it."""
        if self.psi < MODERATE:
            return "small"
        if self.psi <= self.chance_psi:
            return "unclear"
        return "moderate" if self.psi < LARGE else "large"

    @property
    def has_drifted(self) -> bool:
        return self.size in ("moderate", "large")


@dataclass(frozen=True, repr=False)
class Drift(Report):
    """How some rows differ from those that a model was trained on."""

    n_rows: int
    n_training_rows: int
    columns: dict[Hashable, Shift]
    """By name, from the highest index to the lowest."""
    by_output: dict[Hashable, Shift]
    """Of the raw score of each class, target or quantile, or of the one "prediction"."""
    time_column: Hashable | None
    """The column that dates the rows, which later rows always move."""
    notes: list[str]

    @property
    def prediction(self) -> Shift:
        """That of the raw score, or of several the one with the highest index."""
        return next(iter(self.by_output.values()))

    @property
    def psi(self) -> dict[Hashable, float]:
        """Each column's population stability index, highest first."""
        return {name: one.psi for name, one in self.columns.items()}

    @property
    def drifted(self) -> list[Hashable]:
        """The columns whose shift is moderate or large, other than the `time_column`."""
        shifted = (name for name, one in self.columns.items() if one.has_drifted)
        return [name for name in shifted if name != self.time_column]

    def sections(self) -> list[Section]:
        """Return the tables of the prediction and of the columns that moved most."""
        rows = count_rows(self.n_rows, False)
        title = f"Drift of {rows} from {self.n_training_rows:,} training rows"
        verdict = f"Drifted: {listed(self.drifted)}." if self.drifted else "No column has drifted."
        key = (
            f"PSI is the population stability index: from {MODERATE} a shift is moderate, and from "
            f"{LARGE} large, unless the rows are too few to tell. Training shares are in brackets."
        )
        return [
            _tabulate(title, self.by_output, None, []),
            _tabulate("By column", self.columns, self.time_column, [verdict, key, *self.notes]),
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the numbers by name, as plain Python values."""

        def plain(shift: Shift) -> dict[str, Any]:
            return asdict(shift) | {"size": shift.size}

        return {
            "n_rows": self.n_rows,
            "n_training_rows": self.n_training_rows,
            "drifted": self.drifted,
            "prediction": plain(self.prediction),
            "by_output": {name: plain(one) for name, one in self.by_output.items()},
            "columns": {name: plain(one) for name, one in self.columns.items()},
        }


def compare(model: FittedModel, counts: Counts) -> Drift:
    """Return the report on rows that have these `counts` in the bands of a `model`'s summary."""
    summary, schema, columns = model.training, model.schema, {}
    assert summary is not None
    for place, at in enumerate(summary.positions.tolist()):
        levels, column = summary.levels.get(at), schema.column(at)
        bands = _name_bands(summary.histograms, place, column, levels)
        before, now = summary.histograms.counts[place], counts.columns[place]
        columns[schema.labels[at]] = _measure(before, now, bands, levels is not None)
    (kind, names), outputs = name_outputs(model), {}
    references = [
        one for one in (summary.scores.counts, summary.held_out_counts) if one is not None
    ]
    for place, name in enumerate(names or ["prediction"]):
        bands = _name_bands(summary.scores, place, NUMBER, None)
        # Fresh rows score as held-out ones did, and the training rows as they did themselves.
        shifts = (_measure(one[place], counts.scores[place], bands, False) for one in references)
        outputs[f"{kind} {name}".strip()] = min(shifts, key=lambda shift: shift.psi)
    time, n_rows = model.find_time_column(), int(counts.scores[0, :OUTSIDE].sum())
    time_column = None if time is None else schema.labels[time]
    notes = _list_notes(model, _rank(outputs))
    return Drift(n_rows, summary.n_rows, _rank(columns), _rank(outputs), time_column, notes)


def _rank(shifts: dict[Any, Shift]) -> dict[Hashable, Shift]:
    return dict(sorted(shifts.items(), key=lambda item: -item[1].psi))


def _list_notes(model: FittedModel, outputs: dict[Hashable, Shift]) -> list[str]:
    summary, notes = model.training, []
    assert summary is not None
    if n_left := model.schema.n_columns - len(summary.positions):
        notes.append(
            f"Not compared, as the model uses them little or not at all: {n_left:,} columns."
        )
    if summary.held_out_counts is None and any(one.has_drifted for one in outputs.values()):
        notes.append(
            "The fit had no folds, so predictions are compared with those of rows that it trained "
            "on. Overfitting alone can shift them."
        )
    return notes


def _measure(before: Array, now: Array, bands: dict[int, str], is_category: bool) -> Shift:
    """Compare two rows of counts. `bands` names their places."""
    places = [at for at in bands if before[at] or now[at]]
    n_before, n_now = int(before[:OUTSIDE].sum()), int(now[:OUTSIDE].sum())
    expected, actual = before[places] / n_before, now[places] / n_now
    # An empty band would make the index infinite, so it counts as half a row.
    floored = np.where(expected > 0, expected, np.minimum(0.5 / n_before, actual))
    found = np.where(actual > 0, actual, np.minimum(0.5 / n_now, expected))
    # The index, over 1/n + 1/m, is about chi-squared.
    chance = chdtri(max(len(places) - 1, 1), _CHANCE) * (1 / n_before + 1 / n_now)
    outside, was_outside = float(now[OUTSIDE] / n_now), float(before[OUTSIDE] / n_before)
    return Shift(
        psi=float((found - floored) @ np.log(found / floored)),
        chance_psi=float(chance),
        missing=float(now[MISSING] / n_now),
        unseen=outside * is_category,
        out_of_range=outside * (not is_category),
        training_missing=float(before[MISSING] / n_before),
        training_unseen=was_outside * is_category,
        training_out_of_range=was_outside * (not is_category),
        bands=[bands[at] for at in places],
        shares=actual.tolist(),
        training_shares=expected.tolist(),
    )


def _name_bands(
    histograms: Histograms, place: int, column: Column, levels: Sequence[Level] | None
) -> dict[int, str]:
    if levels is not None:
        return dict(enumerate([*map(str, levels), "(other)"])) | {MISSING: "(missing)"}
    edges = [edge for edge in histograms.edges[place].tolist() if not math.isnan(edge)]
    is_text, names = isinstance(column, TextColumn), []
    bounds = [None, *(spell_bound(NUMBER if is_text else column, edge) for edge in edges), None]
    for at in range(len(edges) + 1):
        follows_value = at > 1 and edges[at - 2] == edges[at - 1]
        names.append("length " * is_text + name_band(bounds[at], bounds[at + 1], follows_value))
    return dict(enumerate(names)) | {MISSING: "(missing)"}


def _tabulate(
    title: str, shifts: dict[Hashable, Shift], time_column: Hashable | None, notes: list[str]
) -> Section:
    rows: list[list[str | float]] = [
        [
            str(name),
            f"{one.psi:.3f}",
            "time" if name == time_column and one.has_drifted else one.size,
            _spell_shares(one.missing, one.training_missing),
            _spell_shares(one.unseen, one.training_unseen),
            _spell_shares(one.out_of_range, one.training_out_of_range),
        ]
        for name, one in list(shifts.items())[:_MOST_PRINTED]
    ]
    if n_more := len(shifts) - len(rows):
        notes = [f"{n_more:,} more have a lower index.", *notes]
    return Section(title, _HEADER, rows, notes)


def _spell_shares(now: float, before: float) -> str:
    return f"{now:.1%} ({before:.1%})" if now or before else "-"
