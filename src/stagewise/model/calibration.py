"""What a model keeps of its errors on held-out rows, for prediction intervals and sets."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stagewise.data.columns import CategoryColumn, TargetEncodedColumn
from stagewise.data.schema import Schema
from stagewise.jit import Array
from stagewise.model.forest import Forest
from stagewise.model.predict.predictor import Predictor

N_PREDICTION_FEATURES = 3
"""The difficulty model's features of a prediction: its value, quantile range and offset."""
_LONGEST_HORIZON = 1e12
LEAST_WEIGHT = 1e-150
"""Its square is still above zero."""


@dataclass(frozen=True, eq=False)
class Scores:
    """The conformity scores of some held-out rows, ascending."""

    values: Array
    weights: Array | None
    """From `LEAST_WEIGHT` to one, or `None` where all are equal."""
    classes: Array | None = None
    """The position of each row's class, if it has just one. Files of format 3 lack them."""

    def of_class(self, position: int) -> "Scores":
        """Return those of one class, which may be none."""
        rows = np.flatnonzero(self.classes == position)
        weights = None if self.weights is None or not len(rows) else self.weights[rows]
        return Scores(self.values[rows], None if weights is None else weights / weights.max())


@dataclass(frozen=True, eq=False)
class DifficultyModel:
    """A small forest that predicts the log of the size of a row's error.

    Normalised conformal prediction divides each error by that size.
    """

    inputs: Array
    """The inputs of `plain_schema` that it sees. The prediction's features follow them."""
    level_effects: dict[int, Array]
    """For some places in `inputs` that hold a level's position, what the trees see of each."""
    forest: Forest

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.forest)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "predictor"}


@dataclass(frozen=True, eq=False)
class Errors:
    """One target's held-out errors, each divided by the size that was expected of it."""

    power: float
    """The power of the prediction that the expected size is proportional to."""
    difficulty: DifficultyModel | None
    """What multiplies that, if anything was found to."""
    floor: float
    ceiling: float
    """Limits at which targets pile up, or infinities. A row at one has an infinite score."""
    is_nonnegative: bool
    edges: Array
    """The predictions at which each band after the first begins."""
    bands: tuple[Scores, ...]


Calibration = Scores | tuple[Errors, ...]
"""A classifier's scores, or a regressor's errors for each target."""


@dataclass(frozen=True, eq=False)
class Future:
    """What a model knows of rows that come after its training period."""

    column: int
    """The position of the time column."""
    start: float
    end: float
    """The first and last training time. Dates are in microseconds."""
    loss: float | None = None
    """The mean loss of forward folds."""
    growth: float = 0.0
    """How many times its first value an error's variance gains in one training period."""
    calibration: Calibration | None = None
    """Of forward errors, each divided by its width."""

    def horizons(self, times: Array) -> Array:
        """Return how far past the end some `times` are, as shares of the period, or else 0."""
        with np.errstate(over="ignore"):
            return np.fmax((times - self.end) / (self.end - self.start), 0.0)

    def widths(self, horizons: Array) -> Array:
        """Return how large errors are at some `horizons`, as multiples of those at the nearest."""
        return np.sqrt(1 + self.growth * np.minimum(horizons, _LONGEST_HORIZON))


def plain_schema(schema: Schema) -> Schema:
    """Return a schema whose inputs owe nothing to the targets.

    It derives none, and a category's target statistics give way to the position of its level.
    """
    special = dict(schema.special)
    for position, column in schema.target_encoded.items():
        counts = column.tables[0]
        tables = np.array([counts, np.arange(len(counts))])
        special[position] = column.with_tables(tables)
    return replace(schema, special=special, derived=())


def count_levels(plain: Schema, inputs: Array) -> tuple[dict[int, int], dict[int, int]]:
    """Return the levels at each place in `inputs` that has any.

    First come those that trees split into sets, and then those that need level effects.
    """
    direct, many = {}, {}
    for place, position in enumerate(plain.input_columns()[inputs].tolist()):
        column = plain.column(position)
        if isinstance(column, CategoryColumn):
            direct[place] = column.n_direct_levels
        elif isinstance(column, TargetEncodedColumn) and inputs[place] != position:
            many[place] = column.tables.shape[1]
    return direct, many
