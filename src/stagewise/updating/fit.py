"""Updates a model. The package's docstring lists the steps."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stagewise.auto.fit import choosing_loss, clip_targets
from stagewise.boosting.curves import loss_curve
from stagewise.context import FitContext
from stagewise.data.derived import Lookup
from stagewise.data.schema import Schema
from stagewise.data.source import listed
from stagewise.dataset import HeldOut
from stagewise.forecast.errors import ForwardErrors, add_future
from stagewise.jit import Array
from stagewise.model.fitted import INFLUENCE, UPDATES, FittedModel
from stagewise.model.forest import Forest
from stagewise.model.predict.predictor import Predictor
from stagewise.threads import Threads
from stagewise.updating.gain import Gain, measure_gain
from stagewise.updating.merging import BaseModel
from stagewise.updating.period import Period, hide_time
from stagewise.updating.record import UpdateRecord
from stagewise.updating.scope import Scope, find_absent_levels
from stagewise.updating.training import Correction, fit_correction, validate_forward
from stagewise.validation.influence import held_out_influence

_FEWEST_UNITS, _FEWEST_TO_MEASURE, _ROWS_FOR_INFLUENCE = 5, 100, 500
_NO_GAIN = "held-out rows gained no more than chance would give"

Calibrate = Callable[[FittedModel, FitContext, Threads], FittedModel]


def update_model(
    model: FittedModel, context: FitContext, calibrate: Calibrate, threads: Threads
) -> tuple[FittedModel, UpdateRecord]:
    """Return a `model` brought up to date with a `context`'s rows, or itself if they do not help.

    `calibrate` learns from a model's out-of-fold scores how wrong it tends to be.
    """
    if (reason := _find_obstacle(context)) is not None:
        return model, UpdateRecord(len(context.dataset), reason)
    return _Update(BaseModel.restate(model, context.schema), context, threads).run(calibrate)


def _find_obstacle(context: FitContext) -> str | None:
    dataset = context.dataset
    if dataset.n_units < _FEWEST_UNITS:
        return f"it takes {_FEWEST_UNITS} distinct rows or groups to hold some out"
    if not np.ptp(dataset.targets, axis=0).any():
        # Held-out rows would then gain most from a model that predicts nothing else.
        return f"all have the same {'target' if context.target.classes is None else 'class'}"
    return None


class _Update:
    """One update of a `base` model, with the rows of a `context`."""

    def __init__(self, base: BaseModel, context: FitContext, threads: Threads) -> None:
        self.base, self.context, self.threads = base, context, threads
        model, dataset, schema = base.model, context.dataset, context.schema
        self.before = dataset.hold_out(model.schema).score(
            model.predictor, model.best_round, threads.size
        )
        self.period = Period.find(model.future, schema, dataset)
        if model.future is not None:
            schema = hide_time(schema, model.future.column, dataset)
        started = replace(dataset, offsets=self._score_base())
        self.training, self.clipped = clip_targets(replace(context, dataset=started, schema=schema))
        absent = find_absent_levels(base, dataset, self.period is not None)
        self.scope = Scope(self.period, absent, context.settings)

    def run(self, calibrate: Calibrate) -> tuple[FittedModel, UpdateRecord]:
        """Return the model after the update, and a record of that."""
        period, dataset, errors, gain = self.period, self.context.dataset, None, None
        if period is not None and period.folds:
            errors = validate_forward(self.training, period, self.threads)
            gain = self._measure(errors.positions, errors.scores)
        if gain is None or gain.is_clear:
            correction = fit_correction(self.training, period, self.threads)
            assert (held := correction.model.out_of_fold) is not None
            gain = gain or self._measure(dataset.find(held.rows), held.scores)
        record = UpdateRecord(len(dataset), None, gain.before, gain.after, errors is not None)
        if not gain.is_clear:
            return self.base.model, replace(record, reason=_NO_GAIN)
        model = self._assemble(correction)
        model = self._move_future(model, errors)
        if is_measured := len(held.rows) >= _FEWEST_TO_MEASURE:
            model = calibrate(self._measure_influence(model, correction), self.context, self.threads)
        record = self._complete(record, model, is_measured, errors)
        earlier = model.settings.get(UPDATES, [])
        return model.noted({UPDATES: [*earlier, asdict(record)]}), record

    def _score_base(self) -> Array:
        """Return the restated model's scores, which only a lookup of new levels can change."""
        base = self.base
        grown = [at for at, levels in base.joined.items() if levels.n_added]
        lookups = (one for one in base.schema.derived if isinstance(one, Lookup))
        if not any(np.isin(one.columns, grown).any() for one in lookups):
            return self.before
        rows = self.context.dataset.hold_out(base.schema)
        return rows.score(Predictor(base.forest), base.forest.n_rounds, self.threads.size)

    def _measure(self, positions: Array, scores: Array) -> Gain:
        rows, loss = self.training.dataset.take(positions), self.context.target.loss
        deciding = choosing_loss(self.training)
        return measure_gain(loss, deciding, rows, self.before[:, positions], scores)

    def _append(self, schema: Schema, forest: Forest, correction: Correction) -> tuple[Schema, Forest]:
        """Return the base model with the trees of a `correction`, or of one of its folds."""
        forest = forest.rounds(slice(correction.model.best_round))
        restated = self.base.restate_update(replace(schema, visible={}), forest)
        return self.base.append(*self.scope.apply(*restated, correction.trend))

    def _assemble(self, correction: Correction) -> FittedModel:
        """Return the updated model, whose loss curves are those of the new rows."""
        base, added, loss = self.base, correction.model, self.context.target.loss
        model = base.with_trees(*self._append(added.schema, added.forest, correction))
        rows = self.context.dataset.hold_out(base.model.schema)
        earlier = loss_curve(base.model.predictor, rows, loss, self.threads)[: base.forest.n_rounds]
        assert added.cv_loss is not None
        notes: dict[str, Any] = {"n_estimators": model.forest.n_rounds}
        if "derived_inputs" in model.settings:
            notes["derived_inputs"] = model.schema.input_names()[len(model.schema.input_columns()) :]
        return model.noted(notes).changed(
            train_loss=np.append(earlier, added.train_loss[: added.best_round]),
            cv_loss=np.append(earlier, added.cv_loss[: added.best_round]),
            validation_loss=None,
            out_of_fold=added.out_of_fold,
        )

    def _move_future(self, model: FittedModel, errors: ForwardErrors | None) -> FittedModel:
        """Let the training period end with the new rows, and learn from any forward `errors`."""
        if self.period is None or model.future is None:
            return model
        context, timeline = self.context, self.period.whole
        future = replace(model.future, start=timeline.start, end=timeline.end)
        if errors is None or len(errors.positions) < _FEWEST_TO_MEASURE:
            return model.changed(future=future)
        if context.forecasts:
            return add_future(model, context, timeline, errors, self.threads)
        loss = self._measure(errors.positions, errors.scores).after
        return model.changed(future=replace(future, loss=loss))

    def _measure_influence(self, model: FittedModel, correction: Correction) -> FittedModel:
        """Measure any held-out influence again, on as few folds as have enough rows."""
        if INFLUENCE not in model.learnt:
            return model
        folds, n_rows = [], 0
        for (schema, forest, _), test in zip(correction.blend.by_fold, correction.tests, strict=True):
            if n_rows < _ROWS_FOR_INFLUENCE:
                rows, united = self.context.dataset.take(test), self._append(schema, forest, correction)
                folds.append((*united, rows.hold_out(united[0])))
                n_rows += len(rows)
        predictors, loss = [Predictor(fold[1]) for fold in folds], choosing_loss(self.context)
        influence = held_out_influence(folds, predictors, loss, model.best_round, self.threads)
        return model.changed(learnt={**model.learnt, INFLUENCE: influence})

    def _complete(
        self, record: UpdateRecord, model: FittedModel, is_measured: bool, errors: ForwardErrors | None
    ) -> UpdateRecord:
        base = self.base
        return replace(
            record,
            first_round=base.forest.n_rounds + 1,
            n_rounds=model.forest.n_rounds - base.forest.n_rounds,
            new_levels={str(base.schema.labels[at]): one.n_added for at, one in base.joined.items() if one.n_added},
        )
