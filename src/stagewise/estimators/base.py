"""What the estimators share: `fit`."""

import copy
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np

from stagewise.auto.fit import fit_auto
from stagewise.callbacks import Callback
from stagewise.clock import Deadline
from stagewise.context import FitContext, Target
from stagewise.data.cell_formats import TableFormat
from stagewise.data.parsing import ParsedTable, infer_types, parse_as_fitted
from stagewise.data.schema import Schema
from stagewise.data.schema_inference import ColumnRoles
from stagewise.dataset import Dataset
from stagewise.estimators.arguments import (
    FitArguments,
    find_categorical,
    find_group_columns,
    read_folds,
    read_groups,
    warn_of_reordered_index,
)
from stagewise.estimators.constraints import read_interactions, read_monotonic
from stagewise.estimators.explaining import ExplainingEstimator
from stagewise.estimators.exporting import ExportingEstimator
from stagewise.estimators.fitting import fit_single
from stagewise.estimators.inspecting import InspectableEstimator
from stagewise.estimators.reading import ReadingEstimator
from stagewise.estimators.resuming import require_continuable, require_same_task
from stagewise.estimators.summary import Summary, summarise
from stagewise.model.fitted import FittedModel
from stagewise.params.declaration import check_parameters, parameters_of
from stagewise.params.settings import Settings, is_automatic, resolve
from stagewise.preprocessing.preparation import survey
from stagewise.threads import Threads, usable_threads


class GradientBoosting(
    ReadingEstimator, InspectableEstimator, ExplainingEstimator, ExportingEstimator
):
    """The base of the estimators."""

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
        exposure_val: Any = None,
        groups_val: Any = None,
        callbacks: Sequence[Callback] | Callback | None = None,
    ) -> Self:
        """Fit the model. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array, sparse matrix, data frame or dict of columns
            Numbers, booleans, text, categories, dates or durations. Values may be missing. A long
            Polars `LazyFrame` is read in batches, and a Dask collection stays on its cluster.
        y : array of shape (rows,), or (rows, targets)
            The targets: numbers, classes, columns of either, relevances, or times and events.
        sample_weight : array of shape (rows,), optional
            Non-negative weights. Rows of weight zero are left out.
        offset : array of shape (rows,), or (rows, outputs) where there are several, optional
            A known part of each row's raw score. Prediction then needs one too.
        exposure : array of shape (rows,), optional
            With a log link, a positive multiplier of each row's mean. Prediction needs one too.
        groups : array of shape (rows,), optional
            Rows with the same value, such as one patient's visits, stay in one fold. A ranker's
            groups are its queries.
        X_val, y_val, sample_weight_val, offset_val, exposure_val, groups_val : optional
            A validation set. Its loss chooses the best round, and ends the fit once it has not
            improved for `n_iter_no_change` rounds.
        callbacks : list of functions, optional
            Each is given a `Progress` after every round, and may return True to stop.
        """
        check_parameters(self)
        X, table_format = X if isinstance(X, ParsedTable) else (X, None)
        given = FitArguments(X, y, sample_weight, offset, exposure, groups)
        held = FitArguments(X_val, y_val, sample_weight_val, offset_val, exposure_val, groups_val)
        self._require_one_place(given, held)
        for arguments in given, held:
            warn_of_reordered_index(arguments)
        watchers = [callbacks] if callable(callbacks) else list(callbacks or ())
        with ExitStack() as cluster:
            return self._fit(given.collected(), held.collected(), table_format, watchers, cluster)

    def summary(self) -> Summary:
        """Describe the model in a few lines: its loss, rounds, best round and predictors."""
        self._count_rounds(None)
        return summarise(self._model)

    def _fit(
        self,
        given: FitArguments,
        held: FitArguments,
        table_format: TableFormat | None,
        callbacks: list[Callback],
        cluster: ExitStack,
    ) -> Self:
        deadline, automatic = Deadline.after(self.time_limit), self._is_automatic()
        earlier = self._model if self.warm_start and self.__sklearn_is_fitted__() else None
        is_reread = self.cv is not None or automatic
        dataset, target = self._read_training(given, earlier, is_reread, cluster)
        categorical = find_categorical(self.categorical_features, dataset.source)
        if earlier is not None:
            dataset, table_format = (
                _parse_as_fitted(earlier.schema, dataset),
                earlier.schema.format,
            )
        elif table_format is None:
            source, table_format, parse_part = infer_types(dataset.source, categorical)
            dataset = dataset.with_source(source, parse_part)
        source, units = dataset.source, None
        if not dataset.is_distributed and held.X is None:
            units = target.loss.groups(dataset.targets)
        # One row, or one query, can spare none to judge by.
        automatic &= len(dataset) > 1 and (units is None or bool(np.ptp(units)))
        validation = self._read_validation(held, given, source, target, earlier, cluster)
        self._require_effect(automatic, given, held)
        require_continuable(earlier, automatic)
        settings = self._resolve(dataset, target, earlier)
        if earlier is not None:
            require_same_task(earlier, settings, target, given)
        if given.groups is not None:
            rows = slice(None) if dataset.rows is None else dataset.rows
            dataset = replace(dataset, units=read_groups(given.groups, source.n_rows, rows))
        monotone = {at for at, direction in enumerate(settings.monotonic_cst or ()) if direction}
        group_names = find_group_columns(given.groups, dataset)
        roles = ColumnRoles(categorical, group_names, automatic, monotone)
        deals_folds = isinstance(self.cv, Integral) or (automatic and self.cv is None)
        dataset, schema = survey(dataset, roles, deals_folds)
        schema = replace(schema, format=table_format)
        if validation is not None:
            validation = _parse_as_fitted(schema if earlier is None else earlier.schema, validation)
        chosen = {name for name in vars(settings) if not is_automatic(getattr(self, name))}
        weighed, weighed_validation = self._weigh(dataset, validation, target)
        context = FitContext(
            dataset=weighed,
            target=target,
            has_offset=given.offset is not None,
            has_exposure=given.exposure is not None,
            schema=schema,
            roles=roles,
            derives_inputs=bool(self.derived_inputs),
            settings=settings,
            given=chosen | target.loss.default_params().keys(),
            folds=read_folds(self.cv, given, dataset, target.loss, settings.random_state),
            validation=weighed_validation,
            unweighed=(dataset, validation),
            patience=int(wait) if isinstance(wait := self.n_iter_no_change, Integral) else wait,
            deadline=deadline,
            earlier=earlier,
            callbacks=callbacks,
            verbose=self.verbose,
            as_estimator=lambda *fit: copy.copy(self)._adopt(self._complete(*fit)),
        )
        with Threads(usable_threads(self.n_jobs)) as threads:
            model = (fit_auto if automatic else fit_single)(context, threads)
            return self._adopt(self._complete(model, context, threads))

    def _weigh(
        self, dataset: Dataset, validation: Dataset | None, target: Target
    ) -> tuple[Dataset, Dataset | None]:
        """Return both sets with the weights that they are trained and judged with."""
        return dataset, validation

    def _complete(self, model: FittedModel, context: FitContext, threads: Threads) -> FittedModel:
        """Add what the task needs beside the trees."""
        return model

    def _is_automatic(self) -> bool:
        """Say whether `fit` follows the recipe. The textbook methods have textbook defaults."""
        return is_automatic(self.n_estimators) and self._choose_method() == "newton"

    def _uses_groups(self, has_validation: bool = False) -> bool:
        return self.cv is not None or (self._is_automatic() and not has_validation)

    def _require_effect(self, automatic: bool, given: FitArguments, held: FitArguments) -> None:
        if given.groups is not None and not self._uses_groups(held.X is not None):
            raise ValueError("groups has no effect without folds. Set cv, or leave groups out.")
        if held.groups is not None and self._task != "ranking":
            raise ValueError("groups_val has no effect except in a ranker. Leave it out.")
        if isinstance(self.n_iter_no_change, Integral) and held.X is None and not automatic:
            warnings.warn(
                "Without a validation set, n_iter_no_change watches the training loss, which does "
                "not show overfitting. Pass X_val and y_val to fit.",
                stacklevel=4,
            )
        owner: type = type(self)
        own = self._losses[self.loss].parameters() if isinstance(self.loss, str) else []
        for loss, kind in self._losses.items():
            for name in kind.parameters():
                default = parameters_of(owner)[name].default
                if name not in own and np.asarray(getattr(self, name)).tolist() != default:
                    raise ValueError(f"{name} has no effect unless loss={loss!r}. Set that too.")

    def _resolve(self, dataset: Dataset, target: Target, earlier: FittedModel | None) -> Settings:
        n_columns, methods = dataset.source.n_columns, target.loss.methods
        if isinstance(self.max_features, Integral) and int(self.max_features) > n_columns:
            raise ValueError(
                f"max_features is {self.max_features}, but X has only {n_columns} columns."
            )
        if (method := self._choose_method()) not in methods:
            usable = " or ".join(map(repr, methods))
            raise ValueError(
                f"loss={target.loss_name!r} needs method={usable}, not {self.method!r}."
            )
        settings = resolve(self, method, len(dataset), target.loss.default_params()).replace(
            monotonic_cst=read_monotonic(self.monotonic_cst, dataset.source, target),
            interaction_cst=read_interactions(self.interaction_cst, dataset.source),
        )
        if earlier is None or isinstance(self.random_state, Integral):
            return settings
        return settings.replace(random_state=earlier.settings["random_state"])


def _parse_as_fitted(schema: Schema, dataset: Dataset) -> Dataset:
    parse = partial(parse_as_fitted, schema)
    return dataset.with_source(parse(dataset.source), parse)
