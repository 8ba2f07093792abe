"""Reads a column as `predict` does: its missing codes give NULL, and no text is misread."""

import numpy as np

from stagewise.data.cell_formats import NumberFormat
from stagewise.export.sql.dialect import Dialect, Field

_LARGEST_EXACT_INTEGER = 2**53


def read_numbers(dialect: Dialect, field: Field, as_whole: bool = False) -> str:
    """Read a column of numbers, as doubles or `as_whole` numbers of 64 bits."""
    number = dialect.read_number(field.name)
    read, codes = dialect.read_whole(field.name) if as_whole else number, field.missing("number")
    cases = _text_cases(dialect, field)
    if isinstance(field.cell_format, NumberFormat) and field.cell_format.decimal == ",":
        wrong = dialect.refuse(field.name, "numbers, since a point in its text parted thousands")
        cases.append(f"WHEN instr({dialect.read_text(field.name)}, '.') > 0 THEN {wrong}")
    large = [code for code in codes if as_whole and _is_large(code)]
    cases += _code_cases(dialect, read, list(map(dialect.level, large)))
    small = [code for code in codes if code not in large]
    cases += _code_cases(dialect, number, [dialect.number(float(code)) for code in small])
    return _choose(cases + _single_cases(dialect, field), read)


def read_levels(dialect: Dialect, field: Field) -> str:
    """Read a category. Text that means missing is left to `find_level_keys`."""
    read = dialect.read_level(field)
    if "numbers" not in field.column.families:
        return read
    cases = [] if "text" in field.column.families else _text_cases(dialect, field)
    codes = [code if _is_large(code) else float(code) for code in field.missing("number")]
    cases += _code_cases(dialect, read, list(map(dialect.level, codes)))
    return _choose(cases + _single_cases(dialect, field), read)


def read_times(dialect: Dialect, field: Field) -> str:
    """Read dates, durations or times of day as microseconds."""
    # The model holds times as doubles, which skip microseconds in far centuries.
    read = f"CAST({dialect.read_time(field)} AS DOUBLE)"
    codes = list(map(dialect.number, field.missing(field.column.kind)))
    return _choose(_text_cases(dialect, field) + _code_cases(dialect, read, codes), read)


def _is_large(code: float) -> bool:
    return (
        isinstance(code, int) and abs(code) >= _LARGEST_EXACT_INTEGER and -(2**63) <= code < 2**63
    )


def _text_cases(dialect: Dialect, field: Field) -> list[str]:
    codes = list(map(dialect.text, field.table_format.missing))
    return _code_cases(dialect, dialect.strip(dialect.read_text(field.name)), codes)


def _single_cases(dialect: Dialect, field: Field) -> list[str]:
    """Find the codes in a column of float32, which holds -999.9 as another number."""
    codes = np.array(field.missing("number"), np.float64)
    with np.errstate(over="ignore"):
        rounded = codes.astype(np.float32)
    spelt = list(map(dialect.number, rounded[rounded != codes].tolist()))
    single = dialect.read_single(field.name)
    return _code_cases(dialect, single, spelt) if single else []


def _code_cases(dialect: Dialect, value: str, codes: list[str]) -> list[str]:
    return [f"WHEN {dialect.is_among(value, codes)} THEN NULL"] if codes else []


def _choose(cases: list[str], otherwise: str) -> str:
    return f"CASE {' '.join(cases)} ELSE {otherwise} END" if cases else otherwise
