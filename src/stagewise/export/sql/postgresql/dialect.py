"""PostgreSQL's dialect.

Every branch of a `CASE` must be valid for any type that a column may have, and only text and the
binary form are. Readers take whichever is exact under all settings of the session. They use
`concat` and not a cast, since the planner evaluates a cast of a view's constant column even in a
branch that no row takes.

Drivers take `%`, `?` and `:name` for parameters, so the query holds none, even within quotes.
"""

import re
from collections import defaultdict
from collections.abc import Sequence, Set

from stagewise.data.calendar import DAY
from stagewise.data.columns import TemporalColumn
from stagewise.export.fields import Field
from stagewise.export.sql.dialect import WHITESPACE
from stagewise.export.sql.postgresql import arithmetic
from stagewise.export.sql.postgresql.syntax import IN_STEP, let, number, spell_array
from stagewise.export.sql.syntax import quote
from stagewise.export.sql.typed import TypedDialect, list_capitals
from stagewise.jit import Array

MOST_COLUMNS, _NAME_BYTES = 1664, 63
PRINTS_EXACTLY = {"prints_exactly": "CAST(current_setting('extra_float_digits') AS integer) > 0"}
"""A column that readers need: whether the session prints floats with all their digits."""
_ESCAPED = re.compile(r"[\x01-\x1f\\%?]|:(?=\w)|\$(?=\d)")
_INTEGERS, _TEXTS = ("int2", "int4", "int8"), ("text", "varchar", "bpchar", "name")
_FIRST_USER_TYPE = 16384
"""The OIDs from here on include those of enums and of `citext`."""
_NUMBER = r"\s*[-+]?(?:(?:[0-9]+[.]?[0-9]*|[.][0-9]+)(?:e[-+]?[0-9]{1,4})?|inf|infinity)\s*"
_DAYS_TO_2000 = 10_957
_DATE_FIELDS = {"month": "month", "day of month": "day", "day of year": "doy"}


class PostgreSQL(TypedDialect):
    """PostgreSQL from 14, with a database in UTF-8 and no extension."""

    joins_reorder, quotient, character, double = False, "/", "chr", "float8"
    name, whole = "PostgreSQL", "numeric"

    number = staticmethod(number)
    multiply = staticmethod(arithmetic.multiply)
    divide = staticmethod(arithmetic.divide)
    weighted_sum = staticmethod(arithmetic.weighted_sum)

    def exp(self, number: str) -> str:
        return arithmetic.exp(number)

    def subtract(self, first: str, second: str) -> str:
        return arithmetic.add(first, f"(-{second})")

    def remainder(self, number: str, divisor: int) -> str:
        return f"mod({number}, {divisor})"

    def quote(self, name: str) -> str:
        escaped = _ESCAPED.sub(lambda found: f"\\{ord(found[0]):04x}", plain := quote(name))
        return plain if escaped == plain else f"U&{escaped}"

    def fold(self, name: str) -> bytes:
        """Quoted names keep their case, but are cut to a whole number of characters."""
        return name.encode(errors="replace")[:_NAME_BYTES].decode(errors="ignore").encode()

    def require_width(self, n_columns: int) -> None:
        if n_columns > MOST_COLUMNS:
            raise ValueError(
                f"The result has {n_columns:,} columns, but PostgreSQL allows {MOST_COLUMNS:,}. "
                "Use DuckDB."
            )

    def require_titles(self, titles: Sequence[str]) -> None:
        super().require_titles(titles)
        alike: dict[bytes, list[str]] = defaultdict(list)
        for title in dict.fromkeys(titles):
            role = f"since PostgreSQL reads only {_NAME_BYTES} bytes of a name"
            self.require_distinct(title, alike[self.fold(title)], role)
            alike[self.fold(title)].append(title)

    def text(self, value: str) -> str:
        """Only in an `E` string does a backslash mean the same under every setting."""
        if re.search("[\0\ud800-\udfff]", value):
            raise ValueError(
                f"PostgreSQL cannot spell {value!r}, which holds a NUL or half of a surrogate pair."
            )
        plain = "'" + value.replace("'", "''") + "'"
        escaped = _ESCAPED.sub(lambda found: f"\\x{ord(found[0]):02x}", plain)
        return plain if escaped == plain else f"E{escaped}"

    def text_forms(self, texts: Sequence[str]) -> list[str]:
        return [text for text in texts if "\0" not in text]  # No column can hold the others.

    def lower_forms(self, level: str) -> list[str]:
        return self.text_forms(super().lower_forms(level))

    def level_key(self, value: str, key: str) -> str:
        return key

    def fail(self, message: str, value: str) -> str:
        # Only a function of one's own can raise an error, but a failed cast quotes its text.
        shown = f"CASE WHEN {value} IS NULL THEN 'NULL' ELSE {_print(value)} END"
        told = f"concat({self.text(message)}, {shown}, ', of type ', pg_typeof({value}))"
        return f"CAST({told} AS integer)"

    def as_text(self, failure: str) -> str:
        return f"CAST({failure} AS text)"

    def is_number(self, value: str) -> str:
        return _has_type(value, *_INTEGERS, "float4", "float8", "numeric", "bool")

    def read_number(self, name: str) -> str:
        value, wrong = self.column(name), self.refuse(name, "numbers or NULL")
        text, is_text = _print(value), f"({_has_type(value, 'numeric')} OR {_is_text(value)})"
        quick = (
            f"WHEN {_has_type(value, 'float8')} AND prints_exactly "
            f"OR {_has_type(value, *_INTEGERS)} THEN CAST({text} AS float8) "
            f"WHEN {_has_type(value, 'float4')} AND prints_exactly THEN CAST({text} AS float4) "
            f"WHEN {_has_type(value, 'bool')} THEN CAST({text} = 't' AS integer) "
            f"WHEN {_has_type(value, 'numeric')} AND octet_length({text}) < 300 "
            f"THEN CAST({text} AS float8)"
        )
        is_float = _has_type(value, "float4", "float8")
        return self.without_nan(
            f"CASE WHEN {value} IS NULL THEN NULL {quick} "
            f"WHEN lower(btrim({text})) = 'nan' THEN NULL "
            f"WHEN {is_float} THEN {_decode_float(value)} "
            f"WHEN {is_text} AND {self.full_match(f'lower({text})', _NUMBER)} THEN {_parse(text)} "
            f"ELSE {wrong} END"
        )

    def read_single(self, name: str) -> str:
        is_single = _has_type(self.column(name), "float4")
        return f"CASE WHEN {is_single} THEN {self.read_number(name)} END"

    def read_integer(self, name: str) -> tuple[str, str]:
        value = self.column(name)
        # A `numeric` is the only type for unsigned integers of 64 bits.
        is_whole = self.full_match(_print(value), "-?[0-9]+(?:[.]0*)?")
        is_integer = f"{_has_type(value, 'int8', 'numeric')} AND {is_whole}"
        return is_integer, f"CAST({_print(value)} AS numeric)"

    def to_whole(self, number: str) -> str:
        """Convert two halves, since a cast to `numeric` would keep only 15 digits."""
        high, size = f"trunc(x / {2**50})", 2**50
        parts = f"CAST({high} AS bigint) * numeric '{size}' + CAST(x - {high} * {size} AS bigint)"
        return let(parts, x=number)

    def read_text(self, name: str) -> str:
        value = self.column(name)
        return f"CASE WHEN {_is_text(value)} THEN {_as_text(value)} END"

    def read_composed(self, name: str) -> tuple[str, str]:
        value = self.column(name)
        text = _as_text(value)
        composed = f"CASE WHEN {_is_ascii(text)} THEN {text} ELSE normalize({text}, NFC) END"
        return f"{_is_text(value)} OR {_has_type(value, 'uuid')}", composed

    def read_time(self, field: Field[TemporalColumn]) -> str:
        """Read the binary form, which no setting changes. It counts from the year 2000."""
        value, kind = self.column(field.name), field.column.kind
        wanted, first = f"finite {kind}s", _unpack(value, 0, 8)
        if kind == "date":
            readings = {
                ("timestamp", "timestamptz"): f"{first} + {_DAYS_TO_2000 * DAY}",
                ("date",): f"({_unpack(value, 0, 4)} + {_DAYS_TO_2000}) * {DAY}",
            }
            if field.column.zone not in (None, "UTC"):
                readings = {("timestamptz",): readings["timestamp", "timestamptz"]}
                wanted = "finite timestamps with a time zone"
        elif kind == "duration":
            days = f"{_unpack(value, 8, 4)} + 30 * {_unpack(value, 12, 4)}"
            readings = {("interval",): f"{first} + ({days}) * {DAY}"}
        else:
            readings = {("time",): first}
        is_finite = f"right({_print(value)}, 8) <> 'infinity'"
        cases = " ".join(
            f"WHEN {_has_type(value, *types)} AND {is_finite} THEN {reading}"
            for types, reading in readings.items()
        )
        wrong = self.refuse(field.name, wanted)
        return f"CASE WHEN {value} IS NULL THEN NULL {cases} ELSE {wrong} END"

    def without_nan(self, number: str) -> str:
        return f"nullif({number}, float8 'nan')"

    def code(self, value: str, thresholds: Array) -> str:
        kind = "float8" if thresholds.dtype.kind == "f" else "numeric"
        return f"1 + width_bucket(CAST({value} AS {kind}), {spell_array(thresholds, kind)})"

    def date_part(self, part: str, midnight: str) -> str:
        day = f"DATE '1970-01-01' + CAST({midnight} / {DAY} AS integer)"
        return f"date_part('{_DATE_FIELDS[part]}', {day})"

    def ranked(self, numbers: Sequence[str], rank: int) -> str:
        listed = f"unnest(ARRAY[{', '.join(numbers)}])"
        return f"(SELECT {listed} {IN_STEP} ORDER BY 1 LIMIT 1 OFFSET {rank})"

    def find_text(self, key: str, spellings: Sequence[Sequence[str]]) -> str:
        """Return the place, from 1, of the `spellings` that include `key`, or else NULL."""
        keys = ",".join(one for some in spellings for one in some)
        places = ",".join(str(at) for at, some in enumerate(spellings, 1) for _ in some)
        known = f"jsonb_object(CAST(ARRAY[{keys}] AS text[]), '{{{places}}}')"
        return f"CAST({known} ->> ({key}) AS integer)"

    def find_number(self, key: str, ascending: Sequence[str]) -> str:
        """Return the place, from 1, of `key` among some numbers, or else NULL."""
        known = f"ARRAY[{','.join(ascending)}]"
        place = f"width_bucket({key}, {known})"
        return f"CASE WHEN ({known})[{place}] = {key} THEN {place} END"

    def strip(self, text: str) -> str:
        spaces = "".join(map(self.code_point, WHITESPACE))
        return f"btrim({text}, E'{spaces}')"

    def contains(self, text: str, part: str) -> str:
        return f"strpos({text}, {part}) > 0"

    def lower_each(self, text: str, letters: Set[str]) -> str:
        """Under the C collation, `lower` changes only ASCII. Others differ between servers."""
        capitals = list_capitals().items()
        pairs = {one: small for one, small in capitals if small in letters and not one.isascii()}
        before, after = self.text("".join(pairs)), self.text("".join(pairs.values()))
        return f"translate(lower({text}), {before}, {after})" if pairs else f"lower({text})"

    def code_point(self, letter: str) -> str:
        return f"\\u{ord(letter):04x}" if ord(letter) < 2**16 else f"\\U{ord(letter):08x}"

    def full_match(self, text: str, pattern: str) -> str:
        return f"{text} ~ {self.text(f'^(?:{pattern})$')}"

    def parse_match(self, text: str, pattern: str) -> str:
        # A `numeric` holds only so many digits, and the later ones cannot matter to a double.
        found = f"ltrim((regexp_match({text}, {self.text(pattern)}))[1], '0')"
        return _parse(f"'0' || left({found}, 2000)")

    def with_match(self, text: str, pattern: str, place: int, result: str) -> str:
        matches = f"(regexp_matches({text}, {self.text(pattern)}, 'g'))[1] AS found"
        return (
            f"(SELECT {result} FROM (SELECT {matches} LIMIT 1 OFFSET {place}) AS matched {IN_STEP})"
        )

    def sha256(self, level: str) -> str:
        return f"encode(sha256(convert_to({level}, 'UTF8')), 'hex')"


def _type_of(value: str) -> str:
    return f"pg_typeof(coalesce({value}, NULL))"  # That turns a domain into its base type.


def _has_type(value: str, *types: str) -> str:
    return f"{_type_of(value)} = ANY (CAST('{{{','.join(types)}}}' AS regtype[]))"


def _is_text(value: str) -> str:
    return f"({_has_type(value, *_TEXTS)} OR {_type_of(value)} >= {_FIRST_USER_TYPE})"


def _is_ascii(text: str) -> str:
    return f"octet_length({text}) = length({text})"


def _as_text(value: str) -> str:
    """Unlike `_print`, this keeps NULL and drops the padding of `char`."""
    return f'CAST({value} AS text) COLLATE "C"'


def _print(value: str) -> str:
    return f'concat({value}) COLLATE "C"'


def _parse(text: str) -> str:
    """Return the nearest double, even if that is zero or infinite, where a cast would fail."""
    cases = (
        f"WHEN abs(x) >= 1.79769313486231580793728971405e308 THEN sign(x) * {number(float('inf'))} "
        "WHEN abs(x) <= 2.47032822920623272088284396435e-324 THEN 0"
    )
    return let(f"CASE {cases} ELSE CAST(x AS float8) END", x=f"CAST({text} AS numeric)")


def _unpack(value: str, start: int, n_bytes: int) -> str:
    """Read some bytes of a value's binary form as a signed integer."""
    digits = f"encode(substr(record_send(ROW({value})), {13 + start}, {n_bytes}), 'hex')"
    return f"CAST(CAST(CAST('x' || {digits} AS bit({8 * n_bytes})) AS int{n_bytes}) AS int8)"


def _decode_float(value: str) -> str:
    """Read a float that is not NaN from its sign, exponent and fraction."""
    biased = "((bits >> width) & (2 * bias + 1))"
    digits = f"(bits & ((int8 '1' << width) - 1)) + (least({biased}, 1) << width)"
    size = f"({digits}) * power(float8 '2', greatest({biased}, 1) - bias - width)"
    is_single = _has_type(value, "float4")
    return let(
        f"sign(bits + 0.5) * CASE WHEN {biased} > 2 * bias THEN float8 'inf' ELSE {size} END",
        bits=_unpack(value, 0, 8),  # The cast pads a `real` with zeros.
        width=f"CASE WHEN {is_single} THEN 55 ELSE 52 END",
        bias=f"CASE WHEN {is_single} THEN 127 ELSE 1023 END",
    )
