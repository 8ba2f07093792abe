"""Columns of text, as a user meets them."""

import json
import pickle
import unicodedata
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import KFold
from tasks import TASKS_OF_EVERY_LOSS
from texts import FILLER, TITLES, make_jobs, make_messages, make_sentences

import stagewise
from stagewise import GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.data.text import detection

both_models = pytest.mark.parametrize("rounds", [60, "auto"])


def fit(X, y, rounds=60, **params):
    rate = {"learning_rate": 0.3} if rounds == "auto" else {}
    return GradientBoostingRegressor(n_estimators=rounds, **rate, **params).fit(X, y)


def rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


@both_models
def test_one_word_decides(rounds):
    model = fit(*make_messages(600), rounds)
    assert model.column_kinds_ == {"message": "text", "x": "number"}
    assert rmse(model, *make_messages(300, seed=1)) < 0.15
    assert model.feature_importances_[0] > 0.95


@pytest.mark.parametrize("task", TASKS_OF_EVERY_LOSS, ids=str)
def test_every_task(task):
    X, signal = make_messages(600)
    model = task.fit(X, 0.6 * signal + 0.1 * np.random.default_rng(0).normal(size=600))
    new, signal = make_messages(200, seed=1)
    scores = model.predict_raw(new).reshape(200, -1)[:, -1]
    assert abs(np.corrcoef(scores, signal)[0, 1]) > 0.9


def test_each_class_has_its_words():
    random = np.random.default_rng(0)
    topics = random.choice([f"topic{letter}" for letter in "abcdefghijkl"], 1500)
    X = pd.DataFrame({"message": np.char.add(np.char.add(topics, " "), make_sentences(1500))})
    model = GradientBoostingClassifier(n_estimators=20).fit(X[:1000], topics[:1000])
    assert model.score(X[1000:], topics[1000:]) > 0.98


@both_models
def test_an_unseen_title_is_known_by_its_words(rounds):
    unseen = list(TITLES)[::7]
    model = fit(*make_jobs(3000, [title for title in TITLES if title not in unseen]), rounds)
    X, y = make_jobs(500, unseen, seed=1)
    assert rmse(model, X, y) < 0.35 * y.std()
    assert rmse(model, X.assign(title=X.title.str.upper() + "s"), y) < 0.6 * y.std()


def test_a_common_title_keeps_an_effect_that_its_words_do_not_explain():
    X, y = make_jobs(4000)
    is_odd = (X.title == "junior support clerk").to_numpy()
    y = y + 12 * is_odd
    assert rmse(fit(X, y), X[is_odd], y[is_odd]) < 1


def test_numbers_and_lengths_are_read():
    random = np.random.default_rng(0)
    torque, speed = random.uniform(50, 400, 1500).round(1), random.integers(1000, 5000, 1500)
    X = pd.DataFrame({"spec": [f"{a}Nm@ {b:,}rpm" for a, b in zip(torque, speed, strict=True)]})
    y = torque / 100 - speed / 1000
    assert rmse(fit(X[:1000], y[:1000]), X[1000:], y[1000:]) < 0.2 * y.std()
    lengths = random.integers(3, 30, 1500)
    X = pd.DataFrame({"note": [" ".join(random.choice(FILLER[:4], size)) for size in lengths]})
    assert rmse(fit(X[:1000], lengths[:1000]), X[1000:], lengths[1000:]) < 0.2 * lengths.std()


@pytest.mark.parametrize(
    ("words", "verdicts"),
    [
        (list("的一是在有人这中大为上个"), ("不好", "好不")),
        (["มาก", "อาหาร", "ร้าน", "ราคา", "วันนี้", "บริการ", "คน"], ("อร่อย", "แย่")),
    ],
)
def test_scripts_without_spaces(words, verdicts):
    train, test = (make_messages(800, seed, words, verdicts, space="") for seed in (0, 1))
    assert rmse(fit(*train), *test) < 0.2


def test_accents_in_either_form():
    X, y = make_messages(500, verdicts=("déçu", "enchanté"))
    apart = X.assign(message=[unicodedata.normalize("NFD", cell) for cell in X.message])
    model = fit(X, y)
    assert_array_equal(model.predict(apart), model.predict(X))
    assert_array_equal(model.predict(apart.iloc[0]), model.predict(X[:1]))
    assert_array_equal(fit(apart, y).predict(X), model.predict(X))


@both_models
def test_useless_text_changes_nothing(rounds):
    X, _ = make_messages(1000)
    y = X.x.to_numpy() + np.random.default_rng(1).normal(size=1000)
    with_text, without = (fit(X, y, rounds, text_features=text) for text in ("auto", None))
    assert with_text.column_kinds_["message"] == "text"
    assert_array_equal(with_text.predict(X), without.predict(X))


@pytest.mark.parametrize(
    "spell",
    [
        lambda at: f"ORD-{at:06}",
        lambda at: f"{'AB'[at % 2]}-{'XYZ'[at % 3]}-{at:06}",
        lambda at: f"user{at}@example.com",
        lambda at: f"Order no {at}",
        lambda at: str(uuid.UUID(int=at << 100 | hash((at, 1)) % 2**64 * 2**30)),
    ],
)
def test_ids_stay_ignored_though_the_table_is_sorted_by_its_target(spell):
    X = pd.DataFrame({"reference": map(spell, range(900)), "x": np.arange(900) % 7})
    assert fit(X, np.arange(900.0)).column_kinds_["reference"] == "ignored"


def test_names_whose_words_say_nothing_are_a_category():
    X, _ = make_jobs(3000)
    y = pd.factorize(X.title)[0] * 7919 % 13.0
    model = fit(X, y)
    assert model.column_kinds_["title"] == "category"
    assert_array_equal(model.predict(X), fit(X, y, text_features=None).predict(X))


def test_text_features_overrules_the_choice():
    X, y = make_messages(500)
    X["size"] = np.resize(["1 km", "2 km", "30 km"], 500)
    for given, kinds in [
        ("auto", ["text", "number", "number"]),
        (None, ["ignored", "number", "number"]),
        (["size"], ["ignored", "number", "text"]),
        ([0, 2], ["text", "number", "text"]),
    ]:
        assert list(fit(X, y, text_features=given).column_kinds_.values()) == kinds
    assert fit(*make_jobs(900), categorical_features=["title"]).column_kinds_["title"] == "category"
    for given, message in [
        (["x"], "'x', which holds numbers"),
        (["mesage"], "'message'"),
        ("message", "a list"),
    ]:
        with pytest.raises((ValueError, TypeError), match=f"text_features.*{message}"):
            fit(X, y, text_features=given)


def test_no_target_crosses_a_fold():
    X, y = make_messages(400)
    folds = list(KFold(3).split(X))
    held, changed = folds[0][1], y.copy()
    changed[held] = np.random.default_rng(0).permutation(y[held])
    # One round, since all the folds together choose the best.
    first, second = (fit(X, one, 1, cv=folds).oof_prediction_[held] for one in (y, changed))
    assert_array_equal(first, second)


@both_models
def test_held_out_loss_finds_nothing_in_noise(rounds):
    X, noise = make_messages(400)[0], np.random.default_rng(1).normal(size=400)
    model = fit(X, noise, rounds, cv=None if rounds == "auto" else 3)
    assert model.cv_loss_.min() > 0.95 * noise.var()


def test_no_target_reaches_its_own_row():
    """Rare words would give away the noise of their rows, and training would look far better."""
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("abcdefghij"), 9)) for _ in range(2000)]
    X, y = make_messages(2000, words=words)
    y += random.normal(size=2000)
    model = fit(X[["message"]], y, 30, max_depth=2)
    assert model.train_loss_[-1] > 0.9


@both_models
def test_the_file_holds_no_rare_word(rounds, tmp_path):
    X, y = make_jobs(1500)
    X.loc[:3, "title"], y = "senior zebedee clerk", np.where(X.index < 4, 20, y)
    X.loc[4:7, "title"] += " quixote"
    model = fit(X, y, rounds)
    model.save(tmp_path / "model.json")
    for text in (tmp_path / "model.json").read_text(), pickle.dumps(model).decode("latin-1"):
        assert " principal " in text
        assert "zebe" not in text
        assert "quix" not in text
    # The rare level is still matched.
    pair = pd.DataFrame({"title": ["senior zebedee clerk", "senior zacchary clerk"], "years": 0.0})
    known, unseen = model.predict(pair)
    assert known > unseen + 1


def test_the_vocabulary_is_bounded(monkeypatch, tmp_path):
    monkeypatch.setattr(detection, "MAX_TOKENS", 20)
    X, y = make_messages(500)
    X["message"] += np.resize([" " + "a" * 100, ""], 500)
    fit(X, y).save(tmp_path / "model.json")
    [column] = json.loads((tmp_path / "model.json").read_text())["content"]["schema"]["columns"]
    assert len(column["tokens"]) == 20
    assert max(map(len, column["tokens"])) <= 64


@both_models
def test_every_form_of_input_gives_one_model(rounds, tmp_path):
    X, y = make_messages(500)
    X["title"], jobs = make_jobs(500)[0].title, make_jobs(500)[1]
    X.loc[::9, "message"], X.loc[1::9, "message"], y = None, "", y + jobs
    model = fit(X, y, rounds, n_jobs=1)
    expected = model.predict(X)
    for table in pl.from_pandas(X), pa.table(X), X.astype({"title": "category", "message": object}):
        assert_array_equal(fit(table, y, rounds, n_jobs=3).predict(table), expected)
    model.save(tmp_path / "model.json")
    loaded, records = stagewise.load(tmp_path / "model.json"), pl.from_pandas(X[:12]).to_dicts()
    assert_array_equal(loaded.predict(X), expected)
    assert_array_equal(np.hstack([loaded.predict(record) for record in records]), expected[:12])
    assert np.isfinite(loaded.predict(X.assign(message=np.nan))).all()


def test_intervals_and_warm_start():
    X, y = make_messages(900)
    y += 0.3 * np.random.default_rng(0).normal(size=900)
    low, high = fit(X[:600], y[:600], "auto").predict_interval(X[600:], 0.9).T
    assert 0.84 < np.mean((low <= y[600:]) & (y[600:] <= high)) < 0.97
    model = fit(X, y, 20, warm_start=True).set_params(n_estimators=60).fit(X, y)
    assert_array_equal(model.predict(X), fit(X, y).predict(X))
    with pytest.raises(ValueError, match="warm_start needs the same rows"):
        model.set_params(n_estimators=70).fit(X, -y)


def test_the_command_line(run, tmp_path):
    X, y = make_messages(400, space=',\n"')
    X.assign(y=y).to_csv(tmp_path / "t.csv", index=False)
    for flags, kind in [
        ("", "text"),
        ("--text-features none", "ignored"),
        ("--text-features message", "text"),
    ]:
        run(f"fit t.csv --target y --task regression --n-estimators 60 --out m.json {flags}")
        model = stagewise.load(tmp_path / "m.json")
        assert model.column_kinds_["message"] == kind
    assert_array_equal(model.predict(X).round(9), fit(X, y).predict(X).round(9))
