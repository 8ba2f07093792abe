"""What the estimators share: fitting, raw scores, influence and saving."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from stagewise.data.source import Source, open_source
from stagewise.data.table import Table
from stagewise.data.targets import as_offsets
from stagewise.estimators.callbacks import Callback, Progress
from stagewise.estimators.fitting import Fit, Target
from stagewise.estimators.progress import progress_bar
from stagewise.files import FilePath
from stagewise.jit import Array
from stagewise.losses import Loss
from stagewise.model.document import to_document, write_value
from stagewise.model.file import write_file
from stagewise.model.fitted import FittedModel
from stagewise.params.boosting import BoostingParams
from stagewise.params.declaration import check_parameters, parameters_of, require_known
from stagewise.threads import Threads, usable_threads
from stagewise.training.boosting import Booster


class GradientBoosting(BoostingParams, BaseEstimator, ABC):
    """The base of the estimators."""

    loss: str
    _task: ClassVar[str]
    _losses: ClassVar[dict[str, type[Loss]]]

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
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
        callbacks : list of functions, optional
            Each is given a `Progress` after every round, and may return True to stop.
        """
        check_parameters(self)
        callbacks = [callbacks] if callable(callbacks) else list(callbacks or ())
        earlier = self._model if self.warm_start and self.__sklearn_is_fitted__() else None
        source = open_source(X) if earlier is None else self._open(X)
        read_target = partial(self._read_target, y, source.n_rows)
        fit = Fit(self, source, read_target, sample_weight, offset, earlier)
        name = getattr(y, "name", None)
        return self._adopt(self._boost(fit, name if isinstance(name, str) else None, callbacks))

    @property
    def feature_importances_(self) -> Array:
        """Each column's share of the gain of all splits."""
        n_rounds = self._count_rounds(None)
        return self._model.gain_shares(n_rounds)

    def relative_influence(self, n_trees: int | None = None) -> dict[Hashable, float]:
        """Map each column's name to its percentage of the gain, largest first, as gbm does."""
        n_rounds = self._count_rounds(n_trees)
        shares = self._model.gain_shares(n_rounds)
        names = self.schema_.names or [f"x{column}" for column in range(len(shares))]
        ranked = np.argsort(-shares, kind="stable")
        return {names[column]: 100 * float(shares[column]) for column in ranked}

    def save(self, path: FilePath) -> None:
        """Write the whole estimator to a JSON file, atomically. `stagewise.load` reads it."""
        self._count_rounds(None)
        check_parameters(self)
        params = {name: getattr(self, name) for name in parameters_of(type(self))}
        if isinstance(self.random_state, np.random.RandomState):
            params["random_state"] = self.params_["random_state"]
        written = {name: write_value(value) for name, value in params.items()}
        write_file(path, {"task": self._task, "params": written, **to_document(self._model)})

    def set_params(self, **params: Any) -> Self:
        """Set parameters by name."""
        require_known(type(self), params.keys() - self.get_params().keys(), ValueError)
        super().set_params(**params)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    @abstractmethod
    def _read_target(self, y: Any, n_rows: int, rows: Array | slice) -> Target:
        """Check all of `y`, and keep the given rows of it."""

    def _boost(
        self, fit: Fit, target_name: str | None, callbacks: Sequence[Callback]
    ) -> FittedModel:
        done = 0 if fit.earlier is None else fit.earlier.forest.n_rounds
        total = fit.settings.n_estimators
        if fit.earlier is not None and done == total:
            return fit.earlier
        bar = progress_bar(total - done, self.verbose)
        with bar, Threads(usable_threads(self.n_jobs)) as threads:
            booster = Booster(fit.data, fit.target.loss, fit.settings, threads, fit.earlier)

            def snapshot() -> GradientBoosting:
                return copy.copy(self)._adopt(fit.model(booster, target_name))

            for number in range(done + 1, total + 1):
                booster.add_round()
                if not bar.disable:
                    bar.set_postfix_str(f"loss {booster.losses[-1]:.5g}", refresh=False)
                    bar.update()
                if not callbacks:
                    continue
                progress = Progress(number, total, booster.losses[-1], snapshot)
                answers = [callback(progress) for callback in callbacks]
                if any(isinstance(answer, bool | np.bool_) and answer for answer in answers):
                    break
        booster.release_rows()
        return fit.model(booster, target_name)

    def _adopt(self, model: FittedModel) -> Self:
        """Become a fitted model."""
        self._model, self.schema_, self.forest_ = model, model.schema, model.forest
        self.params_, self.train_loss_ = dict(model.settings), model.train_loss
        self.n_estimators_ = self.best_iteration_ = model.forest.n_rounds
        self.n_features_in_, names = model.schema.n_columns, model.schema.names
        self.__dict__.pop("feature_names_in_", None)
        if names and all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, object)
        if model.classes is not None:
            self.classes_ = model.classes
        n_classes = 0 if model.classes is None else len(model.classes)
        self._loss = self._losses[model.settings["loss"]](n_classes)
        return self

    def _count_rounds(self, n_trees: Any) -> int:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        if n_trees is None:
            return self.best_iteration_
        whole = isinstance(n_trees, Integral) and not isinstance(n_trees, bool)
        if not whole or not 0 <= n_trees <= self.forest_.n_rounds:
            raise ValueError(
                f"n_trees must be an integer from 0 to {self.forest_.n_rounds}, the rounds that "
                f"were fitted, not {n_trees!r}."
            )
        return int(n_trees)

    def _open(self, X: Any) -> Source:
        source = open_source(X, self.schema_.names)
        if source.n_columns != self.schema_.n_columns:
            raise ValueError(
                f"X has {source.n_columns} features, but {type(self).__name__} is expecting "
                f"{self.schema_.n_columns} features as input."
            )
        return source

    def _read_rows(self, X: Any, n_trees: Any, offset: Any) -> tuple[Table, Array | None, int]:
        n_rounds = self._count_rounds(n_trees)
        table = self.schema_.read(self._open(X))
        if offset is None and self._model.needs_offset:
            raise ValueError(
                "The model was fitted with an offset. Pass offset= for these rows too."
            )
        return table, as_offsets(offset, table.n_rows, self._loss.n_outputs), n_rounds

    def _scores(self, X: Any, n_trees: Any, offset: Any) -> Array:
        rows = self._read_rows(X, n_trees, offset)
        return self._model.predictor.scores(*rows, self.n_jobs)

    def _staged_scores(self, X: Any, n_trees: Any, offset: Any) -> Iterator[Array]:
        rows = self._read_rows(X, n_trees, offset)
        return self._model.predictor.staged_scores(*rows)
