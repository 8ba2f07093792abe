"""The engine for rows in this process."""

import math
from typing import Any

from stagewise.backends.cpu.backend import ScoredRows, TrainingRows
from stagewise.backends.cpu.histograms import CHUNK_ROWS
from stagewise.backends.records import Order
from stagewise.data.binned import BinnedRows, bin_rows
from stagewise.data.parted import AnyTable
from stagewise.jit import Array
from stagewise.jit.sums import total
from stagewise.losses import BaseLoss, Sample
from stagewise.threads import Threads
from stagewise.training.crew import POOL_BYTES, Crew, Layout, count_members, describe_layout
from stagewise.training.engine import Assignment, Engine
from stagewise.training.examples import Examples
from stagewise.training.finishing import FinishedTree, copy_finished
from stagewise.training.room import Keeping, new_growth
from stagewise.training.team import START, VALUED

_ROWS_PER_BIN_TO_KEEP = 2.5
_BATCH_BYTES_A_THREAD = 2**18


class LocalEngine(Engine):
    """Fits one tree after another in the same memory, each in one compiled call a thread."""

    def __init__(self, assignment: Assignment, threads: Threads) -> None:
        settings, features, loss = assignment.settings, assignment.features, assignment.loss
        (examples, table), others = assignment.rows, assignment.held_out_rows

        def hold(examples: Examples, table: AnyTable, loss: BaseLoss, *fitting: Any) -> ScoredRows:
            binned = bin_rows(table, assignment.bins, features, threads)
            scores = assignment.first_scores(examples, table, threads)
            sample = Sample(examples.targets, scores, examples.weights.values)
            return ScoredRows(binned, sample, loss, threads, assignment.most_nodes, *fitting)

        fitting = 1 + (settings.subsample < 1), assignment.shares_trees
        self._scored = scored = hold(examples, table, assignment.training_loss, *fitting)
        rows = TrainingRows(scored, examples.weights, settings.subsample, assignment.least_squares)
        self._held_out = held_out = others and hold(*others, loss)
        self._valuer = assignment.valuer(rows.fit_leaves, rows.search_step)
        binned = rows.shards.binned
        layout = describe_layout(features, binned)
        keeping = _choose_keeping(binned, layout, count_members(binned, threads))
        growth = new_growth(assignment, keeping, layout.most_spans)
        self._crew = Crew(assignment, rows, held_out, growth, layout, threads)
        self._n_nodes = growth.counters["nodes"]

    def differentiate(self, mixture: Array | None) -> float:
        rows = self._scored
        rows.prepare(mixture)
        return self._mean_loss(rows) if rows.scoring.address else rows.differentiate()

    def fit_tree(self, order: Order) -> FinishedTree:
        self._crew.run(order, START)
        size, finishing = self._n_nodes[0], self._crew.finishing
        if self._valuer is not None:
            self._valuer.revalue(order.output, finishing.nodes[:size], finishing.values[0, :size])
            self._crew.run(order, VALUED)
        return copy_finished(finishing, size)

    def held_out_loss(self) -> float:
        rows = self._held_out
        assert rows is not None
        return self._mean_loss(rows) if rows.scoring.address else rows.mean_loss()

    def held_out_scores(self) -> Array:
        assert self._held_out is not None
        return self._held_out.shards.scores

    def close(self) -> None:
        self._crew.dismiss()

    def _mean_loss(self, rows: ScoredRows) -> float:
        return total(self._crew.add_up(rows)) / rows.objective.total_weight


def _choose_keeping(binned: BinnedRows, layout: Layout, n_threads: int) -> Keeping:
    batch_bytes = max(_BATCH_BYTES_A_THREAD * max(2, n_threads), binned.n_rows // 2)
    if binned.width:
        rows_to_keep = math.ceil(layout.most_bins * _ROWS_PER_BIN_TO_KEEP)
        rows_to_share = max(CHUNK_ROWS + 1, rows_to_keep)
    else:  # A sparse row adds so little that a node is seldom worth a pass over cold memory.
        rows_to_keep = layout.part_rows // 2
        rows_to_share = 2 * layout.part_rows * layout.most_spans
    return Keeping(
        rows_to_keep=rows_to_keep,
        rows_to_share=rows_to_share,
        slots_per_batch=batch_bytes // (8 * layout.histogram_size),
        most_slots=POOL_BYTES // (8 * layout.histogram_size),
    )
