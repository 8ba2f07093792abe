"""The rows of the training benchmark. Each varies one thing from `BASE`, or is a public table."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from cases import Case
from libraries import USUAL, Trees
from real_tables import FashionMnist, Indexed
from suite import list_tables

BASE = Case(150_000, 22)


class Row(NamedTuple):
    """One fit that every library is given."""

    table: Any
    trees: Trees = USUAL
    from_file: bool = False
    """Whether a new process reads a CSV file, fits, and saves the model."""

    def __str__(self) -> str:
        notes = str(self.table), str(self.trees), "CSV to saved model" * self.from_file
        return ", ".join(filter(None, notes))


def _vary(**change: Any) -> Row:
    return Row(replace(BASE, **change))


def list_rows(data: Path, fashion: Path | None) -> dict[str, list[Row]]:
    """Return the rows, by group."""
    flights = Indexed(data, "flights")
    return {
        "10,000 to 3 million rows": [
            _vary(rows=rows) for rows in (10_000, 50_000, 500_000, 3_000_000)
        ],
        "6 to 1,000 columns": [_vary(rows=60_000, columns=count) for count in (6, 40, 150, 1000)],
        "Depth, leaves, rounds, sampling": [
            *(Row(BASE, Trees(depth=depth)) for depth in (1, 12)),
            *(Row(BASE, Trees(depth=None, leaves=count)) for count in (31, 255)),
            Row(BASE, Trees(rounds=1000)),
            Row(BASE, Trees(share=0.6)),
        ],
        "Regression, classes, weights": [
            *(_vary(classes=count) for count in (0, 4, 12)),
            _vary(weighted=True),
        ],
        "Missing, few-valued, categorical, sparse": [
            _vary(missing=0.15),
            *(_vary(values=count) for count in (3, 12)),
            *(_vary(form="pandas", levels=count) for count in (20, 800)),
            _vary(columns=3000, density=0.006),
        ],
        "Arrays, pandas, Polars": [
            _vary(by_column=True),
            _vary(form="float64"),
            _vary(form="float64", by_column=True),
            _vary(form="pandas"),
            _vary(form="polars"),
        ],
        "Command line": [
            Row(replace(BASE, form="pandas"), from_file=True),
            Row(replace(BASE, form="pandas", rows=1_000_000), from_file=True),
            Row(flights, from_file=True),
        ],
        "Public tables": [
            *(Row(Indexed(data, name)) for name in list_tables(data)),
            Row(flights),
            *([Row(FashionMnist(fashion), Trees(rounds=20))] if fashion else []),
        ],
    }
