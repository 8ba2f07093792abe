"""The rows that calibrate a model."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stagewise.data.weights import cap_weights
from stagewise.dataset import Dataset, sample_rows
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key
from stagewise.model.calibration import LEAST_WEIGHT
from stagewise.model.fitted import FittedModel

_MOST_ROWS = 2**15
"""Enough to put a 90% coverage within a fifth of a point."""
_MOST_WEIGHT_SHARE = 0.01
"""A heavier row would put the bounds wherever its own error happened to fall."""


@dataclass(frozen=True)
class HeldOutRows:
    """Examples, with raw scores from trees that did not train on them."""

    dataset: Dataset
    scores: Array

    @classmethod
    def from_scores(cls, dataset: Dataset, scores: Array) -> Self:
        """Take enough of some rows that are already scored."""
        kept = _choose(len(dataset))
        return cls(dataset.take(kept), scores[:, kept])

    @classmethod
    def from_fit(
        cls,
        model: FittedModel,
        dataset: Dataset,
        validation: Dataset | None,
        n_threads: int,
    ) -> Self | None:
        """Take the rows that folds held out, or else those of the validation set, if any."""
        if model.out_of_fold is not None:
            _, rows, scores = model.out_of_fold
            places = dataset.find(rows[kept := _choose(len(rows))])
            return cls(dataset.take(places), scores[:, kept])
        if validation is None:
            return None
        some = validation.take(_choose(len(validation)))
        inputs = some.read(model.schema), some.offsets, model.best_round
        return cls(some, model.predictor.scores(*inputs, n_threads))

    @property
    def weights(self) -> Array | None:
        """The rows' weights as shares of the largest, unless all are equal."""
        given = self.dataset.given_weights
        if given is None or given.min() == given.max():
            return None
        capped = cap_weights(given, _MOST_WEIGHT_SHARE)
        return np.maximum(capped / capped.max(), LEAST_WEIGHT)


def _choose(n_rows: int) -> Array:
    return sample_rows(n_rows, _MOST_ROWS, derive_key("calibration"))
