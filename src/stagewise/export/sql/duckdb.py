"""DuckDB's dialect.

A column's type is unknown until the query runs, so readers ask `typeof`, which the engine settles
while it plans.
"""

import math
from collections.abc import Sequence

from stagewise.data.values import Level
from stagewise.export.sql.dialect import Dialect, Field
from stagewise.export.sql.names import source_column
from stagewise.jit import Array

_BEYOND_64_BITS = "1e30"
_NUMBER_TYPES = "U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|BOOLEAN|FLOAT|DOUBLE|DECIMAL.*"
_TIME_TYPES = {"date": "DATE|TIMESTAMP.*", "duration": "INTERVAL", "time": "TIME|TIME_NS"}
_ZONED = "TIMESTAMP WITH TIME ZONE"


class DuckDB(Dialect):
    """DuckDB, which needs no extension."""

    joins_reorder, quotient, character = True, "//", "chr"

    def require_width(self, n_columns: int) -> None:
        """DuckDB has no limit."""

    def number(self, value: float) -> str:
        if math.isinf(value):
            return f"CAST('{value}' AS DOUBLE)"
        # Without an exponent it would be a DECIMAL.
        return text if "e" in (text := repr(float(value))) else f"{text}e0"

    def fail(self, message: str, value: str) -> str:
        shown = f"coalesce(CAST({value} AS VARCHAR), 'NULL')"
        return f"error({self.text(message)} || {shown} || ', of type ' || typeof({value}))"

    def read_number(self, name: str) -> str:
        value = source_column(name)
        # The direct cast of a long decimal rounds twice.
        number = (
            f"CASE WHEN {_has_type(value, 'DECIMAL.*|U?HUGEINT')} "
            f"THEN CAST(CAST({value} AS VARCHAR) AS DOUBLE) ELSE CAST({value} AS DOUBLE) END"
        )
        return self.without_nan(number)

    def read_whole(self, name: str) -> str:
        value, number = source_column(name), self.read_number(name)
        # Rounding down keeps a number's side of every integer.
        within = f"greatest(least(floor({number}), {_BEYOND_64_BITS}), -{_BEYOND_64_BITS})"
        return (
            f"CASE WHEN {_has_type(value, 'U?BIGINT|VARCHAR')} THEN CAST({value} AS HUGEINT) "
            f"WHEN {number} IS NOT NULL THEN CAST({within} AS HUGEINT) END"
        )

    def read_level(self, field: Field) -> str:
        value, number, levels = field.sql, self.read_number(field.name), field.column.levels
        is_number = _has_type(value, _NUMBER_TYPES)
        if field.column.families == {"text"}:
            wrong = self.refuse(field.name, "text")
            return (
                f"CASE WHEN NOT {is_number} THEN {_as_bytes(f'CAST({value} AS VARCHAR)')} "
                f"WHEN {number} IS NOT NULL THEN {wrong} END"
            )
        if "text" in field.column.families:
            raise ValueError(
                f"The levels of column {field.name!r} mix numbers and text, as no column of DuckDB "
                "can. Make them all text, and fit again."
            )
        if _has_large_integers(field):
            if not all(isinstance(level, int) and abs(level) < 2**64 for level in levels):
                raise ValueError(
                    f"The levels of column {field.name!r} mix integers beyond 2**53 with numbers "
                    "that no integer column holds. Make them all text, and fit again."
                )
            number = (
                f"CASE WHEN {number} > floor({number}) THEN CAST({_BEYOND_64_BITS} AS HUGEINT) "
                f"ELSE {self.read_whole(field.name)} END"
            )
        wrong = self.refuse(field.name, "numbers")
        return f"CASE WHEN {is_number} THEN {number} WHEN {value} IS NOT NULL THEN {wrong} END"

    def spellings(self, field: Field, level: Level) -> list[str]:
        if isinstance(level, str):
            return [f"encode({self.text(level)})"]
        is_whole = isinstance(level, int) and abs(level) < 2**64
        return [str(int(level)) if is_whole else self.number(float(level))]

    def read_time(self, field: Field) -> str:
        value, kind, zone = field.sql, field.column.kind, field.column.zone
        types, wanted = _TIME_TYPES[kind], f"{kind}s"
        if zone not in (None, "UTC"):
            types, wanted = _ZONED, "timestamps with a time zone"
        # NumPy rounds nanoseconds down, and a cast would not.
        nanoseconds = f"epoch_ns(CAST({value} AS TIMESTAMP_NS))"
        rounded = f"({nanoseconds} - ({nanoseconds} % 1000 + 1000) % 1000) // 1000"
        readings = {
            "date": f"CASE typeof({value}) WHEN 'TIMESTAMP_NS' THEN {rounded} "
            f"WHEN '{_ZONED}' THEN epoch_us(CAST({value} AS TIMESTAMPTZ)) "
            f"ELSE epoch_us(CAST({value} AS TIMESTAMP)) END",
            "duration": f"epoch_us(CAST({value} AS INTERVAL))",
            "time": f"epoch_us(CAST({value} AS TIME))",
        }
        return (
            f"CASE WHEN {_has_type(value, types)} THEN {readings[kind]} "
            f"WHEN {value} IS NOT NULL THEN {self.refuse(field.name, wanted)} END"
        )

    def code(self, value: str, thresholds: Array) -> str:
        return f"1 + len(list_filter({spell_list(thresholds)}, lambda edge: edge <= {value}))"

    def month(self, midnight: str) -> str:
        return f"month(make_timestamp({midnight}))"

    def without_nan(self, number: str) -> str:
        return f"nullif({number}, CAST('nan' AS DOUBLE))"

    def exp(self, number: str) -> str:
        return f"exp({number})"

    def greatest(self, numbers: Sequence[str]) -> str:
        return f"greatest({', '.join(numbers)})"

    def ranked(self, numbers: Sequence[str], rank: int) -> str:
        return f"list_sort([{', '.join(numbers)}], 'ASC')[{rank + 1}]"


def list_text(numbers: Array) -> str:
    """Spell numbers as text that can be cast to a list, which is quicker to parse than a list."""
    return f"'[{','.join(map(repr, numbers.tolist()))}]'"


def list_type(numbers: Array) -> str:
    """Return the type of list that holds an array of 64-bit numbers."""
    return {"f": "DOUBLE[]", "i": "BIGINT[]", "u": "UBIGINT[]"}[numbers.dtype.kind]


def spell_list(numbers: Array) -> str:
    """Spell a constant list."""
    return f"CAST({list_text(numbers)} AS {list_type(numbers)})"


def _has_type(value: str, pattern: str) -> str:
    return f"regexp_full_match(typeof({value}), '{pattern}')"


def _as_bytes(text: str) -> str:
    """Bytes have no collation. `nfc_normalize` stops at a NUL, so it is given the parts between."""
    plain = f"decode(encode({text}))"
    parts = f"list_transform(string_split({plain}, chr(0)), lambda part: nfc_normalize(part))"
    return (
        f"encode(CASE WHEN contains({plain}, chr(0)) THEN array_to_string({parts}, chr(0)) "
        f"ELSE nfc_normalize({plain}) END)"
    )


def _has_large_integers(field: Field) -> bool:
    """Say whether doubles would confuse some level with its neighbours."""
    return any(isinstance(one, int) and 2**53 <= abs(one) < 2**64 for one in field.column.levels)
