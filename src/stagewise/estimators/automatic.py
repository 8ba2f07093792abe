"""Fits by the automatic recipe."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from stagewise.auto.budget import count_folds
from stagewise.auto.ensemble import Ensemble
from stagewise.auto.fold_data import SAMPLE_ROWS, Judging
from stagewise.auto.outliers import clip_wild_targets
from stagewise.auto.planning import Brief
from stagewise.dataset import Dataset
from stagewise.estimators.blend_model import assemble_model
from stagewise.estimators.callbacks import Progress, wants_to_stop
from stagewise.estimators.context import FitContext
from stagewise.estimators.progress import ProgressBar
from stagewise.model.fitted import FittedModel
from stagewise.threads import Threads
from stagewise.validation.folds import Fold, deal_folds, draw_holdouts

_MOST_REPEATS, _MOST_UNUSED_SHARE = 3, 0.15
_MOST_ROWS_JUDGING = 100_000


def fit_automatically(context: FitContext, threads: Threads) -> FittedModel:
    """Race the recipe's styles, and return their blend as one model."""
    loss, clipped = context.target.loss, {}
    if context.target.is_numeric:
        dataset, changes = clip_wild_targets(context.dataset, loss)
        context = replace(context, dataset=dataset)
        clipped = {"clipped_targets": list(map(list, changes))} if changes else {}
    dataset = context.dataset
    if len(dataset) <= SAMPLE_ROWS:  # The recipe's sample would be all of it.
        dataset = dataset.loaded(loss, SAMPLE_ROWS)
    judges = _choose_judges(context, dataset)
    refits = _leaves_rows_unused(context, judges)
    given = context.settings, context.given, context.patience
    brief = Brief(*given, judges, refits, context.derives_inputs, context.deadline)
    with ProgressBar(None, context.verbose) as bar:
        # Targets share one number of rounds, which their units must not decide.
        is_mixed = context.target.classes is None and context.target.n_targets > 1
        judged_by = loss.balanced(dataset.known) if is_mixed else loss
        ensemble = Ensemble(dataset, context.schema, judged_by, brief, threads)
        race = ensemble.race

        def assemble(refits: bool) -> FittedModel:
            model = assemble_model(context, ensemble, judges, refits, threads)
            return model.changed(settings=model.settings | clipped)

        def snapshot(model: FittedModel | None = None) -> Any:
            model = model or assemble(False)
            return context.as_estimator(model, context, threads)

        for n_rounds in ensemble.run():
            losses = race.leading_losses()
            bar.show(min(race.spent, race.budget), race.budget, *losses)
            if wants_to_stop(context.callbacks, Progress(n_rounds, None, *losses, snapshot)):
                return assemble(refits)
        for runner in race.runners:
            runner.stop()
        model, spent = assemble(refits), race.spent
        bar.show(spent, spent, *losses)
    last = model.forest.n_rounds, model.forest.n_rounds, model.train_loss[-1], losses[1]
    wants_to_stop(context.callbacks, Progress(*last, partial(snapshot, model)))
    return model


def _choose_judges(context: FitContext, dataset: Dataset) -> Sequence[Judging]:
    loss, seed = context.target.loss, context.settings.random_state
    if context.folds:
        return context.folds
    n_units = dataset.n_units
    n_dealt, n_fitted = count_folds(len(dataset), n_units, loss)
    if context.validation is not None:
        judge = context.validation.loaded(loss, _MOST_ROWS_JUDGING)
        return [judge] * min(n_fitted, _MOST_REPEATS)
    if dataset.is_distributed:
        return draw_holdouts(dataset, n_dealt, n_fitted, seed)
    if n_units < 2:
        raise ValueError(
            'n_estimators="auto" must hold out rows, but all are in one group. '
            "Give n_estimators a number."
        )
    return deal_folds(dataset, n_dealt, loss.strata(dataset.targets), seed, n_fitted)


def _leaves_rows_unused(context: FitContext, judges: Sequence[Judging]) -> bool:
    """Say whether no member trains on rows that matter: the latest in time, or a large group."""
    if not isinstance(judges[0], Fold):
        return False
    unused = np.ones(len(context.dataset), bool)
    for judge in judges:
        unused[judge.train if isinstance(judge, Fold) else slice(None)] = False
    return bool(unused.mean() > (0 if context.folds else _MOST_UNUSED_SHARE))
