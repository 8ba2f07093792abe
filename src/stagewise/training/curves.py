"""The loss of a finished model after each of its rounds."""

import numpy as np

from stagewise.data.table import Table
from stagewise.jit import Array
from stagewise.losses import Loss
from stagewise.model.prediction import Predictor
from stagewise.threads import Threads, blocks
from stagewise.training.examples import Examples

_BLOCK_SCORES, _LEAST_BLOCK_ROWS = 2**14, 1024


def loss_curve(
    predictor: Predictor, examples: Examples, table: Table, loss: Loss, threads: Threads
) -> Array:
    """Return the weighted mean loss after each round."""

    def add_up(rows: slice, worker: int) -> list[float]:
        positions = np.arange(rows.start, rows.stop)
        own, derivatives = examples.take(positions), loss.new_derivatives(len(positions))
        targets, totals = own.targets.astype(np.float64), []
        weights = 1.0 if own.given_weights is None else own.given_weights
        for scores in predictor.staged_scores(
            table.select(positions), own.offsets, predictor.n_rounds
        ):
            threads.heed_stop()
            losses = loss.differentiate(targets, scores, 0, derivatives)
            totals.append(float((losses * weights).sum()))
        return totals

    size = max(_BLOCK_SCORES // loss.n_outputs, _LEAST_BLOCK_ROWS)
    # An even number of equal blocks, whatever the threads, keeps both balance and the sums' order.
    n_blocks = 2 * -(-len(examples) // (2 * size)) if len(examples) > _LEAST_BLOCK_ROWS else 1
    parts = blocks(len(examples), -(-len(examples) // n_blocks))
    return np.sum(threads.map(add_up, parts), axis=0) / examples.total_weight
