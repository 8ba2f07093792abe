"""What must be learnt from a dataset before the first tree, wherever their rows are."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from stagewise.data.columns import IgnoredColumn
from stagewise.data.derived import Read
from stagewise.data.duplicates import LabelledRows, find_coincidences, number_copies
from stagewise.data.partitioned import gather_rows
from stagewise.data.schema import Schema
from stagewise.data.schema_inference import ColumnRoles, infer_schema, is_named_like_id
from stagewise.data.source import Source, SourceRows
from stagewise.data.table import DenseTable
from stagewise.data.text.column import TextCandidate
from stagewise.data.text.detection import (
    CellCounts,
    count_cells,
    find_text,
    has_cells,
    may_be_text,
    require_text,
)
from stagewise.dataset import Dataset, TrainingData
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.fitted import FittedModel
from stagewise.preprocessing.statistics import Category
from stagewise.preprocessing.target_encoder import EncodedPartition, EncodedRows, TargetEncoder
from stagewise.threads import Threads

_ROWS_SEARCHED_FOR_COPIES, _ROWS_SEARCHED_FOR_TEXT = 2**15, 100_000
_FEW_COPIES = 0.02
"""So small a share of the rows barely moves a target statistic, and is not worth a pass."""


def find_schema(
    dataset: Dataset, roles: ColumnRoles, loss: BaseLoss, makes_folds: bool = False
) -> tuple[Dataset, Schema]:
    """Return a `dataset` with any copies marked as `units`, and a schema without statistics.

    Copies are looked for only where they matter: to categories, or if the fit `makes_folds`.
    """
    if not dataset.source.is_matrix:
        dataset = replace(dataset, source=dataset.source.read_once(roles.categorical))
    schema = _infer(dataset, roles)
    has_levels = any(column.levels for column in schema.special.values())
    is_wanted = makes_folds or (has_levels and not dataset.has_units)
    negligible = 0.0 if makes_folds else _FEW_COPIES
    if is_wanted and (marked := _mark_copies(dataset, schema, negligible)) is not None:
        dataset, schema = marked, _infer(marked, roles)
    return dataset, _mark_text(dataset, schema, roles, loss.n_outputs)


def _mark_text(dataset: Dataset, schema: Schema, roles: ColumnRoles, n_outputs: int) -> Schema:
    """Return a `schema` in which each column that may hold text is a `TextCandidate`."""
    named, special = roles.text or set(), dict(schema.special)
    for at in named:
        require_text(schema.name(at), schema.column(at))
    positions = [at for at, column in special.items() if at in named and has_cells(column)]
    if roles.text is None:
        free = special.keys() - roles.categorical
        positions = [at for at in sorted(free) if may_be_text(schema.name(at), special[at])]
    if not positions:
        return schema

    def count(part: SourceRows, places: Array) -> list[CellCounts]:
        rows = SourceRows(part.source, places if part.rows is None else part.rows[places])
        return [count_cells(rows.read(at, True)) for at in positions]

    found, sample = dataset.partitioned(), dataset.sample(None, _ROWS_SEARCHED_FOR_TEXT)
    counts, *others = gather_rows(found.source_rows(), found.starts, sample, count)
    for at, total, *more in zip(positions, counts, *others, strict=True):
        for one in more:
            total.update(one)
        special[at] = find_text(special[at], total, at in named, len(dataset), n_outputs)
    return replace(schema, special=special)


def encode_columns(dataset: Dataset, schema: Schema, encoder: TargetEncoder) -> EncodedRows:
    """Learn an intercept, and the target statistics of a `schema`, from a `dataset`."""
    if dataset.has_few_units:
        dataset = replace(dataset, units=None)  # A row would see too little of the few others.
    intercept = encoder.loss.intercept(dataset.labels)
    if not (columns := schema.target_encoded):
        return EncodedRows.read(dataset, schema, intercept)
    # Through a level's count, a pilot would take part of that level's effect for itself.
    data = EncodedRows.read(dataset, _without(schema, columns), intercept)
    codings = [partial(_read_column, at) for at in columns]
    categories = [_to_category(schema, at) for at in columns]
    encodings, data = encoder.encode(replace(data, schema=schema), codings, categories)
    encoded = {at: new.to_column(columns[at]) for at, new in zip(columns, encodings, strict=True)}
    if ids := {at: one for at, one in encoded.items() if isinstance(one, IgnoredColumn)}:
        return encode_columns(dataset, replace(schema, special={**schema.special, **ids}), encoder)
    added = [(at, part) for at, column in encoded.items() for part in range(column.n_inputs)]
    places = {origin: at for at, origin in enumerate([*schema.input_origins(), *added])}
    schema = replace(schema, special={**schema.special, **encoded})
    order = [places[origin] for origin in schema.input_origins()]
    return replace(data.map(partial(_reorder, order)), schema=schema)


def prepare(
    dataset: Dataset,
    schema: Schema,
    loss: BaseLoss,
    seed: int,
    threads: Threads,
    earlier: FittedModel | None = None,
) -> TrainingData:
    """Return a `dataset` as the inputs of one model, which may continue an `earlier` one."""
    if not (schema if earlier is None else earlier.schema).target_encoded:
        schema = schema if earlier is None else earlier.schema
        intercept = loss.intercept(dataset.labels) if earlier is None else earlier.forest.intercept
        return TrainingData(dataset, schema, dataset.read_lazily(schema), intercept)
    data = encode_columns(dataset, schema, TargetEncoder(loss, seed, threads))
    if earlier is None:
        return data.finish()
    schema = earlier.schema
    intercept = earlier.forest.intercept
    encoded = earlier.schema.target_encoded
    for at in data.schema.special.keys() | schema.special.keys():
        # Other rows might leak their targets through the old statistics.
        if not data.schema.column(at).is_like(schema.column(at)):
            raise ValueError(
                "warm_start needs the same rows, targets and weights as before, because the model "
                f"holds target statistics for column {schema.name(next(iter(encoded)))!r}. Fit a "
                "new model instead."
            )
    return replace(data, schema=schema, intercept=intercept).finish()


def _without(schema: Schema, positions: Iterable[int]) -> Schema:
    ids = dict.fromkeys(positions, IgnoredColumn("id"))
    return replace(schema, special={**schema.special, **ids})


def _to_category(schema: Schema, position: int) -> Category:
    column = schema.target_encoded[position]
    if isinstance(column, TextCandidate):
        return Category(
            column.tables[0], column.is_free_text and not column.fallback, text=(position, column)
        )
    return Category(column.tables[0], is_named_like_id(schema.name(position)))


def _read_column(position: int, read: Read) -> Array:
    return read(position)


def _reorder(order: list[int], part: EncodedPartition) -> EncodedPartition:
    table = part.table
    assert isinstance(table, DenseTable)  # A sparse table has no category.
    return part._replace(table=replace(table, places=[table.places[at] for at in order]))


def _infer(dataset: Dataset, roles: ColumnRoles) -> Schema:
    return infer_schema(dataset.source, dataset.partitioned().source_rows(), roles)


def _mark_copies(dataset: Dataset, schema: Schema, negligible: float) -> Dataset | None:
    """Return a `dataset` with copies in one of their `units`, if there are any copies."""
    sample = dataset.load_sample(None, _ROWS_SEARCHED_FOR_COPIES)
    labelled = _label(sample.source, sample)
    coincidences = find_coincidences(schema, labelled, len(dataset), negligible)
    if coincidences is None:
        return None

    def find_copies(source: Source, partition: Dataset) -> Array:
        return number_copies(schema, _label(source, partition), coincidences)

    found = dataset.partitioned()
    return dataset.with_copies(found.sources.map(find_copies, found.datasets))


def _label(source: Source, dataset: Dataset) -> LabelledRows:
    inputs = SourceRows(source, dataset.rows)
    return LabelledRows(inputs, dataset.targets, dataset.offsets, dataset.first)
