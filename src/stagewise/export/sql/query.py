"""A query as a chain of steps, each of which selects from the one before."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from stagewise.export.sql.dialect import Dialect
from stagewise.export.sql.names import SOURCE, fold, quote


class _Step(NamedTuple):
    carried: list[str]
    made: Mapping[str, str]
    join: str


class Query:
    """The steps so far. A step passes on every column that it does not replace or drop."""

    def __init__(self, dialect: Dialect, table: str) -> None:
        self.dialect, self._table = dialect, table
        self._steps: list[_Step] = []
        self._constants: list[str] = []
        self._columns: dict[str, None] = {}
        self._prefix = "step"
        while self._prefix.encode() in fold(table):  # A step would hide a table of its name.
            self._prefix += "_"

    def add(self, made: Mapping[str, str], drop: Iterable[str] = (), join: str = "") -> None:
        """Add a step that makes some columns, given as an expression for each name."""
        gone = {*drop, *made}
        carried = [name for name in self._columns if name not in gone]
        self._columns = dict.fromkeys([*carried, *made])
        self.dialect.require_width(len(self._columns))
        if made:
            self._steps.append(_Step(carried, made, join))

    def add_constants(self, columns: Sequence[str], select: str) -> str:
        """Add a table that steps may join, and return its name."""
        name = f"{self._prefix}data{len(self._constants)}"
        self._constants.append(f"{name}({', '.join(columns)}) AS (\n{select}\n)")
        return name

    def finish(self, results: Sequence[tuple[str, str]]) -> str:
        """Return the text, given the title and expression of each column of the result."""
        self.dialect.require_width(len(results))
        is_sorted = self.dialect.joins_reorder and any(step.join for step in self._steps)
        parts, before = list(self._constants), f"{self._table} AS {SOURCE}"
        for number, (carried, made, join) in enumerate(self._steps):
            columns = [f"{expression} AS {name}" for name, expression in made.items()]
            if is_sorted:
                columns.append("place" if number else "row_number() OVER () AS place")
            listed = ",\n  ".join(filter(None, [", ".join(carried), *columns]))
            source = " ".join(filter(None, [before, join, self.dialect.barrier]))
            # Numbering takes one thread, which would otherwise run all the later steps too.
            stored = "MATERIALIZED " if is_sorted and not number else ""
            before = f"{self._prefix}{number}"
            parts.append(f"{before} AS {stored}(\nSELECT {listed}\nFROM {source}\n)")
        titled = ",\n  ".join(f"{expression} AS {quote(title)}" for title, expression in results)
        steps = ",\n".join(parts)
        order = "\nORDER BY scored.place" if is_sorted else ""
        return f"SELECT {titled}\nFROM (WITH {steps}\nSELECT * FROM {before}) AS scored{order}"
