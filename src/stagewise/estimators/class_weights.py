"""Weighs rows by their class."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stagewise.context import Target
from stagewise.data.source import listed
from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.params.declaration import Kind, number, suggest

CLASS_WEIGHTS = Kind(
    "a dict from classes to numbers > 0",
    lambda value: (
        isinstance(value, Mapping) and all(map(number(allow_zero=False).accepts, value.values()))
    ),
)


def weigh_classes(
    class_weight: Any, target: Target, dataset: Dataset, validation: Dataset | None
) -> tuple[Dataset, Dataset | None]:
    """Return both sets, with each row's weight multiplied by its class's."""
    factors = find_class_weights(class_weight, target, dataset)

    def weigh(part: Dataset) -> Dataset:
        given = 1.0 if part.given_weights is None else part.given_weights
        return replace(part, given_weights=factors[part.targets] * given)

    return dataset.map_labels(weigh), validation and validation.map_labels(weigh)


def find_class_weights(class_weight: Any, target: Target, dataset: Dataset) -> Array:
    """Return the weight of each class of a training `dataset`."""
    if target.n_targets or target.classes is None:
        raise ValueError(
            "class_weight needs one class a row, but y has several labels. Use sample_weight."
        )
    if isinstance(class_weight, Mapping):
        return _look_up(class_weight, target.classes.tolist())
    totals = dataset.labels.class_weights(len(target.classes))
    return totals.mean() / np.where(totals > 0, totals, np.inf)  # New rows may lack a class.


def _look_up(weights: Mapping[Any, float], classes: list[Any]) -> Array:
    # As in scikit-learn, spare entries are fine once every class has one: a fold may lack a class.
    known = set(classes)
    unknown = [label for label in weights if label not in known]
    if unknown and not known <= weights.keys():
        hint = suggest(unknown[0], map(str, classes))
        raise ValueError(
            f"class_weight names {unknown[0]!r}, but the classes are {listed(classes)}.{hint}"
        )
    return np.array([weights.get(label, 1.0) for label in classes], np.float64)
