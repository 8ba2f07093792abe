"""Laws that every loss obeys by itself."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from sklearn import metrics
from tasks import TASKS_OF_EVERY_LOSS, every_loss, every_task

from stagewise.losses import BaseLoss, LeafAssignment, ScoredTargets
from stagewise.losses.choosing import losses_for, make_loss
from stagewise.losses.groups import one_group
from stagewise.losses.hinge import Hinge
from stagewise.losses.huber_centres import huber_centres
from stagewise.losses.labels import PartitionedLabels
from stagewise.losses.logistic import LogLoss
from stagewise.losses.selection import quantiles
from stagewise.losses.stacks import OneVsRest
from stagewise.threads import Threads


def test_no_two_losses_share_a_name():
    def family(kind):
        return {kind}.union(*map(family, kind.__subclasses__()))

    for kind in family(BaseLoss):
        for task, name in itertools.product(kind.tasks, vars(kind).get("names", ())):
            assert losses_for(task)[name] is kind


def draw(task, n_rows=100):
    random = np.random.default_rng(0)
    signal = random.normal(size=n_rows)
    # An automatic scale has a prior, which is no part of the loss.
    params = {"aft_scale": 0.8} if task.loss == "aft" else {}
    loss = task.fit(signal[:, None], signal, n_estimators=1, **params)._loss
    targets, scores = task.make_y(signal), random.normal(size=(loss.n_outputs, n_rows))
    if queries := task.queries(n_rows):
        targets = np.column_stack([targets, queries["groups"]]).astype(float)
    return loss, ScoredTargets(targets, scores, task.as_weights(random.uniform(0.1, 2, n_rows)))


def mean_loss(loss, sample, scores):
    return loss.bind(sample.targets, sample.weights).evaluate(scores)[0]


def differentiate(loss, sample, scores):
    """Return the gradients and the hessians, each of shape (n_outputs, n_rows)."""
    derivatives = loss.new_derivatives(len(sample.targets))
    loss.bind(sample.targets, sample.weights).differentiate(scores, derivatives, Threads(1))
    hessians = np.ones_like(scores) if loss.has_constant_hessian else derivatives[..., 1]
    return derivatives[..., 0], hessians


def nudges(loss, size):
    return size * np.eye(loss.n_outputs)[:, :, None]


def test_every_loss_is_under_the_laws():
    covered = {task.kind._losses.get(task.loss) for task in TASKS_OF_EVERY_LOSS}
    for task in "regression", "classification", "ranking", "survival":
        assert set(losses_for(task).values()) <= covered


# NDCG is a step function of the scores, so it has no finite differences and no line search.
every_continuous_loss = pytest.mark.parametrize(
    "task", [task for task in TASKS_OF_EVERY_LOSS if task.loss != "ndcg"], ids=str
)


@every_continuous_loss
def test_gradients_are_the_finite_differences(task):
    loss, sample = draw(task, 40)
    gradients = differentiate(loss, sample, sample.scores)[0]
    moves = 1e-6 * np.eye(gradients.size).reshape(-1, *gradients.shape)
    above, below = (
        np.array([mean_loss(loss, sample, sample.scores + sign * move) for move in moves])
        for sign in (1, -1)
    )
    per_row = (
        (above - below).reshape(gradients.shape) / 2e-6 * sample.weights.sum() / sample.weights
    )
    assert_allclose(per_row, loss.gradient_scale * gradients, atol=2e-6)


@every_task
def test_hessians_are_the_curvature_or_else_leaves_are_refitted(task):
    loss, sample = draw(task)
    if loss.link.is_log_mean:  # There the hessian is taken at its expectation.
        sample = sample._replace(targets=np.exp(sample.scores.T).reshape(sample.targets.shape))
    gradients, hessians = differentiate(loss, sample, sample.scores)
    first = nudges(loss, 1)[0]
    if task.loss == "hinge":  # It has no curvature and no leaf values.
        assert loss.methods == ("line_search",)
    elif loss.refit_needs_rows:
        newton_steps = -np.average(gradients[:1], 1, sample.weights)
        one_leaf = LeafAssignment(
            np.zeros(100, np.uint32), newton_steps, np.ones(1), np.empty((2, 100)), Threads(1)
        )
        best = sample.scores + first * loss.fit_leaves(sample, 0, one_leaf)
        for move in first * 1e-4, first * -1e-4:
            assert mean_loss(loss, sample, best) < mean_loss(loss, sample, best + move) + 1e-14
    else:
        above, below = (
            differentiate(loss, sample, sample.scores + first * size)[0] for size in (1e-6, -1e-6)
        )
        factor = (
            3 / 2 if task.loss == "log_loss" and loss.supports_vector_leaves else 1
        )  # Friedman's.
        assert_allclose(hessians[0], factor * (above - below)[0] / 2e-6, rtol=1e-5)


@every_loss
def test_a_short_newton_step_lowers_the_loss(task):
    loss, sample = draw(task)
    gradients, hessians = differentiate(loss, sample, sample.scores)
    assert (hessians >= 0).all()
    moved = sample.scores - 0.1 * (gradients / (hessians + 1e-9)).clip(-3, 3)
    assert mean_loss(loss, sample, moved) < mean_loss(loss, sample, sample.scores)


@pytest.mark.parametrize("with_offsets", [False, True])
@every_loss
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
        assert mean_loss(loss, sample, best) < mean_loss(loss, sample, best + nudge) + 1e-13


@every_continuous_loss
def test_no_step_is_better_than_the_best_step(task):
    loss, sample = draw(task)
    noise = np.random.default_rng(1).normal(size=len(sample.targets))
    direction = noise / 5 - differentiate(loss, sample, sample.scores)[0][-1].clip(-3, 3)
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
