"""What DuckDB and PostgreSQL share: a column has one type, and there are regular expressions."""

import functools
import sys
from abc import abstractmethod
from collections.abc import Iterable, Sequence, Set
from typing import ClassVar

from stagewise.data.columns import LevelColumn
from stagewise.data.values import Level
from stagewise.export.fields import Field
from stagewise.export.sql.dialect import Dialect

_BEYOND_64_BITS = "1e30"
_CAPITAL_SIGMA, _SIGMA, _FINAL_SIGMA = "\u03a3\u03c3\u03c2"


class TypedDialect(Dialect):
    """An engine whose readers ask for the type of a column, which is unknown until it runs."""

    name: ClassVar[str]
    whole: ClassVar[str]
    """A type that holds integers of more than 64 bits."""

    def read_whole(self, name: str) -> str:
        number, (is_integer, integer) = self.read_number(name), self.read_integer(name)
        is_digits = self.full_match(self.read_text(name), " *[-+]?[0-9]{1,30} *")
        # Rounding down keeps a number's side of every integer.
        within = f"greatest(least(floor({number}), {_BEYOND_64_BITS}), -{_BEYOND_64_BITS})"
        return (
            f"CASE WHEN {is_integer} OR {is_digits} THEN {integer} "
            f"WHEN {number} IS NOT NULL THEN {self.to_whole(within)} END"
        )

    def read_level(self, field: Field[LevelColumn]) -> str:
        value, number = self.column(field.name), self.read_number(field.name)
        levels, is_number = field.column.levels, self.is_number(value)
        if field.column.families == {"text"}:
            is_text, text = self.read_composed(field.name)
            return (
                f"CASE WHEN {is_text} THEN {text} "
                f"WHEN CASE WHEN {is_number} THEN {number} IS NOT NULL ELSE {value} IS NOT NULL "
                f"END THEN {self.as_text(self.refuse(field.name, 'text'))} END"
            )
        if "text" in field.column.families:
            raise ValueError(
                f"The levels of column {field.name!r} mix numbers and text, as no column of "
                f"{self.name} can. Make them all text, and fit again."
            )
        # Doubles would confuse such a level with its neighbours.
        if any(isinstance(level, int) and 2**53 <= abs(level) < 2**64 for level in levels):
            if not all(isinstance(level, int) and abs(level) < 2**64 for level in levels):
                raise ValueError(
                    f"The levels of column {field.name!r} mix integers beyond 2**53 with numbers "
                    "that no integer column holds. Make them all text, and fit again."
                )
            number = (
                f"CASE WHEN {number} > floor({number}) "
                f"THEN CAST({_BEYOND_64_BITS} AS {self.whole}) "
                f"ELSE {self.read_whole(field.name)} END"
            )
        wrong = self.refuse(field.name, "numbers")
        return f"CASE WHEN {is_number} THEN {number} WHEN {value} IS NOT NULL THEN {wrong} END"

    def level(self, level: Level) -> str:
        if isinstance(level, str):
            return self.level_key("", self.text(level))
        is_whole = isinstance(level, int) and abs(level) < 2**64
        return str(int(level)) if is_whole else self.number(float(level))

    def lower(self, text: str, letters: Set[str]) -> str:
        """Python differs for two capitals: a dotted I keeps its dot, and a last sigma is final."""
        text = f"replace({text}, chr(304), 'i' || chr(775))"
        if not letters.isdisjoint(_SIGMA + _FINAL_SIGMA):
            text = self.replace_matches(text, self._final_sigma(letters), f"\\1{_FINAL_SIGMA}\\2")
        return self.lower_each(text, letters)

    def _final_sigma(self, letters: Set[str]) -> str:
        """Return a pattern for a capital sigma that ends a word of these `letters`, in any case."""

        def spell(chosen: Iterable[str]) -> str:
            return "".join(map(self.code_point, sorted(chosen)))

        def goes_on(rest: str) -> bool:
            return f"A{_CAPITAL_SIGMA}{rest}".lower()[1] == _SIGMA

        # Unicode's rule looks past accents and some marks, to the nearest letter that has a case.
        capitals = (capital for capital, small in list_capitals().items() if small in letters)
        alphabet = {"a", "'", _CAPITAL_SIGMA, *letters, *capitals}
        cased = spell(filter(goes_on, alphabet))
        skipped = spell(one for one in alphabet if goes_on(f"{one}a") and not goes_on(one))
        return f"([{cased}][{skipped}]*){_CAPITAL_SIGMA}([{skipped}]*(?:[^{cased}{skipped}]|$))"

    def greatest(self, numbers: Sequence[str]) -> str:
        return f"greatest({', '.join(numbers)})"

    def replace_matches(self, text: str, pattern: str, replacement: str) -> str:
        """Replace every match."""
        return f"regexp_replace({text}, {self.text(pattern)}, {self.text(replacement)}, 'g')"

    def as_text(self, failure: str) -> str:
        """Let a result of `fail` stand in a `CASE` that gives text."""
        return failure

    @abstractmethod
    def is_number(self, value: str) -> str:
        """Test whether a column's type is numeric or boolean."""

    @abstractmethod
    def read_integer(self, name: str) -> tuple[str, str]:
        """Return a test for a type that is more exact than doubles, and its reading as `whole`.

        The reading must also suit text that spells an integer.
        """

    @abstractmethod
    def to_whole(self, number: str) -> str:
        """Convert a double that has no fraction to `whole`, exactly."""

    @abstractmethod
    def read_composed(self, name: str) -> tuple[str, str]:
        """Return a test for a type that may hold text levels, and its reading in Unicode's NFC."""

    @abstractmethod
    def lower_each(self, text: str, letters: Set[str]) -> str:
        """Lower each character of `text` by itself, at least where that gives one of `letters`."""

    @abstractmethod
    def code_point(self, letter: str) -> str:
        """Spell a `letter` within a pattern. Patterns are not yet SQL."""

    @abstractmethod
    def full_match(self, text: str, pattern: str) -> str:
        """Test whether all of `text` matches."""

    @abstractmethod
    def parse_match(self, text: str, pattern: str) -> str:
        """Return the first match, which spells a number without a sign, as the nearest double."""

    @abstractmethod
    def with_match(self, text: str, pattern: str, place: int, result: str) -> str:
        """Return `result`, in which `found` is the match at `place` from 0, or NULL without one."""

    @abstractmethod
    def sha256(self, level: str) -> str:
        """Return the hash of a value from `read_level`, in hexadecimal."""


@functools.cache
def list_capitals() -> dict[str, str]:
    """Return each character that Python lowers, with the first character of its lower case."""
    characters = map(chr, range(sys.maxunicode + 1))
    return {one: one.lower()[0] for one in characters if one.lower() != one}
