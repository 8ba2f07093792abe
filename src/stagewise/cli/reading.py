"""Reads a CSV, TSV or Parquet file into columns."""

import glob
from pathlib import Path

import duckdb

from stagewise.jit import Array


def read_columns(path: Path) -> dict[str, Array]:
    """Return each column by name, masked where values are missing."""
    source = glob.escape(str(path.resolve()))
    try:
        with duckdb.connect() as connection:
            if path.suffix.lower() in (".parquet", ".pq"):
                table = connection.read_parquet(source)
            else:
                table = connection.read_csv(
                    source, header=True, sample_size=-1, na_values=["", "NA"]
                )
            return dict(table.fetchnumpy())
    except duckdb.Error as error:
        raise ValueError(f"Cannot read {path}: {str(error).splitlines()[0]}") from error
