"""Forward errors, which give `future_loss_`, and the intervals or sets of later rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from stagewise.context import FitContext
from stagewise.dataset import sample_rows
from stagewise.folds import Fold
from stagewise.forecast.backtest import Recipe
from stagewise.forecast.time_column import Timeline, measure_timeline
from stagewise.jit import Array
from stagewise.model.calibration import Future
from stagewise.model.fitted import FittedModel
from stagewise.threads import Threads
from stagewise.uncertainty.calibrating import Calibrator
from stagewise.uncertainty.conformal import MOST_ROWS, HeldOutRows
from stagewise.uncertainty.difficulty import BRIEF
from stagewise.uncertainty.horizon import mirror_shared_errors

_PERIOD_EDGES = 1 / 3, 2 / 3
_DATED_PARTS = "", "month", "day of month", "day of year"


class ForwardErrors(NamedTuple):
    """Rows, as models that trained only on earlier ones scored them. They are the last axis."""

    positions: Array
    scores: Array
    times: Array
    horizons: Array
    """How far each was past its model's last training row. Both are on the timeline's scale."""
    folds: Array

    @classmethod
    def of(cls, folds: Sequence[Fold], times: Array, scores: Array) -> Self:
        """Describe the held-out rows of some `folds`, which have these `scores`, end to end."""
        positions = np.concatenate([fold.test for fold in folds])
        numbers = np.repeat(np.arange(len(folds)), [len(fold.test) for fold in folds])
        ends = np.array([times[fold.train].max() for fold in folds])
        return cls(positions, scores, times[positions], times[positions] - ends[numbers], numbers)


def add_future(
    model: FittedModel,
    context: FitContext,
    timeline: Timeline,
    errors: ForwardErrors,
    threads: Threads,
) -> FittedModel:
    """Give a `model` the loss of some forward `errors`, and intervals or sets that they size."""
    loss, weighed = context.target.loss, context.dataset
    positions, places = np.unique(errors.positions, return_inverse=True)
    tested = weighed.take(positions).take(places)
    future_loss = loss.bind(tested.targets, tested.weights.values).evaluate(errors.scores)[0]
    kept = sample_rows(len(places), MOST_ROWS, 0)
    errors = ForwardErrors(*(one[..., kept] for one in errors))
    positions, places = np.unique(errors.positions, return_inverse=True)
    dataset = context.unweighed[0].load(positions).take(places)
    # Rows of one period share their errors. What makes a row hard must hold in other periods too.
    periods = np.searchsorted(np.quantile(errors.times, _PERIOD_EDGES), errors.times)
    scores = mirror_shared_errors(loss, dataset, errors.scores, errors.horizons, errors.folds)
    rows = HeldOutRows(replace(dataset, units=periods), scores, are_out_of_fold=True)
    parts = enumerate(model.schema.column(timeline.column).parts)
    dated = frozenset((timeline.column, at) for at, part in parts if part in _DATED_PARTS)
    future, undated = Future(*timeline, future_loss), Recipe(dated).restrict(model.schema)
    calibrator = Calibrator(loss, BRIEF, threads, context.deadline)
    timed = calibrator.calibrate_future(
        model.changed(future=future, schema=undated), rows, errors.horizons
    )
    return timed.changed(schema=model.schema)


def add_named_time(model: FittedModel, context: FitContext, threads: Threads) -> FittedModel:
    """Record a named time column in a `model` that lacks one, with any forward folds' errors."""
    if (column := context.time_column) is None or model.future is not None:
        return model
    schema, dataset = context.schema, context.dataset
    timeline = measure_timeline(schema, column, dataset)
    if not context.has_forward_folds or model.cv_loss is None or model.out_of_fold is None:
        return model.changed(future=Future(*timeline))
    future_loss = float(model.cv_loss[model.best_round - 1])
    if context.forecasts:
        times, (_, rows, scores) = timeline.read(schema, dataset), model.out_of_fold
        tests = np.concatenate([fold.test for fold in context.folds])
        scores = scores[:, np.searchsorted(rows, dataset.locate(tests))]
        errors = ForwardErrors.of(context.folds, times.clip(-1, 0), scores)
        model = add_future(model, context, timeline, errors, threads)
    return model.changed(future=replace(model.future or Future(*timeline), loss=future_loss))
