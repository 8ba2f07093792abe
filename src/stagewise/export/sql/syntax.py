"""SQL that is the same in every dialect. Users' names are quoted, so none is read as SQL."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

SOURCE = "source"
_TABLE_PART = re.compile(r'(?:"((?:[^"]|"")+)"|([^.]*))\.')
_WAYS, _MOST_OPERANDS = 4, 100


def quote(name: str) -> str:
    """Return a name as an identifier."""
    if not name or re.search("[\0\ud800-\udfff]", name):
        raise ValueError(
            f"SQL cannot spell the name {name!r}. A name must not be empty, or hold a NUL or half "
            "of a surrogate pair. Rename it."
        )
    return '"' + name.replace('"', '""') + '"'


def split_table(table: Any) -> list[str]:
    """Part a table's name from its schema at each dot that is not in double quotes."""
    if not isinstance(table, str):
        raise TypeError(f"table must be the name of a table or view, not {type(table).__name__}.")
    parts = [inner.replace('""', '"') or bare for inner, bare in _TABLE_PART.findall(table + ".")]
    if not all(parts):
        raise ValueError(
            f"table must be a name such as 'rows' or 'sales.rows', not {table!r}. Put a name that "
            "holds a dot in double quotes."
        )
    return parts


def as_names(argument: str, given: Any) -> list[str]:
    """Return the columns that an argument names: none, one or several."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    names = list(given) if is_list else [] if given is None else [given]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{argument} must name columns of the table, but holds {name!r}.")
    return names


def fold(name: str) -> bytes:
    """Return a name as DuckDB and SQLite compare it: without the case of ASCII letters."""
    return name.encode(errors="surrogatepass").lower()


def search(value: str, edges: Sequence[str], results: Sequence[object]) -> str:
    """Return SQL that picks from `results` by the number of `edges` that `value` reaches."""
    if not edges:
        return str(results[0])
    size = -(-len(results) // _WAYS)
    starts = range(0, len(results), size)
    *firsts, last = (
        search(value, edges[at : at + size - 1], results[at : at + size]) for at in starts
    )
    pairs = zip(edges[size - 1 :: size], firsts, strict=True)
    tests = " ".join(f"WHEN {value} < {edge} THEN {result}" for edge, result in pairs)
    return f"CASE {tests} ELSE {last} END"


def in_groups(combine: Callable[[Sequence[str]], str], operands: Sequence[str]) -> str:
    """Combine any number of operands, within the engines' limits on depth and arguments."""
    while len(operands) > 1:
        starts = range(0, len(operands), _MOST_OPERANDS)
        groups = (operands[at : at + _MOST_OPERANDS] for at in starts)
        operands = [combine(group) if len(group) > 1 else group[0] for group in groups]
    return operands[0]
