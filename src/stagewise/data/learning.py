"""Learns a schema from the training rows, along with the inputs that those rows train on."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from functools import cache, partial
from operator import itemgetter

import numpy as np

from stagewise.data.columns import IGNORED, MOST_DIRECT_LEVELS, Column
from stagewise.data.parted import Chosen, PartedSource
from stagewise.data.schema import Schema
from stagewise.data.source import Source
from stagewise.data.statistics import PooledEvidence, Statistics
from stagewise.data.survey import survey_columns
from stagewise.data.table import Table
from stagewise.jit import Array
from stagewise.parts import Parts


def fit_schema(
    source: Source, parts: Parts[Chosen], categorical: Set[int], evidence: PooledEvidence
) -> tuple[Schema, Parts[Table]]:
    """Learn a table's schema from some rows of its parts, and return their inputs for training."""
    parts = parts.then(partial(_read_once, categorical))
    parts = parts if isinstance(source, PartedSource) else parts.kept()
    # Levels stay where they were found until they prove useful, as they may be nearly one a row.
    columns = survey_columns(source, parts, categorical)
    [sizes] = columns.then(_count_entries).gather()
    fitted = _fit_statistics(parts, columns, sizes, evidence)
    useless = dict.fromkeys(sizes.keys() - fitted.keys(), IGNORED)
    [special] = columns.then(lambda found: found | useless).gather()
    special |= {at: replace(special[at], tables=own.tables) for at, own in fitted.items()}
    schema = Schema(source.n_columns, source.names, special, array_type=source.array_type)
    return schema, _read(schema, parts, fitted)


def resume_schema(schema: Schema, parts: Parts[Chosen], evidence: PooledEvidence) -> Parts[Table]:
    """Return the inputs with which training on these rows can go on."""
    columns = {at: own for at, own in schema.special.items() if own.tables is not None}
    fitted = _fit_statistics(parts, [columns], _count_entries(columns), evidence)
    for at, column in columns.items():
        # Other rows might leak their targets through the old statistics.
        if at not in fitted or not replace(column, tables=fitted[at].tables).has_tables_of(column):
            raise ValueError(
                "warm_start needs the same rows, targets and weights as before, because the model "
                f"holds target statistics for column {schema.name(at)!r}. Fit a new model instead."
            )
    return _read(schema, parts, fitted)


def read_part(schema: Schema, part: Chosen, seen: Mapping[int, Sequence[Array]]) -> Table:
    """Return some rows' inputs, given what they may see of some columns' statistics."""
    placed = {at: [part.spread(values) for values in own] for at, own in seen.items()}
    return schema.read(part.source, placed).select(part.rows)


def _read_once(categorical: Set[int], part: Chosen) -> Chosen:
    read = cache(lambda position: part.source.read(position, position in categorical))
    return part._replace(source=replace(part.source, read=lambda position, _: read(position)))


def _count_entries(columns: Mapping[int, Column]) -> dict[int, int]:
    """Return the size of the tables of each column that has too many levels to split directly."""
    counts = {at: len(column.levels) for at, column in columns.items()}
    return {at: count + 2 for at, count in counts.items() if count > MOST_DIRECT_LEVELS}


def _fit_statistics(
    parts: Parts[Chosen],
    columns: Parts[dict[int, Column]] | list[dict[int, Column]],
    sizes: Mapping[int, int],
    evidence: PooledEvidence,
) -> dict[int, Statistics]:
    """Return the statistics of those of some columns that deserve any."""
    if not sizes:
        return {}

    def encode(part: Chosen, found: Mapping[int, Column]) -> dict[int, Array]:
        source, codes = part.source, {}
        for at, size in sizes.items():
            own = found[at].match_levels(source.name(at), source.read(at, True))
            codes[at] = part.narrow(own).astype(np.min_scalar_type(size))
        return codes

    all_codes, fitted = parts.then(encode, columns).kept(), {}
    for at, size in sizes.items():
        codes = all_codes.then(itemgetter(at))
        if outputs := evidence.choose_outputs(codes, size):
            fitted[at] = evidence.fit(codes, size, outputs)
    return fitted


def _read(schema: Schema, parts: Parts[Chosen], fitted: Mapping[int, Statistics]) -> Parts[Table]:
    positions = list(fitted)

    def read(part: Chosen, *seen: Array) -> Table:
        return read_part(schema, part, dict(zip(positions, map(list, seen), strict=True)))

    return parts.then(read, *(own.seen for own in fitted.values()))
