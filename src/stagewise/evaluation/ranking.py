"""Measures how well a ranker orders the rows of each query."""

import math
from typing import Any

import numpy as np

from stagewise.evaluation.groups import Cells, GroupedReport
from stagewise.evaluation.printing import Section, count_rows, spell_interval
from stagewise.evaluation.sampling import UNDEFINED, Sample, estimate_mean, find_interval
from stagewise.jit import Array
from stagewise.losses import ScoredTargets
from stagewise.losses.queries import gather_queries, measure_ndcg

_CUTOFFS = 1, 3, 5, 10


class RankerEvaluation(GroupedReport):
    """`ndcg` maps each of several cut-offs to the mean NDCG of the queries.

    `baseline` does so for a ranking with no skill: the mean over every order of the rows, or with
    offsets their order. `cutoff` is the model's own. Of the `n_queries`, `n_skipped` have no
    relevant row, and so no NDCG. If that is all of them, the means are NaN. `standard_error` and
    `interval` take the queries to be drawn independently.
    """

    def __init__(
        self, sample: ScoredTargets, offsets: Array | None, cutoff: int, gain: str
    ) -> None:
        targets, [scores], weights = sample
        self._has_offsets = offsets is not None
        no_skill = np.zeros(len(scores)) if offsets is None else offsets[0]
        self.n_rows, self.is_weighted = len(targets), weights is not None
        self.cutoff, self.gain = cutoff, gain
        self.ndcg: dict[int, float] = {}
        self.baseline: dict[int, float] = {}
        cutoffs = sorted({*_CUTOFFS, cutoff})
        self.standard_error = dict.fromkeys(cutoffs, math.nan)
        self.interval = dict.fromkeys(cutoffs, UNDEFINED)
        for places in cutoffs:
            queries = gather_queries(targets, weights, places, gain)
            self.ndcg[places] = queries.average(each := measure_ndcg(queries, scores))
            if len(counted := queries.weights[queries.weights > 0]):
                estimate = estimate_mean(each[queries.weights > 0], counted)
                error = Sample(counted, len(counted)).standard_error(estimate)
                self.standard_error[places] = error
                self.interval[places] = find_interval(estimate.value, error, "logit")
            self.baseline[places] = queries.average(measure_ndcg(queries, no_skill))
        self.n_queries = len(queries.weights)
        self.n_skipped = self.n_queries - int(np.count_nonzero(queries.weights))

    @property
    def headline(self) -> dict[str, float]:
        """The figures to quote first, by their names in a sentence."""
        return {f"NDCG@{self.cutoff}": self.ndcg[self.cutoff]}

    def key_figures(self) -> Cells:
        interval = spell_interval(self.interval[self.cutoff])
        return {"Queries": self.n_queries, **self.headline, "95% interval": interval}

    def sections(self) -> list[Section]:
        rows = [
            (f"NDCG@{at}", value, spell_interval(self.interval[at]), self.baseline[at])
            for at, value in self.ndcg.items()
        ]
        queries = f"{self.n_queries:,} {'query' if self.n_queries == 1 else 'queries'}"
        title = f"Ranking of {count_rows(self.n_rows, self.is_weighted)} in {queries}"
        gain = "relevance" if self.gain == "linear" else "2^relevance - 1"
        order = "the offsets' order" if self._has_offsets else "the mean over every order"
        notes = [f"A row's gain is its {gain}. No skill is {order} of the rows."]
        if self.n_skipped:
            notes.append(f"Queries left out for having no relevant row: {self.n_skipped:,}.")
        header = "", "Model", "95% interval", "No skill"
        return [Section(title, header, rows, notes), *self.group_sections()]

    def to_dict(self) -> dict[str, Any]:
        names = "n_rows", "n_queries", "n_skipped", "cutoff", "gain", "ndcg", "baseline"
        errors = {"standard_error": self.standard_error, "interval": self.interval}
        return {name: getattr(self, name) for name in names} | errors | self._groups_to_dict()
