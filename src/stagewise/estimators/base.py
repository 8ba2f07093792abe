"""What the estimators share: `fit`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any, Self

from stagewise.clock import Deadline
from stagewise.data.source import open_source
from stagewise.estimators.arguments import (
    Target,
    find_categorical,
    read_examples,
    read_folds,
    read_groups,
    read_validation,
)
from stagewise.estimators.automatic import fit_automatically
from stagewise.estimators.callbacks import Callback
from stagewise.estimators.fitting import fit_single
from stagewise.estimators.inspecting import InspectableEstimator
from stagewise.estimators.request import Request
from stagewise.estimators.summary import Summary, summarise
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel
from stagewise.params.declaration import check_parameters
from stagewise.params.settings import Settings, is_automatic, resolve
from stagewise.threads import Threads, usable_threads
from stagewise.training.examples import Examples


class GradientBoosting(InspectableEstimator, ABC):
    """The base of the estimators."""

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
        callbacks: Sequence[Callback] | Callback | None = None,
    ) -> Self:
        """Fit the model. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array, sparse matrix, data frame or dict of columns
            Numbers, booleans, text, categories, dates or durations. Values may be missing.
        y : array of shape (rows,)
            The targets.
        sample_weight : array of shape (rows,), optional
            Non-negative weights. Rows of weight zero are left out.
        offset : array of shape (rows,), or (rows, classes) for more than two classes, optional
            A known part of each row's raw score. Prediction then needs one too.
        groups : array of shape (rows,), optional
            Rows with the same value, such as one patient's visits, stay in one fold.
        X_val, y_val, sample_weight_val, offset_val : optional
            A validation set. Its loss chooses the best round, and ends the fit once it has not
            improved for `n_iter_no_change` rounds.
        callbacks : list of functions, optional
            Each is given a `Progress` after every round, and may return True to stop.
        """
        check_parameters(self)
        deadline = Deadline.after(self.time_limit)
        automatic = self._is_automatic()
        earlier = self._model if self.warm_start and self.__sklearn_is_fitted__() else None
        source = open_source(X) if earlier is None else self._open(X)
        source = source if self.cv is None and not automatic else source.read_once()
        read_target = partial(self._read_target, y, source.n_rows)
        examples, target = read_examples(source, read_target, sample_weight, offset)
        automatic &= len(examples) > 1  # One row can spare none to judge by.
        names = source.names if earlier is None else earlier.schema.names
        given = X_val, y_val, sample_weight_val, offset_val
        validation = read_validation(*given, examples, target, names)
        self._require_effect(automatic, groups, validation)
        _require_continuable(earlier, automatic)
        settings = self._resolve(examples, target, earlier)
        by_class, seed = target.classes is not None, settings.random_state
        numbers = read_groups(groups, examples)
        request = Request(
            examples=examples,
            target=target,
            target_name=name if isinstance(name := getattr(y, "name", None), str) else None,
            categorical=find_categorical(self.categorical_features, source),
            settings=settings,
            given={name for name, value in self.get_params().items() if not is_automatic(value)},
            groups=numbers,
            folds=read_folds(self.cv, (X, y, groups), examples, numbers, by_class, seed),
            validation=validation,
            patience=int(wait) if isinstance(wait := self.n_iter_no_change, Integral) else wait,
            deadline=deadline,
            earlier=earlier,
            callbacks=[callbacks] if callable(callbacks) else list(callbacks or ()),
            verbose=self.verbose,
            as_estimator=lambda model: copy.copy(self)._adopt(model),
        )
        with Threads(usable_threads(self.n_jobs)) as threads:
            return self._adopt((fit_automatically if automatic else fit_single)(request, threads))

    def summary(self) -> Summary:
        """Describe the model in a few lines: its loss, rounds, best round and predictors."""
        self._count_rounds(None)
        return summarise(self._model)

    @abstractmethod
    def _read_target(self, y: Any, n_rows: int, rows: Array | slice) -> Target:
        """Check all of `y`, and keep the given rows of it."""

    def _is_automatic(self) -> bool:
        """Say whether `fit` follows the recipe. The textbook methods have textbook defaults."""
        method = self._losses[self.loss].methods[0] if self.method == "auto" else self.method
        return is_automatic(self.n_estimators) and method == "newton"

    def _makes_folds(self, has_validation: bool = False) -> bool:
        return self.cv is not None or (self._is_automatic() and not has_validation)

    def _require_effect(self, automatic: bool, groups: Any, validation: Examples | None) -> None:
        if groups is not None and not self._makes_folds(validation is not None):
            raise ValueError("groups has no effect without folds. Set cv, or leave groups out.")
        if isinstance(self.n_iter_no_change, Integral) and validation is None and not automatic:
            raise ValueError(
                "n_iter_no_change has no effect without a validation set. Pass X_val and y_val to "
                'fit, or leave it at "auto".'
            )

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
        settings = resolve(self, method, len(examples))
        if earlier is None:
            return settings
        _require_same_task(earlier, settings, target, examples.offsets is not None)
        if isinstance(self.random_state, Integral):
            return settings
        return settings.replace(random_state=earlier.settings["random_state"])


def _require_continuable(earlier: FittedModel | None, automatic: bool) -> None:
    if earlier is not None and (automatic or "styles" in earlier.settings):
        raise ValueError(
            "warm_start adds rounds to a single model, so both fits need a number for "
            'n_estimators, not "auto". Set warm_start=False to fit a new model.'
        )


def _require_same_task(
    earlier: FittedModel, settings: Settings, target: Target, has_offset: bool
) -> None:
    if settings.n_estimators < earlier.forest.n_rounds:
        raise ValueError(
            f"With warm_start, n_estimators counts all rounds, so it must be at least the "
            f"{earlier.forest.n_rounds} already fitted, not {settings.n_estimators}."
        )
    classes = [None if own is None else own.tolist() for own in (earlier.classes, target.classes)]
    for subject, before, now in (
        ("loss", earlier.settings["loss"], target.loss_name),
        ("classes", *classes),
        ("use of an offset", earlier.needs_offset, has_offset),
    ):
        if before != now:
            raise ValueError(f"warm_start needs the same {subject}: {before!r}, not {now!r}.")
