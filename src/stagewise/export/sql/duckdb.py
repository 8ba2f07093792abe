"""DuckDB's dialect.

A column's type is unknown until the query runs, so readers ask `typeof`, which the engine resolves
while it plans.
"""

import math
from collections.abc import Sequence, Set

from stagewise.data.columns import TemporalColumn
from stagewise.export.fields import Field
from stagewise.export.sql.dialect import WHITESPACE
from stagewise.export.sql.typed import TypedDialect
from stagewise.jit import Array

_NUMBER_TYPES = "U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|BOOLEAN|FLOAT|DOUBLE|DECIMAL.*"
_TIME_TYPES = {"date": "DATE|TIMESTAMP.*", "duration": "INTERVAL", "time": "TIME|TIME_NS"}
_DATE_FUNCTIONS = {"month": "month", "day of month": "day", "day of year": "dayofyear"}
_ZONED = "TIMESTAMP WITH TIME ZONE"


class DuckDB(TypedDialect):
    """DuckDB, which needs no extension."""

    joins_reorder, quotient, character = True, "//", "chr"
    name, whole = "DuckDB", "HUGEINT"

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
        value = self.column(name)
        wrong = self.refuse(name, "numbers or NULL")
        # The direct cast of a long decimal rounds twice.
        number = (
            f"CASE WHEN {_has_type(value, 'DECIMAL.*|U?HUGEINT')} "
            f"THEN CAST(CAST({value} AS VARCHAR) AS DOUBLE) "
            f"WHEN {value} IS NOT NULL THEN coalesce(TRY_CAST({value} AS DOUBLE), {wrong}) END"
        )
        return self.without_nan(number)

    def is_number(self, value: str) -> str:
        return _has_type(value, _NUMBER_TYPES)

    def read_integer(self, name: str) -> tuple[str, str]:
        value = self.column(name)
        return _has_type(value, "U?BIGINT"), f"CAST({value} AS {self.whole})"

    def to_whole(self, number: str) -> str:
        return f"CAST({number} AS {self.whole})"

    def read_composed(self, name: str) -> tuple[str, str]:
        value = self.column(name)
        return f"NOT {self.is_number(value)}", _as_bytes(f"CAST({value} AS VARCHAR)")

    def full_match(self, text: str, pattern: str) -> str:
        return f"regexp_full_match({text}, {self.text(pattern)})"

    def parse_match(self, text: str, pattern: str) -> str:
        found = f"regexp_extract({text}, {self.text(pattern)})"
        return f"coalesce(TRY_CAST({found} AS DOUBLE), {self.number(math.inf)})"

    def with_match(self, text: str, pattern: str, place: int, result: str) -> str:
        matches = f"regexp_extract_all({text}, {self.text(pattern)})[{place + 1}:{place + 1}]"
        return f"list_transform({matches}, lambda found: {result})[1]"

    def sha256(self, level: str) -> str:
        return f"sha256({level})"

    def code_point(self, letter: str) -> str:
        return f"\\x{{{ord(letter):x}}}"

    def level_text(self, value: str) -> str:
        return f"decode({value})"

    def level_key(self, value: str, key: str) -> str:
        return f"encode({key})"

    def strip(self, text: str) -> str:
        return f"trim({text}, decode(from_hex('{WHITESPACE.encode().hex()}')))"

    def lower_each(self, text: str, letters: Set[str]) -> str:
        return f"lower({text})"

    def is_among(self, value: str, constants: Sequence[str]) -> str:
        return f"list_contains([{', '.join(constants)}], {value})"  # IN may become a join.

    def read_text(self, name: str) -> str:
        value = self.column(name)
        text = f"decode(encode(CAST({value} AS VARCHAR)))"
        return f"CASE WHEN {_has_type(value, '(?s)VARCHAR.*|ENUM.*')} THEN {text} END"

    def read_single(self, name: str) -> str:
        value = self.column(name)
        return f"CASE typeof({value}) WHEN 'FLOAT' THEN TRY_CAST({value} AS DOUBLE) END"

    def read_time(self, field: Field[TemporalColumn]) -> str:
        value, kind, zone = self.column(field.name), field.column.kind, field.column.zone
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

    def date_part(self, part: str, midnight: str) -> str:
        return f"{_DATE_FUNCTIONS[part]}(make_timestamp({midnight}))"

    def without_nan(self, number: str) -> str:
        return f"nullif({number}, CAST('nan' AS DOUBLE))"

    def exp(self, number: str) -> str:
        return f"exp({number})"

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
