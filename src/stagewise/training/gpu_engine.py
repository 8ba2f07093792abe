"""The engine for rows on a GPU. The host keeps only the tree, and decides which nodes to split."""

import numpy as np
from scipy import sparse

from stagewise.backends.cuda import leaves, routing
from stagewise.backends.cuda.arguments import DeviceArray, shared
from stagewise.backends.cuda.batch import MOST_JOBS, Batch, batch_type
from stagewise.backends.cuda.blocks import THREADS
from stagewise.backends.cuda.coding import NOT_DENSE, copy_by_row, encode_table
from stagewise.backends.cuda.derivatives import Differentiator
from stagewise.backends.cuda.gpu import Gpu, Launch
from stagewise.backends.cuda.histograms import (
    MOST_BINS,
    PLANES,
    SUMMING_THREADS,
    choose_width,
    sum_jobs,
)
from stagewise.backends.cuda.steps import STEP_WORDS, add_trees, mark_job, write_step, write_tree
from stagewise.backends.records import SPLIT, Order
from stagewise.data.binned import new_coder
from stagewise.data.on_gpu import GpuArray
from stagewise.data.parted import AnyTable
from stagewise.data.source import Source
from stagewise.jit import Array, kernel, specialise
from stagewise.losses import BaseLoss, Sample
from stagewise.losses.rowwise import RowLoss
from stagewise.params.settings import Settings
from stagewise.threads import Threads
from stagewise.training.engine import Assignment
from stagewise.training.examples import Examples
from stagewise.training.gpu_search import Bench, search_jobs
from stagewise.training.growth import Growth
from stagewise.training.room import histogram_size
from stagewise.training.stepping import SteppedEngine, require_steppable

_POOL_BYTES = 2**30


def require_device(source: Source, loss: BaseLoss, loss_name: str, settings: Settings) -> None:
    """Refuse a fit that its device cannot do, before any work."""
    if settings.device != "cuda":
        if isinstance(source.matrix, GpuArray):
            raise ValueError('X is on a GPU. Set device="cuda", or copy it to the host.')
        return
    require_steppable(loss, loss_name, settings, 'with device="cuda"')
    if not (isinstance(loss, RowLoss) and loss.formula):
        raise ValueError(f'device="cuda" cannot run a custom loss, such as {loss_name}.')
    if settings.max_bins is None or settings.max_bins >= MOST_BINS:
        raise ValueError(
            f'device="cuda" needs max_bins of at most {MOST_BINS - 1}, but it comes to '
            f"{settings.max_bins} with method={settings.method!r}. Set it."
        )
    if sparse.issparse(source.matrix):
        raise ValueError(NOT_DENSE)
    Gpu()


class GpuEngine(SteppedEngine):
    """Answers each request with a few launches, whose arguments are set once for the whole fit."""

    def __init__(self, assignment: Assignment, threads: Threads) -> None:
        features = assignment.features
        self._n_groups = len(features.group_starts) - 1
        super().__init__(assignment, self._n_groups, _POOL_BYTES)
        self._gpu = gpu = Gpu()
        coder = new_coder(assignment.bins, features)

        def hold(
            examples: Examples, table: AnyTable, loss: BaseLoss, mixes: bool
        ) -> tuple[DeviceArray, Differentiator]:
            assert isinstance(loss, RowLoss)
            scores = assignment.first_scores(examples, table, threads)
            sample = Sample(examples.targets, scores, examples.weights.values)
            return encode_table(gpu, coder, table, threads), Differentiator(
                gpu, loss, sample, mixes
            )

        loss, mixes = assignment.training_loss, assignment.shares_trees
        codes, self._training = hold(*assignment.rows, loss, mixes)
        self._record = np.zeros(1, batch_type(self.growth.usable.shape[1]))
        self._batch = Batch(*(self._record[name][0] for name in Batch._fields))
        self._sent = gpu.put(self._record)
        batch = Batch(*map(self._sent.field, Batch._fields))
        self._write = specialise(_write_batch, self.growth, self._batch)
        self._width = choose_width(len(features.columns), gpu.shared_bytes)
        self._rows = self._lay_out(assignment, codes, batch)
        self._bind_growing(assignment, batch)
        self._bind_finishing(batch)
        held_out = assignment.held_out_rows
        self._held_out = held_out and hold(*held_out, assignment.loss, False)

    def _lay_out(self, assignment: Assignment, codes: DeviceArray, batch: Batch) -> routing.Rows:
        gpu, own, width, (n_features, n_rows) = self._gpu, self._training, self._width, codes.shape
        by_row = gpu.empty(np.int64, -(-n_features // width), n_rows, max(2, width // 8))
        gpu.bind(copy_by_row, codes, by_row, width)(gpu.count_blocks(n_rows))
        state = {"largest": own.largest, "census": gpu.empty(np.int64, 4), "chosen": batch.chosen}
        return routing.Rows(
            codes=codes,
            by_row=by_row,
            labels=gpu.empty(np.uint16 if assignment.most_nodes < 2**15 else np.uint32, n_rows),
            steps=gpu.empty(np.uint32, assignment.most_nodes, STEP_WORDS),
            listed=gpu.empty(np.uint32, n_rows),
            n_listed=gpu.empty(np.int32, MOST_JOBS),
            values=own.values,
            paired=own.paired,
            weights=own.weights,
            subsample=assignment.settings.subsample,
            rounding=self.rounding._replace(**state),
        )

    def _bind_growing(self, assignment: Assignment, batch: Batch) -> None:
        gpu, rows, growth = self._gpu, self._rows, self.growth
        features, n_rows = gpu.put_each(assignment.features), len(rows.labels)
        self._slot_size = histogram_size(assignment.features)
        histograms = gpu.empty(np.float64, len(growth.free_slots), self._slot_size)
        self._candidates = gpu.empty(SPLIT, *growth.candidates.shape)
        self._root = batch.searched
        self._row_blocks = gpu.count_blocks(n_rows)
        self._tile_blocks = gpu.count_blocks(n_rows * THREADS // routing.TILE_ROWS)
        self._plant = gpu.bind(routing.plant, rows, batch, shared(np.int64, THREADS))
        self._open = gpu.bind(routing.open_batch, rows, batch, histograms)
        room = shared(np.int32, MOST_JOBS), shared(np.int32, routing.TILE_ROWS)
        self._route = gpu.bind(routing.route, rows, batch, *room)
        cells = shared(np.int32, PLANES, MOST_BINS, self._width)
        summing = rows, batch, features.group_starts, histograms, cells
        self._sum = gpu.bind(sum_jobs, *summing, threads=SUMMING_THREADS)
        searching = batch, rows.rounding, assignment.rules, features, histograms, self._candidates
        self._search = gpu.bind(search_jobs, *searching, Bench())

    def _bind_finishing(self, batch: Batch) -> None:
        gpu, rows, (width, most_nodes) = self._gpu, self._rows, self.finishing.values.shape
        self._steps = np.zeros((most_nodes, STEP_WORDS), np.uint32)
        self._sums = gpu.empty(np.int64, most_nodes, 2 * width + 1)
        self._values = gpu.empty(np.float64, most_nodes, width)
        cells = shared(np.int32, 2 * leaves.SHARED_SUMS)
        self._sum_leaves = gpu.bind(leaves.sum_leaves, rows, batch, self._sums, cells)
        adding = rows.labels, batch, self._values, self._training.scores
        self._add_leaves = gpu.bind(leaves.add_leaves, *adding)
        self._roots = gpu.put(np.zeros(1, np.int64))
        self._followers: dict[int, Launch] = {}

    def differentiate(self, mixture: Array | None) -> float:
        loss, self.rounding.largest[:] = self._training.differentiate(mixture)
        return loss

    def plant(self, order: Order) -> None:
        self._batch.head[0] = order.source, order.output, order.row_key, 0, 0
        self._gpu.send(self._sent, self._batch.head)
        self._gpu.clear(self._rows.rounding.census)
        self._plant(self._row_blocks)
        self._gpu.fetch(self.rounding.census, self._rows.rounding.census)

    def search(self, order: Order) -> None:
        gpu, growth, usable = self._gpu, self.growth, self._batch.usable
        n_searches, self._batch.chosen[:] = self._write(growth, self._batch), self.rounding.chosen
        gpu.send(self._sent, self._record.view(np.uint8)[: -usable[n_searches:].size or None])
        self._open(gpu.count_blocks(n_searches * self._slot_size // 8))
        self._route(self._tile_blocks)
        self._sum(gpu.n_processors)
        self._search(n_searches * self._n_groups)
        gpu.fetch(growth.candidates[:n_searches], self._candidates)
        if not growth.jobs[0]:
            gpu.fetch(growth.tree.nodes[:1], self._root)

    def sum_leaves(self, order: Order, size: int) -> None:
        gpu, finishing = self._gpu, self.finishing
        self._send_tree(size)
        gpu.send(self._rows.rounding.chosen, self.rounding.chosen)
        gpu.clear(self._sums[:size])
        self._sum_leaves(self._row_blocks)
        sums = gpu.get(self._sums[:size])
        finishing.sums[0, :, : 2 * size : 2] = sums[:, :-1].reshape(size, -1, 2).swapaxes(0, 1)
        if finishing.weights.size:
            finishing.weights[0, : 2 * size : 2] = sums[:, -1]

    def add_tree(self, order: Order, size: int) -> None:
        gpu = self._gpu
        gpu.send(self._values, np.ascontiguousarray(self.finishing.values[:, :size].T))
        self._add_leaves(self._row_blocks)
        if self._held_out is None:
            return
        codes, held_out = self._held_out
        if order.output not in self._followers:
            tree = self._rows.steps, self._roots, self._values
            scores = held_out.scores[order.output : order.output + self._values.shape[1]]
            self._followers[order.output] = gpu.bind(add_trees, *tree, codes, scores)
        self._send_tree(size)  # Values that no training row had have only now been given a side.
        self._followers[order.output](gpu.count_blocks(codes.shape[1]))

    def held_out_loss(self) -> float:
        assert self._held_out is not None
        return self._held_out[1].differentiate()[0]

    def held_out_scores(self) -> Array:
        assert self._held_out is not None
        return self._gpu.get(self._held_out[1].scores)

    def _send_tree(self, size: int) -> None:
        write_tree(self.growth.tree, self._steps[:size])
        self._gpu.send(self._rows.steps, self._steps[:size])


@kernel
def _write_batch(growth: Growth, batch: Batch) -> int:
    """Describe the present batch, and count its searches."""
    head, counters, (nodes, splits) = batch.head[0], growth.counters[0], growth.tree
    head.nodes, head.jobs = max(1, counters.batch), counters.jobs
    for place in range(head.nodes):  # The root's rows are listed as those of a leaf.
        index = growth.batch[place] if counters.batch else 0
        left = nodes[index].left
        batch.nodes[place, 0], batch.nodes[place, 1] = index, left
        write_step(batch.steps[place], left, splits[index])
        for job in range(counters.jobs):
            if 0 <= growth.jobs[2 * job] - left < 2:
                mark_job(batch.steps[place], growth.jobs[2 * job] - left, job)
    for job in range(counters.jobs):
        batch.starts[job + 1] = batch.starts[job] + nodes[growth.jobs[2 * job]].count
    for search in range(2 * counters.jobs):
        batch.searched[search] = nodes[max(0, growth.jobs[search])]
        if growth.jobs[search] < 0:
            batch.searched[search].slot = -1
        for feature in range(growth.usable.shape[1]):
            batch.usable[search, feature] = growth.usable[search, feature]
    return 2 * counters.jobs
