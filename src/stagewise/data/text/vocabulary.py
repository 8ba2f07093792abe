"""The tokens that a model knows, and cells as a sparse matrix of them: a bag of words.

A cell's vector has each of its tokens once, as the root of its inverse document frequency (idf),
and is scaled to length one. Weights are stored times that root, so a cell's *score* is the sum of
its tokens' weights over the root of the sum of their idfs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stagewise.data.text.tokenizer import Tokens, hash_tokens, tokenize
from stagewise.jit import Array, kernel

_CHARACTERS_AT_ONCE, _SLOTS_PER_TOKEN = 2**17, 4


class TokenMatrix(NamedTuple):
    """Which tokens of a vocabulary some cells have, in compressed sparse rows."""

    starts: Array
    tokens: Array
    norms: Array
    """The length of each cell's vector, or 1 if it has no token."""

    def score(self, weights: Array) -> Array:
        """Return scores of shape (n_cells, n), given `weights` of shape (n_tokens, n)."""
        sums = np.zeros((len(self.norms), weights.shape[1]))
        _add_weights(self.starts, self.tokens, np.ascontiguousarray(weights), sums)
        sums /= self.norms[:, np.newaxis]
        return sums


class TokenIndex:
    """A hash table that numbers some tokens, given their distinct `hashes`."""

    def __init__(self, hashes: Array) -> None:
        self._hashes = hashes
        self._slots = np.full(1 << (_SLOTS_PER_TOKEN * len(hashes)).bit_length(), -1, np.int32)
        _fill_slots(hashes, self._slots)

    def find(self, tokens: Tokens) -> tuple[Array, Array, Array]:
        """Return the known `tokens` of each cell, once each.

        They come as their numbers here, their numbers in `tokens`, and where each cell ends.
        """
        found, ends = np.empty((2, len(tokens.hashes)), np.int32), tokens.starts[1:].copy()
        last_cells = np.full(len(self._hashes), -1, np.int32)
        count = _find(tokens.hashes, self._hashes, self._slots, last_cells, ends, found)
        return found[0, :count].copy(), found[1, :count], ends


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Some tokens, spelt as spans of normalised text."""

    tokens: tuple[str, ...]
    idfs: Array
    """On a grid, so that their sums are exact in any order."""
    has_ngrams: bool

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def _index(self) -> TokenIndex:
        return TokenIndex(hash_tokens(self.tokens))

    def read(self, cells: Sequence[str]) -> TokenMatrix:
        """Return the known tokens of some `cells`."""
        tokens, ends = [np.empty(0, np.int32)], [np.zeros(1, np.int64)]
        for batch in _split(cells):
            numbers, _, batch_ends = self._index.find(tokenize(batch, self.has_ngrams))
            tokens.append(numbers)
            ends.append(batch_ends + ends[-1][-1])
        matrix = TokenMatrix(np.concatenate(ends), np.concatenate(tokens), np.ones(len(cells)))
        squares = matrix.score(self.idfs[:, np.newaxis])[:, 0]
        np.sqrt(squares, out=matrix.norms, where=squares > 0)
        return matrix


NO_WORDS = Vocabulary((), np.empty(0), False)


def _split(cells: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yield runs of cells that are short enough to stay in the processor's cache."""
    ends, start = np.fromiter(map(len, cells), np.int64, len(cells)).cumsum(), 0
    while start < len(cells):
        stop = int(ends.searchsorted(ends[start] + _CHARACTERS_AT_ONCE))
        yield cells[start:stop]
        start = stop


@kernel
def _fill_slots(hashes: Array, slots: Array) -> None:
    for token in range(len(hashes)):
        slot = hashes[token] & len(slots) - 1
        while slots[slot] >= 0:
            slot = slot + 1 & len(slots) - 1
        slots[slot] = token


@kernel
def _find(
    hashes: Array, known: Array, slots: Array, last_cells: Array, ends: Array, found: Array
) -> int:
    """Fill `found` as `TokenIndex.find` says, and make `ends` count its entries, not `hashes`."""
    count = start = 0
    for cell in range(len(ends)):
        for at in range(start, ends[cell]):
            slot = hashes[at] & len(slots) - 1
            while slots[slot] >= 0 and known[slots[slot]] != hashes[at]:
                slot = slot + 1 & len(slots) - 1
            token = slots[slot]
            if token >= 0 and last_cells[token] != cell:
                last_cells[token], found[0, count], found[1, count] = cell, token, at
                count += 1
        start, ends[cell] = ends[cell], count
    return count


@kernel
def _add_weights(starts: Array, tokens: Array, weights: Array, sums: Array) -> None:
    for cell in range(len(sums)):
        for token in tokens[starts[cell] : starts[cell + 1]]:
            for column in range(weights.shape[1]):
                sums[cell, column] += weights[token, column]
