"""What intervals and sets share: calibration on held-out rows, during `fit` or after it."""

from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np

from stagewise.clock import Deadline
from stagewise.context import FitContext
from stagewise.data.source import Source
from stagewise.dataset import Dataset
from stagewise.estimators.arguments import FitArguments, read_groups
from stagewise.estimators.updating import UpdatingEstimator
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel
from stagewise.threads import Threads, usable_threads
from stagewise.uncertainty.calibrating import Calibrator
from stagewise.uncertainty.conformal import HeldOutRows
from stagewise.uncertainty.difficulty import BRIEF, THOROUGH


class CalibratedEstimator(UpdatingEstimator):
    """An estimator that learns from held-out rows how wrong it tends to be."""

    _forecasts = True

    def calibrate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
    ) -> Self:
        """Size `predict_interval` or `predict_set` by rows that the model was not fitted on.

        This replaces any earlier calibration, and leaves all other predictions as they were. A fit
        with the default `n_estimators`, with `cv` or with `X_val` has calibrated itself already.
        The arguments mean what they do in `fit`.
        """
        rows = self._read_held_out(FitArguments(X, y, sample_weight, offset, exposure, groups))
        self._model = self._calibrate_on(self._model, *rows)
        return self

    def _read_held_out(self, given: FitArguments) -> tuple[Dataset, Array]:
        given = self._read_named(given, makes_folds=True)
        dataset, scores = self._read_labelled(replace(given, groups=None), None)
        if given.groups is not None:
            units = read_groups(given.groups, dataset.source.n_rows, dataset.source_rows)
            dataset = replace(dataset, units=units)
        return dataset, scores

    def _calibrate_on(self, model: FittedModel, dataset: Dataset, scores: Array) -> FittedModel:
        rows = HeldOutRows.from_scores(dataset, scores)
        with Threads(usable_threads(self.n_jobs)) as threads:
            calibrator = Calibrator(self._loss, THOROUGH, threads, Deadline())
            return calibrator.calibrate_later_rows(calibrator.calibrate(model, rows), rows)

    def _calibrate(self, model: FittedModel, context: FitContext, threads: Threads) -> FittedModel:
        dataset, validation = context.unweighed
        if model.out_of_fold is None and validation is None:
            return model
        rows = HeldOutRows.from_fit(model, dataset, validation, threads.size)
        # A single model is fitted so quickly that thorough work would show in its time.
        budget = THOROUGH if self._is_automatic() else BRIEF
        return Calibrator(context.target.loss, budget, threads, context.deadline).calibrate(
            model, rows
        )

    def _require_calibration(self, coverage: Any) -> None:
        """Check that the model can answer for this coverage."""
        self._count_rounds(None)
        if not isinstance(coverage, Real) or not 0 < float(coverage) < 1:
            raise ValueError(
                f"coverage must be a number above 0 and below 1, such as 0.9, not {coverage!r}."
            )
        if self._model.calibration is None:
            raise ValueError(
                "The model is not calibrated, since it has no record of held-out errors. Call "
                "calibrate(X, y) with rows that it was not fitted on, or fit it with cv, with "
                'X_val and y_val, or with n_estimators="auto".'
            )

    def _split_by_period(self, source: Source) -> Iterator[tuple[Any, Any, Array | float]]:
        """Yield the rows of the training period and then later ones: with calibration and width."""
        model, horizons = self._model, self._model.read_horizons(source)
        if model.future is None or model.future.calibration is None or not horizons.any():
            yield slice(None), model.calibration, 1.0
            return
        if not horizons.all():
            yield np.flatnonzero(horizons == 0), model.calibration, 1.0
        later = np.flatnonzero(horizons)
        yield later, model.future.calibration, model.future.widths(horizons[later])
