"""Times fitting on a Dask cluster beside other libraries, and measures and projects its traffic.

The workers are processes on this machine, with one thread each. The table is already in their
memory, in equal shares, when the clock starts. The libraries take turns, after a small fit each,
and each time is the median of its repeats.
"""

import argparse
import logging
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from cases import Case
from distributed import Client, LocalCluster, wait
from libraries import ON_DASK
from markdown_table import print_table
from sklearn.metrics import log_loss
from timing import print_timings, time_jobs

from stagewise import GradientBoostingClassifier
from stagewise.backends.dask.actors import FAN_IN, TrainingActor

_IN_MEMORY = "stagewise in memory"
_WORKERS, _PROJECTED = 2, (8, 64, 256)
_BLOCKS_PER_WORKER, _FEW_ROWS, _COUNTED_TREES = 4, 200_000, 20
"""The few rows are just enough for both workers to be used."""
_BYTES_PER_SECOND, _SECONDS_PER_TRIP = 1.25e9, 0.2e-3


class Link(NamedTuple):
    """What passes between an actor and whoever calls it, for one tree, in both directions."""

    messages: float
    size: float


def _start(n_workers: int) -> LocalCluster:
    quiet = {"dashboard_address": "127.0.0.1:0", "silence_logs": logging.ERROR, "memory_limit": 0}
    return LocalCluster(n_workers=n_workers, threads_per_worker=1, host="127.0.0.1", **quiet)


def _spread(client: Client, values: Any) -> Any:
    workers, blocks = sorted(client.nthreads()), []
    n_blocks = _BLOCKS_PER_WORKER * len(workers)
    for at in range(n_blocks):
        block = values[len(values) * at // n_blocks : len(values) * (at + 1) // n_blocks]
        future = client.scatter(block, workers=[workers[at // _BLOCKS_PER_WORKER]], hash=False)
        blocks.append(da.from_delayed(future, block.shape, block.dtype))
    spread = da.concatenate(blocks).persist()
    wait(spread)
    return spread


def _time_libraries(title: str, data: Any, options: argparse.Namespace) -> float:
    """Print each library's seconds and held-out loss, and return our seconds."""
    rows, targets, _, test_rows, test_targets = data
    names = *options.libraries, _IN_MEMORY
    with _start(_WORKERS) as cluster, Client(cluster) as client:
        small, large = (
            [_spread(client, values[:end]) for values in data[:2]] for end in (_FEW_ROWS, None)
        )
        test = _spread(client, test_rows)

        def fit(name: str, table: Any, **settings: Any) -> Any:
            if name == _IN_MEMORY:
                local = (values[: len(table[1])] for values in (rows, targets))
                return ON_DASK["stagewise"](True, _WORKERS).fit(*local)
            return ON_DASK[name](True, 1).set_params(**settings).fit(*table)

        for name in names:
            fit(name, small)
        fit("stagewise", large, n_estimators=1)  # Large tables use a few more kernels.
        timings = time_jobs({name: partial(fit, name, large) for name in names}, options.repeats)
        losses = {
            name: log_loss(test_targets, model.predict_proba(test).compute())
            for name, (_, model) in timings.items()
        }
    print_timings(title, timings, losses)
    return timings["stagewise"].seconds


def _time_default(data: Any) -> None:
    """Print the default model's seconds and held-out loss, on the cluster and in memory."""
    rows, targets, _, test_rows, test_targets = data
    with _start(_WORKERS) as cluster, Client(cluster) as client:
        spread = [_spread(client, values) for values in data[:2]]
        tables = {"stagewise in memory": (rows, targets), "stagewise": spread}
        model = partial(GradientBoostingClassifier, n_jobs=_WORKERS, verbose=False)
        for table in tables.values():
            model().fit(*table, callbacks=lambda progress: True)
        timings = time_jobs({at: partial(model().fit, *tables[at]) for at in tables}, 1)
    losses = {
        name: log_loss(test_targets, fitted.predict_proba(test_rows))
        for name, (_, fitted) in timings.items()
    }
    print_timings(f"The default model, {len(rows):,} × {rows.shape[1]}", timings, losses)


def _count_calls(dask_worker: Any) -> None:
    dask_worker.traffic = traffic = Counter()

    def counted(method: Callable[..., Any]) -> Callable[..., Any]:
        async def call(actor: TrainingActor, message: bytes) -> bytes:
            reply = await method(actor, message)
            traffic[method.__name__, "messages"] += 2
            traffic[method.__name__, "size"] += len(message) + len(reply)
            return reply

        return call

    TrainingActor.coordinate, TrainingActor.reduce = (
        counted(TrainingActor.coordinate),
        counted(TrainingActor.reduce),
    )


def _measure_links(data: Any, n_workers: int) -> tuple[Link, Link]:
    """Return the client's link to the coordinator, and the busiest link between two workers."""
    with _start(n_workers) as cluster, Client(cluster) as client:
        client.run(_count_calls)
        model = ON_DASK["stagewise"](True, 1).set_params(n_estimators=_COUNTED_TREES)
        model.fit(*(_spread(client, values) for values in data[:2]))
        counts = client.run(lambda dask_worker: dask_worker.traffic).values()

    def busiest(method: str) -> Link:
        most = (max(count[method, field] for count in counts) for field in Link._fields)
        return Link(*(count / model.n_estimators_ for count in most))

    return busiest("coordinate"), busiest("reduce")


def _count_links(n_workers: int) -> tuple[int, int]:
    """Return the busiest worker's links, and how many take turns between a leaf and the root."""
    children = [min(FAN_IN, max(0, n_workers - 1 - FAN_IN * at)) for at in range(n_workers)]
    at = in_turn = 0
    while at < n_workers:
        at, in_turn = FAN_IN * at + 1, in_turn + children[at]
    return max(count + (at > 0) for at, count in enumerate(children)), in_turn


def _describe(n_workers: int, client: Link, link: Link) -> dict[str, str]:
    n_links = _count_links(n_workers)[0]
    return {
        "Client's messages": f"{client.messages:.0f}",
        "Client's kB": f"{client.size / 1e3:.1f}",
        "Busiest worker's messages": f"{n_links * link.messages:.0f}",
        "Busiest worker's MB": f"{n_links * link.size / 1e6:.1f}",
    }


def _time_link(data: Any) -> float:
    """Return what a link adds to a tree's seconds, on so few rows that little else can differ."""

    def time_tree(rows: Any, targets: Any) -> float:
        moments: list[float] = []
        model = ON_DASK["stagewise"](True, _WORKERS)
        model.fit(rows, targets, callbacks=lambda _: moments.append(time.perf_counter()))
        return statistics.median(np.diff(moments))

    few = [values[:_FEW_ROWS] for values in data[:2]]
    with _start(_WORKERS) as cluster, Client(cluster) as client:
        return time_tree(*(_spread(client, values) for values in few)) - time_tree(*few)


def _project(links: tuple[Link, Link], per_tree: float, per_link: float, n_rows: int) -> None:
    """Keep the rows a worker, and let the links on the longest path overlap in nothing."""
    client, link = links
    network = link.size / _BYTES_PER_SECOND + link.messages / 2 * _SECONDS_PER_TRIP
    projected = {}
    for n_workers in _PROJECTED:
        seconds = per_tree - per_link + _count_links(n_workers)[1] * (per_link + network)
        projected[f"{n_workers} workers"] = {
            "Million rows": f"{n_workers * n_rows / _WORKERS / 1e6:.0f}",
            **_describe(n_workers, client, link),
            "Milliseconds": f"{1000 * seconds:.0f}",
            "Rows a second, against 2 workers": f"{n_workers / _WORKERS * per_tree / seconds:.1f}×",
        }
    measures = f"{1000 * per_tree:.0f} ms a tree and {1000 * per_link:.0f} ms a link"
    print_table(f"Projected for each tree, from {measures}", projected)


def main() -> None:
    """Time the libraries, then count the traffic."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=ON_DASK, default=list(ON_DASK))
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--default-rows", type=int, default=800_000, help="for the default model")
    parser.add_argument("--columns", type=int, default=28)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.libraries = list(dict.fromkeys(["stagewise", *options.libraries]))
    case = Case(options.rows, options.columns)
    data = case.make(options.seed)
    ours = _time_libraries(f"{case}, on {_WORKERS} workers or threads", data, options)
    links = {count: _measure_links(data, count) for count in (_WORKERS, _PROJECTED[0])}
    measured = {f"{count} workers": _describe(count, *pair) for count, pair in links.items()}
    print_table("Measured, for each tree", measured)
    n_trees = ON_DASK["stagewise"](True, 1).n_estimators
    _project(links[_WORKERS], ours / n_trees, _time_link(data), options.rows)
    _time_default(Case(options.default_rows, options.columns).make(options.seed))


if __name__ == "__main__":
    main()
