"""Restates how text is matched with a category's levels, as lookups that a runtime can make.

`LevelColumn.match_levels` tries the text itself, then without padding, then in lower case too.
The last step alone is right for nearly every level, so an export lists each level only once.
"""

import string
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from stagewise.data.columns import LevelColumn

_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


class TextKeys(NamedTuple):
    """Three lookups of a text's entry in a column's tables. The first that has its key decides."""

    exact: dict[str, int]
    """By the text itself: the levels that only padding tells from another."""
    stripped: dict[str, int]
    """By the text without padding: the levels that only case tells from another."""
    lowered: dict[str, int]
    """By the text without padding and in lower case: all other levels."""


def list_keys(column: LevelColumn) -> TextKeys:
    """Return the keys of a `column` whose levels may be text."""
    (stripped, lowered), unseen = column.loose_entries, len(column.levels)
    texts = {level: at for at, level in enumerate(column.levels) if isinstance(level, str)}
    return TextKeys(
        {level: at for level, at in texts.items() if stripped[level.strip()] != at},
        {key: at for key, at in stripped.items() if lowered.get(key.lower(), unseen) != at},
        {key: at for key, at in lowered.items() if at != unseen},
    )


def unicode_forms(texts: Iterable[str]) -> list[str]:
    """Return `texts` with accents composed and decomposed, for a runtime that cannot normalise."""
    forms = (form for text in texts for form in (text, unicodedata.normalize("NFD", text)))
    return list(dict.fromkeys(forms))


def ascii_lower_forms(level: str) -> list[str]:
    """Return what the common spellings of `level` become where only ASCII letters are lowered."""
    text = level.strip()
    if text.isascii():
        return [text.lower()]
    cases = text, text.lower(), text.upper(), text.title(), text.capitalize()
    # Some do not lead back to the level: the upper case of ß is SS.
    same = (case for case in cases if unicodedata.normalize("NFC", case).lower() == text.lower())
    return list(dict.fromkeys(form.translate(_ASCII_LOWER) for form in unicode_forms(same)))
