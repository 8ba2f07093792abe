"""Finds the header and the separator of a text table, from its first lines."""

import csv
import itertools
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

_SEPARATORS = ",;\t|"
_HEAD_LINES = 200
_UNNAMED = "", "Unnamed: 0"  # The second is what pandas calls the first, when it saves it again.


@dataclass(frozen=True)
class Layout:
    """How a text table is laid out."""

    separator: str
    line_end: str
    header_end: int
    """The lines up to and including the header, and any blank ones after it."""
    names: list[str]
    """One for each cell of a row, and empty for a column that has none."""


def fold(name: str) -> str:
    """Return a name without its case, and without the differences that no one can see."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


def find_layout(path: Path, expected: Collection[str]) -> Layout:
    """Take for the header the first full row that has the most of the `expected` names."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        head = list(itertools.islice(file, _HEAD_LINES))
    if any("\0" in line for line in head):
        raise UnicodeError("it holds NUL bytes")
    wanted, options = set(map(fold, expected)), []
    for separator in _SEPARATORS:
        rows = [(end, cells) for end, cells in _rows(head, separator) if any(cells)]
        ranks = [
            (len(wanted.intersection(map(fold, cells))), sum(map(bool, cells))) for _, cells in rows
        ]
        if rows:
            matches, widest = max(ranks)
            at = next(at for at, rank in enumerate(ranks) if rank > (matches, widest // 2))
            options.append((ranks[at], separator, rows[at:]))
    if not options:
        raise ValueError(f"{path.name} is empty.")
    _, separator, ((header_end, header), *body) = max(options, key=lambda option: option[0])
    names = ["" if name in _UNNAMED else name for name in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"{path.name} has more than one column named {repeated[0]!r}.")
    if body and all(len(cells) == len(names) + 1 for _, cells in body):
        # Either each row ends in a separator, or R wrote row names and no name above them.
        names = ["", *names] if any(cells[-1] for _, cells in body) else [*names, ""]
    while body and not names[-1] and all(len(cells) < len(names) for _, cells in body):
        names.pop()
    line_end = "\r" if head[header_end - 1].endswith("\r") else "\n"
    while len(names) > 1 and header_end < len(head) and not head[header_end].strip():
        header_end += 1
    return Layout(separator, line_end, header_end, names)


def require_even_rows(path: Path, layout: Layout) -> None:
    """Raise an error for the first row with too few or too many cells."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for end, cells in _rows(itertools.islice(file, layout.header_end, None), layout.separator):
            if any(cells) and len(cells) != len(layout.names):
                raise ValueError(
                    f"Line {layout.header_end + end} of {path.name} has {len(cells)} cells, but "
                    f"the header has {len(layout.names)}. Mend or remove that line."
                )


def _rows(lines: Iterator[str] | list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(2**30)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
