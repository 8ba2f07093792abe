"""Text cells mean the same from a frame, a dict, records or a file."""

import datetime
import multiprocessing
import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import KFold
from tables import assert_same_trees, estimator

from stagewise import load
from stagewise.data import scans

N_ROWS = 300
RANDOM = np.random.default_rng(0)
AMOUNTS = RANDOM.uniform(-4000, 9000, N_ROWS).round(2)
DAYS = pd.Timestamp("2023-01-01") + pd.to_timedelta(RANDOM.integers(700, size=N_ROWS), "D")
MOMENTS = DAYS + pd.to_timedelta(RANDOM.integers(1440, size=N_ROWS), "min")
MONTHS = DAYS.to_period("M").to_timestamp()
Y = AMOUNTS / 1000 + (DAYS.day_of_week >= 5)


def german(number):
    return f"{number:,.2f}".translate(str.maketrans(".,", ",."))


SPELLINGS = {
    "plain": (AMOUNTS, str),
    "padded": (AMOUNTS, " {} ".format),
    "groups": (AMOUNTS, "{:,.2f}".format),
    "commas": (AMOUNTS, german),
    "euros": (AMOUNTS, lambda x: german(x) + "\u00a0€"),
    "accounts": (AMOUNTS, lambda x: f"${x:,.2f}" if x > 0 else f"(${-x:,.2f})"),
    "currency code": (abs(AMOUNTS), "USD {}".format),
    "rate": (AMOUNTS, "{} l/100km".format),
    "mail dates": (MOMENTS.tz_localize("UTC"), "{:%a, %d %b %Y %H:%M:%S +0000}".format),
    "unit": (AMOUNTS, "{} km".format),
    "joined unit": (AMOUNTS, "{}m²".format),
    "plural": (np.arange(N_ROWS) % 40, lambda n: f"{n} day{'s' * (n != 1)}"),
    "percent": (np.arange(N_ROWS) / 1000, lambda x: f"{100 * x:.1f}%"),
    "large": (2**60 + np.arange(N_ROWS), str),
    "booleans": (AMOUNTS > 0, lambda x: str(x).upper()),
    "iso": (MOMENTS, pd.Timestamp.isoformat),
    "day first": (MOMENTS, "{:%d/%m/%Y %H:%M}".format),
    "month first": (MOMENTS, "{:%m/%d/%y %I:%M %p}".format),
    "month names": (DAYS, "{:%B %d, %Y}".format),
    "months": (MONTHS, "{:%Y-%m}".format),
    "named months": (MONTHS, "{:%b-%Y}".format),
    "offsets": (MOMENTS.tz_localize("UTC"), lambda t: t.tz_convert("Europe/Paris").isoformat()),
    "times": (MOMENTS.time, "{:%H:%M}".format),
}


@pytest.mark.parametrize("form", SPELLINGS)
def test_text_gives_the_model_of_its_values(form, run, monkeypatch):
    values, spell = SPELLINGS[form]
    typed = pd.DataFrame({"a": values, "b": np.arange(N_ROWS) % 7})
    cells = list(map(spell, typed["a"]))
    text = typed.assign(a=cells)
    expected = estimator().fit(typed, Y)
    right = expected.predict(typed)
    text.assign(y=Y).to_csv("data.csv", index=False)
    text.assign(y=Y).to_parquet("data.parquet")
    models = [estimator().fit(X, Y) for X in (text, pl.from_pandas(text), text.to_dict("records"))]
    for name in "data.csv", "data.parquet":
        assert run(f"fit {name} --target y --n-estimators 8 --out model.json")[0] == 0
        models.append(load("model.json"))
        assert_array_equal(np.array(run(f"predict model.json {name}")[1].split()[1:], float), right)
    for name, value in ("_MOST_CELLS_HELD", 0), ("_BATCH_CELLS", 1), ("_LEAST_BATCH_ROWS", 70):
        monkeypatch.setattr(scans, name, value)
    models.append(estimator().fit(lazy := pl.from_pandas(text).lazy(), Y))
    for model in models:
        assert_same_trees(model, expected)
        for X in typed, text, lazy, text.to_dict("records"), text.to_numpy():
            assert_array_equal(model.predict(X), right)
        for row in range(0, N_ROWS, 50):
            record = {"b": row % 7, "a": cells[row]}
            for X in (
                record,
                [record],
                text.iloc[row],
                {name: [one] for name, one in record.items()},
            ):
                assert model.predict(X)[0] == right[row]


@pytest.mark.parametrize(
    "levels",
    [
        ["0", "1", "2", "3+"],
        ["01234", "1234", "75001"],
        ["2WD", "4WD"],
        ["1st", "2nd", "3rd"],
        ["NA", "None"],
        [f"{year}-{year % 100 + 1:02}" for year in range(2001, 2020)],
        [*map(str, range(250, 330)), "V54", "V55", "E870"],
        list(map(str, range(60))),
    ],
)
def test_levels_that_look_like_numbers_stay_levels(levels):
    model = estimator().fit({"a": np.resize(levels, N_ROWS).tolist(), "b": AMOUNTS}, Y)
    assert set(model.schema_.column(0).levels) == set(levels)


def test_digits_are_numbers_where_all_numbers_come_as_text():
    typed = pd.DataFrame({"age": np.arange(N_ROWS) % 60, "amount": AMOUNTS})
    assert_same_trees(estimator().fit(typed.astype(str), Y), estimator().fit(typed, Y))


@pytest.mark.parametrize("gap", [" ", "", "NA", "null", None, np.nan])
def test_a_gap_among_numbers_is_missing(gap):
    expected = estimator().fit({"a": [np.nan, *AMOUNTS[1:]]}, Y)
    for others in AMOUNTS[1:], map(str, AMOUNTS[1:]):
        assert_same_trees(estimator().fit({"a": [gap, *others]}, Y), expected)


@pytest.mark.parametrize(
    ("form", "stray"),
    [
        ("plain", "?"),
        ("plain", "12k"),
        ("unit", "5 mi"),
        ("unit", "5"),
        ("euros", "$5"),
        ("iso", "2024-01-01 99:99"),
        ("iso", "2024-02-30"),
        ("times", "25:00"),
    ],
)
def test_a_stray_cell_is_named(form, stray):
    values, spell = SPELLINGS[form]
    cells = list(map(spell, values))
    with pytest.raises(ValueError, match="categorical_features") as error:
        estimator().fit({"a": [*cells[:123], stray, *cells[124:]]}, Y)
    assert "'a' holds" in str(error.value)
    assert repr(stray) in str(error.value)
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)
    with pytest.raises(ValueError, match="'a' holds"):
        estimator().fit({"a": cells}, Y).predict({"a": [*cells, stray]})
    estimator(categorical_features=["a"]).fit({"a": [stray, *cells[1:]]}, Y)


def test_many_stray_cells_among_fractions_are_named():
    cells = [f"about {row}" if row % 4 == 0 else str(x) for row, x in enumerate(AMOUNTS)]
    with pytest.raises(ValueError, match="'about 0' is not one"):
        estimator().fit({"a": cells}, Y)


def test_new_rows_are_read_as_at_the_fit_and_never_guessed():
    with pytest.raises(ValueError, match="may be 2024-02-01 or 2024-01-02"):
        estimator().fit({"day": ["01/02/2024", "03/04/2024"]}, [1, 2])
    X = {"day": DAYS.strftime("%d/%m/%Y"), "x": list(map(german, AMOUNTS))}
    model = estimator().fit(X, Y, X_val={"day": ["01/06/2024"], "x": ["8.000"]}, y_val=[9])
    right = model.predict({"day": datetime.date(2024, 6, 1), "x": 8000})
    assert model.validation_loss_.min() == pytest.approx((right[0] - 9) ** 2)
    found = model.predict({"day": ["01/06/2024", "2024-06-01"], "x": ["8.000", "8000"]})
    assert_array_equal(found, np.repeat(right, 2))
    for rows in {"day": ["01/06/2024", "06/25/2024"]}, {"x": ["8.000", "10.5"]}:
        with pytest.raises(ValueError, match="ambiguous"):
            model.predict({"day": [None, None], "x": [None, None]} | rows)


def test_a_level_matches_despite_case_and_padding_unless_both_are_known():
    towns = np.resize(["Lyon", "Nice", "NICE", "Metz "], N_ROWS)
    model = estimator().fit({"town": towns}, np.arange(N_ROWS) % 4)
    found = model.predict({"town": ["lyon ", " Nice", "NICE ", "METZ", "nice"]})
    assert_array_equal(found, model.predict({"town": ["Lyon", "Nice", "NICE", "Metz ", "Sète"]}))
    assert len(set(found[:4])) == 4


def predict_from_text(model):
    return model.predict({"when": ["2024-01-06", "2024-01-08"], "x": ["1.5", "2"]})


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_text():
    model = estimator().fit(pl.DataFrame({"when": DAYS.astype(str).tolist(), "x": AMOUNTS}), Y)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        found = pool.apply_async(predict_from_text, [model]).get(120)
    assert_array_equal(found, predict_from_text(model))


def test_an_index_in_another_order_is_warned_of():
    X = pd.DataFrame({"x": AMOUNTS})
    with pytest.warns(UserWarning, match="index of y"):
        estimator().fit(X, X["x"].sample(frac=1, random_state=0))
    with warnings.catch_warnings(action="error"):
        estimator().fit(X.set_axis(X.index + 5), X["x"])


def test_one_long_cell_takes_no_room_in_the_other_rows():
    text = ["x" * 10**6] + ["a", "b"] * 10_000
    model = estimator().fit({"text": text}, np.arange(len(text)) % 2)
    assert model.schema_.column(0).levels == ("a", "b")


def test_folds_from_a_generator_and_a_chosen_round_survive(tmp_path):
    X = AMOUNTS[:, np.newaxis]
    model = estimator(cv=KFold(3).split(X)).fit(X, Y)
    model.best_iteration_, expected = 3, model.predict(X, n_trees=3)
    model.save(tmp_path / "model.json")
    for copy in pickle.loads(pickle.dumps(model)), load(tmp_path / "model.json"):
        assert_array_equal(copy.predict(X), expected)
    with pytest.raises(ValueError, match="from 0 to 8"):
        model.best_iteration_ = 9
