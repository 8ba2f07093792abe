"""Tokens, numbers and scores, against plain Python."""

import re
import unicodedata

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stagewise.data.text.cells import NUMBERS, TextCells
from stagewise.data.text.tokenizer import hash_tokens, tokenize
from stagewise.data.text.vocabulary import Vocabulary

NAN = np.nan


def spell(cell, has_ngrams=False):
    tokens = tokenize([cell], has_ngrams)
    return tokens.spell(np.arange(len(tokens.hashes)))


def list_tokens(cell, has_ngrams):
    """The tokens of ASCII text, by regular expressions."""
    words = re.findall(r"[a-z]+|[0-9]+|[!?%+$]", cell.lower())
    tokens = [f" {word} " for word in words]
    tokens += [f" {first} {second} " for first, second in zip(words, words[1:], strict=False)]  # noqa: RUF007
    for padded in (f" {word} " for word in words if word.isalpha() and has_ngrams):
        tokens += [padded[at : at + n] for n in (3, 4) for at in range(len(padded) - n + 1)]
    return tokens


def make_cells(n_cells, seed=0):
    random = np.random.default_rng(seed)
    return [
        "".join(random.choice(list("abAB01 .!$-"), n)) for n in random.integers(30, size=n_cells)
    ]


@pytest.mark.parametrize("has_ngrams", [False, True])
def test_ascii_tokens(has_ngrams):
    for cell in make_cells(300):
        assert sorted(spell(cell, has_ngrams)) == sorted(list_tokens(cell, has_ngrams))


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("190Nm@ 2000rpm", "190 nm 2000 rpm"),
        ("ÉTÉ à Zürich", "été à zürich"),
        ("ΟΔΟΣ οδος", "οδοσ οδοσ"),
        ("iPhone很好", "iphone 很 好"),
        ("good❤️bad", "good ❤ bad"),
        ("नमस्ते दुनिया", "नमस्ते दुनिया"),
        ("a\x00b\ud800c", "a b c"),
    ],
)
def test_words(cell, words):
    tokens = spell(unicodedata.normalize("NFC", cell))
    assert [token.strip() for token in tokens if token.count(" ") == 2] == words.split()


def test_only_unspaced_scripts_have_triples():
    assert [token for token in spell("a b 不太好 c") if token.count(" ") == 4] == [" 不 太 好 "]


def test_a_token_has_one_hash_in_a_cell_and_alone():
    tokens = tokenize([*make_cells(50), "很好 é"], True)
    spelt = tokens.spell(np.arange(len(tokens.hashes)))
    assert_array_equal(hash_tokens(spelt), tokens.hashes)
    assert len(set(spelt)) == len(set(tokens.hashes.tolist()))


def test_scores_are_those_of_unit_vectors():
    cells, random = make_cells(12_000), np.random.default_rng(0)  # They take several batches.
    known = sorted({token for cell in cells[:40] for token in list_tokens(cell, True)})
    idfs, weights = 1 + random.random(len(known)), random.normal(size=(len(known), 2))
    scores = Vocabulary(tuple(known), idfs, True).read(cells).score(weights)
    for at in range(0, len(cells), 37):
        has = np.isin(known, list_tokens(cells[at], True))
        assert_allclose(scores[at], weights[has].sum(axis=0) / (idfs[has].sum() or 1) ** 0.5)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("190Nm@ 2000rpm", [190, 2000, NAN]),
        ("12,7@ 2,700(kgm)", [12.7, 2700, NAN]),
        ("-3.5 to A-12 or -1,200.25, 9", [-3.5, 12, -1200.25]),
        ("v1.2.3 0,125", [1.2, 0.125, NAN]),
        ("none", [NAN] * 3),
        (None, [NAN] * 3),
    ],
)
def test_numbers(cell, expected):
    cells = TextCells([cell], np.array([0, -1]))
    assert_array_equal([cells.measure(name) for name in NUMBERS], np.c_[expected, [NAN] * 3])
