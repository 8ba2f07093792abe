"""Friedman's H: how much of some columns' joint effect their separate effects fail to explain."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stagewise.inspection.averaging import average_trees
from stagewise.inspection.coded import CodedStudy
from stagewise.inspection.study import Study, require_count
from stagewise.jit import Array

_MOST_COLUMNS = 8
_ROUNDING = 1e-12


def interaction_strength(study: Study, columns: list[int], max_rows: int | None) -> Array:
    """Return each output's H among some columns, or between one and all the others."""
    if len(columns) > _MOST_COLUMNS:
        raise ValueError(
            f"interaction_strength takes at most {_MOST_COLUMNS} columns, not {len(columns)}: "
            "each one doubles the work."
        )
    study = _sample(study, max_rows)
    coded, n_rows = CodedStudy(study), study.table.n_rows
    points = coded.encode_rows(slice(0, n_rows))
    groups = [coded.features_of([column]) for column in columns]
    groups += [~groups[0]] if len(groups) == 1 else []

    def dependence(chosen: Sequence[Array]) -> Array:
        return average_trees(coded, np.any(chosen, axis=0), points, n_rows)

    def deviation(values: Array) -> Array:
        centred = values - np.average(values, 0, study.weights)
        return np.sqrt(np.average(centred**2, 0, study.weights))

    joint = dependence(groups)
    unexplained = joint.copy()
    for size in range(1, len(groups)):
        for chosen in itertools.combinations(groups, size):
            unexplained += (-1) ** (len(groups) - size) * dependence(chosen)
    # Where the effects add up, or there are none, all that is left of either side is rounding.
    leaves = coded.trees.value[: coded.trees.starts[study.n_trees]]
    noise = _ROUNDING * max(np.abs(joint).max(), np.abs(leaves).max(initial=0))
    rest = deviation(unexplained)
    with np.errstate(all="ignore"):
        return np.where(rest > noise, rest / deviation(joint), 0.0)


def _sample(study: Study, max_rows: int | None) -> Study:
    """Keep the rows that have weight, or a fixed random choice of them."""
    weights = study.weights
    rows = np.arange(study.table.n_rows) if weights is None else np.flatnonzero(weights)
    if max_rows is not None:
        require_count("max_rows", max_rows, 2)
        if len(rows) > max_rows:
            rows = np.sort(np.random.default_rng(0).choice(rows, max_rows, replace=False))
    kept = None if weights is None else weights[rows]
    return replace(study, table=study.table.select(rows), weights=kept)
