"""A model, and the rows over which it is examined."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from numbers import Integral
from typing import Any

import numpy as np

from stagewise.data.derived import Read
from stagewise.data.source import Source, find_columns
from stagewise.data.table import Table
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel


@dataclass(frozen=True)
class Study:
    """Checked rows, and the rounds of a model to apply to them."""

    model: FittedModel
    n_rounds: int
    open_source: Callable[[], Source]
    """Opens the user's own table again, for the levels that `table` holds only as numbers."""
    table: Table
    weights: Array | None
    n_jobs: int | None
    offsets: Array | None = None
    rows: Array | None = None
    """The rows of the user's table, where `table` is a sample of them."""

    @cached_property
    def read(self) -> Read:
        """Gives a column of these rows as derived inputs see it."""
        read, rows = self.model.schema.reader(self.open_source()), self.rows
        return read if rows is None else cache(lambda column: read(column)[rows])

    def sampled(self, max_rows: int | None) -> "Study":
        """Keep the rows that have weight, or a fixed random choice of them."""
        weights, offsets = self.weights, self.offsets
        rows = np.arange(self.table.n_rows) if weights is None else np.flatnonzero(weights)
        if max_rows is not None:
            require_count("max_rows", max_rows, 2)
            if len(rows) > max_rows:
                rows = np.sort(np.random.default_rng(0).choice(rows, max_rows, replace=False))
        return replace(
            self,
            table=self.table.select(rows),
            weights=None if weights is None else weights[rows],
            offsets=None if offsets is None else offsets[:, rows],
            rows=rows,
        )

    @property
    def n_trees(self) -> int:
        return self.model.forest.count_trees(self.n_rounds)

    def find_columns(self, features: Any) -> list[int]:
        """Return the positions of one column or several, each given by name or by position."""
        labels = self.model.schema.labels
        is_one = (
            isinstance(features, str)
            or not isinstance(features, Iterable)
            or (isinstance(features, tuple) and features in labels)
        )
        if not (found := find_columns("features", [features] if is_one else features, labels)):
            raise ValueError("features is empty. Give a column's name or position.")
        return found


def require_count(name: str, value: Any, least: int) -> None:
    """Refuse anything but a large enough integer."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
