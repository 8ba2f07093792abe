"""Fits the default model. The package's docstring lists the steps."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from stagewise.auto.assembly import assemble_model
from stagewise.auto.ensemble import build_ensemble
from stagewise.auto.fold_data import SAMPLE_ROWS, FoldBuilder
from stagewise.auto.outliers import clip_wild_targets
from stagewise.auto.planning import count_folds, plan_ensemble
from stagewise.callbacks import Progress, ProgressBar, wants_to_stop
from stagewise.context import FitContext
from stagewise.folds import make_folds
from stagewise.model.fitted import FittedModel
from stagewise.threads import Threads

_MOST_REPEATS, _MOST_UNUSED_SHARE = 3, 0.15
_MOST_VALIDATION_ROWS = 100_000


def fit_auto(context: FitContext, threads: Threads) -> FittedModel:
    """Train the presets on every fold, and return their blend as one model."""
    notes: dict[str, Any] = {}
    if context.target.is_numeric:
        dataset, changes = clip_wild_targets(context.dataset, context.target.loss)
        context = replace(context, dataset=dataset)
        notes = {"clipped_targets": list(map(list, changes))} if changes else {}
    folds = _choose_folds(context)
    refits = _leaves_rows_unused(context, folds)
    with ProgressBar(None, context.verbose) as bar:
        plan = plan_ensemble(context, folds, refits, threads)
        ensemble = build_ensemble(plan, context.patience, threads)
        halving, deadline, is_rushed = ensemble.halving, plan.deadline, plan.is_rushed
        del plan  # It holds a fold's inputs, which the boosters have binned by now.

        def assemble(refits: bool) -> FittedModel:
            model = assemble_model(context, ensemble, refits, threads)
            timing = {"cut_short": is_rushed or halving.ran_out_of_time} if context.is_timed else {}
            return model.changed(settings=model.settings | timing | notes)

        def snapshot(model: FittedModel | None = None) -> Any:
            return context.as_estimator(model or assemble(False), context, threads)

        for n_rounds in halving.run(threads, ensemble.in_parallel, deadline):
            train_loss, held_out_loss = halving.leading_losses()
            bar.show(min(halving.spent, halving.budget), halving.budget, train_loss, held_out_loss)
            progress = Progress(n_rounds, None, train_loss, held_out_loss, snapshot)
            if wants_to_stop(context.callbacks, progress):
                return assemble(refits)
        for candidate in halving.candidates:
            candidate.stop()
        model = assemble(refits)
        bar.show(halving.spent, halving.spent, train_loss, held_out_loss)
    n_rounds, last = model.forest.n_rounds, partial(snapshot, model)
    progress = Progress(n_rounds, n_rounds, model.train_loss[-1], held_out_loss, last)
    wants_to_stop(context.callbacks, progress)
    return model


def _choose_folds(context: FitContext) -> FoldBuilder:
    """Take the user's folds, or else the validation set, or else make folds."""
    dataset, loss, folds, validation = context.dataset, context.target.loss, context.folds, None
    if len(dataset) <= SAMPLE_ROWS:  # The sample that guides the fit would be all of it.
        dataset = dataset.loaded(loss, SAMPLE_ROWS)
    n_fitted = len(folds)
    if not folds:
        n_made, n_fitted = count_folds(len(dataset), n_units := dataset.n_units, loss)
        if context.validation is not None:
            validation = context.validation.loaded(loss, _MOST_VALIDATION_ROWS)
            n_fitted = min(n_fitted, _MOST_REPEATS)
        elif n_units < 2:
            raise ValueError(
                'n_estimators="auto" must hold out rows, but all are in one group. '
                "Give n_estimators a number."
            )
        else:
            folds = make_folds(dataset, n_made, loss, context.settings.random_state, n_fitted)
    # Targets share one number of rounds, which their units must not decide.
    is_mixed = context.target.classes is None and context.target.n_targets > 1
    return FoldBuilder(
        dataset=dataset,
        schema=context.schema,
        folds=folds,
        validation=validation,
        n_folds=len(folds) or n_fitted,
        loss=loss.balanced(dataset.labels) if is_mixed else loss,
        settings=context.settings,
    )


def _leaves_rows_unused(context: FitContext, folds: FoldBuilder) -> bool:
    """Say whether no fold trains on rows that matter: the latest in time, or a large group."""
    if not folds.folds or folds.folds[0].train is None:
        return False
    unused = np.ones(len(context.dataset), bool)
    for fold in folds.folds:
        unused[fold.train] = False
    return bool(unused.mean() > (0 if context.folds else _MOST_UNUSED_SHARE))
