"""Another library's model, in the terms that the readers of both formats share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stagewise.data.values import Level
from stagewise.jit import Array


class UnsupportedError(ValueError):
    """A sound model that stagewise cannot represent. The message names what it has."""


@dataclass(frozen=True)
class ForeignTree:
    """A tree whose nodes are in any order after the root. Each array has one entry a node."""

    left: Array
    """The left child, or -1 in a leaf."""
    right: Array
    column: Array
    bound: Array
    """In float64, `x < bound` goes left. If it is NaN, every number does."""
    missing_left: Array
    value: Array
    """With a second axis if the tree serves all outputs. Only the leaves' are read."""
    gain: Array
    rows: Array
    """Zeros, if the file does not count them."""
    weight: Array
    """What the library's own SHAP values divide a split's rows by."""
    sets: dict[int, Array] = field(default_factory=dict)
    """For the splits of categories, in place of a bound: the codes that go left."""


class Objective(NamedTuple):
    """What a model predicts."""

    task: str
    loss: str
    """Ours, or with a `link` the other library's name for one that we lack."""
    options: dict[str, Any] = {}  # noqa: RUF012 - it is never changed
    link: str | None = None
    is_multiclass: bool = False
    """Whether its outputs are classes, and not labels or targets."""


@dataclass(frozen=True)
class ForeignModel:
    """A model's trees in the order of its rounds, within which they cycle through the outputs."""

    library: str
    objective_name: str
    objective: Objective
    n_columns: int
    names: list[str] | None
    intercept: Array
    trees: list[ForeignTree]
    trees_per_round: int
    code_ranges: Callable[[Array], tuple[Array, Array]]
    """Gives the least number that is read as each of some codes, and the least that is too high."""
    codes: dict[int, Array]
    """For each categorical column, any codes that it is known to have had in training."""
    levels: dict[int, list[Level]] = field(default_factory=dict)
    """For the columns that had names for their codes: those, in the order of the codes."""
    unread: set[int] = field(default_factory=set)
    """Columns that no tree splits, and that may hold anything."""
    zero_is_missing: set[int] = field(default_factory=set)
    best_round: int | None = None


def as_integers(values: Any) -> Array:
    """Return a list of whole numbers or booleans as int64, or raise a ValueError."""
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "bi"):
        raise ValueError("a list of whole numbers holds something else")
    return array.astype(np.int64)
