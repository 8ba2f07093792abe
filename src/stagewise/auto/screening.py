"""Sure independence screening (Fan and Lv, 2008), for a table of far more columns than rows.

Trees would spend nearly all their time on columns of noise, and split on the luckiest of them.
"""

import numpy as np

from stagewise.data.table import DenseTable
from stagewise.dataset import TrainingData
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.preprocessing.statistics import find_terms
from stagewise.threads import Threads, blocks

_FEWEST_KEPT, _CELLS_A_BLOCK = 300, 2**18


def screen_columns(fold: TrainingData, loss: BaseLoss, threads: Threads) -> frozenset[int]:
    """Return the numeric columns to leave out: all but those that best follow the targets alone."""
    dataset, table, schema = fold.dataset, fold.table.loaded(), fold.schema
    n_kept = max(_FEWEST_KEPT, len(dataset))
    # Sparse columns cost only by their entries.
    if schema.n_columns - len(schema.special) <= 2 * n_kept or not isinstance(table, DenseTable):
        return frozenset()
    terms = find_terms(loss, dataset, dataset.starting_scores(fold.intercept))[: loss.n_outputs]
    residuals = np.array([one.numerators - one.numerators.mean() for one in terms])
    residuals /= np.maximum(residuals.std(axis=1, keepdims=True), 1e-300)
    columns = [at for at in range(schema.n_columns) if at not in schema.special]
    rows = np.arange(len(dataset))

    def measure(block: slice, worker: int) -> Array:
        return _measure_dependence(np.array(table.columns(columns[block], rows)), residuals)

    scores = threads.map(measure, blocks(len(columns), max(1, _CELLS_A_BLOCK // len(rows))))
    weakest = np.argsort(-np.concatenate(scores), kind="stable")[n_kept:]
    return frozenset(columns[at] for at in weakest.tolist())


def _measure_dependence(values: Array, residuals: Array) -> Array:
    """Return each column's mean gain over its thresholds, as in the Anderson-Darling test.

    `values` has shape (n_columns, n_rows), and `residuals` (n_outputs, n_rows). The best threshold
    alone would be noisier, and a correlation would miss an effect that rises and falls.
    """
    order = np.argsort(values, axis=1, kind="stable")
    ordered, n_rows = np.take_along_axis(values, order, axis=1), values.shape[1]
    is_threshold = (ordered[:, :-1] != ordered[:, 1:]) & ~np.isnan(ordered[:, :-1])
    n_left = np.arange(1, n_rows)
    squares = sum(np.square(one[order].cumsum(axis=1)[:, :-1]) for one in residuals)
    gains = squares * is_threshold / (n_left * (n_rows - n_left))
    return gains.sum(axis=1) / np.maximum(is_threshold.sum(axis=1), 1)
