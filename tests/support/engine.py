"""The tree engine on plain arrays of gradients, and naive versions of its stages."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import sparse

from stagewise.backends.cpu.gradients import summarise_gradients
from stagewise.backends.cpu.rows import ScoredRows
from stagewise.backends.cpu.tree_loop import INIT_ROOT, PARTITION
from stagewise.backends.cpu.workspace import Workspace, histogram_layout
from stagewise.data.binned import arrange_features, bin_rows
from stagewise.data.binning import choose_bins
from stagewise.data.table import DenseTable, SparseTable
from stagewise.data.weights import Weights
from stagewise.losses import ScoredTargets
from stagewise.losses.logistic import LogLoss
from stagewise.losses.squared import SquaredError
from stagewise.params.settings import Settings
from stagewise.threads import Threads
from stagewise.tree.config import TreeConfig, new_grower
from stagewise.tree.grower import HistogramPool
from stagewise.tree.leaf_values import assemble_forest
from stagewise.tree.nodes import TreeSpec

SPEC = TreeSpec(gradient_index=0, output=0, row_key=1, column_key=2)
SUBTRACTING = HistogramPool(
    min_rows_to_keep=1, min_rows_to_share=1, slots_per_batch=9, max_slots=99
)
SETTINGS = Settings(
    method="newton",
    n_estimators=1,
    learning_rate=1.0,
    max_depth=1,
    max_leaf_nodes=None,
    min_samples_leaf=1,
    min_samples_split=2,
    min_impurity_decrease=0.0,
    l2_regularization=1.0,
    subsample=1.0,
    max_features=None,
    max_bins=255,
    random_state=0,
)


def as_table(X, levels=None):
    """Wrap a matrix. `levels` maps each categorical column to its number of levels."""
    if sparse.issparse(X):
        return SparseTable(sparse.csr_array(X))
    return DenseTable([X], [(0, column) for column in range(X.shape[1])], levels or {})


def naive_codes(values, thresholds):
    return np.where(np.isnan(values), 0, 1 + (values[:, np.newaxis] >= thresholds).sum(axis=1))


class Engine:
    """A CPU workspace whose gradients and hessians are given, instead of computed by a loss."""

    def __init__(
        self,
        X,
        gradients,
        hessians=None,
        *,
        weights=None,
        levels=None,
        pool=SUBTRACTING,
        threads=None,
        symmetric=False,
        **settings,
    ):
        self.X, table, n_rows = X, as_table(X, levels), X.shape[0]
        settings, threads = SETTINGS.replace(**settings), threads or Threads(1)
        total = Weights(weights, n_rows if weights is None else weights.sum())
        self.bins = choose_bins(table, Weights(None, n_rows), settings.max_bins, threads)
        self.features = features = arrange_features(self.bins)
        loss = SquaredError() if hessians is None else LogLoss(2)
        config = TreeConfig(n_rows, total, loss, settings, features, False, False, symmetric)
        self.binned = bin_rows(table, self.bins, features, threads)
        sample = ScoredTargets(np.zeros(n_rows), np.zeros((1, n_rows)), weights)
        rows = ScoredRows(self.binned, sample, loss, threads, config.max_nodes, settings.subsample)
        self.blocks, self.scores = rows.blocks, sample.scores[0]
        derivatives = gradients if hessians is None else np.c_[gradients, hessians].ravel()
        self.blocks.gradients.derivatives[0] = derivatives
        summarise_gradients(self.blocks.gradients, 0, n_rows, 0)
        layout = histogram_layout(features, self.binned)
        self.quantizer = config.new_quantizer(rows.max_abs)
        self.grower = grower = new_grower(config, pool, layout.max_spans)
        self.workspace = Workspace(
            config, self.blocks, self.quantizer, None, grower, layout, threads
        )

    def fit_tree(self):
        """Grow a tree, and return it as a forest. `scores` then holds each row's leaf value."""
        tree = self.workspace.fit_tree(SPEC, None)
        return assemble_forest([tree], np.zeros(1), self.bins, self.features, 1.0)

    def codes(self):
        """Return the naive codes, with shape (n_features, n_rows)."""
        X = self.X.toarray() if sparse.issparse(self.X) else self.X
        columns = self.features.columns
        return np.array([naive_codes(X[:, at], self.bins[at].thresholds) for at in columns])

    def init_root(self):
        self.workspace.run_phase(SPEC, INIT_ROOT)

    def partition(self, node, left, feature, last_left=0, missing_left=False, left_levels=0):
        """Move the rows of `node` to the children `left` and `left + 1`."""
        split = self.grower.tree.splits[node]
        split["feature"], split["last_left"] = feature, last_left
        split["missing_left"], split["left_levels"] = missing_left, left_levels
        self.grower.tree.nodes["left"][node], self.grower.batch[0] = left, node
        self.grower.counters["batch"], self.grower.counters["requests"] = 1, 0
        self.workspace.run_phase(SPEC, PARTITION)

    def rows_of(self, node, segment=0):
        order, bounds = self.blocks.partition
        return np.concatenate([order[start:stop] for start, stop in bounds[:, node, segment]])


class NaiveSplit(NamedTuple):
    gain: float
    column: int
    goes_left: np.ndarray


def _divisions(values, is_categorical):
    """Yield every way that a split on one column may divide the rows."""
    missing, distinct = np.isnan(values), np.unique(values[~np.isnan(values)])
    if is_categorical:
        sizes = range(1, len(distinct) + 1)
        subsets = itertools.chain(*(itertools.combinations(distinct, size) for size in sizes))
        lefts = (np.isin(values, subset) for subset in subsets)
    else:
        lefts = (values <= value for value in distinct)
    for left in lefts:
        yield from [left, left | missing] if missing.any() else [left]


def naive_split(X, gradients, hessians, l2=1.0, min_samples_leaf=1, levels=()):
    """Try every split, and return the best, or None if none has a positive gain."""

    def score(rows):
        return gradients[rows].sum() ** 2 / (hessians[rows].sum() + l2)

    best = None
    for column in range(X.shape[1]):
        for left in _divisions(X[:, column], column in levels):
            if min(left.sum(), (~left).sum()) >= min_samples_leaf:
                gain = score(left) + score(~left) - score(slice(None))
                if gain > (best.gain if best else 0) + 1e-9:
                    best = NaiveSplit(gain, column, left)
    return best


def newton_steps(leaves, gradients, hessians, l2=1.0):
    """Return each row's leaf value, given the rows of each leaf."""
    values = np.empty(len(gradients))
    for rows in leaves:
        values[rows] = -gradients[rows].sum() / (hessians[rows].sum() + l2)
    return values


def random_problem(n_rows, n_columns, n_values=12, missing=0.0, seed=0):
    """Return a matrix of whole numbers below `n_values`, and gradients and hessians."""
    rng = np.random.default_rng(seed)
    X = rng.integers(n_values, size=(n_rows, n_columns)).astype(float)
    X[rng.random(X.shape) < missing] = np.nan
    return X, rng.normal(size=n_rows), rng.uniform(0.1, 1, n_rows)
