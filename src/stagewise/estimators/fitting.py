"""Fits one model for a given number of rounds, and finds which of them is best."""

import dataclasses
import math
from functools import partial
from typing import Any

import numpy as np

from stagewise.clock import Deadline
from stagewise.estimators.callbacks import Progress, wants_to_stop
from stagewise.estimators.progress import ProgressBar
from stagewise.estimators.request import Request, choose_round
from stagewise.model.fitted import FittedModel
from stagewise.params.limits import MAX_ROUNDS, MAX_TREES, require_within
from stagewise.threads import Threads
from stagewise.training.boosting import Booster
from stagewise.training.cross_validation import CrossValidation
from stagewise.training.encoding import TargetEncoder
from stagewise.training.examples import Examples
from stagewise.training.goal import Goal
from stagewise.training.parted import AnyData
from stagewise.training.preparing import hold_out, prepare, resume

_PATIENCE_TIMES_RATE, _LEAST_PATIENCE = 5, 10
_FEWER_TREES = "Lower it, or let time_limit, or X_val and y_val without cv, end the fit."


def fit_single(request: Request, threads: Threads) -> FittedModel:
    """Cross-validate if there are folds, then boost on all the examples."""
    examples, settings, loss = request.examples, request.settings, request.target.loss
    earlier, validation, total = request.earlier, request.validation, settings.n_estimators
    done = 0 if earlier is None else earlier.forest.n_rounds
    if earlier is not None and done == total and not request.folds and validation is None:
        return earlier
    patience = _choose_patience(request)
    is_timed = request.deadline != Deadline()
    is_firm = not is_timed and patience is None and not request.callbacks
    if is_firm or (request.folds and not is_timed):  # Only time ends a fold early.
        subject = f"n_estimators={total:,} makes {{}} trees"
        require_within(total * loss.n_outputs, MAX_TREES, subject, _FEWER_TREES)
    data = _prepare(request, threads)
    held_out = None if validation is None else hold_out(validation, data.schema)
    with ProgressBar(total * (1 + len(request.folds)) - done, request.verbose) as bar:
        booster, crossed = Booster(data, loss, settings, threads, held_out, earlier), None
        if request.folds:
            assert isinstance(examples, Examples)
            _require_same_start(request, booster)
            parts = examples, request.folds, loss, request.roles, settings, threads
            deadline = request.deadline if earlier is None else Deadline()
            crossed = CrossValidation(*parts, deadline, partial(bar.count_round, None))
            total = len(crossed.losses)

        def snapshot() -> Any:
            return request.as_estimator(
                _assemble(request, data, booster, crossed), request, threads
            )

        goal = Goal(total, request.deadline, patience, is_firm)
        is_over = goal.is_met(booster)
        while not is_over:
            booster.add_round()
            number, is_over = booster.n_rounds, goal.is_met(booster)
            losses = booster.losses[-1], booster.held_out_losses[-1] if held_out else None
            bar.count_round(*losses)
            if request.callbacks:
                progress = Progress(number, number if is_over else total, *losses, snapshot)
                is_over |= wants_to_stop(request.callbacks, progress)
    booster.release_rows()
    return _assemble(request, data, booster, crossed)


def _choose_patience(request: Request) -> int | None:
    if not isinstance(request.patience, str):
        return request.patience
    if request.validation is None:
        return None
    rounds = min(_PATIENCE_TIMES_RATE / request.settings.learning_rate, MAX_ROUNDS)
    return max(_LEAST_PATIENCE, math.ceil(rounds))


def _prepare(request: Request, threads: Threads) -> AnyData:
    encoder = TargetEncoder(request.target.loss, request.settings.random_state, threads)
    if request.earlier is None:
        return prepare(request.examples, request.schema, encoder)
    return resume(request.examples, request.schema, request.earlier, encoder)


def _require_same_start(request: Request, booster: Booster) -> None:
    """Folds start from nothing, so they speak for a continued model only if nothing changed."""
    if (earlier := request.earlier) is None:
        return
    settings = dataclasses.asdict(request.settings)
    changed = {name for name, value in settings.items() if earlier.settings.get(name) != value}
    if changed - {"n_estimators"} or not math.isclose(booster.first_loss, earlier.train_loss[-1]):
        raise ValueError(
            "warm_start with cv needs the same rows and parameters as before, apart from "
            "n_estimators. Set cv=None, or fit a new model."
        )


def _assemble(
    request: Request, data: AnyData, booster: Booster, crossed: CrossValidation | None
) -> FittedModel:
    """Return the model as far as it has been boosted."""
    settings = dataclasses.asdict(request.settings)
    if request.validation is not None:
        settings["n_iter_no_change"] = _choose_patience(request)
    if request.deadline != Deadline():
        is_short = booster.n_rounds < request.settings.n_estimators
        has_run_out = request.deadline.has_passed or (
            crossed and len(crossed.losses) == booster.n_rounds
        )
        settings["cut_short"] = bool(is_short and has_run_out)
    curves = (
        np.array(booster.losses),
        None if crossed is None else crossed.losses[: booster.n_rounds],
        None if request.validation is None else np.array(booster.held_out_losses),
    )
    best, predict = choose_round(*curves[1:]), None if crossed is None else crossed.predict
    return request.to_model(data.schema, booster.forest(), settings, curves, best, predict)
