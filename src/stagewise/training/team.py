"""The compiled loop in which a team of threads grows one tree on local rows.

Each batch of nodes passes through three phases: partition its rows, sum the large children in
parts, and search the children for their own splits.
"""

from stagewise.backends.cpu.histograms import Rows
from stagewise.backends.cpu.partition import split_shard
from stagewise.data.binned import Features
from stagewise.jit import inline, kernel, routine
from stagewise.jit.tickets import PHASE, claim_task, finish_task, open_phase
from stagewise.training.growth import Growth, add_job, next_batch, queue_splits
from stagewise.training.splits import SplitRules
from stagewise.training.tasks import Scratch, Team, search_span, sum_part

START, _PARTITION, _SUM, _SEARCH = range(4)
_MOST_PART_ROWS = 2**16
_ROWS_BEFORE_PAUSE = 2**21


@kernel
def work(
    rows: Rows, growth: Growth, rules: SplitRules, features: Features, team: Team, scratch: Scratch
) -> bool:
    """Run tasks. Return False when the tree is done, or True to let Python look for Ctrl-C."""
    handled = 0
    while handled < _ROWS_BEFORE_PAUSE:
        task = claim_task(team.board, scratch.worker)
        if task < 0:
            return False
        phase = team.board[PHASE]
        if phase == _PARTITION:
            for place in range(growth.counters[0].batch):
                node = growth.batch[place]
                split_shard(rows.binned, rows.partition, growth.tree, node, task, scratch.spare)
        elif phase == _SUM:
            handled += sum_part(rows, growth, features.group_starts, team, scratch, task)
        elif phase == _SEARCH:
            handled += search_span(rows, growth, rules, features, team, scratch, task)
        if finish_task(team.board):
            _advance(growth, rules, features, team, rows.partition.bounds.shape[1])
    return True


@routine
def _advance(
    growth: Growth, rules: SplitRules, features: Features, team: Team, shards: int
) -> None:
    """Open the phase that follows the one just finished."""
    phase, counters = team.board[PHASE], growth.counters[0]
    if phase == _SEARCH:
        queue_splits(growth, team.plan[0].n_spans, rules, features)
        next_batch(growth, len(features.columns), rules.rows_to_split)
        open_phase(team.board, _PARTITION, shards if counters.batch else 0)
        return
    if phase == START:
        add_job(growth, 0, -1, len(features.columns))
    most_rows = total_rows = 0
    for job in range(counters.jobs):
        count = growth.tree.nodes[growth.jobs[2 * job]].count
        most_rows, total_rows = max(most_rows, count), total_rows + count
    n_groups = len(features.group_starts) - 1
    if phase != _SUM and most_rows >= growth.limits.rows_to_share:
        n_parts = team.size * -(-most_rows // (team.size * _MOST_PART_ROWS))
        n_tasks = _plan(team, counters.jobs, n_groups, total_rows // team.part_rows, n_parts)
        open_phase(team.board, _SUM, n_tasks)
    else:
        n_tasks = _plan(team, counters.jobs, n_groups, counters.jobs // 8, 1)
        open_phase(team.board, _SEARCH, n_tasks)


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
            team.turns[job, span] = 0
    return plan.n_spans * n_parts * n_jobs
