"""Opens a user's `X`: an array, a sparse matrix, a frame or a dict of columns."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, NoReturn

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from stagewise.data.frames import (
    as_frame,
    as_series,
    can_pick_rows,
    from_series,
    is_arrow,
    is_pandas_array,
)
from stagewise.data.joining import take_values
from stagewise.data.values import Values, from_array
from stagewise.jit import Array
from stagewise.params.declaration import suggest
from stagewise.params.limits import MAX_COLUMNS, MAX_ROWS, require_within
from stagewise.partitions import Partitions, in_memory

ARRAY_TYPES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
)


@dataclass(frozen=True)
class Source:
    """A table whose columns are read only when asked for."""

    n_rows: int
    n_columns: int
    names: tuple[Hashable, ...] | None
    read: Callable[[int, bool], Values]
    """Takes a column's position, and whether it is known to be categorical."""
    take: Callable[[slice | Array], "Source"]
    """Opens some of its rows."""
    matrix: Any = None
    """The whole table, if it is one array or CSR matrix of numbers."""
    is_in_memory: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not self.n_columns or not self.n_rows:
            raise ValueError(f"X has no {'rows' if self.n_columns else 'columns'}.")
        require_within(self.n_rows, MAX_ROWS, "X has {} rows")
        require_within(self.n_columns, MAX_COLUMNS, "X has {} columns")

    def read_once(self, categorical: Set[int] | None = None) -> "Source":
        """Return a source that keeps what it reads. `categorical` may fix which are levels."""
        if categorical is None:
            return replace(self, read=functools.cache(self.read))
        read = functools.cache(lambda position: self.read(position, position in categorical))
        return replace(self, read=lambda position, _: read(position))

    def partitions(self) -> Partitions["Source"]:
        """Return its rows as sources in memory, of which it may be the only one."""
        return in_memory(self)

    def map_partitions(self, step: Callable[["Source"], "Source"]) -> "Source":
        """Return what a `step` that keeps the rows and columns makes of each partition."""
        return step(self)

    def iter_partitions(self) -> Iterator[tuple[slice, "Source"]]:
        """Yield each partition's rows and source, if they are on this machine."""
        yield slice(0, self.n_rows), self

    def loaded(self) -> "Source":
        """Return it with all its rows in memory."""
        return self

    def without_values(self, n_rows: int | None = None) -> "Source":
        """Return a source that has only its columns' names, and its rows or else `n_rows`."""
        return empty_source(n_rows or self.n_rows, self.n_columns, self.names)

    def with_reader(self, read: Callable[[int, bool], Values]) -> "Source":
        """Return a source of this shape, whose `take` picks rows after `read` gives a column."""

        def take(rows: slice | Array) -> Source:
            narrowed = empty_source(len(np.arange(self.n_rows)[rows]), self.n_columns, self.names)
            return narrowed.with_reader(lambda *column: take_values(read(*column), rows))

        return replace(self, read=read, take=take)

    @property
    def is_distributed(self) -> bool:
        return self.partitions().is_remote

    @property
    def is_matrix(self) -> bool:
        return self.matrix is not None

    @property
    def array_type(self) -> str | None:
        """One of `ARRAY_TYPES`, if it is an array or sparse matrix of plain numbers."""
        matrix = self.matrix
        if matrix is None or (np.ma.is_masked(matrix) and matrix.dtype.kind != "f"):
            return None  # Integers alone could not say what is missing.
        return matrix.dtype.name if matrix.dtype.name in ARRAY_TYPES else "float64"

    @property
    def labels(self) -> tuple[Hashable, ...]:
        return label_columns(self.names, self.n_columns)

    def name(self, column: int) -> Hashable:
        """Return what to call a column in a message."""
        return column if self.names is None else self.names[column]


class SourceRows(NamedTuple):
    """The rows of a source in memory that take part in a fit."""

    source: Source
    rows: Array | None
    """Their positions in the source, where they are not all of it."""
    units: Array | None = None
    """`Dataset.units` of these rows."""

    @property
    def n_rows(self) -> int:
        return self.source.n_rows if self.rows is None else len(self.rows)

    def narrow(self, values: Array) -> Array:
        """Return the `values` of these rows, given those of all the source's."""
        return values if self.rows is None else values[self.rows]

    def read(self, position: int, categorical: bool) -> Values:
        """Return these rows of the column at `position`."""
        return take_values(self.source.read(position, categorical), self.rows)


def empty_source(n_rows: int, n_columns: int, names: tuple[Hashable, ...] | None) -> Source:
    """Return a source that has a shape and `names`, but no values."""
    return Source(n_rows, n_columns, names, _refuse_reading, _refuse_reading)


def _refuse_reading(*asked: object) -> NoReturn:
    raise AssertionError("These rows are not in memory.")


def label_columns(names: tuple[Hashable, ...] | None, n_columns: int) -> tuple[Hashable, ...]:
    """Return the columns' names, or `x0`, `x1` and so on for an array."""
    return names or tuple(f"x{position}" for position in range(n_columns))


def find_columns(argument: str, entries: Iterable[Any], labels: Sequence[Hashable]) -> list[int]:
    """Return the positions of the columns that an argument gives by name or by position."""
    positions: dict[Hashable, int] = {at: at for at in range(len(labels))}
    positions |= {name: at for at, name in enumerate(labels)}
    found: dict[int, None] = {}
    for entry in entries:
        is_key = isinstance(entry, Hashable) and not isinstance(entry, bool | np.bool_)
        if not is_key or entry not in positions:
            hint = suggest(entry, (one for one in labels if isinstance(one, str)))
            raise ValueError(
                f"{argument} names {entry!r}, which is neither a column of X nor a position from 0 "
                f"to {len(labels) - 1}.{hint}"
            )
        if positions[entry] in found:
            raise ValueError(f"{argument} names column {labels[positions[entry]]!r} twice.")
        found[positions[entry]] = None
    return list(found)


def open_source(data: Any, wanted: Sequence[Hashable] | None = None) -> Source:
    """Wrap `X`. Where its columns have names, `wanted` picks and orders them."""
    if sparse.issparse(data):
        return _open_sparse(data)
    data = _as_mapping(data, wanted)
    if isinstance(data, Mapping):
        names = choose_names(data.keys(), wanted)
        return _open_columns(names, [_as_column(name, data[name]) for name in names])
    if is_frame(data):
        return _open_frame(data, wanted)
    if hasattr(data, "__dask_graph__"):
        raise TypeError(
            "X is a Dask collection, which only fit, score, evaluate and the methods that return "
            "one array for the rows can take. Pass a sample that is in memory, such as "
            "X.partitions[0].compute()."
        )
    if hasattr(data, "collect") or hasattr(data, "compute"):
        raise TypeError(f"X is a lazy {type(data).__name__}. Collect it into memory first.")
    return _open_array(data)


def _as_mapping(data: Any, wanted: Sequence[Hashable] | None) -> Any:
    """Return records, or one row of a frame, as a dict of columns, and anything else as it is."""
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        if not all(isinstance(record, Mapping) for record in data):
            raise TypeError("X mixes records with other rows. Make each of them a dict.")
        # JSON often leaves out what is missing.
        names = choose_names(dict.fromkeys(itertools.chain.from_iterable(data)), wanted)
        return {name: [record.get(name) for record in data] for name in names}
    if wanted and hasattr(data, "_asdict"):
        return data._asdict()
    if wanted and nw.dependencies.is_pandas_series(data) and wanted[0] in data.index:
        _require_unique(data.index)
        return dict(data.items())
    return data


def _open_frame(data: Any, wanted: Sequence[Hashable] | None) -> Source:
    _require_unique(getattr(data, "column_names", None) or data.columns)
    frame = as_frame(data)
    names = choose_names(frame.columns, wanted)

    def read(column: int, categorical: bool) -> Values:
        return from_series(frame.get_column(names[column]), categorical)

    def take(rows: slice | Array) -> Source:
        if isinstance(rows, slice) or can_pick_rows(frame):
            return _open_frame(frame[rows].to_native(), names)
        return empty_source(len(frame), len(names), names).with_reader(read).take(rows)

    return Source(len(frame), len(names), names, read, take)


def _open_array(data: Any) -> Source:
    matrix = keep_types(data)
    # A plain matrix of floats has nothing to check, and asking would slow a small fit.
    if type(data) is not np.ndarray or data.ndim != 2 or not data.size or data.dtype.kind != "f":
        matrix = check_array(matrix, dtype=None, ensure_all_finite=False, input_name="X")
    if np.ma.isMaskedArray(data):
        matrix = np.ma.array(matrix, mask=data.mask)

    def read(column: int, categorical: bool) -> Values:
        return from_array(column, matrix[:, column], categorical)

    n_rows, n_columns = matrix.shape
    numbers = matrix if matrix.dtype.kind in "biuf" else None
    return Source(n_rows, n_columns, None, read, lambda rows: _open_array(matrix[rows]), numbers)


def _open_sparse(data: Any) -> Source:
    matrix = sparse.csr_array(check_array(data, "csr", ensure_all_finite=False, input_name="X"))
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()

    def read(column: int, categorical: bool) -> Values:
        raise ValueError(
            f"X is sparse, but column {column} is not one of plain numbers. Pass a frame instead."
        )

    n_rows, n_columns = matrix.shape
    return Source(n_rows, n_columns, None, read, lambda rows: _open_sparse(matrix[rows]), matrix)


def _open_columns(names: tuple[Hashable, ...], columns: list[Any]) -> Source:
    if len(lengths := {len(column) for column in columns}) > 1:
        raise ValueError(f"The columns of X differ in length: {min(lengths)} to {max(lengths)}.")

    def read(column: int, categorical: bool) -> Values:
        if isinstance(values := columns[column], nw.Series):
            return from_series(values.alias(str(names[column])), categorical)
        return from_array(names[column], values, categorical)

    def take(rows: slice | Array) -> Source:
        series = (column for column in columns if isinstance(column, nw.Series))
        if isinstance(rows, slice) or all(map(can_pick_rows, series)):
            return _open_columns(names, [column[rows] for column in columns])
        return empty_source(max(lengths), len(names), names).with_reader(read).take(rows)

    return Source(max(lengths, default=0), len(names), names, read, take)


def _as_column(name: Hashable, values: Any) -> Any:
    if is_series(values):
        return as_series(values)
    column = keep_types([values] if isinstance(values, str) else values)
    column = np.atleast_1d(column)
    if column.ndim > 1:
        raise ValueError(f"Column {name!r} must be one-dimensional, not of shape {column.shape}.")
    return column


def _require_unique(names: Iterable[Hashable]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"X has more than one column named {listed(repeated)}. Rename them.")


def choose_names(present: Iterable[Any], wanted: Sequence[Hashable] | None) -> tuple[Any, ...]:
    """Return the wanted columns, which must be present, as `X` spells them, or else all."""
    if wanted is None:
        return tuple(present)
    available = set(present)
    if available.issuperset(wanted):
        return tuple(wanted)
    found = match_rewritten(available, wanted)
    if absent := [name for name in wanted if name not in available and name not in found]:
        raise ValueError(f"X lacks columns that the model was fitted on: {listed(absent)}.")
    return tuple(found.get(name, name) for name in wanted)


def match_rewritten(present: Set[Any], wanted: Iterable[Hashable]) -> dict[Hashable, Any]:
    """Return the columns that another library's file would call by `wanted` names that are absent.

    Both LightGBM and XGBoost make every name text, and LightGBM turns spaces into underscores.
    """
    spellings, names = defaultdict(list), set(wanted)
    absent = names - present
    for name in present - names:
        spellings[str(name).replace(" ", "_")].append(name)
    return {name: one[0] for name, one in spellings.items() if name in absent and not one[1:]}


def listed(names: Sequence[Hashable], most: int = 10) -> str:
    """Spell out the first few names, and count the rest."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def is_frame(data: Any) -> bool:
    """Say whether this is any library's data frame. Narwhals is slow to rule out an array."""
    if isinstance(data, np.ndarray):
        return False
    return nw.dependencies.is_into_dataframe(data) or is_arrow(data, "RecordBatch")


def is_series(data: Any) -> bool:
    """Say whether this is a column of any library's data frame, or the array inside one."""
    if isinstance(data, np.ndarray):
        return False
    is_array = is_arrow(data, "Array") or is_pandas_array(data)
    return is_array or nw.dependencies.is_into_series(data)


def keep_types(values: Any) -> Array:
    """Make an array without letting NumPy spell numbers and NaN as text when words are near."""
    if isinstance(values, np.ma.MaskedArray):
        return values
    if isinstance(values, list | tuple):
        # An array of text would also give every cell the size of the longest.
        objects = np.asarray(values, object)
        if any(issubclass(kind, str) for kind in set(map(type, objects.flat))):
            return objects
    array = np.asarray(values)
    converted = array.dtype.kind == "U" and not isinstance(values, np.ndarray)
    return np.asarray(values, object) if converted else array
