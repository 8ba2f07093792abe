"""Fits by the automatic recipe."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from stagewise.clock import Deadline
from stagewise.estimators.callbacks import Progress, wants_to_stop
from stagewise.estimators.progress import ProgressBar
from stagewise.estimators.request import Request, choose_round
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.fitted import FittedModel, OutOfFold
from stagewise.model.prediction import Predictor
from stagewise.recipe.effort import count_folds
from stagewise.recipe.ensemble import Blend, Brief, Ensemble
from stagewise.recipe.fold_data import SAMPLE_ROWS, Judging
from stagewise.threads import Threads
from stagewise.training.cross_validation import pool_scores
from stagewise.training.curves import loss_curve
from stagewise.training.examples import Examples
from stagewise.training.folds import Fold, Holdout, count_units, deal_folds, draw_holdouts
from stagewise.training.parted import AnyExamples, PartedExamples, in_memory_sample, is_in_memory
from stagewise.training.preparing import hold_out

_MOST_REPEATS, _MOST_UNUSED_SHARE = 3, 0.15
_MOST_ROWS_JUDGING, _MOST_ROWS_TRACED_TOGETHER = 100_000, 250_000


def fit_automatically(request: Request, threads: Threads) -> FittedModel:
    """Race the recipe's styles, and return their blend as one model."""
    examples, loss = request.examples, request.target.loss
    if len(examples) <= SAMPLE_ROWS:  # The recipe's sample would be all of it.
        examples = _in_memory(examples, loss, SAMPLE_ROWS)
    judges = _choose_judges(request, examples)
    refits = _leaves_rows_unused(request, judges)
    given = request.settings, request.given, request.patience
    brief = Brief(*given, judges, refits, request.derives_inputs, request.deadline)
    with ProgressBar(None, request.verbose) as bar:
        # Targets share one number of rounds, which their units must not decide.
        is_mixed = request.target.classes is None and request.target.n_targets > 1
        judged_by = loss.balanced(examples.known) if is_mixed else loss
        ensemble = Ensemble(examples, request.schema, judged_by, brief, threads)
        race = ensemble.race

        def snapshot(model: FittedModel | None = None) -> Any:
            model = model or _assemble(request, ensemble, judges, False, threads)
            return request.as_estimator(model, request, threads)

        for n_rounds in ensemble.run():
            leader = min(race.runners, key=lambda runner: runner.best_loss)
            losses = float(np.mean([own.losses[-1] for own in leader.boosters])), leader.best_loss
            bar.show(min(race.spent, race.budget), race.budget, *losses)
            if wants_to_stop(request.callbacks, Progress(n_rounds, None, *losses, snapshot)):
                return _assemble(request, ensemble, judges, refits, threads)
        for runner in race.runners:
            runner.stop()
        model, spent = _assemble(request, ensemble, judges, refits, threads), race.spent
        bar.show(spent, spent, *losses)
    last = model.forest.n_rounds, model.forest.n_rounds, model.train_loss[-1], leader.best_loss
    wants_to_stop(request.callbacks, Progress(*last, partial(snapshot, model)))
    return model


def _in_memory(examples: AnyExamples, loss: BaseLoss, most: int) -> Examples:
    """Return examples whose rows are in memory as they are, and of others about so many."""
    return examples if is_in_memory(examples) else in_memory_sample(examples, loss, most)


def _choose_judges(request: Request, examples: AnyExamples) -> Sequence[Judging]:
    loss, seed = request.target.loss, request.settings.random_state
    if request.folds:
        return request.folds
    n_units = count_units(examples)
    n_dealt, n_fitted = count_folds(len(examples), n_units, loss)
    if request.validation is not None:
        judge = _in_memory(request.validation, loss, _MOST_ROWS_JUDGING)
        return [judge] * min(n_fitted, _MOST_REPEATS)
    if isinstance(examples, PartedExamples):
        return draw_holdouts(examples, n_dealt, n_fitted, seed)
    if n_units < 2:
        raise ValueError(
            'n_estimators="auto" must hold out rows, but all are in one group. '
            "Give n_estimators a number."
        )
    return deal_folds(examples, n_dealt, loss.strata(examples.targets), seed, n_fitted)


def _leaves_rows_unused(request: Request, judges: Sequence[Judging]) -> bool:
    """Say whether no member trains on rows that matter: the latest in time, or a large group."""
    if not isinstance(judges[0], Fold):
        return False
    unused = np.ones(len(request.examples), bool)
    for judge in judges:
        unused[judge.train if isinstance(judge, Fold) else slice(None)] = False
    return bool(unused.mean() > (0 if request.folds else _MOST_UNUSED_SHARE))


def _assemble(
    request: Request,
    ensemble: Ensemble,
    judges: Sequence[Judging],
    refits: bool,
    threads: Threads,
) -> FittedModel:
    blend, loss = ensemble.blend(refits), request.target.loss
    schema = blend.schema
    folds = [one.test for one in judges if isinstance(one, Fold | Holdout)]
    predictor = Predictor(blend.forest)
    judged = [(Predictor(one.forest), one.held_out) for one in blend.by_fold if folds]

    def trace(examples: AnyExamples, loss: BaseLoss) -> Array:
        if not loss.is_rowwise:
            examples = _in_memory(examples, loss, _MOST_ROWS_TRACED_TOGETHER)
        return loss_curve(predictor, hold_out(examples, schema), loss, threads)

    def trace_held_out(loss: BaseLoss) -> tuple[Array | None, Array | None]:
        crossed = threads.share(lambda entry, team: loss_curve(*entry, loss, team), judged)
        weights = [held.examples.total_weight for _, held in judged]
        return (
            np.average(crossed, 0, weights) if folds else None,
            None if request.validation is None else trace(request.validation, loss),
        )

    def predict_out_of_fold(n_rounds: int) -> OutOfFold:
        scores = [
            own.scores(held.table, held.examples.offsets, n_rounds, threads.size)
            for own, held in judged
        ]
        return pool_scores(request.examples, folds, scores)

    curves = trace(request.examples, loss), *trace_held_out(loss)
    best = choose_round(*(curves[1:] if ensemble.loss is loss else trace_held_out(ensemble.loss)))
    settings = _describe(request, blend, len(folds), 1 if refits else len(judges))
    if request.deadline != Deadline():
        settings["cut_short"] = ensemble.is_cut_short
    settings["derived_inputs"] = schema.input_names()[len(schema.input_columns()) :]
    out_of_fold = predict_out_of_fold if folds else None
    model = request.to_model(schema, blend.forest, settings, curves, best, out_of_fold)
    return model.using(predictor)


def _describe(request: Request, blend: Blend, n_folds: int, n_members: int) -> dict[str, Any]:
    leading = {
        name: value for name, value in blend.styles[0].items() if name not in ("style", "weight")
    }
    return leading | {
        "n_estimators": blend.forest.n_rounds,
        "cv": n_folds or None,
        "styles": blend.styles,
        "members_per_style": n_members,
    }
