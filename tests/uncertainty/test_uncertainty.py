"""Prediction intervals and sets."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import TimeSeriesSplit

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor, Loss, load
from stagewise.model.calibration import Scores
from stagewise.uncertainty.conformal import conformal_quantile

QUICK = {"n_estimators": 30, "learning_rate": 0.3, "max_depth": 3, "n_jobs": 1}
TRAIN, TEST = slice(4000), slice(4000, None)


def regressor(**params):
    return GradientBoostingRegressor(**{**QUICK, "cv": 5, **params})


def classifier(**params):
    return GradientBoostingClassifier(**{**QUICK, "cv": 5, **params})


def make_noisy(n_rows=14_000, seed=0):
    """The noise grows elevenfold along a column that says nothing of the mean."""
    random = np.random.default_rng(seed)
    X = random.uniform(-2, 2, (n_rows, 4))
    return X, 2 * X[:, 0] + 0.5 * np.exp(0.6 * X[:, 1]) * random.normal(size=n_rows)


def make_classes(n_classes):
    X = make_noisy()[0]
    noise = np.random.default_rng(1).gumbel(size=(len(X), n_classes))
    return X, (X[:, :n_classes] + noise).argmax(axis=1)


def hits(bounds, y):
    return (bounds[:, 0] <= y) & (y <= bounds[:, 1])


def by_fifths(values, key):
    return values[np.argsort(key)].reshape(5, -1).mean(axis=1)


class Squares(Loss):
    def value(self, y, raw):
        return (raw - y) ** 2 / 2

    def gradient(self, y, raw):
        return raw - y

    def hessian(self, y, raw):
        return np.ones(len(y))


@pytest.mark.parametrize("source", ["default", "cv", "time", "validation", "calibrate"])
def test_widths_follow_the_noise_whatever_held_the_rows_out(source):
    X, y = make_noisy()
    first, rest = (X[:2000], y[:2000]), (X[2000:4000], y[2000:4000])
    model = {
        "default": lambda: GradientBoostingRegressor(learning_rate=0.3).fit(X[TRAIN], y[TRAIN]),
        "cv": lambda: regressor().fit(X[TRAIN], y[TRAIN]),
        "time": lambda: regressor(cv=TimeSeriesSplit(2)).fit(X[TRAIN], y[TRAIN]),
        "validation": lambda: regressor(cv=None).fit(*first, X_val=rest[0], y_val=rest[1]),
        "calibrate": lambda: regressor(cv=None).fit(*first).calibrate(*rest),
    }[source]()
    bounds = model.predict_interval(X[TEST])
    assert bounds.shape == (10_000, 2)
    assert hits(bounds, y[TEST]).mean() == pytest.approx(0.905, abs=0.02)
    assert_allclose(by_fifths(hits(bounds, y[TEST]), X[TEST, 1]), 0.9, atol=0.055)
    one_width = 2 * np.quantile(np.abs(y[TEST] - model.predict(X[TEST])), 0.9)
    assert np.diff(bounds).mean() < one_width


@pytest.mark.parametrize("n_rows", [19, 150])
def test_calibration_covers_on_average_even_with_few_rows(n_rows):
    X, y = make_noisy()
    model, found = regressor(cv=None).fit(X[:1000], y[:1000]), []
    for rows in np.random.default_rng(0).integers(1000, 12_000, (3000 // n_rows + 20, n_rows)):
        bounds = model.calibrate(X[rows], y[rows]).predict_interval(X[12_000:])
        found.append(hits(bounds, y[12_000:]).mean())
    assert 0.885 < np.mean(found) < 0.92


def test_limits_are_conformal_quantiles():
    values = np.arange(1.0, 20)
    for weights in None, np.full(19, 0.25):
        limits = [
            conformal_quantile(Scores(values, weights), risk) for risk in (0.04, 0.05, 1 - 0.9, 0.5)
        ]
        assert limits == [None, 19, 18, 10]
    assert conformal_quantile(Scores(values, np.where(values > 10, 1, 0.01)), 0.5) == 15


def test_skewed_noise_gives_skewed_intervals():
    X = make_noisy()[0]
    y = X[:, 0] + np.random.default_rng(1).exponential(size=len(X))
    model = regressor().fit(X[TRAIN], y[TRAIN])
    low, high = model.predict_interval(X[TEST], 0.8).T
    assert_allclose([(y[TEST] < low).mean(), (y[TEST] > high).mean()], 0.1, atol=0.02)
    assert (high - model.predict(X[TEST])).mean() > 1.3 * (model.predict(X[TEST]) - low).mean()


@pytest.mark.parametrize("kind", ["noisy", "counts", "capped"])
def test_higher_coverages_give_wider_intervals(kind):
    X, y = make_noisy(4500)
    counts = np.random.default_rng(0).poisson(np.exp(X[:, 0]))
    y = {"noisy": y, "counts": counts, "capped": y.clip(-3, 3.5)}[kind]
    model = regressor(loss="poisson" if kind == "counts" else "ls").fit(X[TRAIN], y[TRAIN])
    levels = 1 - np.geomspace(0.99, 1e-4, 60)
    bounds = np.array([model.predict_interval(X[TEST], level) for level in levels])
    assert (bounds[..., 0] <= bounds[..., 1]).all()
    assert (bounds[1:, :, 0] <= bounds[:-1, :, 0]).all()
    assert (bounds[1:, :, 1] >= bounds[:-1, :, 1]).all()
    assert np.isfinite(bounds[levels < 0.999]).all()
    assert np.isinf(bounds[-1, :, 1]).all()


@pytest.mark.parametrize(
    "params",
    [
        {"loss": "absolute_error"},
        {"loss": "huber"},
        {"loss": "quantile", "quantile": 0.9},
        {"loss": "quantile", "quantile": [0.9, 0.1, 0.5]},
        {"loss": Squares()},
        {"method": "friedman"},
    ],
    ids=str,
)
def test_any_loss_gets_intervals_that_survive_saving(params, tmp_path):
    X, y = make_noisy()
    model = regressor(**params).fit(X[TRAIN], y[TRAIN])
    bounds = model.predict_interval(X[TEST])
    assert hits(bounds, y[TEST]).mean() == pytest.approx(0.9, abs=0.02)
    model.save(tmp_path / "model.json")
    for copy in load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.predict_interval(X[TEST]), bounds)
        again = copy.calibrate(X[TEST], y[TEST]).predict_interval(X[TEST], 0.5)
        assert hits(again, y[TEST]).mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("loss", "rate"), [("poisson", 0.05), ("poisson", 3), ("tweedie", 0.5), ("gamma", 1)]
)
def test_log_links_stay_above_zero_and_follow_exposure(loss, rate):
    X, random = make_noisy()[0], np.random.default_rng(1)
    exposure = np.exp(random.uniform(-1.5, 1.5, len(X)))
    mean = rate * exposure * np.exp(0.7 * X[:, 0])
    counts = random.poisson(mean)
    y = {"poisson": counts, "tweedie": random.gamma(counts), "gamma": random.gamma(3, mean)}[loss]
    model = regressor(loss=loss).fit(X[TRAIN], y[TRAIN], exposure=exposure[TRAIN])
    bounds = model.predict_interval(X[TEST], exposure=exposure[TEST])
    assert bounds.min() >= 0
    assert 0.88 < hits(bounds, y[TEST]).mean() < 0.95
    for key in exposure, mean:
        assert by_fifths(hits(bounds, y[TEST]), key[TEST]).min() > 0.85
    longer = model.predict_interval(X[TEST], exposure=10 * exposure[TEST])
    assert longer[:, 1].mean() > 4 * bounds[:, 1].mean()
    with pytest.raises(ValueError, match="fitted with an exposure"):
        model.predict_interval(X)


def test_each_target_has_its_own_interval():
    X, y = make_noisy()
    Y = np.column_stack([y, 1000 * np.random.default_rng(1).normal(X[:, 2])])
    bounds = regressor().fit(X[TRAIN], Y[TRAIN]).predict_interval(X[TEST])
    assert bounds.shape == (10_000, 2, 2)
    assert_allclose(hits(bounds, Y[TEST]).mean(axis=0), 0.9, atol=0.02)


def test_coverage_is_weighted_and_weightless_rows_count_for_nothing():
    X, y = make_noisy()
    weights = np.where(np.abs(y - 2 * X[:, 0]) > 1, 5.0, 1.0) * (np.arange(len(y)) % 7 > 0)
    X_train, y_train, given = X[TRAIN], y[TRAIN], weights[TRAIN]
    model = regressor().fit(X_train, y_train, given)
    bounds = model.predict_interval(X[TEST])
    assert np.average(hits(bounds, y[TEST]), weights=weights[TEST]) == pytest.approx(0.9, abs=0.025)
    without = regressor().fit(X_train[given > 0], y_train[given > 0], given[given > 0])
    assert_array_equal(without.predict_interval(X[TEST]), bounds)
    scaled = [
        model.calibrate(X[TEST], y[TEST], weights[TEST] * scale).predict_interval(X_train)
        for scale in (1, 2.0**-30)
    ]
    assert_array_equal(*scaled)


@pytest.mark.parametrize(("scale", "shift"), [(1e-12, 0), (1e30, 0), (1, 1e9)])
def test_intervals_follow_the_unit_of_y(scale, shift):
    X, y = make_noisy(1000)
    bounds = regressor().fit(X, y * scale + shift).predict_interval(X)
    assert_allclose((bounds - shift) / scale, regressor().fit(X, y).predict_interval(X), atol=1e-3)


def test_one_wild_target_does_not_widen_the_rest():
    X, y = make_noisy()
    model = regressor(cv=None).fit(X[TRAIN], y[TRAIN])
    usual = np.diff(model.calibrate(X[TEST], y[TEST]).predict_interval(X[TRAIN]))
    y[-1] = 1e9
    found = np.diff(model.calibrate(X[TEST], y[TEST]).predict_interval(X[TRAIN]))
    assert found.mean() == pytest.approx(usual.mean(), rel=0.02)


def test_a_constant_gets_intervals_of_no_width():
    X = make_noisy(300)[0]
    assert_array_equal(regressor().fit(X, np.full(300, 0.1)).predict_interval(X), 0.1)


def test_too_few_rows_give_infinite_bounds_and_full_sets():
    X, y = make_noisy(5)
    model = GradientBoostingRegressor().fit(X, y)
    assert_array_equal(model.predict_interval(X), [[-np.inf, np.inf]] * 5)
    assert np.isfinite(model.predict_interval(X, 0.6)).all()
    positive = regressor(loss="gamma").fit(X, np.abs(y))
    assert_array_equal(positive.predict_interval(X), [[0, np.inf]] * 5)
    assert classifier().fit(X, [0, 1, 2, 0, 1]).predict_set(X).all()


def test_noise_that_follows_one_of_many_levels_is_found(tmp_path):
    X, random = make_noisy()[0], np.random.default_rng(1)
    shops = random.integers(60, size=len(X))
    is_noisy = random.random(60)[shops] < 0.5
    y = X[:, 0] + random.normal(size=60)[shops] + random.normal(0, np.where(is_noisy, 2, 0.5))
    frame = pd.DataFrame({"size": X[:, 0], "shop": shops.astype(str), "side": X[:, 1] > 0})
    regressor().fit(frame[TRAIN], y[TRAIN]).save(tmp_path / "model.json")
    model = load(tmp_path / "model.json")
    bounds = model.predict_interval(frame[TEST])
    assert_allclose(by_fifths(hits(bounds, y[TEST]), is_noisy[TEST]), 0.9, atol=0.05)
    assert_array_equal(model.predict_interval(frame.iloc[-1].to_dict()), bounds[-1:])
    assert np.isfinite(model.predict_interval({"size": None, "shop": "new", "side": True})).all()


def test_groups_keep_their_errors_from_sizing_their_own_intervals():
    X, y = make_noisy(3000)
    groups = np.repeat(np.arange(300), 10)  # Copies, whose errors trees could learn by heart.
    model = regressor(cv=None).fit(X[1000:], y[1000:])
    model.calibrate(X[groups], y[groups], groups=groups)
    assert hits(model.predict_interval(X[300:1000]), y[300:1000]).mean() > 0.86
    model.calibrate(X[:300], y[:300], groups=np.zeros(300))
    assert np.ptp(np.diff(model.predict_interval(X))) < 1e-9


def test_a_wide_sparse_table_gives_what_its_dense_form_does():
    X, y = make_noisy(1500)
    X = np.hstack([sparse.random_array((1500, 150), density=0.02, random_state=0).toarray(), X])
    bounds = regressor(cv=3).fit(sparse.csr_array(X), y).predict_interval(sparse.csr_array(X))
    assert_allclose(bounds, regressor(cv=3).fit(X, y).predict_interval(X), atol=1e-9)
    assert np.corrcoef(np.diff(bounds).ravel(), X[:, 151])[0, 1] > 0.7


def test_a_long_table_keeps_a_sample_that_no_thread_count_changes():
    X, y = make_noisy(70_000)
    one, three = (regressor(n_estimators=5, cv=2, n_jobs=n).fit(X, y) for n in (1, 3))
    assert_array_equal(one.predict_interval(X), three.predict_interval(X))
    assert 30_000 < sum(len(band.values) for band in one._model.calibration[0].bands) < 35_000


def test_a_fit_that_is_out_of_time_gets_one_width():
    X, y = make_noisy()
    bounds = regressor(time_limit=1e-9).fit(X[:1500], y[:1500]).predict_interval(X[TEST])
    assert np.ptp(np.diff(bounds)) < 1e-9
    assert hits(bounds, y[TEST]).mean() == pytest.approx(0.9, abs=0.03)


def test_a_fit_with_all_its_rounds_but_no_time_for_widths_is_cut_short():
    X, y = make_noisy()
    for seconds, is_short in (1e-9, True), (1e6, False):
        model = regressor(n_estimators=1, cv=2, time_limit=seconds).fit(X[:1500], y[:1500])
        assert model.params_["cut_short"] is is_short


def test_a_calibration_lasts_only_as_long_as_its_trees():
    X, y = make_noisy(1000)
    model = regressor(cv=None, warm_start=True).fit(X[:500], y[:500])
    predictions = model.predict(X)
    bounds = model.calibrate(X[500:], y[500:]).predict_interval(X)
    assert_array_equal(model.predict(X), predictions)
    assert_array_equal(model.fit(X[:500], y[:500]).predict_interval(X), bounds)
    with pytest.raises(ValueError, match=r"not calibrated.*calibrate\(X, y\)"):
        model.set_params(n_estimators=31).fit(X[:500], y[:500]).predict_interval(X)


def test_snapshots_are_calibrated():
    (X, y), seen = make_noisy(500), []
    model = regressor(n_estimators=3)
    model.fit(X, y, callbacks=lambda at: seen.append(at.snapshot().predict_interval(X)))
    assert np.diff(seen[0]).mean() > np.diff(seen[-1]).mean()
    assert_array_equal(seen[-1], model.predict_interval(X))


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    "params",
    [{}, {"loss": "hinge"}, {"loss": "exponential"}, {"class_weight": {0: 10}}],
    ids=str,
)
def test_sets_cover_and_hold_the_predicted_class(params, n_classes, tmp_path):
    X, y = make_classes(n_classes)
    classifier(**params).fit(X[TRAIN], y[TRAIN]).save(tmp_path / "model.json")
    model, rows = load(tmp_path / "model.json"), np.arange(10_000)
    sets = model.predict_set(X[TEST])
    assert (sets.shape, sets.dtype) == ((10_000, n_classes), bool)
    assert sets[rows, y[TEST]].mean() == pytest.approx(0.9, abs=0.02)
    assert sets[rows, model.predict(X[TEST])].all()
    assert (sets <= model.predict_set(X[TEST], 0.97)).all()
    assert_array_equal(model.predict_set(X[TEST], 0.05).sum(axis=1), 1)


def test_sets_come_from_a_default_fit_or_from_calibrate():
    X, codes = make_classes(3)
    y = np.array(["a", "b", "c"])[codes]
    default = GradientBoostingClassifier(learning_rate=0.3).fit(X[:1500], y[:1500])
    plain = classifier(cv=None).fit(X[:1500], y[:1500]).calibrate(X[1500:4000], y[1500:4000])
    for model in default, plain:
        found = model.predict_set(X[TEST])[np.arange(10_000), codes[TEST]]
        assert found.mean() == pytest.approx(0.9, abs=0.025)
    with pytest.raises(ValueError, match="labels that no training row has"):
        plain.calibrate(X[:2], ["a", "z"])


@pytest.mark.parametrize("loss", ["log_loss", "hinge"])
def test_a_set_of_labels_holds_all_that_apply(loss):
    X = make_noisy()[0]
    Y = np.random.default_rng(1).random(X.shape) < special.expit(3 * X - 2)
    sets = classifier(loss=loss).fit(X[TRAIN], Y[TRAIN]).predict_set(X[TEST])
    assert (sets >= Y[TEST]).all(axis=1).mean() == pytest.approx(0.9, abs=0.02)
    assert sets.any(axis=1).all()
    assert sets.mean() < 0.75


@pytest.mark.parametrize("coverage", [0, 1, 90, -0.1, np.nan, "0.9", None, True, [0.9]])
def test_a_wrong_coverage_is_named(coverage):
    X, y = make_noisy(30)
    with pytest.raises(ValueError, match="coverage must be a number above 0 and below 1"):
        regressor(n_estimators=1).fit(X, y).predict_interval(X, coverage)


def test_an_unfitted_model_says_so():
    X, y = make_noisy(30)
    for call in regressor().predict_interval, classifier().predict_set:
        with pytest.raises(NotFittedError):
            call(X)
    with pytest.raises(NotFittedError):
        regressor().calibrate(X, y)
