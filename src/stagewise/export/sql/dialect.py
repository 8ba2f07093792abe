"""What each engine has to say in its own way. Arguments and results of type `str` are SQL."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from typing import ClassVar

from stagewise.data.columns import LevelColumn, TemporalColumn
from stagewise.data.values import Level
from stagewise.export.fields import Field
from stagewise.export.sql.syntax import in_groups, source_column
from stagewise.jit import Array

WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
"""All that `str.strip` takes off."""


class Dialect(ABC):
    """An engine. Its readers give NULL for a missing value, and stop the query at a wrong one."""

    barrier: ClassVar[str] = ""
    """Ends a step, to keep the engine from copying its expressions into the next."""
    packs_above: ClassVar[float] = math.inf
    """With more inputs than this, the codes of target statistics share columns."""
    joins_reorder: ClassVar[bool]
    quotient: ClassVar[str]
    """The operator that divides integers."""
    character: ClassVar[str]
    """The function from a code point to text."""

    def text(self, value: str) -> str:
        """Spell some text. Control characters go by number, so line ends survive any editor."""
        if re.search("[\ud800-\udfff]", value):
            raise ValueError(f"SQL cannot spell {value!r}, which holds half of a surrogate pair.")
        parts = [
            f"{self.character}({ord(part)})" if at % 2 else "'" + part.replace("'", "''") + "'"
            for at, part in enumerate(re.split("([\0-\x1f])", value))
        ]
        return in_groups(lambda some: f"({' || '.join(some)})", parts)

    def literal(self, value: Level) -> str:
        """Spell a value so that the engine reads back exactly that."""
        if isinstance(value, str):
            return self.text(value)
        return self.number(value) if isinstance(value, float) else str(value).upper()

    def refuse(self, name: str, wanted: str) -> str:
        """Stop the query, because a row's value in some column is not what it should be."""
        return self.fail(f"Column {name!r} must hold {wanted}, not ", source_column(name))

    def read_single(self, name: str) -> str | None:
        """Read a column as doubles if it holds float32, and else as NULL. None if none can."""
        return None

    def level(self, level: Level) -> str:
        """Spell a number as `read_level` gives it, or a text as `level_key` does."""
        return self.literal(level)

    def level_text(self, value: str) -> str:
        """Return a `value` from `read_level` as text without a collation."""
        return value

    def text_forms(self, texts: Sequence[str]) -> list[str]:
        """Return the Unicode forms, not yet as SQL, in which `level_text` may give some `texts`."""
        return list(texts)

    def lower_forms(self, level: str) -> list[str]:
        """Return what `strip` and `lower` make of the spellings of `level`, not yet as SQL."""
        return [level.strip().lower()]

    def lower(self, text: str, letters: Set[str]) -> str:
        """Put `text` in lower case, to compare it with keys that are made of these `letters`."""
        return f"lower({text})"

    def without_nan(self, number: str) -> str:
        """Turn NaN into NULL, unless the engine does that itself, as SQLite does."""
        return number

    def is_among(self, value: str, constants: Sequence[str]) -> str:
        """Test for a few `constants`. In a `CASE`, `value` is read only for rows that get there."""
        return f"{value} IN ({', '.join(constants)})"

    @abstractmethod
    def level_key(self, value: str, key: str) -> str:
        """Return what to look up: `key` where `value` is text, and otherwise `value`."""

    @abstractmethod
    def strip(self, text: str) -> str:
        """Take `WHITESPACE` off both ends of `text`."""

    @abstractmethod
    def read_text(self, name: str) -> str:
        """Read a column's text, without a collation. Any other value gives NULL."""

    @abstractmethod
    def require_width(self, n_columns: int) -> None:
        """Refuse a step with more columns than the engine allows."""

    @abstractmethod
    def number(self, value: float) -> str:
        """Spell a double, which may be infinite."""

    @abstractmethod
    def fail(self, message: str, value: str) -> str:
        """Stop the query with a plain message and then a value."""

    @abstractmethod
    def read_number(self, name: str) -> str:
        """Read a column as doubles."""

    @abstractmethod
    def read_whole(self, name: str) -> str:
        """Read a column as numbers that compare exactly with integers of 64 bits."""

    @abstractmethod
    def read_level(self, field: Field[LevelColumn]) -> str:
        """Read a column as numbers or text that compare alike under any collation."""

    @abstractmethod
    def read_time(self, field: Field[TemporalColumn]) -> str:
        """Read a column as a whole number of microseconds."""

    @abstractmethod
    def code(self, value: str, thresholds: Array) -> str:
        """Return 1 plus the number of ascending thresholds that a value, not NULL, reaches."""

    @abstractmethod
    def date_part(self, part: str, midnight: str) -> str:
        """Return the "month", "day of month" or "day of year" of a `midnight` in microseconds."""

    @abstractmethod
    def exp(self, number: str) -> str:
        """Return the exponential, which is zero or infinite beyond the range of doubles."""

    @abstractmethod
    def greatest(self, numbers: Sequence[str]) -> str:
        """Return the greatest of 2 to 100 numbers."""

    @abstractmethod
    def ranked(self, numbers: Sequence[str], rank: int) -> str:
        """Return the number that has a rank, from 0 for the least."""
