"""Laws that every loss obeys by itself."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from sklearn import metrics
from tasks import every_task

from stagewise.losses import BaseLoss, ScoredTargets
from stagewise.losses.choosing import losses_for, make_loss
from stagewise.losses.hinge import Hinge
from stagewise.losses.labels import PartitionedLabels
from stagewise.losses.logistic import LogLoss
from stagewise.losses.selection import huber_centres, one_group, quantiles
from stagewise.losses.stacks import OneVsRest


def test_no_two_losses_share_a_name():
    def family(kind):
        return {kind}.union(*map(family, kind.__subclasses__()))

    for kind in family(BaseLoss):
        for task, name in itertools.product(kind.tasks, vars(kind).get("names", ())):
            assert losses_for(task)[name] is kind


def draw(task, n_rows=200):
    random = np.random.default_rng(0)
    signal = random.normal(size=n_rows)
    loss = task.fit(signal[:, None], signal, n_estimators=1)._loss
    scores = random.normal(size=(loss.n_outputs, n_rows))
    return loss, ScoredTargets(task.make_y(signal), scores, random.uniform(0.1, 2, n_rows))


def mean_loss(loss, sample, scores):
    return loss.bind(sample.targets, sample.weights).evaluate(scores)[0]


def nudges(loss, size):
    return size * np.eye(loss.n_outputs)[:, :, None]


@every_task
def test_gradients_are_the_slope(task):
    loss, (targets, scores, _) = draw(task)
    gradients = loss.evaluate(targets, scores)[1]
    for output, nudge in enumerate(nudges(loss, 1e-6)):
        rise = loss.evaluate(targets, scores + nudge)[0] - loss.evaluate(targets, scores - nudge)[0]
        assert_allclose(rise / 2e-6, loss.gradient_scale * gradients[output], atol=1e-6)


@every_task
def test_hessians_are_the_curvature(task):
    loss, (targets, scores, _) = draw(task)
    if loss.link.is_log_mean:  # There it is taken at its expectation.
        targets = np.exp(scores.T).reshape(targets.shape)
    derivatives, nudge = loss.new_derivatives(len(targets)), nudges(loss, 1e-6)[0]
    loss.differentiate(np.asfortranarray(targets, float), scores, 0, derivatives)
    rise = loss.evaluate(targets, scores + nudge)[1] - loss.evaluate(targets, scores - nudge)[1]
    hessians = 1 if loss.has_constant_hessian else derivatives[0, :, 1]
    if task.loss == "log_loss" and loss.supports_vector_leaves:
        hessians = hessians * 2 / 3  # Friedman's factor.
    is_exact = np.allclose(hessians, rise[0] / 2e-6, rtol=1e-5, atol=0)
    # A loss whose Newton step would be wrong must size its trees in another way.
    assert (
        is_exact
        or (loss.refits_leaves and not loss.link.is_log_mean)
        or "newton" not in loss.methods
    )


@pytest.mark.parametrize("with_offsets", [False, True])
@every_task
def test_intercept_minimises_the_loss(task, with_offsets):
    loss, sample = draw(task)
    offsets = (2 * sample.scores + 5) * with_offsets
    start = loss.intercept(
        PartitionedLabels.of(sample.targets, sample.weights, offsets if with_offsets else None)
    )
    if task.loss == "hinge":  # It starts where squared error does.
        loss = draw(type(task)(task.kind, "squared_error", task.make_y))[0]
    best = start[:, None] + offsets
    for nudge in (*nudges(loss, 1e-5), *nudges(loss, -1e-5)):
        assert mean_loss(loss, sample, best) < mean_loss(loss, sample, best + nudge) + 1e-14


@every_task
def test_no_step_is_better_than_the_best_step(task):
    loss, sample = draw(task)
    noise = np.random.default_rng(1).normal(size=len(sample.targets))
    direction = noise / 5 - loss.evaluate(sample.targets, sample.scores)[1][-1].clip(-3, 3)
    move, last = nudges(loss, 1)[-1] * direction, loss.n_outputs - 1
    best = mean_loss(loss, sample, sample.scores + loss.best_step(sample, last, direction) * move)
    others = [
        mean_loss(loss, sample, sample.scores + step * move) for step in np.arange(0, 3, 0.02)
    ]
    assert best <= min(others) + 1e-12
    assert loss.best_step(sample, last, -direction) == 0


@pytest.mark.parametrize(
    ("name", "metric", "options"),
    [
        ("absolute_error", metrics.mean_absolute_error, {}),
        ("quantile", metrics.mean_pinball_loss, {"alpha": 0.3}),
        ("huber", lambda y, guess: special.huber(0.7, y - guess).mean(), {}),
        ("poisson", metrics.mean_poisson_deviance, {}),
        ("gamma", metrics.mean_gamma_deviance, {}),
        ("tweedie", metrics.mean_tweedie_deviance, {"power": 1.2}),
    ],
)
def test_losses_are_the_usual_metrics(name, metric, options):
    params = {"quantile": 0.3, "huber_delta": 0.7, "tweedie_power": 1.2}
    loss = make_loss(losses_for("regression")[name], params)
    random = np.random.default_rng(0)
    y, scores = random.poisson(1, 500) * random.random(500), 3 * random.normal(size=(1, 500))
    y += 0.01 * (name == "gamma")
    expected = metric(y, loss.predict(scores)[0], **options)
    assert loss.evaluate(y, scores)[0].mean() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("seed", range(40))
def test_selection_agrees_with_sorting_and_root_finding(seed):
    random = np.random.default_rng(seed)
    values = np.round(random.standard_cauchy(random.integers(1, 60)) + 20, seed % 3)
    copies, level = random.integers(1, 4, len(values)), random.choice([0.5, 0.25, 0.125, 0.93])
    repeated, delta = np.repeat(values, copies), 10.0 ** random.integers(-4, 3)
    expected = np.quantile(repeated, level, method="averaged_inverted_cdf")
    for group in (repeated, None), (values, copies), (values, copies / 7):
        assert quantiles(one_group(*group), level)[0] == pytest.approx(expected)

        def total(centre):
            return special.huber(delta, repeated - centre).sum()

        root = optimize.brentq(lambda at: (repeated - at).clip(-delta, delta).sum(), -1e6, 1e6)
        assert total(huber_centres(one_group(*group), delta)[0]) <= total(root) * (1 + 1e-9) + 1e-18


def test_hinge_takes_the_smallest_of_equally_good_steps():
    sample = ScoredTargets(np.array([1, 1]), np.array([[0.0, 0.5]]), None)
    assert OneVsRest(Hinge(), 2).best_step(sample, 0, np.array([0.001, 1.0])) == 1000


def test_log_loss_is_accurate_at_any_score():
    scores = np.concatenate([np.linspace(-50, 50, 2001), [-1e300, -600, 600, 1e300]])
    losses, gradients = LogLoss(2).evaluate(np.ones(2005), scores[None])
    assert_allclose(losses, np.logaddexp(0, -scores), rtol=1e-15, atol=5e-16)
    assert_allclose(gradients[0], -special.expit(-scores), rtol=1e-15, atol=1e-300)
