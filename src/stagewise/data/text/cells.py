"""A column's distinct cells, with their tokens and *measures*: a length, and any numbers."""

import itertools
import math
import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from stagewise.data.joining import drop_unused_levels, to_levels
from stagewise.data.text.vocabulary import TokenMatrix, Vocabulary
from stagewise.data.values import Level, Values
from stagewise.jit import Array

LENGTH, NUMBERS = "length", ("number 1", "number 2", "number 3")
MEASURES = LENGTH, *NUMBERS
NUMBER_PATTERN = "[0-9][0-9]*(?:[.,][0-9]+)*"
"""Python finds a pattern faster if it starts with one character."""
THOUSANDS_PATTERN = r"[1-9][0-9]{0,2}(?:,[0-9]{3})+(?:\.[0-9]+)?"
"""A number whose commas part thousands. In any other, the first mark is the decimal one."""

_NUMBER, _THOUSANDS = re.compile(NUMBER_PATTERN), re.compile(THOUSANDS_PATTERN)


class TextCells:
    """Some rows of a column of text. What is worked out from them is kept, for other folds."""

    def __init__(self, levels: Sequence[Level | None], codes: Array) -> None:
        if len(levels) > len(codes):  # These are a few rows of a longer table.
            codes, levels = drop_unused_levels(codes, levels)
        self._levels = [*levels, None]
        self.texts = ["" if level is None else str(level) for level in self._levels]
        self.codes = codes % len(self.texts)
        """Each row's position in `texts`."""
        self._matrices: dict[Vocabulary, TokenMatrix] = {}

    @classmethod
    def of(cls, values: Values) -> "TextCells":
        """Return the cells of a column's `values`."""
        found = to_levels(values)
        if cls not in found.memo:
            found.memo[cls] = cls(found.levels, found.codes)
        return found.memo[cls]

    def tokens(self, vocabulary: Vocabulary) -> TokenMatrix:
        """Return the known tokens of each of `texts`."""
        if vocabulary not in self._matrices:
            self._matrices[vocabulary] = vocabulary.read(self.texts)
        return self._matrices[vocabulary]

    def measure(self, name: str) -> Array:
        """Return one of `MEASURES` for each row, or NaN where it has none."""
        return (self._lengths if name == LENGTH else self._numbers[NUMBERS.index(name)])[self.codes]

    @cached_property
    def _lengths(self) -> Array:
        pairs = zip(self._levels, self.texts, strict=True)
        return np.array([math.nan if level is None else len(text.strip()) for level, text in pairs])

    @cached_property
    def _numbers(self) -> Array:
        numbers = np.full((len(NUMBERS), len(self.texts)), np.nan)
        for at in itertools.compress(itertools.count(), map(_NUMBER.search, self.texts)):
            for row, match in zip(numbers, _NUMBER.finditer(self.texts[at]), strict=False):
                row[at] = _parse_number(match)
        return numbers


def _parse_number(match: re.Match[str]) -> float:
    digits, start = match[0], match.start()
    if not digits.isdigit():
        has_thousands = _THOUSANDS.fullmatch(digits)
        digits = ".".join(digits.replace(",", "" if has_thousands else ".").split(".", 2)[:2])
    # A dash after anything but a space joins two parts, as in "A-12".
    is_negative = match.string[max(start - 2, 0) : start] in ("-", " -")
    return -float(digits) if is_negative else float(digits)
