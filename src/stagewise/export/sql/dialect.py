"""What each engine has to say in its own way. Arguments and results of type `str` are SQL."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from stagewise.data.columns import Column
from stagewise.data.values import Level
from stagewise.export.sql.names import source_column
from stagewise.jit import Array

_MOST_OPERANDS = 100


class Field(NamedTuple):
    """A column of the user's table, and what the model knows about it."""

    name: str
    column: Column

    @property
    def sql(self) -> str:
        return source_column(self.name)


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

    def spellings(self, field: Field, level: Level) -> list[str]:
        """Return all that `read_level` may give for a level."""
        return [self.literal(level)]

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
    def read_level(self, field: Field) -> str:
        """Read a column as values that equal their levels' `spellings`, under any collation."""

    @abstractmethod
    def read_time(self, field: Field) -> str:
        """Read a column as a whole number of microseconds."""

    @abstractmethod
    def code(self, value: str, thresholds: Array) -> str:
        """Return 1 plus the number of ascending thresholds that a value, not NULL, reaches."""

    @abstractmethod
    def month(self, midnight: str) -> str:
        """Return the month of a day, given its start in microseconds."""

    @abstractmethod
    def without_nan(self, number: str) -> str:
        """Turn NaN into NULL."""

    @abstractmethod
    def exp(self, number: str) -> str:
        """Return the exponential, which is zero or infinite beyond the range of doubles."""

    @abstractmethod
    def greatest(self, numbers: Sequence[str]) -> str:
        """Return the greatest of 2 to 100 numbers."""

    @abstractmethod
    def ranked(self, numbers: Sequence[str], rank: int) -> str:
        """Return the number that has a rank, from 0 for the least."""


def in_groups(combine: Callable[[Sequence[str]], str], operands: Sequence[str]) -> str:
    """Combine any number of operands, within the engines' limits on depth and arguments."""
    while len(operands) > 1:
        groups = (
            operands[at : at + _MOST_OPERANDS] for at in range(0, len(operands), _MOST_OPERANDS)
        )
        operands = [combine(group) if len(group) > 1 else group[0] for group in groups]
    return operands[0]
