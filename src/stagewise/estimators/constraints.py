"""Checks the constraints that a user gives, and restates them by column position."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from stagewise.context import Target
from stagewise.data.source import Source, find_columns


def read_monotonic(given: Any, source: Source, target: Target) -> list[int] | None:
    """Return each column's direction, unless none has one."""
    if given is None:
        return None
    if hasattr(given, "items"):
        columns = find_columns("monotonic_cst", given.keys(), source.labels)
        values = [value for _, value in given.items()]
    elif len(columns := list(range(source.n_columns))) != len(values := list(given)):
        raise ValueError(
            f"monotonic_cst has {len(values):,} entries, but X has {source.n_columns:,} columns. "
            "Give one for each, or a dict by name."
        )
    directions = [0] * source.n_columns
    for column, value in zip(columns, values, strict=True):
        if not isinstance(value, Real) or isinstance(value, bool) or value not in (-1, 0, 1):
            raise ValueError(
                f"monotonic_cst must be 1 (rising), -1 (falling) or 0 for each column, but is "
                f"{value!r} for {source.labels[column]!r}."
            )
        directions[column] = int(float(value))
    if any(directions) and target.classes is not None and len(target.classes) > 2:
        raise ValueError(
            f"monotonic_cst needs two classes, not {len(target.classes):,}: they cannot all become "
            "likelier together. Fit one class against the rest, or give y a column for each."
        )
    return directions if any(directions) else None


def read_interactions(given: Any, source: Source) -> list[list[int]] | str | None:
    """Return each group's columns, or the word that stands for them."""
    if given is None or isinstance(given, str):
        return given
    for group in given:
        if isinstance(group, str | Mapping) or not isinstance(group, Iterable):
            raise ValueError(
                f"interaction_cst must be a list of lists of columns, but holds {group!r}."
            )
    return [sorted(find_columns("interaction_cst", group, source.labels)) for group in given]
