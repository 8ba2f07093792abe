"""Names for bands of a column's values."""

from stagewise.data.columns import Column


def spell_bound(column: Column, bound: float) -> str:
    """Return a `bound` on a `column`'s own values as a date, a time or a number."""
    return column.format_threshold(0, bound) or f"{bound:.7g}"


def name_band(low: str | None, high: str | None, excludes_low: bool = False) -> str:
    """Name the values from `low` to below `high`. None is no bound, and equal ones are a value."""
    if low is None:
        return "any value" if high is None else f"< {high}"
    if high is None:
        return f"{'>' if excludes_low else '>='} {low}"
    return low if low == high else f"{'> ' * excludes_low}{low} to < {high}"
