"""What the estimators share: `fit`, which checks its arguments and chooses how to train."""

import copy
import warnings
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from numbers import Integral
from types import MappingProxyType
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import get_config
from sklearn.base import clone

from stagewise.callbacks import Callback
from stagewise.clock import Deadline
from stagewise.context import FitContext, Target, count_targets, name_targets
from stagewise.data.cell_formats import TableFormat
from stagewise.data.parsing import ParsedTable, infer_types, parse_as_fitted
from stagewise.data.schema import Schema
from stagewise.data.schema_inference import ColumnRoles
from stagewise.data.source import Source
from stagewise.data.weights import read_weights
from stagewise.dataset import Dataset
from stagewise.drift.summarising import add_summary, draw_sample
from stagewise.estimators.arguments import (
    FitArguments,
    find_group_columns,
    find_listed,
    has_validation,
    is_distributed,
    open_table,
    read_folds,
    read_groups,
    read_interactions,
    read_monotonic,
    require_width,
    to_dataset,
    warn_of_reordered_index,
)
from stagewise.estimators.compacting import CompactingEstimator
from stagewise.estimators.distributed import (
    DistributedRows,
    gather_labels,
    open_on_cluster,
    require_distributable,
)
from stagewise.estimators.explaining import ExplainingEstimator
from stagewise.estimators.exporting import ExportingEstimator
from stagewise.estimators.fitting import fit_single, require_continuable, require_same_task
from stagewise.estimators.inspecting import InspectableEstimator
from stagewise.estimators.keywords import checks_keywords, require_own_callbacks
from stagewise.estimators.named_columns import Names, find_names, list_predictors
from stagewise.estimators.summary import Summary, summarise
from stagewise.forecast.errors import add_named_time
from stagewise.forecast.fit import fit_default
from stagewise.forecast.time_column import find_named_column, read_times, require_times
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.losses.choosing import name_loss
from stagewise.model.fitted import FittedModel
from stagewise.params.declaration import check_parameters, parameters_of
from stagewise.params.limits import MAX_SCORES, require_within
from stagewise.params.settings import Settings, is_automatic, resolve
from stagewise.preprocessing.preparation import find_schema
from stagewise.scoring.rounds import Scoring
from stagewise.scoring.scorers import ignoring_undefined
from stagewise.threads import Threads, usable_threads

_FEWER_SCORES = "Fit a sample of the rows, or fewer classes or targets."


class GradientBoosting(
    InspectableEstimator, ExplainingEstimator, ExportingEstimator, CompactingEstimator
):
    """The base of the estimators."""

    _forecasts: ClassVar[bool] = False
    """Whether its default model looks for a time column, and forecasts by one."""
    __metadata_request__fit = MappingProxyType({"groups": True})

    @checks_keywords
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

        `sample_weight`, `offset`, `exposure` and `groups` may each be the name of a column of `X`,
        which is then no predictor. Later calls, and `X_val`, read the column of that name.

        Parameters
        ----------
        X : array, sparse matrix, data frame or dict of columns
            Numbers, booleans, text, categories, dates or durations. Values may be missing. A long
            Polars `LazyFrame` is read in batches, and a Dask collection stays on its cluster.
        y : array of shape (rows,), or (rows, targets)
            The targets: numbers, classes, columns of either, relevances, or times and events.
        sample_weight : array of shape (rows,) or name, optional
            Non-negative weights. Rows of weight zero are left out.
        offset : array of shape (rows,) or name, optional
            A known part of each row's raw score. Prediction then needs one too. Several outputs
            take the shape (rows, outputs), or a list of names.
        exposure : array of shape (rows,) or name, optional
            With a log link, a positive multiplier of each row's mean. Prediction needs one too.
        groups : array of shape (rows,) or name, optional
            Rows with the same value, such as one patient's visits, stay in one fold. A ranker's
            groups are its queries.
        X_val, y_val, sample_weight_val, offset_val, exposure_val, groups_val : optional
            A validation set. Its loss, or `scoring`, chooses the best round, and ends the fit once
            it has not improved for `n_iter_no_change` rounds.
        callbacks : list of functions, optional
            Each is given a `Progress` after every round, and may return True to stop.
        """
        check_parameters(self)
        X, table_format = X if isinstance(X, ParsedTable) else (X, None)
        given = FitArguments(X, y, sample_weight, offset, exposure, groups)
        held = FitArguments(X_val, y_val, sample_weight_val, offset_val, exposure_val, groups_val)
        if is_distributed(X):
            require_distributable(self)
        elif is_distributed(X_val):
            raise ValueError("X_val is on a cluster, but X is not. Call X_val.compute() first.")
        for arguments in given, held:
            warn_of_reordered_index(arguments, stacklevel=4)
        callbacks = [callbacks] if callable(callbacks) else list(callbacks or ())
        require_own_callbacks(callbacks)
        with ExitStack() as cleanup:
            given, held = given.collected(), held.collected()
            context = self._read_arguments(given, held, table_format, callbacks, cleanup)
            context = self._check_context(context)
            if context.scoring is not None:
                cleanup.enter_context(ignoring_undefined())
            with Threads(usable_threads(self.n_jobs)) as threads:
                model = (fit_default if context.is_auto else fit_single)(context, threads)
                return self._finish(model, context, threads)

    def summary(self) -> Summary:
        """Describe the model in a few lines: its loss, rounds, best round and predictors."""
        self._count_rounds(None)
        return summarise(self._model, getattr(self, "threshold_", None))

    def _read_arguments(
        self,
        given: FitArguments,
        held: FitArguments,
        table_format: TableFormat | None,
        callbacks: Sequence[Callback],
        cleanup: ExitStack,
    ) -> FitContext:
        """Check the training and validation sets. `cleanup` frees what they hold on a cluster."""
        deadline = Deadline.after(self.time_limit)
        earlier = self._model if self.warm_start and self.__sklearn_is_fitted__() else None
        named = {**({} if earlier is None else self._named_columns), **find_names(given)}
        given = self._read_named(given, self._uses_groups(held.X is not None), named)
        predictors = earlier.schema.names if earlier else list_predictors(given.X, named, self)
        if self.cv is not None or given.groups is not None:  # They need all the labels together.
            given = gather_labels(given, predictors, cleanup)
        dataset, target = self._read_training(given, predictors, earlier, cleanup)
        time_column = find_named_column(self.time_column, dataset.source)
        categorical = find_listed("categorical_features", self.categorical_features, dataset.source)
        text = find_listed("text_features", self.text_features, dataset.source)
        dataset, table_format = _parse_text(dataset, categorical | text, table_format, earlier)
        is_auto = self._is_automatic() and _can_hold_out(dataset, target, held.X is not None)
        validation = self._read_validation(
            held, given, named, dataset.source, target, earlier, cleanup
        )
        self._require_effect(is_auto, given, held, named)
        require_continuable(earlier, is_auto)
        settings = self._resolve(dataset, target, earlier)
        if earlier is not None:
            require_same_task(earlier, settings, target, given)
        if given.groups is not None:
            rows = slice(None) if dataset.rows is None else dataset.rows
            dataset = replace(dataset, units=read_groups(given.groups, dataset.source.n_rows, rows))
        monotone = {at for at, direction in enumerate(settings.monotonic_cst or ()) if direction}
        group_names = find_group_columns(given.groups, dataset)
        roles = ColumnRoles(
            categorical,
            group_names - {time_column},
            is_auto,
            monotone,
            time_column,
            text=None if is_automatic(self.text_features) else text,
        )
        makes_folds = isinstance(self.cv, Integral) or (is_auto and self.cv is None)
        dataset, schema = find_schema(dataset, roles, target.loss, makes_folds)
        schema = replace(schema, format=table_format)
        if validation is not None:
            validation = _parse_as_fitted(schema if earlier is None else earlier.schema, validation)
        if time_column is not None:
            require_times(schema, time_column, dataset)
        chosen = {name for name in vars(settings) if not is_automatic(getattr(self, name))}
        weighed, weighed_validation = self._weigh(dataset, validation, target)
        patience = self.n_iter_no_change
        times = None if time_column is None else partial(read_times, schema, time_column, dataset)
        return FitContext(
            dataset=weighed,
            target=target,
            has_offset=given.offset is not None,
            has_exposure=given.exposure is not None,
            has_groups=given.groups is not None,
            schema=schema,
            roles=roles,
            is_auto=is_auto,
            effort=self.effort,
            derives_inputs=bool(self.derived_inputs),
            settings=settings,
            given=chosen | target.loss.default_params().keys(),
            time_column=time_column,
            finds_time=self.time_column is not None,
            forecasts=self._forecasts,
            folds=read_folds(self.cv, given, dataset, target.loss, settings.random_state, times),
            has_forward_folds=time_column is not None and isinstance(self.cv, Integral),
            has_custom_folds=not isinstance(self.cv, Integral | None),
            validation=weighed_validation,
            unweighed=(dataset, validation),
            summary_rows=draw_sample(weighed, schema, target.loss.n_outputs),
            patience=int(patience) if isinstance(patience, Integral) else patience,
            deadline=deadline,
            earlier=earlier,
            callbacks=callbacks,
            verbose=self.verbose,
            as_estimator=lambda *fit: copy.copy(self)._finish(*fit),
            named_columns=named,
        )

    def _read_training(
        self,
        given: FitArguments,
        names: Sequence[Hashable] | None,
        earlier: FittedModel | None,
        cleanup: ExitStack,
    ) -> tuple[Dataset, Target]:
        if is_distributed(given.X):
            partitions = cleanup.enter_context(open_on_cluster(given))
            rows = DistributedRows(partitions, names, clone(self))
            if earlier is not None:
                require_width(rows.source, earlier.schema.n_columns)
            classes = rows.find_classes()
            target = self._choose_target(classes, rows.n_targets, rows.target_names, earlier)
            dataset = rows.read(target)
        else:
            source = open_table(given.X, names) if earlier is None else self._open_unparsed(given.X)
            source = source.read_once() if self.cv is not None or self._is_automatic() else source
            kept = read_weights(given.sample_weight, source.n_rows)
            values, classes = self._read_target(given, source.n_rows, kept[1], None)
            n_targets, target_names = count_targets(values), name_targets(given.y)
            target = self._choose_target(classes, n_targets, target_names, earlier)
            subject = f"{len(values):,} rows of {target.loss.n_outputs:,} outputs make {{}} scores"
            require_within(len(values) * target.loss.n_outputs, MAX_SCORES, subject, _FEWER_SCORES)
            dataset = to_dataset(source, given, target, values, kept)
            self._require_signal(dataset, "y", "groups")
        return dataset, replace(target, loss=target.loss.resolve_auto(dataset.labels))

    def _read_validation(
        self,
        held: FitArguments,
        given: FitArguments,
        named: Names,
        training: Source,
        target: Target,
        earlier: FittedModel | None,
        cleanup: ExitStack,
    ) -> Dataset | None:
        names = training.names if earlier is None else earlier.schema.names
        try:
            held = self._read_named(held, remembered=named)
            if not has_validation(held, given):
                return None
            held = held if held.groups is None else gather_labels(held, names, cleanup)
            if is_distributed(held.X):
                partitions = cleanup.enter_context(open_on_cluster(held))
                rows = DistributedRows(partitions, names, clone(self))
                require_width(rows.source, training.n_columns)
                return rows.read(target)
            require_width(source := open_table(held.X, names), training.n_columns)
            dataset = self._match_dataset(source, held, target)
        except ValueError as error:
            raise ValueError(f"In the validation set (X_val, y_val): {error}") from error
        self._require_signal(dataset, "y_val", "groups_val")
        return dataset

    def _check_context(self, context: FitContext) -> FitContext:
        """Refuse what a fit could not finish, before any training. Add its scorers."""
        if self.scoring is None:
            return context
        if not context.holds_rows_out:
            raise ValueError(
                "scoring has no effect without held-out rows. Set cv, pass X_val and y_val, or "
                'use n_estimators="auto".'
            )
        scorers = self.scoring if isinstance(self.scoring, list | tuple) else [self.scoring]
        target = context.target
        return replace(context, scoring=Scoring(scorers, self._task, target.loss, target.classes))

    def _choose_method(self) -> str:
        kind = self._losses[self.loss] if isinstance(self.loss, str) else BaseLoss
        return kind.methods[0] if self.method == "auto" else self.method

    def _require_signal(self, dataset: Dataset, y: str, groups: str) -> None:
        """Refuse rows from which nothing could be learnt, given the names of their arguments."""

    def _choose_target(
        self,
        classes: Array | None,
        n_targets: int,
        names: tuple[str, ...],
        earlier: FittedModel | None,
    ) -> Target:
        options = dict(vars(self))
        if earlier is not None and earlier.n_targets == n_targets:
            options |= {
                name: value
                for name, value in earlier.settings.items()
                if is_automatic(options.get(name))
            }
        n_classes = 0 if classes is None else len(classes)
        loss = self._make_loss(self.loss, options, n_classes, n_targets)
        return Target(loss, name_loss(self.loss), classes, n_targets, names)

    def _weigh(
        self, dataset: Dataset, validation: Dataset | None, target: Target
    ) -> tuple[Dataset, Dataset | None]:
        """Return both sets with the weights that they are trained and scored with."""
        return dataset, validation

    def _finish(self, model: FittedModel, context: FitContext, threads: Threads) -> Self:
        """Become the `model` of a fit, with all that is kept beside its trees."""
        model = self._complete(model, context, threads)
        if model is not context.earlier:
            model = add_summary(model, context, threads.size)
        return self._adopt(model)

    def _complete(self, model: FittedModel, context: FitContext, threads: Threads) -> FittedModel:
        """Add what the task needs beside the trees."""
        model = add_named_time(model, context, threads)
        has_held_out = model.out_of_fold is not None or context.validation is not None
        is_new = model is not context.earlier  # A warm start may have added nothing.
        return self._calibrate(model, context, threads) if has_held_out and is_new else model

    def _calibrate(self, model: FittedModel, context: FitContext, threads: Threads) -> FittedModel:
        """Learn from the held-out rows of a fit how wrong its `model` tends to be."""
        return model

    def _is_automatic(self) -> bool:
        """Say whether `fit` makes the default model. The textbook methods do not."""
        return is_automatic(self.n_estimators) and self._choose_method() == "newton"

    def _uses_groups(self, has_validation: bool = False) -> bool:
        return self.cv is not None or (self._is_automatic() and not has_validation)

    def _require_effect(
        self, is_auto: bool, given: FitArguments, held: FitArguments, named: Names
    ) -> None:
        # Groups that are named or routed may be meant for a splitter outside this fit.
        may_idle = "groups" in named or get_config()["enable_metadata_routing"]
        if given.groups is not None and not (may_idle or self._uses_groups(held.X is not None)):
            raise ValueError("groups has no effect without folds. Set cv, or leave groups out.")
        if held.groups is not None and self._task != "ranking":
            raise ValueError("groups_val has no effect except in a ranker. Leave it out.")
        if self.effort != "medium" and not self._is_automatic():
            raise ValueError(
                f"effort={self.effort!r} has no effect except in the default model, which needs "
                'n_estimators="auto" and method="newton". Leave it out.'
            )
        has_held_out = is_auto or held.X is not None or self.cv is not None
        if isinstance(self.n_iter_no_change, Integral) and not has_held_out:
            warnings.warn(
                "Without a validation set, n_iter_no_change watches the training loss, which does "
                "not show overfitting. Pass X_val and y_val to fit, or set cv.",
                stacklevel=5,
            )
        owner: type = type(self)
        used = self._losses[self.loss].parameters() if isinstance(self.loss, str) else []
        for loss, kind in self._losses.items():
            for name in kind.parameters():
                default = parameters_of(owner)[name].default
                if name not in used and np.asarray(getattr(self, name)).tolist() != default:
                    raise ValueError(f"{name} has no effect unless loss={loss!r}. Set that too.")

    def _resolve(self, dataset: Dataset, target: Target, earlier: FittedModel | None) -> Settings:
        n_columns, methods = dataset.source.n_columns, target.loss.methods
        for name in "max_features", "max_features_per_tree":
            if isinstance(count := getattr(self, name), Integral) and int(count) > n_columns:
                raise ValueError(f"{name} is {count}, but X has only {n_columns} columns.")
        if (method := self._choose_method()) not in methods:
            usable = " or ".join(map(repr, methods))
            raise ValueError(
                f"loss={target.loss_name!r} needs method={usable}, not {self.method!r}."
            )
        if self.min_hessian_leaf and method != "newton" and not target.loss.has_constant_hessian:
            raise ValueError(
                f"min_hessian_leaf needs method='newton', since the splits of {method!r} do not "
                "use the hessians. Use min_samples_leaf instead."
            )
        settings = resolve(self, method, len(dataset), target.loss.default_params()).replace(
            monotonic_cst=read_monotonic(self.monotonic_cst, dataset.source, target),
            interaction_cst=read_interactions(self.interaction_cst, dataset.source),
        )
        if earlier is None or isinstance(self.random_state, Integral):
            return settings
        return settings.replace(random_state=earlier.settings["random_state"])


def _can_hold_out(dataset: Dataset, target: Target, has_validation_set: bool) -> bool:
    """Say whether there are rows to validate on. One row, or one query, can spare none."""
    is_alone = not has_validation_set and len(dataset.targets)
    groups = target.loss.groups(dataset.targets) if is_alone else None
    return len(dataset) > 1 and (groups is None or bool(np.ptp(groups)))


def _parse_text(
    dataset: Dataset, categorical: set[int], known: TableFormat | None, earlier: FittedModel | None
) -> tuple[Dataset, TableFormat]:
    """Give the text columns their types, unless their format is `known`. Return that too."""
    if earlier is not None:
        return _parse_as_fitted(earlier.schema, dataset), earlier.schema.format
    if known is not None or dataset.source.is_matrix:
        return dataset, known or TableFormat()
    source, table_format, parse_partition = infer_types(dataset.source, categorical)
    return dataset.with_source(source, parse_partition), table_format


def _parse_as_fitted(schema: Schema, dataset: Dataset) -> Dataset:
    parse = partial(parse_as_fitted, schema)
    return dataset.with_source(parse(dataset.source), parse)
