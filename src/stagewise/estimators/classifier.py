"""Gradient boosting for classification."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from stagewise.context import CUSTOM_LOSS, Target
from stagewise.data.source import listed
from stagewise.data.targets import as_columns, as_labels, encode_labels, require_shared_classes
from stagewise.dataset import Dataset
from stagewise.estimators.arguments import FitArguments, match_classes
from stagewise.estimators.class_weights import CLASS_WEIGHTS, weigh_classes
from stagewise.estimators.deciding import DecidingEstimator
from stagewise.estimators.distributed import scored_on_cluster
from stagewise.estimators.evaluating import evaluate_classifier
from stagewise.estimators.keywords import predicts_rows
from stagewise.jit import Array
from stagewise.losses.choosing import losses_for
from stagewise.losses.custom import Loss
from stagewise.losses.decisions import DEFAULT_THRESHOLD
from stagewise.model.fitted import FittedModel
from stagewise.params.declaration import (
    NONE,
    borrows_parameters,
    declares_parameters,
    number,
    param,
    words,
)
from stagewise.params.scorers import ERROR_COSTS, SCORER
from stagewise.uncertainty.conformal import choose_sets

_LOSSES = losses_for("classification")


def _has_probabilities(model: "GradientBoostingClassifier") -> bool:
    named = _LOSSES.get(str(model.loss))
    loss = getattr(model, "_loss", None) or (named and named.link)
    if loss is not None and not loss.has_probabilities:
        name = model.params_["loss"] if model.__sklearn_is_fitted__() else model.loss
        raise AttributeError(
            f"loss={name!r} gives scores, not probabilities. Use decision_function, or fit with "
            "loss='log_loss'."
        )
    return True


@declares_parameters
@borrows_parameters(*_LOSSES.values())
class GradientBoostingClassifier(ClassifierMixin, DecidingEstimator):
    """Gradient-boosted trees that predict a class, or which of several labels apply."""

    loss: str | Loss = param(
        "log_loss",
        'The loss to minimise. "exponential" is AdaBoost\'s. "hinge" and "squared_error" (also '
        'spelt "squared_loss" or "ls") give no probabilities. All but "log_loss" fit each class '
        "against the rest on targets of ±1.",
        words(*_LOSSES),
        CUSTOM_LOSS,
    )
    class_weight: Any = param(
        None,
        "Multiplies the weight of each class's rows, in a validation set too, unlike XGBoost's "
        'scale_pos_weight. "balanced" gives every class the same total.',
        CLASS_WEIGHTS,
        words("balanced"),
        NONE,
    )
    threshold: Any = param(
        DEFAULT_THRESHOLD,
        "With two classes, the probability from which predict gives the second. A scorer, such as "
        '"f1", is maximised on held-out rows. Costs give the threshold of least expected cost.',
        number(allow_zero=True, most=1),
        SCORER,
        ERROR_COSTS,
    )

    _task, _losses = "classification", _LOSSES

    @predicts_rows
    def predict(self, X: Any, *, n_trees: int | None = None, offset: Any = None) -> Array:
        """Predict the class with the highest score, from the first `n_trees` rounds if given.

        Of two classes, the second is predicted from a probability of `threshold_` on. With several
        labels, the result has a column for each.
        """
        return self._choose_classes(self._scores(X, n_trees, offset))

    @predicts_rows
    def decision_function(self, X: Any, *, n_trees: int | None = None, offset: Any = None) -> Array:
        """Return raw scores: one a row for two classes, favouring the second, or one a class."""
        return _by_row(self._scores(X, n_trees, offset))

    @available_if(_has_probabilities)
    @predicts_rows
    def predict_proba(self, X: Any, *, n_trees: int | None = None, offset: Any = None) -> Array:
        """Return each row's probability of each class, in the order of `classes_`.

        With several labels, each column is the probability that its label applies.
        """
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

    @predicts_rows
    def predict_set(
        self, X: Any, coverage: float = 0.9, *, offset: Any = None, per_class: bool = False
    ) -> Array:
        """Return which of `classes_` each row may be, so that a share `coverage` of sets is right.

        No set is empty. With several labels, a set is right if it holds all that apply. The share
        is an average over rows that are drawn as the held-out ones were. If those were too few to
        vouch for it, every set is full. See `calibrate`.

        With `per_class=True`, that share of each class's rows is right, however rare the class.
        """
        self._require_calibration(coverage)
        scores, has_labels = self._scores(X, None, offset), self._model.n_targets > 0
        if per_class and has_labels:
            raise ValueError("per_class needs one class a row, but y had several labels.")
        sets = np.empty((scores.shape[1], len(self.classes_)), bool)
        for rows, calibration, widths in self._split_by_period(self._open(X)):
            if per_class and calibration.classes is None:
                raise ValueError(
                    "per_class needs the classes of the held-out rows, which a file from stagewise "
                    "0.1.0 lacks. Call calibrate(X, y), or fit again."
                )
            sets[rows] = choose_sets(
                calibration, scores[:, rows], widths, self._loss, has_labels, coverage, per_class
            )
        return sets

    @scored_on_cluster
    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        n_trees: int | None = None,
        offset: Any = None,
        positive: Any = None,
        by: Any = None,
    ) -> Any:
        """Measure the model on some rows: all of `confusion_report`, log loss, AUC and Brier score.

        Two classes add average precision, KS and gains. The result prints as tables, and holds
        each number as an attribute. With several labels those are means, and `by_output` has each
        one's own. `by` is a column's name or values. It adds `by_group`: the same for each of its
        levels, bands or periods.
        """
        given = FitArguments(X, y, sample_weight, offset)
        return evaluate_classifier(self, given, n_trees, positive, by)

    @scored_on_cluster
    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Return the share of rows whose class is predicted, or whose labels all are."""
        from sklearn.metrics import accuracy_score  # It is slow to load, and fitting has no need.

        weights = self._read_named(FitArguments(X, y, sample_weight)).sample_weight
        return float(accuracy_score(y, self.predict(X, offset=offset), sample_weight=weights))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _read_target(
        self, given: FitArguments, n_rows: int, rows: Array | slice, classes: Array | None
    ) -> tuple[Array, Array]:
        labels = self._read_labels(given, n_rows)[rows]
        if classes is None:
            classes, codes = encode_labels(labels.ravel())
            require_shared_classes(len(classes), labels.size)
        else:
            codes = match_classes(labels.ravel(), classes)
        if labels.ndim == 2 and len(classes) > 2:
            raise ValueError(
                f"y has several columns, so each must say whether a label applies, as 0 and 1 do, "
                f"but it holds {listed(classes.tolist())}. Fit a model for each column instead."
            )
        return codes.reshape(labels.shape), classes

    def _read_labels(self, given: FitArguments, n_rows: int) -> Array:
        y = as_columns(given.y, n_rows)
        if y.ndim == 2:
            return as_labels(y.ravel(), y.size).reshape(y.shape)
        return as_labels(y, n_rows)

    def _weigh(
        self, dataset: Dataset, validation: Dataset | None, target: Target
    ) -> tuple[Dataset, Dataset | None]:
        if self.class_weight is None:
            return dataset, validation
        return weigh_classes(self.class_weight, target, dataset, validation)

    def _adopt(self, model: FittedModel) -> Self:
        super()._adopt(model)
        # As in scikit-learn, the classes of several labels are the columns of `predict_proba`.
        self.classes_: Any = np.arange(model.n_targets) if model.n_targets else model.classes
        return self

    def _to_numbers(self, scores: Array) -> Array:
        return self._loss.probabilities(scores) if self._loss.has_probabilities else _by_row(scores)


def _by_row(scores: Array) -> Array:
    return scores[0] if len(scores) == 1 else np.ascontiguousarray(scores.T)
