"""Answers a name or value of LightGBM's, XGBoost's or CatBoost's with ours. None is accepted.

The table is `other_libraries.toml`, which is read only once something has been refused.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class Row(NamedTuple):
    """One of a library's parameters, or some of its values, and what we have in its place."""

    library: str
    names: tuple[str, ...]
    values: tuple[str, ...] = ()
    also: tuple[str, ...] = ()
    """Rarer spellings of any `values`, or else of the `names`. The manual leaves them out."""
    call: str = ""
    """What takes it there, unless that is the constructor."""
    default: str = ""
    ours: str = ""
    """Python code, with " or " between any alternatives. It is empty if there is no counterpart."""
    flag: str = ""
    """The same on the command line, where that does not follow from a parameter's name."""
    note: str = ""
    """In Markdown."""


class Library(NamedTuple):
    """All that is known of one library's names."""

    rows: list[Row]
    none: list[str]
    """More names that have no counterpart."""
    none_unlisted: list[str]
    """The same, but too rare for the manual."""


Spell = Callable[[Row], str]


@functools.cache
def read_libraries() -> dict[str, Library]:
    """Return the table, by the name of the library."""
    import tomllib
    from importlib import resources

    def read_row(library: str, cells: dict[str, Any]) -> Row:
        lists = {
            key: tuple(cells[key].split()) for key in cells.keys() & {"names", "values", "also"}
        }
        cells.update(lists)
        return Row(library, **cells)

    text = resources.files("stagewise.params").joinpath("other_libraries.toml").read_text("utf-8")
    return {
        name: Library(
            [read_row(name, cells) for cells in entry["rows"]],
            entry["none"].split(),
            entry["none_unlisted"].split(),
        )
        for name, entry in tomllib.loads(text).items()
    }


def answer_name(name: str, value: Any, call: str = "", spell: Spell | None = None) -> str:
    """Return sentences on another library's argument that was given to `call`, or else nothing."""
    rows = _find_name(name)
    rows = [row for row in rows if row.call == call] or rows
    of_value = _find_value(rows, value)
    subject = f"{name}={value!r}" if of_value else name
    # LightGBM's `lambda_l2=0.5` is answered by its name, and its `objective="l1"` by its value.
    return _answer(subject, of_value or rows, spell or functools.partial(_spell_for, call))


def answer_value(parameter: str, value: Any) -> str:
    """Return sentences on another library's `value` for our `parameter`, or else nothing."""
    rows = [row for one in read_libraries().values() for row in one.rows if row.ours == parameter]
    return _answer(repr(value), _find_value(rows, value), lambda row: row.ours)


def _find_name(name: str) -> list[Row]:
    found = []
    for library, (rows, *without) in read_libraries().items():
        found += [row for row in rows if not row.values and name in row.names + row.also]
        found += [Row(library, (name,)) for names in without if name in names]
    return found


def _find_value(parameters: Iterable[Row], value: Any) -> list[Row]:
    if not isinstance(value, str | int) or isinstance(value, bool):
        return []
    # CatBoost puts a loss's parameters after a colon, as in "Quantile:alpha=0.9".
    spelling = re.sub(r":\w+=.*", "", str(value))
    return [
        row
        for parameter in parameters
        for row in read_libraries()[parameter.library].rows
        if row.values and row.names[0] in parameter.names and spelling in row.values + row.also
    ]


def _spell_for(call: str, row: Row) -> str:
    is_misplaced = call and "(" not in row.ours
    return f"{row.ours} in the constructor" if is_misplaced else row.ours


def _answer(subject: str, rows: list[Row], spell: Spell) -> str:
    """Write a sentence for each different answer, with the notes of the libraries that share it."""
    by_answer = defaultdict(list)
    for row in rows:
        by_answer[row.ours and spell(row)].append(row)
    sentences = []
    for ours, sharing in by_answer.items():
        owners = _join([f"{name}'s" for name in dict.fromkeys(row.library for row in sharing)])
        theirs = f"{owners} {subject}"
        sentences.append(f"For {theirs}, use {ours}." if ours else f"{theirs} has no counterpart.")
        sentences += _list_notes(sharing)
    return "".join(f" {sentence}" for sentence in sentences)


def _list_notes(rows: list[Row]) -> list[str]:
    by_note = defaultdict(list)
    for row in rows:
        by_note[re.sub(r"\]\(\S+?\)|[`\[]", "", row.note)].append(row.library)
    notes = {note: libraries for note, libraries in by_note.items() if note}
    if len(by_note) == 1:
        return list(notes)
    return [f"(From {_join(libraries)}: {note})" for note, libraries in notes.items()]


def _join(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
