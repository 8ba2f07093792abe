"""The loss of a finished model after each of its rounds."""

import numpy as np

from stagewise.data.parted import PartedTable, list_parts
from stagewise.data.table import Table
from stagewise.jit import Array
from stagewise.jit.sums import new_ledger, total
from stagewise.losses import BaseLoss
from stagewise.losses.rowwise import RowLoss
from stagewise.model.prediction import Predictor
from stagewise.threads import Threads, blocks
from stagewise.training.examples import Examples
from stagewise.training.parted import AnyHeldOut, in_parts

_BLOCK_SCORES, _LEAST_BLOCK_ROWS = 2**14, 1024


def loss_curve(predictor: Predictor, rows: AnyHeldOut, loss: BaseLoss, threads: Threads) -> Array:
    """Return the weighted mean loss after each round."""
    examples, table = rows.examples, rows.table
    if not isinstance(loss, RowLoss):
        assert isinstance(examples, Examples)
        whole = table.gather(np.arange(table.n_rows)) if isinstance(table, PartedTable) else table
        objective = loss.bind(examples.targets, examples.weights.values)
        stages = predictor.staged_scores(whole, examples.offsets, predictor.n_rounds)
        return np.array([objective.mean_loss(scores, threads) for scores in stages])
    parted, team = in_parts(examples), threads if isinstance(examples, Examples) else None

    def add_up(part: Table, own: Examples) -> Array:
        return _add_up(predictor, own, part, loss, team or Threads(1))

    ledgers = list_parts(table).then(add_up, parted.parts).reduce(np.add)
    return np.array([total(ledger) for ledger in ledgers]) / parted.scaled_total


def _add_up(
    predictor: Predictor, examples: Examples, table: Table, loss: RowLoss, threads: Threads
) -> Array:
    """Return a ledger of the weighted losses for each round."""
    weights, ledgers = examples.weights.values, new_ledger(threads.size, predictor.n_rounds)

    def add_block(rows: slice, worker: int) -> None:
        own, part = examples.take(rows), table.select(np.r_[rows])
        objective = loss.bind(own.targets, None if weights is None else weights[rows])
        stages = predictor.staged_scores(part, own.offsets, predictor.n_rounds)
        alone = threads.team(1)
        for number, scores in enumerate(stages):
            ledgers[worker, number] += objective.add_up(scores, objective.spare, alone)

    size = max(_BLOCK_SCORES // loss.n_outputs, _LEAST_BLOCK_ROWS)
    # An even number of equal blocks keeps two threads in balance.
    n_blocks = 2 * -(-len(examples) // (2 * size)) if len(examples) > _LEAST_BLOCK_ROWS else 1
    threads.map(add_block, blocks(len(examples), -(-len(examples) // n_blocks)))
    return ledgers.sum(axis=0)
