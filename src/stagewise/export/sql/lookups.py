"""Looks keys up in long tables of constants."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stagewise.export.sql.duckdb import spell_list
from stagewise.export.sql.query import Query
from stagewise.export.sql.sqlite import SQLite
from stagewise.jit import Array

_JOINS_A_STEP = 16
"""SQLite allows 64, and plans a long chain of steps slowly."""
_WORD_BITS = 63


@dataclass
class KeyedTable:
    """Columns of integers, and the expression that chooses their row."""

    key: str
    spellings: Sequence[Sequence[str]]
    """Those of each known key. In DuckDB each has one."""
    order: Sequence[int] = ()
    """The known keys' positions in ascending order, unless they ascend as they are."""
    columns: dict[str, Array] = field(default_factory=dict)
    """Each has an entry for every known key, one for other keys, and perhaps one for NULL."""
    _word: str = ""
    _n_bits: int = _WORD_BITS
    """The column that `pack` is filling, and how much of it is taken."""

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

    @property
    def keys(self) -> list[str]:
        return [spelling for own in self.spellings for spelling in own]


def add_lookups(query: Query, tables: Sequence[KeyedTable]) -> None:
    """Add the columns of some tables, none of whose keys comes from another."""
    if isinstance(query.dialect, SQLite):
        for first in range(0, len(tables), _JOINS_A_STEP):
            joined = [_join(query, table) for table in tables[first : first + _JOINS_A_STEP]]
            made = {name: entry for _, own in joined for name, entry in own.items()}
            query.add(made, join="\n".join(join for join, _ in joined))
    else:
        _bisect(query, tables)


def _join(query: Query, table: KeyedTable) -> tuple[str, dict[str, str]]:
    """Return a join, and the columns that it gives."""
    n_known = len(table.spellings)
    places = np.repeat(np.arange(n_known), list(map(len, table.spellings)))
    rows = zip(table.keys, *(own[places].tolist() for own in table.columns.values()), strict=True)
    values = ",\n".join(f"({','.join(map(str, row))})" for row in rows)
    found = [f"found{at}" for at in range(len(table.columns))]
    # Some versions' estimate of a long VALUES overflows, and they then scan it for every row.
    # Grouping replaces the estimate, and so keeps the index.
    name = query.add_constants(["known", *found], f"SELECT * FROM (VALUES {values}) GROUP BY 1")
    made = {
        column: f"CASE WHEN {table.key} IS NULL THEN {own[-1]} "
        f"ELSE coalesce({name}.{entry}, {own[n_known]}) END"
        for entry, (column, own) in zip(found, table.columns.items(), strict=True)
    }
    return f"LEFT JOIN {name} ON {name}.known = {table.key}", made


def _bisect(query: Query, tables: Sequence[KeyedTable]) -> None:
    """DuckDB would take minutes to plan hundreds of joins. Beyond a list's ends it finds NULL."""
    lists, lasts, places = {}, {}, {}
    made: dict[str, str] = {}
    for number, table in enumerate(tables):
        keys, last, n_known = f"keys{number}", f"last{number}", len(table.spellings)
        order = [*(table.order or range(n_known))]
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
