"""What both exporters need to know of a user's column: its inputs, missing codes and text keys."""

import string
import unicodedata
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from stagewise.data.cell_formats import CellFormat, TableFormat
from stagewise.data.columns import Column, LevelColumn
from stagewise.data.derived import Derived
from stagewise.data.schema import Schema

_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_C_co = TypeVar("_C_co", bound=Column, covariant=True)


@dataclass(frozen=True)
class Field(Generic[_C_co]):
    """A column of the user's table, with the way that its cells were read at the fit."""

    name: str
    column: _C_co
    key: Hashable
    """Its name or position, as `table_format` has it."""
    table_format: TableFormat

    @staticmethod
    def of(schema: Schema, position: int) -> "Field[Any]":
        """Return the field at `position` in `schema`."""
        name = str(schema.labels[position])
        return Field(name, schema.column(position), schema.name(position), schema.format)

    @property
    def cell_format(self) -> CellFormat | None:
        return self.table_format.columns.get(self.key)

    @property
    def missing_texts(self) -> list[str]:
        return self.table_format.missing_texts(self.key)

    def missing(self, kind: str) -> list[float]:
        """Return the numbers, or microseconds, that mean missing among values of some `kind`."""
        return self.table_format.missing_values(self.key, kind)


class InputPlace(NamedTuple):
    """Where one of a schema's inputs comes from."""

    number: int
    """Its position among all the inputs."""
    position: int
    """The position of its column, or -1 if it is derived."""
    part: int
    """Its position among the inputs of its `Column` or `Derived`."""


def list_inputs(schema: Schema) -> list[tuple[Column | Derived, InputPlace]]:
    """Return for each input the object on whose class an exporter dispatches, and its place."""
    return [
        (schema.column(origin), InputPlace(number, origin, part))
        if isinstance(origin, int)
        else (origin, InputPlace(number, -1, part))
        for number, (origin, part) in enumerate(schema.input_origins())
    ]


def cannot_export(runtime: str, schema: Schema, place: InputPlace) -> ValueError:
    """Return the error for an input of a class that the exporter for `runtime` does not know."""
    name = schema.input_names()[place.number]
    return ValueError(f"{runtime} cannot compute {name!r}. Drop its column, and fit again.")


class TextKeys(NamedTuple):
    """Three lookups of a text's entry. The first that has its key decides.

    `LevelColumn.match_levels` tries the text itself, then without padding, then in lower case too.
    The last step alone is right for nearly every level, so an export lists each level only once.
    """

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
