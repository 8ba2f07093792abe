"""The compiled loop in which a team of threads fits one tree to local rows, and adds it to them.

The rows are planted in the root. Each batch of nodes then passes through three phases: partition
its rows, sum the large children in parts, and search the children for their own splits. Last, the
leaves are summed, and their values are added to the scores.

A team that holds only some of the rows is instead asked for one phase at a time. Either kind also
scores its rows between trees.
"""

from stagewise.backends.cpu import row_blocks
from stagewise.backends.cpu.gradients import score_rows
from stagewise.backends.cpu.histogram_tasks import Scratch, Team, search_span, sum_part
from stagewise.backends.cpu.partition import Partition, count_rows, split_shard
from stagewise.backends.cpu.row_blocks import RowBlocks
from stagewise.data.binned import Features
from stagewise.jit import inline, kernel, routine
from stagewise.jit.sums import move_ledger
from stagewise.jit.task_queue import PHASE, claim_task, finish_task, open_phase, reopen
from stagewise.tree.grower import GrowerState, next_batch, plant_root, queue_splits
from stagewise.tree.leaf_values import LeafBuffers, finish_tree
from stagewise.tree.nodes import TreeSpec
from stagewise.tree.quantization import Quantizer, choose_scales, read_scales
from stagewise.tree.splitting import SplitRules, scale_rules

START, VALUED, INIT_ROOT, PARTITION, _SUM, SEARCH, LEAVES, ADD, REPLAY, SCORE, JUDGE = range(11)
JOIN = -1
_MOST_PART_ROWS = 2**16
_ROWS_BEFORE_PAUSE = 2**21


@kernel
def work(
    first_phase: int,
    local: RowBlocks,
    held_out: RowBlocks,
    quantizer: Quantizer,
    grower: GrowerState,
    rules: SplitRules,
    features: Features,
    leaf_buffers: LeafBuffers,
    team: Team,
    scratch: Scratch,
) -> bool:
    """Open a phase or `JOIN` one, and run tasks. Return True to let Python look for Ctrl-C."""
    handled, n_shards, n_held = 0, len(local.starts) - 1, len(held_out.starts) - 1
    if first_phase != JOIN:
        n_tasks = n_shards if first_phase == SCORE else n_held if first_phase == JUDGE else 1
        reopen(team.board, first_phase, n_tasks)
    while handled < _ROWS_BEFORE_PAUSE or scratch.worker:
        task = claim_task(team.board, scratch.worker)
        if task < 0:
            return False
        phase, size = team.board[PHASE], grower.counters[0].nodes
        order = TreeSpec(team.order[0], team.order[1], team.order[2], team.order[3])
        rows = row_blocks.rounded_rows(local, quantizer, order.gradient_index)
        scaled = scale_rules(rules, rows.derivatives.scales)
        if phase == INIT_ROOT:
            row_blocks.init_root(
                local, quantizer, order.gradient_index, order.row_key, task, scratch.spare
            )
        elif phase == PARTITION:
            for place in range(grower.counters[0].batch):
                node = grower.batch[place]
                split_shard(rows.binned, rows.partition, grower.tree, node, task, scratch.spare)
        elif phase == _SUM:
            handled += sum_part(rows, grower, features.group_starts, team, scratch, task)
        elif phase == SEARCH:
            handled += search_span(rows, grower, scaled, features, team, scratch, task)
        elif phase == LEAVES:
            row_blocks.label(local, grower.tree, size, task, scratch.spare)
            row_blocks.sum_shard(
                local, quantizer, order.output, size, task, scratch.tally, leaf_buffers.sums
            )
            handled += local.starts[1] * len(leaf_buffers.values)
        elif phase in (ADD, REPLAY):
            own, block = (local, task) if task < n_shards else (held_out, task - n_shards)
            if task >= n_shards or phase == REPLAY:
                row_blocks.follow(own, grower.tree, size, block, scratch.spare)
            labels = own.partition.order
            row_blocks.add_tree(
                own.starts, labels, own.scores, order.output, leaf_buffers.values, block
            )
        elif phase in (SCORE, JUDGE):
            own = local if phase == SCORE else held_out
            span = own.starts[task], own.starts[task + 1]
            score_rows(
                own.scoring, own.scores, span, scratch.worker, scratch.accumulator, scratch.room
            )
            move_ledger(scratch.accumulator, team.accumulator)
            handled += own.starts[1] * len(own.scores)
        if not finish_task(team.board):
            continue
        if phase in (SCORE, JUDGE):
            open_phase(team.board, phase, 0)
        elif team.plan[0].asked:
            _obey(local.partition, grower, features, team, n_held)
        elif phase == START:
            open_phase(team.board, INIT_ROOT, n_shards)
        elif phase in (LEAVES, VALUED, ADD):
            if phase == LEAVES:
                scales = rows.derivatives.scales, read_scales(quantizer, True)[0]
                finish_tree(grower.tree, size, leaf_buffers, *scales)
            waits = phase == ADD or (phase == LEAVES and leaf_buffers.awaits_values)
            open_phase(team.board, ADD, 0 if waits else n_shards + n_held)
        else:
            if phase == INIT_ROOT:
                count = choose_scales(quantizer, order.gradient_index, order.output)
                plant_root(grower, count, order.column_key, len(features.columns), rules)
            _advance(grower, scaled, features, team, n_shards)
    return True


@routine
def _advance(
    grower: GrowerState, rules: SplitRules, features: Features, team: Team, n_shards: int
) -> None:
    """Open the next phase of growth, or the leaves' if the tree is grown."""
    phase, counters = team.board[PHASE], grower.counters[0]
    if phase == SEARCH:
        queue_splits(grower, team.plan[0].n_spans, rules, features)
        next_batch(grower, len(features.columns), rules.rows_to_split)
    if phase == SEARCH or not counters.requests:
        open_phase(team.board, PARTITION if counters.requests else LEAVES, n_shards)
    else:
        _open_jobs(grower, features, team, phase == _SUM)


@routine
def _obey(
    partition: Partition, grower: GrowerState, features: Features, team: Team, n_held: int
) -> None:
    """Open the phase that was asked for, or end it. A partition goes on to sum the jobs' nodes."""
    phase, asked = team.board[PHASE], team.plan[0].asked
    if phase == PARTITION:
        for job in range(grower.counters[0].requests):
            node = grower.requests[2 * job]
            grower.tree.nodes[node].count = count_rows(partition, node)
        _open_jobs(grower, features, team, False)
    elif phase == START and asked == SEARCH:
        _open_jobs(grower, features, team, True)
    else:
        n_shards = len(partition.bounds) + (n_held if asked >= ADD else 0)
        open_phase(team.board, asked, n_shards if phase == START else 0)


@routine
def _open_jobs(grower: GrowerState, features: Features, team: Team, are_summed: bool) -> None:
    """Open the phase that sums the jobs' large nodes, or else their search."""
    counters, most_rows, total_rows = grower.counters[0], 0, 0
    for job in range(counters.requests):
        count = grower.tree.nodes[grower.requests[2 * job]].count
        most_rows, total_rows = max(most_rows, count), total_rows + count
    n_groups = len(features.group_starts) - 1
    if not are_summed and most_rows >= grower.limits.min_rows_to_share:
        # A part is at most half a thread's share, unless every thread has one of each node.
        n_parts = min(team.size, 1 + 2 * team.size * most_rows // max(1, total_rows))
        n_parts *= -(-most_rows // (n_parts * _MOST_PART_ROWS))
        n_parts = max(1, min(n_parts, most_rows // team.part_rows))
        n_tasks = _plan(team, counters.requests, n_groups, total_rows // team.part_rows, n_parts)
        open_phase(team.board, _SUM, n_tasks)
    else:
        n_tasks = _plan(team, counters.requests, n_groups, counters.requests // 8, 1)
        open_phase(team.board, SEARCH, n_tasks)


@inline
def _plan(team: Team, n_jobs: int, n_groups: int, pieces: int, n_parts: int) -> int:
    """Cut the features into spans, given how many `pieces` the rows offer. Count the tasks."""
    plan = team.plan[0]
    # A long span reads each row once. Short ones share the work out where it is scarce.
    plenty = team.size == 1 or pieces * -(-n_groups // team.spans[1]) >= team.size
    plan.span = team.spans[1] if plenty else team.spans[0]
    plan.n_spans, plan.n_parts = -(-n_groups // plan.span), n_parts
    for job in range(n_jobs if n_parts > 1 else 0):
        for span in range(plan.n_spans):
            for stretch in range(team.turns.shape[2]):
                team.turns[job, span, stretch, 0] = 0
    return plan.n_spans * n_parts * n_jobs
