"""Prints the benchmarks' results."""

from collections.abc import Mapping
from typing import Any


def print_table(title: str, rows: Mapping[Any, Mapping[str, str]]) -> None:
    """Print a Markdown table, with the keys of `rows` down its side."""
    header = ["", *next(iter(rows.values()))]
    lines = [
        header,
        ["---"] * len(header),
        *([str(key), *row.values()] for key, row in rows.items()),
    ]
    print(
        f"### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), "", sep="\n", flush=True
    )
