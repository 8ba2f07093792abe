"""Cuts text into tokens: words, pairs of words, and character n-grams.

A cell is first *normalised*: its words are put in lower case, with one space around each. So
"190Nm@ 2000rpm" becomes " 190 nm 2000 rpm ". Every token is a span of that text, such as " nm ",
" nm 2000 " or the n-gram " rp".

It is compiled, since library tokenisers would take longer than the trees do.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, inline, kernel, routine

UNSPACED_SCRIPTS = (
    (0x0E00, 0x109F),  # Thai, Lao, Tibetan and Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x3040, 0x30FF),  # Kana
    (0x3400, 0x9FFF),  # Chinese characters
    (0xAC00, 0xD7A3),  # Hangul, whose words take many endings
    (0xF900, 0xFAFF),
    (0xFF66, 0xFF9F),
    (0x20000, 0x323AF),
)
"""Ranges of code points in which each character is taken for a word."""
MARKS = "!?%+"
"""Punctuation that is a word, as currency signs and emoji are."""
VARIATION_SELECTORS = 0xFE00, 0xFE0F
SHORTEST_NGRAM, LONGEST_NGRAM = 3, 4

SEPARATOR, LETTER, DIGIT, SYMBOL, UNSPACED = range(1, 6)
_CLASS_BITS, _SPACE, _N_ASCII = 3, ord(" "), 128
_TABLE = np.zeros(0x110000, np.uint32)
"""For each code point that has been met: its lower case, and in the lowest bits its class."""


class Tokens(NamedTuple):
    """The tokens of some cells, repeats included."""

    text: Array
    """The code points of the normalised cells, end to end."""
    spans: Array
    """Of shape (n_tokens, 2): where each token starts and stops in `text`."""
    hashes: Array
    starts: Array
    """The first token of each cell, and then their number."""

    def spell(self, tokens: Array) -> list[str]:
        """Return the text of some `tokens`, by number."""
        text = self.text.tobytes().decode("utf-32-le")
        return [text[start:stop] for start, stop in self.spans[tokens].tolist()]


def tokenize(cells: Sequence[str], has_ngrams: bool) -> Tokens:
    """Return the tokens of some `cells`, whose accents are in Unicode's composed form."""
    characters, ends = _encode(cells)
    rare = characters[characters >= _N_ASCII]
    _learn_characters(set(rare[_TABLE[rare] == 0].tolist()))
    text = np.empty(2 * len(characters) + len(cells), np.uint32)
    # Pages that are never written cost no memory.
    spans, starts = np.empty((3 * len(text), 2), np.int32), np.zeros(len(cells) + 1, np.int64)
    size = _tokenize(characters, ends, _TABLE, has_ngrams, text, spans, starts)
    return Tokens(text[:size], spans[: starts[-1]], _hash(text, spans[: starts[-1]]), starts)


def hash_tokens(tokens: Sequence[str]) -> Array:
    """Return the hashes that `tokenize` gives these `tokens`."""
    text, ends = _encode(tokens)
    spans = np.column_stack([np.append(0, ends)[:-1], ends]).astype(np.int32)
    return _hash(text.copy(), spans)


def _encode(cells: Sequence[str]) -> tuple[Array, Array]:
    characters = np.frombuffer("".join(cells).encode("utf-32-le", "surrogatepass"), np.uint32)
    return characters, np.fromiter(map(len, cells), np.int64, len(cells)).cumsum()


def _learn_characters(codes: Iterable[int]) -> None:
    for code in codes:
        lower = chr(code).lower()[0].replace("ς", "σ")
        _TABLE[code] = ord(lower) << _CLASS_BITS | classify_character(code)


def classify_character(code: int) -> int:
    """Return the class of a code point: `LETTER`, `DIGIT` and so on."""
    category = unicodedata.category(chr(code))
    if category[0] in "LM" and not VARIATION_SELECTORS[0] <= code <= VARIATION_SELECTORS[1]:
        is_unspaced = any(first <= code <= last for first, last in UNSPACED_SCRIPTS)
        return UNSPACED if is_unspaced else LETTER
    if category == "Nd":
        return DIGIT
    return SYMBOL if category in ("Sc", "So") or chr(code) in MARKS else SEPARATOR


_learn_characters(range(_N_ASCII))


def _hash(text: Array, spans: Array) -> Array:
    hashes = np.empty(len(spans), np.int64)
    _hash_spans(text, spans, hashes)
    return hashes


@kernel
def _tokenize(
    characters: Array,
    ends: Array,
    table: Array,
    has_ngrams: bool,
    text: Array,
    spans: Array,
    starts: Array,
) -> int:
    """Fill the `text`, `spans` and `starts` of `Tokens`, and return the length of the text."""
    size = count = at = 0
    for cell in range(len(ends)):
        text[size] = _SPACE
        size += 1
        # Where the two words before this one start, and how many unspaced ones are in a row.
        previous, earlier, n_unspaced = -1, -1, 0
        while at < ends[cell]:
            kind = _class_of(table[characters[at]])
            if kind == SEPARATOR:
                at += 1
                continue
            start, stop = size - 1, ends[cell] if kind in (LETTER, DIGIT) else at + 1
            while at < stop and _class_of(table[characters[at]]) == kind:
                text[size] = table[characters[at]] >> _CLASS_BITS
                size, at = size + 1, at + 1
            text[size] = _SPACE
            size += 1
            n_unspaced = n_unspaced + 1 if kind == UNSPACED else 0
            count = _add_span(spans, count, start, size)
            if previous >= 0:
                count = _add_span(spans, count, previous, size)
            if n_unspaced > 2:
                count = _add_span(spans, count, earlier, size)
            if has_ngrams and kind == LETTER:  # Those of a serial number would tell the order.
                count = _add_ngrams(spans, count, start, size)
            previous, earlier = start, previous
        starts[cell + 1] = count
    return size


@inline
def _class_of(entry: int) -> int:
    return entry & (1 << _CLASS_BITS) - 1


@inline
def _add_span(spans: Array, count: int, start: int, stop: int) -> int:
    spans[count, 0], spans[count, 1] = start, stop
    return count + 1


@routine
def _add_ngrams(spans: Array, count: int, start: int, stop: int) -> int:
    for length in range(SHORTEST_NGRAM, LONGEST_NGRAM + 1):
        for first in range(start, stop - length + 1):
            count = _add_span(spans, count, first, first + length)
    return count


@kernel
def _hash_spans(text: Array, spans: Array, hashes: Array) -> None:
    """Hash each span with FNV-1a's steps, and a multiplier that fills all the bits at once."""
    for token in range(len(spans)):
        state = np.uint64(0xCBF29CE484222325)
        for at in range(spans[token, 0], spans[token, 1]):
            state = (state ^ np.uint64(text[at])) * np.uint64(0x9E3779B97F4A7C15)
        hashes[token] = state ^ (state >> np.uint64(32))
