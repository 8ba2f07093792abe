"""Turns a category's values into keys, of which each level has its own."""

from typing import NamedTuple

from stagewise.export.matching import list_keys
from stagewise.export.sql.dialect import Dialect, Field

_EXACT, _STRIPPED = " =", " ~"
"""These begin the keys of two of the three lookups. No key of the third begins with a space."""


class LevelKeys(NamedTuple):
    """How a query finds the level of a value."""

    key: str
    """SQL for the value's key, which is NULL if it is missing."""
    spellings: list[list[str]]
    """Each level's keys, as SQL."""
    order: list[int]
    """The levels' positions, by ascending key."""


def find_level_keys(dialect: Dialect, field: Field, value: str) -> LevelKeys:
    """Return the keys of a category, given the name of the `value` that `read_level` made."""
    levels = field.column.levels
    numbers = {at: level for at, level in enumerate(levels) if not isinstance(level, str)}
    spellings: list[list[str]] = [[] for _ in levels]
    for at, number in numbers.items():
        spellings[at].append(dialect.level(number))
    order = sorted(numbers, key=numbers.__getitem__)
    if "text" not in field.column.families:
        return LevelKeys(value, spellings, order)

    keys, text = list_keys(field.column), dialect.level_text(value)
    stripped = dialect.strip(text)
    listed = [
        (form, at) for at in keys.lowered.values() for form in dialect.lower_forms(str(levels[at]))
    ]
    cases = []
    if missing := dialect.text_forms(field.missing_texts):
        cases.append(f"WHEN {stripped} IN ({', '.join(map(dialect.text, missing))}) THEN NULL")
    for mark, tested, entries in (_EXACT, text, keys.exact), (_STRIPPED, stripped, keys.stripped):
        forms = {form: at for key, at in entries.items() for form in dialect.text_forms([key])}
        listed += [(mark + form, at) for form, at in forms.items() if at < len(levels)]
        if forms:
            among = ", ".join(map(dialect.text, forms))
            cases.append(f"WHEN {tested} IN ({among}) THEN '{mark}' || {tested}")
    for form, at in sorted(listed):
        spellings[at].append(dialect.level(form))
        order.append(at)
    key = dialect.lower(stripped, {letter for key in keys.lowered for letter in key})
    key = f"CASE {' '.join(cases)} ELSE {key} END" if cases else key
    return LevelKeys(dialect.level_key(value, key), spellings, list(dict.fromkeys(order)))
