"""The rows that each member trains on and is judged on, as inputs that leak nothing between them.

All members share one schema, so that their trees add up to one model. What that schema learnt
from the target is learnt again for each fold, from the fold's training rows alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from stagewise.data.derived import Derived
from stagewise.data.schema import Schema
from stagewise.data.statistics import Evidence, choose_outputs, fit_statistics
from stagewise.data.table import Table
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key
from stagewise.losses import BaseLoss
from stagewise.training.examples import Examples, HeldOut, TrainingData
from stagewise.training.folds import Fold, Holdout

BUCKETS_SEEN = 56

Learner = Callable[[Array, Evidence], Sequence[Array]]
"""Given some rows of the source and their evidence, returns inputs for all of its rows."""


Judging = Fold | Holdout | Examples
"""A member's fold, or the validation set."""


class Trial(NamedTuple):
    """One fold's rows, ready to boost."""

    data: TrainingData
    held_out: HeldOut | None
    seed: int


@dataclass(frozen=True)
class Inputs:
    """A schema, its inputs for every row of the source, and the ways to relearn some of them."""

    examples: Examples
    loss: BaseLoss
    evidence: Evidence
    """Of all the examples, before any tree."""
    schema: Schema
    table: Table
    learners: tuple[tuple[Sequence[int], Learner], ...]

    def extended(self, additions: Sequence[tuple[Derived, Learner | None]]) -> Self:
        """Return these inputs and some derived ones."""
        first, learners = self.table.n_columns, list(self.learners)
        for derived, learner in additions:
            if learner is not None:
                learners.append((range(first, first + derived.n_inputs), learner))
            first += derived.n_inputs
        derived_inputs = (*self.schema.derived, *(derived for derived, _ in additions))
        schema = replace(self.schema, derived=derived_inputs)
        read = schema.reader(self.examples.source)
        more = [values for derived, _ in additions for values in derived.inputs(read)]
        table = self.table.with_columns(dict(enumerate(more, self.table.n_columns)))
        return replace(self, schema=schema, table=table, learners=tuple(learners))

    def trial(self, judge: Judging | None, seed: int, number: int) -> Trial:
        """Prepare a fold, or else all the examples beside any validation set."""
        seed = derive_key(seed, "trial", number)
        train = self.examples.take(judge.train) if isinstance(judge, Fold) else self.examples
        intercept = self.loss.intercept(train.known)
        evidence = train.evidence(self.loss, intercept, seed)
        relearnt = {
            place: values
            for places, learn in self.learners
            for place, values in zip(places, learn(train.source_rows, evidence), strict=True)
        }
        table, held_out = self.table.with_columns(relearnt), None
        if isinstance(judge, Fold):
            test = self.examples.take(judge.test)
            held_out = HeldOut(test, table.select(test.rows))
        elif isinstance(judge, Examples):
            held_out = HeldOut(judge, judge.read(self.schema))
        data = TrainingData(train, self.schema, table.select(train.rows), intercept)
        return Trial(data, held_out, seed)


def plain_inputs(data: TrainingData, loss: BaseLoss, seed: int) -> Inputs:
    """Return the inputs that the user's own columns give."""
    examples, schema, learners = data.examples, data.schema, []
    evidence, owners = examples.evidence(loss, data.intercept, seed), schema.input_columns()
    read = schema.reader(examples.source)
    for position, column in schema.special.items():
        if column.tables is not None:
            codes, counts = read(position).astype(np.intp), column.tables[0]
            outputs = choose_outputs(codes[examples.source_rows], len(counts), evidence)
            learner = LevelLearner(codes, counts, outputs)
            learners.append((np.flatnonzero(owners == position).tolist(), learner))
    return Inputs(examples, loss, evidence, schema, schema.read(examples.source), tuple(learners))


@dataclass(frozen=True)
class LevelLearner:
    """Learns target statistics, given each row's code and each level's count."""

    codes: Array
    counts: Array
    outputs: list[int]

    def __call__(self, rows: Array, evidence: Evidence) -> list[Array]:
        """Return each row's count and statistics, from these rows' targets and never its own."""
        codes, counts, outputs = self.codes, self.counts, self.outputs
        tables, seen = fit_statistics(codes[rows], len(counts), outputs, evidence, BUCKETS_SEEN)
        inputs = tables.take(codes, axis=1)
        inputs[:, rows] = seen
        return with_counts(counts, codes, inputs)


def with_counts(counts: Array, codes: Array, inputs: Array) -> list[Array]:
    """Return a fold's inputs with the counts of the whole table in place of its own."""
    return [counts[codes] - 1, *inputs[1:]]  # A new row will not have been counted either.
