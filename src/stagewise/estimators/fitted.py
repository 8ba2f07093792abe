"""An estimator as the holder of a fitted model: its attributes, raw scores and file."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from stagewise.context import Target
from stagewise.data.parsing import parse_as_fitted
from stagewise.data.source import Source, open_source
from stagewise.data.table import Table
from stagewise.data.weights import read_weights
from stagewise.dataset import Dataset
from stagewise.estimators.arguments import (
    FitArguments,
    open_table,
    to_dataset,
    warn_of_reordered_index,
)
from stagewise.estimators.distributed import Scored
from stagewise.estimators.named_columns import ROLES, Names, read_named, require_sound_names
from stagewise.files import FilePath
from stagewise.folds import UnsavedFolds, describe_folds
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.losses.choosing import name_loss, stack_losses
from stagewise.losses.custom import AbsentLoss, Loss
from stagewise.model.file import VERSION, require_readable, write_file
from stagewise.model.fitted import FittedModel
from stagewise.model.serialization import (
    from_document,
    to_document,
    to_pickled_document,
    upgrade,
    write_value,
)
from stagewise.params.boosting import BoostingParams
from stagewise.params.declaration import check_parameters, parameters_of, require_known
from stagewise.params.scorers import describe_scorers


class FittedEstimator(BoostingParams, BaseEstimator, ABC):
    """Parameters, and the model that was fitted with them."""

    loss: Any
    _model: FittedModel
    _task: ClassVar[str]
    _losses: ClassVar[Mapping[str, type[BaseLoss]]]

    @property
    def column_kinds_(self) -> dict[Hashable, str]:
        """Each column's kind: "number", "category", "date", "duration", "time" or "ignored"."""
        self._count_rounds(None)
        return {label: self.schema_.column(at).kind for at, label in enumerate(self.schema_.labels)}

    @property
    def time_column_(self) -> Hashable | None:
        """The column that put the rows in time order, if one did."""
        self._count_rounds(None)
        future = self._model.future
        return None if future is None else self.schema_.name(future.column)

    @property
    def future_loss_(self) -> float | None:
        """The loss to expect on rows later than all training rows, if forward folds measured it."""
        self._count_rounds(None)
        return None if self._model.future is None else self._model.future.loss

    @property
    def best_iteration_(self) -> int:
        """The rounds that prediction uses unless it is given `n_trees`.

        Setting it also changes what is saved and exported. Intervals then need `calibrate`.
        """
        return self._count_rounds(None)

    @best_iteration_.setter
    def best_iteration_(self, n_rounds: int) -> None:
        if (n_rounds := self._count_rounds(n_rounds)) == self._model.best_round:
            return
        if not n_rounds:
            raise ValueError("best_iteration_ counts from 1, so it cannot be 0.")
        if "times" in self._model.learnt:
            raise ValueError(
                "A survival model's curves hold only for the round that its fit chose. Pass "
                f"n_trees={n_rounds} to predict, or fit again with n_estimators={n_rounds}."
            )
        future = self._model.future and replace(self._model.future, loss=None, calibration=None)
        self._model = self._model.changed(best_round=n_rounds, calibration=None, future=future)

    @property
    def oof_prediction_(self) -> Array | None:
        """Each training row's prediction by the folds that held it out, or NaN if none did.

        A classifier gives probabilities, or raw scores where its loss has none.
        """
        self._count_rounds(None)
        if (kept := self._model.out_of_fold) is None:
            return None
        values = self._to_numbers(kept.scores)
        predictions = np.full((kept.n_rows, *values.shape[1:]), np.nan)
        predictions[kept.rows] = values
        return predictions

    def save(self, path: FilePath) -> None:
        """Write the whole estimator to a JSON file, atomically. `stagewise.load` reads it."""
        write_file(path, self._to_document())

    def _to_document(self) -> dict[str, Any]:
        self._count_rounds(None)
        # `load` returns a built-in estimator, which has none of a subclass's own parameters.
        built_in = next(kind for kind in reversed(type(self).__mro__) if "_task" in vars(kind))
        params = {name: getattr(self, name) for name in parameters_of(built_in)}
        check_parameters(built_in(**params), is_limited=False)
        if isinstance(self.random_state, np.random.RandomState):
            params["random_state"] = self.params_["random_state"]
        if not isinstance(self.cv, Integral | None):
            params["cv"] = describe_folds(self.cv)
        if hasattr(self.monotonic_cst, "items"):  # A series would lose its index.
            params["monotonic_cst"] = dict(self.monotonic_cst.items())
        for name in params.keys() & {"scoring", "threshold"}:
            params[name] = describe_scorers(params[name])
        params["loss"], is_custom = name_loss(self.loss), isinstance(self.loss, Loss)
        written = {name: write_value(value) for name, value in params.items()}
        if is_custom:
            written["loss"] = {"custom": written["loss"]}
        return {"task": self._task, "params": written, **to_document(self._model)}

    def set_params(self, **params: Any) -> Self:
        """Set parameters by name."""
        known = self.get_params()
        unknown = {name: value for name, value in params.items() if name not in known}
        require_known(type(self), unknown, ValueError)
        super().set_params(**params)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Hold the model as its document, which names no class and which later releases read."""
        if not self.__sklearn_is_fitted__():
            return dict(vars(self))
        blank = object.__new__(type(self))
        derived = vars(blank._adopt(self._model))
        state = {name: value for name, value in vars(self).items() if name not in derived}
        if isinstance(self.cv, Iterator):
            state["cv"] = UnsavedFolds(describe_folds(self.cv))
        return state | {"_format": VERSION, "_document": to_pickled_document(self._model)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if (document := self.__dict__.pop("_document", None)) is not None:
            require_readable(version := self.__dict__.pop("_format"), "This pickle")
            self._adopt(from_document(upgrade(document, version)))

    def __copy__(self) -> Self:
        """Share the model, which never changes, where pickling would rebuild it."""
        other = object.__new__(type(self))
        other.__dict__.update(vars(self))
        return other

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    @abstractmethod
    def _read_target(
        self, given: FitArguments, n_rows: int, rows: Array | slice, classes: Array | None
    ) -> tuple[Array, Array | None]:
        """Check all of `y`. Return some rows of it as its loss takes them, and any classes.

        `classes` are those of the training rows, if these are other rows.
        """

    def _make_loss(
        self, loss: Any, options: Mapping[str, Any], n_classes: int, n_targets: int
    ) -> BaseLoss:
        """Return a named or custom loss, which reads its parameters from `options`."""
        kind = self._losses[loss] if isinstance(loss, str) else loss
        return stack_losses(kind, options, n_classes, n_targets)

    def _to_numbers(self, scores: Array) -> Array:
        """Turn raw scores into numeric predictions, with the rows on the first axis."""
        return self._loss.predict(scores)[0]

    def _adopt(self, model: FittedModel) -> Self:
        """Become a fitted model."""
        require_sound_names(model.named_columns)
        self._model, self.schema_, self.forest_ = model, model.schema, model.forest
        self.params_, self.train_loss_ = dict(model.settings), model.train_loss
        self.cv_loss_, self.validation_loss_ = model.cv_loss, model.validation_loss
        self.cv_score_, self.validation_score_ = model.cv_score, model.validation_score
        self.n_estimators_ = model.forest.n_rounds
        self.n_features_in_, names = model.schema.n_columns, model.schema.names
        self.__dict__.pop("feature_names_in_", None)
        if names and all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, object)
        name = loss = model.settings["loss"]
        if "link" in model.settings:  # Only a custom loss records one.
            is_here = isinstance(self.loss, Loss) and name_loss(self.loss) == name
            loss = self.loss if is_here else AbsentLoss(name, model.settings["link"])
        n_classes = 0 if model.classes is None else len(model.classes)
        self._loss = self._make_loss(loss, model.settings, n_classes, model.n_targets)
        self._target = Target(self._loss, name, model.classes, model.n_targets, model.target_names)
        return self

    def _count_rounds(self, n_trees: Any) -> int:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        if n_trees is None:
            return self._model.best_round
        whole = isinstance(n_trees, Integral) and not isinstance(n_trees, bool)
        if not whole or not 0 <= n_trees <= self.forest_.n_rounds:
            raise ValueError(
                f"n_trees must be an integer from 0 to {self.forest_.n_rounds}, the rounds that "
                f"were fitted, not {n_trees!r}."
            )
        return int(n_trees)

    def _open(self, X: Any) -> Source:
        return parse_as_fitted(self.schema_, self._open_unparsed(X))

    def _open_unparsed(self, X: Any) -> Source:
        source = open_table(X, self.schema_.names)
        if source.n_columns != self.schema_.n_columns:
            raise ValueError(
                f"X has {source.n_columns} features, but {type(self).__name__} is expecting "
                f"{self.schema_.n_columns} features as input."
            )
        return source

    @property
    def _named_columns(self) -> Names:
        """The columns of `X` that `fit` was given for weights, offsets, exposures or groups."""
        self._count_rounds(None)
        return self._model.named_columns

    def _read_named(
        self, given: FitArguments, makes_folds: bool = False, remembered: Names | None = None
    ) -> FitArguments:
        """Put the columns of `X` in place of names, and of what `fit` had by name.

        Groups are looked for only in a ranker, or for a call that `makes_folds`.
        """
        names = dict(self._named_columns if remembered is None else remembered)
        if not makes_folds and self._task != "ranking":
            names.pop("groups", None)
        values = {role: getattr(given, role) for role in ROLES}
        return replace(given, **read_named(given.X, values, names))

    def _read_offsets(self, X: Any, offset: Any, exposure: Any, n_rows: int) -> Array | None:
        known = read_named(X, {"offset": offset, "exposure": exposure}, self._named_columns)
        self._require_known_parts(**known)
        return self._target.read_offsets(known["offset"], known["exposure"], n_rows)

    def _require_known_parts(self, offset: Any, exposure: Any) -> None:
        for name, value, is_needed in (
            ("offset", offset, self._model.needs_offset),
            ("exposure", exposure, self._model.needs_exposure),
        ):
            if value is None and is_needed:
                column = self._named_columns.get(name)
                place = "" if column is None else f" from {column!r}, which X lacks"
                raise ValueError(
                    f"The model was fitted with an {name}{place}. Pass {name}= for these rows too."
                )

    def _match_dataset(self, source: Source, given: FitArguments, target: Target) -> Dataset:
        """Check labelled rows other than the training rows, and keep those that have weight."""
        kept = read_weights(given.sample_weight, source.n_rows)
        values, _ = self._read_target(given, source.n_rows, kept[1], target.classes)
        return to_dataset(source, given, target, values, kept)

    def _read_labelled(self, given: FitArguments, n_trees: Any) -> tuple[Dataset, Array]:
        """Return the labelled rows that have weight, and their raw scores."""
        n_rounds, given = self._count_rounds(n_trees), self._read_named(given)
        self._require_known_parts(given.offset, given.exposure)
        if isinstance(given.X, Scored):
            stand_in = open_source(np.broadcast_to(0.0, (given.X.scores.shape[1], 1)))
            dataset = self._match_dataset(stand_in, given, self._target)
            return dataset, given.X.scores.take(dataset.source_rows, axis=1)
        warn_of_reordered_index(given)
        dataset = self._match_dataset(self._open(given.X), given.collected(), self._target)
        held_out = dataset.hold_out(self.schema_)
        return dataset, held_out.score(self._model.predictor, n_rounds, self.n_jobs)

    def _read_rows(
        self, X: Any, n_trees: Any, offset: Any, exposure: Any = None
    ) -> tuple[Table, Array | None, int]:
        n_rounds = self._count_rounds(n_trees)
        table = self.schema_.read(self._open(X))
        return table, self._read_offsets(X, offset, exposure, table.n_rows), n_rounds

    def _scores(self, X: Any, n_trees: Any, offset: Any, exposure: Any = None) -> Array:
        if isinstance(X, Scored):
            return X.scores
        n_rounds, model = self._count_rounds(n_trees), self._model
        reader = model.row_reader if offset is None and exposure is None else None
        if reader is not None and (inputs := reader.read(X)) is not None:
            return model.predictor.score_rows(inputs, n_rounds)
        source = self._open(X)
        offsets = self._read_offsets(X, offset, exposure, source.n_rows)
        return model.score(source, offsets, n_rounds, self.n_jobs)

    def _staged_scores(
        self, X: Any, n_trees: Any, offset: Any, exposure: Any = None
    ) -> Iterator[Array]:
        rows = self._read_rows(X, n_trees, offset, exposure)
        return self._model.predictor.staged_scores(*rows)
