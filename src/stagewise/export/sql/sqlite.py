"""SQLite's dialect.

Each cell has its own type, so readers check every value. What a `CASE` returns has neither
its column's affinity nor its collation.
"""

import math
from collections.abc import Sequence

from stagewise.data.cell_formats import DateFormat
from stagewise.data.columns import LevelColumn, TemporalColumn
from stagewise.data.values import Level
from stagewise.export.fields import Field, ascii_lower_forms, unicode_forms
from stagewise.export.sql.dialect import WHITESPACE, Dialect
from stagewise.export.sql.syntax import search
from stagewise.jit import Array

_MOST_COLUMNS, _LONGEST_SHIFT = 2000, 62
_LEAST_PARSED = 1e-250
_LN2_HEAD = math.floor(math.log(2) * 2**32) / 2**32
_LN2_TAIL = math.log(2) - _LN2_HEAD + 2.3190468138462996e-17
_N_TERMS, _N_FACTORS = 14, 18
_DIGIT = "[0-9]"
_DATE_CODES = {"month": "%m", "day of month": "%d", "day of year": "%j"}


class SQLite(Dialect):
    """SQLite with its default limits, and with or without its math functions."""

    barrier = "LIMIT -1 OFFSET 0"
    packs_above = _MOST_COLUMNS // 2
    joins_reorder, quotient, character = False, "/", "char"

    def require_width(self, n_columns: int) -> None:
        if n_columns > _MOST_COLUMNS:
            raise ValueError(
                f"The model's inputs and outputs need {n_columns:,} columns at once, but SQLite "
                f"allows {_MOST_COLUMNS:,}. Use DuckDB."
            )

    def number(self, value: float) -> str:
        """SQLite's parser misreads some decimals, but its integers and their halves are exact."""
        if math.isinf(value):
            return "9e999" if value > 0 else "-9e999"
        whole, below = float(value).as_integer_ratio()
        if below <= 16 and abs(whole) < 2**32:
            return repr(float(value))
        power = 1 - below.bit_length() if below > 1 else (whole & -whole).bit_length() - 1
        n_long, rest = divmod(abs(power), _LONGEST_SHIFT)
        sign = "/" if power < 0 else "*"
        scales = "".join(f"{sign}{1 << shift}" for shift in [*[_LONGEST_SHIFT] * n_long, rest])
        return f"({whole >> max(power, 0)}*1.0{scales})"

    def leaf(self, value: float) -> str:
        """Spell a leaf's value as a plain literal, since SQLite plans many quotients slowly.

        The shortest digits may lie near the middle of two doubles, but eighteen never do.
        """
        return f"{value:.17e}" if abs(value) > _LEAST_PARSED else self.number(value)

    def unshared(self, constant: object) -> str:
        """Keep a constant out of the list that SQLite searches, from its start, for every operand.

        Planning would otherwise take the square of their number. It lists no call of a function.
        """
        return f"ifnull({constant},0)"

    def literal(self, value: Level) -> str:
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            if float(value) != value:
                raise ValueError(
                    f"The model holds the integer {value}, but SQLite's end at 2**63. Use DuckDB."
                )
            value = float(value)
        return super().literal(value)

    def level_key(self, value: str, key: str) -> str:
        return f"CASE typeof({value}) WHEN 'text' THEN {key} ELSE {value} END"

    def text_forms(self, texts: Sequence[str]) -> list[str]:
        return unicode_forms(texts)

    def lower_forms(self, level: str) -> list[str]:
        return ascii_lower_forms(level)

    def strip(self, text: str) -> str:
        return f"trim({text}, char({','.join(str(ord(space)) for space in WHITESPACE)}))"

    def read_text(self, name: str) -> str:
        return f"CASE typeof({self.column(name)}) WHEN 'text' THEN {self.column(name)} END"

    def fail(self, message: str, value: str) -> str:
        # Only a trigger can raise an error, but the complaint about a bad path quotes it.
        return f"json_extract('{{}}', {self.text(message)} || quote({value}))"

    def read_number(self, name: str) -> str:
        return f"CAST({self.read_whole(name)} AS REAL)"

    def read_whole(self, name: str) -> str:
        # A cast makes zero of a word. The comparison converts only text that is wholly a number.
        value = self.column(name)
        number, wrong = f"CAST({value} AS NUMERIC)", self.refuse(name, "numbers or NULL")
        return f"CASE WHEN {number} IS {value} THEN {number} ELSE {wrong} END"

    def read_level(self, field: Field[LevelColumn]) -> str:
        value, families = self.column(field.name), sorted(field.column.families)
        types = {"text": "'text'", "numbers": "'integer', 'real'"}
        allowed = ", ".join(types[family] for family in families)
        return (
            f"CASE WHEN typeof({value}) IN ({allowed}, 'null') THEN {value} "
            f"ELSE {self.refuse(field.name, ' or '.join(families))} END"
        )

    def read_time(self, field: Field[TemporalColumn]) -> str:
        value, kind, zone = self.column(field.name), field.column.kind, field.column.zone
        if kind == "duration":
            raise ValueError(
                f"Column {field.name!r} holds durations, for which SQLite has neither a type nor "
                "a unit. Make it a number, such as seconds, and fit again."
            )
        if isinstance(fitted := field.cell_format, DateFormat) and _swaps_day_and_month(fitted):
            raise ValueError(
                f"Column {field.name!r} was fitted from dates written as {fitted.day}, which "
                "SQLite would read with the month first. Use DuckDB, or convert them and fit again."
            )
        shape, wanted, stamp = f"{_DIGIT * 4}-*", "text such as 2030-12-31 23:59:59.5", value
        if kind == "time":
            shape, wanted = f"{_DIGIT * 2}:*", "text such as 23:59:59.5"
            stamp = f"'1970-01-01 ' || {value}"
        offset = f"{value} GLOB '*[-+]{_DIGIT * 2}:{_DIGIT * 2}'"
        fits = f"(NOT {offset} OR {value} GLOB '*+00:00')" if zone is None else "1"
        if zone not in (None, "UTC"):
            fits, wanted = f"({offset} OR {value} GLOB '*Z')", f"{wanted}+01:00"
        # SQLite's functions round to milliseconds, so they are given whole seconds.
        tail = f"substr({stamp}, 20)"
        suffix = f"CASE WHEN {tail} GLOB '.*' THEN ltrim({tail}, '.0123456789') ELSE {tail} END"
        seconds = f"strftime('%s', substr({stamp}, 1, 19) || {suffix})"
        fraction = f"substr({tail}, 1, length({tail}) - length({suffix}))"
        microseconds = f"{seconds} * 1000000 + substr(substr({fraction}, 2) || '000000', 1, 6)"
        return (
            f"CASE WHEN {value} GLOB '{shape}' AND {fits} AND {seconds} IS NOT NULL "
            f"THEN {microseconds} WHEN {value} IS NOT NULL "
            f"THEN {self.refuse(field.name, wanted)} END"
        )

    def code(self, value: str, thresholds: Array) -> str:
        edges = [self.unshared(self.literal(one)) for one in thresholds.tolist()]
        return search(value, edges, range(1, len(edges) + 2))

    def date_part(self, part: str, midnight: str) -> str:
        return (
            f"CAST(strftime('{_DATE_CODES[part]}', {midnight} / 1000000, 'unixepoch') AS INTEGER)"
        )

    def exp(self, number: str) -> str:
        """Many builds lack `exp`. It is `2**n * exp(r)`, where `r` is small enough for a series."""
        series = "1.0"
        for term in range(_N_TERMS - 1, 0, -1):
            series = f"({series} * r / {term} + 1)"
        # A shift reaches only 2**62, so the power is a product.
        scale = " * ".join([series, _power_of_two(f"n % {_N_FACTORS}"), *["f"] * _N_FACTORS])
        parts = (
            f"n, x - n * {self.number(_LN2_HEAD)} - n * {self.number(_LN2_TAIL)} AS r, "
            f"{_power_of_two(f'n / {_N_FACTORS}')} AS f"
        )
        halvings = f"x, CAST(round(x / {self.number(_LN2_HEAD)}) AS INTEGER) AS n"
        return (
            f"(SELECT {scale} FROM (SELECT {parts} FROM (SELECT {halvings} FROM "
            f"(SELECT max(-750.0, min({number}, 750.0)) AS x) {self.barrier}) {self.barrier}))"
        )

    def greatest(self, numbers: Sequence[str]) -> str:
        return f"max({', '.join(numbers)})"

    def ranked(self, numbers: Sequence[str], rank: int) -> str:
        rows = ", ".join(f"({number})" for number in numbers)
        return f"(SELECT * FROM (VALUES {rows}) ORDER BY 1 LIMIT 1 OFFSET {rank})"


def _swaps_day_and_month(fitted: DateFormat) -> bool:
    days = ["2030-01-02", "2030-01-02 03:04"]
    return bool((fitted.parse(days).values != DateFormat().parse(days).values).any())


def _power_of_two(exponent: str) -> str:
    return f"(1.0 * (1 << max({exponent}, 0)) / (1 << max(-{exponent}, 0)))"
