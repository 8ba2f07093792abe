"""A query whose steps run for one row of the user's table at a time.

Each step is a `LATERAL` subquery that sees the columns of all the earlier ones. So none passes on
another's columns, of which there may be more than a subquery can have, and the planner does not
copy them from one nested query to the next. A view's filter on kept columns reaches the table.

A step is a row of `VALUES`, which the planner neither inlines nor counts in the query's cost, and
which is never compiled. JIT compilation of the trees would take far longer than running them.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from stagewise.export.sql.dialect import Dialect
from stagewise.export.sql.postgresql.dialect import MOST_COLUMNS, PRINTS_EXACTLY
from stagewise.export.sql.query import Query
from stagewise.export.sql.syntax import SOURCE

_MOST_JOINED = 32_767


class LateralQuery(Query):
    """The steps so far, for PostgreSQL. They join no tables, and need not drop columns."""

    def __init__(self, dialect: Dialect, table: str) -> None:
        super().__init__(dialect, table)
        self._joined: list[str] = []
        self._makers: dict[str, str] = {}
        """The last step to make each column."""
        self._replaced: set[str] = set()
        self._n_columns = 0
        self._add_step(PRINTS_EXACTLY)

    def keep(self, name: str) -> str:
        column = self.dialect.column(name)
        self._kept[column] = column
        return column

    def add(self, made: Mapping[str, str], drop: Iterable[str] = (), join: str = "") -> None:
        pairs = iter(made.items())
        while some := dict(itertools.islice(pairs, MOST_COLUMNS - 1)):
            self._add_step(some)

    def _add_step(self, made: Mapping[str, str]) -> None:
        number, listed = len(self._joined), ",\n  ".join(made.values())
        # Each step's link reads the one before, which fixes their order.
        link = f"step{number - 1}.link" if number else "true"
        # Where several steps made a name, an inner subquery with the latest hides them all.
        names = sorted(self._replaced.intersection(re.findall(r"\w+", listed)))
        latest = [f"{link} AS link", *(f"{self._makers[name]}.{name}" for name in names)]
        inner = [
            f"(SELECT {', '.join(latest[at : at + MOST_COLUMNS])} OFFSET 0) AS latest{at}"
            for at in range(0, len(latest), MOST_COLUMNS)
        ]
        # A lone row would become a SELECT, and one with no subquery would be prepared each time.
        rows = f"VALUES ((SELECT link),\n  {listed}),\n  (NULL{',NULL' * len(made)})"
        step = f"SELECT made.* FROM {', '.join(inner)}, LATERAL ({rows}) AS made LIMIT 1"
        self._joined.append(f"({step}) AS step{number}(link, {', '.join(made)})")
        self._n_columns += 1 + len(made)
        self._replaced.update(name for name in made if name in self._makers)
        self._makers |= dict.fromkeys(made, f"step{number}")

    def finish(self, results: Sequence[tuple[str, str]]) -> str:
        made: dict[str, str] = {}
        titled = []
        for title, value in results:
            if value not in self._kept:
                made[name := f"result{len(made)}"] = value
            titled.append((title, value if value in self._kept else f"scored.{name}"))
        listed = self._list_titled(titled)
        self.add(made)
        if self._n_columns > _MOST_JOINED:
            raise ValueError(
                f"The model's inputs and outputs need {self._n_columns:,} columns in all, but "
                f"PostgreSQL allows {_MOST_JOINED:,}. Use DuckDB."
            )
        steps = "\nCROSS JOIN LATERAL ".join(self._joined)
        return (
            f"SELECT {listed}\nFROM {self._table} AS {SOURCE}\n"
            f"CROSS JOIN LATERAL (SELECT {', '.join(made)} FROM {steps}\nOFFSET 0) AS scored"
        )
