"""Laws that every loss obeys."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from stagewise.losses import CLASSIFICATION_LOSSES, REGRESSION_LOSSES, Sample

LOSSES = [kind() for kind in dict.fromkeys(REGRESSION_LOSSES.values())] + [
    kind(n_classes)
    for kind in dict.fromkeys(CLASSIFICATION_LOSSES.values())
    for n_classes in (2, 4)
]
SMOOTH = [loss for loss in LOSSES if "newton" in loss.methods]


def name(loss):
    return f"{type(loss).__name__}-{loss.n_classes}"


def draw(loss, n_rows=200):
    random = np.random.default_rng(0)
    targets = (
        random.integers(loss.n_classes, size=n_rows) if loss.n_classes else random.random(n_rows)
    )
    scores = random.normal(size=(loss.n_outputs, n_rows))
    return Sample(targets, scores, random.uniform(0.1, 2, n_rows))


def mean_loss(loss, sample, scores):
    return np.average(loss.evaluate(sample.targets, scores)[0], weights=sample.weights)


@pytest.mark.parametrize("loss", LOSSES, ids=name)
def test_gradients_are_proportional_to_the_slope(loss):
    targets, scores, _ = draw(loss)
    gradients = loss.evaluate(targets, scores)[1]
    for output, nudge in enumerate(1e-6 * np.eye(loss.n_outputs)[:, :, None]):
        rise = loss.evaluate(targets, scores + nudge)[0] - loss.evaluate(targets, scores - nudge)[0]
        factor = 2 if "Squared" in name(loss) else 1
        assert_allclose(rise / 2e-6, factor * gradients[output], atol=1e-6)


@pytest.mark.parametrize("loss", SMOOTH, ids=name)
def test_hessians_are_proportional_to_the_curvature(loss):
    targets, scores, _ = draw(loss)
    derivatives = loss.new_derivatives(len(targets))
    loss.differentiate(targets.astype(float), scores, 0, derivatives)
    nudge = 1e-6 * np.eye(loss.n_outputs)[0][:, None]
    rise = loss.evaluate(targets, scores + nudge)[1] - loss.evaluate(targets, scores - nudge)[1]
    ratios = (1 if loss.has_constant_hessian else derivatives[0, :, 1]) / (rise[0] / 2e-6)
    assert_allclose(ratios, 4 / 3 if name(loss) == "LogLoss-4" else 1, rtol=1e-6)


@pytest.mark.parametrize("with_offsets", [False, True])
@pytest.mark.parametrize("loss", SMOOTH, ids=name)
def test_intercept_minimises_the_loss(loss, with_offsets):
    targets, scores, weights = draw(loss)
    offsets = 3 * scores + 5 if with_offsets else None
    start = loss.intercept(targets, weights, offsets)[:, None] + (3 * scores + 5) * with_offsets
    assert_allclose(np.average(loss.evaluate(targets, start)[1], 1, weights), 0, atol=1e-8)


@pytest.mark.parametrize("loss", LOSSES, ids=name)
def test_no_step_is_better_than_the_best_step(loss):
    sample = draw(loss)
    noise = np.random.default_rng(1).normal(size=len(sample.targets))
    direction = noise - loss.evaluate(sample.targets, sample.scores)[1][0]
    move = np.eye(loss.n_outputs)[0][:, None] * direction
    best = mean_loss(loss, sample, sample.scores + loss.best_step(sample, 0, direction) * move)
    others = [
        mean_loss(loss, sample, sample.scores + step * move) for step in np.linspace(0, 3, 301)
    ]
    assert best <= min(others) + 1e-12
    assert loss.best_step(sample, 0, -direction) == 0


def test_hinge_takes_the_smallest_of_equally_good_steps():
    sample = Sample(np.array([1, 1]), np.array([[0.0, 0.5]]), None)
    assert CLASSIFICATION_LOSSES["hinge"](2).best_step(sample, 0, np.array([0.001, 1.0])) == 1000


def test_log_loss_is_accurate_at_any_score():
    scores = np.concatenate([np.linspace(-50, 50, 2001), [-1e300, -600, 600, 1e300]])
    losses, gradients = CLASSIFICATION_LOSSES["log_loss"](2).evaluate(np.ones(2005), scores[None])
    assert_allclose(losses, np.logaddexp(0, -scores), rtol=1e-15, atol=5e-16)
    assert_allclose(gradients[0], -special.expit(-scores), rtol=1e-15, atol=1e-300)
