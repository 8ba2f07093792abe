"""Measures a model of several targets, labels or quantiles, one at a time."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stagewise.evaluation.printing import Report, Section, count_rows


class OutputsEvaluation(Report):
    """`by_output` maps each target, label or quantile level to an evaluation of its own.

    Each measure in the table is also an attribute: its mean over the outputs.
    `baseline` holds the same means for a forecast with no skill.
    """

    def __init__(self, kind: str, by_output: Mapping[Any, Any], measures: dict[str, str]) -> None:
        self._kind, self.by_output, self._measures = kind, dict(by_output), measures
        first, reports = next(iter(by_output.values())), by_output.values()
        self.n_rows, self.is_weighted = first.n_rows, first.is_weighted
        self._has_offsets = first._has_offsets
        self._means = {name: _mean(getattr(own, name) for own in reports) for name in measures}
        self.baseline = {
            name: _mean(own.baseline[name] for own in reports)
            for name in measures
            if name in first.baseline
        }
        vars(self).update(self._means)

    @property
    def headline(self) -> dict[str, float]:
        """The figures to quote first, by their names in a sentence."""
        name, text = next(iter(self._measures.items()))
        return {f"mean {text if text.isupper() else text.lower()}": self._means[name]}

    def sections(self) -> list[Section]:
        rows: list[list[Any]] = [
            [str(output), *(getattr(report, name) for name in self._measures)]
            for output, report in self.by_output.items()
        ]
        rows.append(["Mean", *self._means.values()])
        rows.append(["No skill", *(self.baseline.get(name, "") for name in self._measures)])
        title = f"Each {self._kind}, on {count_rows(self.n_rows, self.is_weighted)}"
        note = f"The no-skill forecast is each {self._kind}'s best constant for these rows"
        note += ", with the offset or exposure." if self._has_offsets else "."
        return [Section(title, [self._kind.capitalize(), *self._measures.values()], rows, [note])]

    def to_dict(self) -> dict[str, Any]:
        each = {output: report.to_dict() for output, report in self.by_output.items()}
        return {"n_rows": self.n_rows, **self._means, "baseline": self.baseline, "by_output": each}


def _mean(values: Iterable[float]) -> float:
    return float(np.mean(list(values)))
