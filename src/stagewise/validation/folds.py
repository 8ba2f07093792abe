"""Divides examples into folds: by dealing them out, or as the user's splitter says."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from stagewise.data.units import number_units
from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key, hash_integers, random_fractions
from stagewise.params.limits import FOLDS_FOR_ANY_ROWS, MAX_FOLDS, MAX_ROWS_IN_FOLDS, require_within


class Fold(NamedTuple):
    """Positions among the examples."""

    train: Array
    test: Array


class Holdout(NamedTuple):
    """A fold on a cluster, whose training rows are all the others and too many to list."""

    test: Array


def draw_holdouts(dataset: Dataset, n_folds: int, n_wanted: int, seed: int) -> list[Holdout]:
    """Return some of so many folds, with no work or memory for the rows that they train on."""
    key = derive_key(seed, "folds")

    def draw(part: Dataset) -> list[Array]:
        numbers = hash_integers(key, part.unit_keys) % n_folds
        return [part.first + np.flatnonzero(numbers == number) for number in range(n_wanted)]

    by_fold = zip(*dataset.partitioned().datasets.map(draw).gather(), strict=True)
    return [Holdout(np.concatenate(rows)) for rows in by_fold]


def require_few_folds(n_folds: int, n_rows: int) -> None:
    """Refuse more folds than can be afforded, since each lists all the rows."""
    limit = max(FOLDS_FOR_ANY_ROWS, min(MAX_FOLDS, MAX_ROWS_IN_FOLDS // n_rows))
    subject = f"cv makes at least {{}} folds of {n_rows:,} rows"
    require_within(n_folds, limit, subject, "Five or ten usually do as well.")


def stratify(units: Array, classes: Array | None) -> Array:
    """Return a stratum for each unit: that of its rarest class, which most needs spreading."""
    strata = np.zeros(units.max() + 1, np.intp)
    if classes is not None:
        rarity = np.argsort(np.argsort(-np.bincount(classes), kind="stable"))
        np.maximum.at(strata, units, rarity[classes])
    return strata


def deal_folds(
    dataset: Dataset,
    n_folds: int,
    classes: Array | None,
    seed: int,
    n_wanted: int | None = None,
) -> list[Fold]:
    """Shuffle the rows, or whole units, into folds with alike sizes and shares of each class.

    Only the first `n_wanted` are returned, if that is given.
    """
    units = np.arange(len(dataset)) if dataset.units is None else number_units(dataset.units)
    sizes, strata = np.bincount(units), stratify(units, classes)
    order = np.argsort(random_fractions(derive_key(seed, "folds"), len(sizes)))
    order = order[np.lexsort((-sizes[order], strata[order]))]
    turns = np.arange(len(order)) % n_folds
    if dataset.has_units:  # There and back, so that no fold always takes the larger group.
        turns = np.where(np.arange(len(order)) // n_folds % 2, n_folds - 1 - turns, turns)
    dealt = np.empty(len(sizes), np.intp)
    dealt[order] = turns
    numbers = dealt[units]
    tests = (numbers == number for number in range(n_folds)[:n_wanted])
    return [Fold(dataset.order(np.flatnonzero(~test)), np.flatnonzero(test)) for test in tests]


def check_folds(pairs: Iterable[Any], dataset: Dataset, groups: Array | None) -> list[Fold]:
    """Turn the user's `(train, test)` rows into folds, leaving out the rows of weight zero."""
    n_rows, folds = dataset.source.n_rows, []
    positions = np.full(n_rows, -1)
    positions[slice(None) if dataset.rows is None else dataset.rows] = np.arange(len(dataset))
    for number, pair in enumerate(pairs, 1):
        require_few_folds(number, n_rows)
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(
                "cv must be a count, a splitter or a list of (train, test) row positions, but "
                f"its entry {number} is not such a pair."
            )
        train, test = (positions[_as_positions(side, n_rows, number)] for side in pair)
        fold = Fold(dataset.order(train[train >= 0]), dataset.order(test[test >= 0]))
        _require_apart(fold, len(dataset), groups, number)
        folds.append(fold)
    if not folds:
        raise ValueError("cv gave no folds. A generator is spent after one fit: pass a list.")
    return folds


def _as_positions(side: Any, n_rows: int, number: int) -> Array:
    rows = np.asarray(side)
    if rows.dtype == bool and rows.shape == (n_rows,):
        return np.flatnonzero(rows)
    whole = rows.ndim == 1 and (rows.dtype.kind in "iu" or not len(rows))
    if not whole or (rows < 0).any() or (rows >= n_rows).any():
        raise ValueError(
            f"Fold {number} of cv must hold row positions from 0 to {n_rows - 1:,}, or a boolean "
            "for each row. A frame's index labels are not positions."
        )
    return rows.astype(np.intp)


def _require_apart(fold: Fold, n_examples: int, groups: Array | None, number: int) -> None:
    if not len(fold.train) or not len(fold.test):
        side = "held-out" if len(fold.train) else "training"
        raise ValueError(f"Fold {number} of cv has no {side} rows of positive weight.")
    if shared := _count_shared(fold, np.arange(n_examples)):
        raise ValueError(f"Fold {number} of cv both trains on and holds out {shared:,} rows.")
    if groups is not None and (shared := _count_shared(fold, groups)):
        raise ValueError(
            f"Fold {number} of cv holds out {shared:,} rows whose groups it also trains on. Give "
            "cv a count or a splitter that keeps groups whole, such as GroupKFold."
        )


def _count_shared(fold: Fold, units: Array) -> int:
    return int(np.isin(units[fold.test], units[fold.train], kind="table").sum())
