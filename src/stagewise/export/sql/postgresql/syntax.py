"""Constants and subqueries as PostgreSQL needs them."""

from stagewise.jit import Array

IN_STEP = "WHERE link"
"""This always holds. Without it, a subquery would be planned apart from its step, whose cost would
then count toward JIT compilation."""


def number(value: float) -> str:
    """Spell a double. Without its type it would be a `numeric`."""
    return f"float8 '{float(value)!r}'"


def spell_array(numbers: Array, kind: str = "") -> str:
    """Spell a constant array, by default of doubles or of 32-bit integers."""
    kind = kind or ("float8" if numbers.dtype.kind == "f" else "int4")
    return f"CAST('{{{','.join(map(repr, numbers.tolist()))}}}' AS {kind}[])"


def let(result: str, **values: str) -> str:
    """Return `result`, in which each of `values` has its name and is evaluated once."""
    listed = ", ".join(f"{value} AS {name}" for name, value in values.items())
    return f"(SELECT {result} FROM (SELECT {listed} OFFSET 0) AS bound {IN_STEP})"
