"""Gradient boosting for classification."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if

from stagewise.data.targets import as_labels, encode_labels
from stagewise.estimators.arguments import Target
from stagewise.estimators.base import GradientBoosting
from stagewise.evaluation.classification import ClassifierEvaluation, Predictions
from stagewise.jit import Array
from stagewise.losses import CLASSIFICATION_LOSSES
from stagewise.params.declaration import declares_parameters, param, words


def _has_probabilities(model: "GradientBoostingClassifier") -> bool:
    name = model.params_["loss"] if model.__sklearn_is_fitted__() else model.loss
    loss = CLASSIFICATION_LOSSES.get(str(name))
    if loss is not None and not loss.has_probabilities:
        raise AttributeError(
            f"loss={name!r} gives scores, not probabilities. Use decision_function, or fit with "
            "loss='log_loss'."
        )
    return True


@declares_parameters
class GradientBoostingClassifier(ClassifierMixin, GradientBoosting):
    """Gradient-boosted trees that predict a class."""

    loss: str = param(
        "log_loss",
        'The loss to minimise. "hinge" and "squared_error" (also spelt "squared_loss" or "ls") fit '
        "each class against the rest on targets of ±1, and give no probabilities.",
        words(*CLASSIFICATION_LOSSES),
    )

    _task, _losses = "classification", CLASSIFICATION_LOSSES

    def predict(self, X: Any, *, n_trees: int | None = None, offset: Any = None) -> Array:
        """Predict the class with the highest score, from the first `n_trees` rounds if given."""
        return self._choose_classes(self._scores(X, n_trees, offset))

    def decision_function(self, X: Any, *, n_trees: int | None = None, offset: Any = None) -> Array:
        """Return raw scores: one a row for two classes, favouring the second, or one a class."""
        return _by_row(self._scores(X, n_trees, offset))

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any, *, n_trees: int | None = None, offset: Any = None) -> Array:
        """Return each row's probability of each class, in the order of `classes_`."""
        scores = self._scores(X, n_trees, offset)
        return self._loss.probabilities(scores)

    def staged_predict(
        self, X: Any, *, n_trees: int | None = None, offset: Any = None
    ) -> Iterator[Array]:
        """Yield what `predict` gives after each round."""
        return map(self._choose_classes, self._staged_scores(X, n_trees, offset))

    def staged_decision_function(
        self, X: Any, *, n_trees: int | None = None, offset: Any = None
    ) -> Iterator[Array]:
        """Yield what `decision_function` gives after each round."""
        return map(_by_row, self._staged_scores(X, n_trees, offset))

    @available_if(_has_probabilities)
    def staged_predict_proba(
        self, X: Any, *, n_trees: int | None = None, offset: Any = None
    ) -> Iterator[Array]:
        """Yield what `predict_proba` gives after each round."""
        stages = self._staged_scores(X, n_trees, offset)
        return map(self._loss.probabilities, stages)

    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        n_trees: int | None = None,
        offset: Any = None,
        positive: Any = None,
    ) -> ClassifierEvaluation:
        """Measure the model on some rows: all of `confusion_report`, log loss, AUC and Brier score.

        The result prints as tables, and holds each number as an attribute.
        """
        scores = self._scores(X, n_trees, offset)
        probabilities = self._loss.probabilities(scores) if self._loss.has_probabilities else None
        said = Predictions(self.classes_, _choose(scores), scores, probabilities)
        return ClassifierEvaluation(said, y, sample_weight, positive)

    def _read_target(self, y: Any, n_rows: int, rows: Array | slice) -> Target:
        classes, codes = encode_labels(as_labels(y, n_rows)[rows])
        return Target(codes, self.loss, CLASSIFICATION_LOSSES[self.loss](len(classes)), classes)

    def _choose_classes(self, scores: Array) -> Array:
        return self.classes_[_choose(scores)]


def _choose(scores: Array) -> Array:
    return (scores[0] > 0).astype(np.intp) if len(scores) == 1 else scores.argmax(axis=0)


def _by_row(scores: Array) -> Array:
    return scores[0] if len(scores) == 1 else np.ascontiguousarray(scores.T)
