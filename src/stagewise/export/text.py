"""What a column of text asks of a runtime beyond a category, and the refusal where it cannot."""

from stagewise.data.columns import Column
from stagewise.data.text.column import TextColumn
from stagewise.export.fields import Field


def find_measure(column: TextColumn, part: int) -> str | None:
    """Return the measure that the input numbered `part` is, if it is one."""
    return column.measures[part - len(column.tables)] if part >= len(column.tables) else None


def reads_words(column: TextColumn, part: int) -> bool:
    """Say whether the input numbered `part` has a word score."""
    return part < len(column.tables) and bool(column.weights[:, part].any())


def require_encoding(runtime: str, field: Field[TextColumn], part: int) -> None:
    """Refuse the input numbered `part` unless it depends only on a cell's level."""
    if measure := find_measure(field.column, part):
        raise _refusal(runtime, f"find the {measure} in the cells of", field.name)
    if reads_words(field.column, part):
        raise _refusal(runtime, "read the words of", field.name)


def require_plain_levels(runtime: str, field: Field[Column]) -> None:
    """Refuse to match the levels of a column that keeps some only as hashes."""
    if isinstance(field.column, TextColumn) and field.column.has_hashed_levels:
        raise _refusal(runtime, "match the hashed rare levels of", field.name)


def _refusal(runtime: str, task: str, name: str) -> ValueError:
    return ValueError(
        f"{runtime} cannot {task} text column {name!r}. Export SQL for DuckDB, or fit again with "
        f"text_features=None or with a list of text_features that leaves out {name!r}."
    )
