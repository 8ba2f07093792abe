"""A fitted model as plain data, and what its outputs stand for."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from stagewise.data.calendar import DAY
from stagewise.data.columns import DateColumn
from stagewise.data.imported_columns import GroupedColumn
from stagewise.data.rows import RowReader
from stagewise.data.schema import Schema
from stagewise.data.source import Source
from stagewise.data.table import Table
from stagewise.jit import Array
from stagewise.model.calibration import Calibration, Future
from stagewise.model.forest import Forest
from stagewise.model.predict.predictor import Predictor
from stagewise.model.training_summary import TrainingSummary
from stagewise.threads import blocks

_PART_CELLS, _LEAST_PART_ROWS = 2**22, 2**13
_CACHED = "predictor", "row_reader"
_CURVES = "train_loss", "cv_loss", "validation_loss", "cv_score", "validation_score"
INFLUENCE = "influence"
"""The key in `FittedModel.learnt` of each column's permutation importance on held-out rows."""
UPDATES = "updates"
"""The key in `FittedModel.settings` of what each update that changed the model did."""
SCORING = "scoring"
"""The key in `FittedModel.settings` of the name of any scorer that chose the best round."""
THRESHOLD_RULE = "threshold_rule"
"""The key in `FittedModel.settings` of any scorer's name, or costs, that gave the threshold."""
RECALIBRATED = "recalibrated"
"""The key in `FittedModel.settings` that is there once `calibrate` has changed probabilities."""
NAMED_COLUMNS = "named_columns"
"""The key in `FittedModel.settings` of any columns that hold weights, offsets and the like."""
IMPORTED = "imported_from"
"""The key in `FittedModel.settings` of the library that trained it, if that was another."""
CLASS_WEIGHT = "class_weight"
"""The key in `FittedModel.settings` of any weights that two classes' probabilities reflect."""


class OutOfFold(NamedTuple):
    """The raw scores of training rows, from models that did not train on them."""

    n_rows: int
    """The rows of the table, of which only `rows` were held out."""
    rows: Array
    scores: Array
    """Of shape `(outputs, len(rows))`."""


class TrainingPeriod(NamedTuple):
    """The first and last time of the training rows, as text."""

    column: Hashable
    start: str
    end: str
    is_exact: bool
    """Whether the column is the time column. Of any other, only a rounded range is known."""

    def __str__(self) -> str:
        about = "about " * (not self.is_exact)
        return f"{self.column!r} from {about}{self.start} to {self.end}"


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A fitted model, as plain data."""

    schema: Schema
    forest: Forest
    settings: dict[str, Any]
    """The loss's name, and the values that the parameters came to."""
    classes: Array | None
    n_targets: int
    """The columns of the targets, or 0 where they were a vector."""
    target_names: tuple[str, ...]
    needs_offset: bool
    needs_exposure: bool
    best_round: int
    """The rounds that prediction uses unless it is told otherwise."""
    train_loss: Array
    """NaN for the rounds that were imported."""
    cv_loss: Array | None
    validation_loss: Array | None
    out_of_fold: OutOfFold | None
    learnt: dict[str, Array] = field(default_factory=dict)
    """Vectors that it keeps beside the trees, such as a baseline hazard or `INFLUENCE`."""
    calibration: Calibration | None = None
    future: Future | None = None
    """Set if it was fitted with a time column."""
    training: TrainingSummary | None = None
    """None if it was read from a file of format 3, or imported."""
    threshold: float = 0.5
    """The probability from which the second of two classes is predicted."""
    cv_score: Array | None = None
    validation_score: Array | None = None

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.forest)

    @cached_property
    def row_reader(self) -> RowReader | None:
        """The quick way to read a row, if the row alone decides its score."""
        is_plain = not (self.needs_offset or self.needs_exposure)
        return RowReader(self.schema) if is_plain and self.predictor.coder.float_search else None

    @property
    def named_columns(self) -> dict[str, Any]:
        """The columns that `fit` was given for weights, offsets, exposures or groups."""
        return self.settings.get(NAMED_COLUMNS, {})

    def score(
        self, source: Source, offsets: Array | None, n_rounds: int, n_jobs: int | None
    ) -> Array:
        """Return a table's raw scores, reading no more than a block of its rows at a time."""
        n_held = len(self.forest.thresholds)
        if not sparse.issparse(source.matrix):  # The inputs of such a column are only looked up.
            n_held -= sum(
                one.n_inputs - 1 for one in self.schema.columns_of(GroupedColumn).values()
            )
        size = max(_LEAST_PART_ROWS, _PART_CELLS // n_held)
        is_plain = not (self.schema.special or self.schema.derived)

        def read() -> Iterator[tuple[slice, Table]]:
            for whole, partition in source.iter_partitions():
                if partition.n_rows <= size or (is_plain and partition.matrix is not None):
                    yield whole, self.schema.read(partition)
                    continue
                for rows in blocks(partition.n_rows, size):
                    moved = slice(whole.start + rows.start, whole.start + rows.stop)
                    yield moved, self.schema.read(partition.take(rows))

        return self.predictor.score_blocks(read(), source.n_rows, offsets, n_rounds, n_jobs)

    def using(self, predictor: Predictor) -> Self:
        """Keep a predictor that was already made for this forest."""
        vars(self)["predictor"] = predictor
        return self

    def changed(self, **changes: Any) -> Self:
        """Return a model with the same forest, and so the same predictor."""
        other = replace(self, **changes)
        return other.using(self.predictor) if "predictor" in vars(self) else other

    def noted(self, notes: dict[str, Any]) -> Self:
        """Return it with some `notes` among its settings."""
        return self.changed(settings=self.settings | notes)

    def read_horizons(self, source: Source) -> Array:
        """Return how far each row is past the training period, as a share of that, or else 0."""
        if (future := self.future) is None:
            return np.zeros(source.n_rows)
        times = (self.schema.reader(part)(future.column) for _, part in source.iter_partitions())
        return future.horizons(np.concatenate(list(times)))

    def find_time_column(self) -> int | None:
        """Return the position of the time column, or else of the date column that ends latest."""
        if self.future is not None:
            return self.future.column
        ranges = self._date_ranges()
        return max(ranges, key=lambda at: ranges[at][1], default=None)

    def training_period(self) -> TrainingPeriod | None:
        """Return the period of the training rows in the column of `find_time_column`."""
        if (position := self.find_time_column()) is None:
            return None
        future, column = self.future, self.schema.column(position)
        times = self._date_ranges()[position] if future is None else (future.start, future.end)
        start, end = (column.format_threshold(0, at) or f"{at:.15g}" for at in times)
        if future is None and times[1] - times[0] > DAY:
            start, end = start.split()[0], end.split()[0]
        return TrainingPeriod(self.schema.labels[position], start, end, future is not None)

    def _date_ranges(self) -> dict[int, Array]:
        if (summary := self.training) is None:
            return {}
        dates = self.schema.columns_of(DateColumn)
        pairs = zip(summary.positions.tolist(), summary.histograms.limits, strict=True)
        return {at: ends for at, ends in pairs if at in dates and np.isfinite(ends).all()}

    def curves(self) -> dict[str, Array | None]:
        """Return the losses and scores after each round, by name."""
        return {name: getattr(self, name) for name in _CURVES}

    def without_scores(self) -> Self:
        """Return it without any record of `scoring`, for when that did not choose its rounds."""
        settings = {name: one for name, one in self.settings.items() if name != SCORING}
        return self.changed(settings=settings, cv_score=None, validation_score=None)

    def influence_shares(self, n_rounds: int) -> Array:
        """Return each column's share of the influence after `n_rounds`, or zeros if none has any.

        Influence is held-out permutation importance where the model has that, and otherwise gain.
        """
        if INFLUENCE not in self.learnt:
            return self.gain_shares(n_rounds)
        # It was measured at the best round. An earlier one has the part of it that the column's
        # gain had reached, and later rounds add nothing on held-out rows.
        gains, final = self.column_gains(n_rounds), self.column_gains(self.best_round)
        reached = np.divide(gains, final, out=np.zeros(len(final)), where=final > 0)
        amounts = self.learnt[INFLUENCE] * reached.clip(0, 1)
        return amounts / (amounts.sum() or 1.0)

    def gain_shares(self, n_rounds: int) -> Array:
        """Return each of the user's columns' share of the gain, or zeros if there is none."""
        gains = self.column_gains(n_rounds)
        return gains / (gains.sum() or 1.0)

    def column_gains(self, n_rounds: int) -> Array:
        """Return the gain of the splits of `n_rounds`, for each of the user's columns."""
        return self.schema.credit_columns(self.forest.gains(n_rounds))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _CACHED}


class Outputs(NamedTuple):
    """A word for the outputs, and the name of each. A single plain output has neither."""

    kind: str
    names: list[Any]


def name_outputs(model: FittedModel) -> Outputs:
    """Return the model's classes, labels, targets or quantile levels."""
    if isinstance(levels := model.settings.get("quantile"), list):
        return Outputs("quantile", levels)
    if model.forest.n_outputs == 1:
        return Outputs("", [])
    if model.classes is not None and not model.n_targets:
        return Outputs("class", model.classes.tolist())
    names = list(model.target_names or range(model.n_targets))
    return Outputs("target" if model.classes is None else "label", names)
