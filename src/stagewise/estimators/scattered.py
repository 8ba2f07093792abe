"""Checks the arguments of `fit` part by part, where they lie on a cluster."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from stagewise.context import Target, count_targets, name_targets
from stagewise.data.partitioned import open_partitions
from stagewise.data.source import Source, empty_source, listed, open_source
from stagewise.data.targets import encode_labels, find_classes
from stagewise.data.weights import keep_positive, require_weight
from stagewise.dataset import Dataset
from stagewise.estimators.arguments import FitArguments, to_dataset
from stagewise.jit import Array
from stagewise.partitions import Partitions

Result = TypeVar("Result")


class _Light(NamedTuple):
    """A part without its table."""

    given: FitArguments
    """Its `X` is an outline."""
    array_types: list[str | None]


class _Summary(NamedTuple):
    shape: Source
    array_types: list[str | None]
    n_positive: int
    n_targets: int
    target_names: tuple[str, ...]
    labels: Array | None


class ScatteredRows:
    """A user's rows in parts. `reader` is an estimator that is not fitted, and knows its `y`."""

    def __init__(
        self, parts: Partitions[FitArguments], names: Sequence[Hashable] | None, reader: Any
    ) -> None:
        lights = parts.map(partial(_lighten, names)).persist()
        found = lights.map(_on_filled(partial(_summarise, reader))).gather()
        numbers = [number for number, own in enumerate(found) if own is not None]
        self._summaries = summaries = [own for own in found if own is not None]
        first = summaries[0].shape if summaries else empty_source(0, 1, None)  # That is an error.
        sizes = [own.shape.n_rows for own in summaries]
        for own in summaries:
            _require_same_columns(first, own.shape)
        require_weight(sum(own.n_positive for own in summaries), sum(sizes))
        sources = parts.only(numbers).map(lambda given: open_source(given.X, first.names))
        types = [kind for own in summaries for kind in own.array_types]
        self.source = open_partitions(sources, sizes, first, types)
        self.n_targets, self.target_names = summaries[0].n_targets, summaries[0].target_names
        self._lights, self._reader = lights.only(numbers), reader

    def find_classes(self) -> Array | None:
        """Return the classes of all the parts, if the targets are classes."""
        labels = [own.labels for own in self._summaries if own.labels is not None]
        return encode_labels(np.concatenate(labels))[0] if labels else None

    def read(self, target: Target) -> Dataset:
        """Return the rows that have weight, with their targets as the loss takes them."""
        reader = self._reader

        def read(light: _Light) -> Dataset:
            given, n_rows = light.given, light.given.X.n_rows
            kept = keep_positive(given.sample_weight, n_rows)
            values, _ = reader._read_target(given, n_rows, kept[1], target.classes)
            return to_dataset(given.X, given, target, values, kept)

        return Dataset.from_partitions(self.source, self._lights.map(_on_filled(read)).persist())


def _lighten(names: Sequence[Hashable] | None, given: FitArguments) -> _Light | None:
    if not given.X.shape[0]:
        return None
    if sparse.issparse(given.X):
        raise ValueError("X has sparse blocks, which cannot be trained on a cluster.")
    source = open_source(given.X, names)
    # A column that is a view would keep its whole table alive.
    light = replace(copy.deepcopy(replace(given, X=None)), X=source.without_values())
    return _Light(light, [source.array_type] if source.is_matrix else [])


def _summarise(reader: Any, light: _Light) -> _Summary:
    given, n_rows, labels = light.given, light.given.X.n_rows, None
    weights, rows = keep_positive(given.sample_weight, n_rows)
    if reader._task == "classification":
        values = reader._read_labels(given, n_rows)[rows]
        labels = find_classes(values.ravel())
    else:
        values, _ = reader._read_target(given, n_rows, rows, None)
    about_y = count_targets(values), name_targets(given.y), labels
    return _Summary(
        given.X, light.array_types, n_rows if weights is None else len(weights), *about_y
    )


def _on_filled(step: Callable[[_Light], Result]) -> Callable[[_Light | None], Any]:
    """Skip empty parts, and say that an error counts only one part's rows."""

    def run(light: _Light | None) -> Result | None:
        if light is None:
            return None
        try:
            return step(light)
        except ValueError as error:
            raise ValueError(f"In one partition: {error}") from error

    return run


def _require_same_columns(first: Source, other: Source) -> None:
    if differ := set(first.labels) ^ set(other.labels):
        raise ValueError(
            "The partitions of X have other columns than each other: only some have "
            f"{listed(sorted(differ, key=str))}."
        )
