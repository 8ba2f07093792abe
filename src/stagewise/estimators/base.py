"""What the estimators share: `fit`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from stagewise.data.source import open_source
from stagewise.estimators.callbacks import Callback, Progress
from stagewise.estimators.fitting import Fit, Target
from stagewise.estimators.inspecting import InspectableEstimator
from stagewise.estimators.progress import progress_bar
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel
from stagewise.params.declaration import check_parameters
from stagewise.threads import Threads, usable_threads
from stagewise.training.boosting import Booster


class GradientBoosting(InspectableEstimator, ABC):
    """The base of the estimators."""

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        callbacks: Sequence[Callback] | Callback | None = None,
    ) -> Self:
        """Fit the model. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array, sparse matrix, data frame or dict of columns
            Numbers, booleans, text, categories, dates or durations. Values may be missing.
        y : array of shape (rows,)
            The targets.
        sample_weight : array of shape (rows,), optional
            Non-negative weights. Rows of weight zero are left out.
        offset : array of shape (rows,), or (rows, classes) for more than two classes, optional
            A known part of each row's raw score. Prediction then needs one too.
        callbacks : list of functions, optional
            Each is given a `Progress` after every round, and may return True to stop.
        """
        check_parameters(self)
        callbacks = [callbacks] if callable(callbacks) else list(callbacks or ())
        earlier = self._model if self.warm_start and self.__sklearn_is_fitted__() else None
        source = open_source(X) if earlier is None else self._open(X)
        read_target = partial(self._read_target, y, source.n_rows)
        fit = Fit(self, source, read_target, sample_weight, offset, earlier)
        name = getattr(y, "name", None)
        return self._adopt(self._boost(fit, name if isinstance(name, str) else None, callbacks))

    @abstractmethod
    def _read_target(self, y: Any, n_rows: int, rows: Array | slice) -> Target:
        """Check all of `y`, and keep the given rows of it."""

    def _boost(
        self, fit: Fit, target_name: str | None, callbacks: Sequence[Callback]
    ) -> FittedModel:
        done = 0 if fit.earlier is None else fit.earlier.forest.n_rounds
        total = fit.settings.n_estimators
        if fit.earlier is not None and done == total:
            return fit.earlier
        bar = progress_bar(total - done, self.verbose)
        with bar, Threads(usable_threads(self.n_jobs)) as threads:
            booster = Booster(fit.data, fit.target.loss, fit.settings, threads, fit.earlier)

            def snapshot() -> GradientBoosting:
                return copy.copy(self)._adopt(fit.model(booster, target_name))

            for number in range(done + 1, total + 1):
                booster.add_round()
                if not bar.disable:
                    bar.set_postfix_str(f"loss {booster.losses[-1]:.5g}", refresh=False)
                    bar.update()
                if not callbacks:
                    continue
                progress = Progress(number, total, booster.losses[-1], snapshot)
                answers = [callback(progress) for callback in callbacks]
                if any(isinstance(answer, bool | np.bool_) and answer for answer in answers):
                    break
        booster.release_rows()
        return fit.model(booster, target_name)
