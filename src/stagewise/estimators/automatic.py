"""Fits by the automatic recipe."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from stagewise.estimators.blend_model import assemble_model
from stagewise.estimators.callbacks import Progress, wants_to_stop
from stagewise.estimators.progress import ProgressBar
from stagewise.estimators.request import Request
from stagewise.model.fitted import FittedModel
from stagewise.recipe.effort import count_folds
from stagewise.recipe.ensemble import Ensemble
from stagewise.recipe.fold_data import SAMPLE_ROWS, Judging
from stagewise.recipe.outliers import clip_wild_targets
from stagewise.recipe.planning import Brief
from stagewise.threads import Threads
from stagewise.training.folds import Fold, count_units, deal_folds, draw_holdouts
from stagewise.training.parted import AnyExamples, PartedExamples, bring_into_memory

_MOST_REPEATS, _MOST_UNUSED_SHARE = 3, 0.15
_MOST_ROWS_JUDGING = 100_000


def fit_automatically(request: Request, threads: Threads) -> FittedModel:
    """Race the recipe's styles, and return their blend as one model."""
    loss, clipped = request.target.loss, {}
    if request.target.is_numeric:
        examples, changes = clip_wild_targets(request.examples, loss)
        request = replace(request, examples=examples)
        clipped = {"clipped_targets": list(map(list, changes))} if changes else {}
    examples = request.examples
    if len(examples) <= SAMPLE_ROWS:  # The recipe's sample would be all of it.
        examples = bring_into_memory(examples, loss, SAMPLE_ROWS)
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

        def assemble(refits: bool) -> FittedModel:
            model = assemble_model(request, ensemble, judges, refits, threads)
            return model.changed(settings=model.settings | clipped)

        def snapshot(model: FittedModel | None = None) -> Any:
            model = model or assemble(False)
            return request.as_estimator(model, request, threads)

        for n_rounds in ensemble.run():
            losses = race.leading_losses()
            bar.show(min(race.spent, race.budget), race.budget, *losses)
            if wants_to_stop(request.callbacks, Progress(n_rounds, None, *losses, snapshot)):
                return assemble(refits)
        for runner in race.runners:
            runner.stop()
        model, spent = assemble(refits), race.spent
        bar.show(spent, spent, *losses)
    last = model.forest.n_rounds, model.forest.n_rounds, model.train_loss[-1], losses[1]
    wants_to_stop(request.callbacks, Progress(*last, partial(snapshot, model)))
    return model


def _choose_judges(request: Request, examples: AnyExamples) -> Sequence[Judging]:
    loss, seed = request.target.loss, request.settings.random_state
    if request.folds:
        return request.folds
    n_units = count_units(examples)
    n_dealt, n_fitted = count_folds(len(examples), n_units, loss)
    if request.validation is not None:
        judge = bring_into_memory(request.validation, loss, _MOST_ROWS_JUDGING)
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
