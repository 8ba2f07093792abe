"""Every type of column gives the model of its plain form, or an error that names the column."""

import datetime
import decimal
import zoneinfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import pytz
from dateutil import tz
from numpy.testing import assert_array_equal

import stagewise
from stagewise import GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.data import scans
from stagewise.data.source import open_source

N_ROWS = 60
STEPS = np.arange(N_ROWS) // 2 % 5
Y = np.array([3.0, 0, 7, 1, 5])[STEPS] + np.arange(N_ROWS) % 2 / 8


def spread(*values):
    """Give each of five steps a value."""
    return [values[step] for step in STEPS]


WORDS = spread("b", "é", None, "a word of over twelve bytes", "c")
WHOLE, HALVES = spread(4, 1, None, 9, 2), spread(0.5, -1.5, None, 8.0, 2.0)
FLAGS = spread(True, False, None, True, False)
DAYS = spread(*(day and datetime.date(2024, day, day) for day in (3, 1, None, 9, 5)))
MOMENTS = [day and datetime.datetime.combine(day, datetime.time(23)) for day in DAYS]
CLOCKS = spread(*(hour and datetime.time(hour, 5) for hour in (3, 1, None, 23, 5)))
SPANS = [whole and datetime.timedelta(seconds=whole) for whole in WHOLE]
DECIMALS = [half and decimal.Decimal(half) for half in HALVES]
NANOSECONDS = pc.add(pa.array(CLOCKS, pa.time64("ns")).cast(pa.int64()), 7).cast(pa.time64("ns"))


def dictionary(values, index, kind):
    encoded = pa.array(values).dictionary_encode()
    return pa.DictionaryArray.from_arrays(
        encoded.indices.cast(index), encoded.dictionary.cast(kind)
    )


def runs(values, kind=None):
    encoded = pc.run_end_encode(pa.array([values[-1], *values]))
    values = encoded.values.cast(kind or encoded.values.type)
    return pa.RunEndEncodedArray.from_arrays(encoded.run_ends, values)[1:]


def category(values):
    return pd.Series(values, dtype=object).astype("category")


ARROW = {
    "large_string": (pa.array(WORDS, pa.large_string()), WORDS),
    "string_view": (pa.array(WORDS, pa.string_view()), WORDS),
    "dictionary_uint8": (dictionary(WORDS, pa.uint8(), pa.string()), WORDS),
    "dictionary_of_views": (dictionary(WORDS, pa.uint32(), pa.string_view()), WORDS),
    "dictionary_uint64": (dictionary(WORDS, pa.uint64(), pa.large_string()), WORDS),
    "dictionary_of_integers": (dictionary(WHOLE, pa.int8(), pa.int16()), category(WHOLE)),
    "dictionary_of_floats": (dictionary(HALVES, pa.int64(), pa.float32()), category(HALVES)),
    "dictionary_of_flags": (dictionary(FLAGS, pa.int8(), pa.bool_()), category(FLAGS)),
    "dictionary_of_days": (dictionary(DAYS, pa.int8(), pa.date32()), category(DAYS)),
    "dictionary_with_null": (pa.array(WORDS).dictionary_encode("encode"), WORDS),
    "dictionary_a_chunk": (
        pa.chunked_array([pa.array(part).dictionary_encode() for part in (WORDS[:7], WORDS[7:])]),
        WORDS,
    ),
    "polars_categorical": (pa.table(pl.DataFrame({"c": WORDS}, {"c": pl.Categorical}))[0], WORDS),
    "chunks": (pa.chunked_array([WHOLE[:9], [], WHOLE[9:]], pa.uint8()), WHOLE),
    "runs_of_text": (runs(WORDS), WORDS),
    "runs_of_views": (runs(WORDS, pa.string_view()), WORDS),
    "runs_of_integers": (runs(WHOLE), WHOLE),
    "runs_of_days": (runs(DAYS), DAYS),
    "float16": (pa.array(HALVES).cast(pa.float16()), HALVES),
    "decimal128": (pa.array(DECIMALS, pa.decimal128(9, 2)), HALVES),
    "decimal256": (pa.array(DECIMALS, pa.decimal256(50, 2)), HALVES),
    "bool": (pa.array(FLAGS), FLAGS),
    "date32": (pa.array(DAYS, pa.date32()), DAYS),
    "date64": (pa.array(DAYS, pa.date64()), DAYS),
    "timestamp_s": (pa.array(MOMENTS, pa.timestamp("s")), MOMENTS),
    "time32_s": (pa.array(CLOCKS, pa.time32("s")), CLOCKS),
    "time32_ms": (pa.array(CLOCKS, pa.time32("ms")), CLOCKS),
    "time64_ns": (NANOSECONDS, CLOCKS),
    "duration_ns": (pa.array(SPANS, pa.duration("ns")), SPANS),
    "null": (pa.nulls(N_ROWS), [None] * N_ROWS),
    "bool8": (pa.ExtensionArray.from_storage(pa.bool8(), pa.array(FLAGS).cast(pa.int8())), FLAGS),
    "json": (pa.array(WORDS, pa.json_()), WORDS),
    "period": (pa.array(pd.Series(DAYS, dtype="period[D]")), DAYS),
    "intervals": (pa.array(pd.cut(pd.Series(HALVES), 3)), pd.cut(pd.Series(HALVES), 3)),
}
POLARS = {
    "string": (pl.Series(WORDS), WORDS),
    "categorical": (pl.Series(WORDS, dtype=pl.Categorical), WORDS),
    "enum": (pl.Series(WORDS, dtype=pl.Enum(["z", *sorted({*WORDS} - {None})])), WORDS),
    "int8": (pl.Series(WHOLE, dtype=pl.Int8), WHOLE),
    "int128": (pl.Series(WHOLE, dtype=pl.Int128), WHOLE),
    "float16": (pl.Series(HALVES, dtype=pl.Float16), HALVES),
    "decimal": (pl.Series(DECIMALS), HALVES),
    "bool": (pl.Series(FLAGS), FLAGS),
    "date": (pl.Series(DAYS), DAYS),
    "zoned": (pl.Series(MOMENTS).dt.replace_time_zone("UTC"), MOMENTS),
    "time": (pl.Series(NANOSECONDS), CLOCKS),
    "duration": (pl.Series(SPANS), SPANS),
    "null": (pl.Series([None] * N_ROWS), [None] * N_ROWS),
    "object": (pl.Series(WORDS, dtype=pl.Object), WORDS),
    "extension": (pl.Series(WHOLE).ext.to(pl.Extension("test.count", pl.Int64)), WHOLE),
}
PANDAS = {
    "sparse_floats": (pd.Series(HALVES, dtype="Sparse[float]"), HALVES),
    "sparse_integers": (pd.Series(STEPS, dtype="Sparse[int]"), STEPS),
    "sparse_flags": (pd.Series(STEPS > 2, dtype="Sparse[bool]"), STEPS > 2),
    "sparse_text": (pd.Series(WORDS, dtype="Sparse[object]"), WORDS),
    "sparse_dates": (pd.Series(pd.arrays.SparseArray(pd.to_datetime(MOMENTS))), MOMENTS),
    "float16": (pd.Series(HALVES, dtype="float16"), HALVES),
    "Float32": (pd.Series(HALVES, dtype="Float32"), HALVES),
    "UInt8": (pd.Series(WHOLE, dtype="UInt8"), WHOLE),
    "boolean": (pd.Series(FLAGS, dtype="boolean"), FLAGS),
    "python_string": (pd.Series(WORDS, dtype="string[python]"), WORDS),
    "arrow_string": (pd.Series(WORDS, dtype="string[pyarrow]"), WORDS),
    "period": (pd.Series(DAYS, dtype="period[D]"), DAYS),
}


def in_pandas(column):
    return pd.Series(pd.arrays.ArrowExtensionArray(column))


def whole(column):
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


HOLDERS = {
    "table": (ARROW, lambda column: pa.table({"c": column})),
    "batch": (ARROW, lambda column: pa.record_batch({"c": whole(column)})),
    "arrow_pandas": (ARROW, lambda column: in_pandas(column).to_frame("c")),
    "arrow_dict": (ARROW, lambda column: {"c": column}),
    "polars": (POLARS, lambda column: column.to_frame("c")),
    "pattern": (POLARS, lambda column: pl.DataFrame({"^c$": column})),
    "star": (POLARS, lambda column: pl.DataFrame({"*": column})),
    "lazy": (POLARS, lambda column: pl.DataFrame({"^c$": column}).lazy()),
    "pandas": (PANDAS, lambda column: column.to_frame("c")),
    "pandas_dict": (PANDAS, lambda column: {"c": column.array}),
}


def fit(X, y=Y, kind=GradientBoostingRegressor, **arguments):
    params = {"cv": 2} if "groups" in arguments else {}
    return kind(n_estimators=3, min_samples_leaf=2, n_jobs=1, **params).fit(X, y, **arguments)


@pytest.mark.parametrize(
    ("holder", "case"), [(name, case) for name, (cases, _) in HOLDERS.items() for case in cases]
)
def test_a_column_gives_the_model_of_its_plain_form(holder, case):
    cases, hold = HOLDERS[holder]
    column, plain = cases[case]
    model, reference = fit(hold(column)), fit({"c": plain})
    expected = reference.predict({"c": plain})
    assert [*model.column_kinds_.values()] == [*reference.column_kinds_.values()]
    assert model.schema_.column(0).levels == reference.schema_.column(0).levels
    assert_array_equal(model.predict(hold(column)), expected)
    for row in range(0, 10, 2):
        assert model.predict(hold(column[row : row + 1])) == expected[row]
    if holder != "lazy":
        rows = np.array([9, 0, 4, 7])
        picked = model.schema_.read(open_source(hold(column)).take(rows).take(slice(1, None)))
        inputs = reference.schema_.read(open_source({"c": plain}))
        assert_array_equal(picked.column(0), inputs.column(0, rows[1:]))


VECTORS = {
    **{f"arrow_{name}": case for name, case in ARROW.items()},
    **{f"arrow_pandas_{name}": (in_pandas(one), plain) for name, (one, plain) in ARROW.items()},
    **{f"polars_{name}": (one.alias("^c$"), plain) for name, (one, plain) in POLARS.items()},
    **{f"pandas_{name}": case for name, case in PANDAS.items()},
}


@pytest.mark.parametrize("case", [case for case in VECTORS if not case.endswith("_a_chunk")])
def test_a_column_as_target_and_groups(case):
    column, plain = VECTORS[case]
    X = {"x": STEPS[6:14]}
    if pd.isna(plain[4]):
        with pytest.raises(ValueError, match="y contains NaN, infinity or a missing value"):
            fit({"x": STEPS}, column, GradientBoostingClassifier)
        with pytest.raises(ValueError, match="groups is missing"):
            fit({"x": STEPS}, groups=column)
    if pd.isna(plain[0]):
        return
    column, plain = column[6:14], plain[6:14]
    grouped, reference = (fit(X, Y[6:14], groups=one) for one in (column, plain))
    assert_array_equal(grouped.cv_loss_, reference.cv_loss_)
    if isinstance(next(iter(plain)), float):
        assert_array_equal(fit(X, column).predict(X), fit(X, plain).predict(X))
    else:
        found, expected = (fit(X, y, GradientBoostingClassifier) for y in (column, plain))
        assert_array_equal(found.predict_proba(X), expected.predict_proba(X))


UNUSABLE = {
    "binary": pa.array([b"a"] * N_ROWS),
    "binary_view": pa.array([b"a"] * N_ROWS, pa.binary_view()),
    "uuid": pa.array([b"a" * 16] * N_ROWS, pa.uuid()),
    "list": pa.array([[1]] * N_ROWS),
    "list_view": pa.array([[1]] * N_ROWS, pa.list_view(pa.int64())),
    "struct": pa.array([{"a": 1}] * N_ROWS),
    "map": pa.array([[("a", 1)]] * N_ROWS, pa.map_(pa.string(), pa.int64())),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((N_ROWS, 2))),
    "months": pa.array([pa.MonthDayNano([1, 2, 3])] * N_ROWS),
    "interval": pa.array(pd.Series(pd.interval_range(0, N_ROWS))),
    "dictionary_of_lists": pa.DictionaryArray.from_arrays([0] * N_ROWS, [[1]]),
}


@pytest.mark.parametrize("holder", ["table", "arrow_pandas"])
@pytest.mark.parametrize("case", UNUSABLE)
def test_an_unusable_column_is_named(holder, case):
    hold, column = HOLDERS[holder][1], UNUSABLE[case]
    with pytest.raises((TypeError, ValueError), match="Column 'c'"):
        fit(hold(column))
    for rows in column, column[:1]:
        with pytest.raises((TypeError, ValueError), match="Column 'c'"):
            fit({"c": STEPS}).predict(hold(rows))
    # Intervals can be classes.
    for kind in GradientBoostingRegressor, *[GradientBoostingClassifier] * (case != "interval"):
        with pytest.raises(ValueError, match=r"^y "):
            fit({"c": STEPS}, hold(column)["c"], kind)


@pytest.mark.parametrize(
    ("case", "is_declared"),
    [
        *((f"{library}_string_view", False) for library in ("arrow", "arrow_pandas")),
        *((f"{library}_polars_categorical", True) for library in ("arrow", "arrow_pandas")),
        ("arrow_runs_of_text", False),
        ("polars_string", False),
        ("polars_enum", True),
        ("pandas_arrow_string", False),
    ],
)
def test_only_categorical_types_are_declared(case, is_declared):
    assert open_source({"c": VECTORS[case][0]}).read(0, False).is_declared == is_declared


INSTANTS = pd.Series(pd.date_range("2024-03-25", periods=N_ROWS, freq="7h", tz="UTC"))
TWO_HOURS = datetime.timedelta(hours=2)


@pytest.mark.parametrize(
    ("zone", "name"),
    [
        (tz.tzutc(), "UTC"),
        (tz.gettz("Europe/Paris"), "Europe/Paris"),
        (tz.tzoffset("summer", 7200), "UTC+02:00"),
        (pytz.utc, "UTC"),
        (pytz.FixedOffset(-210), "UTC-03:30"),
        (pytz.timezone("Europe/Paris"), "Europe/Paris"),
        (zoneinfo.ZoneInfo("Europe/Paris"), "Europe/Paris"),
        (datetime.timezone(TWO_HOURS, "CET"), "UTC+02:00"),
        ("utc", "UTC"),
        ("+00:00", "UTC"),
        ("+02", "UTC+02:00"),
        ("-0330", "UTC-03:30"),
    ],
    ids=str,
)
def test_any_librarys_zone(zone, name, tmp_path):
    local = INSTANTS.dt.tz_convert(name)
    y = local.dt.hour + 30 * local.dt.day_of_week
    expected = fit({"c": local}, y).predict({"c": local})
    if isinstance(zone, str):
        column = pa.array(INSTANTS).cast(pa.timestamp("us", zone))
        tables = [HOLDERS[one][1] for one in ("table", "arrow_pandas")]
    else:
        column = INSTANTS.dt.tz_convert(zone)
        tables = [HOLDERS["pandas"][1], lambda rows: {"c": [one.to_pydatetime() for one in rows]}]
    for hold in tables:
        fit(hold(column), y).save(tmp_path / "model.json")
        model = stagewise.load(tmp_path / "model.json")
        assert model.schema_.column(0).zone == name
        assert_array_equal(model.predict(hold(column)), expected)
        assert model.predict(hold(column[40:41])) == expected[40]
        assert model.to_sql("rows") == fit({"c": local}, y).to_sql("rows")


def test_a_zone_without_a_name_is_refused_only_at_the_fit():
    zone = tz.tzstr("EST5EDT")
    rows = {"c": [one.to_pydatetime().astimezone(zone) for one in INSTANTS]}
    with pytest.raises(ValueError, match=r"Column 'c' .* not known by name"):
        fit(rows)
    model = fit({"c": INSTANTS})
    assert_array_equal(model.predict(rows), model.predict({"c": INSTANTS}))


def test_names_like_patterns_in_a_long_scan(monkeypatch, tmp_path):
    monkeypatch.setattr(scans, "_MOST_CELLS_HELD", 0)
    table = pl.DataFrame({"c": Y[::-1].copy(), "^c$": WORDS, "*": WHOLE, "^.*$": FLAGS})
    table.write_parquet(tmp_path / "rows.parquet")
    expected = fit(table.to_dict(as_series=False)).predict(table)
    for lazy in table.lazy(), pl.scan_parquet(tmp_path / "rows.parquet"):
        assert_array_equal(fit(lazy).predict(lazy), expected)


def test_only_a_plan_that_is_understood_is_read_in_slices(tmp_path):
    table = pl.DataFrame({"a": STEPS, "Parquet SCAN SLICE: ": STEPS})
    table.write_parquet(tmp_path / "rows.parquet")
    table.write_csv(tmp_path / "rows.csv")
    scan = pl.scan_parquet(tmp_path / "rows.parquet")

    def plan(frame):
        return frame.slice(1, scans._TRIAL_LENGTH).explain()

    assert scans._slices_in_parquet(plan(scan))
    for other in scan.filter(pl.col("a") > 1), scan.sort("a"), pl.scan_csv(tmp_path / "rows.csv"):
        assert not scans._slices_in_parquet(plan(other))
    assert not scans._slices_in_parquet(f"LIMIT {scans._TRIAL_LENGTH}\n{plan(scan)}")
    assert not scans._slices_in_parquet("")
