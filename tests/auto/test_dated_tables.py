"""The dated tables of the robustness benchmark."""

import numpy as np
import pandas as pd
import pytest
from dated_tables import FAMILIES, generate_dated_table
from robustness import measure_test_loss
from suite import expand_dates


@pytest.mark.parametrize("family", FAMILIES)
def test_table_is_repeatable_and_tested_on_its_latest_quarter(family):
    table, again = generate_dated_table(family, 0), generate_dated_table(family, 0)
    pd.testing.assert_frame_equal(table.train.X, again.train.X)
    np.testing.assert_array_equal(table.test.y, again.test.y)
    assert table.train.X.date.max() < table.test.X.date.min()
    assert len(table.train.y) / len(table.test.y) == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if FAMILIES[name].target == "additive"]
)
def test_noise_floor_of_an_additive_target_is_one(family):
    table = generate_dated_table(family, 0)
    margin = 3 / np.sqrt(len(table.test.y))
    assert measure_test_loss(table, table.expected) == pytest.approx(1, abs=margin)


def test_other_libraries_get_a_date_as_days_month_weekday_and_hour():
    rows = pd.DataFrame({"date": pd.to_datetime(["1970-02-01 12:00"]), "x": [7]})
    assert expand_dates(rows).iloc[0].tolist() == [7, 31.5, 2, 6, 12]
