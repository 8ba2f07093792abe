"""A model as one SQL query."""

from stagewise.export.plan import Plan


def write_sql(plan: Plan, table: str, dialect: str) -> str:
    """Return the query."""
    raise NotImplementedError
