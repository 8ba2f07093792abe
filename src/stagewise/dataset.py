"""Labelled rows whose targets are in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from stagewise.data.partitioned import PartitionedSource
from stagewise.data.schema import Schema
from stagewise.data.source import Source
from stagewise.data.table import Table
from stagewise.data.weights import Scale, Weights
from stagewise.jit import Array
from stagewise.jit.hashing import random_fractions
from stagewise.losses import BaseLoss
from stagewise.losses.labels import PartitionedLabels
from stagewise.model.predict.predictor import starting_scores
from stagewise.threads import blocks

_DRAWS_AT_ONCE = 2**20
_FEW_ROWS = 0.08
"""Below this share of a table, rows are copied out rather than read with all the others."""


@dataclass(frozen=True)
class Dataset:
    """Some of a source's rows, each with a checked target and a positive weight."""

    source: Source
    rows: Array | None
    """Their places in the source, where they are not all of it."""
    targets: Array
    given_weights: Array | None
    offsets: Array | None
    """Of shape `(outputs, rows)`."""
    units: Array | None = None
    """An int64 for each row. Rows share one if they are in one group, or copies of each other."""
    first: int = 0
    whole_scale: Scale | None = None
    """Where they are one part of more: the first one's position, and the scale of all weights."""

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def scale(self) -> Scale:
        return self.whole_scale or Scale.of(self.given_weights, len(self))

    @cached_property
    def weights(self) -> Weights:
        return self.scale.apply(self.given_weights)

    @property
    def total_weight(self) -> float:
        return self.scale.given_total

    @property
    def scaled_total(self) -> float:
        """The sum of the weights that the rows train with."""
        return self.known.total_weight

    @cached_property
    def known(self) -> PartitionedLabels:
        return PartitionedLabels.of(self.targets, self.weights.values, self.offsets)

    @property
    def has_offsets(self) -> bool:
        return self.offsets is not None

    @property
    def has_units(self) -> bool:
        return self.units is not None

    @property
    def source_rows(self) -> Array:
        return np.arange(len(self)) if self.rows is None else self.rows

    @property
    def unit_keys(self) -> Array:
        """`units`, or else each row's position among all the examples."""
        return np.arange(self.first, self.first + len(self)) if self.units is None else self.units

    def locate(self, positions: Array) -> Array:
        """Return the rows of the source that some examples are."""
        return positions if self.rows is None else self.rows[positions]

    def find(self, rows: Array) -> Array:
        """Return the positions of the examples that some rows of the source are."""
        return rows if self.rows is None else np.searchsorted(self.rows, rows)

    def take(self, positions: Array | slice) -> Self:
        """Return some of these examples."""
        numbers = np.r_[positions] if isinstance(positions, slice) else positions
        return replace(
            self,
            rows=self.locate(numbers),
            targets=self.targets[positions],
            given_weights=None if self.given_weights is None else self.given_weights[positions],
            offsets=None if self.offsets is None else self.offsets.take(numbers, axis=1),
            units=None if self.units is None else self.units[positions],
        )

    def starting_scores(self, intercept: Array) -> Array:
        """Return the scores before any tree, in the shape `(n_outputs, n_rows)`."""
        return starting_scores(intercept, len(self), self.offsets)

    def sample(self, loss: BaseLoss, most: int) -> Array:
        """Return the positions of about so many examples, keeping the loss's units whole."""
        units = loss.groups(self.targets)
        if units is None:
            return sample_rows(len(self), most, 0)
        draws = random_fractions(0, units.max() + 1)[units]
        return np.flatnonzero((draws * len(self) < most) | (draws == draws.min()))

    def read(self, schema: Schema) -> Table:
        """Return the inputs that a model with this schema predicts from, in memory."""
        if isinstance(self.source, PartitionedSource) or len(self) < _FEW_ROWS * self.source.n_rows:
            return schema.read(self.source.part(self.source_rows))
        return schema.read(self.source).select(self.rows)


@dataclass(frozen=True)
class TrainingData:
    """Examples, as the inputs of a model that is about to be fitted to them."""

    dataset: Dataset
    schema: Schema
    table: Table
    intercept: Array

    def take(self, positions: Array) -> Self:
        """Return some of the rows, with what was learnt from them all."""
        return replace(
            self, dataset=self.dataset.take(positions), table=self.table.select(positions)
        )


class HeldOut(NamedTuple):
    """Examples that are scored after each round, but not trained on."""

    dataset: Dataset
    table: Table


def join_datasets(parts: Sequence[Dataset], source: Source) -> Dataset:
    """Return some examples end to end, as all the rows of a `source`."""

    def join(name: str, axis: int = 0) -> Any:
        arrays = [getattr(part, name) for part in parts]
        return None if arrays[0] is None else np.concatenate(arrays, axis)

    vectors = join("targets"), join("given_weights"), join("offsets", 1), join("units")
    return Dataset(source, None, *vectors)


def sample_rows(n_rows: int, most: int, key: int) -> Array:
    """Return all of so many rows, or about `most` of them at random, in order."""

    def draw(rows: slice) -> Array:
        fractions = random_fractions(key, rows.stop - rows.start, rows.start)
        return rows.start + np.flatnonzero(fractions * n_rows < most)

    return np.concatenate(list(map(draw, blocks(n_rows, _DRAWS_AT_ONCE))))
