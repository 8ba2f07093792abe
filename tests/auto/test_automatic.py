"""The default model: its gains, its promises, and that its result is an ordinary model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import log_loss, mean_squared_error, roc_auc_score
from sklearn.model_selection import KFold, TimeSeriesSplit
from tables import assert_same_trees, ctrl_c, estimator, make_mixed, make_table, raw

import stagewise
from stagewise import Checkpoint, load
from stagewise.auto.effort import EFFORTS
from stagewise.model.forest import add_forests
from stagewise.model.predict.predictor import Predictor


def automatic(n_classes=0, **params):
    return estimator(n_classes, n_estimators="auto", **params)


def make_rich(n_rows, n_classes=0, seed=0):
    """Return a table that needs a difference, a ratio, a pair of categories and spiky values."""
    random = np.random.default_rng(seed)
    numbers = random.uniform(1, 3, size=(n_rows, 4))
    shop, item, code = (random.integers(size, size=n_rows) for size in (33, 3, 36))
    X = pd.DataFrame(numbers, columns=[*"abcd"]).assign(
        shop=[f"s{one}" for one in shop], item=np.array([*"xyz"])[item], code=code * 1.5
    )
    y = 3 * np.sign(X["a"] - X["b"]) + X["c"] / X["d"] + 2 * np.sin(7 * shop * (item + 1) ** 2)
    y = y.to_numpy() + np.sin(code**2) + random.normal(scale=0.3, size=n_rows)
    X.loc[::17, "c"], X["noise"] = np.nan, random.normal(size=n_rows)
    if n_classes:
        y = np.searchsorted(np.quantile(y, np.arange(1, n_classes) / n_classes), y)
    return X, y


def loss_of(model, X, y, **options):
    if hasattr(model, "classes_"):
        return log_loss(y, model.predict_proba(X, **options), labels=model.classes_)
    return mean_squared_error(y, model.predict(X, **options))


@pytest.fixture(scope="module", params=[0, 2, 3])
def fitted(request):
    X, y = make_rich(4000, request.param)
    return automatic(request.param).fit(X[:2500], y[:2500]), X, y


def test_it_beats_a_plain_model_that_chose_its_rounds(fitted):
    model, X, y = fitted
    plain = estimator(len(getattr(model, "classes_", ())), n_estimators=150, cv=3)
    plain.fit(X[:2500], y[:2500])
    assert loss_of(model, X[2500:], y[2500:]) < 0.9 * loss_of(plain, X[2500:], y[2500:])


def test_it_says_what_it_chose(fitted):
    model, _, _ = fitted
    styles, derived = model.params_["styles"], model.params_["derived_inputs"]
    assert any(name.startswith(("a - ", "b - ", "a / b", "b / a")) for name in derived)
    assert any("&" in name for name in derived) or hasattr(model, "classes_")
    assert model.n_estimators_ == max(entry["n_estimators"] for entry in styles)
    n_trees = 5 * sum(entry["n_estimators"] for entry in styles)
    assert model.forest_.count_trees(model.n_estimators_) == n_trees
    assert all(f"Style {entry['style']}: weight" in model.summary() for entry in styles)
    influence = model.relative_influence()
    assert sum(influence.values()) == pytest.approx(100)
    assert influence["noise"] < 3 < min(influence["a"], influence["b"])


def test_rounds_and_curves_keep_their_meaning(fitted):
    model, X, y = fitted
    for n_trees in 1, 7, model.n_estimators_:
        expected = loss_of(model, X[:2500], y[:2500], n_trees=n_trees)
        assert model.train_loss_[n_trees - 1] == pytest.approx(expected, rel=1e-6)
    stages = list(getattr(model, "staged_decision_function", model.staged_predict)(X[:9]))
    assert_array_equal(stages[6], raw(model, X[:9], n_trees=7))
    assert_array_equal(stages[-1], raw(model, X[:9]))
    assert model.best_iteration_ == model.cv_loss_.argmin() + 1
    measure = log_loss if hasattr(model, "classes_") else mean_squared_error
    assert measure(y[:2500], model.oof_prediction_) == pytest.approx(model.cv_loss_.min())
    # One fold's members are a little worse than the mean of all five, and never much better.
    assert 0.85 < model.cv_loss_.min() / loss_of(model, X[2500:], y[2500:]) < 1.6


def test_it_saves_and_reads_any_frame(fitted, tmp_path):
    model, X, _ = fitted
    model.save(tmp_path / "model.json")
    loaded, odd = load(tmp_path / "model.json"), X[:300].copy()
    odd.loc[:5, ["shop", "code", "a", "d"]] = "new", 0.7, np.inf, 0.0
    expected = raw(model, odd)
    assert np.isfinite(expected).all()
    assert_array_equal(raw(loaded, pl.from_pandas(odd.iloc[:, ::-1])), expected)
    assert_array_equal(
        [raw(loaded, odd.iloc[row].to_dict())[0] for row in range(20)], expected[:20]
    )
    assert loaded.params_ == model.params_
    assert loaded.summary() == model.summary()
    assert_array_equal(loaded.oof_prediction_, model.oof_prediction_)


@pytest.mark.parametrize("features", [["a"], ["shop"], ["code"], ["a", "b"], ["item", "c"]])
def test_partial_dependence_is_still_exact(fitted, features):
    model, X, _ = fitted
    grid, values = model.partial_dependence(X[:40], features, grid_resolution=3)
    grids = grid if len(features) > 1 else [grid]
    for point in list(np.ndindex(*map(len, grids)))[::3]:
        changes = {name: entry[at] for name, entry, at in zip(features, grids, point, strict=True)}
        assert_allclose(
            values[point], raw(model, X[:40].assign(**changes)).mean(axis=0), atol=1e-10
        )


def test_friedman_h_is_still_exact(fitted):
    model, X, _ = fitted
    rows = X[:25]

    def centred(*names):
        means = [
            raw(model, rows.assign(**row)).mean(axis=0) for row in rows[[*names]].to_dict("records")
        ]
        return means - np.mean(means, axis=0)

    joint = centred("a", "b")
    expected = np.sqrt(((joint - centred("a") - centred("b")) ** 2).sum(0) / (joint**2).sum(0))
    assert_allclose(model.interaction_strength(rows, ["a", "b"]), expected)


def test_listed_trees_and_the_report(fitted, tmp_path):
    model, X, y = fitted
    width = model.forest_.n_outputs
    assert "(round 1" in model.tree_text(5 * len(model.params_["styles"]) * width - 1)
    assert "(round 2" in model.tree_text(5 * len(model.params_["styles"]) * width)
    assert_array_equal(
        model.tree_table(width - 1)["value"][0], np.ravel(model.forest_.value[0])[-1]
    )
    stagewise.write_report(model, X[:100], y[:100], tmp_path / "report.html")
    assert "Automatic blend" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("n_classes", [0, 3])
def test_threads_and_rows_of_no_weight_change_nothing(n_classes):
    X, y = make_mixed(700, n_classes)
    kept = np.arange(700) % 7 > 0
    expected = automatic(n_classes, n_jobs=1, learning_rate=0.4).fit(X[kept], y[kept])
    model = automatic(n_classes, n_jobs=3, learning_rate=0.4, time_limit=1e6).fit(X, y, kept)
    assert_same_trees(model, expected)
    assert_array_equal(model.cv_loss_, expected.cv_loss_)
    assert model.params_["cut_short"] is False


def test_sparse_equals_dense():
    X, y = make_table(300, 12)
    X[np.abs(X) < 1] = 0
    dense, packed = (
        automatic(learning_rate=0.4).fit(entry, y) for entry in (X, sparse.csr_array(X))
    )
    assert dense.params_["derived_inputs"]
    assert_same_trees(dense, packed)
    assert_array_equal(dense.predict(sparse.csr_array(X)), packed.predict(X))


def test_given_parameters_bind_every_member():
    given = {"max_depth": 2, "min_samples_leaf": 30, "learning_rate": 0.3, "subsample": 1.0}
    given |= {"max_bins": 9, "l2_regularization": 4.0, "max_features": None}
    model = automatic(**given).fit(*make_table(500))
    assert all(
        given.items() <= entry.items() for entry in [model.params_, *model.params_["styles"]]
    )
    forest = model.forest_
    assert np.diff(forest.tree_starts).max() <= 7
    assert forest.rows.min() >= 30
    assert set(forest.rows[forest.tree_starts[:-1]]) == {400}
    assert max(map(len, forest.thresholds)) <= 8


def test_stumps_stay_additive():
    X, y = make_table(400)
    assert automatic(max_depth=1, learning_rate=0.5).fit(X, y).interaction_strength(X, 0) == 0


def test_noise_is_not_learnt_through_categories():
    random = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            name: random.integers(size, size=3000).astype(str)
            for name, size in zip("abc", (32, 400, 1500), strict=True)
        }
    )
    X["size"], y = random.normal(size=3000), random.integers(2, size=3000)
    model = automatic(2).fit(X[:2000], y[:2000])
    assert abs(roc_auc_score(y[:2000], model.oof_prediction_[:, 1]) - 0.5) < 0.05
    assert loss_of(model, X[2000:], y[2000:]) < np.log(2) + 0.005


def test_groups_keep_members_from_memorising_them():
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(80), 8)
    X, y = random.normal(size=(80, 3))[groups], random.normal(size=80)[groups]
    y = y + 0.1 * random.normal(size=len(y))  # Or the rows would be copies, which stay together.
    assert automatic(learning_rate=0.3).fit(X, y).cv_loss_.min() < 0.2 * y.var()
    assert automatic(learning_rate=0.3).fit(X, y, groups=groups).cv_loss_.min() > 0.85 * y.var()


def test_folds_in_time_order_choose_and_all_rows_are_then_fitted():
    X, y = make_table(600)
    y[520:] += 10
    X[:, 1] = np.arange(600)
    model = automatic(cv=TimeSeriesSplit(3), learning_rate=0.3).fit(X, y)
    assert_array_equal(np.isnan(model.oof_prediction_), np.arange(600) < 150)
    assert model.oof_prediction_[520:].mean() < 2
    assert model.predict(X[520:]).mean() > 5
    assert model.params_["members_per_style"] == 1
    assert automatic(cv=KFold(3), learning_rate=0.3).fit(X, y).params_["members_per_style"] == 3


def test_a_long_table_fits_one_fold_but_never_loses_a_large_group(monkeypatch):
    monkeypatch.setitem(EFFORTS, "medium", replace(EFFORTS["medium"], most_rows_for_all_folds=50))
    X, y = make_table(300)
    for groups, n_held, n_trained in (None, 30, 270), (np.arange(300) // 100, 100, 300):
        model = automatic(learning_rate=0.5, subsample=1.0).fit(X, y, groups=groups)
        assert np.isfinite(model.oof_prediction_).sum() == n_held
        assert model.forest_.rows[0] == n_trained


def test_a_validation_set_is_the_judge():
    X, y = make_mixed(900, 2)
    offset, weights = np.linspace(-1, 1, 900), np.linspace(1, 2, 300)
    model = automatic(2, learning_rate=0.3).fit(
        X[:600], y[:600], offset=offset[:600],
        X_val=X[600:], y_val=y[600:], offset_val=offset[600:], sample_weight_val=weights,
    )  # fmt: skip
    assert model.cv_loss_ is model.oof_prediction_ is None
    shares = model.predict_proba(X[600:], offset=offset[600:])
    assert model.validation_loss_.min() == pytest.approx(
        log_loss(y[600:], shares, sample_weight=weights)
    )


@pytest.mark.parametrize(
    ("n_rows", "n_columns", "labels"),
    [(2, 1, [0, 1]), (5, 1, [0, 1, 1, 0, 1]), (5, 3, [*"abcde"]), (80, 1, [0] * 79 + [1])],
)
def test_the_smallest_tables(n_rows, n_columns, labels):
    X, y = make_table(n_rows, n_columns)
    assert np.isfinite(automatic().fit(X, y).predict(X)).all()
    assert_allclose(automatic().fit(X, np.full(n_rows, 3.0)).predict(X), 3)
    assert_allclose(automatic().fit(0 * X, y).predict(X), y.mean(), atol=0.2)
    model = automatic(2).fit(X, labels)
    assert_allclose(model.predict_proba(X).sum(axis=1), 1)
    assert model.classes_.tolist() == sorted(set(labels))


def test_one_row_fits_but_one_group_cannot():
    assert automatic().fit([[1.0]], [3.0]).predict([[2.0]]) == 3
    with pytest.raises(ValueError, match="one group"):
        automatic().fit(*make_table(20), groups=[1] * 20)


def test_scaling_the_target_scales_the_fit():
    X, y = make_table(200)
    expected = automatic(learning_rate=0.4).fit(X, y).predict(X)
    for scale in 2.0**-40, 2.0**100:
        assert_allclose(automatic(learning_rate=0.4).fit(X, y * scale).predict(X) / scale, expected)


@pytest.mark.parametrize("is_validated", [False, True])
def test_a_target_in_large_units_does_not_starve_another(is_validated):
    X, y = make_table(1200)
    both = np.column_stack([y, 1000 * np.random.default_rng(1).normal(size=len(y))])
    held = {"X_val": X[600:900], "y_val": both[600:900]} if is_validated else {}
    model = automatic(learning_rate=0.2).fit(X[:600], both[:600], **held)
    errors = (model.predict(X[900:]) - both[900:]) ** 2
    assert (errors.mean(axis=0) < [0.5, 1.15] * both[900:].var(axis=0)).all()
    assert model.train_loss_[model.best_iteration_ - 1] == pytest.approx(
        mean_squared_error(both[:600], model.predict(X[:600]))
    )


@pytest.mark.parametrize("params", [{}, {"n_estimators": 10**6}, {"n_estimators": 10**6, "cv": 3}])
@pytest.mark.parametrize("limit", [1e-9, 150])
def test_a_time_limit_gives_the_model_so_far(params, limit, monkeypatch):
    ticks = iter(range(10**9))
    for module in "clock", "auto.pilot":
        monkeypatch.setattr(f"stagewise.{module}.now", lambda: next(ticks))
    X, y = make_table(400)
    # On several threads, one fold could use up another's ticks.
    model = automatic(time_limit=limit, n_jobs=1).set_params(**params).fit(X, y)
    assert model.n_estimators_ <= max(1, limit)
    assert next(ticks) < limit + 60
    assert "time limit" in model.summary()
    assert loss_of(model, X, y) < (0.6 if limit > 1 else 1) * y.var()


def test_callbacks_see_turns_and_the_end(tmp_path):
    X, y = make_table(200)
    seen, path = [], tmp_path / "model.json"
    model = automatic(learning_rate=0.3).fit(X, y, callbacks=[seen.append, Checkpoint(path, 10)])
    assert seen[0].round == 1
    assert seen[-1].round == seen[-1].n_rounds == model.n_estimators_
    assert_array_equal(load(path).predict(X), model.predict(X))
    assert automatic().fit(X, y, callbacks=lambda step: step.round >= 4).n_estimators_ == 4
    for params in {}, {"n_estimators": 1000}:
        with pytest.raises(ValueError, match="both fits need a number"):
            model.set_params(warm_start=True, **params).fit(X, y)


def test_the_linear_score_serves_columns_that_are_far_from_zero():
    random = np.random.default_rng(0)
    X = random.normal(size=(2400, 12))
    y = X.sum(axis=1) + random.normal(size=2400)
    near, far = (
        loss_of(automatic().fit(rows[:400], y[:400]), rows[400:], y[400:]) for rows in (X, X + 2000)
    )
    assert far == pytest.approx(near, rel=0.02)


def test_ctrl_c_stops_every_member():
    X, y = make_table(5000)
    automatic().fit(X[:300], y[:300])  # An interrupt may also be lost in the compiler's callbacks.
    with ctrl_c(0.4):
        automatic(learning_rate=1e-5, n_iter_no_change=None, n_jobs=3).fit(X, y)


@pytest.mark.parametrize("n_classes", [0, 3])
def test_added_forests_predict_the_weighted_sum(n_classes):
    X, y = make_table(300, n_classes=n_classes, missing=0.1)
    models = [
        estimator(n_classes, n_estimators=rounds, max_bins=bins, max_depth=depth).fit(X, y)
        for rounds, bins, depth in [(3, 20, 2), (9, None, None), (5, 255, 4)]
    ]
    weights, zero = [0.5, 0.2, 0.7], np.zeros(max(1, n_classes))
    forest = add_forests(zero, [(m.forest_, w) for m, w in zip(models, weights, strict=True)])
    table = models[0].schema_.read(models[0]._open(X))
    for n_rounds in 2, 4, 9:
        expected = sum(
            weight * (raw(m, X, n_trees=min(n_rounds, m.n_estimators_)) - raw(m, X, n_trees=0))
            for m, weight in zip(models, weights, strict=True)
        )
        found = Predictor(forest).scores(table, None, n_rounds, 1)
        assert_allclose(found.T.squeeze(), expected, atol=1e-12)
