"""A classifier's threshold, and its calibration on held-out rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from stagewise.context import FitContext, Target
from stagewise.dataset import Dataset
from stagewise.estimators.arguments import FitArguments
from stagewise.estimators.calibrating import CalibratedEstimator
from stagewise.estimators.class_weights import find_class_weights
from stagewise.jit import Array
from stagewise.losses import BaseLoss, ScoredTargets
from stagewise.losses.decisions import DEFAULT_THRESHOLD, choose_classes
from stagewise.model.fitted import CLASS_WEIGHT, THRESHOLD_RULE, FittedModel
from stagewise.params.declaration import parameters_of
from stagewise.params.scorers import DESCRIBED, describe_scorers, is_scorer, name_scorer
from stagewise.scoring.threshold import require_tunable, tune_threshold, weigh_costs
from stagewise.threads import Threads
from stagewise.uncertainty.probabilities import recalibrate

_EVEN = 1.0, 1.0
_FEWEST_TO_RETUNE = 30
"""Of each class. Fewer say less of the threshold than the rows of the fit did."""


class DecidingEstimator(CalibratedEstimator):
    """An estimator that turns raw scores into classes."""

    if TYPE_CHECKING:  # At run time, an annotation would declare a parameter.
        threshold: Any
        class_weight: Any

    @property
    def threshold_(self) -> float | None:
        """The probability from which `predict` gives `classes_[1]`.

        It is None unless there are two classes with probabilities. Setting it is the same as
        `set_params(threshold=...)`.
        """
        self._count_rounds(None)
        return None if _find_obstacle(self._target) else self._model.threshold

    @threshold_.setter
    def threshold_(self, threshold: float) -> None:
        self._count_rounds(None)
        self.set_params(threshold=threshold)

    def set_params(self, **params: Any) -> Self:
        """Set parameters by name. A fitted model takes a number or costs for `threshold` at once.

        A scorer for `threshold` needs rows, and so waits for the next `fit` or `calibrate`.
        """
        if "threshold" not in params or not self.__sklearn_is_fitted__():
            return super().set_params(**params)
        owner: type = type(self)
        parameters_of(owner)["threshold"].check(threshold := params["threshold"], False)
        _require_two_classes(threshold, self._target)
        model = self._model if is_scorer(threshold) else _with_given(self._model, threshold)
        super().set_params(**params)
        self._model, self.params_ = model, dict(model.settings)
        return self

    def calibrate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
        probabilities: bool = False,
    ) -> Self:
        """Size `predict_set`, and tune any scorer in `threshold`, on rows that were not fitted.

        This replaces any earlier calibration. A fit with the default `n_estimators`, with `cv` or
        with `X_val` has done both already.

        With `probabilities=True`, it first makes the probabilities match these rows, as is needed
        after `class_weight`. That changes the raw scores by a scale and an intercept. The other
        arguments mean what they do in `fit`.
        """
        given = FitArguments(X, y, sample_weight, offset, exposure, groups)
        (dataset, scores), model, loss = self._read_held_out(given), self._model, self._loss
        if tunes := is_scorer(self.threshold):
            self._require_tunable(self._target, dataset)
        if probabilities:
            _require_recalibratable(self._target, dataset)
            model = recalibrate(model, loss, dataset, scores)
            scores = dataset.hold_out(model.schema).score(
                model.predictor, model.best_round, self.n_jobs
            )
        model = self._calibrate_on(model, dataset, scores)
        rows = ScoredTargets(dataset.targets, scores, dataset.given_weights)
        if tunes:
            model = self._tune(model, loss, rows)
        elif isinstance(costs := model.settings.get(THRESHOLD_RULE), Mapping):
            model = _with_given(model, costs)
        self._model, self.forest_, self.params_ = model, model.forest, dict(model.settings)
        return self

    def _check_context(self, context: FitContext) -> FitContext:
        _require_two_classes(self.threshold, context.target)
        if is_scorer(self.threshold):
            dataset, validation = context.unweighed
            if not context.holds_rows_out:
                raise ValueError(
                    f"threshold={name_scorer(self.threshold)!r} is tuned on held-out rows, but "
                    'this fit has none. Set cv, pass X_val and y_val, or use n_estimators="auto". '
                    "Or fit without it, and then call set_params(threshold=...).calibrate(X, y) "
                    "with other rows."
                )
            if context.folds:
                validation = dataset.take(np.concatenate([fold.test for fold in context.folds]))
            self._require_tunable(context.target, validation or dataset)
        if (scoring := (context := super()._check_context(context)).scoring) is None:
            return context
        if isinstance(threshold := self.threshold, Mapping):
            threshold = weigh_costs(threshold, self._find_class_weights(context) or _EVEN)
        return replace(context, scoring=replace(scoring, threshold=threshold))

    def _require_tunable(self, target: Target, dataset: Dataset) -> None:
        assert target.classes is not None
        _require_two_classes(self.threshold, target)
        require_tunable(self.threshold, target.classes, dataset.given_weights is not None)
        if not (totals := dataset.labels.class_weights(2)).all():
            raise ValueError(
                f"threshold={name_scorer(self.threshold)!r} is tuned on held-out rows, but none "
                f"has the class {target.classes.tolist()[totals.argmin()]!r}."
            )

    def _complete(self, model: FittedModel, context: FitContext, threads: Threads) -> FittedModel:
        model = self._note_class_weights(super()._complete(model, context, threads), context)
        if not is_scorer(self.threshold):
            return _with_given(model, self.threshold)
        return self._tune(model, context.target.loss, _score_held_out(model, context, threads))

    def _finish_update(
        self, model: FittedModel, context: FitContext, threads: Threads
    ) -> FittedModel:
        """Tune the threshold again if the update held enough rows out, and otherwise keep it."""
        model = self._note_class_weights(model, context)
        if not is_scorer(self.threshold):
            return _with_given(model, self.threshold)
        rows = _score_held_out(model, context, threads)
        is_absent = isinstance(self.threshold, str) and self.threshold.startswith(DESCRIBED)
        if is_absent or np.bincount(rows.targets, minlength=2).min() < _FEWEST_TO_RETUNE:
            return model
        self._require_tunable(context.target, context.unweighed[0])
        return self._tune(model, context.target.loss, rows)

    def _note_class_weights(self, model: FittedModel, context: FitContext) -> FittedModel:
        """Record the weights that distort a `model`'s odds, so that costs can allow for them."""
        if model is context.earlier:  # A warm start added nothing.
            return model
        settings = {name: one for name, one in model.settings.items() if name != CLASS_WEIGHT}
        weights = self._find_class_weights(context)
        return model.changed(settings=settings | ({CLASS_WEIGHT: weights} if weights else {}))

    def _find_class_weights(self, context: FitContext) -> list[float] | None:
        """Return the weights with which two classes are trained, if they have any."""
        dataset, target = context.unweighed[0], context.target
        if self.class_weight is None or context.dataset is dataset or _find_obstacle(target):
            return None
        return find_class_weights(self.class_weight, target, dataset).tolist()

    def _tune(self, model: FittedModel, loss: BaseLoss, rows: ScoredTargets) -> FittedModel:
        assert model.classes is not None
        probabilities = loss.probabilities(rows.scores)[:, 1]
        threshold = tune_threshold(
            self.threshold, model.classes, rows.targets, probabilities, rows.weights
        )
        notes = {THRESHOLD_RULE: describe_scorers(self.threshold)}
        return model.changed(threshold=threshold).noted(notes)

    def _choose_classes(self, scores: Array) -> Array:
        classes: Any = self._model.classes
        if self._model.n_targets:
            return classes[(scores.T > 0).astype(np.intp)]
        return classes[choose_classes(self._loss, scores, self._model.threshold)]


def _find_obstacle(target: Target) -> str | None:
    """Say why a model of this `target` has no threshold."""
    assert target.classes is not None
    if target.n_targets:
        return "y has several labels"
    if len(target.classes) > 2:
        return f"y has {len(target.classes):,} classes"
    return None if target.loss.has_probabilities else f"loss={target.loss_name!r} gives only scores"


def _require_two_classes(threshold: Any, target: Target) -> None:
    if threshold != DEFAULT_THRESHOLD and (obstacle := _find_obstacle(target)):
        raise ValueError(f"threshold needs the probabilities of two classes, but {obstacle}.")


def _require_recalibratable(target: Target, dataset: Dataset) -> None:
    if not target.loss.has_probabilities:
        raise ValueError(f"loss={target.loss_name!r} gives no probabilities to recalibrate.")
    if target.loss.has_custom_inverse:
        raise ValueError(
            f"{target.loss_name} has its own inverse_link, which cannot be recalibrated."
        )
    if not np.ptp(dataset.targets, axis=0).any():
        raise ValueError("Probabilities cannot be recalibrated on rows that all have one class.")


def _with_given(model: FittedModel, threshold: Any) -> FittedModel:
    """Return a `model` with a `threshold` that is a number or costs."""
    settings = {name: one for name, one in model.settings.items() if name != THRESHOLD_RULE}
    if isinstance(threshold, Mapping):
        if (weights := settings.get(CLASS_WEIGHT, _EVEN)) is None:
            raise ValueError(
                "Costs need true probabilities, but this model's file does not say how "
                "class_weight changed them. Call calibrate(X, y, probabilities=True) first."
            )
        settings[THRESHOLD_RULE] = {name: float(cost) for name, cost in threshold.items()}
        threshold = weigh_costs(threshold, weights)
    if threshold == model.threshold and settings == model.settings:
        return model
    return model.changed(threshold=float(threshold), settings=settings)


def _score_held_out(model: FittedModel, context: FitContext, threads: Threads) -> ScoredTargets:
    """Return the rows that folds held out, or else the validation set, without class weights."""
    dataset, validation = context.unweighed
    if (kept := model.out_of_fold) is not None:
        rows, scores = dataset.take(dataset.find(kept.rows)), kept.scores
    else:
        assert validation is not None
        rows = validation.gather_labels()
        scores = validation.hold_out(model.schema).gather_scores(model, threads)
    return ScoredTargets(rows.targets, scores, rows.given_weights)
