"""How a metric is declared, and the evaluations that read those declarations.

Each task's module lists its metrics. An entry there becomes an attribute of the evaluation, a key
of `baseline`, `standard_error`, `interval` and `to_dict()`, and a row of the printed table.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from stagewise.evaluation.groups import Cells, GroupedReport
from stagewise.evaluation.printing import Section, count_rows, spell_interval
from stagewise.evaluation.sampling import Estimate, Sample, find_interval

Rows = TypeVar("Rows")


class Metric(NamedTuple, Generic[Rows]):
    """One number that measures predictions. `Rows` is what its task's formulas take."""

    name: str
    """The attribute that holds it."""
    label: str
    """What a table calls it."""
    formula: Callable[[Rows], Estimate]
    scale: str
    """On which its interval is symmetric. See `find_interval`."""
    is_headline: bool = False
    """Whether it is among the figures to quote first."""
    has_baseline: bool = True
    """Whether its value for the no-skill forecast means anything."""
    for_shares: Callable[[Rows], float] | None = None
    """A classifier's metric, in closed form, if every row is given the classes' shares."""


class Evaluation(GroupedReport):
    """A model's metrics on some rows, as attributes, and in `baseline` those with no skill.

    `standard_error` and `interval`, of 95%, say how far each would vary with other such rows.
    """

    _has_offsets: bool
    measures: dict[str, str]
    """The label of each metric that is printed."""
    estimates: dict[str, float]
    """The value of each metric."""
    standard_error: dict[str, float]
    interval: dict[str, tuple[float, float]]
    mean_actual: float | None = None
    mean_expected: float | None = None
    """The mean outcome and prediction, for each unit of any exposure, where those are numbers."""
    actual_interval: tuple[float, float]
    """For the `mean_actual`."""

    def _measure(
        self, metrics: Sequence[Metric[Rows]], rows: Rows, no_skill: Rows | None, sample: Sample
    ) -> None:
        """Apply each formula to `rows` and `no_skill`. If that is None, use `for_shares`."""
        # The formulas are not kept, so that an evaluation can be pickled.
        self.estimates, self.standard_error, self.interval = {}, {}, {}
        for one in metrics:
            estimate = one.formula(rows)
            self.estimates[one.name] = estimate.value
            self.standard_error[one.name] = error = sample.standard_error(estimate)
            self.interval[one.name] = find_interval(estimate.value, error, one.scale)
        self.measures = {one.name: one.label for one in metrics}
        self._headlines = {one.name for one in metrics if one.is_headline}
        self._are_counts = sample.are_counts
        if no_skill is None:
            closed_forms = {one.name: one.for_shares for one in metrics if one.for_shares}
            self.baseline = {name: float(form(rows)) for name, form in closed_forms.items()}
        else:
            compared = (one for one in metrics if one.has_baseline)
            self.baseline = {one.name: one.formula(no_skill).value for one in compared}
        vars(self).update(self.estimates)

    @property
    def leading(self) -> str:
        """The name of the metric that is printed first."""
        return next(iter(self.measures))

    @property
    def headline(self) -> dict[str, float]:
        """The figures to quote first, by their names in a sentence."""
        return {in_sentence(label): self.estimates[name] for name, label in self._headline_labels()}

    def _headline_labels(self) -> list[tuple[str, str]]:
        return [pair for pair in self.measures.items() if pair[0] in self._headlines]

    def key_figures(self) -> Cells:
        return self._figures(*self.measures)

    def _figures(self, first: str, *others: str) -> Cells:
        """Return some metrics by their labels, the `first` with its interval."""
        cells: Cells = {self.measures[first]: self.estimates[first]}
        cells["95% interval"] = spell_interval(self.interval[first])
        return cells | {self.measures[name]: self.estimates[name] for name in others}

    def _tabulate(self, title: str, notes: Sequence[str]) -> Section:
        rows = [
            (
                label,
                self.estimates[name],
                spell_interval(self.interval[name]),
                self.baseline.get(name, ""),
            )
            for name, label in self.measures.items()
        ]
        if self.is_weighted and self._are_counts:
            notes = [*notes, "The intervals take the weights as counts of repeated rows."]
        return Section(title, ["", "Model", "95% interval", "No skill"], rows, notes)

    def to_dict(self) -> dict[str, Any]:
        names = "baseline", "standard_error", "interval", "mean_actual", "mean_expected"
        others = {name: getattr(self, name) for name in names}
        return {"n_rows": self.n_rows, **self.estimates, **others, **self._groups_to_dict()}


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
        self.estimates = {name: _mean(getattr(one, name) for one in each) for name in measures}
        compared = [name for name in measures if name in each[0].baseline]
        self.baseline = {name: _mean(one.baseline[name] for one in each) for name in compared}
        self.standard_error, self.interval = {}, {}
        vars(self).update(self.estimates)

    @property
    def headline(self) -> dict[str, float]:
        names = [self.leading, *{"accuracy"} & self.measures.keys()]
        return {f"mean {in_sentence(self.measures[name])}": self.estimates[name] for name in names}

    def key_figures(self) -> Cells:
        return {label: self.estimates[name] for name, label in self.measures.items()}

    def sections(self) -> list[Section]:
        rows: list[list[Any]] = [
            [str(output), *(getattr(evaluation, name) for name in self.estimates)]
            for output, evaluation in self.by_output.items()
        ]
        rows.append(["Mean", *self.estimates.values()])
        rows.append(["No skill", *(self.baseline.get(name, "") for name in self.estimates)])
        title = f"Each {self._kind}, on {count_rows(self.n_rows, self.is_weighted)}"
        header = [self._kind.capitalize(), *self.measures.values()]
        note = f"The no-skill forecast is each {self._kind}'s best constant for these rows"
        note += ", with the offset or exposure." if self._has_offsets else "."
        return [Section(title, header, rows, [note]), *self.group_sections()]

    def to_dict(self) -> dict[str, Any]:
        each = {output: evaluation.to_dict() for output, evaluation in self.by_output.items()}
        return super().to_dict() | {"by_output": each}


def in_sentence(label: str) -> str:
    """Return a metric's `label` without a capital, unless it is an abbreviation."""
    return label if label.isupper() else label.lower()


def _mean(values: Iterable[float]) -> float:
    return float(np.mean(list(values)))
