"""The method that makes a small model of a large one."""

import copy
from numbers import Real
from typing import Any, Self

from stagewise.estimators.fitted import FittedEstimator
from stagewise.model.fitted import FittedModel
from stagewise.params.limits import MAX_FILE_BYTES
from stagewise.threads import Threads, usable_threads


class CompactingEstimator(FittedEstimator):
    """An estimator whose model can be distilled."""

    def compact(self, X: Any, *, max_bytes: int = 1_000_000) -> Self:
        """Return a new, small and fast estimator that imitates this one on rows like `X`.

        It reads the same columns and keeps any constraints, intervals or sets. A model that is
        small and fast already keeps its trees. This estimator stays as it was.

        Parameters
        ----------
        X : array, sparse matrix, data frame or dict of columns
            Rows like those that it will predict, such as the training rows. No `y` is needed.
        max_bytes : int
            The most that its saved file may take. If nothing fits, a `ValueError` says why.
        """
        from stagewise.distillation.distil import SizeLimit, distil

        self._count_rounds(None)
        if isinstance(max_bytes, bool) or not (isinstance(max_bytes, Real) and max_bytes >= 1):
            raise ValueError(f"max_bytes must be a positive number of bytes, not {max_bytes!r}.")

        def adopt(model: FittedModel) -> Self:
            return copy.copy(self)._adopt(model)

        limit = SizeLimit(
            int(min(max_bytes, MAX_FILE_BYTES)), lambda model: adopt(model)._to_document()
        )
        with Threads(usable_threads(self.n_jobs)) as threads:
            return adopt(distil(self._model, self._loss, self._open(X), limit, threads))
