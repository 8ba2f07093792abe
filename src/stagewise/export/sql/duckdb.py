"""DuckDB's dialect.

A column's type is unknown until the query runs, so readers ask `typeof`, which the engine resolves
while it plans.
"""

import math
from collections.abc import Iterable, Sequence, Set

from stagewise.data.columns import LevelColumn, TemporalColumn
from stagewise.data.values import Level
from stagewise.export.fields import Field
from stagewise.export.sql.dialect import WHITESPACE, Dialect
from stagewise.export.sql.syntax import source_column
from stagewise.jit import Array

_BEYOND_64_BITS = "1e30"
_NUMBER_TYPES = "U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|BOOLEAN|FLOAT|DOUBLE|DECIMAL.*"
_TIME_TYPES = {"date": "DATE|TIMESTAMP.*", "duration": "INTERVAL", "time": "TIME|TIME_NS"}
_DATE_FUNCTIONS = {"month": "month", "day of month": "day", "day of year": "dayofyear"}
_ZONED = "TIMESTAMP WITH TIME ZONE"
_CAPITAL_SIGMA, _SIGMA, _FINAL_SIGMA = "\u03a3\u03c3\u03c2"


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
        wrong = self.refuse(name, "numbers or NULL")
        # The direct cast of a long decimal rounds twice.
        number = (
            f"CASE WHEN {_has_type(value, 'DECIMAL.*|U?HUGEINT')} "
            f"THEN CAST(CAST({value} AS VARCHAR) AS DOUBLE) "
            f"WHEN {value} IS NOT NULL THEN coalesce(TRY_CAST({value} AS DOUBLE), {wrong}) END"
        )
        return self.without_nan(number)

    def read_whole(self, name: str) -> str:
        value, number = source_column(name), self.read_number(name)
        # Rounding down keeps a number's side of every integer.
        within = f"greatest(least(floor({number}), {_BEYOND_64_BITS}), -{_BEYOND_64_BITS})"
        return (
            f"CASE WHEN {_has_type(value, 'U?BIGINT')} OR regexp_full_match("
            f"{self.read_text(name)}, ' *[-+]?[0-9]{{1,30}} *') THEN CAST({value} AS HUGEINT) "
            f"WHEN {number} IS NOT NULL THEN CAST({within} AS HUGEINT) END"
        )

    def read_level(self, field: Field[LevelColumn]) -> str:
        value, number = source_column(field.name), self.read_number(field.name)
        levels, is_number = field.column.levels, _has_type(value, _NUMBER_TYPES)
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
        # Doubles would confuse such a level with its neighbours.
        if any(isinstance(level, int) and 2**53 <= abs(level) < 2**64 for level in levels):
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

    def level(self, level: Level) -> str:
        if isinstance(level, str):
            return f"encode({self.text(level)})"
        is_whole = isinstance(level, int) and abs(level) < 2**64
        return str(int(level)) if is_whole else self.number(float(level))

    def level_text(self, value: str) -> str:
        return f"decode({value})"

    def level_key(self, value: str, key: str) -> str:
        return f"encode({key})"

    def strip(self, text: str) -> str:
        return f"trim({text}, decode(from_hex('{WHITESPACE.encode().hex()}')))"

    def lower(self, text: str, letters: Set[str]) -> str:
        """Python differs for two capitals: a dotted I keeps its dot, and a last sigma is final."""
        text = f"replace({text}, chr(304), 'i' || chr(775))"
        if not letters.isdisjoint(_SIGMA + _FINAL_SIGMA):
            text = f"regexp_replace({text}, '{_final_sigma(letters)}', '\\1{_FINAL_SIGMA}\\2', 'g')"
        return f"lower({text})"

    def is_among(self, value: str, constants: Sequence[str]) -> str:
        return f"list_contains([{', '.join(constants)}], {value})"  # IN may become a join.

    def read_text(self, name: str) -> str:
        value = source_column(name)
        text = f"decode(encode(CAST({value} AS VARCHAR)))"
        return f"CASE WHEN {_has_type(value, '(?s)VARCHAR.*|ENUM.*')} THEN {text} END"

    def read_single(self, name: str) -> str:
        value = source_column(name)
        return f"CASE typeof({value}) WHEN 'FLOAT' THEN TRY_CAST({value} AS DOUBLE) END"

    def read_time(self, field: Field[TemporalColumn]) -> str:
        value, kind, zone = source_column(field.name), field.column.kind, field.column.zone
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


def _final_sigma(letters: Set[str]) -> str:
    """Return a pattern for a capital sigma that ends a word of these `letters`, in any case."""

    def spell(chosen: Iterable[str]) -> str:
        return "".join(f"\\x{{{ord(letter):x}}}" for letter in sorted(chosen))

    def goes_on(rest: str) -> bool:
        return f"A{_CAPITAL_SIGMA}{rest}".lower()[1] == _SIGMA

    # Unicode's rule looks past accents and some marks, to the nearest letter that has a case.
    alphabet = {"a", "'", *letters, *"".join(letters).upper()}
    cased = "\\p{Lu}\\p{Lt}" + spell(filter(goes_on, alphabet))
    skipped = spell(one for one in alphabet if goes_on(f"{one}a") and not goes_on(one))
    return f"([{cased}][{skipped}]*){_CAPITAL_SIGMA}([{skipped}]*(?:[^{cased}{skipped}]|$))"
