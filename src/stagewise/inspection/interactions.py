"""Friedman's H: how much of some columns' joint effect their separate effects fail to explain."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stagewise.inspection.coded import CodedStudy
from stagewise.inspection.dependence import average
from stagewise.inspection.study import Study
from stagewise.inspection.substitution import AFFORDABLE_STEPS, Points
from stagewise.jit import Array
from stagewise.params.settings import is_automatic

_MOST_COLUMNS, _MOST_ROWS, _FEWEST_ROWS = 8, 20_000, 300
_ROUNDING = 1e-12


def interaction_strength(study: Study, columns: list[int], max_rows: Any) -> Array:
    """Return each output's H among some columns, or between one and all the others."""
    if len(columns) > _MOST_COLUMNS:
        raise ValueError(
            f"interaction_strength takes at most {_MOST_COLUMNS} columns, not {len(columns)}: "
            "each one doubles the work."
        )
    others = sorted(set(range(study.model.schema.n_columns)) - set(columns))
    groups = [[column] for column in columns] + [others] * (len(columns) == 1)
    if is_automatic(max_rows):
        steps = AFFORDABLE_STEPS // (2 ** len(groups) * study.n_trees or 1)
        is_costly = CodedStudy(study).derived_from([*itertools.chain(*groups)])
        max_rows = max(_FEWEST_ROWS, math.isqrt(steps)) if is_costly else _MOST_ROWS
    study = study.sampled(max_rows)
    coded, n_rows = CodedStudy(study), study.table.n_rows
    codes = coded.encode_rows(slice(0, n_rows))

    def dependence(chosen: Sequence[list[int]]) -> Array:
        return average(coded, Points([*itertools.chain(*chosen)], n_rows, codes, study.read))

    def deviation(values: Array) -> Array:
        centred = values - np.average(values, 0, study.weights)
        return np.sqrt(np.average(centred**2, 0, study.weights))

    joint = dependence(groups)
    unexplained = joint.copy()
    for size in range(1, len(groups)):
        for chosen in itertools.combinations(groups, size):
            unexplained += (-1) ** (len(groups) - size) * dependence(chosen)
    # Where the effects add up, or there are none, all that is left of either side is rounding.
    leaves = study.model.forest.value[: coded.trees.starts[study.n_trees]]
    noise = _ROUNDING * max(np.abs(joint).max(), np.abs(leaves).max(initial=0))
    rest = deviation(unexplained)
    with np.errstate(all="ignore"):
        return np.where(rest > noise, rest / deviation(joint), 0.0)
