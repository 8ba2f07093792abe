"""Checks the arguments of `fit`, and turns them into examples and folds."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from stagewise.data.source import Source, listed, open_source
from stagewise.data.targets import as_labels, as_numbers, as_offsets
from stagewise.data.values import Levels, Numbers, numbers_as_levels
from stagewise.data.weights import read_weights
from stagewise.jit import Array
from stagewise.losses import Loss
from stagewise.params.declaration import suggest
from stagewise.training.examples import Examples
from stagewise.training.folds import Fold, check_folds, count_units, deal_folds


@dataclass(frozen=True)
class Target:
    """A checked `y`, and the loss that will be fitted to it."""

    values: Array
    loss_name: str
    loss: Loss
    classes: Array | None = None


def read_examples(
    source: Source, read_target: Callable[[Array | slice], Target], weights: Any, offset: Any
) -> tuple[Examples, Target]:
    """Check the arguments that have a value for each row, and keep the rows that have weight."""
    weights, kept = read_weights(weights, source.n_rows)
    rows = None if isinstance(kept, slice) else kept
    target = read_target(kept)
    offsets = as_offsets(offset, source.n_rows, target.loss.n_outputs)
    offsets = None if offsets is None else np.ascontiguousarray(offsets[:, kept])
    return Examples(source, rows, target.values, weights, offsets), target


def read_validation(
    X: Any, y: Any, weights: Any, offset: Any, training: Examples, target: Target, names: Any
) -> Examples | None:
    """Check the validation set against the training set, whose columns have these `names`."""
    if X is None and y is None and weights is None and offset is None:
        return None
    if X is None or y is None:
        raise ValueError("A validation set needs both X_val and y_val.")
    if (offset is None) != (training.offsets is None):
        raise ValueError("With a validation set, pass both offset and offset_val, or neither.")

    def read_target(rows: Array | slice) -> Target:
        if target.classes is None:
            values = as_numbers("y", y, (source.n_rows,))[rows]
        else:
            values = _match_classes(as_labels(y, source.n_rows)[rows], target.classes)
        return Target(values, target.loss_name, target.loss, target.classes)

    try:
        source = open_source(X, names)
        if source.n_columns != training.source.n_columns:
            raise ValueError(
                f"X has {source.n_columns} columns, but the training rows have "
                f"{training.source.n_columns}."
            )
        return read_examples(source, read_target, weights, offset)[0]
    except ValueError as error:
        raise ValueError(f"In the validation set (X_val, y_val): {error}") from error


def _match_classes(labels: Array, classes: Array) -> Array:
    codes = {label: code for code, label in enumerate(classes)}
    found = np.array([codes.get(label, -1) for label in labels])
    if (unknown := labels[found < 0]).size:
        raise ValueError(
            f"y has {len(unknown):,} labels that no training row has, such as "
            f"{unknown[:1].tolist()[0]!r}. The classes are {listed(classes.tolist())}."
        )
    return found


def read_groups(groups: Any, examples: Examples) -> Array | None:
    """Return a number for each example's group, in the order in which the groups first appear."""
    if groups is None:
        return None
    source = open_source({"groups": groups})
    if source.n_rows != examples.source.n_rows:
        raise ValueError(
            f"groups has {source.n_rows:,} values, but X has {examples.source.n_rows:,} rows."
        )
    values = source.read(0, True)
    if not isinstance(values, Levels):
        values = numbers_as_levels(
            values.values if isinstance(values, Numbers) else values.microseconds
        )
    numbers: dict[Any, int] = {None: -1}
    merged = [numbers.setdefault(level, len(numbers)) for level in (*values.levels, None)]
    codes = np.array(merged)[values.codes if examples.rows is None else values.codes[examples.rows]]
    if missing := np.count_nonzero(codes < 0):
        raise ValueError(f"groups is missing in {missing:,} rows. Give each row a group.")
    _, firsts, codes = np.unique(codes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[codes]


def read_folds(
    cv: Any,
    given: tuple[Any, Any, Any],
    examples: Examples,
    numbers: Array | None,
    by_class: bool,
    seed: int,
) -> list[Fold]:
    """Return the folds that `cv` asks for, given the user's `X`, `y` and groups."""
    X, y, groups = given
    if cv is None:
        return []
    if isinstance(cv, Integral):
        if int(cv) > (n_units := count_units(examples, numbers)):
            units = "rows" if groups is None else "groups"
            raise ValueError(f"cv is {cv}, but there are only {n_units:,} {units} to hold out.")
        return deal_folds(examples, int(cv), by_class, numbers, seed)
    # A splitter only counts the rows of X, which a dict of columns would misstate.
    rows = np.empty((examples.source.n_rows, 0)) if isinstance(X, dict) else X
    pairs = cv.split(rows, y, groups) if hasattr(cv, "split") else cv
    return check_folds(pairs, examples, numbers)


def find_categorical(given: Any, source: Source) -> set[int]:
    """Return the positions of the columns given by name, by position or as a mask."""
    if given is None or isinstance(given, str):
        return set()
    entries = list(given)
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if len(entries) != source.n_columns:
            raise ValueError(
                f"categorical_features is a mask of {len(entries)} columns, "
                f"but X has {source.n_columns}."
            )
        return set(np.flatnonzero(entries).tolist())
    positions: dict[Hashable, int] = {name: at for at, name in enumerate(source.names or ())}
    positions |= {at: at for at in range(source.n_columns) if at not in positions}
    for entry in entries:
        if entry not in positions:
            hint = suggest(entry, [name for name in positions if isinstance(name, str)])
            raise ValueError(
                f"categorical_features names {entry!r}, which is not a column of X.{hint}"
            )
    return {positions[entry] for entry in entries}
