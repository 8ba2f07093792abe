"""Boosts an update's rows from the model's scores, which are among their offsets."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stagewise.auto.assembly import assemble_model
from stagewise.auto.effort import EFFORTS
from stagewise.auto.ensemble import Blend, Ensemble, build_ensemble
from stagewise.auto.features import FeatureSet
from stagewise.auto.fit import choosing_loss
from stagewise.auto.fold_data import EncodedFold, FoldBuilder, FoldData
from stagewise.auto.planning import EnsemblePlan, count_folds, plan_ensemble
from stagewise.context import FitContext
from stagewise.dataset import Dataset
from stagewise.folds import Fold, make_folds
from stagewise.forecast.errors import ForwardErrors
from stagewise.forecast.trend import Trend
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.fitted import FittedModel, OutOfFold
from stagewise.threads import Threads
from stagewise.updating.period import Period, add_trend, fit_trend

_EFFORT_OF_FOLD, _FORWARD_EFFORT = 0.08, 0.05
"""As shares of the default model's trees: for each random fold, and for all the forward folds."""
_N_PRESETS, _FORWARD_SHARE = 3, 0.3
_MANY_ROWS, _FOLDS_OF_MANY_ROWS = 2_000, 3
_DISTANCE_FACTOR = 3
"""Forward folds have fewer rows and noisier losses than the whole, and so stop too soon."""


class Forward(NamedTuple):
    """How an update fared on forward folds."""

    errors: ForwardErrors
    distance: float
    """The learning rate times the rounds beyond which trees would only learn days by heart."""


class Correction(NamedTuple):
    """What an update adds to a model's scores."""

    model: FittedModel
    """Its trees, with their loss curves and out-of-fold scores."""
    blend: Blend
    tests: list[Array]
    """The positions that each of its folds held out."""
    trend: Trend | None
    """What those trees start from, beside the model."""

    @property
    def held_out(self) -> OutOfFold:
        assert self.model.out_of_fold is not None
        return self.model.out_of_fold


@dataclass(frozen=True)
class _UpdateFolds(FoldBuilder):
    """Folds whose trees can be appended to another model's."""

    def derive(self, fold: EncodedFold, features: FeatureSet, threads: Threads) -> FoldData:
        derived = super().derive(fold, features, threads)
        data = derived.data
        # A column has one row of counts, which is the model's.
        visible = {
            at: set(range(1, one.n_inputs)) for at, one in data.schema.target_encoded.items()
        }
        schema = replace(data.schema, visible={**visible, **data.schema.visible})
        intercept = find_shift(self.loss, data.dataset)
        return derived._replace(data=replace(data, schema=schema, intercept=intercept))


def find_shift(loss: BaseLoss, dataset: Dataset) -> Array:
    """Return the constant that an update starts from, for each output.

    It is zero where a loss may ignore constants, or a missing class would make one infinite.
    """
    targets, n_outputs = dataset.targets, loss.n_outputs
    is_constant = not np.ptp(targets.reshape(len(targets), -1), axis=0).all()
    classes = loss.strata(targets)
    lacks_class = classes is not None and len(np.unique(classes)) < n_outputs
    if is_constant or lacks_class or not loss.is_rowwise:
        return np.zeros(n_outputs)
    return loss.intercept(dataset.labels)


def validate_forward(context: FitContext, period: Period, threads: Threads) -> Forward:
    """Train the leading preset on a `period`'s forward folds."""
    context = replace(context, deadline=context.deadline.share(_FORWARD_SHARE))
    folds, _ = _prepare_folds(context, period.folds, period)
    plan = plan_ensemble(context, folds, False, threads, _FORWARD_EFFORT)
    halving = _train(context, replace(plan, presets=plan.presets[:1]), threads, np.inf).halving
    [candidate], times = halving.candidates, period.whole.scale(period.times)
    best, distance = candidate.early_stopping, np.inf
    if best.has_stalled(candidate.n_rounds):
        distance = _DISTANCE_FACTOR * best.best_round * candidate.settings.learning_rate
    return Forward(ForwardErrors.of(period.folds, times, *halving.best_scores), distance)


def fit_correction(
    context: FitContext, period: Period | None, forward: Forward | None, threads: Threads
) -> Correction:
    """Train on random folds. A single model's update is then trained once on all the rows."""
    dataset, loss, refits = context.dataset, context.target.loss, not context.is_auto
    n_made, n_fitted = count_folds(len(dataset), dataset.n_units, loss, EFFORTS[context.effort])
    n_fitted = min(n_fitted, _FOLDS_OF_MANY_ROWS) if len(dataset) > _MANY_ROWS else n_fitted
    dealt = make_folds(dataset, n_made, loss, context.settings.random_state, n_fitted)
    folds, trend = _prepare_folds(context, dealt, period)
    plan = plan_ensemble(context, folds, refits, threads, _EFFORT_OF_FOLD * len(dealt))
    plan = replace(plan, presets=plan.presets[:_N_PRESETS])
    blend = _train(context, plan, threads, forward.distance if forward else np.inf).blend(refits)
    model = assemble_model(replace(context, dataset=folds.dataset), blend, folds, refits, threads)
    return Correction(model, blend, [fold.test for fold in dealt], trend)


def _prepare_folds(
    context: FitContext, folds: list[Fold], period: Period | None
) -> tuple[FoldBuilder, Trend | None]:
    """Return the `folds`, each with any trend of its own rows, and the trend of all the rows."""
    dataset, loss, settings = context.dataset, choosing_loss(context), context.settings
    builder = _UpdateFolds(dataset, context.schema, folds, None, len(folds), loss, settings)
    if not (period and period.folds and period.is_free(settings) and context.forecasts):
        return builder, None

    def detrend(train: Array, test: Array) -> tuple[Trend, Dataset, Dataset]:
        rows, times = dataset.take(train), period.scale(train)
        trend = fit_trend(loss, rows, times[train], find_shift(loss, rows))
        return (
            trend,
            add_trend(rows, trend, times[train]),
            add_trend(dataset.take(test), trend, times[test]),
        )

    everything = np.arange(len(dataset))
    trend, whole, _ = detrend(everything, everything[:1])
    return replace(builder, dataset=whole, by_fold=[detrend(*fold)[1:] for fold in folds]), trend


def _train(context: FitContext, plan: EnsemblePlan, threads: Threads, distance: float) -> Ensemble:
    """Follow a `plan`, until the learning rate times the rounds reaches a `distance`."""
    ensemble, rate = (
        build_ensemble(plan, context.patience, threads),
        plan.presets[0][1].learning_rate,
    )
    for n_rounds in ensemble.run(plan.deadline):
        if n_rounds * rate >= distance:
            for candidate in ensemble.halving.candidates:
                candidate.stop()
    return ensemble
