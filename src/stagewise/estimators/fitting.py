"""Fits one model for a given number of rounds, and finds which of them is best."""

import dataclasses
import math
from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import Any

import numpy as np

from stagewise.estimators.arguments import Target as Target
from stagewise.estimators.callbacks import Callback, Progress, wants_to_stop
from stagewise.estimators.progress import progress_bar
from stagewise.model.fitted import FittedModel
from stagewise.params.settings import Settings
from stagewise.threads import Threads
from stagewise.training.boosting import Booster, HeldOut
from stagewise.training.cross_validation import CrossValidation
from stagewise.training.examples import Examples, TrainingData, prepare
from stagewise.training.folds import Fold


@dataclasses.dataclass(frozen=True)
class Request:
    """One call of `fit`, checked."""

    examples: Examples
    target: Target
    target_name: str | None
    categorical: Set[int]
    settings: Settings
    folds: list[Fold]
    validation: Examples | None
    patience: int | None
    earlier: FittedModel | None
    """The model that a warm start continues."""
    callbacks: Sequence[Callback]
    verbose: Any
    as_estimator: Callable[[FittedModel], Any]


def fit_single(request: Request, threads: Threads) -> FittedModel:
    """Cross-validate if there are folds, then boost on all the examples."""
    examples, settings, loss = request.examples, request.settings, request.target.loss
    earlier, validation, total = request.earlier, request.validation, settings.n_estimators
    done = 0 if earlier is None else earlier.forest.n_rounds
    if earlier is not None and done == total and not request.folds and validation is None:
        return earlier
    data = _prepare(request)
    held_out = None if validation is None else HeldOut(validation, validation.read(data.schema))
    with progress_bar(total * (1 + len(request.folds)) - done, request.verbose) as bar:
        booster, crossed = Booster(data, loss, settings, threads, held_out, earlier), None
        if request.folds:
            _require_same_start(request, booster)
            parts = examples, request.folds, loss, request.categorical, settings
            crossed = CrossValidation(*parts, threads, partial(bar.count_round, None))

        def snapshot() -> Any:
            return request.as_estimator(_assemble(request, data, booster, crossed))

        while booster.n_rounds < total and not booster.has_stalled(request.patience):
            booster.add_round()
            held_out_loss = booster.held_out_losses[-1] if held_out else None
            bar.count_round(booster.losses[-1], held_out_loss)
            if request.callbacks:
                last = booster.n_rounds if booster.has_stalled(request.patience) else total
                losses = booster.losses[-1], held_out_loss
                if wants_to_stop(
                    request.callbacks, Progress(booster.n_rounds, last, *losses, snapshot)
                ):
                    break
    booster.release_rows()
    return _assemble(request, data, booster, crossed)


def _prepare(request: Request) -> TrainingData:
    examples, loss, seed = request.examples, request.target.loss, request.settings.random_state
    if request.earlier is None:
        return prepare(examples, loss, request.categorical, seed)
    schema, intercept = request.earlier.schema, request.earlier.forest.intercept
    evidence = examples.evidence(loss, intercept, seed)
    table = schema.resume(examples.source, examples.rows, evidence)
    return TrainingData(examples, schema, table, intercept)


def _require_same_start(request: Request, booster: Booster) -> None:
    """Folds start from nothing, so they speak for a continued model only if nothing changed."""
    if (earlier := request.earlier) is None:
        return
    settings = dataclasses.asdict(request.settings)
    changed = {name for name, value in settings.items() if earlier.settings[name] != value}
    if changed - {"n_estimators"} or not math.isclose(booster.first_loss, earlier.train_loss[-1]):
        raise ValueError(
            "warm_start with cv needs the same rows and parameters as before, apart from "
            "n_estimators. Set cv=None, or fit a new model."
        )


def _assemble(
    request: Request, data: TrainingData, booster: Booster, crossed: CrossValidation | None
) -> FittedModel:
    """Return the model as far as it has been boosted."""
    cv_loss = None if crossed is None else crossed.losses[: booster.n_rounds]
    best = booster.best_round if cv_loss is None else int(cv_loss.argmin()) + 1
    return FittedModel(
        schema=data.schema,
        forest=booster.forest(),
        settings={"loss": request.target.loss_name, **dataclasses.asdict(request.settings)}
        | ({} if request.validation is None else {"n_iter_no_change": request.patience}),
        classes=request.target.classes,
        target_name=request.target_name,
        needs_offset=request.examples.offsets is not None,
        best_round=best,
        train_loss=np.array(booster.losses),
        cv_loss=cv_loss,
        validation_loss=None if request.validation is None else np.array(booster.held_out_losses),
        out_of_fold=None if crossed is None else crossed.predict(best),
    )
