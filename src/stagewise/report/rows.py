"""The rows that a page is about, and whether the model has seen them."""

import contextlib
import copy
import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.base import is_classifier

from stagewise.data.joining import take_values
from stagewise.data.scans import Scan
from stagewise.data.values import Levels, Numbers
from stagewise.data.weights import read_weights
from stagewise.dataset import Dataset, sample_rows
from stagewise.drift.counting import count_source
from stagewise.estimators.arguments import FitArguments
from stagewise.estimators.evaluating import out_of_fold_rows, score_rows, take, take_rows
from stagewise.estimators.grouping import NamedValues, read_by
from stagewise.evaluation.sampling import Sample, estimate_mean
from stagewise.jit import Array
from stagewise.losses.base import RowLoss
from stagewise.model.fitted import FittedModel
from stagewise.model.training_summary import OUTSIDE

_SAME_LOSS, _SURPRISING_ERRORS, _MOST_SAMPLED_BEYOND = 1e-6, 3, 20


class Origin(Enum):
    """How some rows relate to the fit."""

    OUT_OF_FOLD = auto()
    """The training rows, with the scores of folds that held them out."""
    TRAINING = auto()
    VALIDATION = auto()
    LATER = auto()
    """Every one is later than the training period."""
    HELD_OUT = auto()
    """The caller says so."""
    SUSPECT = auto()
    """They are predicted too well to be new."""
    UNKNOWN = auto()


@dataclass(frozen=True)
class ReportedRows:
    """A user's rows, and those of them that are measured."""

    given: FitArguments
    origin: Origin
    scored: FitArguments
    """The measured rows, with their raw scores in place of `X`."""
    positions: Array | None
    """Those rows' among the `given`, if they are not all."""
    n_given: int
    kept: Array
    """The positions of the `given` rows that have weight."""
    times: NamedValues | None
    """Of all the `given` rows."""

    @property
    def are_trained_on(self) -> bool:
        return self.origin in (Origin.OUT_OF_FOLD, Origin.TRAINING)

    def narrow(self, column: NamedValues) -> NamedValues:
        """Return a `column` of the given rows for the measured ones."""
        return column._replace(values=take_values(column.values, self.positions))

    def load(self, rows: Array) -> FitArguments:
        """Return some ascending `rows` in memory, without their targets."""
        labels = replace(self.given, X=None, y=None, groups=None)
        return replace(take_rows(labels, rows), X=_load_table(self.given.X, rows))


def _load_table(X: Any, rows: Array) -> Any:
    if isinstance(X, Scan):
        return X[rows].collect()
    if not nw.dependencies.is_polars_lazyframe(X):
        return take(X, rows)
    import polars as pl

    return X.filter(pl.int_range(pl.len()).is_in(rows.tolist())).collect()


def read_rows(estimator: Any, given: FitArguments, held_out: bool | None) -> ReportedRows:
    """Score the rows and find their origin. `held_out` is what the caller says of it."""
    scored, model = score_rows(estimator, given), estimator._model
    given, n_rows = replace(scored, X=given.X), scored.X.scores.shape[1]
    kept, times = np.arange(n_rows)[read_weights(given.sample_weight, n_rows)[1]], None
    if (position := model.find_time_column()) is not None:
        times = read_by(estimator, given.X, model.schema.labels[position], n_rows)
    rows = ReportedRows(given, Origin.UNKNOWN, scored, None, n_rows, kept, times)
    is_training, is_in_order = _match_summary(estimator, rows)
    losses = _Losses(estimator, scored)
    if is_training or held_out is False or losses.equals(model.train_loss):
        return _use_folds(estimator, rows, losses, is_in_order or held_out is False)
    if losses.equals(model.validation_loss):
        return replace(rows, origin=Origin.VALIDATION)
    if count_later(model, rows) == len(kept):
        return replace(rows, origin=Origin.LATER)
    if held_out:
        return replace(rows, origin=Origin.HELD_OUT)
    return replace(rows, origin=Origin.SUSPECT) if losses.are_like_training() else rows


def _match_summary(estimator: Any, rows: ReportedRows) -> tuple[bool, bool]:
    """Say whether the rows are the training table, and whether they are surely in its order.

    The model keeps histograms of the rows at some positions, which the same positions must give.
    """
    if (summary := estimator._model.training) is None or not len(summary.positions):
        return False, False
    expected = summary.histograms.counts[:, :OUTSIDE]
    if not (size := int(expected[0].sum())) <= len(rows.kept) <= summary.n_rows:
        return False, False
    sample = rows.load(rows.kept[sample_rows(len(rows.kept), size, 0)])
    found = count_source(estimator._model, estimator._open(sample.X), estimator.n_jobs).columns
    is_same = np.array_equal(found[:, :OUTSIDE], expected)
    return is_same, is_same and 2 * size <= len(rows.kept)


def _use_folds(
    estimator: Any, rows: ReportedRows, losses: "_Losses", is_in_order: bool
) -> ReportedRows:
    """Return training rows with their out-of-fold scores, if those can be paired with them."""
    model, training = estimator._model, replace(rows, origin=Origin.TRAINING)
    kept, summary = model.out_of_fold, model.training
    if kept is None or kept.n_rows != rows.n_given:
        return training
    is_in_order &= summary is None or summary.n_rounds == model.best_round
    if not (is_in_order or losses.out_of_fold().equals(model.cv_loss)):
        return training
    scored = out_of_fold_rows(estimator, rows.given)
    if scored is None:
        return training
    return replace(rows, origin=Origin.OUT_OF_FOLD, scored=scored, positions=kept.rows)


class _Losses:
    """The loss of some rows as the fit would have measured it, to compare with what it recorded."""

    def __init__(self, estimator: Any, scored: FitArguments) -> None:
        self._model, self._loss = estimator._model, estimator._loss
        self._rows: Dataset | None = None
        if self._loss.has_code:
            # A fit refuses a class that is new, which `evaluate` takes.
            with contextlib.suppress(*[ValueError] * is_classifier(estimator)):
                rows, self._scores = estimator._read_labelled(scored, None)
                self._rows = estimator._weigh(rows, None, estimator._target)[0]

    def out_of_fold(self) -> Self:
        """Return that of the out-of-fold scores, were these the training rows in their order."""
        other, (_, rows, scores) = copy.copy(self), self._model.out_of_fold
        other._rows, other._scores = None, scores
        whole = self._rows
        if whole is not None and (whole.rows is None or np.isin(rows, whole.rows).all()):
            other._rows = whole.take(whole.find(rows))
        return other

    def equals(self, curve: Array | None) -> bool:
        """Say whether it is a `curve`'s at the best round."""
        if curve is None or (rows := self._rows) is None:
            return False
        loss = self._loss.bind(rows.targets, rows.weights.values).evaluate(self._scores)[0]
        recorded = curve[self._model.best_round - 1]
        return bool(recorded) and math.isclose(loss, recorded, rel_tol=_SAME_LOSS)

    def are_like_training(self) -> bool:
        """Say whether it is nearer the training loss than the held-out one, and not by chance."""
        model, rows, at = self._model, self._rows, self._model.best_round - 1
        curve = model.validation_loss if model.cv_loss is None else model.cv_loss
        if curve is None or rows is None or not isinstance(self._loss, RowLoss):
            return False
        loss = estimate_mean(
            self._loss.evaluate(rows.targets, self._scores)[0], rows.weights.values
        )
        error = Sample(rows.weights.values, len(rows)).standard_error(loss)
        margin = max(_SURPRISING_ERRORS * error, (curve[at] - model.train_loss[at]) / 2)
        return bool(model.train_loss[at] < curve[at] and loss.value < curve[at] - margin)


def _read_times(column: NamedValues, rows: Array) -> Array:
    if isinstance(values := column.values, Levels):  # It is missing in every row.
        return np.full(len(rows), np.nan)
    times = values.values if isinstance(values, Numbers) else values.microseconds
    return np.ma.filled(times[rows].astype(np.float64), np.nan)


def find_range(column: NamedValues, rows: Array) -> tuple[float, float] | None:
    """Return the first and last time of some `rows`, or None if they have none."""
    known = np.ma.masked_invalid(_read_times(column, rows)).compressed()
    return (float(known.min()), float(known.max())) if len(known) else None


def count_later(model: FittedModel, rows: ReportedRows) -> int:
    """Count the rows that are later than the training period."""
    if rows.times is None or (position := model.find_time_column()) is None:
        return 0
    times = _read_times(rows.times, rows.kept)
    if model.future is not None:
        return int(np.count_nonzero(times > model.future.end))
    count, summary = (
        int(np.count_nonzero(times > model._date_ranges()[position][1])),
        model.training,
    )
    assert summary is not None
    # The range is of a sample, less its last few rows, so some training rows lie beyond it too.
    n_sampled = summary.histograms.counts[0, :OUTSIDE].sum()
    return count if count * n_sampled > _MOST_SAMPLED_BEYOND * summary.n_rows else 0
