"""Decides whether to update a model. The package's docstring lists the steps."""

from dataclasses import replace

import numpy as np

from stagewise.auto.fit import choosing_loss, clip_targets
from stagewise.context import FitContext
from stagewise.data.source import listed
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel
from stagewise.threads import Threads
from stagewise.updating.assembly import Assembler, Calibrate
from stagewise.updating.gain import Gain, measure_gain
from stagewise.updating.merging import BaseModel
from stagewise.updating.period import Period, hide_time
from stagewise.updating.record import UpdateRecord
from stagewise.updating.scope import Scope
from stagewise.updating.training import fit_correction, validate_forward

_FEWEST_UNITS, _FEWEST_EXPECTED, _LEAST_EXPECTED_SHARE = 5, 8, 0.01
_NO_GAIN = "held-out rows gained no more than chance would give"


def update_model(
    model: FittedModel, context: FitContext, calibrate: Calibrate, threads: Threads
) -> tuple[FittedModel, UpdateRecord]:
    """Return a `model` updated with a `context`'s rows, or as it is if they do not help."""
    dataset = context.dataset
    rows = dataset.hold_out(model.schema)
    before = rows.score(model.predictor, model.best_round, threads.size)
    if (reason := _find_obstacle(context, before)) is not None:
        return model, UpdateRecord(len(dataset), reason)
    base = BaseModel.restate(model, context.schema)
    training, notes = _start_from(base, before, context, threads)
    period = Period.find(model.future, context.schema, dataset)

    def measure(positions: Array, scores: Array) -> Gain:
        held, deciding = training.dataset.take(positions), choosing_loss(training)
        return measure_gain(context.target.loss, deciding, held, before[:, positions], scores)

    def record(gain: Gain, reason: str | None = None) -> UpdateRecord:
        is_forward = forward is not None
        return UpdateRecord(len(dataset), reason, gain.before, gain.after, is_forward, notes=notes)

    forward = validate_forward(training, period, threads) if period and period.folds else None
    ahead = forward and measure(forward.errors.positions, forward.errors.scores)
    if ahead is not None and not ahead.after < ahead.before:
        return model, record(ahead, _NO_GAIN)
    correction = fit_correction(training, period, forward, threads)
    # Forward folds have fewer rows, so any gain is enough if that of the others is clear.
    within = measure(dataset.find(correction.held_out.rows), correction.held_out.scores)
    if not (within.is_clear or (ahead and ahead.is_clear)):
        return model, record(ahead or within, _NO_GAIN)
    clipped = replace(context, dataset=replace(dataset, targets=training.dataset.targets))
    scope = Scope.find(base, period, dataset, context.settings)
    errors = None if forward is None else forward.errors
    if errors is None and period is not None:
        errors = period.errors_of(before)
    assembler = Assembler(base, correction, scope, clipped, threads)
    return assembler.assemble(rows, errors, calibrate, record(ahead or within))


def _find_obstacle(context: FitContext, scores: Array) -> str | None:
    """Say why held-out rows could not judge an update, given the model's `scores` of them all."""
    dataset, target = context.dataset, context.target
    if dataset.n_units < _FEWEST_UNITS:
        return f"it takes {_FEWEST_UNITS} distinct rows or groups to hold some out"
    # Rows that were picked by their target would gain most from a model that forgets all others.
    if not np.ptp(dataset.targets, axis=0).any():
        return f"all have the same {'target' if target.classes is None else 'class'}"
    if target.classes is None or target.n_targets or len(scores) == 1:
        return None
    expected = np.bincount(scores.argmax(axis=0), minlength=len(scores))
    if target.loss.has_probabilities:
        expected = target.loss.probabilities(scores).sum(axis=0)
    is_missed = expected > max(_FEWEST_EXPECTED, _LEAST_EXPECTED_SHARE * len(dataset))
    is_missed[dataset.targets] = False
    if missed := target.classes[is_missed].tolist():
        return f"none has the class {listed(missed)}, of which the model expects many"
    return None


def _start_from(
    base: BaseModel, before: Array, context: FitContext, threads: Threads
) -> tuple[FitContext, list[str]]:
    """Return a `context` whose offsets are the `base` model's scores, and any note on its rows."""
    dataset, schema, future = context.dataset, context.schema, base.model.future
    scores = base.score(dataset, threads.size) if base.may_differ else before
    schema = schema if future is None else hide_time(schema, future.column, dataset)
    started = replace(context, dataset=replace(dataset, offsets=scores), schema=schema)
    training, notes = clip_targets(started)
    wild = "One target lay far beyond the model's other errors, and was clipped."
    return training, [wild] * bool(notes)
