"""The steps from the user's columns to the codes of the inputs that trees split."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from stagewise.data.columns import CategoryColumn
from stagewise.data.derived import PAIR_STRIDE, Derived, Lookup, Ratio, Sum
from stagewise.data.derived_kernel import VELTKAMP_FACTOR
from stagewise.data.schema import Schema
from stagewise.export.sql.calendar import calendar_part, local_time
from stagewise.export.sql.cells import read_levels, read_numbers, read_times
from stagewise.export.sql.dialect import Dialect, Field
from stagewise.export.sql.levels import LevelKeys, find_level_keys
from stagewise.export.sql.lookups import KeyedTable, add_lookups
from stagewise.export.sql.names import fold, require_distinct
from stagewise.export.sql.query import Query
from stagewise.export.sql.splits import Splits, code_name
from stagewise.jit import Array


class Inputs:
    """Gathers what the codes need, so that no other column is read and none is read twice."""

    def __init__(self, dialect: Dialect, schema: Schema, splits: Splits) -> None:
        self._dialect, self._schema, self._splits = dialect, schema, splits
        self._read: dict[str, str] = {}
        self._keys: dict[str, str] = {}
        """The expressions that replace categories' text with its keys."""
        self._terms: dict[str, str] = {}
        """The name of each expression that clips a column for derived inputs."""
        self._worked: dict[str, str] = {}
        self._level_tables: dict[int, KeyedTable] = {}
        self._derived_tables: dict[Lookup, KeyedTable] = {}
        self._codes: dict[str, str] = {}
        self.packed: dict[int, str] = {}
        """The expression for each input's code that shares a column with others."""
        self._alike = defaultdict(list)
        for label in map(str, schema.labels):
            self._alike[fold(label)].append(label)

    def add_codes(self, query: Query, carried: Mapping[str, str]) -> None:
        """Begin a query. Its first step also makes the `carried` columns."""
        origins = self._schema.input_origins()
        for of_input in self._splits.thresholds:
            origin, part = origins[of_input]
            if isinstance(origin, Derived):
                self._code_derived(of_input, origin, part)
            else:
                self._code_column(of_input, origin, part)
        query.add({**carried, **self._read})
        query.add(self._keys | {name: term for term, name in self._terms.items()})
        query.add(self._worked, drop=self._terms.values())
        add_lookups(query, list(self._level_tables.values()))
        add_lookups(query, list(self._derived_tables.values()))
        query.add(
            self._codes, drop=[*self._read, *self._worked, *map(_entry_name, self._level_tables)]
        )

    def _code_column(self, of_input: int, position: int, part: int) -> None:
        dialect, field = self._dialect, self._field(position)
        column = field.column
        if column.levels and not isinstance(column, CategoryColumn):
            self._code_table(of_input, self._level_table(position), column.entry_inputs[part])
        elif isinstance(column, CategoryColumn):
            missing = len(column.levels) + 1
            self._codes[code_name(of_input)] = f"({self._entry(position)} + 1) % {missing + 1}"
        elif column.kind == "ignored":
            self._codes[code_name(of_input)] = "0"
        elif column.kind != "number":
            self._read[time := f"time{position}"] = read_times(dialect, field)
            if part:
                if (local := f"local{position}") not in self._worked:
                    self._worked[local] = local_time(dialect, field, time)
                time = calendar_part(dialect, column.parts[part], local)
            self._code_value(of_input, time)
        elif self._splits.thresholds[of_input].dtype.kind == "f":
            self._code_value(of_input, self._number(position))
        else:
            self._read[whole := f"whole{position}"] = read_numbers(dialect, field, as_whole=True)
            self._code_value(of_input, whole)

    def _code_derived(self, of_input: int, derived: Derived, part: int) -> None:
        if isinstance(derived, Lookup):
            if derived not in self._derived_tables:
                self._derived_tables[derived] = self._derived_table(derived)
            entries = np.append(derived.list_matches()[1], len(derived.keys))
            self._code_table(of_input, self._derived_tables[derived], derived.tables[part, entries])
            return
        number = self._dialect.number
        if isinstance(derived, Sum):
            result = " + ".join(
                f"{number(weight)} * {self._term(derived, place)}"
                for place, weight in enumerate(derived.weights.tolist())
            )
        else:
            assert isinstance(derived, Ratio)
            # An engine may make NULL of a division by zero.
            above, below = self._term(derived, 0), self._term(derived, 1)
            extreme = f"{above} * {number(math.inf)}"
            result = f"CASE WHEN {below} = 0 THEN {extreme} ELSE {above} / {below} END"
        self._worked[name := f"derived{of_input}"] = self._dialect.without_nan(result)
        self._code_value(of_input, name)

    def _code_value(self, of_input: int, value: str) -> None:
        code = self._dialect.code(value, self._splits.thresholds[of_input])
        self._codes[code_name(of_input)] = f"CASE WHEN {value} IS NULL THEN 0 ELSE {code} END"

    def _code_table(self, of_input: int, table: KeyedTable, entries: Array) -> None:
        """Trees only compare a statistic with thresholds, so its code can stand in the query."""
        codes = np.searchsorted(self._splits.thresholds[of_input], entries, side="right") + 1
        codes = np.where(np.isnan(entries), 0, codes)
        if len(self._splits.thresholds) > self._dialect.packs_above:
            self.packed[of_input] = table.pack(code_name(of_input), codes)
        else:
            table.columns[code_name(of_input)] = codes

    def _field(self, position: int) -> Field:
        others = list(self._alike[fold(name := str(self._schema.labels[position]))])
        others.remove(name)
        require_distinct(name, others, "which the model was also fitted on")
        schema = self._schema
        return Field(name, schema.column(position), schema.name(position), schema.format)

    def _number(self, position: int) -> str:
        name = f"number{position}"
        if name not in self._read:
            self._read[name] = read_numbers(self._dialect, self._field(position))
        return name

    def _term(self, derived: Derived, place: int) -> str:
        """Name the column at `place` in `derived`, clipped, and for a sum with its fill."""
        number, value = self._dialect.number, self._number(int(derived.columns[place]))
        low, high = map(number, derived.limits[place].tolist())
        term = (
            f"CASE WHEN {value} < {low} THEN {low} WHEN {value} > {high} THEN {high} "
            f"ELSE {value} END"
        )
        if isinstance(derived, Sum):
            term = f"coalesce({term}, {number(float(derived.fills[place]))})"
        return self._terms.setdefault(term, f"term{len(self._terms)}")

    def _levels(self, position: int) -> LevelKeys:
        """Return the name of a category's keys, and those of its levels."""
        field, name = self._field(position), f"level{position}"
        self._read[name] = read_levels(self._dialect, field)
        found = find_level_keys(self._dialect, field, name)
        if found.key != name:
            self._keys[name] = found.key
        return found._replace(key=name)

    def _level_table(self, position: int) -> KeyedTable:
        if position not in self._level_tables:
            self._level_tables[position] = KeyedTable(*self._levels(position))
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
            f"WHEN {value} = {one} THEN {at}" for at, own in enumerate(spellings) for one in own
        )
        self._worked[name] = (
            f"CASE {tests} WHEN {value} IS NULL THEN {unseen + 1} ELSE {unseen} END"
        )
        return name

    def _derived_table(self, lookup: Lookup) -> KeyedTable:
        first, *others = lookup.columns.tolist()
        if not others:
            number, key = self._dialect.number, self._term(lookup, 0)
            if lookup.rounds_below:
                scaled = f"{key} * {number(VELTKAMP_FACTOR)}"
                key = (
                    f"CASE WHEN abs({key}) < {number(lookup.rounds_below)} "
                    f"THEN {scaled} - ({scaled} - {key}) ELSE {key} END"
                )
            self._worked[name := f"key{len(self._derived_tables)}"] = key
            return KeyedTable(name, [[number(one)] for one in lookup.list_matches()[0].tolist()])
        high, low = self._entry(first), self._entry(others[0])
        key = f"CAST({high} AS BIGINT) * {int(PAIR_STRIDE)} + {low}"
        return KeyedTable(key, [[str(int(one))] for one in lookup.keys.tolist()])


def _entry_name(position: int) -> str:
    return f"entry{position}"
