"""Gradient boosting for regression."""

from collections.abc import Iterator
from typing import Any

from sklearn.base import RegressorMixin

from stagewise.data.targets import as_numbers
from stagewise.estimators.arguments import Target
from stagewise.estimators.base import GradientBoosting
from stagewise.evaluation.regression import RegressorEvaluation
from stagewise.jit import Array
from stagewise.losses import REGRESSION_LOSSES
from stagewise.params.declaration import declares_parameters, param, words


@declares_parameters
class GradientBoostingRegressor(RegressorMixin, GradientBoosting):
    """Gradient-boosted trees that predict a number."""

    loss: str = param(
        "squared_error",
        'The loss to minimise. "squared_loss" and "ls" are other names for "squared_error".',
        words(*REGRESSION_LOSSES),
    )

    _task, _losses = "regression", REGRESSION_LOSSES

    def predict(self, X: Any, *, n_trees: int | None = None, offset: Any = None) -> Array:
        """Predict a number for each row, from the first `n_trees` rounds if that is given."""
        return self._scores(X, n_trees, offset)[0]

    def staged_predict(
        self, X: Any, *, n_trees: int | None = None, offset: Any = None
    ) -> Iterator[Array]:
        """Yield what `predict` gives after each round."""
        return (scores[0] for scores in self._staged_scores(X, n_trees, offset))

    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        n_trees: int | None = None,
        offset: Any = None,
    ) -> RegressorEvaluation:
        """Measure the model on some rows: RMSE, MAE and R².

        The result prints as a table, and holds each number as an attribute.
        """
        predictions = self.predict(X, n_trees=n_trees, offset=offset)
        return RegressorEvaluation(predictions, y, sample_weight)

    def _read_target(self, y: Any, n_rows: int, rows: Array | slice) -> Target:
        return Target(
            as_numbers("y", y, (n_rows,))[rows], self.loss, REGRESSION_LOSSES[self.loss]()
        )
