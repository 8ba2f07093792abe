"""One call of `fit`, checked."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagewise.clock import Deadline
from stagewise.data.schema import Schema
from stagewise.data.schema_inference import ColumnRoles
from stagewise.dataset import Dataset
from stagewise.estimators.callbacks import Callback
from stagewise.estimators.target import Target
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel, OutOfFold
from stagewise.model.forest import Forest
from stagewise.params.settings import Settings
from stagewise.threads import Threads
from stagewise.validation.folds import Fold


@dataclass(frozen=True)
class FitContext:
    """One call of `fit`, checked."""

    dataset: Dataset
    target: Target
    has_offset: bool
    has_exposure: bool
    schema: Schema
    """What a survey of the examples found, which owes nothing to their targets."""
    roles: ColumnRoles
    derives_inputs: bool
    settings: Settings
    given: Set[str]
    """The parameters that were not left automatic."""
    folds: list[Fold]
    """Those that `cv` asks for."""
    validation: Dataset | None
    unweighed: tuple[Dataset, Dataset | None]
    """The examples and the validation set, with the user's own weights but no class weights."""
    patience: int | str | None
    deadline: Deadline
    earlier: FittedModel | None
    """The model that a warm start continues."""
    callbacks: Sequence[Callback]
    verbose: Any
    as_estimator: Callable[[FittedModel, "FitContext", Threads], Any]
    """Makes a fitted copy of the estimator, for a callback."""

    def to_model(
        self,
        schema: Schema,
        forest: Forest,
        settings: dict[str, Any],
        curves: tuple[Array, Array | None, Array | None],
        best: int | None,
        predict_out_of_fold: Callable[[int], OutOfFold] | None,
    ) -> FittedModel:
        """Return a model, given its training, cross-validation and validation losses."""
        best = best or forest.n_rounds
        return FittedModel(
            schema=schema,
            forest=forest,
            settings=self.target.settings() | settings,
            classes=self.target.classes,
            n_targets=self.target.n_targets,
            target_names=self.target.names,
            needs_offset=self.has_offset,
            needs_exposure=self.has_exposure,
            best_round=best,
            train_loss=curves[0],
            cv_loss=curves[1],
            validation_loss=curves[2],
            out_of_fold=None if predict_out_of_fold is None else predict_out_of_fold(best),
        )


def choose_round(cv_loss: Array | None, validation_loss: Array | None) -> int | None:
    """Return the round with the lowest held-out loss, if there is any. Folds come first."""
    judged = validation_loss if cv_loss is None else cv_loss
    return None if judged is None else int(np.nanargmin(judged)) + 1
