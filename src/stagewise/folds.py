"""Divides a dataset: into random or forward folds, in two, or as the user's splitter says."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from stagewise.data.units import number_units
from stagewise.dataset import Dataset
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key, hash_integers, random_fractions
from stagewise.losses import BaseLoss
from stagewise.params.limits import FOLDS_FOR_ANY_ROWS, MAX_FOLDS, MAX_ROWS_IN_FOLDS, require_within

_OLD_UNITS_PER_HELD = 4


class Fold(NamedTuple):
    """Positions in a dataset."""

    train: Any
    """An array, or None for all but `test`, which on a cluster are too many to list."""
    test: Array

    def training_set(self, dataset: Dataset) -> Dataset:
        """Return the rows of a `dataset` that this fold trains on."""
        return dataset.without(self.test) if self.train is None else dataset.take(self.train)


def _hash_into_folds(dataset: Dataset, n_folds: int, key: int, n_wanted: int) -> list[Fold]:
    """Return folds with no work or memory for the rows that they train on."""

    def draw(labels: Dataset) -> list[Array]:
        numbers = hash_integers(key, labels.unit_keys) % n_folds
        return [labels.first + np.flatnonzero(numbers == number) for number in range(n_wanted)]

    by_fold = zip(*dataset.partitioned().datasets.map(draw).gather(), strict=True)
    return [Fold(None, np.concatenate(positions)) for positions in by_fold]


def require_few_folds(n_folds: int, n_rows: int) -> None:
    """Refuse more folds than can be afforded, since each lists all the rows."""
    limit = max(FOLDS_FOR_ANY_ROWS, min(MAX_FOLDS, MAX_ROWS_IN_FOLDS // n_rows))
    subject = f"cv makes at least {{}} folds of {n_rows:,} rows"
    require_within(n_folds, limit, subject, "Five or ten usually do as well.")


def _stratify(units: Array, classes: Array | None) -> tuple[Array, Array]:
    """Return each unit's stratum, and each stratum's class. A unit goes with its rarest class."""
    strata = np.zeros(units.max() + 1, np.intp)
    if classes is None:
        return strata, np.zeros(1, np.intp)
    commonest_first = np.argsort(-np.bincount(classes), kind="stable")
    np.maximum.at(strata, units, np.argsort(commonest_first)[classes])
    return strata, commonest_first


def draw_test_rows(units: Array, classes: Array | None, share: float, seed: int | None) -> Array:
    """Say which rows to hold out: a `share` of each class's `units`, which may be none.

    Unlike scikit-learn's splitters, this accepts a class of one row, which it keeps for training.
    """
    strata, stratum_classes = _stratify(units, classes)
    strata, shuffled = stratum_classes[strata], np.random.default_rng(seed).permutation(len(strata))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    is_held = np.diff(np.floor(np.arange(len(order) + 1) * share + 0.5)) > 0
    _, firsts, members = np.unique(strata[order], return_index=True, return_inverse=True)
    is_held[firsts[np.bincount(members, ~is_held) == 0]] = False
    return np.isin(units, order[is_held])


def make_folds(
    dataset: Dataset, n_folds: int, loss: BaseLoss | None, seed: int, n_wanted: int | None = None
) -> list[Fold]:
    """Shuffle the rows, or whole units, into `n_folds` of alike sizes and shares of each class.

    The `loss` says what the classes are. Only the first `n_wanted` are returned, if that is given.
    """
    key = derive_key(seed, "folds")
    if not dataset.has_labels_here:
        return _hash_into_folds(dataset, n_folds, key, n_wanted or n_folds)
    units = np.arange(len(dataset)) if dataset.units is None else number_units(dataset.units)
    classes = None if loss is None else loss.strata(dataset.targets)
    sizes, strata = np.bincount(units), _stratify(units, classes)[0]
    order = np.argsort(random_fractions(key, len(sizes)))
    order = order[np.lexsort((-sizes[order], strata[order]))]
    turns = np.arange(len(order)) % n_folds
    if dataset.has_units:  # There and back, so that no fold always takes the larger group.
        turns = np.where(np.arange(len(order)) // n_folds % 2, n_folds - 1 - turns, turns)
    unit_folds = np.empty(len(sizes), np.intp)
    unit_folds[order] = turns
    numbers = unit_folds[units]
    tests = (numbers == number for number in range(n_folds)[:n_wanted])
    return [Fold(dataset.order(np.flatnonzero(~test)), np.flatnonzero(test)) for test in tests]


def split_by_time(
    times: Array, units: Array | None, windows: Iterable[tuple[float, float]]
) -> list[Fold]:
    """Return folds that hold out a window of the rows in time order, and train on earlier rows.

    Each window is the shares of the rows that come before its start and before its end. Rows of one
    time stay together, as do any `units`. A row without a time is left out, as is an empty fold.
    """
    ordered, folds = np.sort(times[~np.isnan(times)]), []
    # Where each distinct time but the first begins, and then the end.
    starts = np.append(np.flatnonzero(np.diff(ordered)) + 1, len(ordered))
    limits, taken = np.append(ordered[starts[:-1]], np.inf), set[int]()
    for number, (low, high) in enumerate(windows):
        first = int(np.abs(starts[:-1] - low * len(ordered)).argmin()) if len(starts) > 1 else 0
        last = max(first + 1, int(np.abs(starts - high * len(ordered)).argmin()))
        if first in taken or last == len(starts):
            continue
        taken.add(first)
        is_earlier = times < limits[first]
        is_test = (times >= limits[first]) & (times < limits[last])
        if units is not None:
            is_earlier, is_test = separate_units(units, is_earlier, is_test, number)
        if is_earlier.any() and is_test.any():
            folds.append(Fold(np.flatnonzero(is_earlier), np.flatnonzero(is_test)))
    return folds


def separate_units(
    units: Array, is_earlier: Array, is_test: Array, number: int
) -> tuple[Array, Array]:
    """Say which of the earlier rows train and which of the later are held out, with `units` whole.

    The new units are held out. If those are few, so is a share of the old, by the fold's `number`.
    """
    is_old = is_test & np.isin(units, units[is_earlier])
    is_held = is_test & ~is_old
    if is_old.sum() > is_held.sum():
        places = np.unique(units[is_old], return_inverse=True)[1]
        is_held[is_old] = (places + number) % min(_OLD_UNITS_PER_HELD, int(places.max()) + 1) == 0
    return is_earlier & ~np.isin(units, units[is_held]), is_held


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


@dataclass(frozen=True)
class UnsavedFolds:
    """The description of a splitter or list of folds, which a model file cannot hold."""

    description: str

    def split(self, *rows: Any) -> NoReturn:
        """Refuse, since any other folds might leak where these did not."""
        raise ValueError(
            f"This model was fitted with cv={self.description}, which its file cannot hold. "
            "Set cv again before fitting."
        )


def describe_folds(cv: Any) -> str:
    """Return what a model file says of a splitter or a list of folds."""
    if isinstance(cv, UnsavedFolds):
        return cv.description
    return f"{type(cv).__name__}(...)" if hasattr(cv, "split") else "[(train, test), ...]"
