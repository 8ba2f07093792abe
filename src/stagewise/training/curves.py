"""The loss of a finished model after each of its rounds."""

import numpy as np

from stagewise.data.table import Table
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.prediction import Predictor
from stagewise.threads import Threads, blocks
from stagewise.training.examples import Examples

_BLOCK_SCORES, _LEAST_BLOCK_ROWS = 2**14, 1024


def loss_curve(
    predictor: Predictor, examples: Examples, table: Table, loss: BaseLoss, threads: Threads
) -> Array:
    """Return the weighted mean loss after each round."""

    def add_up(rows: slice, team: Threads) -> list[float]:
        positions = np.arange(rows.start, rows.stop)
        own = examples.take(positions)
        objective = loss.bind(own.targets, own.weights.values)
        stages = predictor.staged_scores(table.select(positions), own.offsets, predictor.n_rounds)
        return [objective.mean_loss(scores, team) * own.total_weight for scores in stages]

    size = max(_BLOCK_SCORES // loss.n_outputs, _LEAST_BLOCK_ROWS)
    # An even number of equal blocks, whatever the threads, keeps both balance and the sums' order.
    is_cut = loss.is_rowwise and len(examples) > _LEAST_BLOCK_ROWS
    n_blocks = 2 * -(-len(examples) // (2 * size)) if is_cut else 1
    parts = blocks(len(examples), -(-len(examples) // n_blocks))
    return np.sum(threads.share(add_up, parts), axis=0) / examples.total_weight
