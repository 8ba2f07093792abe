"""DuckDB's reading of whole cells of text: missing codes, measures and hashed levels."""

import math

from stagewise.data.text.cells import LENGTH, NUMBER_PATTERN, NUMBERS, THOUSANDS_PATTERN
from stagewise.data.text.column import HASH_PREFIX, TextColumn, hash_level
from stagewise.export.fields import Field
from stagewise.export.sql.dialect import Dialect
from stagewise.export.sql.query import Query

_N_DIGITS = len(hash_level("")) - len(HASH_PREFIX)


def read_cells(dialect: Dialect, field: Field[TextColumn]) -> str:
    """Read a column as the bytes of its composed text, or NULL where it is missing."""
    cell, codes = dialect.read_level(field), list(map(dialect.text, field.missing_texts))
    if not codes:
        return cell
    is_missing = dialect.is_among(dialect.strip(f"decode({cell})"), codes)
    return f"CASE WHEN {is_missing} THEN NULL ELSE {cell} END"


def measure_cell(dialect: Dialect, cell: str, measure: str) -> str:
    """Return what `TextCells.measure` does, given the name of a `cell` from `read_cells`."""
    if measure == LENGTH:
        return f"length({dialect.strip(f'decode({cell})')})"
    # A dash is a minus only after a space, or at the start.
    matches = f"regexp_extract_all(' ' || decode({cell}), '(?: -)?{NUMBER_PATTERN}')"
    digits = "ltrim(found, ' -')"
    comma = f"CASE WHEN regexp_full_match({digits}, '{THOUSANDS_PATTERN}') THEN '' ELSE '.' END"
    plain = f"regexp_extract(replace({digits}, ',', {comma}), '[0-9]+(?:[.][0-9]+)?')"
    size = f"coalesce(TRY_CAST({plain} AS DOUBLE), {dialect.number(math.inf)})"
    number = f"CASE WHEN starts_with(found, ' ') THEN -1 ELSE 1 END * {size}"
    place = NUMBERS.index(measure) + 1
    return f"list_transform({matches}[{place}:{place}], lambda found: {number})[1]"


def add_hashing(query: Query, column: TextColumn, level: str) -> None:
    """Add a step that replaces the text named `level` by its hash, where that is a level."""
    hashes = (one for one in map(str, column.levels) if one.startswith(HASH_PREFIX))
    listed = f"[{','.join(map(query.dialect.text, hashes))}]"
    table = query.add_constants(["known"], f"SELECT encode(unnest({listed}))")
    hashed = f"encode('{HASH_PREFIX}' || left(sha256({level}), {_N_DIGITS}))"
    join = f"LEFT JOIN {table} ON {table}.known = {hashed}"
    query.add({level: f"coalesce({table}.known, {level})"}, join=join)
