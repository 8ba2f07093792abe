"""Sets out the benchmarks' results."""

from collections.abc import Mapping
from typing import Any

Cells = Mapping[Any, Mapping[str, str]]


def format_table(rows: Cells) -> str:
    """Return a Markdown table, with the keys of `rows` down its side."""
    header = ["", *next(iter(rows.values()))]
    lines = [
        header,
        ["---"] * len(header),
        *([str(key), *row.values()] for key, row in rows.items()),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def print_table(title: str, rows: Cells) -> None:
    """Print a table under a heading."""
    print(f"### {title}\n\n{format_table(rows)}\n", flush=True)
