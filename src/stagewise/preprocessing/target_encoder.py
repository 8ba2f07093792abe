"""Ordered target encoding of a dataset's training rows, wherever those rows are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple, Self

import numpy as np

from stagewise.data.columns import Column, IgnoredColumn, TargetEncodedColumn
from stagewise.data.derived import Read
from stagewise.data.joining import join_numbers
from stagewise.data.partitioned import gather_rows, join_sources, list_slices
from stagewise.data.schema import Schema
from stagewise.data.source import Source
from stagewise.data.table import DenseTable, Table
from stagewise.data.target_encoding import (
    Cells,
    TargetEncodings,
    Terms,
    assign_buckets,
    encode_training_rows,
    fit_encodings,
    merge_cells,
)
from stagewise.data.text.column import TextCandidate
from stagewise.data.weights import on_grid
from stagewise.dataset import Dataset, TrainingData, join_datasets
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key
from stagewise.losses import BaseLoss
from stagewise.partitions import Partitions
from stagewise.preprocessing.encoding_plan import plan_statistics
from stagewise.preprocessing.pilot import append_effects
from stagewise.preprocessing.statistics import (
    Category,
    EncodingPlan,
    Residuals,
    Statistic,
    score_baseline,
)
from stagewise.threads import Threads

_FEWEST_ROWS, _ROWS_PER_LEVEL, _MOST_ROWS, _MOST_SCORES = 10_000, 100, 60_000, 2**22
"""The size of the sample on which statistics are chosen."""
_MOST_TEXTS, _MOST_CELLS = 200_000, 2**24
"""The same with free text, whose words' weights are learnt from the sample alone."""

Coding = Callable[[Read], Array]
"""Gives the level of each row of a source, as a position in a category's tables."""


class EncodedPartition(NamedTuple):
    """One partition of the training rows."""

    source: Source
    dataset: Dataset
    table: Table
    """The inputs of its dataset."""
    codes: Sequence[Array] = ()
    """Their levels in each category that is being encoded."""


@dataclass(frozen=True)
class EncodedRows:
    """Training rows whose inputs are being put together. A table in memory is one partition."""

    dataset: Dataset
    schema: Schema
    intercept: Array
    partitions: Partitions[EncodedPartition]

    @classmethod
    def read(cls, dataset: Dataset, schema: Schema, intercept: Array) -> Self:
        """Start from the inputs that a model with this schema predicts from."""

        def read(source: Source, part: Dataset) -> EncodedPartition:
            source = source.read_once()
            return EncodedPartition(source, part, schema.read(source).select(part.rows))

        found = dataset.partitioned()
        partitions = dataset.cache(found.sources.map(read, found.datasets))
        return cls(dataset, schema, intercept, partitions)

    def map(self, step: Callable[..., EncodedPartition], *others: Partitions[object]) -> Self:
        """Apply a `step` to each partition, with its entry in each of the `others`."""
        return replace(self, partitions=self.dataset.cache(self.partitions.map(step, *others)))

    def finish(self) -> TrainingData:
        """Return the rows in the form that a booster takes."""
        table = self.dataset.join_tables(self.schema, self.partitions.map(lambda part: part.table))
        return TrainingData(self.dataset, self.schema, table, self.intercept)

    def sample(self, loss: BaseLoss, most: int, with_source: bool = False) -> EncodedPartition:
        """Return about `most` rows in memory. Their own columns come only `with_source`."""
        positions = self.dataset.sample(loss, most)
        if self.dataset.is_in_memory:
            [part] = self.partitions.gather()
            return part if len(positions) == len(part.dataset) else _take(part, positions)

        def read(part: EncodedPartition, places: Array) -> tuple[EncodedPartition, list[Array]]:
            source, dataset, table, codes = _take(part, places)
            rows = source.take(dataset.source_rows) if with_source else source.without_values()
            columns = [table.column(at, slice(None)) for at in range(table.n_columns)]
            return EncodedPartition(rows, dataset, DenseTable([], []), codes), columns

        found = gather_rows(self.partitions, self.dataset.partitioned().starts, positions, read)
        partitions, columns = zip(*found, strict=True)
        sources = [part.source for part in partitions]
        source = join_sources(sources) if with_source else sources[0].without_values(len(positions))
        joined = list(map(join_numbers, zip(*columns, strict=True)))
        table = DenseTable.of_columns(joined, self.schema.level_counts)
        codes = list(map(np.concatenate, zip(*(part.codes for part in partitions), strict=True)))
        dataset = join_datasets([part.dataset for part in partitions], source)
        return EncodedPartition(source, dataset, table, codes)


def _take(part: EncodedPartition, positions: Array) -> EncodedPartition:
    dataset, table = part.dataset.take(positions), part.table.select(positions)
    return EncodedPartition(part.source, dataset, table, [codes[positions] for codes in part.codes])


class Encoding(NamedTuple):
    """What stands for one category."""

    tables: Array
    """A row of counts, and then one for each of the `statistics`."""
    statistics: list[Statistic]
    measures: tuple[str, ...]

    def to_column(self, column: TargetEncodedColumn) -> Column:
        """Return a `column` with these inputs, or else as ignored if it turned out to be an id."""
        tables, models = self.tables, [one.words for one in self.statistics]
        if not isinstance(column, TextCandidate):
            return replace(column, tables=tables) if models else IgnoredColumn("id")
        if (fallback := column.fallback) and not (any(models) or self.measures):
            return (
                self.to_column(fallback) if isinstance(fallback, TargetEncodedColumn) else fallback
            )
        tables, weights = tables.copy(), np.zeros((len(column.vocabulary), len(tables)))
        for part, model in enumerate(models, 1):
            if model is not None:
                weights[:, part], shifts = model.for_new_rows(column)
                tables[part] += shifts
        return column.to_column(tables, weights, self.measures)


class TargetEncoder(NamedTuple):
    """How one model's training rows are given their target statistics."""

    loss: BaseLoss
    seed: int
    threads: Threads
    window: int = 0
    """As in `encode_training_rows`."""

    def encode(
        self, data: EncodedRows, codings: Sequence[Coding], categories: Sequence[Category]
    ) -> tuple[list[Encoding], EncodedRows]:
        """Return each category's encoding, and the rows with those inputs appended in order.

        The schema is left as it is.
        """
        loss, window, key = self.loss, self.window, derive_key(self.seed, "levels")
        data = data.map(partial(_add_codes, data.schema, codings))
        wanted = max(_FEWEST_ROWS, _ROWS_PER_LEVEL * max(len(one.counts) for one in categories))
        wanted, texts = min(wanted, _MOST_ROWS), [one.text[1] for one in categories if one.text]
        if any(text.is_free_text for text in texts):
            wanted = min(max(_MOST_CELLS // data.schema.n_columns, _MOST_ROWS), _MOST_TEXTS)
        elif texts:  # Words are learnt from levels, so the rare ones count too.
            wanted = _MOST_ROWS
        sample = data.sample(loss, min(wanted, _MOST_SCORES // loss.n_outputs), bool(texts))
        rows = TrainingData(sample.dataset, data.schema, sample.table, data.intercept)
        plan = plan_statistics(rows, sample.codes, categories, loss, self.threads)
        counts = [category.counts for category in categories]
        fitted = _fit(data, plan, categories, loss, key)

        def append(part: EncodedPartition, statistics: list[TargetEncodings]) -> EncodedPartition:
            buckets, columns = assign_buckets(key, part.dataset.unit_keys), []
            for at, (codes, found) in enumerate(zip(part.codes, statistics, strict=True)):
                encoded = encode_training_rows(found, codes, buckets, window)
                if (text := categories[at].read_text(part.source, part.dataset, codes)) is not None:
                    for column, statistic in zip(encoded, plan.statistics[at], strict=True):
                        column += statistic.words.score(text) if statistic.words else 0.0  # noqa: PLW2901
                    encoded += map(text.measure, plan.measures[at])
                columns += [counts[at][codes], *encoded]
            return part._replace(table=part.table.appended(columns), codes=())

        [values] = fitted.map(lambda statistics: [found.values for found in statistics]).gather()
        tables = [np.vstack(pair) for pair in zip(counts, values, strict=True)]
        return list(map(Encoding, tables, plan.statistics, plan.measures)), data.map(append, fitted)


def _add_codes(
    schema: Schema, codings: Sequence[Coding], part: EncodedPartition
) -> EncodedPartition:
    read, rows = schema.reader(part.source), part.dataset.rows
    codes = (coding(read).astype(np.intp, copy=False) for coding in codings)
    return part._replace(codes=[found if rows is None else found[rows] for found in codes])


def _fit(
    data: EncodedRows, plan: EncodingPlan, categories: Sequence[Category], loss: BaseLoss, key: int
) -> Partitions[list[TargetEncodings]]:
    """Return, as one partition, the statistics of all the rows for some `categories`."""
    pilot, total_weight = plan.pilot, data.dataset.scaled_total
    is_separable = loss.is_rowwise or len(data.partitions) == 1
    joint = [None] if is_separable else _read_jointly(data, plan, loss)

    def add_up(part: EncodedPartition, known: dict[int, Residuals] | None) -> list[Cells]:
        dataset, inputs = (part.dataset, append_effects(part.table, pilot.effects, part.codes))
        buckets, cells = assign_buckets(key, dataset.unit_keys), []

        @lru_cache(2)
        def read(baseline: int) -> Residuals:
            if known is not None:
                return known[baseline]
            scores = score_baseline(pilot, baseline, inputs, dataset.offsets)
            return Residuals.of(loss, dataset, scores)

        for codes, one, statistics in zip(part.codes, categories, plan.statistics, strict=True):
            cells.append(Cells(len(one.counts), codes, buckets, []))
            text = one.read_text(part.source, dataset, codes)
            for statistic in statistics:
                terms = statistic.winsorizer.terms(read(statistic.baseline), dataset.weights.values)
                if (slope := statistic.slope) is not None:
                    terms = slope.apply(terms, codes, slope.context.read(inputs, part.codes))
                if statistic.words is not None and text is not None:
                    terms = terms.beyond(statistic.words.score(text))
                totals = np.multiply(statistic.bounds, total_weight)
                cells[-1].terms.append(Terms(*map(on_grid, terms, totals)))
        return cells

    priors = [[statistic.prior for statistic in statistics] for statistics in plan.statistics]
    merged = data.partitions.map(add_up, joint).combine(lambda *both: [*map(merge_cells, *both)])
    return merged.map(lambda cells: list(map(fit_encodings, cells, priors))).persist()


def _read_jointly(
    data: EncodedRows, plan: EncodingPlan, loss: BaseLoss
) -> list[dict[int, Residuals]]:
    """Return each partition's residuals by baseline, for a loss that compares rows."""
    pilot, dataset = plan.pilot, data.dataset

    def score(baseline: int, part: EncodedPartition) -> Array:
        inputs = append_effects(part.table, pilot.effects, part.codes)
        return score_baseline(pilot, baseline, inputs, part.dataset.offsets)

    def read(baseline: int) -> Residuals:
        scores = np.hstack(data.partitions.map(partial(score, baseline)).gather())
        return Residuals.of(loss, dataset, scores)

    wanted = {one.baseline for statistics in plan.statistics for one in statistics}
    whole = {baseline: read(baseline) for baseline in wanted}
    return [
        {at: Residuals(*(array[:, rows] for array in one)) for at, one in whole.items()}
        for rows in list_slices(dataset.partitioned().starts)
    ]
