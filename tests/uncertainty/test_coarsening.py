"""What a model's saved errors reveal, when matched to its out-of-fold predictions."""

import numpy as np
import pytest

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.uncertainty.coarsening import coarsen_classes, coarsen_errors

QUICK = {"n_estimators": 30, "learning_rate": 0.3, "max_depth": 3, "cv": 5, "n_jobs": 1}


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_saved_score_does_not_name_a_row_of_its_class(n_classes):
    random = np.random.default_rng(0)
    X = random.normal(size=(1500, 3))
    y = (X[:, :n_classes] + random.gumbel(size=(1500, n_classes))).argmax(axis=1)
    model = GradientBoostingClassifier(**QUICK).fit(X, y)
    saved = model._model.calibration.of_class(1).values
    saved = -saved[np.isfinite(saved)]
    matched = np.abs(model.oof_prediction_[:, 1] - saved[:, np.newaxis]).argmin(axis=1)
    # Rows that another class wins are in this one less than half of the time.
    assert len(saved) > 100
    assert (y[np.unique(matched)] == 1).mean() < 0.55


def test_a_saved_error_does_not_complete_a_prediction_to_a_whole_target():
    random = np.random.default_rng(0)
    X = random.normal(size=(300, 3))
    y = (3 * X[:, 0] + 2 * random.normal(size=300)).round()
    model = GradientBoostingRegressor(**QUICK).fit(X, y)
    (errors,) = model._model.calibration
    assert errors.difficulty is None
    sums = model.oof_prediction_[:, np.newaxis] + errors.bands[0].values
    assert np.abs(sums - y[:, np.newaxis]).min() > 1e-9


@pytest.mark.parametrize("n_rows", [0, 1, 4, 9, 103])
def test_class_scores_only_rise_and_are_shared_by_five_rows(n_rows):
    scores = np.vstack([-np.random.default_rng(0).random((n_rows, 2)), [[-np.inf, -np.inf]]])
    coarse = coarsen_classes(scores)
    assert (coarse >= scores).all()
    assert np.isinf(coarse[-1]).all()
    counts = np.unique(coarse[:-1], return_counts=True)[1]
    assert ((min(n_rows, 5) <= counts) & (counts < 10)).all()


@pytest.mark.parametrize("shift", [0.0, 1e3])
def test_errors_move_outwards_and_little_whatever_the_wildest(shift):
    errors = np.sort(np.append(np.random.default_rng(0).normal(shift, size=997), [1e12, np.inf, 0]))
    coarse = coarsen_errors(errors)
    assert (coarse[:-1] <= coarse[1:]).all()
    moves = coarse[:-1] - errors[:-1]
    assert (moves[:500] <= 0).all()
    assert (moves[500:] >= 0).all()
    assert np.abs(moves).max() < 0.01
