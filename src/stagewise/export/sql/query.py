"""A query as a chain of steps, each of which selects from the one before, and table lookups."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stagewise.export.sql.dialect import Dialect
from stagewise.export.sql.duckdb import spell_list
from stagewise.export.sql.postgresql.dialect import PostgreSQL
from stagewise.export.sql.postgresql.syntax import spell_array
from stagewise.export.sql.sqlite import SQLite
from stagewise.export.sql.syntax import SOURCE, fold
from stagewise.jit import Array

_JOINS_A_STEP = 16
"""SQLite allows 64, and plans a long chain of steps slowly."""
_WORD_BITS = 63


class _Step(NamedTuple):
    carried: list[str]
    made: Mapping[str, str]
    join: str


class Query:
    """The steps so far. A step passes on every column that it does not replace or drop."""

    def __init__(self, dialect: Dialect, table: str) -> None:
        self.dialect, self._table = dialect, table
        self._kept: dict[str, str] = {}
        self._steps: list[_Step] = []
        self._constants: list[str] = []
        self._columns: dict[str, None] = {}
        self._prefix = "step"
        while self._prefix.encode() in fold(table):  # A step would hide a table of its name.
            self._prefix += "_"

    @property
    def first_step(self) -> str:
        """Its name. A join may read it, since DuckDB stores it if there is one."""
        return f"{self._prefix}0"

    def keep(self, name: str) -> str:
        """Before the first step, return the expression for a user's column in the result."""
        self._kept[alias := f"kept{len(self._kept)}"] = self.dialect.column(name)
        return alias

    def add(self, made: Mapping[str, str], drop: Iterable[str] = (), join: str = "") -> None:
        """Add a step that makes some columns, given as an expression for each name."""
        made = made if self._steps else {**self._kept, **made}
        gone = {*drop, *made}
        carried = [name for name in self._columns if name not in gone]
        self._columns = dict.fromkeys([*carried, *made])
        self.dialect.require_width(len(self._columns))
        if made:
            self._steps.append(_Step(carried, made, join))

    def add_constants(self, columns: Sequence[str], select: str) -> str:
        """Add a table that steps may join, and return its name."""
        name = f"{self._prefix}data{len(self._constants)}"
        self._constants.append(f"{name}({', '.join(columns)}) AS (\n{select}\n)")
        return name

    def finish(self, results: Sequence[tuple[str, str]]) -> str:
        """Return the text, given the title and expression of each column of the result."""
        is_sorted = self.dialect.joins_reorder and any(step.join for step in self._steps)
        parts, before = list(self._constants), f"{self._table} AS {SOURCE}"
        for number, (carried, made, join) in enumerate(self._steps):
            columns = [f"{expression} AS {name}" for name, expression in made.items()]
            if is_sorted:
                columns.append("place" if number else "row_number() OVER () AS place")
            listed = ",\n  ".join(filter(None, [", ".join(carried), *columns]))
            source = " ".join(filter(None, [before, join, self.dialect.barrier]))
            # Numbering takes one thread, which would otherwise run all the later steps too.
            stored = "MATERIALIZED " if is_sorted and not number else ""
            before = f"{self._prefix}{number}"
            parts.append(f"{before} AS {stored}(\nSELECT {listed}\nFROM {source}\n)")
        titled, steps = self._list_titled(results), ",\n".join(parts)
        order = "\nORDER BY scored.place" if is_sorted else ""
        return f"SELECT {titled}\nFROM (WITH {steps}\nSELECT * FROM {before}) AS scored{order}"

    def _list_titled(self, results: Sequence[tuple[str, str]]) -> str:
        self.dialect.require_titles([title for title, _ in results])
        return ",\n  ".join(f"{value} AS {self.dialect.quote(title)}" for title, value in results)


@dataclass
class KeyedTable:
    """Columns of integers, and the expression that chooses their row."""

    key: str
    spellings: Sequence[Sequence[str]]
    """Those of each known key. In DuckDB each has one, as has a number in PostgreSQL."""
    order: Sequence[int] = ()
    """The known keys' positions in ascending order, unless they ascend as they are."""
    columns: dict[str, Array] = field(default_factory=dict)
    """Each has an entry for every known key, one for other keys, and perhaps one for NULL."""
    is_text: bool = False
    _word: str = ""
    _n_bits: int = _WORD_BITS
    """The column that `pack` is filling, and how much of it is taken."""

    @property
    def ascending(self) -> list[int]:
        """The known keys' positions in ascending order."""
        return [*(self.order or range(len(self.spellings)))]

    def pack(self, name: str, codes: Array) -> str:
        """Put `codes` into a column's spare bits, or else a new one called `name`.

        Return the expression that reads them.
        """
        width = max(1, int(codes.max()).bit_length())
        if self._n_bits + width > _WORD_BITS:
            self._word, self._n_bits, self.columns[name] = name, 0, np.zeros_like(codes)
        shift, self._n_bits = self._n_bits, self._n_bits + width
        self.columns[self._word] |= codes << shift
        return f"(({self._word}>>{shift})&{2**width - 1})"


def add_lookups(query: Query, tables: Sequence[KeyedTable]) -> None:
    """Add the columns of some tables, none of whose keys comes from another."""
    for table in (one for one in tables if not one.spellings):  # Text may have no levels.
        choice = f"CASE WHEN {table.key} IS NULL THEN"
        query.add(
            {name: f"{choice} {one[-1]} ELSE {one[0]} END" for name, one in table.columns.items()}
        )
    tables = [table for table in tables if table.spellings]
    if isinstance(query.dialect, SQLite):
        for first in range(0, len(tables), _JOINS_A_STEP):
            joined = [_join(query, table) for table in tables[first : first + _JOINS_A_STEP]]
            made = {name: entry for _, columns in joined for name, entry in columns.items()}
            query.add(made, join="\n".join(join for join, _ in joined))
    elif isinstance(query.dialect, PostgreSQL):
        _subscript(query, query.dialect, tables)
    else:
        _bisect(query, tables)


def _join(query: Query, table: KeyedTable) -> tuple[str, dict[str, str]]:
    """Return a join, and the columns that it gives."""
    n_known = len(table.spellings)
    places = np.repeat(np.arange(n_known), list(map(len, table.spellings)))
    keys = (spelling for spellings in table.spellings for spelling in spellings)
    rows = zip(keys, *(one[places].tolist() for one in table.columns.values()), strict=True)
    listed = ",\n".join(f"({','.join(map(str, row))})" for row in rows)
    found = [f"found{at}" for at in range(len(table.columns))]
    # Some versions' estimate of a long VALUES overflows, and they then scan it for every row.
    # Grouping replaces the estimate, and so keeps the index.
    name = query.add_constants(["known", *found], f"SELECT * FROM (VALUES {listed}) GROUP BY 1")
    made = {
        column: f"CASE WHEN {table.key} IS NULL THEN {values[-1]} "
        f"ELSE coalesce({name}.{entry}, {values[n_known]}) END"
        for entry, (column, values) in zip(found, table.columns.items(), strict=True)
    }
    return f"LEFT JOIN {name} ON {name}.known = {table.key}", made


def _subscript(query: Query, dialect: PostgreSQL, tables: Sequence[KeyedTable]) -> None:
    """PostgreSQL bisects a JSON object's keys, and an array of numbers, with one call."""
    places, made = {}, {}
    for table in tables:
        place, n_known = f"place_{next(iter(table.columns))}", len(table.spellings)
        if table.is_text:
            order = list(range(n_known))
            found = dialect.find_text(table.key, table.spellings)
        else:
            order = table.ascending
            found = dialect.find_number(table.key, [table.spellings[at][0] for at in order])
        for name, entries in table.columns.items():
            listed = np.concatenate([entries[order], entries[[n_known, -1]]])
            made[name] = f"({spell_array(listed)})[{place}]"
        places[place] = (
            f"CASE WHEN {table.key} IS NULL THEN {n_known + 2} "
            f"ELSE coalesce({found}, {n_known + 1}) END"
        )
    query.add(places)
    query.add(made, drop=places)


def _bisect(query: Query, tables: Sequence[KeyedTable]) -> None:
    """DuckDB would take minutes to plan hundreds of joins. Beyond a list's ends it finds NULL."""
    lists, lasts, places = {}, {}, {}
    made: dict[str, str] = {}
    for number, table in enumerate(tables):
        keys, last, n_known = f"keys{number}", f"last{number}", len(table.spellings)
        order = table.ascending
        lists[keys] = f"[{','.join(table.spellings[at][0] for at in order)}]"
        strides = [2**power for power in reversed(range(n_known.bit_length()))]
        step = f"CASE WHEN {keys}[low + stride] <= {table.key} THEN low + stride ELSE low END"
        lasts[last] = f"list_reduce({strides}, lambda low, stride: {step}, 0)"
        places[last] = (
            f"CASE WHEN {table.key} IS NULL THEN -1 WHEN {keys}[{last}] = {table.key} THEN {last} "
            f"ELSE {n_known + 1} END"
        )
        for name, entries in table.columns.items():
            made[name] = f"{spell_list(np.append(entries[order], entries[n_known:]))}[{last}]"
    query.add(lists)
    query.add(lasts)
    query.add(places, drop=lists)
    query.add(made, drop=places)
