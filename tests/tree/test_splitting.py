"""A root's best split, against a search of every split."""

import numpy as np
import pytest
from engine import Engine, naive_split, newton_steps, random_problem
from numpy.testing import assert_allclose, assert_array_equal


def check_stump(X, gradients, hessians, l2=1.0, min_samples_leaf=1, levels=None, **settings):
    expected = naive_split(X, gradients, hessians, l2, min_samples_leaf, levels or ())
    settings |= {"l2_regularization": l2, "min_samples_leaf": min_samples_leaf}
    engine = Engine(X, gradients, hessians, levels=levels, **settings)
    stump, leaves = engine.fit_tree(), [expected.goes_left, ~expected.goes_left]
    assert stump.column[0] == expected.column
    assert stump.gain[0] == pytest.approx(expected.gain, rel=1e-9)
    assert_allclose(engine.scores, newton_steps(leaves, gradients, hessians, l2), rtol=1e-9)
    return stump


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("missing", [0.0, 0.2])
@pytest.mark.parametrize(("l2", "min_samples_leaf"), [(0.0, 1), (5.0, 1), (1.0, 70)])
def test_numeric_splits(l2, min_samples_leaf, missing, seed):
    check_stump(*random_problem(200, 19, missing=missing, seed=seed), l2, min_samples_leaf)


def test_exact_splits_on_more_bins_than_a_byte_holds():
    check_stump(*random_problem(600, 3, n_values=5000, missing=0.1), max_bins=None)


@pytest.mark.parametrize("sign", [-1, 1])
def test_missing_values_join_the_side_that_they_resemble(sign):
    X, gradients = np.c_[[0, 1, 2, 3, np.nan]], np.array([-1.0, -1, 1, 1, sign])
    assert check_stump(X, gradients, np.ones(5)).missing_left[0] == (sign < 0)


def test_missing_values_can_be_split_from_all_others():
    X, gradients = np.c_[[0, 1, 2, np.nan, np.nan]], np.array([1.0, 1, 1, -1, -1])
    assert sorted(check_stump(X, gradients, np.ones(5)).rows[1:]) == [2, 3]


@pytest.mark.parametrize("n_left", [2, 4])
def test_unseen_missing_values_go_to_the_larger_child(n_left):
    X = np.arange(6.0)[:, np.newaxis]
    stump = check_stump(X, np.where(X[:, 0] < n_left, 1.0, -1.0), np.ones(6))
    assert stump.missing_left[0] == (n_left > 3)
    assert_array_equal(stump.thresholds[0], [n_left - 0.5])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("missing", [0.0, 0.2])
def test_categorical_splits_are_the_best_of_all_subsets(missing, seed):
    X, gradients, hessians = random_problem(300, 3, n_values=7, missing=missing, seed=seed)
    gradients += np.isin(X[:, 1], [0, 3, 5])
    stump = check_stump(X, gradients, hessians, l2=0.0, levels={1: 7, 2: 7})
    assert stump.left_levels[0]


def test_a_tie_goes_to_the_earlier_column():
    # The second column has more bins, so it is the first feature.
    X = np.c_[np.arange(20) >= 10, np.arange(20)].astype(float)
    assert check_stump(X, X[:, 0] - 0.5, np.ones(20)).column[0] == 0


def test_a_split_must_gain_enough():
    X, gradients, hessians = random_problem(100, 3)
    per_row = naive_split(X, gradients, hessians).gain / 100
    for factor, n_nodes in (0.99, 3), (1.01, 1):
        engine = Engine(X, gradients, hessians, min_impurity_decrease=factor * per_row)
        assert len(engine.fit_tree().left) == n_nodes
    assert len(Engine(X, np.ones(100), l2_regularization=0.0).fit_tree().left) == 1
