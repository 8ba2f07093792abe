"""What every class of column must do, on plain values."""

import numpy as np
import pytest

from stagewise.data.column_types import COLUMN_TYPES, read_column
from stagewise.data.columns import (
    CategoryColumn,
    DateColumn,
    DurationColumn,
    IgnoredColumn,
    NumberColumn,
    OrderedColumn,
    TargetEncodedColumn,
    TimeColumn,
)
from stagewise.data.imported_columns import GroupedColumn, ZeroMissingColumn
from stagewise.data.text.column import TextColumn
from stagewise.data.text.vocabulary import Vocabulary
from stagewise.data.values import Levels, Numbers, Times

NAN, HOUR = np.nan, 3.6e9
LEVELS = Levels(np.array([0, 1, -1]), ["b", "new"])
ENCODED = TargetEncodedColumn(("a", "b"), tables=np.arange(8.0).reshape(2, 4))
TEXT = TextColumn(
    ("a", "b"),
    tables=ENCODED.tables,
    vocabulary=Vocabulary((" new ",), np.array([4.0]), False),
    weights=np.array([[0.0, 3.0]]),
    measures=("length",),
)
MICROSECONDS = np.array([0, 2 * HOUR, NAN])
GROUPED = GroupedColumn(
    ("a", "b"),
    groups=np.array([[0, 1, 0, NAN], [1, 0, 2, NAN]]),
    code_edges=np.array([0.0, 1, 2]),
    code_entries=np.array([2.0, 0, 1, 2]),
    has_names=True,
)
CASES = [
    (ZeroMissingColumn(), Numbers(np.array([1.5, 0, NAN])), [[1.5, NAN, NAN]]),
    (NumberColumn(), Numbers(np.array([1.5, 0, NAN])), [[1.5, 0, NAN]]),
    (GROUPED, LEVELS, [[1, 0, NAN], [0, 2, NAN]]),
    (OrderedColumn(("b", "a")), LEVELS, [[0, NAN, NAN]]),
    (ENCODED, LEVELS, [[1, 2, 3], [5, 6, 7]]),
    (CategoryColumn(("a", "b")), LEVELS, [[1, 2, NAN]]),
    (TEXT, LEVELS, [[1, 2, 3], [5, 6 + 3 / 2, 7], [1, 3, NAN]]),
    (
        DateColumn("UTC-01:00"),
        Times("date", MICROSECONDS, "UTC"),
        [MICROSECONDS, [12, 1, NAN], [2, 3, NAN], [23, 1, NAN]],
    ),
    (DurationColumn(), Times("duration", MICROSECONDS), [MICROSECONDS]),
    (TimeColumn(), Times("time", MICROSECONDS), [MICROSECONDS]),
    (IgnoredColumn("id"), LEVELS, [[NAN, NAN, NAN]]),
]


@pytest.mark.parametrize(
    ("calendar", "expected"),
    [((), []), (("minute of day", "day of year"), [[1380, 60, NAN], [365, 1, NAN]])],
)
def test_a_date_has_only_the_parts_in_its_calendar(calendar, expected):
    column = read_column(DateColumn("UTC-01:00", calendar).to_entry())
    assert column.parts == ("", *calendar)
    inputs = column.inputs("x", Times("date", MICROSECONDS, "UTC"))
    np.testing.assert_array_equal(inputs, [MICROSECONDS, *expected])


def test_every_class_has_a_case():
    assert tuple(type(column) for column, _, _ in CASES) == COLUMN_TYPES


@pytest.mark.parametrize(("column", "values", "expected"), CASES)
def test_inputs_before_and_after_the_model_file(column, values, expected):
    copy = read_column(column.to_entry())
    assert type(copy) is type(column)
    assert copy.is_like(column)
    assert column.n_inputs == len(expected)
    for one in column, copy:
        np.testing.assert_array_equal(one.inputs("x", values), expected)


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        (NumberColumn(), {"kind": "image"}, "unknown kind 'image'"),
        (DateColumn(), {"levels": ("a",)}, "levels are wrong"),
        (DateColumn(), {"zone": "Mars/Olympus"}, "not known by name"),
        (DateColumn(), {"calendar": ("week",)}, "calendar parts are wrong"),
        (DateColumn(), {"calendar": ("hour", "hour")}, "calendar parts are wrong"),
        (DateColumn(), {"calendar": None}, "calendar parts are wrong"),
        (TimeColumn(), {"reason": "id"}, "unknown reason"),
        (IgnoredColumn(), {"reason": "dull"}, "unknown reason"),
        (IgnoredColumn(), {"tables": np.ones(2)}, "statistics are wrong"),
        (CategoryColumn(("a",)), {"levels": ()}, "levels are wrong"),
        (CategoryColumn(("a",)), {"levels": ("a", "a")}, "listed twice"),
        (ENCODED, {"tables": np.full(4, NAN)}, "statistics are wrong"),
        (TEXT, {"tokens": (3,)}, "words are wrong"),
        (TEXT, {"idfs": np.zeros(1)}, "words are wrong"),
        (TEXT, {"weights": np.full(2, NAN)}, "words are wrong"),
        (TEXT, {"measures": ("width",)}, "measures are wrong"),
    ],
)
def test_a_wrong_entry_is_refused(column, change, message):
    with pytest.raises(ValueError, match=message):
        read_column(column.to_entry() | change)


@pytest.mark.parametrize(
    ("column", "part", "threshold", "expected"),
    [
        (NumberColumn(), 0, 0.5, None),
        (DateColumn(), 0, 24 * HOUR, "1970-01-02"),
        (DateColumn(), 1, 2.5, "March"),
        (DateColumn(), 3, 2.5, "3"),
        (DateColumn(calendar=("day of year", "minute of day")), 1, 59.5, "60"),
        (DateColumn(calendar=("day of year", "minute of day")), 2, 449.5, "07:30"),
        (DurationColumn(), 0, -HOUR, "-1:00:00"),
        (TimeColumn(), 0, 13 * HOUR, "13:00:00"),
    ],
)
def test_thresholds_are_shown_in_the_columns_terms(column, part, threshold, expected):
    assert column.format_threshold(part, threshold) == expected
