"""Finds the header and the separator of a text table, from its first lines."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from stagewise.data.cell_formats import NumberFormat

_SEPARATORS = ",;\t|"
_HEAD_LINES, _HEAD_CHARACTERS = 1000, 2**18
_FEWEST_HEAD_LINES = 30
_UNNAMED = "", "Unnamed: 0"  # The second is what pandas calls the first, when it saves it again.
_OTHER_FORMATS = {
    "an ARFF file": re.compile(r"(?im)^@relation\s"),
    "in libsvm's format": re.compile(r"\A[-+.,\d]+( qid:\d+)?( +\d+:[-+.\deE]+){2,}\s*(#|\n)"),
}
_SPACED_NUMBERS = re.compile(r" *[-+.\d]+ {2,}[-+.\d?]+ ")
_REMARK = re.compile(r"\s*(```|#( |$))")
NO_HEADER_HINT = "If it has no header, pass --no-header: its columns are then named 1, 2 and so on."

Row = tuple[int, list[str]]
"""The line on which a row ends, and its cells."""


@dataclass(frozen=True)
class TextLayout:
    """How a text table is laid out."""

    separator: str
    """A space stands for any run of spaces and tabs."""
    header_end: int
    """The lines above the first row."""
    names: list[str]
    """One for each cell of a row, and empty for a column that has none."""
    is_padded: bool = False
    """Whether spaces part its cells, or stand before their quotes."""

    def read_rows(self, path: Path, is_strict: bool = False) -> Iterator[Row]:
        """Yield the rows below the header, slowly."""
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = itertools.islice(file, self.header_end, None)
            for end, cells in _split(lines, self.separator, is_strict):
                yield self.header_end + end, cells


def fold(name: str) -> str:
    """Return a name without its case, and without the differences that no one can see."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


def is_remark(line: str, separator: str) -> bool:
    """Say whether a `line` of the wrong length is only a comment, a code fence or blank cells."""
    return bool(_REMARK.match(line)) or not line.replace(separator, "").replace('""', "").strip()


def looks_like_data(names: list[str]) -> bool:
    """Say whether some `names` are all numbers, and do not count upward as names might."""
    parsed = NumberFormat(".").parse(names)
    return bool(parsed.fits.all() and (parsed.values[1:] <= parsed.values[:-1]).any())


def find_layout(path: Path, expected: Collection[str], has_header: bool) -> TextLayout:
    """Take for the header the first full row that has the most of the `expected` names."""
    head = _read_head(path)
    if not any(map(str.strip, head)):
        raise ValueError(f"{path.name} is empty.")
    wanted = set(map(fold, expected)) if has_header else set()
    found = {separator: _find_table(head, separator, wanted) for separator in _SEPARATORS + " "}
    separator = max(_SEPARATORS, key=lambda one: found[one][0])
    (matches, width), (space_matches, _) = found[separator][0], found[" "][0]
    are_aligned = len({len(cells) for _, cells in found[" "][1]}) == 1
    is_one_column = space_matches == matches and width == 1 < found[" "][0][1]
    if (space_matches > matches and (are_aligned or width == 1)) or (is_one_column and are_aligned):
        separator = " "
    # Old files part their numbers by runs of spaces, and put a tab before a name.
    if not matches and are_aligned and _SPACED_NUMBERS.match(head[-1]):
        separator = " "
    if not (rows := found[separator][1]):
        raise ValueError(f"{path.name} is empty.")
    (header_end, header), *body = rows
    header = header[1:] if separator == " " and header[0] == "#" else header  # As NumPy writes it.
    is_padded = separator == " " or any(
        re.search(f'(^|{re.escape(separator)}) +"', line) for line in head[header_end - 1 :]
    )
    if not has_header:
        above = [end for end, _ in _split(head[:header_end], separator)][:-1]
        is_unused = len(header) > 1 and not any(cells[-1] for _, cells in rows)
        names = [*map(str, range(1, len(header) + 1 - is_unused)), *[""] * is_unused]
        return TextLayout(separator, max(above, default=0), names, is_padded)
    layout = TextLayout(separator, header_end, _name_columns(path, header, body), is_padded)
    while len(layout.names) > 1 and header_end < len(head) and not head[header_end].strip():
        header_end += 1
    return replace(layout, header_end=header_end)


def _read_head(path: Path) -> list[str]:
    head, size = [], 0
    with path.open(encoding="utf-8-sig", newline="") as file:
        for line in itertools.islice(file, _HEAD_LINES):
            head.append(line)
            if (size := size + len(line)) > _HEAD_CHARACTERS and len(head) >= _FEWEST_HEAD_LINES:
                break
    text = "".join(head)
    if "\0" in text:
        raise UnicodeError("it holds NUL bytes")
    for name, pattern in _OTHER_FORMATS.items():
        if pattern.search(text):
            raise ValueError(f"{path.name} is {name}, which cannot be read. Save it as CSV.")
    return head


def _find_table(
    head: list[str], separator: str, wanted: set[str]
) -> tuple[tuple[int, int], list[Row]]:
    """Return the header's wanted names and width, and the rows from the header on."""
    rows = [
        (end, cells)
        for end, cells in _split(head, separator)
        # The header's first name may itself start with a hash, as in `# of rooms`.
        if any(cells) and not (_REMARK.match(cells[0]) and not _count(wanted, cells[1:]))
    ]
    if not rows:
        return (0, 0), []
    widths = [sum(map(bool, cells)) if wanted else len(cells) for _, cells in rows]
    # Any row may hold a name that is a number, so only the first full row counts for those.
    first_full = next(at for at, width in enumerate(widths) if width > max(widths) // 2)
    words = {name for name in wanted if not name.isdigit()}
    ranks = [
        (_count(wanted if at == first_full else words, cells), width)
        for at, ((_, cells), width) in enumerate(zip(rows, widths, strict=True))
    ]
    matches, widest = max(ranks)
    at = next(at for at, rank in enumerate(ranks) if rank > (matches, widest // 2))
    return ranks[at], rows[at:]


def _count(wanted: set[str], cells: list[str]) -> int:
    return len(wanted.intersection(map(fold, cells))) if wanted else 0


def _name_columns(path: Path, header: list[str], body: list[Row]) -> list[str]:
    if looks_like_data(header):
        raise ValueError(f"The first row of {path.name} holds only numbers. {NO_HEADER_HINT}")
    names = ["" if name in _UNNAMED else name for name in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(
            f"{path.name} has more than one column named {repeated[0]!r}. {NO_HEADER_HINT}"
        )
    rows = [cells for _, cells in body[:-1] or body]  # The head may end within its last row.
    if rows and all(len(cells) == len(names) + 1 for cells in rows):
        # Either each row ends in a separator, or R wrote row names and no name above them.
        names = ["", *names] if any(cells[-1] for cells in rows) else [*names, ""]
    while rows and not names[-1] and all(len(cells) < len(names) for cells in rows):
        names.pop()
    return names


def _split(lines: Iterable[str], separator: str, is_strict: bool = False) -> Iterator[Row]:
    csv.field_size_limit(2**30)
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=is_strict)
    return ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
