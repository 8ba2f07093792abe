"""An evaluation's groups of rows, which `by` makes, and their table."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any, Self

from stagewise.evaluation.printing import Report, Section
from stagewise.names import shorten

Cells = dict[str, str | float]
MISSING, OTHER = "(missing)", "(other)"
_MOST_PRINTED, _LONGEST_NAME = 60, 40


class GroupedReport(Report):
    """A report that `by` can split. `by_group` then maps each group to a report of its own."""

    n_rows: int
    is_weighted: bool
    by: str | None = None
    """What the groups are, such as "region" or "month of issued"."""
    by_group: Mapping[Hashable, Self] = {}
    has_ordered_groups = False
    """Whether the groups are bands or periods."""

    @abstractmethod
    def key_figures(self) -> Cells:
        """Return the cells of its row in a table of groups, by their headings."""

    def largest_groups(self, count: int) -> list[Hashable]:
        """Return at most `count` groups with the most rows, in their order."""
        largest = set(sorted(self.by_group, key=lambda key: -self.by_group[key].n_rows)[:count])
        return [key for key in self.by_group if key in largest]

    def group_sections(self) -> list[Section]:
        """Return the table of the groups, if there are any."""
        if not (shown := self.largest_groups(_MOST_PRINTED)):
            return []
        headings, rows = list(self.key_figures()), []
        parts: list[GroupedReport] = [*(self.by_group[key] for key in shown), self]
        for name, part in zip([*shorten(shown, _LONGEST_NAME), "All"], parts, strict=True):
            cells = part.key_figures()
            rows.append([name, part.n_rows, *(cells.get(heading, "") for heading in headings)])
        notes = []
        if len(shown) < len(self.by_group):
            notes.append(f"These are the {len(shown)} largest of {len(self.by_group):,} groups.")
        return [Section(f"By {self.by}", ["", "Rows", *headings], rows, notes)]

    def _groups_to_dict(self) -> dict[str, Any]:
        each = {key: part.to_dict() for key, part in self.by_group.items()}
        return {"by": self.by, "by_group": each} if each else {}
