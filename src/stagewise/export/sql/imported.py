"""Teaches `CodeWriter` the kinds of column that only a model from LightGBM or XGBoost has."""

from typing import Any

import numpy as np

from stagewise.data.imported_columns import LARGEST_ZERO, GroupedColumn, ZeroMissingColumn
from stagewise.export.fields import InputPlace
from stagewise.export.sql.inputs import CodeWriter
from stagewise.export.sql.query import KeyedTable
from stagewise.export.sql.trees import code_name

_register: Any = vars(CodeWriter)["_add_code"].register


@_register(ZeroMissingColumn)
def _(writer: CodeWriter, column: ZeroMissingColumn, place: InputPlace) -> None:
    value, zero = writer._number(place.position), writer._dialect.number(LARGEST_ZERO)
    name = f"nonzero{place.position}"
    writer._computed[name] = f"CASE WHEN abs({value}) > {zero} THEN {value} END"
    writer._code_value(place.number, name)


@_register(GroupedColumn)
def _(writer: CodeWriter, column: GroupedColumn, place: InputPlace) -> None:
    codes = np.nan_to_num(column.groups[place.part] + 1).astype(np.int64)
    if not column.has_names:  # Its table has a row for each range of numbers, and not each level.
        _add_range_table(writer, column, place.position)
        codes = np.append(codes[column.code_entries.astype(np.intp)], 0)
    table, name = writer._level_table(place.position), code_name(place.number)
    if len(writer._trees.thresholds) > writer._dialect.packs_above:
        writer.packed[place.number] = table.pack(name, codes)
    else:
        table.columns[name] = codes


def _add_range_table(writer: CodeWriter, column: GroupedColumn, position: int) -> None:
    if position in writer._level_tables:
        return
    value, name = writer._number(position), f"range{position}"
    found = writer._dialect.code(value, column.code_edges)
    writer._computed[name] = f"CASE WHEN {value} IS NOT NULL THEN {found} END"
    # The last range is the table's row for any other key.
    keys = [[str(number + 1)] for number in range(len(column.code_edges))]
    writer._level_tables[position] = KeyedTable(name, keys)
