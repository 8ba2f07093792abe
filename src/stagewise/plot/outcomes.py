"""Scores labelled rows for the pictures that set predictions against targets."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from sklearn.base import is_classifier, is_regressor

from stagewise.data.source import listed
from stagewise.estimators.arguments import FitArguments
from stagewise.estimators.evaluating import list_predictions, score_rows
from stagewise.evaluation.bands import Outcomes
from stagewise.evaluation.class_metrics import ClassificationRows
from stagewise.evaluation.classification import match_rows
from stagewise.evaluation.curves import Curve
from stagewise.evaluation.regression import read_outcomes, split_outputs
from stagewise.model.fitted import name_outputs
from stagewise.names import shorten


class DrawnClass(NamedTuple):
    """A class or a label, which is set against the rest."""

    name: str
    rows: ClassificationRows
    position: int

    def curve(self) -> Curve:
        """Return its ROC, precision-recall and gains curves."""
        return self.rows.curve_of(self.position)

    def outcomes(self) -> Outcomes:
        """Return whether each row has it, and any probability of that."""
        return self.rows.outcomes(self.position)


def score(model: Any, X: Any, y: Any, options: dict[str, Any]) -> FitArguments:
    """Score the rows. `options` are `sample_weight`, `n_trees`, `offset` and `exposure`."""
    if unknown := options.keys() - {"sample_weight", "n_trees", "offset", "exposure"}:
        raise TypeError(f"A picture takes no argument {listed(sorted(unknown))}.")
    known = {name: value for name, value in options.items() if name != "n_trees"}
    return score_rows(model, FitArguments(X, y, **known), options.get("n_trees"))


def require_labels_or_numbers(model: Any, picture: str) -> None:
    """Refuse a ranker or a survival model."""
    if not (hasattr(model, "evaluate") and (is_classifier(model) or is_regressor(model))):
        raise TypeError(f"{picture} needs a classifier or a regressor, with X and y.")


def read_classes(model: Any, scored: FitArguments, target: Hashable | None) -> list[DrawnClass]:
    """Return the class or label `target`. By default return all, or of two classes the last."""
    matched = [
        match_rows(said, truth, scored.sample_weight, None)[0]
        for said, truth, _ in list_predictions(model, scored)
    ]
    if model._model.n_targets:
        kind, labels = "Label", name_outputs(model._model).names
        places = [(rows, 1) for rows in matched]
    else:
        kind, labels = "Class", model._model.classes.tolist()
        places = [(matched[0], at) for at in range(len(labels))]
    pairs = zip(shorten(labels, 24), places, strict=True)
    drawn = [DrawnClass(f"{kind} {name}", *place) for name, place in pairs]
    if target is None:
        return drawn[-model.forest_.n_outputs :]
    return [drawn[_find(target, labels)]]


def read_numbers(model: Any, scored: FitArguments, target: Hashable | None) -> tuple[str, Outcomes]:
    """Return the name, among several, and outcomes of a regressor's `target`, or of its first."""
    (kind, names), (sample, offsets, exposures) = (
        name_outputs(model._model),
        model._read_sample(scored),
    )
    at = 0 if target is None else _find(target, names)
    outcomes = read_outcomes(*split_outputs(model._loss, sample, offsets)[at], exposures)
    return f"{kind.capitalize()} {shorten(names, 40)[at]}" if names else "", outcomes


def _find(target: Hashable, labels: list[Any]) -> int:
    if target not in labels:
        choice = f"The model scores {listed(labels)}." if labels else "The model has one output."
        raise ValueError(f"target={target!r} cannot be drawn. {choice}")
    return labels.index(target)
