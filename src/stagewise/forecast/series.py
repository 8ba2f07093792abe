"""Finds the one or two columns that name a row's series, such as a store and a product."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from stagewise.data.columns import LevelColumn, NumberColumn
from stagewise.data.derived import MOST_PAIRED_LEVELS, Lookup
from stagewise.data.schema import Schema
from stagewise.data.target_encoding import Terms
from stagewise.dataset import Dataset
from stagewise.jit import Array

_MOST_COLUMNS, _MOST_COLUMNS_READ, _MOST_CELLS = 8, 40, 2**18
_N_PERIODS, _FEWEST_ROWS = 12, 6
_LEAST_Z_SCORE, _LEAST_SHARE = 3.5, 0.003


def find_series(
    schema: Schema,
    dataset: Dataset,
    times: Array,
    terms: Terms,
    ranked: Iterable[int],
    admits: Callable[[Iterable[int]], bool],
) -> Lookup | None:
    """Return the key whose residuals, the `terms`, persist most from one period to the next.

    `ranked` lists the columns to try, likeliest first. The lookup's tables are only its counts.
    """
    read, rows = schema.reader(dataset.source), dataset.source_rows
    codes: dict[int, Array] = {}
    for column in itertools.islice(ranked, _MOST_COLUMNS_READ):
        if len(codes) < _MOST_COLUMNS and isinstance(
            schema.column(column), LevelColumn | NumberColumn
        ):
            values, numbers = np.unique(read(column)[rows], return_inverse=True)
            are_ids = (values >= 0) & (values < MOST_PAIRED_LEVELS) & (np.floor(values) == values)
            if 1 < len(values) <= len(rows) / _FEWEST_ROWS and are_ids.all():
                codes[column] = numbers
    periods = ((times + 1) * _N_PERIODS).astype(np.intp).clip(0, _N_PERIODS - 1)
    gains = {}
    for group in [*zip(codes), *itertools.combinations(sorted(codes), 2)]:
        first, last = codes[group[0]], codes[group[-1]]
        keys = first * (last.max() + 1) + last if len(group) > 1 else first
        if admits(group) and keys.max() < _MOST_CELLS // _N_PERIODS:
            gains[group] = _measure_persistence(keys, periods, terms)
    if not any(gains.values()):
        return None
    template = Lookup.template(max(gains, key=gains.__getitem__))
    keys, counts = np.unique_counts(template.read_keys(lambda column: read(column)[rows]))
    if not (is_kept := counts >= _FEWEST_ROWS).any():
        return None
    return replace(template, keys=keys[is_kept], tables=np.append(counts[is_kept], 0.0)[np.newaxis])


def _measure_persistence(keys: Array, periods: Array, terms: Terms) -> float:
    """Return the share of the residuals that each series' last period explains, if significant."""
    size = (keys.max() + 1) * _N_PERIODS
    sums, masses = (
        np.bincount(keys * _N_PERIODS + periods, one, size).reshape(-1, _N_PERIODS) for one in terms
    )
    # What a series has in all its periods is for the trees to learn.
    sums -= (
        masses
        * sums.sum(axis=1, keepdims=True)
        / np.maximum(masses.sum(axis=1, keepdims=True), 1e-300)
    )
    earlier = sums[:, :-1] / (masses[:, :-1] + terms.denominators.mean())
    products = earlier * sums[:, 1:]
    if not products.sum() > _LEAST_Z_SCORE * np.sqrt((products**2).sum()):
        return 0.0
    gain = products.sum() ** 2 / (earlier**2 * masses[:, 1:]).sum()
    share = gain * terms.denominators.mean() / (terms.numerators**2).sum()
    return float(share) if share > _LEAST_SHARE else 0.0
