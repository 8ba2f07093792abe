"""A model as one SQL query.

The query reads the user's columns, gives each input a *code* as prediction does, adds up the
trees and applies the link. Only the first and last steps hold the user's names.
"""

from collections.abc import Sequence

from stagewise.export.plan import Plan
from stagewise.export.sql.dialect import Dialect
from stagewise.export.sql.duckdb import DuckDB
from stagewise.export.sql.inputs import CodeWriter
from stagewise.export.sql.outputs import add_outputs, start_scores
from stagewise.export.sql.postgresql.dialect import PostgreSQL
from stagewise.export.sql.postgresql.query import LateralQuery
from stagewise.export.sql.postgresql.trees import add_trees
from stagewise.export.sql.query import Query
from stagewise.export.sql.sqlite import SQLite
from stagewise.export.sql.syntax import as_names, split_table
from stagewise.export.sql.trees import FlatForest, add_trees_as_cases, add_trees_as_lists
from stagewise.params.declaration import suggest

DIALECTS: dict[str, Dialect] = {"duckdb": DuckDB(), "sqlite": SQLite(), "postgresql": PostgreSQL()}


def write_sql(
    plan: Plan,
    table: str,
    dialect: str,
    keep: str | Sequence[str] = (),
    offset: str | Sequence[str] | None = None,
    exposure: str | None = None,
) -> str:
    """Return the query. `keep`, `offset` and `exposure` name columns of the table."""
    if not isinstance(dialect, str) or dialect not in DIALECTS:
        raise ValueError(
            f"dialect must be one of {', '.join(map(repr, DIALECTS))}, not {dialect!r}."
            + suggest(dialect, DIALECTS)
        )
    engine, trees = DIALECTS[dialect], FlatForest(plan.model.forest, plan.n_rounds)
    query = start_query(engine, table)
    kept = [(name, query.keep(name)) for name in as_names("keep", keep)]
    offset = as_names("offset", offset) or plan.model.named_columns.get("offset")
    exposure = plan.model.named_columns.get("exposure") if exposure is None else exposure
    inputs = CodeWriter(engine, plan.model.schema, trees)
    inputs.add_codes(query, start_scores(engine, plan, offset, exposure))
    if isinstance(engine, SQLite):
        add_trees_as_cases(query, trees, inputs.packed)
    elif isinstance(engine, PostgreSQL):
        add_trees(query, trees)
    else:
        add_trees_as_lists(query, trees)
    outputs = add_outputs(query, plan, exposure is not None)
    for name, _ in kept:
        engine.require_distinct(name, [title for title, _ in outputs], "a column of the result")
    return query.finish([*kept, *outputs])


def start_query(dialect: Dialect, table: str) -> Query:
    """Return a query of no steps on the user's `table`."""
    quoted = ".".join(map(dialect.quote, split_table(table)))
    return (LateralQuery if isinstance(dialect, PostgreSQL) else Query)(dialect, quoted)
