"""The survival estimator, against slow formulas that share no code with it."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats
from sklearn.model_selection import cross_val_score

from stagewise import GradientBoostingSurvival, load
from stagewise.evaluation.survival import concordance
from stagewise.losses.aft import AcceleratedFailure
from stagewise.losses.cox import Cox
from stagewise.threads import Threads

REFERENCE, SAVED = Path(__file__).parents[1] / "reference", Path(__file__).parents[1] / "saved"
NOISES = {"normal": stats.norm, "logistic": stats.logistic, "extreme": stats.gumbel_l}
KINDS = {"cox": {}} | {name: {"loss": "aft", "aft_distribution": name} for name in NOISES}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
both_losses = pytest.mark.parametrize("loss", ["cox", "aft"])


def location(X):
    return 3 + X[:, 0] - 0.7 * (X[:, 1] > 0)


def draw(n_rows=300, noise="extreme", seed=0, tied=False):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, 3))
    lives = np.exp(location(X) + 0.6 * NOISES[noise].rvs(size=n_rows, random_state=random))
    ends = random.exponential(50, n_rows)
    times = np.minimum(lives, ends)
    return X, np.column_stack([np.floor(times / 4) if tied else times, lives <= ends])


def small(**params):
    return GradientBoostingSurvival(**{"n_estimators": 10, "max_depth": 3, **params})


def cox_loss(y, scores, weights):
    total = 0.0
    for row in np.flatnonzero(y[:, 1]):
        at_risk = y[:, 0] >= y[row, 0]
        total += weights[row] * special.logsumexp(scores[at_risk] - scores[row], b=weights[at_risk])
    return total / weights.sum()


def grouped_loss(y, scores, weights):
    """Search for each period's best baseline hazard, and add up the rows' losses there."""

    def period_loss(log_hazard, dies, survives):
        logs = scores + log_hazard
        small = np.minimum(logs[dies], -40)  # Where `1 - exp(-x)` is `x`, which could underflow.
        deaths = small + 40 + np.log(-np.expm1(-np.exp(np.clip(logs[dies], -40, 40))))
        return weights[survives] @ np.exp(logs[survives]) - weights[dies] @ deaths

    total = 0.0
    for time in np.unique(y[y[:, 1] > 0, 0]):
        dies = (y == (time, 1)).all(1)
        if (survives := (y[:, 0] >= time) & ~dies).any():
            top = scores[survives].max()
            found = optimize.minimize_scalar(
                lambda shift, *rows, top=top: period_loss(shift - top, *rows),
                bounds=(-60, 10),
                args=(dies, survives),
                options={"xatol": 1e-10},
            )
            total += found.fun
    return total / weights.sum()


def kaplan_meier(y, weights, times):
    steps = np.unique(y[y[:, 1] > 0, 0])
    hazards = np.array([weights @ (y == (t, 1)).all(1) / (weights @ (y[:, 0] >= t)) for t in steps])
    return np.array([np.prod(1 - hazards[steps <= time]) for time in times])


def draw_periods(n_rows, seed):
    """Proportional hazards with a log ratio of `X[:, 0] + X[:, 1] / 2`, seen once a period."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, 2))
    lives = np.ceil(2.5 * (random.exponential(size=n_rows) / np.exp(X @ [1, 0.5])) ** 0.7)
    ends = random.integers(2, 8, n_rows)
    return X, np.column_stack([np.minimum(lives, ends), lives <= ends])


def aft_loss(y, scores, weights, noise, scale):
    law, logs = NOISES[noise](scores, scale), np.log(y[:, 0])
    return -np.average(np.where(y[:, 1], law.logpdf(logs), law.logsf(logs)), weights=weights)


def finite_differences(function, scores, weights):
    nudges = 1e-5 * np.eye(len(scores))
    rises = np.array([function(scores + nudge) - function(scores - nudge) for nudge in nudges])
    return rises / 2e-5 * weights.sum() / weights


def aft(noise, scale):
    return AcceleratedFailure(aft_distribution=noise, aft_scale=scale)


def differentiate(loss, y, scores, weights):
    derivatives = loss.new_derivatives(len(y))
    value = loss.bind(y, weights).differentiate(scores[None], derivatives, Threads(1))
    return value, *derivatives[0].T


@pytest.mark.parametrize(("size", "shift"), [(1, 0), (1, 1e3), (140, 0), (700, 0)])
def test_cox_loss_and_gradients_with_ties_weights_and_huge_scores(size, shift):
    y, random = draw(25, tied=True)[1], np.random.default_rng(1)
    scores, weights = shift + size * random.uniform(-1, 1, 25), random.uniform(0.1, 3, 25)
    value, gradients, hessians = differentiate(Cox(), y, scores, weights)
    assert value == pytest.approx(cox_loss(y, scores, weights), rel=1e-12)
    expected = finite_differences(lambda values: cox_loss(y, values, weights), scores, weights)
    assert_allclose(gradients, expected, atol=1e-5)
    assert (np.abs(gradients) <= 3.000001 * hessians).all()


@pytest.mark.parametrize(("size", "shift"), [(0.01, 0), (1, 0), (1, 1e3), (8, 0), (700, 0)])
@pytest.mark.parametrize("last_event", [0, 1])
def test_grouped_loss_and_gradients_with_weights_and_huge_scores(size, shift, last_event):
    y, random = draw(25, tied=True)[1], np.random.default_rng(1)
    y[y[:, 0] == y[:, 0].max(), 1] = last_event
    scores, weights = shift + size * random.uniform(-1, 1, 25), random.uniform(0.1, 3, 25)
    value, gradients, hessians = differentiate(Cox(cox_ties="grouped"), y, scores, weights)
    assert value == pytest.approx(grouped_loss(y, scores, weights), rel=1e-9)
    expected = finite_differences(lambda moved: grouped_loss(y, moved, weights), scores, weights)
    assert_allclose(gradients, expected, atol=1e-5)
    assert (np.abs(gradients) <= 3.000001 * hessians).all()


@pytest.mark.parametrize("noise", NOISES)
def test_aft_loss_and_hessians(noise):
    y, random = draw(30)[1], np.random.default_rng(1)
    scores, weights = random.normal(3, 1, 30), random.uniform(0.1, 3, 30)
    loss = aft(noise, 0.8)
    value, gradients, hessians = differentiate(loss, y, scores, weights)
    assert value == pytest.approx(aft_loss(y, scores, weights, noise, 0.8), rel=1e-11)
    above, below = (differentiate(loss, y, scores + values, weights)[1] for values in (1e-5, -1e-5))
    floor = (noise != "normal") * np.abs(gradients) / 4 / 0.8
    assert_allclose(hessians, np.maximum((above - below) / 2e-5, floor), atol=1e-6)


def test_normal_tail_is_accurate_far_out():
    z = np.concatenate([np.linspace(-30, 30, 601), [-700, 700]])
    y = np.column_stack([np.ones(len(z)), np.zeros(len(z))])
    value, gradients, _ = differentiate(aft("normal", 1.0), y, -z, None)
    assert value == pytest.approx(-stats.norm.logsf(z).mean(), rel=1e-12)
    hazards = np.exp(stats.norm.logpdf(z) - stats.norm.logsf(z))
    assert_allclose(-gradients, hazards, rtol=1e-10, atol=1e-300)


@pytest.mark.parametrize("scale", ["auto", 0.01])
@pytest.mark.parametrize("noise", NOISES)
def test_aft_stays_finite_at_huge_scores(noise, scale):
    y, scores = draw(40)[1], np.linspace(-700, 700, 40)
    value, gradients, hessians = differentiate(aft(noise, scale), y, scores, None)
    assert np.isfinite([value, *gradients, *hessians]).all()
    assert (hessians >= 0).all()


@pytest.mark.parametrize("noise", NOISES)
def test_aft_without_splits_is_the_maximum_likelihood_fit(noise):
    (X, y), weights = draw(500, noise), np.arange(500) % 3 + 1.0
    model = small(**KINDS[noise]).fit(np.zeros((500, 1)), y, weights, offset=X[:, 0])
    best = optimize.minimize(
        lambda values: aft_loss(y, values[0] + X[:, 0], weights, noise, np.exp(values[1])), [3, 0]
    )
    found = model.decision_function([[0]], offset=[0])[0], np.log(model.scale_)
    assert_allclose(found, best.x, atol=2e-3)
    assert model.train_loss_[-1] == pytest.approx(best.fun, abs=1e-5)


def test_sampled_scale_holds_up_with_rare_events():
    X, y = draw(40_000, "normal")
    y = np.column_stack([np.minimum(y[:, 0], 1.2), y[:, 1] * (y[:, 0] < 1.2)])
    objective = AcceleratedFailure().bind(y, None)
    assert y[:, 1].mean() < 0.03
    assert objective.find_scale(location(X)) == pytest.approx(0.6, rel=0.1)


def test_cox_curve_without_splits_or_ties_is_nelson_aalen():
    y, weights = draw()[1], np.arange(300) % 4 + 0.5
    model = small().fit(np.zeros((300, 1)), y, weights)
    times = np.unique(y[y[:, 1] > 0, 0])
    jumps = [weights @ (y == (time, 1)).all(1) / (weights @ (y[:, 0] >= time)) for time in times]
    assert_allclose(model.predict_survival([[0]], times)[0], np.exp(-np.cumsum(jumps)))


@pytest.mark.parametrize("method", ["newton", "friedman"])
def test_cox_curve_without_splits_in_periods_is_kaplan_meier(method):
    y, weights = draw(tied=True)[1], np.arange(300) % 4 + 0.5
    model = small(method=method).fit(np.zeros((300, 1)), y, weights)
    times = np.unique(y[y[:, 1] > 0, 0])
    assert_array_equal(model.times_, times)
    assert_allclose(model.predict_survival([[0]])[0], kaplan_meier(y, weights, times), atol=1e-12)
    assert_allclose(model.predict_survival([[0]], times + 0.5), model.predict_survival([[0]]))


@pytest.mark.parametrize(
    ("params", "tolerance"),
    [
        ({}, 0.05),
        ({"n_estimators": 100, "max_depth": 2}, 0.05),
        ({"method": "friedman", "cox_ties": "grouped"}, 0.05),
        ({"method": "friedman"}, 0.1),  # One factor only roughly undoes Breslow's shrinkage.
    ],
    ids=["default", "fixed", "friedman grouped", "friedman"],
)
@pytest.mark.parametrize("is_adjusted", [False, True], ids=["plain", "weights and offsets"])
def test_curves_in_whole_periods_match_kaplan_meier_in_each_risk_group(
    params, tolerance, is_adjusted
):
    (X, y), (new, new_y), times = draw_periods(4000, 0), draw_periods(12_000, 1), [1, 2, 3, 5]
    model, groups = GradientBoostingSurvival(**params), np.digitize(new @ [1, 0.5], [-1, 0, 1])
    if is_adjusted:
        # Half of the early events are left out, and the weights make up for them.
        is_early = (y == (1, 1)).all(1)
        weights = np.where(is_early, np.arange(4000) % 2 * 2.0, 1.0) / 1.5
        model.fit(X[:, :1], y, weights, offset=X[:, 1] / 2)
        curves = model.predict_survival(new[:, :1], times, offset=new[:, 1] / 2)
    else:
        curves = model.fit(X, y).predict_survival(new, times)
    for rows in groups == np.arange(4)[:, None]:
        seen = kaplan_meier(new_y[rows], np.ones(rows.sum()), times)
        assert_allclose(curves[rows].mean(axis=0), seen, atol=tolerance)


@pytest.mark.parametrize("n_estimators", ["auto", 200])
def test_whole_periods_do_not_shrink_a_hazard_ratio(n_estimators):
    random = np.random.default_rng(0)
    treated = random.integers(2, size=(6000, 1))
    lives = np.ceil(random.exponential(3 / np.exp(1.5 * treated[:, 0])))
    y = np.column_stack([np.minimum(lives, 4), lives <= 4])
    model = GradientBoostingSurvival(n_estimators=n_estimators).fit(treated, y)
    assert np.diff(model.decision_function([[0], [1]])) == pytest.approx(1.5, abs=0.1)


def test_rule_for_ties_suits_the_times_and_method_unless_it_is_given():
    (X, y), tied = draw(), draw(tied=True)[1]
    for params, targets, rule in (
        ({}, y, "breslow"),
        ({}, tied, "grouped"),
        ({"method": "friedman"}, tied, "breslow"),
        ({"method": "friedman", "cox_ties": "grouped"}, tied, "grouped"),
        ({"cox_ties": "breslow"}, tied, "breslow"),
    ):
        model = small(**params).fit(X, targets)
        oracle = grouped_loss if rule == "grouped" else cox_loss
        expected = oracle(targets, model.decision_function(X), np.ones(300))
        assert model.params_["cox_ties"] == rule
        assert model.train_loss_[-1] == pytest.approx(expected)
        assert model.evaluate(X, targets).loss == pytest.approx(expected)
        assert model.evaluate(X, targets * [1, 0]).loss == 0


def test_model_saved_before_grouped_times_keeps_its_curves_and_its_rule():
    model = load(SAVED / "cox_version3.json")
    rows = pd.read_csv(SAVED / "cox_version3.csv")
    assert_allclose(model.predict(rows), rows["risk"], rtol=1e-12)
    assert_allclose(model.predict_survival(rows, [1, 3]), rows[["after_1", "after_3"]], rtol=1e-12)
    X, y = draw_periods(200, 0)
    model.set_params(warm_start=True, n_estimators=4).fit({"x": X[:, 0]}, y)
    assert model.params_["cox_ties"] == "breslow"


def test_long_tables_curve_is_close_to_nelson_aalen():
    y = draw(60_000)[1]
    y = y[np.argsort(y[:, 0])]
    expected = np.exp(-np.cumsum(y[:, 1] / np.arange(60_000, 0, -1)))
    model = small(n_estimators=1).fit(
        np.zeros((60_000, 1)), np.random.default_rng(0).permutation(y)
    )
    assert_allclose(model.predict_survival([[0]], y[:, 0])[0], expected, atol=3e-3)


@pytest.mark.parametrize("name", ["cox", "normal"])
def test_default_fit_finds_the_true_curves(name):
    noise = "extreme" if name == "cox" else name
    (X, y), (new, new_y) = draw(1000, noise), draw(500, noise, seed=1)
    model, times = GradientBoostingSurvival(**KINDS[name]).fit(X, y), np.array([40, 0, 5, 15])
    truth = NOISES[noise].sf((np.log(times + 1e-300) - location(new)[:, None]) / 0.6)
    assert np.abs(model.predict_survival(new, times) - truth).mean() < 0.035
    assert model.score(new, new_y) > concordance(new_y, -location(new), None) - 0.015
    curves = model.predict_survival(new)
    assert curves.shape == (500, 100)
    assert (np.diff(curves) <= 0).all()
    if name == "cox":
        assert_allclose(model.predict(new), np.exp(model.decision_function(new)))
    else:
        assert model.scale_ == pytest.approx(0.6, rel=0.1)
        assert_allclose(model.predict_survival(new[:5], model.predict(new[:5])).diagonal(), 0.5)


@pytest.mark.parametrize("held_out", ["cv", "validation"])
def test_scale_comes_from_held_out_rows(held_out):
    (X, y), (new, new_y) = draw(600, "normal"), draw(600, "normal", seed=1)
    params = {"loss": "aft", "max_depth": 8, "learning_rate": 0.5}
    held = {"X_val": new, "y_val": new_y} if held_out == "validation" else {}
    model = small(**params, cv=None if held else 3).fit(X, y, **held)
    assert small(**params, n_estimators=model.best_iteration_).fit(X, y).scale_ < 0.6 < model.scale_


@pytest.mark.parametrize("name", ["coxph", "coxph_untied"])
def test_friedman_reaches_gbms_training_loss(name):
    run = json.loads((REFERENCE / "gbm_runs.json").read_text())[name]
    table = pd.read_csv(REFERENCE / run["file"])
    X, y, ones = table[run["features"]], table[run["target"]].to_numpy(), np.ones(len(table))
    model = GradientBoostingSurvival(
        method="friedman", n_estimators=20, max_leaf_nodes=4, min_samples_leaf=10
    ).fit(X, y)
    ours = cox_loss(y, model.decision_function(X), ones)
    assert model.train_loss_[-1] == pytest.approx(ours)
    assert ours <= 1.02 * cox_loss(y, np.array(run["fitted"]), ones)
    assert 2 * ours / y[:, 1].mean() <= 1.02 * run["train_error"][-1]


@pytest.mark.parametrize("weighted", [False, True])
def test_concordance_equals_a_loop_over_pairs(weighted):
    X, y = draw(120, tied=True)
    risks, weights = np.round(-X[:, 0], 1), np.exp(X[:, 2] * weighted)
    right = total = 0.0
    for one in np.flatnonzero(y[:, 1]):
        for other, (time, event) in enumerate(y):
            if time > y[one, 0] or (time == y[one, 0] and not event):
                total += weights[one] * weights[other]
                right += (
                    weights[one] * weights[other] * np.heaviside(risks[one] - risks[other], 0.5)
                )
    assert concordance(y, risks, weights if weighted else None) == pytest.approx(right / total)
    assert np.isnan(concordance(np.ones((3, 2)), np.arange(3.0), None))


@both_losses
def test_evaluation(loss):
    (X, y), (new, new_y), weights = draw(), draw(100, seed=1), np.arange(100) % 3 + 1.0
    model = small(loss=loss).fit(X, y)
    report, scores = model.evaluate(new, new_y, weights), model.decision_function(new)
    if loss == "cox":
        expected = cox_loss(new_y, scores, weights), cox_loss(new_y, 0 * scores, weights)
    else:
        plain = optimize.minimize(
            lambda values: aft_loss(new_y, values[0], weights, "normal", np.exp(values[1])), [3, 0]
        )
        expected = aft_loss(new_y, scores, weights, "normal", model.scale_), plain.fun
    assert (report.loss, report.baseline["loss"]) == pytest.approx(expected, abs=1e-5)
    assert report.headline["concordance"] == model.score(new, new_y, weights) > 0.7
    assert json.loads(json.dumps(report.to_dict()))["n_events"] == new_y[:, 1].sum()
    assert "100 weighted rows" in repr(report)
    assert model.evaluate(new, new_y, n_trees=0).concordance == 0.5
    assert "undefined" in repr(model.evaluate(new, new_y * [1, 0]))
    assert np.isfinite(model.evaluate(new[:1], [[0, 1]]).loss)


@pytest.mark.parametrize(("loss", "tied"), [("cox", False), ("cox", True), ("aft", False)])
def test_no_skill_loss_has_the_offsets(loss, tied):
    (X, y), ones = draw(tied=tied), np.ones(300)
    offset = X[:, 0] if loss == "aft" else -X[:, 0]
    report = small(loss=loss).fit(X, y, offset=offset).evaluate(X, y, offset=offset)
    if loss == "cox":
        expected = (grouped_loss if tied else cox_loss)(y, offset, ones)
    else:
        expected = optimize.minimize(
            lambda at: aft_loss(y, at[0] + offset, ones, "normal", np.exp(at[1])), [3, 0]
        ).fun
    assert report.baseline["loss"] == pytest.approx(expected, abs=1e-5)


@both_losses
def test_whole_weights_choose_the_tie_rule_and_the_subsample_as_repeated_rows_do(loss):
    (X, y), counts, kind = draw(3000, tied=True), np.arange(3000) % 4, {"loss": loss}
    weighted = small(**kind).fit(X, y, counts)
    repeated = small(**kind).fit(X.repeat(counts, 0), y.repeat(counts, 0))
    assert_allclose(weighted.train_loss_, repeated.train_loss_)
    assert_allclose(weighted.predict_survival(X[1::4]), repeated.predict_survival(X[1::4]))


@every_kind
@pytest.mark.parametrize("unit", [1e-12, 1e30])
def test_unit_of_time_and_level_of_offsets_change_nothing(kind, unit):
    X, y = draw(tied=True)
    assert (y[:, 0] == 0).any()
    plain = small(**kind).fit(X, y, offset=X[:, 2] / 4)
    moved = small(**kind).fit(X, y * [unit, 1], offset=X[:, 2] / 4 + 1e3)
    assert_allclose(
        moved.predict_survival(X, offset=X[:, 2] / 4 + 1e3),
        plain.predict_survival(X, offset=X[:, 2] / 4),
        atol=1e-6,
    )


@both_losses
def test_saved_model_evaluates_alike_in_stages(loss, tmp_path):
    X, y = draw(tied=True)
    model = small(loss=loss).fit(X, y)
    model.save(tmp_path / "model.json")
    loaded = load(tmp_path / "model.json")
    assert loaded.evaluate(X, y).to_dict() == model.evaluate(X, y).to_dict()
    stages = list(loaded.staged_decision_function(X))
    assert_array_equal(stages[4], model.decision_function(X, n_trees=5))


@pytest.mark.parametrize(
    ("loss", "name", "edit"),
    [
        ("cox", "log_hazard", lambda values: values[1:]),
        ("cox", "log_hazard", np.negative),
        ("cox", "event_times", np.flip),
        ("cox", "slope", np.negative),
        ("cox", "times", lambda values: values[:0]),
        ("aft", "scale", np.negative),
        ("aft", "instant", lambda values: values * np.nan),
    ],
)
def test_file_with_malformed_curves_is_refused(loss, name, edit, tmp_path):
    model = small(loss=loss).fit(*draw(tied=True))
    learnt = model._model.learnt
    model._model = dataclasses.replace(model._model, learnt=learnt | {name: edit(learnt[name])})
    model.save(tmp_path / "model.json")
    with pytest.raises(ValueError, match="not a valid model: its survival curves"):
        load(tmp_path / "model.json")


@every_kind
@pytest.mark.parametrize("params", [{}, {"n_estimators": 20, "cv": 5, "method": "friedman"}])
@pytest.mark.parametrize("times", [[1, 0, 3, 4, 5], [2, 2, 2, 2, 2]])
def test_five_rows_and_folds_without_events(kind, params, times):
    X, y = np.arange(5.0)[:, None], np.column_stack([times, [0, 1, 0, 0, 0]])
    model = GradientBoostingSurvival(**kind, **params).fit(X, y)
    curves = model.predict_survival(X, [0, 2, 9])
    assert ((curves >= 0) & (curves <= 1)).all()
    assert np.isfinite([*model.cv_loss_, *model.predict(X), *model.oof_prediction_]).all()


def test_forms_of_the_target_give_one_model():
    X, y = draw(tied=True)
    days, events = y[:, 0].astype(int), y[:, 1] > 0
    spans = (24 * days).astype("m8[h]").astype("m8[us]")
    frame = pd.DataFrame({"time": spans, "event": events})
    expected = small(loss="aft").fit(X, y).predict_survival(X, [1, 3])
    for form in (
        frame,
        frame.to_numpy(),
        pl.DataFrame({"time": spans, "event": events}),
        pd.DataFrame({"time": days, "event": events}).convert_dtypes(),
        {"time": spans, "event": events},
        list(zip(days.tolist(), events.tolist(), strict=True)),
        np.rec.fromarrays([events, days], names="event,time"),
        np.rec.fromarrays([days, events.astype(int)], names="time,event"),
    ):
        model = small(loss="aft").fit(X, form)
        assert_array_equal(model.predict_survival(X, pd.to_timedelta([24, 72], "h")), expected)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda y: y[:, 0], "two columns"),
        (lambda y: np.hstack([y, y]), "but has 4"),
        (lambda y: (y[:, 0], y[:, 1]), "two columns"),
        (lambda y: y[1:], "300 rows"),
        (lambda y: y[:, ::-1], "swapped"),
        (lambda y: {"event": y[:, 1] > 0, "time": y[:, 0].astype(int).astype("m8[D]")}, "swapped"),
        (lambda y: np.add(y, [0, 1]), "such as 2.*status == 2"),
        (lambda y: y * [1, 0], "no events"),
        (lambda y: y * [-1, 1], "300 negative"),
        (lambda y: y * [np.nan, 1], "time column contains NaN"),
        (lambda y: y * [0, 1], "needs a positive time"),
        (lambda y: {"time": y[:, 0].astype(int).astype("M8[D]"), "event": y[:, 1]}, "holds dates"),
        (lambda y: pd.DataFrame({"time": y[:, 0], "event": "dead"}), "event column must hold"),
    ],
)
def test_bad_targets_are_named(edit, message):
    X, y = draw()
    with pytest.raises(ValueError, match=message):
        small(loss="aft").fit(X, edit(y))


def test_bad_arguments_are_named():
    X, y = draw()
    with pytest.raises(ValueError, match="aft_scale has no effect"):
        small(aft_scale=1.0).fit(X, y)
    with pytest.raises(ValueError, match="exposure"):
        small().fit(X, y, exposure=np.ones(300))
    model = small(loss="aft", aft_scale=2).fit(X, y)
    assert model.scale_ == 2
    for times in [-1], [np.nan], [], [[1, 2]]:
        with pytest.raises(ValueError, match="times"):
            model.predict_survival(X, times)


@pytest.mark.parametrize("name", ["cox", "extreme"])
def test_partial_dependence_of_the_response_averages_predictions(name):
    X, y = draw()
    model = small(**KINDS[name]).fit(X, y)
    found = model.partial_dependence(X, 0, scale="response")
    X[:, 0] = np.ravel(found.grid)[0]
    assert_allclose(np.ravel(found.values)[0], model.predict(X).mean())


def test_scikit_learn_scores_by_concordance():
    assert cross_val_score(small(), *draw(), cv=2).min() > 0.7
