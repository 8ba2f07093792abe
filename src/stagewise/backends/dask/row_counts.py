"""Counts each block's rows, and makes sure that they belong with the other arguments' rows."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from stagewise.backends.dask.blocks import count_rows

_SAMPLED_ROWS, _WORDS = 1024, 2**64


class Survey(NamedTuple):
    """What is remembered of a block."""

    n_rows: int
    labels: tuple[int, int] | None
    """If it has an index: the sum of the labels' hashes, and that of each times its position."""


def survey(block: Any) -> Survey:
    """Look at a block, or at a whole argument that is in memory."""
    if not hasattr(block, "iloc"):
        return Survey(count_rows(block), None)
    hashes = _hash_rows(block.index)
    moment = hashes @ np.arange(len(hashes), dtype=np.uint64)
    return Survey(len(hashes), (int(hashes.sum()), int(moment)))


def fingerprint(block: Any) -> tuple[int, int]:
    """Return a block's length, and a checksum of rows from all over it."""
    n_rows = count_rows(block)
    sample = getattr(block, "iloc", block.tocsr() if sparse.issparse(block) else block)
    sample = sample[:: n_rows // _SAMPLED_ROWS + 1]
    if sparse.issparse(sample):
        sample = sample.data
    elif hasattr(sample, "iloc"):
        sample = _hash_rows(sample)
    written = repr(sample.tolist()).encode() if sample.dtype.hasobject else sample.tobytes()
    return n_rows, zlib.crc32(written)


def require_same(name: str, expected: tuple[int, int], block: Any) -> Any:
    """Return a block that was computed again, unless it has changed."""
    if fingerprint(block) != expected:
        raise ValueError(
            f"{name} had other rows when Dask computed it again, as happens after a random step or "
            "a shuffle. Call persist() on it first, or, to outlast a lost worker too, write it to "
            "files and read it from those."
        )
    return block


def require_matching(surveys: Mapping[str, Sequence[Survey]], where: str = "") -> None:
    """Refuse arguments that have more or fewer rows than X, or its index in another order."""
    wholes = {name: _add_up(own) for name, own in surveys.items()}
    n_rows, labels = wholes["X"]
    for name, own in wholes.items():
        if own.n_rows != n_rows:
            raise ValueError(f"{name} has {own.n_rows:,} rows{where}, but X has {n_rows:,}.")
        if labels and own.labels and labels[0] == own.labels[0] and labels != own.labels:
            raise ValueError(
                f"{name} has the index of X in another order, and rows are matched by position. "
                "Take both from one Dask frame. Note that dask.dataframe.from_pandas sorts rows."
            )


def _add_up(surveys: Sequence[Survey]) -> Survey:
    n_rows = total = moment = 0
    for own in surveys:
        if own.labels:
            total, moment = total + own.labels[0], moment + own.labels[1] + n_rows * own.labels[0]
        n_rows += own.n_rows
    return Survey(n_rows, (total % _WORDS, moment % _WORDS) if surveys[0].labels else None)


def _hash_rows(values: Any) -> Any:
    import pandas as pd  # Arrays must do without it.

    return pd.util.hash_pandas_object(values, index=False, categorize=False).to_numpy()
