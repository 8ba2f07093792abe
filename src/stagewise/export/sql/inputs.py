"""The steps from the user's columns to the codes of the inputs that trees split.

`CodeWriter._add_code` has a method for each class of column and of derived input.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import singledispatchmethod
from typing import Any

import numpy as np

from stagewise.data.columns import (
    CategoryColumn,
    Column,
    IgnoredColumn,
    LevelColumn,
    NumberColumn,
    TemporalColumn,
)
from stagewise.data.derived import Derived, Difference, Lookup, Ratio, Sum
from stagewise.data.derived_kernel import PAIR_STRIDE, VELTKAMP_FACTOR
from stagewise.data.imported_columns import LARGEST_ZERO, GroupedColumn, ZeroMissingColumn
from stagewise.data.schema import Schema
from stagewise.data.text.column import TextColumn
from stagewise.export.fields import Field, InputPlace, cannot_export, list_inputs
from stagewise.export.sql.cells import add_hashing, measure_cell, read_cells
from stagewise.export.sql.dialect import Dialect
from stagewise.export.sql.query import KeyedTable, Query, add_lookups
from stagewise.export.sql.reading import (
    LevelKeys,
    calendar_part,
    find_level_keys,
    local_time,
    read_levels,
    read_numbers,
    read_times,
)
from stagewise.export.sql.sqlite import SQLite
from stagewise.export.sql.trees import FlatForest, code_name
from stagewise.export.sql.words import add_word_scores
from stagewise.export.text import find_measure, reads_words, require_encoding, require_plain_levels
from stagewise.jit import Array


class CodeWriter:
    """Gathers what the codes need, so that no other column is read and none is read twice."""

    def __init__(self, dialect: Dialect, schema: Schema, trees: FlatForest) -> None:
        self._dialect, self._schema, self._trees = dialect, schema, trees
        self._read: dict[str, str] = {}
        self._keys: dict[str, str] = {}
        """The expressions that replace categories' text with its keys."""
        self._terms: dict[str, str] = {}
        """The name of each expression that clips a column for derived inputs."""
        self._computed: dict[str, str] = {}
        self._level_tables: dict[int, KeyedTable] = {}
        self._derived_tables: dict[Lookup, KeyedTable] = {}
        self._hashed: dict[str, TextColumn] = {}
        """The columns with hashed levels, by the name of their text."""
        self._scored: dict[int, dict[str, int]] = defaultdict(dict)
        """For each column whose words are read: the names and parts of the inputs that do."""
        self._codes: dict[str, str] = {}
        self.packed: dict[int, str] = {}
        """The expression for each input's code that shares a column with others."""
        self._alike = defaultdict(list)
        for label in map(str, schema.labels):
            self._alike[self._dialect.fold(label)].append(label)

    def add_codes(self, query: Query, carried: Mapping[str, str]) -> None:
        """Begin a query. Its first step also makes the `carried` columns."""
        inputs = list_inputs(self._schema)
        for input_number in self._trees.thresholds:
            self._add_code(*inputs[input_number])
        query.add({**carried, **self._read})
        for name, column in self._hashed.items():
            add_hashing(query, column, name)
        query.add(self._keys | {name: term for term, name in self._terms.items()})
        query.add(self._computed, drop=self._terms.values())
        add_lookups(query, list(self._level_tables.values()))
        add_lookups(query, list(self._derived_tables.values()))
        for at, parts in self._scored.items():
            add_word_scores(query, self._field(at).column, _cell_name(at), _entry_name(at), parts)
        entries = map(_entry_name, self._level_tables)
        scores = (name for parts in self._scored.values() for name in parts)
        query.add(self._codes, drop=[*self._read, *self._computed, *entries, *scores])

    @singledispatchmethod
    def _add_code(self, origin: Column | Derived, place: InputPlace) -> None:
        raise cannot_export("SQL", self._schema, place)

    @_add_code.register
    def _(self, column: NumberColumn, place: InputPlace) -> None:
        if self._trees.thresholds[place.number].dtype.kind == "f":
            self._code_value(place.number, self._number(place.position))
        else:
            whole = read_numbers(self._dialect, self._field(place.position), as_whole=True)
            self._read[name := f"whole{place.position}"] = whole
            self._code_value(place.number, name)

    @_add_code.register
    def _(self, column: ZeroMissingColumn, place: InputPlace) -> None:
        value, zero = self._number(place.position), self._dialect.number(LARGEST_ZERO)
        name = f"nonzero{place.position}"
        self._computed[name] = f"CASE WHEN abs({value}) > {zero} THEN {value} END"
        self._code_value(place.number, name)

    @_add_code.register
    def _(self, column: IgnoredColumn, place: InputPlace) -> None:
        self._codes[code_name(place.number)] = "0"

    @_add_code.register
    def _(self, column: CategoryColumn, place: InputPlace) -> None:
        entry, n_entries = self._entry(place.position), len(column.levels) + 2
        code, unseen = (
            self._dialect.remainder(f"({entry} + 1)", n_entries),
            column.n_direct_levels + 1,
        )
        if column.n_direct_levels < len(column.levels):
            code = f"CASE WHEN {code} > {unseen} THEN {unseen} ELSE {code} END"
        self._codes[code_name(place.number)] = code

    @_add_code.register
    def _(self, column: LevelColumn, place: InputPlace) -> None:
        table = self._level_table(place.position)
        self._code_table(place.number, table, column.entry_inputs[place.part])

    @_add_code.register
    def _(self, column: GroupedColumn, place: InputPlace) -> None:
        codes = column.group_bits(place.part).astype(np.int64)
        if column.has_names:
            self._add_to_table(place.number, self._level_table(place.position), codes)
        else:
            by_range = np.append(codes[column.code_entries.astype(np.intp)], 0)
            self._add_to_table(place.number, self._range_table(column, place.position), by_range)

    @_add_code.register
    def _(self, column: TextColumn, place: InputPlace) -> None:
        (number, position, part), name = place, f"text{place.number}"
        if isinstance(self._dialect, SQLite):
            require_encoding("SQLite", self._field(position), part)
        if measure := find_measure(column, part):
            self._computed[name] = measure_cell(self._dialect, self._cell(position), measure)
            self._code_value(number, name)
        elif reads_words(column, part):
            self._cell(position)
            self._entry(position)
            self._scored[position][name] = part
            self._code_value(number, name)
        else:
            self._code_table(number, self._level_table(position), column.tables[part])

    @_add_code.register
    def _(self, column: TemporalColumn, place: InputPlace) -> None:
        dialect, time = self._dialect, self._time(place.position)
        if place.part:
            if (local := f"local{place.position}") not in self._computed:
                self._computed[local] = local_time(dialect, self._field(place.position), time)
            time = calendar_part(dialect, column.parts[place.part], local)
        self._code_value(place.number, time)

    @_add_code.register
    def _(self, derived: Sum, place: InputPlace) -> None:
        terms = [self._term(derived, at) for at in range(len(derived.columns))]
        bounds = np.abs(np.column_stack([derived.limits, derived.fills])).max(axis=1)
        total = self._dialect.weighted_sum(derived.weights.tolist(), terms, bounds.tolist())
        self._code_derived(place.number, total)

    @_add_code.register
    def _(self, derived: Ratio, place: InputPlace) -> None:
        # An engine may stop at a division by zero, or make NULL of it.
        above, below = self._term(derived, 0), self._term(derived, 1)
        extreme = f"{above} * {self._dialect.number(math.inf)}"
        ratio = (
            f"CASE WHEN {below} = 0 THEN {extreme} ELSE {self._dialect.divide(above, below)} END"
        )
        self._code_derived(place.number, ratio)

    @_add_code.register
    def _(self, derived: Difference, place: InputPlace) -> None:
        self._code_derived(place.number, " - ".join(map(self._time, derived.columns.tolist())))

    @_add_code.register
    def _(self, derived: Lookup, place: InputPlace) -> None:
        if derived not in self._derived_tables:
            self._derived_tables[derived] = self._derived_table(derived)
        values = derived.tables[place.part, np.append(derived.list_matches()[1], len(derived.keys))]
        self._code_table(place.number, self._derived_tables[derived], values)

    def _code_derived(self, input_number: int, value: str) -> None:
        self._computed[name := f"derived{input_number}"] = self._dialect.without_nan(value)
        self._code_value(input_number, name)

    def _code_value(self, input_number: int, value: str) -> None:
        code = self._dialect.code(value, self._trees.thresholds[input_number])
        self._codes[code_name(input_number)] = f"CASE WHEN {value} IS NULL THEN 0 ELSE {code} END"

    def _code_table(self, input_number: int, table: KeyedTable, entries: Array) -> None:
        """Trees only compare a statistic with thresholds, so its code can stand in the query."""
        codes = np.searchsorted(self._trees.thresholds[input_number], entries, side="right") + 1
        self._add_to_table(input_number, table, np.where(np.isnan(entries), 0, codes))

    def _add_to_table(self, input_number: int, table: KeyedTable, codes: Array) -> None:
        if len(self._trees.thresholds) > self._dialect.packs_above:
            self.packed[input_number] = table.pack(code_name(input_number), codes)
        else:
            table.columns[code_name(input_number)] = codes

    def _field(self, position: int) -> Field[Any]:
        field = Field.of(self._schema, position)
        others = list(self._alike[self._dialect.fold(field.name)])
        others.remove(field.name)
        self._dialect.require_distinct(field.name, others, "which the model was also fitted on")
        return field

    def _number(self, position: int) -> str:
        name = f"number{position}"
        if name not in self._read:
            self._read[name] = read_numbers(self._dialect, self._field(position))
        return name

    def _time(self, position: int) -> str:
        name = f"time{position}"
        if name not in self._read:
            self._read[name] = read_times(self._dialect, self._field(position))
        return name

    def _cell(self, position: int) -> str:
        name = _cell_name(position)
        if name not in self._read:
            self._read[name] = read_cells(self._dialect, self._field(position))
        return name

    def _term(self, derived: Derived, place: int) -> str:
        """Name the column at `place` in `derived`, clipped, and for a sum with its fill."""
        number, value = self._dialect.number, self._number(int(derived.columns[place]))
        low, high = map(number, derived.limits[place].tolist())
        cases = f"WHEN {value} < {low} THEN {low} WHEN {value} > {high} THEN {high}"
        term = f"CASE {cases} ELSE {value} END"
        if isinstance(derived, Sum):
            term = f"coalesce({term}, {number(float(derived.fills[place]))})"
        return self._terms.setdefault(term, f"term{len(self._terms)}")

    def _levels(self, position: int) -> LevelKeys:
        """Return the name of a category's keys, and those of its levels."""
        field, name = self._field(position), f"level{position}"
        if isinstance(self._dialect, SQLite):
            require_plain_levels("SQLite", field)
        if isinstance(field.column, TextColumn) and field.column.has_hashed_levels:
            self._hashed[name] = field.column
        self._read[name] = read_levels(self._dialect, field)
        found = find_level_keys(self._dialect, field, name)
        if found.key != name:
            self._keys[name] = found.key
        return found._replace(key=name)

    def _level_table(self, position: int) -> KeyedTable:
        if position not in self._level_tables:
            is_text = "text" in self._field(position).column.families
            self._level_tables[position] = KeyedTable(*self._levels(position), is_text=is_text)
        return self._level_tables[position]

    def _range_table(self, column: GroupedColumn, position: int) -> KeyedTable:
        """Return a table with a row for each range of numbers. Any other key is the last range."""
        if position not in self._level_tables:
            value, name = self._number(position), f"range{position}"
            found = self._dialect.code(value, column.code_edges)
            self._computed[name] = f"CASE WHEN {value} IS NOT NULL THEN {found} END"
            keys = [[str(number + 1)] for number in range(len(column.code_edges))]
            self._level_tables[position] = KeyedTable(name, keys)
        return self._level_tables[position]

    def _entry(self, position: int) -> str:
        """Return a level's position. After the last come an unseen level and a missing value."""
        name, column = _entry_name(position), self._schema.column(position)
        unseen = len(column.levels)
        if not isinstance(column, CategoryColumn):
            self._level_table(position).columns[name] = np.arange(unseen + 2)
            return name
        value, spellings, _ = self._levels(position)
        tests = " ".join(
            f"WHEN {value} = {one} THEN {at}" for at, keys in enumerate(spellings) for one in keys
        )
        tests += f" WHEN {value} IS NULL THEN {unseen + 1}"
        self._computed[name] = f"CASE {tests} ELSE {unseen} END"
        return name

    def _id(self, position: int) -> str:
        """Name a level's entry or a number as an integer, which is NULL if the number is no id."""
        if isinstance(self._schema.column(position), LevelColumn):
            return self._entry(position)
        value, name = self._number(position), f"id{position}"
        # The cast of a huge number would stop the query.
        within = f"CASE WHEN {value} >= 0 AND {value} < {int(PAIR_STRIDE)} THEN {value} END"
        whole = f"CAST({within} AS BIGINT)"
        self._computed[name] = f"CASE WHEN {whole} = {value} THEN {whole} END"
        return name

    def _derived_table(self, lookup: Lookup) -> KeyedTable:
        first, *others = lookup.columns.tolist()
        if not others and isinstance(self._schema.column(first), NumberColumn):
            number, key = self._dialect.number, self._term(lookup, 0)
            if lookup.rounds_below:
                scaled = f"{key} * {number(VELTKAMP_FACTOR)}"
                is_small = f"abs({key}) < {number(lookup.rounds_below)}"
                key = f"CASE WHEN {is_small} THEN {scaled} - ({scaled} - {key}) ELSE {key} END"
            self._computed[name := f"key{len(self._derived_tables)}"] = key
            return KeyedTable(name, [[number(one)] for one in lookup.list_matches()[0].tolist()])
        key = self._id(first)
        if others:
            key = f"CAST({key} AS BIGINT) * {int(PAIR_STRIDE)} + {self._id(others[0])}"
        return KeyedTable(key, [[str(int(one))] for one in lookup.keys.tolist()])


def _cell_name(position: int) -> str:
    return f"cell{position}"


def _entry_name(position: int) -> str:
    return f"entry{position}"
