"""Makes the updated model, and measures its loss curves, influence and errors anew."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from stagewise.auto.fit import choosing_loss
from stagewise.boosting.curves import loss_curve
from stagewise.context import FitContext
from stagewise.data.schema import Schema
from stagewise.dataset import HeldOut
from stagewise.forecast.errors import ForwardErrors, add_future
from stagewise.model.fitted import INFLUENCE, UPDATES, FittedModel
from stagewise.model.forest import Forest
from stagewise.model.predict.predictor import Predictor
from stagewise.threads import Threads
from stagewise.updating.merging import BaseModel
from stagewise.updating.record import UpdateRecord, list_updates
from stagewise.updating.scope import Scope
from stagewise.updating.training import Correction
from stagewise.validation.influence import held_out_influence

_FEWEST_ROWS = 100
"""Fewer held-out rows say less of errors and influence than those of the fit did."""
_ROWS_FOR_INFLUENCE = 500

Calibrate = Callable[[FittedModel, FitContext, Threads], FittedModel]
"""Learns from a model's out-of-fold scores how wrong it tends to be."""


@dataclass(frozen=True)
class Assembler:
    """Adds to a `base` model a `correction` that was fitted to the rows of a `context`."""

    base: BaseModel
    correction: Correction
    scope: Scope
    context: FitContext
    threads: Threads

    def assemble(
        self,
        rows: HeldOut,
        errors: ForwardErrors | None,
        calibrate: Calibrate,
        record: UpdateRecord,
    ) -> tuple[FittedModel, UpdateRecord]:
        """Return the model and its completed `record`. `rows` have the old model's inputs."""
        base, added = self.base, self.correction.model
        model = self._add_curves(base.with_trees(*self._append(added.schema, added.forest)), rows)
        model, kept = self._move_future(model, errors), []
        if len(self.correction.held_out.rows) >= _FEWEST_ROWS:
            model = calibrate(self._measure_influence(model), self.context, self.threads)
        else:
            kept += ["influence"] * (INFLUENCE in model.learnt)
            kept += ["calibration"] * (model.calibration is not None)
        if model.future and model.future.calibration and not _are_enough(errors):
            kept.append("calibration of later rows")
        notes = self.scope.describe(base.schema)
        notes += [
            f"Not measured again, as too few rows could be held out: {', '.join(kept)}."
        ] * bool(kept)
        record = replace(
            record,
            first_round=base.forest.n_rounds + 1,
            n_rounds=added.best_round,
            new_levels={
                str(base.schema.labels[at]): count for at, count in base.added_levels.items()
            },
            notes=record.notes + notes,
        )
        return model.noted(_describe(model, record)), record

    def _append(self, schema: Schema, forest: Forest) -> tuple[Schema, Forest]:
        """Return the base model with the correction's trees, or with those of one of its folds."""
        forest = forest.rounds(slice(self.correction.model.best_round))
        restated = self.base.restate_update(replace(schema, visible={}), forest)
        return self.base.append(*self.scope.apply(*restated, self.correction.trend))

    def _add_curves(self, model: FittedModel, rows: HeldOut) -> FittedModel:
        """Give a `model` the losses of the new rows, which its earlier rounds have not seen."""
        old, added, loss = self.base.model, self.correction.model, self.context.target.loss
        rows = rows._replace(dataset=self.context.dataset)
        earlier = loss_curve(old.predictor, rows, loss, self.threads)[: old.best_round]
        assert added.cv_loss is not None
        return model.without_scores().changed(
            train_loss=np.append(earlier, added.train_loss[: added.best_round]),
            cv_loss=np.append(earlier, added.cv_loss[: added.best_round]),
            validation_loss=None,
            out_of_fold=self.correction.held_out,
        )

    def _move_future(self, model: FittedModel, errors: ForwardErrors | None) -> FittedModel:
        """Let the training period end with any later rows, and learn from forward `errors`."""
        if (future := model.future) is None:
            return model
        if (period := self.scope.period) is None or errors is None:
            return model.changed(future=replace(future, loss=None))
        context, (_, start, end) = self.context, period.whole
        if context.forecasts and _are_enough(errors):
            return add_future(model, context, period.whole, errors, self.threads)
        rows = context.dataset.take(errors.positions)
        loss = context.target.loss.bind(rows.targets, rows.weights.values).evaluate(errors.scores)[
            0
        ]
        return model.changed(future=replace(future, start=start, end=end, loss=float(loss)))

    def _measure_influence(self, model: FittedModel) -> FittedModel:
        """Measure any held-out influence again. A fold has all the old trees, so few are used."""
        if INFLUENCE not in model.learnt:
            return model
        folds, n_rows, correction = [], 0, self.correction
        for fold, test in zip(correction.blend.by_fold, correction.tests, strict=True):
            if n_rows < _ROWS_FOR_INFLUENCE:
                schema, forest = self._append(fold.schema, fold.forest)
                folds.append((schema, forest, self.context.dataset.take(test).hold_out(schema)))
                n_rows += len(test)
        predictors, loss = [Predictor(fold[1]) for fold in folds], choosing_loss(self.context)
        influence = held_out_influence(folds, predictors, loss, model.best_round, self.threads)
        return model.changed(learnt={**model.learnt, INFLUENCE: influence})


def _are_enough(errors: ForwardErrors | None) -> bool:
    return errors is not None and len(errors.positions) >= _FEWEST_ROWS


def _describe(model: FittedModel, record: UpdateRecord) -> dict[str, Any]:
    """Return the settings that an update changes."""
    settings, schema = model.settings, model.schema
    # Setting `best_iteration_` may have left the rounds of some out.
    earlier = (one for one in list_updates(model) if one.first_round < record.first_round)
    updates = [*map(asdict, earlier), asdict(record)]
    notes = {"n_estimators": model.forest.n_rounds, UPDATES: updates}
    if "derived_inputs" in settings:
        notes["derived_inputs"] = schema.input_names()[len(schema.input_columns()) :]
    return notes
