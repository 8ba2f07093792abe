"""An additive model as a table of points or relativities, by band and level."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stagewise.data.calendar import DAY, MINUTE, calendar_parts
from stagewise.data.columns import Column, DateColumn, NumberColumn
from stagewise.evaluation.printing import Report, Section
from stagewise.explain.additive import Term, split_into_terms
from stagewise.explain.baseline import expected_values
from stagewise.inspection.bands import name_band, name_exact_band
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel, name_outputs

if TYPE_CHECKING:
    import polars as pl

_STEP, _LONGEST_CHECKED = 15 * MINUTE, 366 * DAY
_LINE_TYPES: dict[str, Any] = dict.fromkeys(["column", "part", "kind", "band"], str)
_LINE_TYPES |= {"lower": float, "upper": float}


class Line(NamedTuple):
    """A band or level of one term, and what it adds to each output's raw score."""

    column: str | None
    part: str | None
    kind: str
    band: str
    lower: float | None
    upper: float | None
    points: Array


@dataclass(frozen=True, repr=False)
class Scorecard(Report):
    """A base, and for each column a table of which one line applies to any row."""

    _model: FittedModel
    _lines: list[Line]
    """The first is the base."""
    _relativities: Array | None
    """With a log link, the factor of each line and output."""

    def to_frame(self) -> "pl.DataFrame":
        """Return the table as a Polars frame, at full precision."""
        import polars as pl

        kind, names = name_outputs(self._model)
        bands = pl.DataFrame([line[:-1] for line in self._lines], _LINE_TYPES, orient="row")
        frame = pl.concat([bands] * self._model.forest.n_outputs)
        frame = frame.with_columns(points=self._points.T.ravel())
        if self._relativities is not None:
            frame = frame.with_columns(relativity=self._relativities.T.ravel())
        if names:
            outputs = np.arange(len(names)).repeat(len(bands))
            frame.insert_column(0, pl.Series(kind, names, strict=False).gather(outputs))
        return frame

    def to_dict(self) -> dict[str, Any]:
        """Return the columns of `to_frame` by name, as lists."""
        return self.to_frame().to_dict(as_series=False)

    def sections(self) -> list[Section]:
        """Return the base, and then a table for each column or calendar part."""
        is_sum, (kind, names) = self._relativities is None, name_outputs(self._model)
        numbers = self._points if self._relativities is None else self._relativities
        header = [
            "",
            *([f"{kind} {one}" for one in names] or ["Points" if is_sum else "Relativity"]),
        ]
        sections, pairs = [], zip(self._lines, numbers.tolist(), strict=True)
        for (column, part), group in itertools.groupby(pairs, lambda pair: pair[0][:2]):
            rows = [[line.band, *(f"{one:.6g}" for one in values)] for line, values in group]
            if column is None:
                sections.append(Section("Scorecard", header, rows, [self._describe()]))
            else:
                sections.append(Section(f"{column} ({part})" if part else column, header, rows))
        return sections

    @property
    def _points(self) -> Array:
        return np.array([line.points for line in self._lines])

    def _describe(self) -> str:
        model = self._model
        if self._relativities is not None:
            factors = ["the base"] + ["the exposure"] * model.needs_exposure
            factors += ["exp(offset)"] * model.needs_offset
            return (
                f"The prediction is the product of {', '.join(factors)} and one line of each table."
            )
        subject = "The raw score"
        if model.classes is not None and model.forest.n_outputs == 1:
            measure = "log-odds" if model.settings["loss"] == "log_loss" else "raw score"
            subject = f"The {measure} of class {model.classes.tolist()[-1]!r}"
        offset = ", the offset" * model.needs_offset
        return f"{subject} is the sum of the base{offset} and one line of each table."


def make_scorecard(
    model: FittedModel, n_rounds: int, predict_from_log: Callable[[Array], Array] | None
) -> Scorecard:
    """Tabulate the first rounds. `predict_from_log` is given where the link is a logarithm."""
    base = expected_values(model, n_rounds)
    lines = [Line(None, None, "base", "Base", None, None, base)]
    for term in split_into_terms(model, n_rounds):
        lines += _list_lines(model, term)
    relativities = None
    if predict_from_log is not None:
        relativities = np.exp([line.points for line in lines])
        relativities[0] = predict_from_log(base[:, np.newaxis]).ravel()  # It has any constant.
    return Scorecard(model, lines, relativities)


def _list_lines(model: FittedModel, term: Term) -> Iterator[Line]:
    name, column = str(model.schema.labels[term.position]), model.schema.column(term.position)
    part = " & ".join(column.parts[at] or "date" for at in term.parts) if any(term.parts) else None
    if not term.parts:
        for level, points in zip(column.levels, term.points, strict=False):
            yield Line(name, part, "level", str(level), None, None, points)
        yield Line(name, part, "unseen", "(unseen)", None, None, term.points[-1])
    for bands, points in _merge_bands(term.edges, term.points) if term.parts else ():
        if not isinstance(column, DateColumn) or _may_occur(column, term.parts, bands):
            texts = [_name(column, at, *ends) for at, ends in zip(term.parts, bands, strict=True)]
            lower, upper = map(float, bands[0]) if len(bands) == 1 else (None, None)
            yield Line(name, part, "band", " & ".join(texts), lower, upper, points)
    yield Line(name, part, "missing", "(missing)", None, None, term.missing)


def _may_occur(column: DateColumn, parts: tuple[int, ...], bands: list[Any]) -> bool:
    """Rule out such cells as a week of May whose month is March."""
    (start, end), *others = bands
    if parts[0] or not others or end - start > _LONGEST_CHECKED:
        return True
    times = np.append(np.arange(start, end, _STEP), end - 1)
    for part, (lower, upper) in zip(parts[1:], others, strict=True):
        if column.parts[part] != "minute of day":  # The steps are too long to show those.
            [values] = calendar_parts(times, column.zone, [column.parts[part]])
            times = times[(values >= lower) & (values < upper)]
    return bool(len(times))


def _merge_bands(edges: list[Array], points: Array) -> Iterator[tuple[list[Any], Array]]:
    """Yield each cell's bounds on every axis, and its points. Equal neighbours are one cell."""
    if not edges:
        yield [], points
        return
    changes = np.flatnonzero((points[1:] != points[:-1]).any(axis=tuple(range(1, points.ndim))))
    bounds = itertools.pairwise([-math.inf, *edges[0][changes].tolist(), math.inf])
    for first, ends in zip([0, *changes + 1], bounds, strict=True):
        for others, cell in _merge_bands(edges[1:], points[first]):
            yield [ends, *others], cell


def _name(column: Column, part: int, lower: float, upper: float) -> str:
    if isinstance(column, NumberColumn):
        return name_exact_band(lower, upper)
    upper = lower if part and upper == lower + 1 else upper
    low, high = (
        None if math.isinf(at) else column.format_threshold(part, at) for at in (lower, upper)
    )
    return name_band(low, high)
