"""The compiled loop in which a pool of threads fits a whole tree without returning to Python.

Every thread runs `run_tasks`. Work comes from the task queue in phases, and the thread that
finishes a phase's last task calls the grower and opens the next phase:

| Phase | One task |
|---|---|
| `INIT_ROOT` | Subsamples a block of rows, and measures its gradients for quantization. |
| `PARTITION` | Moves a block's rows to the children of the grower's batch of nodes. |
| `_BUILD` | Adds part of a large node's rows to its histogram. |
| `SEARCH` | Finds a node's best split in a span of features. Then back to `PARTITION`. |
| `LEAVES` | Finds each row's leaf in a block, and sums the leaves. |
| `ADD` | Adds the leaf values to a block's scores. |

`START` and `REFITTED` only lead to `INIT_ROOT` and to `ADD`. Between trees, `TRAINING_LOSS` and
`HELD_OUT_LOSS` compute a block's losses and gradients. Where a round has one tree, `ADD` does the
work of the first while the block is in the cache. A Dask worker holds only some of the rows, so it
runs one phase at a time, and uses `REPLAY` to add a tree that it did not partition.
"""

from stagewise.backends.cpu import partition
from stagewise.backends.cpu.gradients import clear_max_abs, compute_gradients
from stagewise.backends.cpu.histogram_tasks import SharedBuffers, ThreadBuffers
from stagewise.backends.cpu.leaves import add_to_scores, apply_tree, assign_leaves, sum_leaves
from stagewise.backends.cpu.partition import RowBlocks
from stagewise.data.binned import Features
from stagewise.jit import inline, kernel, routine
from stagewise.jit.intrinsics import call_at
from stagewise.jit.sums import move_accumulator
from stagewise.jit.task_queue import PHASE, claim_task, finish_task, open_phase, reopen
from stagewise.tree.grower import GrowerState, next_batch, queue_splits, start_tree
from stagewise.tree.leaf_values import LeafBuffers, finish_tree
from stagewise.tree.nodes import TreeSpec
from stagewise.tree.quantization import Quantizer, choose_scales, read_scales
from stagewise.tree.splitting import SplitRules, scale_rules

START, REFITTED, INIT_ROOT, PARTITION, _BUILD, SEARCH, LEAVES, ADD, REPLAY = range(9)
TRAINING_LOSS, HELD_OUT_LOSS = 9, 10
JOIN = -1
_MAX_PART_ROWS = 2**16
_ROWS_BEFORE_PAUSE = 2**21


@kernel
def run_tasks(
    first_phase: int,
    training: RowBlocks,
    held_out: RowBlocks,
    quantizer: Quantizer,
    grower: GrowerState,
    rules: SplitRules,
    features: Features,
    leaf_buffers: LeafBuffers,
    shared: SharedBuffers,
    local: ThreadBuffers,
) -> bool:
    """Open `first_phase`, or `JOIN` the open one, and run tasks until the queue closes.

    Worker 0 returns True now and then, so that Python can look for Ctrl-C. It must `JOIN` again.
    """
    n_blocks, n_held_out = len(training.starts) - 1, len(held_out.starts) - 1
    local.n_handled[0] = 0
    if first_phase != JOIN:
        n_tasks = n_held_out if first_phase == HELD_OUT_LOSS else 1
        n_tasks = n_blocks if first_phase == TRAINING_LOSS else n_tasks
        reopen(shared.task_queue, first_phase, n_tasks)
    while local.n_handled[0] < _ROWS_BEFORE_PAUSE or local.worker:
        task = claim_task(shared.task_queue, local.worker)
        if task < 0:
            return False
        phase, n_nodes = shared.task_queue[PHASE], grower.counters[0].nodes
        spec = TreeSpec(shared.spec[0], shared.spec[1], shared.spec[2], shared.spec[3])
        if phase == INIT_ROOT:
            partition.init_root(training, quantizer, spec, task, local.row_buffer)
        elif phase == PARTITION:
            for index in range(grower.counters[0].batch):
                node = grower.batch[index]
                partition.partition_node(training, grower.tree, node, task, local.row_buffer)
        elif phase in (_BUILD, SEARCH):
            # fmt: off
            call_at(
                shared.schedule[0].histogram_kernel, phase == SEARCH, task,
                training, quantizer, grower, rules, features, leaf_buffers, shared, local,
            )
            # fmt: on
        elif phase == LEAVES:
            assign_leaves(training, grower.tree, n_nodes, task, local.row_buffer)
            scales, sums = read_scales(quantizer, True)[0], leaf_buffers.sums
            sum_leaves(training, scales, spec.output, n_nodes, task, local.leaf_sums, sums)
            local.n_handled[0] += training.starts[1] * len(leaf_buffers.values)
        elif phase in (ADD, REPLAY):
            blocks, block = (training, task) if task < n_blocks else (held_out, task - n_blocks)
            if task >= n_blocks or phase == REPLAY:
                apply_tree(blocks, grower.tree, n_nodes, block, local.row_buffer)
            leaf_ids, values = blocks.partition.order, leaf_buffers.values
            add_to_scores(blocks.starts, leaf_ids, blocks.scores, spec.output, values, block)
            if task < n_blocks and shared.schedule[0].with_gradients:
                local.n_handled[0] += _sum_losses(training, task, shared, local)
        elif phase in (TRAINING_LOSS, HELD_OUT_LOSS):
            blocks = training if phase == TRAINING_LOSS else held_out
            local.n_handled[0] += _sum_losses(blocks, task, shared, local)
        if not finish_task(shared.task_queue):
            continue
        split_scales = read_scales(quantizer, False)[0]
        scaled_rules = scale_rules(rules, split_scales, leaf_buffers.units[spec.output])
        if phase == SEARCH and shared.level_kernel:
            pool, buffer = shared.histograms, local.histogram
            call_at(shared.level_kernel, grower, pool, scaled_rules, features, buffer)
        # That was the phase's last task, so this thread opens the next phase.
        if phase in (TRAINING_LOSS, HELD_OUT_LOSS):
            open_phase(shared.task_queue, phase, 0)
        elif shared.schedule[0].only_phase:
            _advance_only_phase(training, grower, features, shared, n_held_out)
        elif phase == START:
            open_phase(shared.task_queue, INIT_ROOT, n_blocks)
        elif phase in (LEAVES, REFITTED, ADD):
            if phase == LEAVES:
                scales = read_scales(quantizer, True)[0]
                finish_tree(grower.tree, n_nodes, spec.output, leaf_buffers, split_scales, scales)
            if phase != ADD and shared.schedule[0].with_gradients:
                clear_max_abs(training.gradients)
            closes = phase == ADD or (phase == LEAVES and leaf_buffers.needs_refit)
            open_phase(shared.task_queue, ADD, 0 if closes else n_blocks + n_held_out)
        else:
            if phase == INIT_ROOT:
                n_rows = choose_scales(quantizer, spec.gradient_index, spec.output)
                start_tree(grower, n_rows, spec.column_key, len(features.columns), rules)
            _advance_growth(grower, scaled_rules, features, shared, n_blocks)
    return True


@routine
def _sum_losses(blocks: RowBlocks, block: int, shared: SharedBuffers, local: ThreadBuffers) -> int:
    """Compute the gradients of one `block`, and add up its losses. Return the cost, in rows."""
    rows, losses = (blocks.starts[block], blocks.starts[block + 1]), local.accumulator
    compute_gradients(
        blocks.gradients, blocks.scores, rows, local.worker, losses, local.loss_buffer
    )
    move_accumulator(losses, shared.accumulator)
    return (rows[1] - rows[0]) * len(blocks.scores)


@routine
def _advance_growth(
    grower: GrowerState, rules: SplitRules, features: Features, shared: SharedBuffers, n_blocks: int
) -> None:
    """Open the next phase of growth, or `LEAVES` if the tree is grown."""
    phase, counters = shared.task_queue[PHASE], grower.counters[0]
    if phase == SEARCH:
        queue_splits(grower, shared.schedule[0].n_spans, rules, features)
        next_batch(grower, len(features.columns), rules.min_samples_split)
    if phase == SEARCH or not counters.requests:
        open_phase(shared.task_queue, PARTITION if counters.requests else LEAVES, n_blocks)
    else:
        _open_requests(grower, features, shared, phase == _BUILD)


@routine
def _advance_only_phase(
    training: RowBlocks,
    grower: GrowerState,
    features: Features,
    shared: SharedBuffers,
    n_held_out: int,
) -> None:
    """Open the one phase that Python asked for, or end it. `PARTITION` also builds histograms."""
    phase, wanted = shared.task_queue[PHASE], shared.schedule[0].only_phase
    if phase == PARTITION:
        for request in range(grower.counters[0].requests):
            node = grower.requests[2 * request]
            grower.tree.nodes[node].count = partition.count_rows(training.partition, node)
        _open_requests(grower, features, shared, False)
    elif phase == START and wanted == SEARCH:
        _open_requests(grower, features, shared, True)
    else:
        n_blocks = len(training.starts) - 1 + (n_held_out if wanted >= ADD else 0)
        open_phase(shared.task_queue, wanted, n_blocks if phase == START else 0)


@routine
def _open_requests(
    grower: GrowerState, features: Features, shared: SharedBuffers, are_built: bool
) -> None:
    """Open `_BUILD` if a requested node is large and not yet built, or else `SEARCH`."""
    n_requests, max_rows, total_rows = grower.counters[0].requests, 0, 0
    for request in range(n_requests):
        count = grower.tree.nodes[grower.requests[2 * request]].count
        max_rows, total_rows = max(max_rows, count), total_rows + count
    n_groups, n_threads = len(features.group_starts) - 1, shared.n_threads
    if not are_built and max_rows >= grower.pool.min_rows_to_share:
        most_parts = total_rows // shared.layout.min_part_rows
        # A part is at most half a thread's share, unless every thread has one of each node.
        n_parts = min(n_threads, 1 + 2 * n_threads * max_rows // max(1, total_rows))
        n_parts *= -(-max_rows // (n_parts * _MAX_PART_ROWS))
        n_parts = max(1, min(n_parts, max_rows // shared.layout.min_part_rows))
        n_tasks = _schedule(shared, n_requests, n_groups, most_parts, n_parts)
        open_phase(shared.task_queue, _BUILD, n_tasks)
    else:
        n_tasks = _schedule(shared, n_requests, n_groups, n_requests // 8, 1)
        open_phase(shared.task_queue, SEARCH, n_tasks)


@inline
def _schedule(
    shared: SharedBuffers, n_requests: int, n_groups: int, tasks_per_span: int, n_parts: int
) -> int:
    """Cut the feature groups into spans, reset the merge locks, and count the phase's tasks."""
    schedule, (shortest, longest) = shared.schedule[0], shared.layout.spans
    # A long span reads each row once. Short ones make more tasks, where there would be too few.
    n_long_tasks = tasks_per_span * -(-n_groups // longest)
    has_plenty = shared.n_threads == 1 or n_long_tasks >= shared.n_threads
    schedule.span_groups = longest if has_plenty else shortest
    schedule.n_spans, schedule.n_parts = -(-n_groups // schedule.span_groups), n_parts
    for request in range(n_requests if n_parts > 1 else 0):
        for span in range(schedule.n_spans):
            for section in range(shared.merge_locks.shape[2]):
                shared.merge_locks[request, span, section, 0] = 0
    return schedule.n_spans * n_parts * n_requests
