"""Gradient boosting for survival."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.utils import Tags

from stagewise.context import FitContext
from stagewise.data.events import read_outcomes, read_times
from stagewise.dataset import Dataset
from stagewise.estimators.arguments import FitArguments
from stagewise.estimators.distributed import scored_on_cluster
from stagewise.estimators.evaluating import evaluate_rows
from stagewise.estimators.keywords import predicts_rows
from stagewise.estimators.updating import UpdatingEstimator
from stagewise.evaluation.survival import SurvivalEvaluation, concordance
from stagewise.jit import Array
from stagewise.losses import BaseLoss, ScoredTargets
from stagewise.losses.choosing import losses_for
from stagewise.losses.survival import Curve, SurvivalLoss, subsample_by_event
from stagewise.model.fitted import FittedModel
from stagewise.model.validation import require
from stagewise.params.declaration import borrows_parameters, declares_parameters, param, words
from stagewise.threads import Threads

_LOSSES = losses_for("survival")
_MOST_TIMES = 100
_FEWEST_HELD_OUT_EVENTS = 100
_MOST_SCORED = 2**13
"""Of events, and of censored rows. Scoring all of a long table would slow its fit by half."""


@declares_parameters
@borrows_parameters(*_LOSSES.values())
class GradientBoostingSurvival(UpdatingEstimator):
    """Gradient-boosted trees that model the time to an event.

    `y` has two columns: the time, and 1 or True if the event was seen then, or 0 or False if the
    row was censored. Durations are counted in days.
    """

    loss: str = param(
        "cox",
        '"cox" is proportional hazards, and predicts a relative risk. "aft" is accelerated failure '
        "time, and predicts a median time.",
        words(*_LOSSES),
    )
    if TYPE_CHECKING:  # The losses declare these, where type checkers cannot see them.
        aft_distribution: Any = ...
        aft_scale: Any = ...
        cox_ties: Any = ...

    _task, _losses = "survival", _LOSSES
    if TYPE_CHECKING:  # At run time, an annotation would declare a parameter.
        _loss: SurvivalLoss

    @predicts_rows
    def predict(self, X: Any, *, n_trees: int | None = None, offset: Any = None) -> Array:
        """Predict each row, from the first `n_trees` rounds if that is given.

        With `loss="cox"` it is the relative hazard, so higher means an earlier event. With
        `loss="aft"` it is the median time to the event, so higher means later.
        """
        return self._to_numbers(self._scores(X, n_trees, offset))

    def staged_predict(
        self, X: Any, *, n_trees: int | None = None, offset: Any = None
    ) -> Iterator[Array]:
        """Yield what `predict` gives after each round."""
        return map(self._to_numbers, self._staged_scores(X, n_trees, offset))

    @predicts_rows
    def decision_function(self, X: Any, *, n_trees: int | None = None, offset: Any = None) -> Array:
        """Return raw scores: the log of the relative hazard, or the location of the log time."""
        return self._scores(X, n_trees, offset)[0]

    def staged_decision_function(
        self, X: Any, *, n_trees: int | None = None, offset: Any = None
    ) -> Iterator[Array]:
        """Yield what `decision_function` gives after each round."""
        return (scores[0].copy() for scores in self._staged_scores(X, n_trees, offset))

    @predicts_rows
    def predict_survival(self, X: Any, times: Any = None, *, offset: Any = None) -> Array:
        """Return each row's chance of having no event up to each time, in the shape (rows, times).

        `times` is one time or several, in any order. By default it is `times_`: the training rows'
        event times, or 100 evenly spaced among them.
        """
        scores = self.decision_function(X, offset=offset)
        grid = self.times_ if times is None else np.atleast_1d(times)
        if grid.ndim != 1 or not len(grid):
            raise ValueError(f"times must be a time or a list of them, but has shape {grid.shape}.")
        grid = read_times("times", grid, len(grid))
        with np.errstate(over="ignore", divide="ignore"):
            return self._loss.survival(scores, grid, self._model.learnt)

    @scored_on_cluster
    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Return Harrell's concordance: 1 for a perfect order of events, and 0.5 for chance."""
        given = FitArguments(X, y, sample_weight, offset)
        (targets, scores, weights), _ = self._read_sample(given, None)
        return concordance(targets, self._loss.risk_sign * scores[0], weights)

    @scored_on_cluster
    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        n_trees: int | None = None,
        offset: Any = None,
        by: Any = None,
    ) -> SurvivalEvaluation:
        """Measure the model on some rows: concordance and the loss.

        The result prints as a table, and holds each number as an attribute.
        `by` is a column's name or values. It adds `by_group`: the same for each of its levels,
        bands or periods.
        """
        given = FitArguments(X, y, sample_weight, offset)
        return evaluate_rows(self, given, n_trees, by, self._measure)

    def _measure(self, scored: FitArguments) -> SurvivalEvaluation:
        sample, offsets = self._read_sample(scored, None)
        is_weighted = scored.sample_weight is not None
        return SurvivalEvaluation(self._loss, self._model.learnt, sample, offsets, is_weighted)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        tags.target_tags.single_output = False
        return tags

    def _read_sample(
        self, given: FitArguments, n_trees: int | None
    ) -> tuple[ScoredTargets, Array | None]:
        """Return the rows that have weight, and any offsets, of shape (1, n_rows)."""
        dataset, scores = self._read_labelled(given, n_trees)
        return ScoredTargets(dataset.targets, scores, dataset.weights.values), dataset.offsets

    def _read_target(
        self, given: FitArguments, n_rows: int, rows: Array | slice, classes: Array | None
    ) -> tuple[Array, None]:
        return read_outcomes(given.y, n_rows)[rows], None

    def _make_loss(
        self, loss: Any, options: Mapping[str, Any], n_classes: int, n_targets: int
    ) -> BaseLoss:
        # The textbook method keeps the partial likelihood, so that its fits match gbm's.
        if options.get("cox_ties") == "auto" and options["method"] == "friedman":
            options = {**options, "cox_ties": "breslow"}
        return super()._make_loss(loss, options, n_classes, n_targets)

    def _to_numbers(self, scores: Array) -> Array:
        with np.errstate(over="ignore"):
            return self._loss.predict_outcome(scores[0], self._model.learnt)

    def _complete(self, model: FittedModel, context: FitContext, threads: Threads) -> FittedModel:
        dataset, validation = context.unweighed
        assert isinstance(validation, Dataset | None)
        loss, targets = context.target.loss, dataset.targets
        assert isinstance(loss, SurvivalLoss)
        times = np.unique(targets[targets[:, 1] > 0, 0])
        places = np.linspace(0, len(times) - 1, min(len(times), _MOST_TIMES)).round().astype(int)
        learnt = loss.fit_curve(_choose_sample(model, dataset, validation, threads))
        return model.changed(learnt={**model.learnt, "times": times[places], **learnt})

    def _recalibrate(
        self, model: FittedModel, context: FitContext, threads: Threads
    ) -> FittedModel:
        loss, dataset, kept = context.target.loss, context.dataset, model.out_of_fold
        assert isinstance(loss, SurvivalLoss)
        assert kept is not None
        held = dataset.take(dataset.find(kept.rows))
        if held.targets[:, 1].sum() < _FEWEST_HELD_OUT_EVENTS:
            return model
        curve = loss.fit_curve(ScoredTargets(held.targets, kept.scores, held.weights.values))
        others = {name: one for name, one in model.learnt.items() if name != "slope"}
        return model.changed(learnt=others | _extend_hazard(curve, model.learnt))

    def _adopt(self, model: FittedModel) -> Self:
        if model.settings["loss"] == "cox" and "cox_ties" not in model.settings:
            # Files from release 0.1.0 record no rule, since it had only this one.
            model = model.changed(settings=model.settings | {"cox_ties": "breslow"})
        loss, learnt = self._make_loss(model.settings["loss"], model.settings, 0, 2), model.learnt
        assert isinstance(loss, SurvivalLoss)
        are_finite = all(len(values) and np.isfinite(values).all() for values in learnt.values())
        is_sound = are_finite and learnt["times"].min() >= 0 and loss.is_valid_curve(learnt)
        require(is_sound and model.n_targets == 2, "its survival curves are malformed")
        self.times_ = learnt["times"].copy()
        self.scale_ = float(learnt["scale"][0]) if "scale" in learnt else None
        return super()._adopt(model)


def _extend_hazard(curve: Curve, earlier: Curve) -> dict[str, Array]:
    """Continue any baseline hazard in proportion to an `earlier` one, whose follow-up is longer."""
    if "log_hazard" not in curve:
        return dict(curve)
    times, logs = earlier["event_times"], earlier["log_hazard"]
    first = int(np.searchsorted(times, curve["event_times"][-1], "right"))
    later = curve["log_hazard"][-1] + (logs[first:] - logs[max(first - 1, 0)])
    return {
        **curve,
        "event_times": np.append(curve["event_times"], times[first:]),
        "log_hazard": np.append(curve["log_hazard"], later),
    }


def _choose_sample(
    model: FittedModel, dataset: Dataset, validation: Dataset | None, threads: Threads
) -> ScoredTargets:
    """Return the rows to fit the curves to. Scores of training rows make them overconfident."""

    def suffices(candidate: Dataset) -> bool:
        needed = min(_FEWEST_HELD_OUT_EVENTS, dataset.targets[:, 1].sum())
        return candidate.targets[:, 1].sum() >= needed

    if (kept := model.out_of_fold) is not None:
        held = dataset.take(dataset.find(kept.rows))
        if suffices(held):
            return ScoredTargets(held.targets, kept.scores, held.weights.values)
    chosen = validation if validation is not None and suffices(validation) else dataset
    # A sample that is drawn in order of time keeps the weight at risk almost exact.
    order, weights = np.argsort(chosen.targets[:, 0], kind="stable"), chosen.weights.values
    weights = np.ones(len(chosen)) if weights is None else weights[order]
    drawn, weights = subsample_by_event(chosen.targets[order, 1], weights, _MOST_SCORED)
    sampled = chosen.take(order[drawn])
    table = sampled.read(model.schema)
    scores = model.predictor.scores(table, sampled.offsets, model.best_round, threads.size)
    return ScoredTargets(sampled.targets, scores, weights)
