"""An estimator as the holder of a fitted model: its attributes, raw scores and file."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from stagewise.data.source import Source, open_source
from stagewise.data.table import Table
from stagewise.data.targets import as_offsets
from stagewise.files import FilePath
from stagewise.jit import Array
from stagewise.losses import Loss
from stagewise.model.document import to_document, write_value
from stagewise.model.file import write_file
from stagewise.model.fitted import FittedModel
from stagewise.params.boosting import BoostingParams
from stagewise.params.declaration import check_parameters, require_known
from stagewise.params.splitters import describe_folds


class FittedEstimator(BoostingParams, BaseEstimator):
    """Parameters, and the model that was fitted with them."""

    loss: str
    _task: ClassVar[str]
    _losses: ClassVar[dict[str, type[Loss]]]

    @property
    def oof_prediction_(self) -> Array | None:
        """Each training row's prediction by the folds that held it out, or NaN if none did.

        A classifier gives probabilities, or raw scores where its loss has none.
        """
        self._count_rounds(None)
        if (kept := self._model.out_of_fold) is None:
            return None
        if self._loss.has_probabilities:
            values = self._loss.probabilities(kept.scores)
        else:
            values = kept.scores[0] if len(kept.scores) == 1 else kept.scores.T
        predictions = np.full((kept.n_rows, *values.shape[1:]), np.nan)
        predictions[kept.rows] = values
        return predictions

    def save(self, path: FilePath) -> None:
        """Write the whole estimator to a JSON file, atomically. `stagewise.load` reads it."""
        self._count_rounds(None)
        check_parameters(self)
        params = self.get_params(deep=False)
        if isinstance(self.random_state, np.random.RandomState):
            params["random_state"] = self.params_["random_state"]
        if not isinstance(self.cv, Integral | None):
            params["cv"] = describe_folds(self.cv)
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

    def _adopt(self, model: FittedModel) -> Self:
        """Become a fitted model."""
        self._model, self.schema_, self.forest_ = model, model.schema, model.forest
        self.params_, self.train_loss_ = dict(model.settings), model.train_loss
        self.cv_loss_, self.validation_loss_ = model.cv_loss, model.validation_loss
        self.n_estimators_, self.best_iteration_ = model.forest.n_rounds, model.best_round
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
