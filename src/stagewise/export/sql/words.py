"""The steps from cells of text to their word scores. They restate `data/text/tokenizer.py`."""

import itertools
from collections.abc import Iterable, Mapping

from stagewise.data.text.column import TextColumn
from stagewise.data.text.tokenizer import (
    LONGEST_NGRAM,
    MARKS,
    SHORTEST_NGRAM,
    UNSPACED_SCRIPTS,
    VARIATION_SELECTORS,
)
from stagewise.data.text.vocabulary import Vocabulary
from stagewise.export.sql.duckdb import list_text, spell_list
from stagewise.export.sql.postgresql.dialect import PostgreSQL
from stagewise.export.sql.postgresql.words import add_scores
from stagewise.export.sql.query import Query


def _spell_ranges(ranges: Iterable[tuple[int, int]]) -> str:
    return "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in ranges)


_UNSPACED, _SELECTORS = _spell_ranges(UNSPACED_SCRIPTS), _spell_ranges([VARIATION_SELECTORS])
_MARKS = "".join(rf"\x{{{ord(mark):x}}}" for mark in MARKS)
# RE2 cannot subtract classes, but [^\PLx] is any letter except x.
_LETTERS = rf"(?:[^\PL{_UNSPACED}]|[^\PM{_UNSPACED}{_SELECTORS}])+"
_WORD = rf"{_LETTERS}|\p{{Nd}}+|[\pL\p{{Sc}}\p{{So}}{_MARKS}]|[^\PM{_SELECTORS}]"


def add_word_scores(
    query: Query, column: TextColumn, cell: str, entry: str, parts: Mapping[str, int]
) -> None:
    """Add a step that makes some inputs, given the number of the part for each name.

    `cell` names a column of the query's first step, and `entry` that of its level's entry.
    """
    if isinstance(query.dialect, PostgreSQL):
        add_scores(query, query.dialect, column, cell, entry, parts)
    else:
        _join_scores(query, column, cell, entry, parts)


def _join_scores(
    query: Query, column: TextColumn, cell: str, entry: str, parts: Mapping[str, int]
) -> None:
    """In DuckDB, join each cell's tokens to the vocabulary."""
    known = _add_vocabulary(query, column, parts)
    # Each distinct cell is read once. Bytes have no collation, which would merge tokens.
    cells = f"SELECT DISTINCT {cell} AS known FROM {query.first_step}"
    words = f"SELECT known, {_list_words('decode(known)')} AS words FROM ({cells})"
    tokens = f"SELECT known, unnest({_list_tokens(column.vocabulary)}) AS token FROM ({words})"
    sums = ", ".join(f"sum({name}) / sqrt(sum(idf)) AS {name}" for name in parts)
    scores = f"SELECT known, {sums}\nFROM ({tokens})\nJOIN {known} USING (token) GROUP BY known"
    made = {
        name: f"{spell_list(column.tables[part])}[{entry} + 1] + coalesce(scores.{name}, 0)"
        for name, part in parts.items()
    }
    query.add(made, join=f"LEFT JOIN ({scores}) AS scores ON scores.known = {cell}")


def _add_vocabulary(query: Query, column: TextColumn, parts: Mapping[str, int]) -> str:
    """Add a table of each token, its idf and its weights, and return its name."""
    tokens = column.vocabulary.tokens
    numbers = {"idf": column.vocabulary.idfs}
    numbers |= {name: column.weights[:, part] for name, part in parts.items()}
    # A few long texts are planned much faster than a row of VALUES for each token.
    used = set("".join(tokens))
    separator = next(one for one in map(chr, itertools.count(ord("|"))) if one not in used)
    texts = ",\n".join(
        [query.dialect.text(separator.join(tokens)), *map(list_text, numbers.values())]
    )
    columns = [f"encode(unnest(string_split(token, {query.dialect.text(separator)})))"]
    columns += [f"unnest(CAST({name} AS DOUBLE[]))" for name in numbers]
    names = ["token", *numbers]
    select = f"SELECT {', '.join(columns)} FROM (VALUES ({texts})) AS spelt({', '.join(names)})"
    return query.add_constants(names, select)


def _list_words(text: str) -> str:
    lowered = f"replace(lower({text}), chr({ord('ς')}), chr({ord('σ')}))"
    return f"regexp_extract_all({lowered}, '{_WORD}')"


def _list_tokens(vocabulary: Vocabulary) -> str:
    """Return the distinct tokens of the list `words`, as bytes.

    Triples and n-grams are taken everywhere, since a vocabulary holds only the right ones.
    """
    longest = max(len(token.split()) for token in vocabulary.tokens)
    lists = []
    for size in range(1, longest + 1):
        run = " || ' ' || ".join(f"words[first_word + {step}]" for step in range(size))
        firsts = f"generate_series(1, len(words) - {size - 1})"
        lists.append(f"list_transform({firsts}, lambda first_word: encode(' ' || {run} || ' '))")
    for size in range(SHORTEST_NGRAM, LONGEST_NGRAM + 1) if vocabulary.has_ngrams else ():
        # Matches do not overlap, hence a pass for each start. A `substring` each is quadratic.
        for start in range(1, size + 1):
            text = f"substring(' ' || array_to_string(words, ' ') || ' ', {start})"
            ngrams = f"regexp_extract_all({text}, '.{{{size}}}')"
            lists.append(f"list_transform({ngrams}, lambda ngram: encode(ngram))")
    return "list_distinct(list_concat(" + ",\n    ".join(lists) + "))"
