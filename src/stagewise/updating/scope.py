"""Keeps an update from the rows that its own say nothing of: earlier times, and absent levels.

Held-out rows cannot show harm to those. If all the new rows are of one new shop that sells more,
they gain as much from raising every shop's sales as from raising that one's.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from stagewise.auto.union import move_inputs
from stagewise.data.columns import TargetEncodedColumn
from stagewise.data.derived import Lookup
from stagewise.data.schema import Schema
from stagewise.dataset import Dataset
from stagewise.forecast.trend import Trend
from stagewise.forecast.trend_trees import make_overall_trees
from stagewise.model.forest import Forest, add_to_first_round
from stagewise.model.tree_building import make_step_function, restrict_forest
from stagewise.params.settings import Settings
from stagewise.updating.merging import BaseModel
from stagewise.updating.period import Period

_MOST_ABSENT = 0.5
"""The share of the model's rows that may have levels which the new rows lack, beyond chance."""


@dataclass(frozen=True)
class Scope:
    """The rows to which an update applies."""

    period: Period | None
    absent: list[Lookup]
    """For some categories, an input that is 1 for the model's levels that no new row has."""
    applies_from: float | None
    """The earliest time to which it applies, unless it applies to all."""
    interacts: bool
    """Whether its trees may be restricted too, and not only its constant and its trend."""

    @classmethod
    def find(
        cls, base: BaseModel, period: Period | None, dataset: Dataset, settings: Settings
    ) -> Self:
        """Return the scope of an update of a `base` model with a `dataset`."""
        absent = _find_absent_levels(base, dataset, period is not None)
        start = period.threshold if period and period.is_free(settings) else None
        if not settings.allows_interactions:  # Even a constant may then depend on only one column.
            absent = absent[: period is None]
        return cls(period, absent, start, settings.allows_interactions)

    def describe(self, schema: Schema) -> list[str]:
        """Return a sentence for each restriction."""
        subject, lines = "It applies" if self.interacts else "Its change of level applies", []
        if self.period is not None and self.applies_from is not None:
            lines.append(f"{subject} from the end of the earlier training period on.")
        names = [schema.labels[int(one.columns[0])] for one in self.absent]
        return lines + [
            f"{subject} to no level of {name!r} that only earlier rows have." for name in names
        ]

    def apply(self, schema: Schema, forest: Forest, trend: Trend | None) -> tuple[Schema, Forest]:
        """Return an update's trees, with their intercept and any `trend` in the first round."""
        first, schema = schema.n_inputs, replace(schema, derived=(*schema.derived, *self.absent))
        forest = move_inputs(forest, range(first), schema.n_inputs)
        splits = [(number, 0.5, False) for number in range(first, schema.n_inputs)]
        level = make_step_function(forest, 0, np.empty(0), forest.intercept[np.newaxis])
        trees = replace(forest, intercept=level.intercept)
        if (period := self.period) is not None:
            if trend is not None:
                steps = make_overall_trees(forest, trend, period.timeline)
                level = add_to_first_round(level, steps)
            if self.applies_from is not None:
                splits.append((period.timeline.column, self.applies_from, True))
        for split in splits:
            level = restrict_forest(level, *split)
            trees = restrict_forest(trees, *split) if self.interacts else trees
        return schema, add_to_first_round(trees, level)


def _find_absent_levels(base: BaseModel, dataset: Dataset, is_later: bool) -> list[Lookup]:
    """Return `Scope.absent`, for the categories of which a `dataset` lacks most of the levels."""
    found, read = [], base.schema.reader(dataset.source)
    for at, joined in base.joined.items():
        column, n_known = base.model.schema.column(at), len(joined.levels) - joined.n_added
        entries = read(at)[dataset.source_rows].astype(np.intp)
        counts = np.bincount(entries, minlength=len(joined.levels) + 2)
        sizes = column.tables[0] if isinstance(column, TargetEncodedColumn) else np.ones(n_known)
        keys = np.flatnonzero(counts[:n_known] == 0)
        # Good and Turing: by chance, absent levels have the share that levels of one row have.
        by_chance = np.count_nonzero(counts[:n_known] == 1) / len(dataset)
        is_narrow = sizes[keys].sum() > (_MOST_ABSENT + by_chance) * sizes.sum()
        # A short period lacks most of the levels of a season or a promotion, which will come back.
        if is_narrow and not (is_later and counts[:n_known].sum() > len(dataset) / 2):
            tables = np.append(np.ones(len(keys)), 0.0)[np.newaxis]
            found.append(replace(Lookup.template([at]), keys=keys.astype(float), tables=tables))
    return found
