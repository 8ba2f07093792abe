"""Fits the default model. The package's docstring lists the steps."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from stagewise.auto.assembly import assemble_model
from stagewise.auto.effort import EFFORTS
from stagewise.auto.ensemble import Blend, Ensemble, build_ensemble
from stagewise.auto.fold_data import MOST_VALIDATION_ROWS, SAMPLE_ROWS, FoldBuilder
from stagewise.auto.halving import SuccessiveHalving
from stagewise.auto.outliers import clip_wild_targets
from stagewise.auto.planning import count_folds, plan_ensemble
from stagewise.callbacks import Progress, ProgressBar, wants_to_stop
from stagewise.clock import Deadline
from stagewise.context import FitContext
from stagewise.data.scans import is_small
from stagewise.folds import make_folds
from stagewise.losses import BaseLoss
from stagewise.model.fitted import FittedModel
from stagewise.scoring.rounds import average_folds
from stagewise.threads import Threads

_MOST_REPEATS, _MOST_UNUSED_SHARE, _FEWEST_GROUPS_A_CLASS = 3, 0.15, 10


class Trainer:
    """Trains the presets on every fold, and can make a model of them at any point."""

    ensemble: Ensemble

    def __init__(self, context: FitContext, folds: FoldBuilder, threads: Threads) -> None:
        self.context, self.folds, self.threads = context, folds, threads
        self.refits = needs_refit(context, folds)
        self.is_cut_short = False
        # The boosters are scored on their folds, or else all on the validation set.
        validation = context.score_validation(MOST_VALIDATION_ROWS)
        repeated = [validation] * folds.n_folds if validation else []
        self._scored = context.score_folds(folds.folds) or repeated

    def run(self) -> Iterator[tuple[int, SuccessiveHalving]]:
        """Train in steps. Yield the rounds so far, and what is being trained."""
        plan = plan_ensemble(self.context, self.folds, self.refits, self.threads)
        self.ensemble = build_ensemble(plan, self.context.patience, self.threads)
        deadline, self.is_cut_short = plan.deadline, plan.is_rushed
        del plan  # It holds a fold's inputs, which the boosters have binned by now.
        yield from self._run_stage(self.ensemble, deadline)

    def leading_scores(self, halving: SuccessiveHalving) -> dict[str, float]:
        """Return any `scoring` of the best candidate so far, at its best round."""
        if not (parts := self._scored) or (scores := halving.leader.best_scores) is None:
            return {}
        by_fold = np.split(scores, np.cumsum([*map(len, parts)])[:-1], axis=1)
        found = [part.measure(some.copy()) for part, some in zip(parts, by_fold, strict=True)]
        return self.context.name_scores(average_folds(found, parts).tolist())

    def blend(self, refits: bool) -> Blend:
        """Return the trees as they stand."""
        return self.ensemble.blend(refits)

    def assemble(self, is_final: bool) -> FittedModel:
        """Return the model as it stands. Only the final one is fitted again to unused rows."""
        refits = self.refits and is_final
        model = assemble_model(self.context, self.blend(refits), self.folds, refits, self.threads)
        return model.noted({"cut_short": self.is_cut_short} if self.context.is_timed else {})

    def _run_stage(
        self, ensemble: Ensemble, deadline: Deadline, n_before: int = 0
    ) -> Iterator[tuple[int, SuccessiveHalving]]:
        for n_rounds in ensemble.run(deadline):
            self.is_cut_short |= ensemble.halving.ran_out_of_time
            yield n_before + n_rounds, ensemble.halving


def fit_auto(trainer: Trainer, finish: Callable[[FittedModel], FittedModel]) -> FittedModel:
    """Run a `trainer` while the callbacks watch, and return what `finish` makes of its model."""
    context, threads = trainer.context, trainer.threads

    def snapshot(model: FittedModel | None = None) -> Any:
        return context.as_estimator(model or finish(trainer.assemble(False)), context, threads)

    with ProgressBar(None, context.verbose) as bar:
        for n_rounds, halving in trainer.run():
            train_loss, held_out_loss = halving.leading_losses()
            bar.show(min(halving.spent, halving.budget), halving.budget, train_loss, held_out_loss)
            scores = trainer.leading_scores(halving) if context.callbacks else {}
            progress = Progress(n_rounds, None, train_loss, held_out_loss, snapshot, scores)
            if wants_to_stop(context.callbacks, progress):
                return finish(trainer.assemble(True))
        model = finish(trainer.assemble(True))
        bar.show(halving.spent, halving.spent, train_loss, held_out_loss)
    n_rounds, last = model.forest.n_rounds, partial(snapshot, model)
    progress = Progress(n_rounds, n_rounds, model.train_loss[-1], held_out_loss, last, scores)
    wants_to_stop(context.callbacks, progress)
    return model


def clip_targets(context: FitContext) -> tuple[FitContext, dict[str, Any]]:
    """Return a `context` with any wild target clipped, and what the model should note of that."""
    if not context.target.is_numeric:
        return context, {}
    dataset, changes = clip_wild_targets(context.dataset, context.target.loss)
    notes = {"clipped_targets": list(map(list, changes))} if changes else {}
    return replace(context, dataset=dataset), notes


def choosing_loss(context: FitContext) -> BaseLoss:
    """Return the loss that chooses rounds. Targets share those, so their units must not decide."""
    target = context.target
    is_mixed = target.classes is None and target.n_targets > 1
    return target.loss.balanced(context.dataset.labels) if is_mixed else target.loss


def choose_folds(context: FitContext) -> FoldBuilder:
    """Take the user's folds, or else the validation set, or else make folds."""
    dataset, loss, folds, validation = context.dataset, context.target.loss, context.folds, None
    # On a small table, a cluster's messages would take longer than the trees.
    if len(dataset) <= SAMPLE_ROWS or is_small(len(dataset), dataset.source.n_columns):
        dataset = dataset.loaded(loss, len(dataset))
    n_fitted = len(folds)
    if not folds:
        n_units = dataset.n_units
        n_made, n_fitted = count_folds(len(dataset), n_units, loss, EFFORTS[context.effort])
        if context.validation is not None:
            validation = context.validation.loaded(loss, MOST_VALIDATION_ROWS)
            n_fitted = min(n_fitted, _MOST_REPEATS)
        elif n_units < 2:
            raise ValueError(
                'n_estimators="auto" must hold out rows, but all are in one group. '
                "Give n_estimators a number."
            )
        else:
            folds = make_folds(dataset, n_made, loss, context.settings.random_state, n_fitted)
    return FoldBuilder(
        dataset=dataset,
        schema=context.schema,
        folds=folds,
        validation=validation,
        n_folds=len(folds) or n_fitted,
        loss=choosing_loss(context),
        settings=context.settings,
    )


def needs_refit(context: FitContext, folds: FoldBuilder) -> bool:
    """Say whether the folds only choose rounds and weights, for a last fit to all the rows."""
    return _leaves_rows_unused(context, folds) or _has_classes_of_few_groups(context, folds)


def _leaves_rows_unused(context: FitContext, folds: FoldBuilder) -> bool:
    """Say whether no fold trains on rows that matter: the latest in time, or a large group."""
    if not folds.folds or folds.folds[0].train is None:
        return False
    unused = np.ones(len(context.dataset), bool)
    for fold in folds.folds:
        unused[fold.train] = False
    return bool(unused.mean() > (0 if context.folds else _MOST_UNUSED_SHARE))


def _has_classes_of_few_groups(context: FitContext, folds: FoldBuilder) -> bool:
    """Say whether many rows are of classes with few groups.

    Each fold lacks much or all of such a class, and would veto it in the mean of their scores.
    """
    dataset, target = context.dataset, context.target
    if not (folds.folds and context.has_groups) or target.classes is None or target.n_targets > 1:
        return False
    classes = dataset.targets.astype(np.intp)
    n_groups = np.bincount(np.unique([classes, dataset.units], axis=1)[0])
    return bool(np.mean(n_groups[classes] < _FEWEST_GROUPS_A_CLASS) > _MOST_UNUSED_SHARE)
