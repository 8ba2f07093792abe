"""What the estimators share: fitting, raw scores and influence."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from stagewise.data.table import Table, as_table
from stagewise.data.targets import as_numbers
from stagewise.data.weights import prepare_weights
from stagewise.estimators.progress import progress_bar
from stagewise.jit import Array
from stagewise.losses import Loss
from stagewise.model.forest import Forest
from stagewise.model.prediction import Predictor
from stagewise.params.boosting import BoostingParams
from stagewise.params.declaration import parameters_of, require_known
from stagewise.params.settings import Settings, resolve
from stagewise.threads import Threads, usable_threads
from stagewise.training.boosting import Booster, TrainingData


@dataclasses.dataclass(frozen=True)
class Target:
    """A checked `y`, and the loss that will be fitted to it."""

    values: Array
    loss: Loss
    attributes: dict[str, Any]
    """What the fitted estimator says about it, such as `classes_`."""


class GradientBoosting(BoostingParams, BaseEstimator, ABC):
    """The base of the estimators."""

    loss: str

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> Self:
        """Fit the model. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array, data frame or dict of columns
            Numbers or booleans. NaN and null are missing values.
        y : array of shape (rows,)
            The targets.
        sample_weight : array of shape (rows,), optional
            Non-negative weights. Rows of weight zero are left out.
        offset : array of shape (rows,), or (rows, classes) for more than two classes, optional
            A known part of each row's raw score. Prediction then needs one too.
        """
        for parameter in parameters_of(type(self)).values():
            parameter.check(getattr(self, parameter.name))
        data, target = self._prepare(X, y, sample_weight, offset)
        settings = resolve(self, self._choose_method(target.loss), data.table.n_rows)
        forest, losses = self._boost(data, target.loss, settings)
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(target.attributes)
        self.forest_, self.train_loss_ = forest, np.array(losses)
        self.params_ = {"loss": self.loss, **dataclasses.asdict(settings)}
        self.n_estimators_ = self.best_iteration_ = forest.n_rounds
        self.n_features_in_, self._column_names = data.table.n_columns, data.table.names
        if self._column_names and all(isinstance(name, str) for name in self._column_names):
            self.feature_names_in_ = np.array(self._column_names, object)
        self._loss, self._needs_offset = target.loss, offset is not None
        self._predictor = Predictor(forest)
        return self

    @property
    def feature_importances_(self) -> Array:
        """Each column's share of the gain of all splits."""
        n_rounds = self._count_rounds(None)
        return self.forest_.gain_shares(n_rounds)

    def relative_influence(self, n_trees: int | None = None) -> dict[Hashable, float]:
        """Map each column's name to its percentage of the gain, largest first, as gbm does."""
        n_rounds = self._count_rounds(n_trees)
        shares = self.forest_.gain_shares(n_rounds)
        names = self._column_names or [f"x{column}" for column in range(len(shares))]
        ranked = np.argsort(-shares, kind="stable")
        return {names[column]: 100 * float(shares[column]) for column in ranked}

    def set_params(self, **params: Any) -> Self:
        """Set parameters by name."""
        require_known(type(self), params.keys() - self.get_params().keys(), ValueError)
        super().set_params(**params)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "forest_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in super().__getstate__().items() if name != "_predictor"
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__():
            self._predictor = Predictor(self.forest_)

    @abstractmethod
    def _read_target(self, y: Any, n_rows: int, rows: Array | slice) -> Target:
        """Check all of `y`, and keep the given rows of it."""

    def _prepare(self, X: Any, y: Any, weight: Any, offset: Any) -> tuple[TrainingData, Target]:
        table = as_table(X)
        if isinstance(self.max_features, Integral) and int(self.max_features) > table.n_columns:
            raise ValueError(
                f"max_features is {self.max_features}, but X has only {table.n_columns} columns."
            )
        if weight is not None:
            weight = as_numbers("sample_weight", weight, (table.n_rows,))
        weights, selection = prepare_weights(weight, table.n_rows)
        rows = slice(None) if selection is None else selection
        target = self._read_target(y, table.n_rows, rows)
        offsets = _read_offsets(offset, table.n_rows, target.loss.n_outputs)
        offsets = None if offsets is None else offsets[:, rows]
        return TrainingData(table.select(selection), target.values, weights, offsets), target

    def _choose_method(self, loss: Loss) -> str:
        if self.method not in ("auto", *loss.methods):
            usable = " or ".join(map(repr, loss.methods))
            raise ValueError(f"loss={self.loss!r} needs method={usable}, not {self.method!r}.")
        return loss.methods[0] if self.method == "auto" else self.method

    def _boost(
        self, data: TrainingData, loss: Loss, settings: Settings
    ) -> tuple[Forest, list[float]]:
        bar = progress_bar(settings.n_estimators, self.verbose)
        with bar, Threads(usable_threads(self.n_jobs)) as threads:
            booster = Booster(data, loss, settings, threads)
            for _ in range(settings.n_estimators):
                booster.add_round()
                bar.set_postfix_str(f"loss {booster.losses[-1]:.5g}", refresh=False)
                bar.update()
        return booster.forest(), booster.losses

    def _count_rounds(self, n_trees: Any) -> int:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        if n_trees is None:
            return self.best_iteration_
        whole = isinstance(n_trees, Integral) and not isinstance(n_trees, bool)
        if not whole or not 0 <= n_trees <= self.n_estimators_:
            raise ValueError(
                f"n_trees must be an integer from 0 to {self.n_estimators_}, the rounds that were "
                f"fitted, not {n_trees!r}."
            )
        return int(n_trees)

    def _read_rows(self, X: Any, n_trees: Any, offset: Any) -> tuple[Table, Array | None, int]:
        n_rounds = self._count_rounds(n_trees)
        table = as_table(X, self._column_names)
        if table.n_columns != self.n_features_in_:
            raise ValueError(
                f"X has {table.n_columns} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        if offset is None and self._needs_offset:
            raise ValueError(
                "The model was fitted with an offset. Pass offset= for these rows too."
            )
        return table, _read_offsets(offset, table.n_rows, self._loss.n_outputs), n_rounds

    def _scores(self, X: Any, n_trees: Any, offset: Any) -> Array:
        rows = self._read_rows(X, n_trees, offset)
        return self._predictor.scores(*rows, self.n_jobs)

    def _staged_scores(self, X: Any, n_trees: Any, offset: Any) -> Iterator[Array]:
        rows = self._read_rows(X, n_trees, offset)
        return self._predictor.staged_scores(*rows)


def _read_offsets(offset: Any, n_rows: int, n_outputs: int) -> Array | None:
    if offset is None:
        return None
    shape = (n_rows,) if n_outputs == 1 else (n_rows, n_outputs)
    offsets = as_numbers("offset", offset, shape)
    return np.ascontiguousarray(offsets.reshape(n_rows, n_outputs).T, np.float64)
