"""Binned rows in a form that can be cut, sent and joined, to give each worker its share."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from stagewise.backends.job import Piece
from stagewise.data.bin_mapper import BinMapper
from stagewise.data.binned import BinnedColumns
from stagewise.losses import ScoredTargets


@dataclass(frozen=True)
class Bale:
    """Some examples as they are before the first tree. Nothing ever changes one."""

    runs: list[range]
    """The rows' positions among all the examples."""
    codes: BinnedColumns
    sample: ScoredTargets


def make_bale(coder: BinMapper, piece: Piece) -> Bale:
    """Bin a piece of the table."""
    table, n_rows = piece.table, piece.table.n_rows
    codes = BinnedColumns.allocate(len(coder.columns), n_rows, coder.dtype)
    coder.encode(table, coder.plan(table), slice(0, n_rows), codes.values, 0)
    return Bale([range(piece.first, piece.first + n_rows)], codes, piece.sample)


def join_runs(runs: Iterable[range]) -> list[range]:
    """Sort some runs of positions, and join those that touch."""
    joined: list[range] = []
    for run in sorted(runs, key=lambda run: run.start):
        touches = joined and joined[-1].stop == run.start
        joined.append(range(joined.pop().start, run.stop) if touches else run)
    return joined


def gather_bale(wanted: Sequence[Sequence[range]], *bales: Bale) -> Bale:
    """Return one bale of some runs from each of several, in the order of their positions."""
    if len(bales) == 1 and list(wanted[0]) == bales[0].runs:
        return bales[0]
    cuts = sorted(
        ((run, bale) for runs, bale in zip(wanted, bales, strict=True) for run in runs),
        key=lambda cut: cut[0].start,
    )
    places = [(bale, _locate(bale.runs, run)) for run, bale in cuts]
    weights = [own[at] for bale, at in places if (own := bale.sample.weights) is not None]
    sample = ScoredTargets(
        np.concatenate([bale.sample.targets[at] for bale, at in places]),
        np.concatenate([bale.sample.scores[:, at] for bale, at in places], axis=1),
        np.concatenate(weights) if weights else None,
    )
    parts = [bale.codes.values[:, at] for bale, at in places]
    codes = BinnedColumns.allocate(len(parts[0]), len(sample.targets), parts[0].dtype)
    np.concatenate(parts, axis=1, out=codes.values)
    return Bale(join_runs(run for run, _ in cuts), codes, sample)


def _locate(runs: list[range], wanted: range) -> slice:
    starts = itertools.accumulate(map(len, runs), initial=0)
    pairs = zip(runs, starts, strict=False)
    first = next(start + wanted.start - run.start for run, start in pairs if wanted.start in run)
    return slice(first, first + len(wanted))
