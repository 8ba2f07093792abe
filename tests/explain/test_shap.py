"""SHAP values and interactions: against brute force, for every task, in pictures and in files."""

import gc
import io
import itertools
import math
import pickle
import subprocess
import sys
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import sparse
from sklearn.exceptions import NotFittedError
from tables import ctrl_c, estimator, make_mixed, make_table
from tasks import every_task

from stagewise import GradientBoostingRanker, GradientBoostingSurvival, load, plot
from stagewise.inspection.trees import read_tree
from stagewise.model.forest import chain_forests


def worth(forest, root, node, inputs, is_known):
    """Return a branch's mean as `(coalitions, rows, outputs)`. `is_known` is by input."""
    if not forest.left[node]:
        return np.reshape(forest.value[node], (1, 1, -1))
    column, left, cut = forest.column[node], root + forest.left[node], forest.cut[node]
    values = inputs[column]
    if levels := int(forest.left_levels[node]):
        goes_left = levels >> np.nan_to_num(values + 1).astype(int) & 1 == 1
    else:
        goes_left = values < forest.thresholds[column][cut - 1] if cut else False
        goes_left = np.where(np.isnan(values), forest.missing_left[node], goes_left)
    weights = forest.weight[left : left + 2]
    by_weight = weights[0] / weights.sum() if weights.any() else 0.5
    share = np.where(is_known[column][:, None], goes_left, by_weight)[..., None]
    both = [worth(forest, root, child, inputs, is_known) for child in (left, left + 1)]
    return share * both[0] + (1 - share) * both[1]


def brute_force(model, X):
    """Return the baseline and interactions from every coalition of each tree's players."""
    forest, table = model.forest_, model.schema_.read(model._open(X))
    inputs = [np.asarray(table.column(at), float) for at in range(table.n_columns)]
    origins, n_columns = model.schema_.input_origins(), model.n_features_in_
    players = [one if isinstance(one, int) else one.columns.item() for one, _ in origins]
    values, baseline = np.zeros((len(X), n_columns, forest.n_outputs)), forest.intercept.copy()
    pairs = np.zeros((len(X), n_columns, n_columns, forest.n_outputs))
    for tree in range(forest.count_trees(model.best_iteration_)):
        root, end = forest.tree_starts[tree : tree + 2]
        used = sorted({players[column] for column in forest.column[root:end] if column >= 0})
        sets, n = np.arange(2 ** len(used)), len(used)
        bits = {player: 1 << at for at, player in enumerate(used)}
        game = worth(forest, root, root, inputs, [sets & bits.get(one, 0) > 0 for one in players])
        if not forest.shares_trees:
            game = game * np.eye(forest.n_outputs)[tree % forest.n_outputs]
        baseline += game[0, 0]
        for player, bit in bits.items():
            rest = sets[sets & bit == 0]
            weights = [1 / n / math.comb(n - 1, int(one).bit_count()) for one in rest]
            values[:, player] += np.tensordot(weights, game[rest | bit] - game[rest], 1)
        for (first, one), (second, other) in itertools.permutations(bits.items(), 2):
            rest = sets[sets & (one | other) == 0]
            weights = [0.5 / (n - 1) / math.comb(n - 2, int(each).bit_count()) for each in rest]
            gain = game[rest | one | other] - game[rest | one] - game[rest | other] + game[rest]
            pairs[:, first, second] += np.tensordot(weights, gain, 1)
    diagonal = np.arange(n_columns)
    pairs[:, diagonal, diagonal] = values - pairs.sum(axis=2)
    return (baseline, pairs) if forest.n_outputs > 1 else (baseline[0], pairs[..., 0])


def assert_close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-11)


def assert_adds_up(model, X, n_trees=None):
    total = model.expected_value(n_trees) + model.shap_values(X, n_trees=n_trees).sum(axis=1)
    assert_close(total, model.predict_raw(X, n_trees=n_trees))


def assert_exact(model, X):
    baseline, pairs = brute_force(model, X)
    assert_close(model.expected_value_, baseline)
    assert_adds_up(model, X)
    for rows in slice(None), slice(1), slice(1, 3):  # Few rows have another layout.
        assert_close(model.shap_values(X[rows]), pairs[rows].sum(axis=2))
        assert_close(model.shap_interaction_values(X[rows]), pairs[rows])


def depth(model):
    return max(node.depth for node in read_tree(model._model, 0).nodes)


def change_forest(model, forest):
    return model._adopt(replace(model._model, forest=forest, best_round=forest.n_rounds))


@pytest.mark.parametrize("n_classes", [0, 3])
def test_categories_dates_and_gaps_equal_brute_force_over_the_columns(n_classes):
    X, y = make_mixed(1200, n_classes)
    X.loc[::7, "size"], X.loc[::11, "visit"] = np.nan, pd.NaT
    weights = np.random.default_rng(0).uniform(0, 3, len(y))
    model = estimator(n_classes, n_estimators=3, subsample=0.7).fit(X, y, weights)
    assert model.forest_.left_levels.any()
    assert model.forest_.column.max() >= X.shape[1]
    X.loc[1, ["colour", "shop"]] = "unseen"
    assert_exact(model, X[:77])


def test_unlimited_depth_and_exact_splits_equal_brute_force():
    X, y = make_table(900, 9, missing=0.1)
    model = estimator(n_estimators=2, method="friedman", max_depth=None).fit(X, y)
    assert depth(model) > 20
    assert_exact(model, X[:9])


def test_branches_without_weight_equal_brute_force():
    X, y = make_table(missing=0.1)
    model = estimator(n_estimators=3).fit(X, y)
    weight = model.forest_.weight * (np.random.default_rng(0).random(len(model.forest_.left)) < 0.6)
    assert_exact(change_forest(model, replace(model.forest_, weight=weight)), X[:30])


def test_trees_of_one_leaf_only_move_the_baseline():
    X, y = make_table()
    flat = estimator(n_estimators=2, min_samples_split=1000).fit(X, y)
    change_forest(flat, replace(flat.forest_, value=flat.forest_.value + 1))
    assert_exact(flat, X[:5])
    assert not flat.shap_values(X).any()
    grown = estimator(n_estimators=2).fit(X, y).forest_
    assert_exact(change_forest(flat, chain_forests([flat.forest_, grown, flat.forest_])), X[:5])


def test_paths_with_very_many_columns_stay_exact():
    X, y = sparse.eye_array(150, format="csr"), 1.03 ** np.arange(150) / 50
    model = estimator(n_estimators=1, method="friedman", max_depth=None).fit(X, y)
    assert depth(model) > 100
    assert_adds_up(model, X)
    assert_close(model.shap_values(X[[0]]), model.shap_values(X.toarray())[:1])


@every_task
def test_values_add_up_for_every_loss(task):
    X, signal = make_table(100, missing=0.05)
    model = task.fit(X, signal, n_estimators=3)
    assert_adds_up(model, X)
    assert_close(model.shap_interaction_values(X).sum(axis=1), model.shap_values(X))
    if hasattr(model, "decision_function"):
        assert_close(model.predict_raw(X), model.decision_function(X))


def test_rankers_and_survival_models():
    X, y = make_table()
    ranker = GradientBoostingRanker(n_estimators=3).fit(X, y > 0, groups=np.arange(300) // 10)
    assert_exact(ranker, X[:5])
    assert_close(ranker.predict_raw(X), ranker.predict(X))
    for loss in "cox", "aft":
        model = GradientBoostingSurvival(loss=loss, n_estimators=3)
        assert_exact(model.fit(X, np.column_stack([np.exp(y), X[:, 0] > -1])), X[:5])
        assert_close(model.predict_raw(X), model.decision_function(X))


def test_offsets_and_exposures_are_terms_of_their_own():
    X, y = make_table()
    known = {"offset": X[:, 0] / 9, "exposure": np.linspace(1, 3, 300)}
    model = estimator(loss="poisson").fit(X, np.exp(y), **known)
    total = model.expected_value_ + model.shap_values(X).sum(axis=1) + known["offset"]
    assert_close(np.exp(total) * known["exposure"], model.predict(X, **known))
    assert_close(total + np.log(known["exposure"]), model.predict_raw(X, **known))


def test_it_uses_the_rounds_that_prediction_does():
    X, y = make_table(n_classes=3)
    model = estimator(3, n_estimators=20, learning_rate=1, cv=2).fit(X, y)
    assert model.best_iteration_ < 20
    assert_close(model.expected_value_ + model.shap_values(X).sum(1), model.decision_function(X))
    for n_trees in 0, 1, 20:
        assert_adds_up(model, X, n_trees)
        pairs = model.shap_interaction_values(X, n_trees=n_trees)
        assert_close(pairs.sum(axis=2), model.shap_values(X, n_trees=n_trees))


def test_columns_are_matched_by_name():
    X, y = make_mixed(300)
    model = estimator().fit(X, y)
    values = model.shap_values(X)
    assert np.array_equal(model.shap_values(X.iloc[:, ::-1].assign(more=1)), values)
    assert_close(model.shap_values(X.iloc[5].to_dict()), values[5:6])


def test_any_threads_and_blocks_give_the_same_bits():
    X, y = make_table(2100, n_classes=2)
    model = estimator(2, n_estimators=30, n_jobs=1).fit(X, y)
    for name in "shap_values", "shap_interaction_values":
        expected = getattr(model.set_params(n_jobs=1), name)(X)
        assert np.array_equal(getattr(model, name)(X[5:40]), expected[5:40])
        fresh = pickle.loads(pickle.dumps(model)).set_params(n_jobs=3)
        with ThreadPoolExecutor(3) as pool:
            for found in pool.map(getattr(fresh, name), [X] * 3):
                assert np.array_equal(found, expected)


def test_nothing_prepared_is_pickled_or_outlives_its_model(tmp_path):
    X, y = make_table()
    model = estimator().fit(X, y)
    size, values = len(pickle.dumps(model)), model.shap_values(X)
    assert len(pickle.dumps(model)) == size
    model.save(tmp_path / "model.json")
    assert np.array_equal(load(tmp_path / "model.json").shap_values(X), values)
    earlier = weakref.ref(model._explainer())
    assert_adds_up(model.fit(X, -y), X)
    gc.collect()
    assert earlier() is None


def test_memory_is_the_result_and_a_block():
    X, y = make_table(60_000, 20)
    model = estimator(n_jobs=1).fit(X[:500], y[:500])
    model.shap_values(X[:9])
    tracemalloc.start()
    size, (_, peak) = model.shap_values(X).nbytes, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.3 * size


def test_ctrl_c_stops_it():
    X, y = make_table(3000, 8)
    model = estimator(n_estimators=40, max_depth=12, min_samples_leaf=1, n_jobs=2).fit(X, y)
    model.shap_values(X[:9])
    rows, start = np.tile(X, (200, 1)), time.perf_counter()
    with ctrl_c(0.2):
        model.shap_values(rows)
    assert time.perf_counter() - start < 3
    assert_adds_up(model, X[:9])


def test_mistakes_are_named():
    X, y = sparse.eye_array(300, 3000, format="csr"), np.arange(300)
    with pytest.raises(NotFittedError):
        estimator().shap_values(X)
    assert not hasattr(estimator(), "expected_value_")
    model = estimator().fit(X, y)
    for call, said in [
        (lambda: model.shap_interaction_values(X), "20.1 GiB.* at most 59 rows"),
        (lambda: model.shap_values(X, n_trees=9), "n_trees"),
        (lambda: model.shap_values(X[:, :5]), "5 features"),
        (lambda: plot.waterfall(model, X, 300), "row must be a position from 0 to 299"),
        (lambda: plot.shap_summary(model, X, target="a"), "no classes"),
    ]:
        with pytest.raises(ValueError, match=said):
            call()


def test_fitting_and_predicting_do_not_load_it():
    code = (
        "import sys, stagewise.cli.main\n"
        "model = stagewise.GradientBoostingRegressor(n_estimators=1).fit([[0.], [1.]], [0, 1])\n"
        "model.predict_raw([[0.]])\n"
        "assert 'stagewise.explain' not in sys.modules\n"
        "assert model.expected_value_ == 0.5 and 'stagewise.explain.split_paths' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def draw(picture, *arguments, **options):
    ax = Figure(layout="constrained").add_subplot()
    assert picture(*arguments, **options, ax=ax) is ax
    ax.figure.savefig(io.BytesIO())
    return ax, [label.get_text() for label in ax.get_yticklabels()]


def test_the_summary_draws_every_value_under_its_name():
    X, y = make_mixed(400, 3)
    X.columns, X.loc[::5, "$\\frac$"] = ["$\\frac$", "two\nlines", "long" * 40, "<b>", 7], np.nan
    model = estimator(3).fit(X, y)
    values = model.shap_values(X)[..., 1]
    order = np.argsort(-np.abs(values).mean(axis=0))
    ax, labels = draw(plot.shap_summary, model, X, target=1)
    assert_close(ax.collections[0].get_offsets()[:, 0], values[:, order].T.ravel())
    assert [labels[at] for at in np.argsort(order)[:2]] == ["$\\frac$", "two\\nlines"]
    ax, _ = draw(plot.shap_summary, model, X, top=2, max_rows=50)
    assert ax.get_title("right") == "2 of 5 columns, 50 of 400 rows"


def test_the_waterfall_runs_from_the_baseline_to_the_raw_score():
    X, y = make_mixed(400)
    X.loc[3, ["size", "colour"]], years = [np.nan, "$x^$"], np.linspace(1, 2, 400)
    model = estimator(loss="poisson", n_estimators=20).fit(X, np.exp(y), exposure=years)
    for top in 2, 10:
        ax, labels = draw(plot.waterfall, model, X, 3, top=top, exposure=years)
        bars, score = ax.patches, model.predict_raw(X, exposure=years)[3]
        assert_close(bars[0].get_x(), model.expected_value_)
        assert_close(bars[-1].get_x() + bars[-1].get_width(), score)
        assert ("3 other columns" in labels) == (top == 2)
    assert {"Log of exposure", "size = ‹missing›", "colour = $x^$"} <= set(labels)


def test_the_waterfall_of_a_dict_shows_the_predicted_class():
    X, y = make_mixed(300, 3)
    model, row = estimator(3).fit(X, y), X.iloc[0].to_dict()
    assert draw(plot.waterfall, model, row)[0].get_xlabel().endswith(str(model.predict(row)[0]))


def test_the_command_writes_terms_that_add_up(run, monkeypatch):
    monkeypatch.setattr("stagewise.cli.explain._MOST_CELLS", 200)
    X, y = make_table(n_columns=2)
    X, years = pd.DataFrame(X, columns=['a,"b"', "baseline"]), np.linspace(1, 2, 300)
    model = estimator(loss="poisson").fit(X, np.exp(y), exposure=years)
    model.save("model.json")
    X.assign(years=years, id="=1+1").to_csv("rows.csv", index=False)
    command = "explain model.json rows.csv --out out.tsv --id id --n-trees 5"
    status, _, message = run(command)
    assert (status, "exposure" in message) == (1, True)
    assert run(command + " --exposure years")[0] == 0
    table = pd.read_csv("out.tsv", sep="\t")
    assert list(table)[1:] == [*("shap_" + X.columns), "baseline", "total_offset", "raw_score"]
    assert set(table["id"]) == {"'=1+1"}
    assert_close(table.iloc[:, 1:3], model.shap_values(X, n_trees=5))
    assert_close(table.iloc[:, 1:-1].sum(axis=1), table["raw_score"])


def test_the_command_writes_each_class(run):
    X, y = make_table(n_columns=2, n_classes=3)
    model = estimator(3).fit(X, np.array([*"abc"])[y])
    model.save("model.json")
    pd.DataFrame(X, columns=["p", "q"]).to_parquet("rows.parquet")
    table = pd.read_csv(io.StringIO(run("explain model.json rows.parquet")[1]))
    assert_close(table[["shap_x0_b", "shap_x1_b"]], model.shap_values(X)[..., 1])
    assert_close(table.filter(like="baseline").iloc[0], model.expected_value_)
    assert_close(table.filter(like="raw_score"), model.decision_function(X))
