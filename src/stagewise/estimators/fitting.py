"""Fits one model for a given number of rounds, or continues one, and finds its best round."""

import dataclasses
import math
from functools import partial

import numpy as np

from stagewise.boosting.booster import Booster
from stagewise.boosting.curves import loss_curve
from stagewise.boosting.train import EarlyStopping, StoppingRule, train
from stagewise.callbacks import Checkpoint, Progress, ProgressBar, wants_to_stop
from stagewise.context import Curves, FitContext, Target
from stagewise.estimators.arguments import FitArguments
from stagewise.model.fitted import RECALIBRATED, UPDATES, FittedModel
from stagewise.params.limits import MAX_ROUNDS, MAX_TREES, require_within
from stagewise.params.settings import Settings
from stagewise.preprocessing.preparation import prepare
from stagewise.threads import Threads
from stagewise.validation.cross_validation import CrossValidation
from stagewise.validation.history import History

_PATIENCE_TIMES_RATE, _LEAST_PATIENCE = 5, 10
_FEWER_TREES = "Lower it, or let time_limit, n_iter_no_change or X_val and y_val end the fit."


def fit_single(context: FitContext, threads: Threads) -> FittedModel:
    """Boost on all the rows, and on any folds: before that, or in step with it."""
    settings, loss, earlier = context.settings, context.target.loss, context.earlier
    n_rounds, n_done = settings.n_estimators, 0 if earlier is None else earlier.forest.n_rounds
    if earlier and n_done == n_rounds and not context.folds and context.validation is None:
        return earlier
    patience, in_step = _choose_patience(context), _keeps_folds_in_step(context)
    is_fixed = not context.is_timed and patience is None and not context.callbacks
    if is_fixed or (context.folds and not in_step and not context.is_timed):
        subject = f"n_estimators={n_rounds:,} makes {{}} trees"
        require_within(n_rounds * loss.n_outputs, MAX_TREES, subject, _FEWER_TREES)
    with ProgressBar(n_rounds * (1 + len(context.folds)) - n_done, context.verbose) as bar:
        fit = _SingleFit(context, threads, bar)
        if context.folds:
            _require_same_start(context, fit.booster)
            if in_step:
                fit.folds.start()
            else:
                fit.folds.run()
                n_rounds = len(fit.folds.history.losses)
        stopping = EarlyStopping(patience or math.inf)
        if earlier is not None:
            fit.resume(earlier, stopping)
        report = partial(fit.report, n_rounds) if bar.is_shown or context.callbacks else None
        rule = StoppingRule(n_rounds, context.deadline, stopping, is_fixed)
        train([fit.booster], rule, fit.evaluate, report)
    fit.booster.release_rows()
    fit.folds.finish()
    return fit.assemble()


class _SingleFit:
    """A booster on all the rows, with its folds and its validation set."""

    def __init__(self, context: FitContext, threads: Threads, bar: ProgressBar) -> None:
        self._context, self._threads, self._bar = context, threads, bar
        self.folds = CrossValidation(context, threads, partial(bar.count_round, None))
        self._scored, self._validation = context.score_validation(), History()
        settings, loss, earlier = context.settings, context.target.loss, context.earlier
        seed, rows = settings.random_state, context.validation
        data = prepare(context.dataset, context.schema, loss, seed, threads, earlier)
        self._schema = data.schema
        self._held_out = None if rows is None else rows.hold_out(data.schema)
        self.booster = Booster(
            data, loss, settings, threads, held_out=self._held_out, earlier=earlier
        )

    def evaluate(self) -> float:
        """Measure the latest round, and return what early stopping watches."""
        if self._context.folds:
            self.folds.advance(self.booster.n_rounds)
        if self._held_out is not None:
            self._validation.record(self.booster, self._scored)
        return self._badness(self.booster.n_rounds)

    def resume(self, earlier: FittedModel, stopping: EarlyStopping) -> None:
        """Show `stopping` the `earlier` model's rounds, as if the booster had made them."""
        context, n_done, rows = self._context, self.booster.n_rounds, self._held_out
        if context.folds:
            self.folds.advance(n_done)
        if rows is not None:
            losses = loss_curve(earlier.predictor, rows, context.target.loss, self._threads)
            self._validation.losses += losses.tolist()
        if rows is not None and self._scored is not None:
            scores = self._scored.trace(earlier.predictor, rows)
            self._validation.scores += scores[:, np.newaxis].tolist()
        for number in range(1 if context.holds_rows_out else n_done, n_done + 1):
            stopping.update(number, self._badness(number))

    def report(self, n_rounds: int, number: int, is_last: bool) -> bool:
        """Tell the bar and the callbacks of a round, and say whether they ask to stop."""
        context, train_loss = self._context, self.booster.train_losses[-1]
        held_out_loss = self._watched.losses[number - 1] if context.holds_rows_out else None
        self._bar.count_round(train_loss, held_out_loss)
        if not context.callbacks:
            return False
        scores = (self.folds.history if context.folds else self._validation).scores
        progress = Progress(
            round=number,
            n_rounds=number if is_last else n_rounds,
            train_loss=train_loss,
            validation_loss=held_out_loss,
            snapshot=lambda: context.as_estimator(self.assemble(), context, self._threads),
            scores=context.name_scores(scores[number - 1] if scores else ()),
        )
        return wants_to_stop(context.callbacks, progress)

    def assemble(self) -> FittedModel:
        """Return the model as far as it has been boosted."""
        context, booster, folds = self._context, self.booster, self.folds
        settings, n_rounds = dataclasses.asdict(context.settings), booster.n_rounds
        patience = _choose_patience(context)
        if context.validation is not None or (context.folds and patience):
            settings["n_iter_no_change"] = patience
        if context.is_timed:
            is_short = len(folds.history.losses) == n_rounds and not _keeps_folds_in_step(context)
            has_run_out = context.deadline.has_passed or is_short
            settings["cut_short"] = n_rounds < context.settings.n_estimators and has_run_out
        (cv_loss, cv_score), (loss, score) = (
            history.curves(n_rounds) for history in (folds.history, self._validation)
        )
        curves = Curves(np.array(booster.train_losses), cv_loss, loss, cv_score, score)
        best = curves.choose_round() or n_rounds
        out_of_fold = folds.predict(best, self._threads.size) if context.folds else None
        return context.to_model(self._schema, booster.forest(), settings, curves, best, out_of_fold)

    @property
    def _watched(self) -> History:
        return self.folds.history if self._held_out is None else self._validation

    def _badness(self, number: int) -> float:
        if self._context.holds_rows_out:
            return self._watched.badness(number)
        return self.booster.train_losses[number - 1]


def _keeps_folds_in_step(context: FitContext) -> bool:
    """Say whether anything may end all the folds early. Otherwise few need be in memory at once."""
    may_stop = any(not isinstance(callback, Checkpoint) for callback in context.callbacks)
    return may_stop or isinstance(context.patience, int)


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
    changed = {
        field.name
        for field in dataclasses.fields(Settings)
        # A file from before a parameter existed was fitted with its default.
        if earlier.settings.get(field.name, field.default) != getattr(context.settings, field.name)
    }
    if changed - {"n_estimators"} or not math.isclose(booster.initial_loss, earlier.train_loss[-1]):
        raise ValueError(
            "warm_start with cv needs the same rows and parameters as before, apart from "
            "n_estimators. Set cv=None, or fit a new model."
        )


def require_continuable(earlier: FittedModel | None, is_auto: bool) -> None:
    """Refuse to continue a blend or a model that was changed after its fit, or to add a blend."""
    if earlier is not None and "distilled_from" in earlier.settings:
        raise ValueError("warm_start cannot add to a compact model. Continue the full one instead.")
    if earlier is not None and RECALIBRATED in earlier.settings:
        raise ValueError(
            "warm_start cannot continue a model whose probabilities were recalibrated. Call "
            "update, or set warm_start=False to fit a new model."
        )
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
