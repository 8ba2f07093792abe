"""Each fold's rows, as the inputs of the boosters that train on it.

Whatever depends on the target is learnt from the fold's training rows alone, and goes into a schema
of the fold's own. Held-out rows are read through that schema as new rows will be, and the finished
model keeps every fold's inputs, so it is the mean of just the models that were validated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from stagewise.auto.features import FeatureSet
from stagewise.auto.presets import Preset
from stagewise.auto.screening import screen_columns
from stagewise.auto.union import identify_inputs
from stagewise.data.binning import ColumnBins, choose_bins
from stagewise.data.derived import Derived, DerivedBatch, Difference, Lookup
from stagewise.data.schema import Schema
from stagewise.data.source import SourceRows
from stagewise.data.units import KeyCounts, count_keys
from stagewise.data.weights import cap_weights
from stagewise.dataset import Dataset, HeldOut, TrainingData
from stagewise.folds import Fold
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key
from stagewise.losses import BaseLoss
from stagewise.params.settings import Settings
from stagewise.preprocessing.preparation import encode_columns
from stagewise.preprocessing.statistics import Category
from stagewise.preprocessing.target_encoder import EncodedPartition, EncodedRows, TargetEncoder
from stagewise.threads import Threads

SAMPLE_ROWS = 60_000
"""The most rows on which the default model chooses anything."""
MOST_VALIDATION_ROWS = 100_000
"""Of a validation set that is not in memory, the most that are loaded."""
_BUCKETS_SEEN, _MOST_WEIGHT_SHARE = 56, 0.05


class EncodedFold(NamedTuple):
    """A fold's training rows, with the inputs that the user's own columns give."""

    rows: EncodedRows
    sample: TrainingData
    """Some of them, in memory."""
    test: Dataset | None
    encoder: TargetEncoder


class FoldData(NamedTuple):
    """A fold with its derived inputs, ready to boost."""

    data: TrainingData
    held_out: HeldOut | None
    bins: list[ColumnBins]
    seed: int
    kinds: list[str | None]
    """For each input, its entry in `Preset.derived` if only some presets may use it."""
    group_effects: Array | None = None
    """Further offsets for the training rows, of shape `(n_outputs, n_rows)`."""

    def data_for(self, preset: Preset) -> TrainingData:
        """Return the training rows of a `preset`."""
        if self.group_effects is None or not preset.takes_group_effects:
            return self.data
        dataset = self.data.dataset
        offsets = self.group_effects + (0.0 if dataset.offsets is None else dataset.offsets)
        return replace(self.data, dataset=replace(dataset, offsets=offsets))

    def bins_for(self, preset: Preset, max_bins: int | None) -> list[ColumnBins]:
        """Return the bins of a `preset`, in which the inputs that it lacks are constant."""
        return [
            bins.coarsened(max_bins)
            if kind in (None, *preset.derived)
            else replace(bins, varies=False)
            for kind, bins in zip(self.kinds, self.bins, strict=True)
        ]


@dataclass(frozen=True)
class FoldBuilder:
    """Prepares the `folds` of a `dataset`, whose `schema` gives them all the same levels.

    Without folds, each of `n_folds` boosters trains on all the rows and is scored on `validation`.
    """

    dataset: Dataset
    schema: Schema
    folds: Sequence[Fold]
    validation: Dataset | None
    n_folds: int
    loss: BaseLoss
    settings: Settings
    by_fold: Sequence[tuple[Dataset, Dataset]] = ()
    """Each fold's training and held-out rows, if it gives them weights or offsets of its own."""

    @cached_property
    def sample(self) -> Dataset:
        """Rows from all the folds. Only their inputs are read, so no target crosses a fold."""
        return self.dataset.load_sample(self.loss, SAMPLE_ROWS)

    def encode(self, number: int | None, threads: Threads) -> EncodedFold:
        """Target-encode the training rows of the fold of this `number`, or with None all rows."""
        train = self.dataset if number is None else self.training_set(number)
        seed_number = self.n_folds if number is None else number
        seed = derive_key(self.settings.random_state, "trial", seed_number)
        encoder = TargetEncoder(self.loss, seed, threads, _BUCKETS_SEEN)
        rows = encode_columns(train, self.schema, encoder)
        _, dataset, table, _ = rows.sample(self.loss, SAMPLE_ROWS, with_source=True)
        sample = TrainingData(dataset, rows.schema, table, rows.intercept)
        sample = replace(sample, screened_out=screen_columns(sample, self.loss, threads))
        return EncodedFold(rows, sample, None if number is None else self.tests[number], encoder)

    def derive(self, fold: EncodedFold, features: FeatureSet, threads: Threads) -> FoldData:
        """Add the chosen derived inputs, with any statistics and weights learnt from this fold."""
        rows = self._add_lookups(fold.rows, features, fold.encoder._replace(threads=threads))
        kinds: list[str | None] = [
            "pairs" if isinstance(origin, Lookup) and len(origin.columns) > 1 else None
            for origin, _ in rows.schema.input_origins()
        ]
        linear = features.fit_linear(fold.sample, self.loss)
        kinds += ["dates" if isinstance(one, Difference) else "oblique" for one in features.oblique]
        kinds += ["linear"] * len(linear)
        if more := [*features.oblique, *linear]:
            rows = _with_derived(rows.map(partial(_append_inputs, rows.schema, more)), more)
        data, test = replace(rows.finish(), screened_out=fold.sample.screened_out), fold.test
        is_counted = self.folds and not self.dataset.has_few_units
        schema = _as_for_new_rows(data.schema) if is_counted else data.schema
        held_out = None if test is None else HeldOut(test, test.read(schema).compacted())
        return FoldData(data, held_out, self._choose_bins(data, threads), fold.encoder.seed, kinds)

    def training_set(self, number: int) -> Dataset:
        """Return the rows that the fold of this `number` trains on."""
        if self.by_fold:
            return self.by_fold[number][0]
        return self.folds[number].training_set(self.dataset) if self.folds else self.dataset

    @cached_property
    def tests(self) -> list[Dataset]:
        """The held-out rows, in memory. No one row may weigh enough to decide the fit alone."""
        if self.validation is not None:
            return [self.validation] * self.n_folds
        tests = [test for _, test in self.by_fold]
        tests = tests or [self.dataset.load(fold.test) for fold in self.folds]
        if tests[0].given_weights is None or not self.loss.is_rowwise:
            return tests
        weights = np.concatenate([test.given_weights for test in tests])
        capped = np.split(cap_weights(weights, _MOST_WEIGHT_SHARE), np.cumsum([*map(len, tests)]))
        return [
            replace(test, given_weights=some) for test, some in zip(tests, capped, strict=False)
        ]

    def _add_lookups(
        self, rows: EncodedRows, features: FeatureSet, encoder: TargetEncoder
    ) -> EncodedRows:
        lookups, categories = [], []
        for (template, residuals), found in zip(
            features.lookups, self._count_keys(features), strict=True
        ):
            keys, counts = found.shared()
            if len(keys):
                lookups.append(replace(template, keys=keys))
                categories.append(Category(np.append(counts, 0.0), residuals=residuals))
        if not lookups:
            return rows
        encodings, rows = encoder.encode(rows, [one.find_entries for one in lookups], categories)
        filled = [
            replace(one, tables=new.tables) for one, new in zip(lookups, encodings, strict=True)
        ]
        return _with_derived(rows, filled)

    def _count_keys(self, features: FeatureSet) -> list[KeyCounts]:
        """Count each lookup's keys in the whole dataset, so that the folds' tables line up."""
        schema, known = self.schema, self._key_counts
        wanted = {tuple(template.columns): template for template, _ in features.lookups}
        new = {columns: one for columns, one in wanted.items() if columns not in known}

        def count(rows: SourceRows) -> list[KeyCounts]:
            read = schema.reader(rows.source)
            return [
                count_keys(rows.narrow(one.read_keys(read)), rows.units) for one in new.values()
            ]

        if new:
            counts = self.dataset.partitioned().source_rows().map(count)
            found = counts.reduce(lambda *both: list(map(KeyCounts.join, *both)))
            known.update(zip(new, found, strict=True))
        return [known[columns] for columns in wanted]

    @cached_property
    def _key_counts(self) -> dict[tuple[int, ...], KeyCounts]:
        return {}

    def _choose_bins(self, data: TrainingData, threads: Threads) -> list[ColumnBins]:
        """Cut an input that several folds have alike in all, so its thresholds fit in a byte."""
        max_bins, skipped = self.settings.max_bins, data.screened_out
        bins = choose_bins(data.table, data.dataset.weights, max_bins, threads, skipped)
        if self.n_folds == 1 or max_bins is None:
            return bins
        table = self.sample.read(data.schema)
        common = choose_bins(table, self.sample.weights, max_bins, threads, skipped)
        inputs = zip(identify_inputs(data.schema), common, bins, strict=True)
        return [both if key.is_common and both.varies else one for key, both, one in inputs]


def _as_for_new_rows(schema: Schema) -> Schema:
    """Return the schema through which to read rows that were counted among its levels.

    A level of two units is kept only thanks to the held-out one. A new row in its place would find
    a level of one unit, which is unseen.
    """

    def mask(tables: Array, n_levels: int) -> Array:
        is_pair = (tables[0] == 2) & (np.arange(tables.shape[1]) < n_levels)
        return np.where(is_pair, tables[:, [n_levels]], tables)

    special = dict(schema.special) | {
        at: replace(one, tables=mask(one.tables, len(one.levels)))
        for at, one in schema.target_encoded.items()
    }
    derived = tuple(
        replace(one, tables=mask(one.tables, len(one.keys))) if isinstance(one, Lookup) else one
        for one in schema.derived
    )
    return replace(schema, special=special, derived=derived)


def _append_inputs(
    schema: Schema, derived: list[Derived], partition: EncodedPartition
) -> EncodedPartition:
    read = schema.reader(partition.source)
    chosen = SourceRows(partition.source, partition.dataset.rows)
    columns = DerivedBatch(derived).inputs(lambda column: chosen.narrow(read(column)))
    return partition._replace(table=partition.table.appended(list(columns)))


def _with_derived(rows: EncodedRows, derived: Sequence[Derived]) -> EncodedRows:
    return replace(rows, schema=replace(rows.schema, derived=(*rows.schema.derived, *derived)))
