"""The raw scores of rows, whether or not their table is in memory."""

import numpy as np

from stagewise.data.partitioned import AnyTable, PartitionedTable, each_part
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel
from stagewise.model.predict.predictor import Predictor, starting_scores


def score_table(
    predictor: Predictor, table: AnyTable, offsets: Array | None, n_rounds: int, n_jobs: int | None
) -> Array:
    """Do as `Predictor.scores` does, for any table on this machine."""
    if not isinstance(table, PartitionedTable):
        return predictor.scores(table, offsets, n_rounds, n_jobs)
    return np.hstack(
        [
            predictor.scores(own, None if offsets is None else offsets[:, rows], n_rounds, n_jobs)
            for rows, own in each_part(table)
        ]
    )


def first_scores(
    intercept: Array,
    earlier: FittedModel | None,
    table: AnyTable,
    offsets: Array | None,
    n_threads: int,
) -> Array:
    """Return some rows' scores before the first tree of a fit, which may continue another."""
    if earlier is None:
        return starting_scores(intercept, table.n_rows, offsets)
    return score_table(earlier.predictor, table, offsets, earlier.forest.n_rounds, n_threads)
