"""The reading of whole cells of text: missing codes, measures and hashed levels."""

from stagewise.data.text.cells import LENGTH, NUMBER_PATTERN, NUMBERS, THOUSANDS_PATTERN
from stagewise.data.text.column import HASH_PREFIX, TextColumn, hash_level
from stagewise.export.fields import Field
from stagewise.export.sql.dialect import Dialect
from stagewise.export.sql.duckdb import DuckDB
from stagewise.export.sql.query import Query
from stagewise.export.sql.typed import TypedDialect

_N_DIGITS = len(hash_level("")) - len(HASH_PREFIX)


def read_cells(dialect: Dialect, field: Field[TextColumn]) -> str:
    """Read a column's composed text as `read_level` does, or NULL where it is missing."""
    cell, codes = dialect.read_level(field), dialect.text_forms(field.missing_texts)
    if not codes:
        return cell
    stripped = dialect.strip(dialect.level_text(cell))
    is_missing = dialect.is_among(stripped, list(map(dialect.text, codes)))
    return f"CASE WHEN {is_missing} THEN NULL ELSE {cell} END"


def measure_cell(dialect: Dialect, cell: str, measure: str) -> str:
    """Return what `TextCells.measure` does, given the name of a `cell` from `read_cells`."""
    assert isinstance(dialect, TypedDialect)
    text, digits = dialect.level_text(cell), "ltrim(found, ' -')"
    if measure == LENGTH:
        return f"length({dialect.strip(text)})"
    comma = f"CASE WHEN {dialect.full_match(digits, THOUSANDS_PATTERN)} THEN '' ELSE '.' END"
    size = dialect.parse_match(f"replace({digits}, ',', {comma})", "[0-9]+(?:[.][0-9]+)?")
    number = f"CASE WHEN starts_with(found, ' ') THEN -1 ELSE 1 END * {size}"
    # A dash is a minus only after a space, or at the start.
    pattern = f"(?: -)?{NUMBER_PATTERN}"
    return dialect.with_match(f"' ' || {text}", pattern, NUMBERS.index(measure), number)


def add_hashing(query: Query, column: TextColumn, level: str) -> None:
    """Add a step that replaces the text named `level` by its hash, where that is a level."""
    dialect, levels = query.dialect, map(str, column.levels)
    assert isinstance(dialect, TypedDialect)
    hashes = [dialect.text(one) for one in levels if one.startswith(HASH_PREFIX)]
    hashed = f"{dialect.text(HASH_PREFIX)} || left({dialect.sha256(level)}, {_N_DIGITS})"
    if isinstance(dialect, DuckDB):
        table = query.add_constants(["known"], f"SELECT encode(unnest([{','.join(hashes)}]))")
        join = f"LEFT JOIN {table} ON {table}.known = encode({hashed})"
        query.add({level: f"coalesce({table}.known, {level})"}, join=join)
    else:
        is_known = dialect.is_among(hashed, hashes)
        query.add({level: f"CASE WHEN {is_known} THEN {hashed} ELSE {level} END"})
