"""Examples in parts: on a cluster, in a file that is read by the batch, or in memory as one."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import NamedTuple, Self, TypeGuard

import numpy as np

from stagewise.data.parted import (
    Chosen,
    PartedSource,
    PartedTable,
    join_sources,
    list_rows,
    outline_of,
    pick,
    share_rows,
)
from stagewise.data.schema import Schema
from stagewise.data.source import Source
from stagewise.data.table import Table
from stagewise.data.weights import Scale, Weights
from stagewise.jit import Array
from stagewise.jit.sums import enter, total
from stagewise.losses import BaseLoss
from stagewise.losses.known import Known, KnownRows
from stagewise.parts import Parts, in_memory
from stagewise.training.examples import Examples, HeldOut, TrainingData, join_examples, sample_rows


@dataclass(frozen=True)
class PartedExamples:
    """The parts that have any examples. A part's own source may be a mere outline."""

    source: Source
    """The whole table."""
    sources: Parts[Source]
    origins: Array
    """Each part's first row in the whole table."""
    parts: Parts[Examples]
    starts: Array
    """Each part's first position among the examples, and then their number."""
    scale: Scale
    has_offsets: bool
    has_units: bool

    @classmethod
    def pool(
        cls, source: PartedSource, parts: Parts[Examples], numbers: Sequence[int] | None = None
    ) -> Self:
        """Put together the examples of a source's parts, or of those with these numbers."""
        found = parts.then(
            lambda part: (Scale.of(part.given_weights, len(part)), part.has_offsets, part.has_units)
        )
        scales, has_offsets, has_units = zip(*found.gather(), strict=True)
        filled = [at for at, own in enumerate(scales) if own.count]
        starts, scale = (
            np.cumsum([0, *(scales[at].count for at in filled)]),
            reduce(operator.add, scales),
        )
        placed = parts.only(filled).then(
            lambda own, first: replace(own, first=first, whole_scale=scale), starts[:-1].tolist()
        )
        kept = filled if numbers is None else [numbers[at] for at in filled]
        sources, origins = source.parts.only(kept), source.starts[kept]
        return cls(source, sources, origins, placed, starts, scale, has_offsets[0], has_units[0])

    def __len__(self) -> int:
        return self.scale.count

    @cached_property
    def weights(self) -> Weights:
        return self.scale.apply(None if self.scale.ledger is None else np.empty(0))

    @property
    def total_weight(self) -> float:
        return self.scale.given_total

    @cached_property
    def scaled_total(self) -> float:
        """The sum of the weights that the rows train with."""
        if self.weights.are_counts:
            return float(self.weights.total)
        return total(self._weights.then(enter).reduce(np.add))

    @property
    def known(self) -> KnownRows:
        parts = self.parts.then(lambda own: Known(own.targets, own.weights.values, own.offsets))
        is_weighted = self.weights.values is not None
        return KnownRows(parts, len(self), self.scaled_total, is_weighted, self.has_offsets)

    @property
    def chosen(self) -> Parts[Chosen]:
        return self.sources.then(
            lambda source, own: Chosen(source, own.rows, own.units), self.parts
        )

    def as_table(self, schema: Schema, inputs: Parts[Table]) -> PartedTable:
        """Return each part's inputs as one table."""
        return PartedTable(inputs, self.starts, self._weights, schema.n_inputs, schema.level_counts)

    def changed(self, step: Callable[..., Examples], *others: Sequence[object]) -> Self:
        """Return the examples that a step makes of each part."""
        assert isinstance(self.source, PartedSource)
        numbers = np.searchsorted(self.source.starts, self.origins).tolist()
        return self.pool(self.source, self.parts.then(step, *others), numbers)

    def without(self, positions: Array) -> Self:
        """Return all but some of these examples."""

        def drop(own: Examples, dropped: Array) -> Examples:
            return own.take(np.delete(np.arange(len(own)), dropped))

        return self.changed(drop, share_rows(self.starts, positions))

    def take(self, positions: Array) -> Examples:
        """Bring some examples, in ascending order, into memory with a source of their own."""

        def read(both: tuple[Source, Examples], places: Array) -> tuple[Source, Examples]:
            own = both[1].take(places)
            return both[0].part(own.source_rows), own

        paired = self.sources.then(lambda *both: both, self.parts)
        sources, parts = zip(*pick(paired, self.starts, positions, read), strict=True)
        return join_examples(parts, join_sources(sources))

    def sample(self, loss: BaseLoss, most: int) -> Array:
        """Return the positions of about so many examples."""
        return sample_rows(len(self), most, 0)

    def locate(self, positions: Array) -> Array:
        """Return the rows of the source that some ascending examples are."""
        shares = share_rows(self.starts, positions)
        found = self.parts.then(Examples.locate, shares).gather()
        return np.concatenate(list(map(np.add, found, self.origins)))

    def find(self, rows: Array) -> Array:
        """Return the positions of the examples that some ascending rows of the source are."""
        shares = share_rows(np.append(self.origins, self.source.n_rows), rows)
        found = self.parts.then(Examples.find, shares).gather()
        return np.concatenate(list(map(np.add, found, self.starts)))

    @property
    def _weights(self) -> Parts[Array | None]:
        return self.parts.then(lambda own: own.weights.values)


AnyExamples = Examples | PartedExamples
"""On this machine, or on a cluster."""


@dataclass(frozen=True)
class PartedData:
    """What `TrainingData` is, for a table that is not in memory."""

    examples: AnyExamples
    schema: Schema
    table: PartedTable
    intercept: Array


class PartedHeldOut(NamedTuple):
    """What `HeldOut` is, for a table that is not in memory."""

    examples: AnyExamples
    table: PartedTable


AnyData = TrainingData | PartedData
AnyHeldOut = HeldOut | PartedHeldOut


def with_source(
    examples: AnyExamples, source: Source, step: Callable[[Source], Source]
) -> AnyExamples:
    """Return the same examples of another `source`, which `step` makes of each part of theirs."""
    if isinstance(examples, Examples):
        return replace(examples, source=source)
    return replace(examples, source=source, sources=examples.sources.then(step))


def is_in_memory(examples: AnyExamples) -> TypeGuard[Examples]:
    """Say whether the table is in memory, and not only the targets."""
    return not isinstance(examples.source, PartedSource)


def in_memory_sample(examples: AnyExamples, loss: BaseLoss, most: int) -> Examples:
    """Return all of some examples, or about `most` of them, with their rows in memory."""
    positions = examples.sample(loss, most)
    if not is_in_memory(examples):
        return in_parts(examples).take(positions)
    return examples if len(positions) == len(examples) else examples.take(positions)


def bring_into_memory(examples: AnyExamples, loss: BaseLoss, most: int) -> Examples:
    """Return examples whose rows are in memory as they are, and of others about `most`."""
    return examples if is_in_memory(examples) else in_memory_sample(examples, loss, most)


def in_parts(examples: AnyExamples) -> PartedExamples:
    """Return examples in the parts that their source has, which needs its rows to be ascending."""
    if isinstance(examples, PartedExamples):
        return examples
    source = examples.source
    if not isinstance(source, PartedSource):
        sources, starts = in_memory(source), np.array([0, len(examples)])
        rest = in_memory(examples), starts, examples.scale, examples.has_offsets, examples.has_units
        return PartedExamples(source, sources, starts[:1], *rest)
    starts = (
        source.starts if examples.rows is None else np.searchsorted(examples.rows, source.starts)
    )
    parts = in_memory(*list_rows(starts)).then(partial(_cut, examples), list_rows(source.starts))
    return PartedExamples.pool(source, parts)


def _cut(examples: Examples, positions: slice, rows: slice) -> Examples:
    own, source = examples.take(positions), outline_of(examples.source, rows.stop - rows.start)
    is_whole = len(own) == source.n_rows
    return replace(own, source=source, rows=None if is_whole else own.source_rows - rows.start)
