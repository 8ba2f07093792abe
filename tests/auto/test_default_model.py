"""Tables on which a default model could be confidently wrong."""

import base64
import pickle
import re
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor, load, write_report
from stagewise.auto.union import unite
from stagewise.data.source import open_source
from stagewise.model.forest import add_forests
from stagewise.model.predict.predictor import Predictor

Classifier = partial(GradientBoostingClassifier, n_jobs=1)
Regressor = partial(GradientBoostingRegressor, n_jobs=1)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def rmse(model, X, y):
    return float(np.sqrt(np.mean((model.predict(X) - np.asarray(y)) ** 2)))


def coverage(model, X, y):
    low, high = model.predict_interval(X, 0.9).T
    return float(np.mean((low <= y) & (y <= high)))


@pytest.mark.parametrize("n_estimators", ["auto", 300])
@pytest.mark.parametrize("rows", [2_000, 20_000])
def test_category_beside_a_stronger_column(random, rows, n_estimators):
    district, area = random.integers(100, size=rows + 2000), random.uniform(30, 200, rows + 2000)
    y = 3 * area + random.normal(0, 12, 100)[district] + random.normal(0, 3, rows + 2000)
    X = pd.DataFrame({"district": [f"d{i}" for i in district], "area": area})
    model = Regressor(n_estimators=n_estimators).fit(X[:rows], y[:rows])
    assert rmse(model, X[rows:], y[rows:]) < (4.5 if rows == 2_000 else 3.5)


@pytest.mark.parametrize("n_estimators", ["auto", 300])
@pytest.mark.parametrize("stores", [30, 31, 300])
def test_category_that_only_interacts(random, stores, n_estimators):
    rows = 100 * stores
    store, x = random.integers(stores, size=rows + 1000), random.normal(size=rows + 1000)
    y = np.where(store % 2, 2, -2) * x + random.normal(0, 0.3, rows + 1000)
    X = pd.DataFrame({"store": [f"s{i}" for i in store], "x": x})
    assert (
        Regressor(n_estimators=n_estimators).fit(X[:rows], y[:rows]).score(X[rows:], y[rows:]) > 0.9
    )


def test_reported_loss_is_that_of_the_model_that_ships(random):
    state, x = random.integers(50, size=13_000), random.normal(size=13_000)
    y = 10 * x + random.normal(size=50)[state] + 0.1 * random.normal(size=13_000)
    X = pd.DataFrame({"state": [f"s{i}" for i in state], "x": x})
    model = Regressor().fit(X[:10_000], y[:10_000])
    assert rmse(model, X[10_000:], y[10_000:]) ** 2 < 1.4 * model.cv_loss_.min()
    assert coverage(model, X[10_000:], y[10_000:]) > 0.86


@pytest.mark.parametrize("copies", [2, 3])
def test_repeated_rows(random, copies):
    X = random.normal(size=(4600, 6))
    y = X[:, 0] + np.sin(2 * X[:, 1]) + random.normal(size=4600)
    rows = np.tile(np.arange(600), copies)
    assert coverage(Regressor().fit(X[rows], y[rows]), X[600:], y[600:]) > 0.85
    report = Classifier().fit(X[rows], y[rows] > 0).evaluate(X[600:], y[600:] > 0)
    assert report.log_loss < 0.85 * report.baseline["log_loss"]


def test_running_number_in_a_sorted_table(random):
    old, new = np.repeat([0, 1], 150), random.integers(2, size=500)
    X = pd.DataFrame(
        {"Id": np.arange(1, 801), "size": 2 * np.r_[old, new] + random.normal(size=800)}
    )
    assert Classifier().fit(X[:300], old).score(X[300:], new) > 0.78


def test_one_wild_target_leaves_intervals_alone():
    random = np.random.default_rng(3)
    X = random.normal(size=(3000, 5))
    y = X[:, 0] + random.normal(size=3000)
    y[0] = -9999
    assert coverage(Regressor().fit(X[:1000], y[:1000]), X[1000:], y[1000:]) > 0.85


def test_one_very_heavy_row(random):
    X = random.choice([-1.0, 1.0], (1000, 1))
    model = Regressor().fit(X, X[:, 0], np.r_[1e4, np.ones(999)])
    assert model.predict(np.array([[-1.0], [1.0]])) == pytest.approx([-1, 1], abs=0.05)


def test_out_of_fold_predictions_find_nothing_in_noise():
    areas = []
    for seed in range(12):
        random = np.random.default_rng(seed)
        X, y = random.normal(size=(400, 30)), random.integers(2, size=400)
        areas.append(roc_auc_score(y, Classifier().fit(X, y).oof_prediction_[:, 1]))
    assert np.mean(areas) < 0.525


def test_predicted_amounts_add_up(random):
    X = random.normal(size=(6000, 6))
    claims = random.poisson(0.08 * np.exp(0.5 * X[:, 0] + 0.3 * X[:, 1]))
    y = np.array([random.lognormal(7, 1.2, count).sum() for count in claims])
    model = Regressor(loss="tweedie").fit(X, y)
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=0.03)


def make_shops(random, n_rows):
    """Return a table whose 60 shops differ in level and in slope, beside a stronger column."""
    shop, (x, z, noise) = random.integers(60, size=n_rows), random.normal(size=(3, n_rows))
    y = np.where(shop % 2, x, -x) + random.normal(size=60)[shop] + 3 * z + 0.3 * noise
    return pd.DataFrame({"shop": [f"s{i}" for i in shop], "x": x, "z": z}), y


@pytest.mark.parametrize("ids", [np.arange(1200), [f"r{i}" for i in range(1200)]], ids=["1", "r1"])
def test_copies_with_ids_and_weights_of_their_own(random, ids):
    X = pd.DataFrame(random.normal(size=(1600, 4)), columns=list("abcd"))
    y, rows = X.a.to_numpy() + random.normal(size=1600), np.tile(np.arange(400), 3)
    model = Regressor(learning_rate=0.3)
    model.fit(X.iloc[rows].assign(row_id=ids), y[rows], random.uniform(0.5, 2, 1200))
    assert coverage(model, X[400:].assign(row_id=ids), y[400:]) > 0.85


def test_copies_in_different_groups_stay_in_one_fold(random):
    X, rows = random.normal(size=(1400, 5)), np.tile(np.arange(400), 3)
    y = X[:, 0] + random.normal(size=1400)
    groups = np.r_[np.arange(400) // 4, 100 + np.arange(400) // 4, 200 + np.arange(400) // 4]
    model = Regressor(learning_rate=0.3).fit(X[rows], y[rows], groups=groups)
    assert coverage(model, X[400:], y[400:]) > 0.85


@pytest.mark.parametrize(
    ("name", "group"), [(str, int), (int, int), (int, str), (lambda at: 7 * at + 3, int)]
)
def test_a_column_that_names_the_group_is_ignored(random, name, group):
    person, x = random.integers(40, size=1200).tolist(), random.normal(size=1200)
    X = pd.DataFrame({"who": list(map(name, person)), "x": x})
    model = Regressor(n_estimators=5, cv=2)
    model.fit(X, x + random.normal(size=40)[person], groups=list(map(group, person)))
    assert model.column_kinds_["who"] == "ignored"


@pytest.mark.parametrize("n_groups", [2, 3, 20])
def test_levels_that_all_groups_share_are_learnt(random, n_groups):
    X, y = make_shops(random, 4000)
    model = Regressor(learning_rate=0.3).fit(X[:3000], y[:3000], groups=np.arange(3000) % n_groups)
    assert rmse(model, X[3000:], y[3000:]) < 0.48


def test_products_that_recur_at_fixed_prices_are_learnt(random):
    product, price = random.integers(200, size=4000), random.normal(0, 10, 200)
    X = pd.DataFrame({"product": [f"p{i}" for i in product], "mass": random.random(200)[product]})
    model = Regressor(learning_rate=0.3).fit(X[:3000], price[product[:3000]])
    assert rmse(model, X[3000:], price[product[3000:]]) < 1


def test_a_wild_target_beside_exposure_leaves_the_intercept_alone(random):
    X, exposure = random.normal(size=(1000, 3)), random.uniform(0.5, 2, 1000)
    y = random.poisson(exposure * np.exp(0.5 * X[:, 0]))
    model = Regressor(loss="poisson", learning_rate=0.3)
    model.fit(X, np.r_[99_999, y[1:]], exposure=exposure)
    predicted = model.predict(random.normal(size=(1000, 3)), exposure=exposure)
    assert predicted.mean() == pytest.approx(y.mean(), rel=0.2)


def test_warm_start_with_many_levels_and_copies(random, tmp_path):
    X, y = make_shops(random, 600)
    X, y = pd.concat([X, X]), np.tile(y, 2)
    Regressor(n_estimators=5, learning_rate=0.1).fit(X, y).save(tmp_path / "model.json")
    resumed = load(tmp_path / "model.json").set_params(n_estimators=10, warm_start=True).fit(X, y)
    unbroken = Regressor(n_estimators=10, learning_rate=0.1).fit(X, y)
    assert np.array_equal(resumed.predict(X), unbroken.predict(X))


def test_slopes_do_not_break_an_interaction_constraint(random):
    X, y = make_shops(random, 1500)
    model = Regressor(learning_rate=0.5, interaction_cst=[["shop"], ["x", "z"]]).fit(X, y)
    gaps = model.predict(X.assign(shop="s1")) - model.predict(X.assign(shop="s2"))
    assert np.ptp(gaps) < 1e-9 < abs(gaps[0])


def test_united_forests_predict_their_mean(random):
    X, y = make_shops(random, 1500)
    # As in folds, the levels and their counts are the same, but the statistics are not.
    models = [Regressor(learning_rate=0.5).fit(X, target) for target in (y, X.x * X.z, -y + X.x)]
    schema, forests = unite([(model.schema_, model.forest_) for model in models])
    intercept = np.mean([forest.intercept for forest in forests], axis=0)
    mean = add_forests(intercept, [(forest, 1 / 3) for forest in forests])
    X.loc[:9, "shop"], X.loc[10:19, "shop"] = "new", None
    scores = Predictor(mean).scores(schema.read(open_source(X)), None, mean.n_rounds, 1)
    each = [model.predict(X, n_trees=model.forest_.n_rounds) for model in models]
    assert_allclose(scores[0], np.mean(each, axis=0), atol=1e-9)


@pytest.mark.parametrize(("n_shared", "n_copies"), [(100, 1), (8, 2)])
def test_nothing_that_is_shared_names_a_level_of_one_row(random, n_shared, n_copies, tmp_path):
    person = np.tile(np.r_[500:0:-1, random.integers(n_shared, size=400), 0], n_copies)
    X = pd.DataFrame({"email": [f"p{i}@example.org" for i in person], "age": 20 + person % 7})
    y = random.normal(60_000, 15_000, 501).round()[person]
    if n_copies > 1:  # Rows of the shared levels must differ, or they too would be one unit.
        y += np.tile(random.normal(size=901), n_copies)
    model = Regressor(learning_rate=0.5).fit(X, y)
    model.save(tmp_path / "model.json")
    model.to_onnx(tmp_path / "model.onnx")
    write_report(model, X, y, tmp_path / "page.html")
    drawings = re.findall(r'base64,([^"]+)', (tmp_path / "page.html").read_text("utf-8"))
    contents = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    contents |= {"SQL": model.to_sql("t").encode(), "pickle": pickle.dumps(model)}
    contents |= {"pictures": b"".join(map(base64.b64decode, drawings))}
    named = {kind: set(map(int, re.findall(rb"p(\d+)@", one))) for kind, one in contents.items()}
    assert named["pictures"]
    assert not [kind for kind, people in named.items() if max(people, default=0) >= n_shared]


def test_the_command_line_reads_levels_that_were_too_rare_to_keep(run, random):
    codes = ["42.0", "042", *random.choice(["42", "250.1", "V45"], 60)]
    pd.DataFrame({"code": codes, "y": random.normal(size=62)}).to_csv("rows.csv", index=False)
    assert (
        run(
            "fit rows.csv --target y --categorical-features code --n-estimators 2 --out model.json"
        )[0]
        == 0
    )
    assert run("predict model.json rows.csv")[0] == 0


def test_a_mixed_column_is_read_as_text_though_only_numbers_were_kept(run):
    X = pd.DataFrame({"room": ["attic", *[1, 2] * 30]})
    model = Regressor(n_estimators=5, categorical_features=["room"]).fit(X, np.r_[0, [1, 2] * 30])
    model.save("model.json")
    X.to_csv("rows.csv", index=False)
    status, printed, _ = run("predict model.json rows.csv")
    assert status == 0
    assert_allclose(list(map(float, printed.split()[1:])), model.predict(X))
