"""A table that is read in batches gives the model that it gives in memory."""

import itertools
import json
from pathlib import Path

import dated
import numpy as np
import pandas as pd
import polars as pl
import pytest
from csv_files import SAVED_AS, write
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import KFold
from tables import assert_same_trees, make_orders
from texts import make_messages

from stagewise import (
    GradientBoostingClassifier,
    GradientBoostingRanker,
    GradientBoostingRegressor,
    GradientBoostingSurvival,
    load,
)
from stagewise.auto import fit as automatic
from stagewise.auto import fold_data, planning
from stagewise.cli.io import batches, reading, text
from stagewise.cli.io.reading import KnownFormats, TextOptions, open_data
from stagewise.data import binning, scans
from stagewise.forecast import fit as forecasting

N_ROWS = 1500


@pytest.fixture
def shrink(monkeypatch):
    """Return a function after which even a small table is read in several batches."""

    def shrink(text_bytes=2**15, bytes_held=0):
        monkeypatch.setattr(text, "_BLOCK_BYTES", text_bytes // 2)
        monkeypatch.setattr(text, "_BLOCK_BYTES_PER_COLUMN", 0)
        monkeypatch.setattr(text, "_BLOCKS_PER_BATCH", 2)
        for module in scans, reading:
            monkeypatch.setattr(module, "_BATCH_CELLS", 1)
            monkeypatch.setattr(module, "_LEAST_BATCH_ROWS", 400)
        monkeypatch.setattr(scans, "_MOST_CELLS_HELD", 0)
        monkeypatch.setattr(batches, "_MOST_BYTES_HELD", bytes_held)

    monkeypatch.setattr(binning, "_SAMPLE_ROWS", 512)
    monkeypatch.setattr(binning, "_ROWS_PER_BIN", 2)
    return shrink


def make_table(seed=0):
    random = np.random.default_rng(seed)
    shops, size = random.integers(50, size=N_ROWS), random.normal(size=N_ROWS)
    table = pl.DataFrame(
        {
            "size": size.round(2),
            "count": [None] * 500 + (2**60 + random.integers(9, size=N_ROWS - 500)).tolist(),
            "kind": pl.Series(random.choice(list("abc"), N_ROWS), dtype=pl.Categorical),
            "shop": [f"shop {number}" for number in shops],
            "day": pl.Series(random.integers(18_000, 19_000, N_ROWS)).cast(pl.Date),
        }
    )
    return table, np.exp((size + np.sin(shops) + random.normal(size=N_ROWS)) / 2)


def saved(model, folder):
    model.save(folder / "model.json")
    return (folder / "model.json").read_text()


QUERIES, WEIGHTS = np.arange(N_ROWS) % 150, (np.arange(N_ROWS) > 450) * (1 + np.arange(N_ROWS) / 7)
CASES = {
    "weights": (GradientBoostingRegressor(subsample=0.5), None, {"sample_weight": WEIGHTS}),
    "quantiles": (GradientBoostingRegressor(loss="quantile", quantile=[0.2, 0.8]), None, {}),
    "exact": (GradientBoostingRegressor(method="friedman", loss="huber", cv=2), None, {}),
    "folds": (GradientBoostingRegressor(cv=KFold(2)), None, {"offset": QUERIES / 99}),
    "hinge": (GradientBoostingClassifier(loss="hinge"), lambda y: y > 1, {}),
    "ranking": (GradientBoostingRanker(), lambda y: y.round().clip(max=4), {"groups": QUERIES}),
    "cox": (GradientBoostingSurvival(), lambda y: np.column_stack([y, QUERIES % 3 > 0]), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_lazy_frame_gives_the_same_model(case, shrink, tmp_path):
    (model, to_target, arguments), (X, y) = CASES[case], make_table()
    model, y = clone(model).set_params(n_estimators=3), to_target(y) if to_target else y
    expected = clone(model).fit(X, y, **arguments)
    X.write_parquet(tmp_path / "data.parquet")
    shrink()
    model.fit(lazy := pl.scan_parquet(tmp_path / "data.parquet"), y, **arguments)
    assert saved(model, tmp_path) == saved(expected, tmp_path)
    offset = arguments.get("offset")
    assert_array_equal(model.predict(lazy, offset=offset), expected.predict(X, offset=offset))


def test_a_lazy_frame_gives_the_same_difference_of_dates(shrink, tmp_path):
    X, y = make_orders(N_ROWS)
    model = GradientBoostingRegressor(learning_rate=0.5, cv=2)
    expected = clone(model).fit(X := pl.from_pandas(X), y)
    assert "shipped - ordered" in expected.schema_.input_names()
    X.write_parquet(tmp_path / "data.parquet")
    shrink()
    model.fit(pl.scan_parquet(tmp_path / "data.parquet"), y)
    assert saved(model, tmp_path) == saved(expected, tmp_path)


def test_a_lazy_frame_gives_the_same_words(shrink, tmp_path):
    X, y = make_messages(N_ROWS)
    model = GradientBoostingRegressor(n_estimators=3, cv=2)
    expected = clone(model).fit(X := pl.from_pandas(X), y)
    assert expected.score(X, y) > 0.4
    X.write_parquet(tmp_path / "data.parquet")
    shrink()
    model.fit(pl.scan_parquet(tmp_path / "data.parquet"), y)
    assert saved(model, tmp_path) == saved(expected, tmp_path)


def test_any_query_serves_with_lazy_targets_a_validation_set_and_a_warm_start(shrink, tmp_path):
    def fit(read):
        model = GradientBoostingRegressor(warm_start=True)
        frames = (X.with_columns(y=y).lazy() for X, y in map(make_table, range(2)))
        train, held = (frame.filter(pl.col("size") < 1) for frame in frames)
        for n_estimators in 2, 4:
            model.set_params(n_estimators=n_estimators)
            (X, y), (X_val, y_val) = (read(one.drop("y"), one.select("y")) for one in (train, held))
            model.fit(X, y, X_val=X_val, y_val=y_val)
        return saved(model, tmp_path), model.evaluate(X, y).rmse, model.shap_values(X).tolist()

    expected = fit(lambda X, y: (X.collect(), y.collect().to_series()))
    shrink()
    assert fit(lambda X, y: (X, y)) == expected


def test_a_query_whose_order_changes_is_refused(shrink):
    shrink()
    (X, y), turns = make_table(), itertools.count()
    shifty = X.lazy().map_batches(
        lambda rows: rows.sample(fraction=1, shuffle=True, seed=next(turns))
    )
    with pytest.raises(ValueError, match="other rows or another order"):
        GradientBoostingRegressor(n_estimators=1).fit(shifty, y)


@pytest.mark.parametrize("case", ["weights", "ranking", "cox"])
@pytest.mark.parametrize("is_cramped", [False, True])
def test_the_default_model_is_about_as_good(case, is_cramped, shrink, monkeypatch):
    (model, to_target, arguments), tables = CASES[case], map(make_table, range(2))
    (X, y), (X_new, y_new) = ((X, to_target(y) if to_target else y) for X, y in tables)
    model = clone(model).set_params(learning_rate=0.3, n_iter_no_change=2)
    expected = model.fit(X, y, **arguments).score(X_new, y_new, **arguments)
    shrink()
    for module in automatic, fold_data:
        monkeypatch.setattr(module, "SAMPLE_ROWS", 700)
    monkeypatch.setattr(planning, "_MOST_CELLS_FOR_TWO_COPIES", 0 if is_cramped else 2**28)
    score = model.fit(X.lazy(), y, **arguments).score(X_new, y_new, **arguments)
    assert score > expected - (0.06 if is_cramped else 0.02)
    assert not is_cramped or len(model.params_["styles"]) == 1


@pytest.mark.parametrize("n_sampled", [700, 60_000])
def test_a_dated_file_is_forecast(n_sampled, shrink, monkeypatch):
    X, y, X_late, y_late = dated.split(*dated.make_panel(dated.diverging))
    shrink()
    for module in automatic, fold_data, forecasting:
        monkeypatch.setattr(module, "SAMPLE_ROWS", n_sampled)
    model = GradientBoostingRegressor(learning_rate=0.3).fit(pl.from_pandas(X).lazy(), y)
    assert model.params_["forecast"]["series"] == ["shop"]
    assert dated.rmse(model, X, y) < 1.2
    assert dated.rmse(model, X_late, y_late) < 1.8
    lazy = pl.from_pandas(pd.concat([X, X_late])).lazy()
    assert (model.predict_interval(lazy) == model.predict_interval(lazy.collect())).all()


def column(*runs):
    """Return a CSV whose first column has these cells, each for longer than a batch."""
    return "x;y\n" + "".join(f"{cell};{row % 7}\n" for cell in runs for row in range(900))


TEXTS = SAVED_AS | {
    "whole numbers, then fractions": lambda: column("1", "2.5", ""),
    "whole numbers, then commas": lambda: column("1", "", "2,5"),
    "numbers, then codes": lambda: column("123", "0123"),
    "codes, then fractions": lambda: column("0123", "0.5"),
    "numbers, then words": lambda: column("1", "a", "b", "c"),
    "a few strays": lambda: column("1", "2") + "?;1\n" + column("3")[4:] + "?;1\n",
    "ambiguous days, then clear ones": lambda: column("01/02/2024", "13/02/2024"),
    "only ambiguous days": lambda: column("01/02/2024", "03/02/2024"),
    "days of two orders": lambda: column("13/02/2024", "02/13/2024"),
    "zones on some": lambda: column("2024-01-02 10:00", "2024-01-02 10:00Z"),
    "a mark in another column": lambda: column("1.234", "2.345") + "3.456;0,5\n",
    "no mark anywhere": lambda: column("1.234", "2.345"),
    "NA, then blanks": lambda: column("NA", "US", ""),
    "NA without blanks": lambda: column("US", "NA"),
    "NaN among numbers": lambda: column("NaN", "1", "NA"),
    "booleans after blanks": lambda: column("", "TRUE", "false"),
    "booleans after numbers": lambda: column("1", "TRUE"),
    "beyond Int64": lambda: column("1", str(2**63 + 1)),
    "nothing": lambda: column("", "NA"),
    "line ends in quotes": lambda: column('"a\nb ""c"""', '"d;\n\n"'),
    "blank rows": lambda: column("1").replace("\n", "\n\n") + ";\n" * 3000 + "2;1",
    "one column": lambda: "x\n" + "1\n\n" * 3000,
    "a short row": lambda: column("1", "2") + "3\n",
    "a long row": lambda: column("1", "2") + "3;4;5\n",
}


@pytest.mark.parametrize("form", TEXTS)
def test_text_in_batches_is_read_as_it_is_whole(form, shrink, tmp_path):
    def read():
        try:
            with open_data(path, ["price", "x"], TextOptions()) as file:
                found = file.read_labelled(file.names, [], KnownFormats())
                table = batches.scan(file.names, found.batches).collect()
        except ValueError as error:
            return str(error)
        return found.format, table.schema, table.fill_nan(None).rows()

    write(TEXTS[form](), path := tmp_path / "data.csv")
    expected = read()
    for bytes_held in 0, 20_000, 10**8:  # No room, room that runs out, and room for all.
        shrink(2**13 if form in SAVED_AS else 2**12, bytes_held)
        assert read() == expected


def write_files(form):
    X, y = make_table()
    table = X.with_columns(y=np.where(y > 1, "high", "low"), w=1 + np.arange(N_ROWS) % 3)
    table.write_parquet("whole.parquet")
    if form == "data.csv":
        table.write_csv(form)
        return form
    Path(form).mkdir()
    Path(form, "_SUCCESS").touch()
    cuts = itertools.pairwise([0, 0, *range(100, 1100, 100), N_ROWS])
    for number, (start, stop) in enumerate(cuts):
        part = table[start:stop].cast({"w": pl.Int8 if number % 2 else pl.Float64})
        part = part.with_columns(count=None) if stop <= 500 else part
        part[:, :: -1 if number % 3 else 1].write_parquet(f"{form}/part.{number}.parquet")
    return form


FLAGS = "--target y --weight w --n-estimators 3 --class-weight low=2 --subsample 0.8"


@pytest.mark.parametrize("form", ["data.csv", "folder"])
@pytest.mark.parametrize("more", ["", "--test-size 0.3 --groups shop --cv 2"])
def test_the_commands_give_the_same_results_in_batches(form, more, run, shrink):
    def results(data):
        status, report, messages = run(f"fit {data} {FLAGS} {more} --out model.json")
        assert status == 0, messages
        others = (run(f"{command} model.json {data}") for command in ("predict", "evaluate"))
        content = json.loads(Path("model.json").read_text())["content"]
        del content["schema"]["format"]  # That alone tells text from Parquet.
        return report, content, *others

    data = write_files(form)
    expected = results("whole.parquet")
    shrink()
    assert results(data) == expected


def test_a_folder_may_be_keyed_and_must_be_one_table(run):
    for year in 2023, 2024:
        Path(f"data/year={year}").mkdir(parents=True)
        pl.DataFrame({"x": range(20), "y": year / 7}).write_parquet(f"data/year={year}/0.parquet")
    assert run("fit data --target y --n-estimators 5 --out model.json")[0] == 0
    assert load("model.json").relative_influence()["year"] == pytest.approx(100)
    for other, message in [
        ({"x": ["a"], "y": 1.0}, "Column 'x' has type String in 1.parquet, but Int64"),
        ({"y": [1.0]}, "only one of them has 'x'"),
    ]:
        pl.DataFrame(other).write_parquet("data/year=2024/1.parquet")
        assert message in run("fit data --target y")[2]
    assert "overwrite an input" in run("fit data --target y --out data/year=2024/0.parquet")[2]
    Path("empty").mkdir()
    assert "holds no .parquet files" in run("fit empty --target y")[2]


def test_a_scheduler_gives_the_same_model(run, shrink):
    from distributed import LocalCluster

    sources = list(map(write_files, ["data.csv", "folder"]))
    expected = run(f"fit whole.parquet {FLAGS} --out expected.json")[1]
    shrink()
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **options) as cluster:
        flags = f"{FLAGS} --out model.json --scheduler {cluster.scheduler_address}"
        for data in sources:
            status, report, messages = run(f"fit {data} {flags}")
            assert status == 0, messages
            assert report == expected
            assert_same_trees(load("model.json"), load("expected.json"))
        _, report, messages = run(f"fit folder {flags} --test-size 0.2 --time-column none")
        assert "Held-out rows: 300" in report
        assert "to 1,200 rows" in messages
        assert load("model.json").predict_set(make_table()[0]).any(axis=1).all()
        X, y = dated.make_panel(dated.rising, 100)
        X.assign(y=y).to_parquet("dated.parquet")
        flags_dated = f"--n-estimators 3 --test-size 0.2 --scheduler {cluster.scheduler_address}"
        _, report, messages = run(f"fit dated.parquet --target y {flags_dated}")
        assert "from day = 2021-03-22" in messages
        assert "Held-out rows: 120" in report
        grouped = "--groups shop --cv 2"
        _, expected, _ = run(f"fit folder {FLAGS} {grouped}")
        assert run(f"fit folder {flags} {grouped}")[1] == expected
        assert "Out-of-fold" in expected
        grouped += " --test-size 0.3"
        assert (
            "either whole groups or"
            in run(f"fit dated.parquet --target y {flags_dated} --groups shop")[2]
        )
        assert "Held-out rows" in run(f"fit folder {flags} {grouped} --time-column none")[1]
