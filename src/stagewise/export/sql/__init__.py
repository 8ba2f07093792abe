"""A model as one SQL query.

The query reads the user's columns, gives each input a *code* as prediction does, adds up the
trees and applies the link. Only the first and last steps hold the user's names.
"""

from collections.abc import Sequence

from stagewise.export.plan import Plan
from stagewise.export.sql.answers import add_answers
from stagewise.export.sql.branches import add_branches
from stagewise.export.sql.dialect import Dialect
from stagewise.export.sql.duckdb import DuckDB
from stagewise.export.sql.inputs import Inputs
from stagewise.export.sql.names import as_names, quote_table, require_distinct, source_column
from stagewise.export.sql.query import Query
from stagewise.export.sql.splits import Splits
from stagewise.export.sql.sqlite import SQLite
from stagewise.export.sql.starts import read_starts
from stagewise.export.sql.walks import add_walks
from stagewise.params.declaration import suggest

DIALECTS: dict[str, Dialect] = {"duckdb": DuckDB(), "sqlite": SQLite()}


def write_sql(
    plan: Plan,
    table: str,
    dialect: str,
    keep: str | Sequence[str] = (),
    offset: str | Sequence[str] | None = None,
    exposure: str | None = None,
) -> str:
    """Return the query. The last three arguments name columns of the table."""
    if not isinstance(dialect, str) or dialect not in DIALECTS:
        raise ValueError(
            f"dialect must be {' or '.join(map(repr, DIALECTS))}, not {dialect!r}."
            + suggest(dialect, DIALECTS)
        )
    engine, splits = DIALECTS[dialect], Splits(plan.model.forest, plan.n_rounds)
    query, inputs = Query(engine, quote_table(table)), Inputs(engine, plan.model.schema, splits)
    kept = {f"kept{at}": name for at, name in enumerate(as_names("keep", keep))}
    carried = {alias: source_column(name) for alias, name in kept.items()}
    inputs.add_codes(query, carried | read_starts(engine, plan, offset, exposure))
    if isinstance(engine, SQLite):
        add_branches(query, engine, splits, inputs.packed)
    else:
        add_walks(query, splits)
    answers = add_answers(query, plan, exposure is not None)
    for name in kept.values():
        require_distinct(name, [title for title, _ in answers], "a column of the result")
    return query.finish([*((name, alias) for alias, name in kept.items()), *answers])
