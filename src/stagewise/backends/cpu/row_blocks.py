"""The rows of a fit in shards, and what happens to each shard before and after a tree grows."""

from typing import NamedTuple

from stagewise.backends.cpu import leaves
from stagewise.backends.cpu.gradients import Scoring
from stagewise.backends.cpu.histogram import Rows
from stagewise.backends.cpu.partition import Partition, plant_shard, split_shard
from stagewise.data.binned import BinnedRows
from stagewise.jit import Array, inline, routine
from stagewise.jit.intrinsics import atomic_add
from stagewise.jit.task_queue import end_turn, take_turn
from stagewise.tree.nodes import GrowingTree, LeafSums
from stagewise.tree.quantization import (
    SAMPLED,
    Derivatives,
    Quantizer,
    read_scales,
    take_census,
)


class RowBlocks(NamedTuple):
    """Rows, as far as trees are applied to them."""

    binned: BinnedRows
    partition: Partition
    starts: Array
    """Each shard's first row, and then the number of rows."""
    origins: Array
    """The position of each shard's first row among all the examples, of which these may be some."""
    scores: Array
    scoring: Scoring
    subsample: float


@inline
def rounded_rows(blocks: RowBlocks, quantizer: Quantizer, gradient_index: int) -> Rows:
    """Return the rows with the derivatives that the present tree is split by."""
    (scales, shift), scoring = read_scales(quantizer, False), blocks.scoring
    own = Derivatives(
        scoring.derivatives[gradient_index], scoring.paired, scoring.weights, scales, shift
    )
    return Rows(blocks.binned, blocks.partition, own)


@inline
def init_root(
    blocks: RowBlocks, quantizer: Quantizer, gradient_index: int, key: int, block: int, spare: Array
) -> None:
    """Sample a shard's rows into the root, and add them to the census."""
    start, stop, scoring = blocks.starts[block], blocks.starts[block + 1], blocks.scoring
    draw = blocks.subsample, key, blocks.origins[block]
    count = plant_shard(blocks.partition, block, start, stop, draw, spare)
    atomic_add(quantizer.totals, SAMPLED, count)
    values = scoring.derivatives[gradient_index, start << scoring.paired : stop << scoring.paired]
    take_census(quantizer, gradient_index, values, scoring.paired, scoring.weights[start:stop])


@routine
def label(blocks: RowBlocks, tree: GrowingTree, size: int, block: int, spare: Array) -> None:
    """Replace the order of a shard's partitioned rows by each row's leaf."""
    start, stop = blocks.starts[block], blocks.starts[block + 1]
    leaves.label_rows(blocks.binned, blocks.partition, tree, size, block, start, stop, spare)


@inline
def follow(blocks: RowBlocks, tree: GrowingTree, size: int, block: int, spare: Array) -> None:
    """Label a shard's rows with their leaves in a tree that was grown on other rows."""
    start, stop = blocks.starts[block], blocks.starts[block + 1]
    plant_shard(blocks.partition, block, start, stop, (1.0, 0, 0), spare)
    for node in range(size):
        if tree.nodes[node].left and tree.nodes[tree.nodes[node].left].has_rows:
            split_shard(blocks.binned, blocks.partition, tree, node, block, spare)
    label(blocks, tree, size, block, spare)


@inline
def sum_shard(
    blocks: RowBlocks,
    quantizer: Quantizer,
    first: int,
    size: int,
    block: int,
    tally: leaves.Tally,
    into: LeafSums,
) -> None:
    """Add a labelled shard's rows to their leaves' sums, for the outputs from `first` on."""
    start, stop, scoring = blocks.starts[block], blocks.starts[block + 1], blocks.scoring
    labels, scales = blocks.partition.order, read_scales(quantizer, True)[0]
    leaves.weigh_leaves(scoring.weights[start:stop], labels[start:stop], tally)
    for place in range(len(into.derivatives)):
        values = scoring.derivatives[first + place]
        own = Derivatives(values, scoring.paired, scoring.weights, scales, 0)
        leaves.sum_leaves(own, labels, start, stop, size, tally)
        take_turn(into.lock, 0)
        leaves.move_sums(tally, size, into.derivatives[place])
        leaves.move_weights(tally, into.weights[:size])
        end_turn(into.lock, 0)


@routine
def add_tree(
    starts: Array, labels: Array, scores: Array, first: int, values: Array, block: int
) -> None:
    """Add its leaf's values to each score of a labelled shard, for the outputs from `first` on."""
    rows = slice(starts[block], starts[block + 1])
    for place in range(len(values)):
        leaves.add_leaves(labels[rows], values[place], scores[first + place, rows])
