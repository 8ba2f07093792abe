"""Calibrates a model on held-out rows: of the training period, or after it."""

from dataclasses import dataclass, replace

import numpy as np

from stagewise.clock import Deadline
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.calibration import Calibration
from stagewise.model.fitted import FittedModel
from stagewise.threads import Threads
from stagewise.uncertainty.conformal import HeldOutRows, calibrate_sets
from stagewise.uncertainty.difficulty import DifficultyBudget, DifficultyFitter
from stagewise.uncertainty.horizon import widen
from stagewise.uncertainty.intervals import calibrate_errors

_FEWEST_LATER_ROWS = 100
"""A random split leaves a few rows after the training period, which say too little."""


@dataclass(frozen=True)
class Calibrator:
    """Learns from held-out rows how wrong a model tends to be."""

    loss: BaseLoss
    budget: DifficultyBudget
    threads: Threads
    deadline: Deadline

    def calibrate(self, model: FittedModel, rows: HeldOutRows) -> FittedModel:
        """Return the `model` with the calibration of some `rows`."""
        model, calibration = self._fit(model, rows)
        return model.changed(calibration=calibration)

    def calibrate_future(
        self, model: FittedModel, rows: HeldOutRows, horizons: Array
    ) -> FittedModel:
        """Return the `model` with a calibration for later rows, from `rows` at these `horizons`."""
        assert model.future is not None
        future, rows = widen(model.future, rows, horizons, self.loss)
        model, calibration = self._fit(model, rows)
        return model.changed(future=replace(future, calibration=calibration))

    def calibrate_later_rows(self, model: FittedModel, rows: HeldOutRows) -> FittedModel:
        """Calibrate the future on those of some new `rows` that are after the training period."""
        if model.future is None:
            return model
        horizons = model.read_horizons(rows.dataset.source.take(rows.dataset.source_rows))
        later = np.flatnonzero(horizons)
        if len(later) < min(_FEWEST_LATER_ROWS, len(horizons) / 2):
            return model
        rows = HeldOutRows(rows.dataset.take(later), rows.scores[:, later])
        return self.calibrate_future(model, rows, horizons[later])

    def _fit(self, model: FittedModel, rows: HeldOutRows) -> tuple[FittedModel, Calibration]:
        if model.classes is not None:
            return model, calibrate_sets(rows, self.loss)
        fitter = DifficultyFitter(model, rows, self.budget, self.threads, self.deadline)
        errors = calibrate_errors(model, self.loss, rows, fitter)
        return model.noted({"cut_short": True} if fitter.is_cut_short else {}), errors
