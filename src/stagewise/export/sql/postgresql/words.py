"""The steps from a cell of text to its word scores. They restate `data/text/tokenizer.py`.

PostgreSQL's classes of characters depend on its locale, so the query lists the tokenizer's.
"""

import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Mapping

from stagewise.data.text.column import TextColumn
from stagewise.data.text.tokenizer import (
    DIGIT,
    LETTER,
    LONGEST_NGRAM,
    SHORTEST_NGRAM,
    SYMBOL,
    UNSPACED,
    classify_character,
)
from stagewise.data.text.vocabulary import Vocabulary
from stagewise.export.sql.postgresql.dialect import PostgreSQL
from stagewise.export.sql.postgresql.syntax import IN_STEP, spell_array
from stagewise.export.sql.query import Query


def add_scores(
    query: Query,
    dialect: PostgreSQL,
    column: TextColumn,
    cell: str,
    entry: str,
    parts: Mapping[str, int],
) -> None:
    """Do what `add_word_scores` says."""
    vocabulary, words, sums = column.vocabulary, f"words_{cell}", f"sums_{cell}"
    query.add({words: _join_words(dialect, vocabulary, cell)})
    place = dialect.find_text("token", [[dialect.text(one)] for one in vocabulary.tokens])
    tokens = _list_tokens(vocabulary, words)
    known = f"SELECT DISTINCT {place} AS place FROM ({tokens}) AS tokens"
    totals = [vocabulary.idfs, *(column.weights[:, part] for part in parts.values())]
    listed = ",\n".join(f"sum(({spell_array(one)})[place])" for one in totals)
    query.add({sums: f"(SELECT ARRAY[{listed}] FROM ({known}) AS known {IN_STEP})"})
    made = {}
    for at, (name, part) in enumerate(parts.items(), 2):
        score = f"coalesce({sums}[{at}] / sqrt({sums}[1]), 0)"
        made[name] = f"({spell_array(column.tables[part])})[{entry} + 1] + {score}"
    query.add(made)


def _join_words(dialect: PostgreSQL, vocabulary: Vocabulary, cell: str) -> str:
    """Return a cell's words in lower case, with a space between each two."""
    matches = f"(regexp_matches({cell}, {dialect.text(_word_pattern(dialect))}, 'g'))[1]"
    joined = f"replace(array_to_string(ARRAY(SELECT {matches} {IN_STEP}), ' '), 'ς', 'σ')"
    return dialect.lower_each(joined, set("".join(vocabulary.tokens)))


@functools.cache
def _word_pattern(dialect: PostgreSQL) -> str:
    ranges: dict[int, str] = defaultdict(str)
    for kind, run in itertools.groupby(range(1, sys.maxunicode + 1), classify_character):
        codes = list(run)
        ranges[kind] += f"{dialect.code_point(chr(codes[0]))}-{dialect.code_point(chr(codes[-1]))}"
    return f"[{ranges[LETTER]}]+|[{ranges[DIGIT]}]+|[{ranges[SYMBOL]}{ranges[UNSPACED]}]"


def _list_tokens(vocabulary: Vocabulary, words: str) -> str:
    """Select the tokens of some joined `words`, among repeats, NULLs and spans that are none.

    Triples and n-grams are taken everywhere, since a vocabulary holds only the right ones.
    """
    longest = max(len(token.split()) for token in vocabulary.tokens)
    selects = [_select_runs(f"string_to_array({words}, ' ')", " ", range(1, longest + 1))]
    if vocabulary.has_ngrams:
        letters = f"string_to_array(' ' || {words} || ' ', NULL)"
        selects.append(_select_runs(letters, "", range(SHORTEST_NGRAM, LONGEST_NGRAM + 1)))
    return "\nUNION ALL ".join(selects)


def _select_runs(items: str, space: str, sizes: range) -> str:
    """Select each run of an array's `items`, with `space` between and around them."""
    # Subscripts of an array of text take linear time, so shifted copies are read side by side.
    names = [f"item{at}" for at in range(sizes[-1])]
    shifted = (f"unnest(items[{at + 1} : ]) AS {name}" for at, name in enumerate(names))
    rows = f"SELECT {', '.join(shifted)} FROM (SELECT {items} AS items OFFSET 0) AS listed"
    edge = [f"'{space}'"] if space else []
    runs = (
        " || ".join([*edge, *(part for name in names[:size] for part in (name, *edge))])
        for size in sizes
    )
    return f"SELECT unnest(ARRAY[{', '.join(runs)}]) AS token FROM ({rows}) AS runs"
