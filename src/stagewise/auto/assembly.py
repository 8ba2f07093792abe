"""Turns a blend into a fitted model, with its intercept, loss curves and best round."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stagewise.auto.ensemble import Blend
from stagewise.auto.fold_data import MOST_VALIDATION_ROWS, FoldBuilder
from stagewise.boosting.curves import loss_curve
from stagewise.context import Curves, FitContext
from stagewise.data.table import Table
from stagewise.dataset import Dataset, HeldOut
from stagewise.folds import Fold
from stagewise.jit import Array
from stagewise.jit.sums import accumulate, total
from stagewise.losses import BaseLoss
from stagewise.losses.elementary import portable_exp, portable_log
from stagewise.model.fitted import INFLUENCE, FittedModel
from stagewise.model.forest import Forest
from stagewise.model.predict.predictor import Predictor
from stagewise.model.rounding import round_forest, round_rows, round_words
from stagewise.scoring.rounds import average_folds
from stagewise.threads import Threads
from stagewise.validation.cross_validation import pool_scores
from stagewise.validation.influence import held_out_influence

_MOST_ROWS_TRACED_TOGETHER, _ROWS_TO_ALIGN = 250_000, 1_000
_MOST_BALANCINGS = 3
_MOST_EXACT_VALUES, _SCORE_STEPS = 2**15, 2048
"""A model with so few numbers has a small file without rounding."""


def assemble_model(
    context: FitContext, blend: Blend, folds: FoldBuilder, refits: bool, threads: Threads
) -> FittedModel:
    """Return a `blend` as a model. With `refits`, its trees are not those of the `folds`."""
    loss, chosen_by = context.target.loss, folds.loss
    tests = [fold.test for fold in folds.folds]
    blend = _round_blend(blend)
    curves = _Curves(context, blend, folds.folds, threads)
    if loss.is_rowwise and len(tests) > 1 and not refits:
        curves.align_folds(folds.sample)
    best = blend.forest.n_rounds
    for _ in range(_MOST_BALANCINGS):
        if is_balanced := context.target.is_numeric and loss.link.is_log_mean:
            curves.balance(best)
        found, last = Curves(np.empty(0), *curves.held_out(chosen_by), *curves.scores()), best
        best = (found.choose_round() or last) if blend.is_chosen else last
        if best == last or not is_balanced:
            break
    cv_loss, validation_loss = found[1:3] if chosen_by is loss else curves.held_out(loss)
    scores = pool_scores(context.dataset, tests, curves.fold_scores(best)) if tests else None
    if scores is not None and scores.scores.size > _MOST_EXACT_VALUES:
        scores = scores._replace(scores=round_rows(scores.scores, _SCORE_STEPS))
    model = context.to_model(
        blend.schema,
        curves.forest,
        _describe(blend, len(tests), 1 if refits else folds.n_folds),
        found._replace(train=curves.training(), cv=cv_loss, validation=validation_loss),
        best,
        scores,
    )
    learnt = {INFLUENCE: curves.influence(chosen_by, best)}
    return model.changed(learnt=learnt).using(curves.predictor)


def _round_blend(blend: Blend) -> Blend:
    """Round a large blend now, so that it predicts the same before and after it is saved."""
    if blend.forest.value.size <= _MOST_EXACT_VALUES:
        return blend
    return replace(blend, schema=round_words(blend.schema), forest=round_forest(blend.forest))


class _Curves:
    """A blend and its folds, with the rows on which each is scored."""

    def __init__(
        self, context: FitContext, blend: Blend, folds: Sequence[Fold], threads: Threads
    ) -> None:
        self._context, self._scored_folds = context, context.score_folds(folds)
        self._loss, self._blend, self._threads = context.target.loss, blend, threads
        self.forest: Forest = blend.forest
        self.predictor = Predictor(self.forest)
        self._folds = [(Predictor(one.forest), one.held_out) for one in blend.by_fold if folds]
        self._training = self._read(context.dataset)
        self._validation = None if context.validation is None else self._read(context.validation)

    def align_folds(self, sample: Dataset) -> None:
        """Score each fold at the general level of the model that averages them.

        A few large or rare targets lift only the folds that train on them. New rows meet the mean
        lift, so the held-out errors, which size the intervals, must not show the rest.
        """
        rows, scores = sample.take(sample.sample(self._loss, _ROWS_TO_ALIGN)), []
        for fold, (predictor, _) in zip(self._blend.by_fold, self._folds, strict=True):
            scores.append(predictor.scores(rows.read(fold.schema), None, predictor.n_rounds, 1))
        self._shift_folds(np.median(np.mean(scores, axis=0) - scores, axis=2))

    def balance(self, n_rounds: int) -> None:
        """Under a log link, move the intercept until the training rows' predictions add up.

        Shrinkage, and averaging the boosters' logs, both leave the total too low.
        """
        forest, (dataset, table) = self.forest, self._training
        n_threads = (dataset.threads_for_partitions(self._threads) or Threads(1)).size

        def add_up(inputs: Table, partition: Dataset) -> Array:
            scores = Predictor(forest).scores(inputs, partition.offsets, n_rounds, n_threads)
            targets = partition.targets.reshape(len(partition), -1).T.astype(np.float64)
            columns = *targets, *portable_exp(scores)
            return np.array([accumulate(values, partition.weights.values) for values in columns])

        accumulators = table.partitions().map(add_up, dataset.partitioned().datasets).reduce(np.add)
        observed, predicted = np.reshape(list(map(total, accumulators)), (2, -1))
        shift = portable_log(observed / predicted)
        self.forest = replace(forest, intercept=forest.intercept + shift)
        self.predictor = Predictor(self.forest)
        self._shift_folds([shift] * len(self._folds))

    def training(self) -> Array:
        """Return the training rows' loss after each round."""
        return loss_curve(self.predictor, self._training, self._loss, self._threads)

    def held_out(self, loss: BaseLoss) -> tuple[Array | None, Array | None]:
        """Return a `loss` after each round: of the folds, and of the validation set."""
        crossed = self._threads.map_nested(
            lambda fold, threads: loss_curve(*fold, loss, threads), self._folds
        )
        weights, rows = [held.dataset.total_weight for _, held in self._folds], self._validation
        return (
            np.average(crossed, 0, weights) if crossed else None,
            None if rows is None else loss_curve(self.predictor, rows, loss, self._threads),
        )

    def scores(self) -> tuple[Array | None, Array | None]:
        """Return any deciding score after each round: of the folds, and of the validation set."""
        context, parts, crossed, validated = self._context, self._scored_folds, None, None
        if parts:
            traces = self._threads.map(
                lambda at, _: parts[at].trace(*self._folds[at]), range(len(parts))
            )
            crossed = average_folds(traces, parts)
        if context.validation and (scored := context.score_validation(MOST_VALIDATION_ROWS)):
            rows = context.validation.loaded(self._loss, MOST_VALIDATION_ROWS)
            validated = scored.trace(self.predictor, rows.hold_out(self._blend.schema))
        return crossed, validated

    def fold_scores(self, n_rounds: int) -> list[Array]:
        """Return the scores of each fold's held-out rows."""
        n_threads = self._threads.size
        return [rows.score(predictor, n_rounds, n_threads) for predictor, rows in self._folds]

    def influence(self, loss: BaseLoss, n_rounds: int) -> Array:
        """Return each column's permutation importance, on the folds or the validation set."""
        folds = self._blend.by_fold
        predictors = [fold[0] for fold in self._folds] or [Predictor(one.forest) for one in folds]
        return held_out_influence(folds, predictors, loss, n_rounds, self._threads)

    def _read(self, dataset: Dataset) -> HeldOut:
        if not self._loss.is_rowwise:
            dataset = dataset.loaded(self._loss, _MOST_ROWS_TRACED_TOGETHER)
        return dataset.hold_out(self._blend.schema)

    def _shift_folds(self, shifts: Sequence[Array] | Array) -> None:
        """Add a constant for each output to each fold's scores, by way of its rows' offsets."""
        self._folds = [
            (predictor, HeldOut(replace(dataset, offsets=dataset.starting_scores(shift)), table))
            for (predictor, (dataset, table)), shift in zip(self._folds, shifts, strict=True)
        ]


def _describe(blend: Blend, n_folds: int, n_members: int) -> dict[str, Any]:
    leading = {
        name: value for name, value in blend.presets[0].items() if name not in ("style", "weight")
    }
    return (
        leading
        | blend.notes
        | {
            "n_estimators": blend.forest.n_rounds,
            "cv": n_folds or None,
            "styles": blend.presets,
            "members_per_style": n_members,
            "derived_inputs": blend.schema.input_names()[len(blend.schema.input_columns()) :],
        }
    )
