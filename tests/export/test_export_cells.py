"""Exports read case, padding, missing codes and ordered categories as `predict` does."""

import datetime
import itertools
import unicodedata
from dataclasses import replace

import numpy as np
import onnx_sessions
import pandas as pd
import pytest
from dateutil import tz
from sql_engines import ERRORS, Engine

from stagewise import GradientBoostingRegressor
from stagewise.data.cell_formats import DateFormat, NumberFormat, TableFormat, TextFormat
from stagewise.data.columns import Column
from stagewise.data.parsing import ParsedTable
from stagewise.export.sql import DIALECTS


@pytest.fixture
def engine(request):
    engine = Engine(request.param)
    yield engine
    engine.connection.close()


every_engine = pytest.mark.parametrize("engine", DIALECTS, indirect=True)


@pytest.fixture(params=[*DIALECTS, "onnx"])
def check(request, tmp_path):
    """Compare one runtime with `predict`."""

    def check(model, rows):
        if request.param == "onnx":
            model.to_onnx(tmp_path / "model.onnx")
            session = onnx_sessions.open_session((tmp_path / "model.onnx").read_bytes())
            onnx_sessions.assert_agrees(session, model, rows)
            return
        engine = Engine(request.param)
        with engine.connection:
            engine.check(model, rows)
        engine.connection.close()

    check.runtime = request.param
    return check


def fit_values(values, table_format=None, dtype=None, **params):
    """Fit a model in which each of `values` has a prediction of its own."""
    X = pd.DataFrame({"c": pd.Series([*values] * 6, dtype=dtype)})
    y = np.tile(np.arange(len(values)) ** 1.5, 6)
    model = GradientBoostingRegressor(
        n_estimators=3, learning_rate=0.9, min_samples_leaf=1, max_depth=8, n_jobs=1, **params
    )
    return model.fit(ParsedTable(X, table_format or TableFormat()), y)


def column(values, dtype=None):
    return pd.DataFrame({"c": pd.Series(values, dtype=dtype)})


WORDS = ["Lyon", "New  York", "ab", "Ab", "x ", " x", "X", "pad", "pad ", " Metz\t", "~ab", " =x"]
ACCENTED = ["Sète", "île de ré", "Straße", "ÉTÉ", "été", "Москва", "ΟΔΟΣ", "Σας", "İz", "izmir"]
MORE = [f"Shop {number}" for number in range(40)] + [f"SHOP {number}" for number in range(9)]


@pytest.mark.parametrize("more", [[], MORE], ids=["direct", "encoded"])
def test_case_and_padding(check, more):
    levels = [*WORDS, *ACCENTED, *more]
    model = fit_values([*levels, None])
    cases = str, str.lower, str.upper, str.title, str.capitalize
    spelt = [case(level.strip()) for level in [*levels, "new"] for case in cases]
    spelt += [unicodedata.normalize("NFD", text) for text in spelt] + [str.swapcase("Lyon"), "aB"]
    pads = ["", " ", "     "] + ["\t", "\u00a0\n"] * (check.runtime != "onnx")
    texts = [left + text + right for text in spelt for left, right in itertools.product(pads, pads)]
    rows = column([*levels, *texts, " ", "İzmir", None])
    assert len(set(model.predict(rows))) > 15
    check(model, rows)


@pytest.mark.parametrize("engine", ["duckdb", "postgresql"], indirect=True)
def test_any_mix_of_cases(engine):
    levels = ["σας", "οσσ", "ας'σ", "ªς.", "ς", "ας ος", "éàü", "ǆa"]
    letters = ([(one, one.upper(), one.title()) for one in level] for level in levels)
    texts = {"".join(text) for choices in letters for text in itertools.product(*choices)}
    engine.check(fit_values([*levels, None]), column([*sorted(texts), "ασ οσ"]))


def test_only_levels_that_are_told_apart_by_case_or_padding(check):
    for levels in ["a", "A"], ["a ", " a"], ["", " ", "None"]:
        check(fit_values([*levels, None]), column([*levels, "a", " A ", "  ", "NONE", None]))
    check(fit_values(["a", "b"]), column([" ", " "]))


CODES = TableFormat(missing=("-999", "?", "-99.9", "1900-01-01", "00:00", str(2**60 + 1)))
DAYS = [datetime.datetime(year, 1, 1) for year in (1850, 1950, 2000)]


@pytest.mark.parametrize(
    ("values", "codes", "params"),
    [
        ([-2000.0, -500.0, 3.0], [-999, -99.9, -999.5], {}),
        ([2**60 - 9, 2**60 - 5, 2**60 + 5], [2**60 + 1, 2**60, 2**60 + 2, -999], {}),
        ([1, 2, 3], [-999, 7], {"categorical_features": ["c"]}),
        (["a", "b", "c"], ["?", " ? ", "-999", "-999.0", "??"], {}),
        ([f"n{number}" for number in range(40)], ["?", " -999", "NA"], {}),
        (DAYS, [datetime.datetime(1900, 1, 1), datetime.datetime(1900, 1, 1, 1)], {}),
    ],
    ids=["numbers", "large", "number levels", "levels", "encoded", "dates"],
)
def test_missing_codes(check, values, codes, params):
    dtype = "Int64" if isinstance(values[0], int) else None
    model = fit_values([*values, None], CODES, dtype, **params)
    rows = column([*values, *codes, None], dtype)
    predicted = model.predict(rows)
    assert predicted[len(values)] == predicted[-1] != predicted[0]
    check(model, rows)


def test_blanks_and_na_of_a_text_file(check):
    model = fit_values(["a", "na", "b", None], TableFormat({"c": TextFormat(na_is_missing=True)}))
    check(model, column(["a", "na", "Na", "NA", " NA", "", "  ", None]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_missing_codes_in_an_array(check, dtype):
    X = np.tile([[-2000], [-500], [3], [np.nan]], (6, 1))
    X = np.ma.array(np.nan_to_num(X).astype(dtype), mask=np.isnan(X))
    X = X.filled(np.nan) if X.dtype.kind == "f" else X.data
    model = GradientBoostingRegressor(n_estimators=3, min_samples_leaf=1, n_jobs=1)
    model.fit(ParsedTable(X, CODES), np.tile([0, 1, 2, 9], 6))
    # SQLite has no float32, so it never holds the code that such an array does.
    is_held = dtype != np.float32 or check.runtime != "sqlite"
    check(model, np.array([[-2000], [-999], [-99.9 * is_held], [-99], [3]]).astype(dtype))


@every_engine
def test_missing_codes_among_numbers_held_as_text(engine):
    model = fit_values([-2000.0, -500.0, 3.0, None], CODES)
    engine.check(model, column(["3", " ? ", "-999", "-999.0", "-500", None]))


@every_engine
@pytest.mark.parametrize(
    ("cell_format", "values", "texts"),
    [
        (NumberFormat(","), [8.0, 900.5, 8000.0], ["8.000", "8.000,5", "900,5"]),
        (NumberFormat(","), [8, 2**60, 2**60 + 1], ["8.000", "8,5"]),
        (NumberFormat("."), [8.0, 900.5, 8000.0], ["8,000", "5%", "(8)"]),
        (NumberFormat(None, "km"), [8, 900, 7804], ["7804 km"]),
        (DateFormat("%d/%m/%Y"), DAYS, ["01/03/2024"]),
    ],
    ids=str,
)
def test_raw_text_is_never_misread(engine, cell_format, values, texts):
    model = fit_values(values, TableFormat({"c": cell_format}))
    engine.check(model, column(values))
    if cell_format.kind == "number":
        engine.check(model, column(["8", "8000", None]))
    for text in texts:
        engine.store(column([text]))
        with pytest.raises(ERRORS, match=r"Column '+c'+ must hold"):
            engine.predict(model)


@every_engine
def test_an_offset_held_as_text_is_never_misread(engine):
    model = fit_values([1.0, 2.0], TableFormat({"base": NumberFormat(",")}))
    engine.store(column([1.0]).assign(base="8.000"))
    with pytest.raises(ERRORS, match=r"Column '+base'+ must hold"):
        engine.predict(model, offset="base")


def test_sqlite_refuses_dates_that_look_like_its_own():
    model = fit_values(DAYS, TableFormat({"c": DateFormat("%Y-%d-%m")}))
    with pytest.raises(ValueError, match=r"Column 'c' .* month first"):
        model.to_sql("rows", "sqlite")


@pytest.mark.parametrize(
    "levels", [["low", "mid", "high", "Top"], MORE[::-1], [5, 3, 9, 1]], ids=len
)
def test_an_ordered_category(check, levels):
    kind = pd.CategoricalDtype(levels, ordered=True)
    model = fit_values([levels[0], *levels[2:], None], dtype=kind, monotonic_cst={"c": 1})
    others = [7] if isinstance(levels[0], int) else ["new", " TOP"]
    rows = column([*levels, *others, None])
    assert len(set(model.predict(rows))) > 3
    check(model, rows)


@pytest.mark.parametrize("zone", [tz.tzutc(), tz.tzoffset(None, -12600)], ids=str)
def test_zones_of_dateutil(check, zone):
    moments = pd.Series(pd.date_range("2024-03-25", periods=90, freq="7h", tz=zone))
    model = GradientBoostingRegressor(n_estimators=5, min_samples_leaf=2, n_jobs=1)
    model.fit({"c": moments}, moments.dt.hour)
    check(model, column(moments.dt.tz_convert(datetime.timezone(zone.utcoffset(None)))))


def test_a_kind_of_column_that_no_exporter_knows_is_refused_by_name(tmp_path):
    class LengthColumn(Column):
        kind = "length"

        def inputs(self, name, values):
            return [np.array([len(level) for level in values.levels])[values.codes]]

    X = pd.DataFrame({"title": np.arange(40.0)})
    model = GradientBoostingRegressor(n_estimators=2).fit(X, X["title"])
    model._adopt(replace(model._model, schema=replace(model.schema_, special={0: LengthColumn()})))
    assert np.diff(model.predict(pd.DataFrame({"title": ["a", "a" * 39]}))) > 0
    with pytest.raises(ValueError, match="SQL cannot compute 'title'"):
        model.to_sql("rows")
    with pytest.raises(ValueError, match="ONNX cannot compute 'title'"):
        model.to_onnx(tmp_path / "model.onnx")
