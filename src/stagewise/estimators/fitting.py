"""Fits one model for a given number of rounds, and finds which of them is best."""

import dataclasses
import math
from functools import partial
from typing import Any

import numpy as np

from stagewise.boosting.booster import Booster
from stagewise.boosting.train import Goal
from stagewise.clock import Deadline
from stagewise.dataset import TrainingData
from stagewise.estimators.callbacks import Progress, wants_to_stop
from stagewise.estimators.context import FitContext, choose_round
from stagewise.estimators.progress import ProgressBar
from stagewise.model.fitted import FittedModel
from stagewise.params.limits import MAX_ROUNDS, MAX_TREES, require_within
from stagewise.preprocessing.preparation import prepare, resume
from stagewise.preprocessing.target_encoder import TargetEncoder
from stagewise.threads import Threads
from stagewise.validation.cross_validation import CrossValidation

_PATIENCE_TIMES_RATE, _LEAST_PATIENCE = 5, 10
_FEWER_TREES = "Lower it, or let time_limit, or X_val and y_val without cv, end the fit."


def fit_single(context: FitContext, threads: Threads) -> FittedModel:
    """Cross-validate if there are folds, then boost on all the examples."""
    dataset, settings, loss = context.dataset, context.settings, context.target.loss
    earlier, validation, total = context.earlier, context.validation, settings.n_estimators
    done = 0 if earlier is None else earlier.forest.n_rounds
    if earlier is not None and done == total and not context.folds and validation is None:
        return earlier
    patience = _choose_patience(context)
    is_timed = context.deadline != Deadline()
    is_firm = not is_timed and patience is None and not context.callbacks
    if is_firm or (context.folds and not is_timed):  # Only time ends a fold early.
        subject = f"n_estimators={total:,} makes {{}} trees"
        require_within(total * loss.n_outputs, MAX_TREES, subject, _FEWER_TREES)
    data = _prepare(context, threads)
    held_out = None if validation is None else validation.hold_out(data.schema)
    with ProgressBar(total * (1 + len(context.folds)) - done, context.verbose) as bar:
        booster, crossed = Booster(data, loss, settings, threads, held_out, earlier), None
        if context.folds:
            _require_same_start(context, booster)
            parts = dataset, context.folds, loss, context.roles, settings, threads
            deadline = context.deadline if earlier is None else Deadline()
            crossed = CrossValidation(*parts, deadline, partial(bar.count_round, None))
            total = len(crossed.losses)

        def snapshot() -> Any:
            return context.as_estimator(
                _assemble(context, data, booster, crossed), context, threads
            )

        goal = Goal(total, context.deadline, patience, is_firm)
        is_over = goal.is_met(booster)
        while not is_over:
            booster.add_round()
            number, is_over = booster.n_rounds, goal.is_met(booster)
            losses = booster.losses[-1], booster.held_out_losses[-1] if held_out else None
            bar.count_round(*losses)
            if context.callbacks:
                progress = Progress(number, number if is_over else total, *losses, snapshot)
                is_over |= wants_to_stop(context.callbacks, progress)
    booster.release_rows()
    return _assemble(context, data, booster, crossed)


def _choose_patience(context: FitContext) -> int | None:
    if not isinstance(context.patience, str):
        return context.patience
    if context.validation is None:
        return None
    rounds = min(_PATIENCE_TIMES_RATE / context.settings.learning_rate, MAX_ROUNDS)
    return max(_LEAST_PATIENCE, math.ceil(rounds))


def _prepare(context: FitContext, threads: Threads) -> TrainingData:
    encoder = TargetEncoder(context.target.loss, context.settings.random_state, threads)
    if context.earlier is None:
        return prepare(context.dataset, context.schema, encoder)
    return resume(context.dataset, context.schema, context.earlier, encoder)


def _require_same_start(context: FitContext, booster: Booster) -> None:
    """Folds start from nothing, so they speak for a continued model only if nothing changed."""
    if (earlier := context.earlier) is None:
        return
    settings = dataclasses.asdict(context.settings)
    changed = {name for name, value in settings.items() if earlier.settings.get(name) != value}
    if changed - {"n_estimators"} or not math.isclose(booster.first_loss, earlier.train_loss[-1]):
        raise ValueError(
            "warm_start with cv needs the same rows and parameters as before, apart from "
            "n_estimators. Set cv=None, or fit a new model."
        )


def _assemble(
    context: FitContext, data: TrainingData, booster: Booster, crossed: CrossValidation | None
) -> FittedModel:
    """Return the model as far as it has been boosted."""
    settings = dataclasses.asdict(context.settings)
    if context.validation is not None:
        settings["n_iter_no_change"] = _choose_patience(context)
    if context.deadline != Deadline():
        is_short = booster.n_rounds < context.settings.n_estimators
        has_run_out = context.deadline.has_passed or (
            crossed and len(crossed.losses) == booster.n_rounds
        )
        settings["cut_short"] = bool(is_short and has_run_out)
    curves = (
        np.array(booster.losses),
        None if crossed is None else crossed.losses[: booster.n_rounds],
        None if context.validation is None else np.array(booster.held_out_losses),
    )
    best, predict = choose_round(*curves[1:]), None if crossed is None else crossed.predict
    return context.to_model(data.schema, booster.forest(), settings, curves, best, predict)
