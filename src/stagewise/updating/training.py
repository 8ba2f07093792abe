"""Boosts an update's rows from the model's scores, which are among their offsets."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stagewise.auto.assembly import assemble_model
from stagewise.auto.ensemble import Blend, Ensemble, build_ensemble
from stagewise.auto.features import FeatureSet
from stagewise.auto.fit import choosing_loss
from stagewise.auto.fold_data import EncodedFold, FoldBuilder, FoldData
from stagewise.auto.planning import count_folds, plan_ensemble
from stagewise.context import FitContext
from stagewise.dataset import Dataset
from stagewise.folds import Fold, make_folds
from stagewise.forecast.errors import ForwardErrors
from stagewise.forecast.trend import Trend
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.fitted import FittedModel
from stagewise.threads import Threads
from stagewise.updating.period import Period, add_trend, fit_trend

_EFFORT, _FORWARD_EFFORT, _FORWARD_SHARE = 0.25, 0.06, 0.3


class Correction(NamedTuple):
    """What an update adds to a model's scores."""

    model: FittedModel
    """Its trees, with their loss curves and out-of-fold scores."""
    blend: Blend
    tests: list[Array]
    """The positions that each of its folds held out."""
    trend: Trend | None
    """What those trees start from, beside the model."""


@dataclass(frozen=True)
class _UpdateFolds(FoldBuilder):
    """Folds whose trees can be appended to another model's."""

    def derive(self, fold: EncodedFold, features: FeatureSet, threads: Threads) -> FoldData:
        derived = super().derive(fold, features, threads)
        data = derived.data
        # A column has one row of counts, which is the model's.
        visible = {at: set(range(1, one.n_inputs)) for at, one in data.schema.target_encoded.items()}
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


def validate_forward(context: FitContext, period: Period, threads: Threads) -> ForwardErrors:
    """Train the leading preset on a `period`'s forward folds, and return their held-out scores."""
    context = replace(context, deadline=context.deadline.share(_FORWARD_SHARE))
    folds, _ = _prepare_folds(context, period.folds, period)
    ensemble = _train(context, folds, False, threads, _FORWARD_EFFORT, 1)
    return ForwardErrors.of(period.folds, period.whole.scale(period.times), *ensemble.halving.best_scores)


def fit_correction(context: FitContext, period: Period | None, threads: Threads) -> Correction:
    """Train on random folds. Unless the `context` is automatic, then train once on all rows."""
    dataset, loss, refits = context.dataset, context.target.loss, not context.is_auto
    n_made, n_fitted = count_folds(len(dataset), dataset.n_units, loss)
    dealt = make_folds(dataset, n_made, loss, context.settings.random_state, n_fitted)
    folds, trend = _prepare_folds(context, dealt, period)
    blend = _train(context, folds, refits, threads, _EFFORT, 2).blend(refits)
    model = assemble_model(replace(context, dataset=folds.dataset), blend, folds, refits, threads)
    return Correction(model, blend, [fold.test for fold in dealt], trend)


def _prepare_folds(
    context: FitContext, folds: list[Fold], period: Period | None
) -> tuple[FoldBuilder, Trend | None]:
    """Return the `folds`, each with any trend of its own rows, and the trend of all the rows."""
    dataset, loss, settings = context.dataset, choosing_loss(context), context.settings
    builder = _UpdateFolds(dataset, context.schema, folds, None, len(folds), loss, settings)
    if period is None or not period.folds or not context.forecasts:
        return builder, None
    if settings.monotonic_cst and settings.monotonic_cst[period.timeline.column]:
        return builder, None

    def detrend(train: Array, test: Array) -> tuple[Trend, Dataset, Dataset]:
        rows, times = dataset.take(train), period.scale(train)
        trend = fit_trend(loss, rows, times[train], find_shift(loss, rows))
        return trend, add_trend(rows, trend, times[train]), add_trend(dataset.take(test), trend, times[test])

    everything = np.arange(len(dataset))
    trend, whole, _ = detrend(everything, everything[:1])
    return replace(builder, dataset=whole, by_fold=[detrend(*fold)[1:] for fold in folds]), trend


def _train(
    context: FitContext,
    folds: FoldBuilder,
    refits: bool,
    threads: Threads,
    effort: float,
    n_presets: int,
) -> Ensemble:
    plan = plan_ensemble(context, folds, refits, threads, effort)
    plan = replace(plan, presets=plan.presets[:n_presets])
    ensemble = build_ensemble(plan, context.patience, threads)
    for _ in ensemble.run(plan.deadline):
        pass
    return ensemble
