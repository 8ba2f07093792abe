"""What each engine has to say in its own way. Arguments and results of type `str` are SQL."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence, Set
from typing import ClassVar

from stagewise.data.columns import LevelColumn, TemporalColumn
from stagewise.data.values import Level
from stagewise.export.fields import Field
from stagewise.export.sql.syntax import SOURCE, fold, in_groups, quote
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
    double: ClassVar[str] = "DOUBLE"
    """The type of 64-bit floats."""

    def quote(self, name: str) -> str:
        """Return a name as an identifier."""
        return quote(name)

    def column(self, name: str) -> str:
        """Refer to a column of the user's table."""
        # Without the table's alias, SQLite would take the name of an absent column for a string.
        return f"{SOURCE}.{self.quote(name)}"

    def fold(self, name: str) -> bytes:
        """Return a name as the engine compares it."""
        return fold(name)

    def require_distinct(self, name: str, others: Iterable[str], role: str) -> None:
        """Refuse a column that the engine would take for one of the others."""
        for other in others:
            if self.fold(other) == self.fold(name):
                raise ValueError(
                    f"SQL cannot tell column {name!r} from {other!r}, {role}. Rename it."
                )

    def require_titles(self, titles: Sequence[str]) -> None:
        """Refuse a result whose columns the engine cannot give."""
        self.require_width(len(titles))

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
        return self.fail(f"Column {name!r} must hold {wanted}, not ", self.column(name))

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

    def contains(self, text: str, part: str) -> str:
        """Test whether `text` holds `part`."""
        return f"instr({text}, {part}) > 0"

    def leaf(self, value: float) -> str:
        """Spell a leaf's value, of which a query has very many."""
        return self.number(value)

    def unshared(self, constant: object) -> str:
        """Spell a constant that a query is unlikely to hold twice."""
        return str(constant)

    def remainder(self, number: str, divisor: int) -> str:
        """Return the remainder of an integer, which has the sign of `number`."""
        return f"{number} % {divisor}"

    def subtract(self, first: str, second: str) -> str:
        """Subtract doubles. Here and below, a result out of range is zero or infinite."""
        return f"{first} - {second}"

    def multiply(self, first: str, second: str) -> str:
        """Multiply doubles."""
        return f"{first} * {second}"

    def divide(self, above: str, below: str) -> str:
        """Divide by a double that is not zero."""
        return f"{above} / {below}"

    def weighted_sum(
        self, weights: Sequence[float], terms: Sequence[str], bounds: Sequence[float]
    ) -> str:
        """Add up `weights * terms` in order, where no term's magnitude is above its bound."""
        pairs = zip(weights, terms, strict=True)
        return " + ".join(f"{self.number(weight)} * {term}" for weight, term in pairs)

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
