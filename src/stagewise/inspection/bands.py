"""Names for bands of a column's values."""

import math

import numpy as np

from stagewise.data.columns import Column
from stagewise.inspection.rules import spell_exactly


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


def name_exact_band(lower: float, upper: float) -> str:
    """Name the numbers from `lower` to below `upper`, with every digit that a bound needs."""
    ends = math.nextafter(lower, -math.inf), lower, math.nextafter(upper, -math.inf), upper
    with np.errstate(over="ignore"):
        before, first, last, after = np.array(ends).astype(np.float32)
    if before < first == last < after:
        return str(first).removesuffix(".0")  # All the forms of one value that is looked up.
    (low, excludes_low), (high, includes_high) = (
        (None, False) if math.isinf(end) else spell_exactly(end) for end in (lower, upper)
    )
    name = name_band(low, high, excludes_low)
    return name.replace("<", "<=") if includes_high else name
