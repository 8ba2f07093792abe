"""Finds rows that are copies of each other: equal in every input and in the target.

A model that is tested on a copy of a training row looks better than it is. But in a table of a few
discrete columns, rows coincide by chance, and new rows will coincide with them just as often. Those
must not count as copies: held out together, they would leave only the other targets to learn from.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from stagewise.data.columns import IgnoredColumn
from stagewise.data.schema import Schema
from stagewise.data.source import SourceRows
from stagewise.data.table import SparseTable
from stagewise.jit import Array, kernel
from stagewise.jit.hashing import derive_key, hash_integers

_PLAUSIBLE = 0.1
"""A coincidence is put down to chance if chance would give this share of it."""
_FEWEST_DISTINCT = 20
"""With fewer distinct rows, repeats say how often a row occurs."""
_FEW_CONFLICTS, _MANY_ONCE, _MOST_MULTIPLES = 0.05, 0.4, 0.9
_FEW_SINGLES, _RANDOM_DISPERSION, _SKEWED_DISPERSION = 0.05, 0.3, 10.0


class LabelledRows(NamedTuple):
    """Some rows of a table in memory."""

    inputs: SourceRows
    targets: Array
    """Of shape `(n_rows,)` or `(n_rows, n_targets)`."""
    offsets: Array | None
    """Of shape `(n_outputs, n_rows)`."""
    first: int
    """The position of the first among all the rows."""


def find_coincidences(
    schema: Schema, sample: LabelledRows, n_rows: int, negligible: float
) -> Array | None:
    """Return the hashes of the rows that repeat by chance, or None if there are no copies.

    `sample` is drawn at random from a table of `n_rows`. A `negligible` share of copies is none.
    """
    targets = _hash_targets(sample)
    inputs, size = np.zeros_like(targets), len(targets)
    most_ignored = negligible * size * size / n_rows  # A sample must hold both rows of a pair.
    for number, (rows, hashes, _) in enumerate(_hash_columns(schema, sample)):
        # Most tables' rows are told apart by their first few columns.
        if number.bit_count() <= 1 and _count_repeats(inputs + targets) <= most_ignored:
            return None
        inputs[rows] += hashes
    if _count_repeats(inputs + targets) <= most_ignored:
        return None
    n_equal, n_equal_inputs = _count_equal(inputs + targets), _count_equal(inputs)
    n_distinct, repeated = (1 / n_equal).sum(), np.flatnonzero(n_equal > 1)
    if n_distinct < _FEWEST_DISTINCT:
        return None
    if _are_multiples(n_equal) and not _has_key(schema, sample, n_equal):
        return np.zeros(0, np.int64)
    if _recur(schema, sample, n_equal):
        return None
    # Rows with equal inputs and other targets show how many would have the same one by chance.
    n_equal_targets = _count_equal(targets)
    odds = (n_equal_targets - n_equal) / np.maximum(size - n_equal_targets, 1)
    expected = (n_equal_inputs - n_equal) * odds
    peers = np.maximum(n_equal_inputs - 1, 1)
    if np.minimum(expected / peers, 1).sum() > 2 * _PLAUSIBLE * ((n_equal - 1) / peers).sum():
        return None
    is_chance = expected >= _PLAUSIBLE
    if (n_equal < n_equal_inputs).mean() < _FEW_CONFLICTS:  # Equal inputs then mean equal rows.
        is_chance |= _log_likelihoods(schema, sample, n_equal) >= np.log(_PLAUSIBLE / n_rows)
    return None if is_chance[repeated].all() else np.unique((inputs + targets)[is_chance])


def number_copies(schema: Schema, part: LabelledRows, coincidences: Array) -> Array:
    """Return an int64 for each row that only its copies share."""
    units = _hash_targets(part)
    for rows, hashes, _ in _hash_columns(schema, part):
        units[rows] += hashes
    alone = np.flatnonzero(np.isin(units, coincidences))
    units[alone] = hash_integers(derive_key("position"), part.first + alone)
    return units


def _recur(schema: Schema, sample: LabelledRows, n_equal: Array) -> bool:
    """Say whether the rows are draws from a list, such as of products, that new rows come from too.

    Copying gives rows about equal counts, or leaves many single. Draws give counts that vary at
    least as Poisson's do, and by Good and Turing's estimate few singles mean few new kinds of row.
    """
    counts = n_equal[n_equal > 1]
    mean = np.average(counts, weights=1 / counts)
    dispersion = np.average((counts - mean) ** 2, weights=1 / counts) / mean
    is_saturated = np.mean(n_equal == 1) < _FEW_SINGLES and dispersion > _RANDOM_DISPERSION
    if not is_saturated and dispersion < _SKEWED_DISPERSION:
        return False
    has_levels = any(column.levels for column in schema.special.values())
    return has_levels or not any(_are_measured(found[2]) for found in _hash_columns(schema, sample))


def _are_multiples(n_equal: Array) -> bool:
    """Say whether the whole table was repeated, and many of its rows were single before."""
    least, shares = n_equal.min(), 1 / n_equal
    is_common = np.average(n_equal == least, weights=shares) > _MANY_ONCE
    are_multiples = np.average(n_equal % least == 0, weights=shares) > _MOST_MULTIPLES
    return bool(least > 1 and is_common and are_multiples)


def _has_key(schema: Schema, sample: LabelledRows, n_equal: Array) -> bool:
    """Say whether one column tells most distinct rows apart, as in a lookup table."""
    return any(
        2 * np.count_nonzero(_count_equal(hashes) == n_equal[rows]) > len(n_equal)
        for rows, hashes, _ in _hash_columns(schema, sample)
    )


def _are_measured(values: Array) -> bool:
    return bool((values > np.floor(values)).any())


def _count_repeats(hashes: Array) -> int:
    return int(np.count_nonzero(np.diff(np.sort(hashes)) == 0))


def _count_equal(hashes: Array) -> Array:
    counts = np.empty(len(hashes), np.int64)
    _count_in_table(hashes, np.zeros((2 << len(hashes).bit_length(), 2), np.int64), counts)
    return counts


@kernel
def _count_in_table(hashes: Array, table: Array, counts: Array) -> None:
    """Count by linear probing in an empty `table` of (hash, count), a power of 2 in length."""
    for row in range(len(hashes)):
        slot = hashes[row] & len(table) - 1
        while table[slot, 1] and table[slot, 0] != hashes[row]:
            slot = slot + 1 & len(table) - 1
        table[slot, 0], counts[row] = hashes[row], slot
        table[slot, 1] += 1
    for row in range(len(hashes)):
        counts[row] = table[counts[row], 1]


def _log_likelihoods(schema: Schema, sample: LabelledRows, n_equal: Array) -> Array:
    """Return the log of the chance of each row's inputs, if the columns were independent."""
    size = len(sample.targets)
    logs = np.zeros(size)
    for rows, hashes, values in _hash_columns(schema, sample):
        n_zeros = size - np.count_nonzero(hashes)
        counts = np.full(size, n_zeros)
        counts[rows] = np.where(hashes, _count_equal(hashes), n_zeros)
        # Levels and whole numbers recur. A measurement is known to only if other rows have it.
        logs += np.log(np.maximum(counts - n_equal * _are_measured(values), 1e-9) / size)
    return logs


def _hash_targets(part: LabelledRows) -> Array:
    hashes = np.zeros(len(part.targets), np.int64)
    for number, values in enumerate(part.targets.reshape(len(hashes), -1).T):
        hashes += _hash_values(("target", number), values.astype(np.float64))
    return hashes


def _hash_columns(
    schema: Schema, part: LabelledRows
) -> Iterator[tuple[Array | slice, Array, Array]]:
    """Yield for each input some rows, their hashes and their values. The other rows hold 0."""
    source, rows, _ = part.inputs
    table = SparseTable(source.matrix).select(rows) if sparse.issparse(source.matrix) else None
    for position in range(schema.n_columns):
        column, name = schema.column(position), schema.name(position)
        places: Array | slice = slice(None)
        if isinstance(column, IgnoredColumn):
            continue
        if table is not None:
            places, values = table.entries(position)
            values = values.astype(np.float64)
        else:
            values = column.as_floats(name, part.inputs.read(position, column.is_categorical))
        if column.levels:
            rare = np.flatnonzero(values == len(column.levels))  # No other row has such a level.
            values[rare] = -1 - (part.first + rare)
        yield places, _hash_values(("column", position), values), values
    for output, values in enumerate(() if part.offsets is None else part.offsets):
        yield slice(None), _hash_values(("offset", output), values), values


def _hash_values(label: tuple[str, int], values: Array) -> Array:
    """Hash float64 values. Zero gives 0, as an absent entry of a sparse matrix does."""
    bits = np.where(np.isnan(values), np.nan, values).view(np.int64)
    return hash_integers(derive_key(*label), bits) * (values != 0)
