"""Makes users' names for columns, levels and classes fit to show."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import takewhile

_DIRECTION_MARKS = frozenset(map(chr, [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]))


def shorten(names: Iterable[object], width: int = 32) -> list[str]:
    """Return each name on one line of about `width` letters. Different names stay different."""
    whole = [one_line(name) for name in names]
    alike = defaultdict(list)
    chosen: dict[str, str] = {}
    for name in sorted(set(whole)):
        alike[_cut(name, width)].append(name)
    for label, group in alike.items():
        labels = [label] if len(group) == 1 else _show_differences(group, width)
        chosen.update(zip(group, labels, strict=True))
    counts, seen = Counter(chosen.values()), Counter[str]()
    for name, label in chosen.items():
        seen[label] += 1
        chosen[name] = label if counts[label] == 1 else f"{label} ({seen[label]})"
    return [chosen[name] for name in whole]


def one_line(name: object) -> str:
    """Return a name with its control characters spelt out, as in a Python string."""
    return "".join(map(_visible, str(name)))


def display_width(text: str) -> int:
    """Count the cells that a terminal gives to some text."""
    spacing = (letter for letter in text if not unicodedata.combining(letter))
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in spacing)


def _visible(letter: str) -> str:
    """Spell out a character that would break the line, reorder it, or be illegal in SVG."""
    is_unsafe = unicodedata.category(letter) in ("Cc", "Cs", "Cn", "Zl", "Zp")
    return ascii(letter)[1:-1] if is_unsafe or letter in _DIRECTION_MARKS else letter


def _cut(name: str, width: int) -> str:
    """Drop a name's middle, since related columns mostly differ at one end."""
    span = display_width(name)
    if span <= width:
        return name
    kept = max(2, (width - 1) * len(name) // span)
    return f"{name[: kept - kept // 2]}…{name[-(kept // 2) :]}"


def _show_differences(names: list[str], width: int) -> list[str]:
    """Keep the start of names that have the same ends, and the stretch where they part."""
    shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    start = max(0, len(list(shared)) - width // 3)
    head = min(start, width // 3)
    return [f"{name[:head]}{'…' * (head < start)}{name[start:][: width // 2]}…" for name in names]
