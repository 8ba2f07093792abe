"""Dense, wide and sparse histograms, and histogram subtraction, against `np.bincount`."""

import numpy as np
import pytest
from engine import SPEC, SUBTRACTING, Engine, random_problem
from numpy.testing import assert_array_equal
from scipy import sparse

from stagewise.backends.cpu.histogram import CHUNK_ROWS
from stagewise.backends.cpu.tree_loop import PARTITION, SEARCH
from stagewise.jit.vectors import LANES
from stagewise.threads import Threads

CODE_BYTES = {"dense": 1, "wide": 4, "sparse": 0}


def make_engine(layout, n_rows, n_columns, paired=True, weighted=False, **options):
    rng = np.random.default_rng(1)
    X = random_problem(n_rows, n_columns, 700 if layout == "wide" else 40, missing=0.1)[0]
    if layout == "sparse":
        X = sparse.csr_array(np.where(rng.random(X.shape) < 0.1, X - 20, 0))
    gradients = rng.integers(-999, 999, n_rows).astype(float)
    hessians = rng.integers(1, 99, n_rows).astype(float) if paired else None
    weights = rng.integers(1, 4, n_rows).astype(float) if weighted else None
    engine = Histograms(X, gradients, hessians, weights, **options)
    assert engine.binned.code_bytes == CODE_BYTES[layout]
    return engine


class Histograms(Engine):
    """Derivatives are whole numbers and their scales are 1, so sums can be compared exactly."""

    def __init__(self, X, gradients, hessians, weights=None, scales=(1, 1, 0), **options):
        super().__init__(
            X, gradients, hessians, weights=weights, max_bins=1000, max_depth=3, **options
        )
        ones = np.ones(len(gradients))
        hessians, weights = (ones if given is None else given for given in (hessians, weights))
        self.terms = gradients * weights, hessians * weights, ones
        self.quantizer.scales[0] = scales
        self.init_root()

    def naive(self, node):
        starts, rows = self.features.group_starts, self.rows_of(node)
        histogram = np.zeros((starts[-1], 3, LANES))
        for feature, codes in enumerate(self.codes()):
            bins = starts[feature // LANES] + codes[rows]
            for field, terms in enumerate(self.terms):
                histogram[:, field, feature % LANES] += np.bincount(bins, terms[rows], starts[-1])
        return self.used_lanes(histogram)

    def used_lanes(self, histogram):
        """Drop the lanes that pad the last group, which no search reads."""
        sizes = np.diff(self.features.group_starts)
        features = np.repeat(np.arange(len(sizes)), sizes)[:, np.newaxis] * LANES + np.arange(LANES)
        by_lane = histogram.reshape(-1, 3, LANES).transpose(0, 2, 1)
        return by_lane[features < len(self.features.columns)]

    def run(self, phase, node, slot, sibling=-1):
        """Request the histogram of `node`. `PARTITION` builds large ones, and `SEARCH` others."""
        nodes, counters = self.grower.tree.nodes, self.grower.counters
        nodes["slot"][node], nodes["count"][node] = slot, len(self.rows_of(node))
        self.grower.requests[:2], counters["requests"], counters["batch"] = (node, sibling), 1, 0
        self.workspace.run_phase(SPEC, phase)
        return self.used_lanes(self.workspace.histograms[slot])


@pytest.mark.parametrize("layout", CODE_BYTES)
@pytest.mark.parametrize("n_columns", [3, 19, 70])
@pytest.mark.parametrize(("paired", "weighted"), [(False, False), (True, False), (True, True)])
def test_the_root_and_a_child(layout, n_columns, paired, weighted):
    engine = make_engine(layout, 2 * CHUNK_ROWS + 77, n_columns, paired, weighted)
    assert_array_equal(engine.run(PARTITION, 0, slot=0), engine.naive(0))
    engine.partition(0, left=1, feature=1, last_left=25)
    assert_array_equal(engine.run(PARTITION, 2, slot=0), engine.naive(2))


@pytest.mark.parametrize("layout", CODE_BYTES)
def test_a_small_node_is_built_by_its_search(layout):
    engine = make_engine(layout, 900, 11, pool=SUBTRACTING._replace(min_rows_to_share=901))
    engine.workspace.histograms[:] = np.nan
    assert_array_equal(engine.run(SEARCH, 0, slot=1), engine.naive(0))


@pytest.mark.parametrize("layout", CODE_BYTES)
def test_threads_share_the_sampled_rows_of_a_large_node(layout):
    with Threads(3) as threads:
        engine = make_engine(layout, 20_000, 5, threads=threads, subsample=0.8)
        assert_array_equal(engine.run(PARTITION, 0, slot=0), engine.naive(0))


def test_one_word_cells_do_not_overflow_at_the_largest_derivatives():
    n_rows = 5 * CHUNK_ROWS
    X, ones = (np.arange(n_rows)[:, np.newaxis] == 0) * 1.0, np.ones(n_rows)
    engine = Histograms(X, -ones, ones, scales=(2**14, 2**13, 37))
    sums = engine.run(PARTITION, 0, slot=0)
    assert_array_equal(sums, np.outer([0, n_rows - 1, 1], [-(2**14), 2**13, 1]))


@pytest.mark.parametrize("layout", CODE_BYTES)
def test_subtraction_gives_the_siblings_histogram(layout):
    engine = make_engine(layout, 3000, 19)
    engine.run(PARTITION, 0, slot=0)
    engine.partition(0, left=1, feature=4, last_left=10, missing_left=True)
    engine.grower.tree.nodes["slot"][2] = 0  # The larger child inherits its parent's slot.
    engine.run(PARTITION, 1, slot=1, sibling=2)
    assert_array_equal(engine.run(SEARCH, 1, slot=1, sibling=2), engine.naive(1))
    assert_array_equal(engine.used_lanes(engine.workspace.histograms[0]), engine.naive(2))
