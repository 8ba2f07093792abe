"""All that a fit leaves behind."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stagewise.data.schema import Schema
from stagewise.jit import Array
from stagewise.model.forest import Forest
from stagewise.model.prediction import Predictor


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A fitted model, as plain data."""

    schema: Schema
    forest: Forest
    settings: dict[str, Any]
    """The loss's name, and the values that the parameters came to."""
    classes: Array | None
    target_name: str | None
    needs_offset: bool
    train_loss: Array

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.forest)

    def gain_shares(self, n_rounds: int) -> Array:
        """Return each of the user's columns' share of the gain, or zeros if there is none."""
        gains = np.bincount(self.schema.input_columns(), self.forest.gains(n_rounds))
        return gains / (gains.sum() or 1.0)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "predictor"}
