"""Trials for a table that is not in memory.

The recipe's choices are made on a sample. Its members then train on all the rows, and are judged on
held-out rows that are few enough to keep in memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple, Self

import numpy as np

from stagewise.data.derived import Lookup, Read
from stagewise.data.parted import Chosen, pick
from stagewise.data.schema import Schema
from stagewise.data.statistics import PooledEvidence
from stagewise.data.table import Table
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key
from stagewise.losses import BaseLoss
from stagewise.parts import Parts
from stagewise.recipe.trials import (
    BUCKETS_SEEN,
    Inputs,
    Judging,
    LevelLearner,
    Trial,
    with_counts,
)
from stagewise.training.examples import Examples, HeldOut, TrainingData
from stagewise.training.folds import Fold, Holdout
from stagewise.training.parted import AnyExamples, PartedData, PartedExamples, in_parts

SAMPLE_ROWS = 60_000

Coding = Callable[[Read], Array]
"""Gives each row's entry in some tables of statistics."""


class PartedTrial(NamedTuple):
    """What a `Trial` is, for a table that is not in memory."""

    data: PartedData
    held_out: HeldOut | None
    seed: int
    seen: list[Parts[list[Array]]]
    """The training rows' inputs from each set of statistics."""


class _Relearnt(NamedTuple):
    """Target statistics, which each fold learns again."""

    places: Sequence[int]
    coding: Coding
    counts: Array
    outputs: list[int]


@dataclass(frozen=True)
class PartedInputs:
    """What `Inputs` is, for a table that is not in memory."""

    examples: AnyExamples
    loss: BaseLoss
    evidence: PooledEvidence
    schema: Schema
    relearnt: tuple[_Relearnt, ...]
    tests: dict[bytes, Examples] = field(default_factory=dict)
    """The held-out rows that are in memory already, by their positions."""

    @classmethod
    def plain(cls, data: PartedData, loss: BaseLoss, seed: int) -> Self:
        """Return the inputs that the user's own columns give."""
        parted, schema, owners = in_parts(data.examples), data.schema, data.schema.input_columns()
        counts = {at: own.tables[0] for at, own in schema.special.items() if own.tables is not None}
        evidence = parted.evidence(loss, data.intercept, seed)
        codings, relearnt = [partial(_code_column, at) for at in counts], []
        each = zip(counts, codings, _encode(parted, schema, codings), strict=True)
        for position, coding, codes in each:
            outputs = evidence.choose_outputs(codes, len(counts[position]))
            places = np.flatnonzero(owners == position).tolist()
            relearnt.append(_Relearnt(places, coding, counts[position], outputs))
        return cls(data.examples, loss, evidence, schema, tuple(relearnt))

    def sample(self, trial: PartedTrial) -> tuple[Inputs, Trial]:
        """Return some of a trial's training rows in memory, as inputs and as a trial."""
        whole, seed = trial.data, trial.seed
        positions = whole.examples.sample(self.loss, SAMPLE_ROWS)
        parted = in_parts(whole.examples)
        examples, places = parted.take(positions), [own.places for own in self.relearnt]
        seen = (np.hstack(pick(own, parted.starts, positions, _take)) for own in trial.seen)
        table = _read(self.schema, places, Chosen(examples.source, None), *map(list, seen))
        evidence = examples.evidence(self.loss, whole.intercept, seed)
        data = TrainingData(examples, self.schema, table, whole.intercept)
        inputs = Inputs(examples, self.loss, evidence, self.schema, table, ())
        return inputs, Trial(data, trial.held_out, seed)

    def extended_like(self, sample: Inputs) -> Self:
        """Add the inputs that were derived on a sample, with lookups learnt from all the rows."""
        derived, relearnt = list(sample.schema.derived), list(self.relearnt)
        lookups = {at: own for at, own in enumerate(derived) if isinstance(own, Lookup)}
        learners = [entry for entry in sample.learners if isinstance(entry[1], LevelLearner)]
        parted = in_parts(self.examples)
        keys = _find_keys(parted, self.schema, list(lookups.values()))
        codings = list(map(partial(partial, _code_keys), lookups.values(), keys))
        each = zip(lookups, keys, codings, _encode(parted, self.schema, codings), strict=True)
        for (at, known, coding, codes), (places, learner) in zip(each, learners, strict=True):
            assert isinstance(learner, LevelLearner)
            tables = self.evidence.fit(codes, len(known) + 1, learner.outputs).tables
            derived[at] = replace(lookups[at], keys=known, tables=tables)
            relearnt.append(_Relearnt(places, coding, tables[0], learner.outputs))
        schema = replace(self.schema, derived=tuple(derived))
        return replace(self, schema=schema, relearnt=tuple(relearnt))

    def trial(self, judge: Judging | None, seed: int, number: int) -> PartedTrial:
        """Prepare a fold, or else all the examples beside any validation set."""
        seed, schema, relearnt = derive_key(seed, "trial", number), self.schema, self.relearnt
        train = self._keep_for_training(judge)
        parted, intercept = in_parts(train), self.loss.intercept(train.known)
        evidence = parted.evidence(self.loss, intercept, seed)
        all_codes = _encode(parted, schema, [own.coding for own in relearnt])
        fitted, inputs = [], []
        for own, codes in zip(relearnt, all_codes, strict=True):
            tables, seen = evidence.fit(codes, len(own.counts), own.outputs, BUCKETS_SEEN)
            fitted.append(tables)
            inputs.append(codes.then(partial(with_counts, own.counts), seen))
        places = [own.places for own in relearnt]
        table = parted.as_table(schema, parted.chosen.then(partial(_read, schema, places), *inputs))
        held_out = None
        if isinstance(judge, Examples):
            held_out = HeldOut(judge, judge.read(schema))
        elif judge is not None:
            if (key := judge.test.tobytes()) not in self.tests:
                self.tests[key] = in_parts(self.examples).take(judge.test)
            test = self.tests[key]
            read, unseen = schema.reader(test.source), []
            for own, tables in zip(relearnt, fitted, strict=True):
                entries = own.coding(read)
                unseen.append(with_counts(own.counts, entries, tables[:, entries]))
            held_out = HeldOut(test, _read(schema, places, Chosen(test.source, None), *unseen))
        return PartedTrial(PartedData(train, schema, table, intercept), held_out, seed, inputs)

    def _keep_for_training(self, judge: Judging | None) -> AnyExamples:
        if isinstance(judge, Holdout):
            return in_parts(self.examples).without(judge.test)
        return self.examples.take(judge.train) if isinstance(judge, Fold) else self.examples


def _take(inputs: list[Array], rows: Array) -> Array:
    return np.array([own[rows] for own in inputs])


def _code_column(position: int, read: Read) -> Array:
    return read(position).astype(np.intp)


def _code_keys(lookup: Lookup, known: Array, read: Read) -> Array:
    return replace(lookup, keys=known).find_entries(read)


def _encode(
    examples: PartedExamples, schema: Schema, codings: Sequence[Coding]
) -> list[Parts[Array]]:
    """Return the examples' codes by each coding, from one pass over the table."""

    def encode(part: Chosen) -> list[Array]:
        read = schema.reader(part.source)
        found = (part.narrow(coding(read)) for coding in codings)
        return [codes.astype(np.min_scalar_type(codes.max())) for codes in found]

    if not codings:
        return []
    all_codes = examples.chosen.then(encode).kept()
    return [all_codes.then(itemgetter(at)) for at in range(len(codings))]


def _find_keys(examples: PartedExamples, schema: Schema, lookups: list[Lookup]) -> list[Array]:
    """Return the keys that the examples have, for each lookup."""

    def find(part: Chosen) -> list[Array]:
        read = schema.reader(part.source)
        found = (np.unique(part.narrow(own.read_keys(read))) for own in lookups)
        return [keys[~np.isnan(keys)] for keys in found]

    def merge(first: list[Array], second: list[Array]) -> list[Array]:
        return list(map(np.union1d, first, second))

    return examples.chosen.then(find).reduce(merge) if lookups else []


def _read(schema: Schema, places: list[Sequence[int]], part: Chosen, *inputs: list[Array]) -> Table:
    relearnt = {
        place: part.spread(values)
        for own in zip(places, inputs, strict=True)
        for place, values in zip(*own, strict=True)
    }
    return schema.read(part.source).with_columns(relearnt).select(part.rows)
