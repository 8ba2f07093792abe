"""Predicts batches on the GPU."""

import numpy as np

from stagewise.backends.cuda.coding import encode_table
from stagewise.backends.cuda.gpu import Gpu
from stagewise.backends.cuda.steps import STEP_WORDS, add_trees, write_forest
from stagewise.data.table import Table
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel
from stagewise.model.prediction import starting_scores
from stagewise.threads import Threads, usable_threads


class GpuScorer:
    """A model's first rounds, on the GPU."""

    def __init__(self, model: FittedModel, n_rounds: int, n_jobs: int | None) -> None:
        self._gpu = gpu = Gpu()
        self._model, self._n_jobs, forest = model, n_jobs, model.forest
        starts = forest.tree_starts[: forest.count_trees(n_rounds) + 1]
        steps = np.empty((starts[-1], STEP_WORDS), np.uint32)
        write_forest(model.predictor.trees, steps)
        values = forest.value.reshape(len(forest.left), -1)[: len(steps)]
        self._trees = gpu.put(steps), gpu.put(starts[:-1]), gpu.put(values)

    def scores(self, table: Table, offsets: Array | None) -> Array:
        """Return the raw scores, in the shape `(outputs, rows)`."""
        gpu, model = self._gpu, self._model
        with Threads(usable_threads(self._n_jobs)) as threads:
            codes = encode_table(gpu, model.predictor.coder, table, threads)
        scores = starting_scores(model.forest.intercept, table.n_rows, offsets)
        copy = gpu.put(scores)
        gpu.bind(add_trees, *self._trees, codes, copy)(gpu.count_blocks(table.n_rows))
        gpu.fetch(scores, copy)
        return scores
