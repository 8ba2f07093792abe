"""The column of text that a model remembers, and its form before any target has been seen."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from stagewise.data.columns import Column, TargetEncodedColumn
from stagewise.data.text.cells import MEASURES, TextCells
from stagewise.data.text.vocabulary import NO_WORDS, TokenMatrix, Vocabulary
from stagewise.data.values import Level, Values
from stagewise.jit import Array

FEWEST_ROWS = 5
"""No text that fewer rows hold is kept in a column of text."""
HASH_PREFIX = "sha256:"


@dataclass(frozen=True, eq=False)
class TextColumn(TargetEncodedColumn):
    """A target-encoded category, perhaps of no levels, whose encodings also read a cell's words.

    An input is the cell's entry in `tables`, plus the score of its tokens under that input's
    `weights`. So an unseen level is known by its words. The `measures` are further inputs.
    """

    vocabulary: Vocabulary = field(default=NO_WORDS, kw_only=True)
    weights: Array = field(kw_only=True)
    """Of shape (n_tokens, len(tables))."""
    measures: tuple[str, ...] = field(default=(), kw_only=True)
    """Some of `MEASURES`."""

    kind = "text"

    @property
    def parts(self) -> tuple[str, ...]:
        pairs = zip(super().parts, np.count_nonzero(self.weights, axis=0), strict=True)
        names = (
            name.replace("target mean", "word score") if is_read else name
            for name, is_read in pairs
        )
        return *names, *self.measures

    @property
    def summary_heading(self) -> str:
        return "Text"

    @cached_property
    def families(self) -> set[str]:
        return super().families | {"text"}

    @cached_property
    def has_hashed_levels(self) -> bool:
        return any(str(level).startswith(HASH_PREFIX) for level in self.levels)

    def inputs_at(self, entries: Array, values: Values) -> Array:
        inputs, cells = self.tables.take(entries, axis=1), TextCells.of(values)
        if len(self.vocabulary):
            inputs += cells.tokens(self.vocabulary).score(self.weights)[cells.codes].T
        return np.vstack([inputs, *map(cells.measure, self.measures)]) if self.measures else inputs

    def _match_loosely(self, level: Level | None) -> int:
        if self.has_hashed_levels and (entry := self.entries.get(hash_level(level))) is not None:
            return entry
        return super()._match_loosely(level)

    def with_tables(self, tables: Array) -> Self:
        weights = np.zeros((0, len(tables)))
        return replace(self, tables=tables, vocabulary=NO_WORDS, weights=weights, measures=())

    def identify(self, part: int) -> bytes | str:
        if part >= len(self.tables):
            return self.measures[part - len(self.tables)]
        weights = self.weights[:, part]
        return self.tables[part].tobytes() + (weights.tobytes() if weights.any() else b"")

    def with_inputs(self, inputs: Sequence[tuple[TargetEncodedColumn, int]]) -> Self:
        encodings = [(one, part) for one, part in inputs if part < len(one.tables)]
        names = {one.parts[part] for one, part in inputs if part >= len(one.tables)}
        vocabulary, weights = NO_WORDS, np.zeros((0, 1 + len(encodings)))
        for place, (one, part) in enumerate(encodings, 1):
            if isinstance(one, TextColumn) and one.weights[:, part].any():
                if vocabulary is NO_WORDS:
                    vocabulary = one.vocabulary
                    weights = np.zeros((len(vocabulary), weights.shape[1]))
                weights[:, place] = one.weights[:, part]
        measures = tuple(name for name in MEASURES if name in names)
        united = super().with_inputs(encodings)
        return replace(united, vocabulary=vocabulary, weights=weights, measures=measures)

    def is_like(self, other: Column) -> bool:
        if not (isinstance(other, TextColumn) and super().is_like(other)):
            return False
        if self.vocabulary.tokens != other.vocabulary.tokens:
            return False
        margins = 1e-6 * np.abs(other.weights).max(axis=0, initial=0)
        return bool((np.abs(self.weights - other.weights) <= margins).all())

    def to_entry(self) -> dict[str, Any]:
        entry, vocabulary = super().to_entry(), self.vocabulary
        del entry["vocabulary"]
        return entry | {name: getattr(vocabulary, name) for name in Vocabulary.__annotations__}

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any]) -> Self:
        vocabulary = Vocabulary(entry["tokens"], entry["idfs"], bool(entry["has_ngrams"]))
        n_tables = entry["tables"].size // (len(entry["levels"]) + 2)
        weights = entry["weights"].reshape(len(vocabulary), n_tables)
        return super().from_entry({**entry, "vocabulary": vocabulary, "weights": weights})

    def validate(self) -> None:
        super().validate()
        tokens, idfs = self.vocabulary.tokens, self.vocabulary.idfs
        are_text = isinstance(tokens, tuple) and all(isinstance(one, str) for one in tokens)
        are_finite = np.isfinite(self.weights).all() and ((idfs > 0) & (idfs < np.inf)).all()
        if not (are_text and len(set(tokens)) == len(tokens) == len(idfs) and are_finite):
            raise ValueError("a column's words are wrong")
        if self.measures != tuple(name for name in MEASURES if name in self.measures):
            raise ValueError("a column's measures are wrong")


@dataclass(frozen=True, eq=False)
class TextCandidate(TargetEncodedColumn):
    """A column that looks like text. Each fold's targets decide which of its words matter."""

    vocabulary: Vocabulary = field(kw_only=True)
    measures: tuple[str, ...] = field(kw_only=True)
    """Those that may be tried."""
    is_free_text: bool = field(kw_only=True)
    """Whether many rows have none of its levels."""
    fallback: Column | None = field(kw_only=True)
    """What it is if nothing in its text helps, unless it is text in any case."""

    @cached_property
    def families(self) -> set[str]:
        return super().families | {"text"}

    @cached_property
    def level_tokens(self) -> TokenMatrix:
        return self.vocabulary.read(list(map(str, self.levels)))

    def to_column(self, tables: Array, weights: Array, measures: tuple[str, ...]) -> TextColumn:
        """Return it with what a fold has learnt. `weights` has a row for each token."""
        vocabulary = self.vocabulary if weights.any() else NO_WORDS
        return TextColumn(
            self.stored_levels,
            is_mixed=self.is_mixed,
            tables=tables,
            vocabulary=vocabulary,
            weights=weights[: len(vocabulary)],
            measures=measures,
        )

    @cached_property
    def stored_levels(self) -> tuple[Level, ...]:
        """Its levels as a model keeps them."""
        pairs = zip(self.levels, self.tables[0].tolist(), strict=False)
        return tuple(level if size >= FEWEST_ROWS else hash_level(level) for level, size in pairs)


def hash_level(level: Level | None) -> str:
    """Return what stands for a rare level, which can then be matched but not read."""
    return HASH_PREFIX + hashlib.sha256(str(level).encode(errors="surrogatepass")).hexdigest()[:16]
