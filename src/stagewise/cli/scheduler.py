"""A file's rows as the arguments of `fit`, when a Dask cluster is to read and train on them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import polars as pl

from stagewise.cli.io.batches import Batch
from stagewise.cli.io.cells import unnamed
from stagewise.cli.latest import TimeSplit, find_time_split, list_time_columns
from stagewise.cli.rows import Arguments, Roles, TrainTestSplit, choose_held, is_by_class
from stagewise.estimators.distributed import require_distributable
from stagewise.extras import needs_extra
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key, random_fractions
from stagewise.params.limits import MAX_CLASSES

with needs_extra("dask", "--scheduler"):
    import dask.dataframe as dd
    import pandas as pd
    import pyarrow as pa
    from dask import delayed
    from distributed import Client, Future

_MOST_ROWS_MEASURED = 100_000
_WITH_GAPS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
"""As floats, which is how pandas would mark their gaps, large integers would merge."""


@contextlib.contextmanager
def connect(address: str) -> Iterator[Any]:
    """Yield a client, which makes the cluster at this address the current one until it closes."""
    with Client(address) as client:
        try:
            yield client
        except RuntimeError as error:  # The cluster lost its workers or their rows.
            raise OSError(str(error)) from error


def map_batches(client: Any, step: Callable[[Batch], Any], batches: list[Batch]) -> list[Any]:
    """Return what a `step` makes of each of some `batches`, where they can be read."""
    if any(batch.is_local for batch in batches):
        return list(map(step, batches))
    return client.gather(client.map(step, batches, pure=False))


@dataclass(frozen=True)
class _Job:
    """What a worker does with a batch."""

    names: list[str]
    roles: Roles
    share: float | None = None
    by_class: bool = False
    seed: int | None = None
    by_time: TimeSplit | None = None

    def list_targets(self, batch: Batch, number: int) -> pl.DataFrame:
        table = batch.read(list(dict.fromkeys(self.roles.names)))
        return _distinct(pl.DataFrame(self.roles.read(table)["y"]))

    def read_head(self, batch: Batch) -> pl.DataFrame:
        return batch.read(self.names).head(1)

    def read_training(self, batch: Batch, number: int) -> Any:
        table = batch.read(self.names)
        return _to_pandas(table if self.share is None else table.filter(~self._held(table, number)))

    def read_sample(self, chance: float, batch: Batch, number: int) -> tuple[pl.DataFrame, int]:
        """Return a sample of the rows to report on, and the number of those held out."""
        table = batch.read(self.names)
        table = table if self.share is None else table.filter(self._held(table, number))
        drawn = self._draw_groups(table, "measured")
        if drawn is None:
            drawn = random_fractions(derive_key("measured", number), len(table))
        return table.filter(drawn < chance), 0 if self.share is None else len(table)

    def _held(self, table: pl.DataFrame, number: int) -> pl.Series:
        assert self.share is not None
        if self.by_time is not None:
            return pl.Series(self.by_time.is_late(table))
        if (drawn := self._draw_groups(table, "held")) is not None:
            return pl.Series(drawn < self.share)
        seed = derive_key(self.seed or 0, number) if number else self.seed
        last = table[self.roles.targets[-1]]
        return pl.Series(choose_held(last, None, self.share, self.by_class, seed))

    def _draw_groups(self, table: pl.DataFrame, purpose: str) -> Array | None:
        """Return a fraction for each row that its whole group shares, in whichever batches."""
        if (name := self.roles.others.get("groups")) not in table.columns:
            return None
        names = unnamed(table.get_column(name)).cast(pl.String)
        return names.hash(derive_key(purpose, self.seed or 0)).to_numpy() / 2.0**64


class ClusterRows:
    """Batches that the workers read, or are sent. Only a sample comes back, to report on."""

    def __init__(
        self, client: Any, batches: list[Batch], predictors: list[str], roles: Roles
    ) -> None:
        names = list(dict.fromkeys([*predictors, *roles.names]))
        self._client, self._predictors, self._job = client, predictors, _Job(names, roles)
        self._batches = [
            client.scatter([batch.in_memory(names)], hash=False)[0] if batch.is_local else batch
            for batch in batches
        ]
        self.n_rows = sum(batch.n_rows for batch in batches)
        self.targets = _distinct(pl.concat(self._map(self._job.list_targets)))

    def divide(self, share: float | None, model: Any) -> TrainTestSplit:
        """Hold out any share of the rows: the latest, or else some of each batch's."""
        require_distributable(model)
        job = replace(self._job, share=share, by_class=is_by_class(model), seed=model.random_state)
        job = replace(job, by_time=None if share is None else self._find_time_split(share, model))
        if job.by_time is not None and "groups" in job.roles.others:
            raise ValueError(
                "On a cluster, --test-size can hold out either whole groups or the latest rows. "
                "Pass --time-column none, or hold rows out with --validation FILE."
            )
        batches, chance = self._batches, _MOST_ROWS_MEASURED / (self.n_rows * (share or 1))
        found = self._map(partial(job.read_sample, chance))
        test, n_held = pl.concat(rows for rows, _ in found), sum(count for _, count in found)
        if not len(test):
            raise ValueError(f"--test-size {share} holds out none of the {self.n_rows:,} rows.")
        read = delayed(job.read_training)
        # Dask 2025.4 does not fetch a future that is wrapped.
        given = (
            one if isinstance(one, Future) else delayed(one, traverse=False) for one in batches
        )
        parts = [read(batch, at) for at, batch in enumerate(given)]
        frame = dd.from_delayed(parts, _to_pandas(test.clear()), verify_meta=False)
        targets = job.roles.targets
        train: Arguments = {role: frame[name] for role, name in job.roles.others.items()}
        train |= {"X": frame[self._predictors], "y": frame[targets if targets[1:] else targets[0]]}
        shown = {"X": test.select(pl.selectors.by_name(self._predictors)), **job.roles.read(test)}
        return TrainTestSplit(train, shown, self.n_rows - n_held, chance < 1, job.by_time)

    def _find_time_split(self, share: float, model: Any) -> TimeSplit | None:
        head = self._client.submit(self._job.read_head, self._batches[0], pure=False).result()
        if not (
            names := list_time_columns(head.select(pl.selectors.by_name(self._predictors)), model)
        ):
            return None
        read = partial(
            replace(self._job, names=names).read_sample, _MOST_ROWS_MEASURED / self.n_rows
        )
        return find_time_split(pl.concat(rows for rows, _ in self._map(read)), share, model)

    def _map(self, step: Callable[[Batch, int], Any]) -> list[Any]:
        numbers = range(len(self._batches))
        return self._client.gather(self._client.map(step, self._batches, numbers, pure=False))


def _distinct(targets: pl.DataFrame) -> pl.DataFrame:
    return targets.unique().head(MAX_CLASSES + 1)


def _to_pandas(table: pl.DataFrame) -> Any:
    return table.to_pandas(types_mapper=_WITH_GAPS.get)
