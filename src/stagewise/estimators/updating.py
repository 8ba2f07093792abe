"""The method that brings a fitted model up to date with new rows."""

from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

from stagewise.clock import Deadline
from stagewise.context import FitContext
from stagewise.dataset import Dataset
from stagewise.drift.summarising import draw_sample, update_summary
from stagewise.estimators.arguments import (
    FitArguments,
    find_group_columns,
    find_listed,
    is_distributed,
    read_groups,
    warn_of_reordered_index,
)
from stagewise.estimators.base import GradientBoosting
from stagewise.interrupts import deferring_ctrl_c
from stagewise.jit.hashing import derive_key
from stagewise.model.fitted import RECALIBRATED, UPDATES, FittedModel
from stagewise.params.declaration import check_parameters
from stagewise.params.settings import Settings, is_automatic, resolve
from stagewise.preprocessing.preparation import find_schema
from stagewise.threads import Threads, usable_threads
from stagewise.updating.record import UpdateRecord, list_updates


class UpdatingEstimator(GradientBoosting):
    """An estimator whose model can learn from new rows, without the old ones."""

    if TYPE_CHECKING:  # At run time, an annotation would declare a parameter.
        last_update_: UpdateRecord | None

    def update(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
    ) -> Self:
        """Bring the model up to date with rows that it was not fitted on.

        It adds trees, which also know any new levels, and chooses their rounds on held-out rows.
        If those show no clear gain, or it fails or is interrupted, the model stays as it was.
        `last_update_` says what happened. The arguments mean what they do in `fit`.
        """
        from stagewise.updating.fit import update_model

        self._count_rounds(None)
        check_parameters(self)
        given = FitArguments(X, y, sample_weight, offset, exposure, groups)
        warn_of_reordered_index(given)
        context = self._read_update(self._read_named(given, makes_folds=True))
        with Threads(usable_threads(self.n_jobs)) as threads:
            model, record = update_model(self._model, context, self._recalibrate, threads)
            if record.is_applied:
                model = update_summary(model, context, threads.size)
                model = self._finish_update(model, context, threads)
        with deferring_ctrl_c():
            if record.is_applied:
                self._adopt(model)
            self.last_update_ = record
        return self

    def _adopt(self, model: FittedModel) -> Self:
        records = list_updates(model)
        self.last_update_ = records[-1] if records else None
        return super()._adopt(model)

    def _recalibrate(
        self, model: FittedModel, context: FitContext, threads: Threads
    ) -> FittedModel:
        """Learn from the held-out rows of an update how wrong its `model` tends to be."""
        return self._calibrate(model, context, threads)

    def _finish_update(
        self, model: FittedModel, context: FitContext, threads: Threads
    ) -> FittedModel:
        """Add what the task needs to a `model` that an update has changed."""
        return model

    def _read_update(self, given: FitArguments) -> FitContext:
        """Check the new rows, and give them a schema of their own."""
        from stagewise.updating.columns import find_roles, match_schema

        model, deadline = self._model, Deadline.after(self.time_limit)
        dataset = self._read_new_rows(given)
        target = replace(self._target, loss=self._loss.resolve_auto(dataset.labels))
        categorical = find_listed("categorical_features", self.categorical_features, dataset.source)
        roles = find_roles(model, categorical, find_group_columns(given.groups, dataset))
        dataset, schema = find_schema(dataset, roles, target.loss, makes_folds=True)
        settings, patience = self._resolve_update(len(dataset)), self.n_iter_no_change
        chosen = {name for name in vars(settings) if not is_automatic(getattr(self, name))}
        is_blend = "styles" in model.settings
        is_plain = RECALIBRATED in model.settings  # Class weights would undo that.
        return FitContext(
            dataset=dataset if is_plain else self._weigh(dataset, None, target)[0],
            target=target,
            has_offset=model.needs_offset,
            has_exposure=model.needs_exposure,
            has_groups=given.groups is not None,
            schema=match_schema(schema, model.schema, dataset),
            roles=roles,
            is_auto=is_blend,
            effort=self.effort,
            derives_inputs=is_blend and bool(self.derived_inputs),
            settings=settings,
            given=chosen | target.loss.default_params().keys(),
            time_column=roles.time,
            finds_time=False,
            forecasts=self._forecasts,
            folds=[],
            has_forward_folds=False,
            has_custom_folds=False,
            validation=None,
            unweighed=(dataset, None),
            summary_rows=draw_sample(dataset, schema, target.loss.n_outputs),
            patience=int(patience) if isinstance(patience, Integral) else "auto",
            deadline=deadline,
            earlier=None,
            callbacks=(),
            verbose=False,
            as_estimator=lambda *fit: self,
        )

    def _read_new_rows(self, given: FitArguments) -> Dataset:
        if is_distributed(given.X):
            raise ValueError("update reads its rows in memory. Call X.compute() first.")
        self._require_known_parts(given.offset, given.exposure)
        given, source = given.collected(), self._open(given.X).loaded()
        dataset = self._match_dataset(source, given, self._target)
        self._require_signal(dataset, "y", "groups")
        if given.groups is None:
            return dataset
        return replace(dataset, units=read_groups(given.groups, source.n_rows, dataset.source_rows))

    def _resolve_update(self, n_rows: int) -> Settings:
        """Return the parameters as they are now, with the constraints that the model obeys."""
        fitted, loss = self._model.settings, self._loss
        settings = resolve(self, loss.methods[0], n_rows, loss.default_params())
        seed = derive_key(settings.random_state, "update", len(fitted.get(UPDATES, ())))
        return settings.replace(
            method=loss.methods[0],
            random_state=seed,
            monotonic_cst=fitted.get("monotonic_cst"),
            interaction_cst=fitted.get("interaction_cst"),
        )
