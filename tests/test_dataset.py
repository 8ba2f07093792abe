"""A dataset answers alike in memory, in a file's batches, and with its labels in partitions."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stagewise.data.partitioned import open_partitions
from stagewise.data.schema import Schema
from stagewise.data.source import open_source
from stagewise.dataset import Dataset
from stagewise.folds import make_folds
from stagewise.partitions import in_memory

X = np.arange(200.0).reshape(100, 2)
CUTS, SCHEMA = [0, 10, 11, 60, 100], Schema(2, None, {})
ROWS = np.flatnonzero((np.arange(100) % 3 > 0) & (np.arange(100) >= 11))
"""Two partitions have none of them."""
POSITIONS = np.array([0, 5, 31, 32, len(ROWS) - 1])


@pytest.fixture(params=["memory", "file", "cluster"])
def dataset(request):
    whole = Dataset(open_source(X), ROWS, -X[ROWS, 0], 1.0 + ROWS % 4, None)
    if request.param == "memory":
        return whole
    sources = [open_source(X[start:stop]) for start, stop in itertools.pairwise(CUTS)]
    source = open_partitions(in_memory(*sources), np.diff(CUTS), sources[0], ["float64"])
    batched = replace(whole, source=source)
    if request.param == "file":
        return batched
    labels = []
    for start, stop in itertools.pairwise(CUTS):
        some = whole.take(np.flatnonzero((start <= ROWS) & (stop > ROWS)))
        labels.append(replace(some, rows=some.rows - start))
    return Dataset.from_partitions(source, in_memory(*labels))


def test_its_size_and_weight(dataset):
    assert len(dataset) == len(ROWS)
    assert dataset.total_weight == dataset.scaled_total == (1 + ROWS % 4).sum()


def test_positions_and_rows_are_inverses(dataset):
    assert_array_equal(dataset.locate(POSITIONS), ROWS[POSITIONS])
    assert_array_equal(dataset.find(ROWS[POSITIONS]), POSITIONS)


def test_loaded_inputs_stay_with_their_labels(dataset):
    loaded = dataset.load(POSITIONS)
    assert_array_equal(loaded.read(SCHEMA).column(0), X[ROWS[POSITIONS], 0])
    assert_array_equal(loaded.targets, -X[ROWS[POSITIONS], 0])


def test_rows_can_be_left_out_where_they_are(dataset):
    table = dataset.without(POSITIONS).read_lazily(SCHEMA).loaded()
    assert_array_equal(table.column(1), X[np.delete(ROWS, POSITIONS), 1])


def test_folds_hold_each_row_out_once_and_never_train_on_it(dataset):
    folds = make_folds(dataset, 3, None, 0)
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(len(ROWS)))
    for fold in folds:
        trained = fold.training_set(dataset).read_lazily(SCHEMA).loaded().column(0)
        assert_array_equal(trained, X[np.delete(ROWS, fold.test), 0])
