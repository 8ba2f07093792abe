"""Conformal prediction sets."""

from typing import Any

from stagewise.clock import Deadline
from stagewise.estimators.calibrating import CalibratedEstimator
from stagewise.estimators.lazy import lazy_for_dask
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.calibration import Calibration
from stagewise.model.fitted import FittedModel
from stagewise.threads import Threads
from stagewise.uncertainty.held_out import HeldOutRows
from stagewise.uncertainty.sets import calibrate_sets, choose_sets


class SetEstimator(CalibratedEstimator):
    """An estimator that predicts sets."""

    @lazy_for_dask
    def predict_set(self, X: Any, coverage: float = 0.9, *, offset: Any = None) -> Array:
        """Return which of `classes_` each row may be, so that a share `coverage` of sets is right.

        No set is empty. With several labels, a set is right if it holds all that apply. The share
        is an average over rows that are drawn as the held-out ones were. If those were too few to
        vouch for it, every set is full. See `calibrate`.
        """
        calibration, scores = self._read_calibration(coverage), self._scores(X, None, offset)
        has_labels = self._model.n_targets > 0
        return choose_sets(calibration, scores, self._loss, has_labels, float(coverage))

    def _learn_errors(
        self,
        model: FittedModel,
        loss: BaseLoss,
        rows: HeldOutRows,
        is_hurried: bool,
        threads: Threads,
        deadline: Deadline,
    ) -> Calibration:
        return calibrate_sets(rows, loss)
