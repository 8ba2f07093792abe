"""How a metric is declared, and the evaluations that read those declarations.

Each task's module lists its metrics. An entry there becomes an attribute of the evaluation, a key
of `baseline` and `to_dict()`, and a row of the table that is printed and shown in the report.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from stagewise.evaluation.printing import Report, Section, count_rows

Rows = TypeVar("Rows")


class Metric(NamedTuple, Generic[Rows]):
    """One number that measures predictions. `Rows` is what its task's formulas take."""

    name: str
    """The attribute that holds it."""
    label: str
    """What a table calls it."""
    formula: Callable[[Rows], Any]
    is_headline: bool = False
    """Whether it is among the figures to quote first."""
    has_baseline: bool = True
    """Whether its value for the no-skill forecast means anything."""
    for_shares: Callable[[Rows], float] | None = None
    """A classifier's metric, in closed form, if every row is given the classes' shares."""


class Evaluation(Report):
    """A model's metrics on some rows, as attributes, and in `baseline` those with no skill."""

    n_rows: int
    is_weighted: bool
    _has_offsets: bool
    measures: dict[str, str]
    """The label of each metric that is printed."""

    def _measure(self, metrics: Sequence[Metric[Rows]], rows: Rows, no_skill: Rows | None) -> None:
        """Apply each formula to `rows` and `no_skill`. If that is None, use `for_shares`."""
        # The formulas are not kept, so that an evaluation can be pickled.
        self._values = {one.name: one.formula(rows) for one in metrics}
        self.measures = {one.name: one.label for one in metrics}
        self._headlines = {one.name for one in metrics if one.is_headline}
        if no_skill is None:
            closed_forms = {one.name: one.for_shares for one in metrics if one.for_shares}
            self.baseline = {name: float(form(rows)) for name, form in closed_forms.items()}
        else:
            self.baseline = {one.name: one.formula(no_skill) for one in metrics if one.has_baseline}
        vars(self).update(self._values)

    @property
    def headline(self) -> dict[str, float]:
        """The figures to quote first, by their names in a sentence."""
        return {name: getattr(self, name) for name in self.measures if name in self._headlines}

    def _tabulate(self, title: str, notes: Sequence[str]) -> Section:
        labels = self.measures.items()
        rows = [(label, getattr(self, name), self.baseline.get(name, "")) for name, label in labels]
        return Section(title, ["", "Model", "No skill"], rows, notes)

    def to_dict(self) -> dict[str, Any]:
        return {"n_rows": self.n_rows, **self._values, "baseline": self.baseline}


class OutputsEvaluation(Evaluation):
    """`by_output` maps each target, label or quantile level to an evaluation of its own.

    Each measure in the table is also an attribute: its mean over the outputs.
    `baseline` holds the same means for a forecast with no skill.
    """

    def __init__(
        self, kind: str, by_output: Mapping[Any, Evaluation], measures: dict[str, str]
    ) -> None:
        self._kind, self.by_output, self.measures = kind, dict(by_output), measures
        each = list(by_output.values())
        self.n_rows, self.is_weighted = each[0].n_rows, each[0].is_weighted
        self._has_offsets = each[0]._has_offsets
        self._values = {name: _mean(getattr(one, name) for one in each) for name in measures}
        compared = [name for name in measures if name in each[0].baseline]
        self.baseline = {name: _mean(one.baseline[name] for one in each) for name in compared}
        vars(self).update(self._values)

    @property
    def headline(self) -> dict[str, float]:
        name, label = next(iter(self.measures.items()))
        return {f"mean {label if label.isupper() else label.lower()}": self._values[name]}

    def sections(self) -> list[Section]:
        rows: list[list[Any]] = [
            [str(output), *(getattr(evaluation, name) for name in self._values)]
            for output, evaluation in self.by_output.items()
        ]
        rows.append(["Mean", *self._values.values()])
        rows.append(["No skill", *(self.baseline.get(name, "") for name in self._values)])
        title = f"Each {self._kind}, on {count_rows(self.n_rows, self.is_weighted)}"
        header = [self._kind.capitalize(), *self.measures.values()]
        note = f"The no-skill forecast is each {self._kind}'s best constant for these rows"
        note += ", with the offset or exposure." if self._has_offsets else "."
        return [Section(title, header, rows, [note])]

    def to_dict(self) -> dict[str, Any]:
        each = {output: evaluation.to_dict() for output, evaluation in self.by_output.items()}
        return super().to_dict() | {"by_output": each}


def _mean(values: Iterable[float]) -> float:
    return float(np.mean(list(values)))
