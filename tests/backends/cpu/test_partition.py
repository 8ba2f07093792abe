"""Moving rows to a node's children, and row subsampling, against boolean masks."""

import numpy as np
import pytest
from engine import SPEC, Engine, random_problem
from numpy.testing import assert_array_equal
from scipy import sparse

from stagewise.jit.hashing import random_fractions
from stagewise.threads import Threads


def start(X, **options):
    engine = Engine(X, np.ones(X.shape[0]), max_depth=2, max_bins=1000, **options)
    engine.init_root()
    return engine


@pytest.mark.parametrize("n_rows", [7, 16, 1025, 3000])
@pytest.mark.parametrize("missing_left", [False, True])
@pytest.mark.parametrize("layout", ["dense", "wide", "sparse"])
def test_numeric_splits_keep_the_rows_in_order(layout, missing_left, n_rows):
    X = random_problem(n_rows, 3, 900 if layout == "wide" else 9, missing=0.2)[0]
    if layout == "sparse":
        X = sparse.csr_array(np.where(np.arange(X.size).reshape(X.shape) % 8, 0, X - 4))
    engine, rows = start(X), np.arange(n_rows)
    for node, left, feature in (0, 1, 2), (1, 3, 0):
        codes = engine.codes()[feature, rows]
        last_left = int(np.median(codes[codes > 0])) if codes.any() else 1
        goes_left = np.where(codes == 0, missing_left, codes <= last_left)
        engine.partition(node, left, feature, last_left, missing_left)
        assert_array_equal(engine.rows_of(left), rows[goes_left])
        assert_array_equal(engine.rows_of(left + 1), rows[~goes_left])
        rows = rows[goes_left]


def test_a_categorical_split_sends_a_set_of_bins_left():
    X = random_problem(500, 1, 6, missing=0.1)[0]
    engine = start(X, levels={0: 6})
    engine.partition(0, left=1, feature=0, left_levels=0b100101)
    goes_left = np.isnan(X[:, 0]) | np.isin(X[:, 0], [1, 4])
    assert_array_equal(engine.rows_of(1), np.flatnonzero(goes_left))
    assert_array_equal(engine.rows_of(2), np.flatnonzero(~goes_left))


@pytest.mark.parametrize("n_threads", [1, 3])
def test_unsampled_rows_follow_the_splits_in_a_second_segment(n_threads):
    X = random_problem(9000, 9)[0]
    with Threads(n_threads) as threads:
        engine = start(X, subsample=0.3, threads=threads)
        engine.partition(0, left=1, feature=0, last_left=4)
    assert len(engine.blocks.starts) == n_threads + 1
    is_sampled, goes_left = random_fractions(SPEC.row_key, 9000) < 0.3, engine.codes()[0] <= 4
    for node, side in (1, goes_left), (2, ~goes_left):
        assert_array_equal(engine.rows_of(node, 0), np.flatnonzero(side & is_sampled))
        assert_array_equal(engine.rows_of(node, 1), np.flatnonzero(side & ~is_sampled))
