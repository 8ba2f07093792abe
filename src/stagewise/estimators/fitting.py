"""Fits one model for a given number of rounds, or continues one, and finds its best round."""

import dataclasses
import math
from functools import partial

import numpy as np

from stagewise.boosting.booster import Booster
from stagewise.boosting.curves import loss_curve
from stagewise.boosting.train import EarlyStopping, StoppingRule, train
from stagewise.callbacks import Progress, ProgressBar, wants_to_stop
from stagewise.context import FitContext, LossCurves, Target, choose_round
from stagewise.data.schema import Schema
from stagewise.dataset import HeldOut
from stagewise.estimators.arguments import FitArguments
from stagewise.losses import BaseLoss
from stagewise.model.fitted import UPDATES, FittedModel
from stagewise.params.limits import MAX_ROUNDS, MAX_TREES, require_within
from stagewise.params.settings import Settings
from stagewise.preprocessing.preparation import prepare
from stagewise.threads import Threads
from stagewise.validation.cross_validation import CrossValidation, cross_validate

_PATIENCE_TIMES_RATE, _LEAST_PATIENCE = 5, 10
_FEWER_TREES = "Lower it, or let time_limit, or X_val and y_val without cv, end the fit."


def fit_single(context: FitContext, threads: Threads) -> FittedModel:
    """Cross-validate if there are folds, then boost on all the rows."""
    settings, loss, earlier = context.settings, context.target.loss, context.earlier
    n_rounds, n_done = settings.n_estimators, 0 if earlier is None else earlier.forest.n_rounds
    if earlier and n_done == n_rounds and not context.folds and context.validation is None:
        return earlier
    patience = _choose_patience(context)
    is_fixed = not context.is_timed and patience is None and not context.callbacks
    if is_fixed or (context.folds and not context.is_timed):  # Only time ends a fold early.
        subject = f"n_estimators={n_rounds:,} makes {{}} trees"
        require_within(n_rounds * loss.n_outputs, MAX_TREES, subject, _FEWER_TREES)
    data = prepare(context.dataset, context.schema, loss, settings.random_state, threads, earlier)
    held_out = None if context.validation is None else context.validation.hold_out(data.schema)
    with ProgressBar(n_rounds * (1 + len(context.folds)) - n_done, context.verbose) as bar:
        booster = Booster(data, loss, settings, threads, held_out=held_out, earlier=earlier)
        stopping, folds = EarlyStopping(patience or math.inf), None
        if earlier is not None:
            _resume_early_stopping(stopping, booster, earlier, held_out, loss, threads)
        if context.folds:
            _require_same_start(context, booster)
            folds = cross_validate(context, threads, partial(bar.count_round, None))
            n_rounds = len(folds.losses)

        def assemble() -> FittedModel:
            return _assemble(context, data.schema, booster, folds, threads)

        def report(number: int, is_last: bool) -> bool:
            losses = booster.train_losses[-1], booster.held_out_losses[-1] if held_out else None
            bar.count_round(*losses)
            return bool(context.callbacks) and wants_to_stop(
                context.callbacks,
                Progress(
                    round=number,
                    n_rounds=number if is_last else n_rounds,
                    train_loss=losses[0],
                    validation_loss=losses[1],
                    snapshot=lambda: context.as_estimator(assemble(), context, threads),
                ),
            )

        rule = StoppingRule(n_rounds, context.deadline, stopping, is_fixed)
        is_watched = bar.is_shown or context.callbacks
        train([booster], rule, booster.evaluate, report if is_watched else None)
    booster.release_rows()
    return assemble()


def _resume_early_stopping(
    stopping: EarlyStopping,
    booster: Booster,
    earlier: FittedModel,
    held_out: HeldOut | None,
    loss: BaseLoss,
    threads: Threads,
) -> None:
    """Show `stopping` the `earlier` model's rounds, as if the `booster` had made them."""
    if held_out is None:
        stopping.update(booster.n_rounds, booster.train_losses[-1])
        return
    booster.held_out_losses += loss_curve(earlier.predictor, held_out, loss, threads).tolist()
    for number, held_out_loss in enumerate(booster.held_out_losses, 1):
        stopping.update(number, held_out_loss)


def _choose_patience(context: FitContext) -> int | None:
    if not isinstance(context.patience, str):
        return context.patience
    if context.validation is None:
        return None
    rounds = min(_PATIENCE_TIMES_RATE / context.settings.learning_rate, MAX_ROUNDS)
    return max(_LEAST_PATIENCE, math.ceil(rounds))


def _require_same_start(context: FitContext, booster: Booster) -> None:
    """Folds start from nothing, so they speak for a continued model only if nothing changed."""
    if (earlier := context.earlier) is None:
        return
    settings = dataclasses.asdict(context.settings)
    changed = {name for name, value in settings.items() if earlier.settings.get(name) != value}
    if changed - {"n_estimators"} or not math.isclose(booster.initial_loss, earlier.train_loss[-1]):
        raise ValueError(
            "warm_start with cv needs the same rows and parameters as before, apart from "
            "n_estimators. Set cv=None, or fit a new model."
        )


def _assemble(
    context: FitContext,
    schema: Schema,
    booster: Booster,
    folds: CrossValidation | None,
    threads: Threads,
) -> FittedModel:
    """Return the model as far as it has been boosted."""
    settings, n_rounds = dataclasses.asdict(context.settings), booster.n_rounds
    if context.validation is not None:
        settings["n_iter_no_change"] = _choose_patience(context)
    if context.is_timed:
        has_run_out = context.deadline.has_passed or (folds and len(folds.losses) == n_rounds)
        settings["cut_short"] = bool(n_rounds < context.settings.n_estimators and has_run_out)
    curves = LossCurves(
        train=np.array(booster.train_losses),
        cv=None if folds is None else folds.losses[:n_rounds],
        validation=None if context.validation is None else np.array(booster.held_out_losses),
    )
    best = choose_round(curves.cv, curves.validation) or n_rounds
    out_of_fold = None if folds is None else folds.predict(best, threads.size)
    return context.to_model(schema, booster.forest(), settings, curves, best, out_of_fold)


def require_continuable(earlier: FittedModel | None, is_auto: bool) -> None:
    """Refuse to continue a blend or a compact or updated model, or to do so with a blend."""
    if earlier is not None and "distilled_from" in earlier.settings:
        raise ValueError("warm_start cannot add to a compact model. Continue the full one instead.")
    if earlier is not None and UPDATES in earlier.settings:
        raise ValueError(
            "warm_start cannot continue a model that has been updated. Call update again, or set "
            "warm_start=False to fit a new model."
        )
    if earlier is not None and (is_auto or "styles" in earlier.settings):
        raise ValueError(
            "warm_start adds rounds to a single model, so both fits need a number for "
            'n_estimators, not "auto". Set warm_start=False to fit a new model.'
        )


def require_same_task(
    earlier: FittedModel, settings: Settings, target: Target, given: FitArguments
) -> None:
    """Refuse to add trees that would mean something else than the earlier ones."""
    if settings.n_estimators < earlier.forest.n_rounds:
        raise ValueError(
            f"With warm_start, n_estimators counts all rounds, so it must be at least the "
            f"{earlier.forest.n_rounds} already fitted, not {settings.n_estimators}."
        )
    classes = [None if one is None else one.tolist() for one in (earlier.classes, target.classes)]
    for subject, before, now in (
        *((name, earlier.settings.get(name), value) for name, value in target.settings().items()),
        ("monotonic_cst", earlier.settings.get("monotonic_cst"), settings.monotonic_cst),
        ("interaction_cst", earlier.settings.get("interaction_cst"), settings.interaction_cst),
        ("classes", *classes),
        ("number of targets", earlier.n_targets or 1, target.n_targets or 1),
        ("use of an offset", earlier.needs_offset, given.offset is not None),
        ("use of an exposure", earlier.needs_exposure, given.exposure is not None),
    ):
        if before != now:
            raise ValueError(f"warm_start needs the same {subject}: {before!r}, not {now!r}.")
