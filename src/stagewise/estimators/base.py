"""What the estimators share: `fit`."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from stagewise.clock import Deadline
from stagewise.data.source import Source, open_source
from stagewise.data.weights import read_weights
from stagewise.estimators.arguments import (
    Given,
    find_categorical,
    open_validation,
    read_folds,
    read_groups,
    to_examples,
)
from stagewise.estimators.automatic import fit_automatically
from stagewise.estimators.callbacks import Callback
from stagewise.estimators.constraints import read_interactions, read_monotonic
from stagewise.estimators.exporting import ExportingEstimator
from stagewise.estimators.fitting import fit_single
from stagewise.estimators.request import Request
from stagewise.estimators.resuming import require_continuable, require_same_task
from stagewise.estimators.summary import Summary, summarise
from stagewise.estimators.target import Target, count_targets, name_targets
from stagewise.losses import BaseLoss
from stagewise.losses.custom import name_loss
from stagewise.model.fitted import FittedModel
from stagewise.params.declaration import check_parameters, parameters_of
from stagewise.params.settings import Settings, is_automatic, resolve
from stagewise.threads import Threads, usable_threads
from stagewise.training.examples import Examples


class GradientBoosting(ExportingEstimator):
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
            Numbers, booleans, text, categories, dates or durations. Values may be missing.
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
        deadline, automatic = Deadline.after(self.time_limit), self._is_automatic()
        given = Given(X, y, sample_weight, offset, exposure, groups)
        earlier = self._model if self.warm_start and self.__sklearn_is_fitted__() else None
        source = open_source(X) if earlier is None else self._open(X)
        source = source if self.cv is None and not automatic else source.read_once()
        examples, target = self._read_training(source, given, earlier)
        units = target.loss.units(examples.targets) if X_val is None else None
        # One row, or one query, can spare none to judge by.
        automatic &= len(examples) > 1 and (units is None or bool(np.ptp(units)))
        held = Given(X_val, y_val, sample_weight_val, offset_val, exposure_val, groups_val)
        validation = self._read_validation(held, given, source, target, earlier)
        self._require_effect(automatic, given, held)
        require_continuable(earlier, automatic)
        settings = self._resolve(examples, target, earlier)
        if earlier is not None:
            require_same_task(earlier, settings, target, given)
        rows = slice(None) if examples.rows is None else examples.rows
        numbers = None if groups is None else read_groups(groups, source.n_rows, rows)
        strata, seed = target.loss.strata(examples.targets), settings.random_state
        chosen = {name for name, value in self.get_params().items() if not is_automatic(value)}
        weighed, weighed_validation = self._weigh(examples, validation, target)

        def complete(model: FittedModel) -> FittedModel:
            return self._complete(model, request, examples, validation, threads)

        request = Request(
            examples=weighed,
            target=target,
            has_offset=offset is not None,
            has_exposure=exposure is not None,
            categorical=find_categorical(self.categorical_features, source),
            settings=settings,
            given=chosen | target.loss.automatic().keys(),
            groups=numbers,
            folds=read_folds(self.cv, given, examples, numbers, strata, seed),
            validation=weighed_validation,
            patience=int(wait) if isinstance(wait := self.n_iter_no_change, Integral) else wait,
            deadline=deadline,
            earlier=earlier,
            callbacks=[callbacks] if callable(callbacks) else list(callbacks or ()),
            verbose=self.verbose,
            as_estimator=lambda model: copy.copy(self)._adopt(complete(model)),
        )
        with Threads(usable_threads(self.n_jobs)) as threads:
            model = (fit_automatically if automatic else fit_single)(request, threads)
            return self._adopt(complete(model))

    def summary(self) -> Summary:
        """Describe the model in a few lines: its loss, rounds, best round and predictors."""
        self._count_rounds(None)
        return summarise(self._model)

    def _weigh(
        self, examples: Examples, validation: Examples | None, target: Target
    ) -> tuple[Examples, Examples | None]:
        """Return both sets with the weights that they are trained and judged with."""
        return examples, validation

    def _complete(
        self,
        model: FittedModel,
        request: Request,
        examples: Examples,
        validation: Examples | None,
        threads: Threads,
    ) -> FittedModel:
        """Add what the task needs beside the trees, from both sets with the user's own weights."""
        return model

    def _is_automatic(self) -> bool:
        """Say whether `fit` follows the recipe. The textbook methods have textbook defaults."""
        kind = self._losses[self.loss] if isinstance(self.loss, str) else BaseLoss
        method = kind.methods[0] if self.method == "auto" else self.method
        return is_automatic(self.n_estimators) and method == "newton"

    def _uses_groups(self, has_validation: bool = False) -> bool:
        return self.cv is not None or (self._is_automatic() and not has_validation)

    def _read_training(
        self, source: Source, given: Given, earlier: FittedModel | None
    ) -> tuple[Examples, Target]:
        kept = read_weights(given.sample_weight, source.n_rows)
        values, classes = self._read_target(given, source.n_rows, kept[1], None)
        options, n_targets = self.get_params(), count_targets(values)
        if earlier is not None and earlier.n_targets == n_targets:
            options |= {
                name: own
                for name, own in earlier.settings.items()
                if is_automatic(options.get(name))
            }
        loss = self._make_loss(
            self.loss, options, 0 if classes is None else len(classes), n_targets
        )
        target = Target(loss, name_loss(self.loss), classes, n_targets, name_targets(given.y))
        examples = to_examples(source, given, target, values, kept)
        settled = loss.settled(values, examples.weights.values, examples.offsets)
        return examples, replace(target, loss=settled)

    def _read_validation(
        self, held: Given, given: Given, source: Source, target: Target, earlier: FittedModel | None
    ) -> Examples | None:
        names = source.names if earlier is None else earlier.schema.names
        try:
            own = open_validation(held, given, source.n_columns, names)
            return None if own is None else self._match_examples(own, held, target)
        except ValueError as error:
            raise ValueError(f"In the validation set (X_val, y_val): {error}") from error

    def _require_effect(self, automatic: bool, given: Given, held: Given) -> None:
        if given.groups is not None and not self._uses_groups(held.X is not None):
            raise ValueError("groups has no effect without folds. Set cv, or leave groups out.")
        if held.groups is not None and self._task != "ranking":
            raise ValueError("groups_val has no effect except in a ranker. Leave it out.")
        if isinstance(self.n_iter_no_change, Integral) and held.X is None and not automatic:
            warnings.warn(
                "Without a validation set, n_iter_no_change watches the training loss, which does "
                "not show overfitting. Pass X_val and y_val to fit.",
                stacklevel=3,
            )
        owner: type = type(self)
        for loss, kind in self._losses.items():
            for name in kind.parameters() if loss != self.loss else ():
                if not np.array_equal(getattr(self, name), parameters_of(owner)[name].default):
                    raise ValueError(f"{name} has no effect unless loss={loss!r}. Set that too.")

    def _resolve(self, examples: Examples, target: Target, earlier: FittedModel | None) -> Settings:
        n_columns, methods = examples.source.n_columns, target.loss.methods
        if isinstance(self.max_features, Integral) and int(self.max_features) > n_columns:
            raise ValueError(
                f"max_features is {self.max_features}, but X has only {n_columns} columns."
            )
        if self.method not in ("auto", *methods):
            usable = " or ".join(map(repr, methods))
            raise ValueError(
                f"loss={target.loss_name!r} needs method={usable}, not {self.method!r}."
            )
        method = methods[0] if self.method == "auto" else self.method
        settings = resolve(self, method, len(examples), target.loss.automatic()).replace(
            monotonic_cst=read_monotonic(self.monotonic_cst, examples.source, target),
            interaction_cst=read_interactions(self.interaction_cst, examples.source),
        )
        if earlier is None or isinstance(self.random_state, Integral):
            return settings
        return settings.replace(random_state=earlier.settings["random_state"])
