"""Checks the arguments of `fit`, and turns them into a dataset, folds and constraints."""

import itertools
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from stagewise.context import Target
from stagewise.data.cell_formats import NumberFormat
from stagewise.data.scans import open_scan
from stagewise.data.source import Source, find_columns, listed, open_source
from stagewise.data.targets import collect
from stagewise.data.units import number_units
from stagewise.data.values import Levels, Numbers, Values, numbers_as_levels
from stagewise.dataset import Dataset, sample_rows
from stagewise.folds import Fold, check_folds, make_folds, require_few_folds, split_by_time
from stagewise.jit import Array
from stagewise.losses import BaseLoss

_ROWS_COMPARED, _FEWEST_NUMBERED = 2_000, 20


@dataclass(frozen=True)
class FitArguments:
    """A user's rows, not yet checked."""

    X: Any
    y: Any
    sample_weight: Any = None
    offset: Any = None
    exposure: Any = None
    groups: Any = None

    def collected(self) -> Self:
        """Return it with all but `X` in memory, where some of that is lazy."""
        vectors = {name: collect(values) for name, values in vars(self).items() if name != "X"}
        return replace(self, **vectors)


def is_distributed(X: Any) -> bool:
    """Say whether `X` is a Dask collection."""
    return hasattr(type(X), "__dask_graph__") and sys.modules["dask"].is_dask_collection(X)


def is_lazy(X: Any) -> bool:
    """Say whether `X` is a table that is read only on demand, such as a `LazyFrame`."""
    return hasattr(type(X), "collect")


def open_table(X: Any, names: Sequence[Hashable] | None = None) -> Source:
    """Open an `X` that is on this machine, unless it is open. Any `names` pick its columns."""
    if isinstance(X, Source):
        return X
    return open_scan(X, names) if is_lazy(X) else open_source(X, names)


def warn_of_reordered_index(given: FitArguments, stacklevel: int = 3) -> None:
    """Warn where pandas would pair the rows otherwise than by their positions."""
    if not nw.dependencies.is_pandas_dataframe(given.X):
        return
    rows = given.X.index
    for name, values in vars(given).items():
        index: Any = getattr(values, "index", None)
        if not hasattr(index, "equals") or len(index) != len(rows) or index.equals(rows):
            continue
        if rows.is_unique and index.is_unique and index.isin(rows).all():
            warnings.warn(
                f"The index of {name} has the labels of X's in another order, but rows are paired "
                f"by position. If that is a slip, pass {name}.loc[X.index].",
                stacklevel=stacklevel,
            )


def to_dataset(
    source: Source,
    given: FitArguments,
    target: Target,
    values: Array,
    kept: tuple[Array | None, Any],
) -> Dataset:
    """Check the target `values` against the loss, given what `read_weights` has `kept`."""
    weights, rows = kept
    target.require_form(values, given.y)
    target.loss.check(values)
    offsets = target.read_offsets(given.offset, given.exposure, source.n_rows)
    offsets = None if offsets is None else np.ascontiguousarray(offsets[:, rows])
    return Dataset(source, None if isinstance(rows, slice) else rows, values, weights, offsets)


def has_validation(given: FitArguments, training: FitArguments) -> bool:
    """Say whether there is a validation set, which must have the training set's arguments."""
    if all(value is None for value in vars(given).values()):
        return False
    if given.X is None or given.y is None:
        raise ValueError("it needs both X_val and y_val.")
    for name in "offset", "exposure":
        if (getattr(given, name) is None) != (getattr(training, name) is None):
            raise ValueError(f"pass both {name} and {name}_val, or neither.")
    return True


def require_width(source: Source, n_columns: int) -> None:
    """Refuse rows that have more or fewer columns than the training rows."""
    if source.n_columns != n_columns:
        raise ValueError(
            f"X has {source.n_columns} columns, but the training rows have {n_columns}."
        )


def match_classes(labels: Array, classes: Array) -> Array:
    """Return each label's position among the classes."""
    codes = {label: code for code, label in enumerate(classes)}
    distinct, places = (labels, ...) if labels.dtype == object else np.unique_inverse(labels)
    found = np.array([codes.get(label, -1) for label in distinct], np.int16)[places]
    if (unknown := labels[found < 0]).size:
        raise ValueError(
            f"y has {len(unknown):,} labels that no training row has, such as "
            f"{unknown[:1].tolist()[0]!r}. The classes are {listed(classes.tolist())}."
        )
    return found


def read_groups(groups: Any, n_rows: int, rows: Array | slice) -> Array:
    """Return a number for the group of some of the rows, in the order of first appearance."""
    source = open_source({"groups": groups})
    if source.n_rows != n_rows:
        raise ValueError(f"groups has {source.n_rows:,} values, but X has {n_rows:,} rows.")
    values = source.read(0, True)
    if not isinstance(values, Levels):
        values = numbers_as_levels(
            values.values if isinstance(values, Numbers) else values.microseconds
        )
    numbers: dict[Any, int] = {None: -1}
    merged = [numbers.setdefault(level, len(numbers)) for level in (*values.levels, None)]
    codes = np.array(merged)[values.codes[rows]]
    if missing := np.count_nonzero(codes < 0):
        raise ValueError(f"groups is missing in {missing:,} rows. Give each row a group.")
    return number_units(codes)


def find_group_columns(groups: Any, dataset: Dataset) -> set[int]:
    """Return the positions of the numeric columns that only name the `groups` of a `dataset`.

    A category that does so needs no search, since one group holds each of its levels.
    """
    source = dataset.source
    if groups is None or sparse.issparse(source.matrix):
        return set()
    numbers = dataset.unit_keys
    sample = dataset.take(sample_rows(len(dataset), _ROWS_COMPARED, 0))
    given, rows = open_source({"groups": groups}).read(0, True), sample.source_rows
    names, n_groups = _as_numbers(given, rows), numbers.max() + 1

    def names_groups(column: Values) -> bool:
        if not isinstance(column, Numbers) or np.ma.is_masked(column.values):
            return False
        values = np.asarray(column.values)
        if names is not None and np.array_equal(values, names):
            return True
        return n_groups >= _FEWEST_NUMBERED and _numbers_groups(values, sample.unit_keys, n_groups)

    part = source.take(rows)
    return {at for at in range(source.n_columns) if names_groups(part.read(at, True))}


def _as_numbers(groups: Values, rows: Array) -> Array | None:
    """Return the groups of some `rows`, if they are numbers or text that spells numbers."""
    if not isinstance(groups, Levels):
        return groups.values[rows] if isinstance(groups, Numbers) else None
    parsed = NumberFormat(".").parse([str(groups.levels[code]) for code in groups.codes[rows]])
    return parsed.values if parsed.fits.all() else None


def _numbers_groups(values: Array, groups: Array, n_groups: int) -> bool:
    """Say whether each group has a whole number of its own, with few gaps between them.

    A measure of each group, such as an income, would leave more.
    """
    if not (np.abs(values.astype(np.float64)) < 2**62).all() or (values % 1).any():
        return False
    pairs = np.unique(np.column_stack([values.astype(np.int64), groups]), axis=0)
    steps = np.diff(pairs[:, 0])
    is_one_to_one = steps.all() and len(np.unique(pairs[:, 1])) == len(pairs)
    is_tested = 1 < len(pairs) <= len(values) - _FEWEST_NUMBERED
    return bool(is_one_to_one and is_tested and steps.sum() // np.gcd.reduce(steps) < 3 * n_groups)


def read_folds(
    cv: Any,
    given: FitArguments,
    dataset: Dataset,
    loss: BaseLoss,
    seed: int,
    read_times: Callable[[], Array] | None,
) -> list[Fold]:
    """Return the folds that `cv` asks for. With a time column, a count makes forward folds."""
    X, y, groups = given.X, given.y, given.groups
    if cv is None:
        return []
    if isinstance(cv, Integral):
        if int(cv) > (n_units := dataset.n_units):
            units = "distinct rows" if dataset.has_units else "rows"
            units = units if groups is None else "groups"
            raise ValueError(f"cv is {cv}, but there are only {n_units:,} {units} to hold out.")
        require_few_folds(int(cv), len(dataset))
        if read_times is not None:
            return _make_forward_folds(dataset, read_times(), int(cv))
        return make_folds(dataset, int(cv), loss, seed)
    # A splitter only counts the rows of X, which a dict of columns or a scan would misstate.
    is_uncounted = isinstance(X, dict | Source) or is_lazy(X)
    rows = np.empty((dataset.source.n_rows, 0)) if is_uncounted else X
    if hasattr(cv, "get_n_splits"):
        require_few_folds(cv.get_n_splits(rows, y, groups), dataset.source.n_rows)
    pairs = cv.split(rows, y, groups) if hasattr(cv, "split") else cv
    return check_folds(pairs, dataset, None if groups is None else dataset.units)


def _make_forward_folds(dataset: Dataset, times: Array, n_folds: int) -> list[Fold]:
    windows = itertools.pairwise(np.linspace(0, 1, n_folds + 2)[1:].tolist())
    if len(folds := split_by_time(times, dataset.units, windows)) < n_folds:
        raise ValueError(
            f"cv is {n_folds}, but the times in time_column make only {len(folds)} forward folds, "
            "as rows of one time or group stay together. Lower it."
        )
    return [Fold(dataset.order(train), test) for train, test in folds]


def find_listed(argument: str, given: Any, source: Source) -> set[int]:
    """Return the positions of the columns given by name, by position or as a mask."""
    if given is None or isinstance(given, str):
        return set()
    entries = list(given)
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if len(entries) != source.n_columns:
            raise ValueError(
                f"{argument} is a mask of {len(entries)} columns, but X has {source.n_columns}."
            )
        return set(np.flatnonzero(entries).tolist())
    return set(find_columns(argument, dict.fromkeys(entries), source.labels))


def read_monotonic(given: Any, source: Source, target: Target) -> list[int] | None:
    """Return each column's direction, unless none has one."""
    if given is None:
        return None
    if hasattr(given, "items"):
        columns = find_columns("monotonic_cst", given.keys(), source.labels)
        values = [value for _, value in given.items()]
    elif len(columns := list(range(source.n_columns))) != len(values := list(given)):
        raise ValueError(
            f"monotonic_cst has {len(values):,} entries, but X has {source.n_columns:,} columns. "
            "Give one for each, or a dict by name."
        )
    directions = [0] * source.n_columns
    for column, value in zip(columns, values, strict=True):
        if not isinstance(value, Real) or isinstance(value, bool) or value not in (-1, 0, 1):
            raise ValueError(
                f"monotonic_cst must be 1 (rising), -1 (falling) or 0 for each column, but is "
                f"{value!r} for {source.labels[column]!r}."
            )
        directions[column] = int(float(value))
    if any(directions) and target.classes is not None and len(target.classes) > 2:
        raise ValueError(
            f"monotonic_cst needs two classes, not {len(target.classes):,}: they cannot all become "
            "likelier together. Fit one class against the rest, or give y a column for each."
        )
    return directions if any(directions) else None


def read_interactions(given: Any, source: Source) -> list[list[int]] | str | None:
    """Return each group's columns, or the word that stands for them."""
    if given is None or isinstance(given, str):
        return given
    for group in given:
        if isinstance(group, str | Mapping) or not isinstance(group, Iterable):
            raise ValueError(
                f"interaction_cst must be a list of lists of columns, but holds {group!r}."
            )
    return [sorted(find_columns("interaction_cst", group, source.labels)) for group in given]
