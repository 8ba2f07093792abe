"""*Phrases*: the whole words, pairs and triples that stand for a column's tokens when it is shown.

A word owns its own token and its n-grams. A pair or triple owns only its own token.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse

from stagewise.data.text.column import TextColumn
from stagewise.data.text.tokenizer import UNSPACED_SCRIPTS, tokenize
from stagewise.explain.baseline import cache_per_model
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel, name_outputs

if TYPE_CHECKING:
    import polars as pl

_UNSPACED = "".join(f"{chr(first)}-{chr(last)}" for first, last in UNSPACED_SCRIPTS)
_ADDED_SPACE = f"(?<=[{_UNSPACED}]) (?=[{_UNSPACED}])"


class KnownPhrases(NamedTuple):
    """The phrases of a vocabulary, with their masks from `WordScores.find_tokens`."""

    phrases: list[str]
    frequencies: Array
    """The share of the distinct training cells that hold each."""
    held: Any
    owned: Any


class WordScores:
    """The inputs of one text column that read its words, and that some rounds split."""

    def __init__(self, column: TextColumn, position: int, inputs: Array, splits: Array) -> None:
        """Choose among all the column's `inputs`, given the count of `splits` on each input."""
        self.column, self.position = column, position
        is_split = splits[inputs[: len(column.tables)]] > 0
        self.parts = np.flatnonzero(is_split & column.weights.any(axis=0))
        self.inputs = inputs[self.parts]

    @cached_property
    def weights(self) -> Array:
        """Of shape (n_tokens, len(inputs))."""
        return np.ascontiguousarray(self.column.weights[:, self.parts])

    @cached_property
    def known(self) -> KnownPhrases:
        tokens, idfs = self.column.vocabulary.tokens, self.column.vocabulary.idfs
        whole = [at for at, token in enumerate(tokens) if token[:1] == " " == token[-1:]]
        phrases, frequencies = [tokens[at] for at in whole], np.exp(1 - idfs[whole]).clip(max=1)
        return KnownPhrases(phrases, frequencies, *self.find_tokens(phrases))

    @cached_property
    def deviations(self) -> Array:
        """Each known phrase's standard deviation in a typical cell, as (n_phrases, n_inputs)."""
        (_, frequencies, _, owned), idfs = self.known, self.column.vocabulary.idfs
        sizes = np.sqrt(frequencies * (1 - frequencies) / (np.exp(1 - idfs) * idfs).sum())
        return (owned @ self.weights) * sizes[:, np.newaxis]

    def find_tokens(self, phrases: Sequence[str]) -> tuple[Any, Any]:
        """Return sparse masks of shape (n_phrases, n_tokens): what each holds, and what it owns."""
        vocabulary = self.column.vocabulary
        starts, tokens, _ = vocabulary.read(phrases)
        sizes = _count_words(phrases).repeat(np.diff(starts))
        shape, is_own = (len(phrases), len(vocabulary)), self._token_sizes[tokens] == sizes
        held = sparse.csr_array((np.ones(len(tokens)), tokens, starts), shape)
        return held, sparse.csr_array((is_own.astype(np.float64), tokens, starts), shape)

    @cached_property
    def _token_sizes(self) -> Array:
        return _count_words(self.column.vocabulary.tokens)


def find_word_scores(model: FittedModel, n_rounds: int) -> list[WordScores]:
    """Return one for each text column whose words the first `n_rounds` rounds use."""
    kept = _last_found(model)
    if (found := kept.get(n_rounds)) is None:
        owners, forest = model.schema.input_columns(), model.forest
        splits = forest.column[: forest.tree_starts[forest.count_trees(n_rounds)]]
        counts = np.bincount(splits + 1, minlength=len(owners) + 1)[1:]
        scores = (
            WordScores(column, at, np.flatnonzero(owners == at), counts)
            for at, column in model.schema.columns_of(TextColumn).items()
        )
        kept.clear()
        found = kept[n_rounds] = [one for one in scores if len(one.inputs)]
    return found


@cache_per_model
def _last_found(model: FittedModel) -> dict[int, list[WordScores]]:
    return {}


def list_phrases(cell: str) -> list[str]:
    """Return a cell's distinct phrases, in order, spelt as tokens are."""
    tokens = tokenize([cell], has_ngrams=False)
    return tokens.spell(np.sort(np.unique(tokens.hashes, return_index=True)[1]))


def spell(phrase: str) -> str:
    """Return a phrase without the spaces that the tokenizer added."""
    return phrase.strip() if phrase.isascii() else re.sub(_ADDED_SPACE, "", phrase.strip())


def to_frame(model: FittedModel, rows: list[Any], types: dict[str, Any]) -> "pl.DataFrame":
    """Return a table of `rows`, with names for the numbers in "column" and "output"."""
    import polars as pl  # Slow to import, and training never needs it.

    frame, (kind, names) = pl.DataFrame(rows, types, orient="row"), name_outputs(model)
    labels = pl.Series("column", map(str, model.schema.labels))
    frame = frame.with_columns(labels.gather(frame["column"]))
    if not names:
        return frame.drop("output")
    outputs = pl.Series("output", names, strict=False).gather(frame["output"])
    return frame.with_columns(outputs).rename({"output": kind})


def _count_words(tokens: Sequence[str]) -> Array:
    """Count each token's words. An n-gram has one."""
    return np.array([token.count(" ", 1, -1) + 1 for token in tokens], np.intp)
