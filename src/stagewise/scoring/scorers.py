"""Calls a scikit-learn scorer on predictions that are known, through a stand-in for the model."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.metaestimators import available_if

from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.params.declaration import suggest
from stagewise.params.scorers import DESCRIBED, name_scorer


class Echo(BaseEstimator):
    """Stands in for a model. It is given its predictions as `X`."""

    def predict(self, X: Array) -> Array:
        return X


class ClassEcho(ClassifierMixin, Echo):
    """Stands in for a classifier that gives nothing but one of its `classes` for each row."""

    def __init__(self, classes: Array) -> None:
        self.classes_ = classes


class ScoredClassifier(ClassEcho):
    """Stands in for a classifier. It is given its raw scores, (n_outputs, n_rows), as `X`."""

    def __init__(self, classes: Array, loss: BaseLoss, choose: Callable[[Array], Array]) -> None:
        self.classes_, self.loss, self.choose = classes, loss, choose

    def predict(self, X: Array) -> Array:
        return self.choose(X)

    def decision_function(self, X: Array) -> Array:
        return X[0].copy() if len(X) == 1 else X.T.copy()

    @available_if(lambda self: self.loss.has_probabilities)
    def predict_proba(self, X: Array) -> Array:
        return self.loss.probabilities(X)


def call_scorer(
    scorer: Any, stand_in: Echo, predictions: Array, y: Array, weights: Array | None
) -> float:
    """Return what a `scorer`, or the one of that name, makes of some rows."""
    if isinstance(scorer, str):
        from sklearn.metrics import get_scorer  # It is slow to load.

        scorer = get_scorer(scorer)
    options = {} if weights is None else {"sample_weight": weights}
    return float(scorer(stand_in, predictions, y, **options))


def require_name(parameter: str, scorer: Any, own_names: Iterable[str]) -> None:
    """Refuse text that names no scorer. Some have their `own_names` here."""
    if not isinstance(scorer, str) or scorer in (names := [*own_names]):
        return
    if scorer.startswith(DESCRIBED):
        raise ValueError(
            f"This model was fitted with {parameter}={scorer}, which its file cannot hold. "
            f"Set {parameter} again."
        )
    from sklearn.metrics import get_scorer_names

    if scorer not in (names := [*names, *get_scorer_names()]):
        hint = suggest({"auc": "roc_auc"}.get(scorer.lower(), scorer), names)
        raise ValueError(
            f"{parameter}={scorer!r} is not one of sklearn.metrics.get_scorer_names().{hint}"
        )


def ignoring_undefined() -> Any:
    """Return a context in which a scorer may meet a class that is never predicted, or absent."""
    from sklearn.exceptions import UndefinedMetricWarning

    return warnings.catch_warnings(action="ignore", category=UndefinedMetricWarning)


def refusal(parameter: str, scorer: Any, error: Exception) -> ValueError:
    """Return the error for a `scorer` that raised an `error`."""
    subject = f"{parameter}={name_scorer(scorer)!r}"
    if isinstance(error, TypeError) and "sample_weight" in str(error):
        return ValueError(f"The rows have weights, but {subject} takes no sample_weight.")
    if isinstance(error, AttributeError) and "predict_proba" in str(error):
        return ValueError(f"{subject} needs probabilities, which this model does not give.")
    if isinstance(error, ValueError) and "multi_class must" in str(error):
        return ValueError(f'{subject} needs two classes. For more, use "roc_auc_ovr".')
    return ValueError(f"{subject} cannot score this model: {error}")


def spell_classes(scorer: Any, classes: Array) -> Array:
    """Return the labels that a `scorer` sees. A name gets positions, so the second is positive."""
    return np.arange(len(classes)) if isinstance(scorer, str) else classes
