"""Conformal prediction intervals."""

from typing import Any

from stagewise.clock import Deadline
from stagewise.estimators.calibrating import CalibratedEstimator
from stagewise.estimators.lazy import lazy_for_dask
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.calibration import Calibration
from stagewise.model.fitted import FittedModel
from stagewise.threads import Threads
from stagewise.uncertainty.errors import calibrate_errors
from stagewise.uncertainty.held_out import HeldOutRows
from stagewise.uncertainty.inputs import make_hints
from stagewise.uncertainty.intervals import predict_intervals
from stagewise.uncertainty.spread import BRIEF, THOROUGH


class IntervalEstimator(CalibratedEstimator):
    """An estimator that predicts intervals."""

    @lazy_for_dask
    def predict_interval(
        self, X: Any, coverage: float = 0.9, *, offset: Any = None, exposure: Any = None
    ) -> Array:
        """Return bounds that hold a share `coverage` of new targets, and are wider where noisier.

        The shape is `(rows, 2)`, or `(rows, 2, targets)` with several targets. The share is an
        average over rows that are drawn as the held-out ones were. If those were too few to vouch
        for it, the bounds are infinite. See `calibrate`.
        """
        calibration, model = self._read_calibration(coverage), self._model
        table, offsets, n_rounds = self._read_rows(X, None, offset, exposure)
        scores = model.predictor.scores(table, offsets, n_rounds, self.n_jobs)
        rows = self._open(X), make_hints(model, self._loss, scores, offsets)
        bounds = predict_intervals(calibration, model.schema, *rows, float(coverage), self.n_jobs)
        return bounds if model.n_targets else bounds[..., 0]

    def _learn_errors(
        self,
        model: FittedModel,
        loss: BaseLoss,
        rows: HeldOutRows,
        is_hurried: bool,
        threads: Threads,
        deadline: Deadline,
    ) -> Calibration:
        effort = BRIEF if is_hurried else THOROUGH
        return calibrate_errors(model, loss, rows, effort, threads, deadline)
