"""Labelled rows, and what must be learnt from them before the first tree."""

from collections.abc import Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from stagewise.data.schema import Schema, fit_schema
from stagewise.data.source import Source
from stagewise.data.statistics import Evidence
from stagewise.data.table import Table
from stagewise.data.weights import Weights, scale_weights
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key, random_fractions
from stagewise.losses import BaseLoss
from stagewise.model.prediction import starting_scores


@dataclass(frozen=True)
class Examples:
    """Some of a source's rows, each with a checked target and a positive weight."""

    source: Source
    rows: Array | None
    """Their places in the source, where they are not all of it."""
    targets: Array
    given_weights: Array | None
    offsets: Array | None
    """Of shape `(outputs, rows)`."""

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def weights(self) -> Weights:
        return scale_weights(self.given_weights, len(self))

    @property
    def total_weight(self) -> float:
        return len(self) if self.given_weights is None else float(self.given_weights.sum())

    @property
    def source_rows(self) -> Array:
        return np.arange(len(self)) if self.rows is None else self.rows

    def take(self, positions: Array) -> Self:
        """Return some of these examples."""
        return replace(
            self,
            rows=positions if self.rows is None else self.rows[positions],
            targets=self.targets[positions],
            given_weights=None if self.given_weights is None else self.given_weights[positions],
            offsets=None if self.offsets is None else self.offsets.take(positions, axis=1),
        )

    def find_intercept(self, loss: BaseLoss) -> Array:
        """Return each output's score before the first tree."""
        return loss.intercept(self.targets, self.weights.values, self.offsets)

    def residuals(self, loss: BaseLoss, scores: Array) -> Array:
        """Return the pseudo-residuals, in the shape of `scores`."""
        return -loss.bind(self.targets, self.weights.values).evaluate(scores)[1]

    def sample(self, loss: BaseLoss, most: int) -> Array:
        """Return the positions of about so many examples, keeping the loss's units whole."""
        units = loss.units(self.targets)
        if units is None:
            return sample_rows(len(self), most, 0)
        draws = random_fractions(0, units.max() + 1)[units]
        return np.flatnonzero((draws * len(self) < most) | (draws == draws.min()))

    def evidence(self, loss: BaseLoss, intercept: Array, seed: int) -> Evidence:
        """Return what these rows say about the target, for the statistics of categories."""

        def find_residuals() -> Array:
            scores = starting_scores(intercept, len(self), self.offsets)
            return self.residuals(loss, scores)

        return Evidence(find_residuals, self.weights.values, derive_key(seed, "levels"))

    def read(self, schema: Schema) -> Table:
        """Return the inputs that a model with this schema predicts from."""
        return schema.read(self.source).select(self.rows)


@dataclass(frozen=True)
class TrainingData:
    """Examples, as the inputs of a model that is about to be fitted to them."""

    examples: Examples
    schema: Schema
    table: Table
    intercept: Array

    def take(self, positions: Array) -> Self:
        """Return some of the rows, with what was learnt from them all."""
        return replace(
            self, examples=self.examples.take(positions), table=self.table.select(positions)
        )


class HeldOut(NamedTuple):
    """Examples that are scored after each round, but not trained on."""

    examples: Examples
    table: Table


def sample_rows(n_rows: int, most: int, key: int) -> Array:
    """Return all of so many rows, or about `most` of them at random, in order."""
    return np.flatnonzero(random_fractions(key, n_rows) * n_rows < most)


def prepare(examples: Examples, loss: BaseLoss, categorical: Set[int], seed: int) -> TrainingData:
    """Learn a schema and an intercept from these examples alone."""
    intercept = examples.find_intercept(loss)
    evidence = examples.evidence(loss, intercept, seed)
    schema, table = fit_schema(examples.source, categorical, examples.rows, evidence)
    return TrainingData(examples, schema, table, intercept)
