"""The loss of a finished model after each of its rounds."""

import numpy as np

from stagewise.data.table import Table
from stagewise.dataset import Dataset, HeldOut
from stagewise.jit import Array
from stagewise.jit.sums import new_accumulator, total
from stagewise.losses import BaseLoss
from stagewise.losses.base import RowLoss
from stagewise.model.predict.predictor import Predictor
from stagewise.threads import Threads, blocks

_BLOCK_SCORES, _LEAST_BLOCK_ROWS = 2**14, 1024


def loss_curve(predictor: Predictor, rows: HeldOut, loss: BaseLoss, threads: Threads) -> Array:
    """Return the weighted mean loss after each round."""
    dataset, table = rows.dataset, rows.table
    if not isinstance(loss, RowLoss):
        whole = table.loaded()
        objective = loss.bind(dataset.targets, dataset.weights.values)
        stages = predictor.staged_scores(whole, dataset.offsets, predictor.n_rounds)
        return np.array([objective.mean_loss(scores, threads) for scores in stages])
    usable = dataset.threads_for_partitions(threads)

    def add_up(inputs: Table, labels: Dataset) -> Array:
        return _add_up(predictor, labels, inputs, loss, usable or Threads(1))

    accumulators = table.partitions().map(add_up, dataset.partitioned().datasets).reduce(np.add)
    return np.array([total(accumulator) for accumulator in accumulators]) / dataset.scaled_total


def _add_up(
    predictor: Predictor, dataset: Dataset, table: Table, loss: RowLoss, threads: Threads
) -> Array:
    """Return an accumulator of the weighted losses for each round."""
    weights = dataset.weights.values
    accumulators = new_accumulator(threads.size, predictor.n_rounds)

    def add_block(rows: slice, worker: int) -> None:
        labels, part = dataset.take(rows), table.select(np.r_[rows])
        objective = loss.bind(labels.targets, None if weights is None else weights[rows])
        stages = predictor.staged_scores(part, labels.offsets, predictor.n_rounds)
        alone = threads.child(1)
        for number, scores in enumerate(stages):
            accumulators[worker, number] += objective.accumulate(scores, objective.scratch, alone)

    size = max(_BLOCK_SCORES // loss.n_outputs, _LEAST_BLOCK_ROWS)
    # An even number of equal blocks keeps two threads in balance.
    n_blocks = 2 * -(-len(dataset) // (2 * size)) if len(dataset) > _LEAST_BLOCK_ROWS else 1
    threads.map(add_block, blocks(len(dataset), -(-len(dataset) // n_blocks)))
    return accumulators.sum(axis=0)
