"""SHAP values as the shap package's `Explanation`, which its plots take."""

from typing import Any

import numpy as np

from stagewise.data.columns import Column, NumberColumn
from stagewise.data.source import Source
from stagewise.explain.reasons import spell_values
from stagewise.extras import needs_extra
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel, name_outputs

with needs_extra("shap", "explanation"):
    import shap  # type: ignore[import-not-found, import-untyped, unused-ignore]


def make_explanation(
    model: FittedModel, source: Source, values: Array, baseline: float | Array
) -> Any:
    """Wrap the `values` of the rows of a `source`, as `shap_values` returns them.

    Its `data` are numbers, by which the plots place and colour dots. If some columns are not, its
    `display_data` has their cells as text.
    """
    schema = model.schema
    if source.is_matrix and not schema.special:
        matrix = source.matrix.toarray() if hasattr(source.matrix, "toarray") else source.matrix
        data, shown = np.ma.filled(matrix.astype(np.float64), np.nan), None
    else:
        data, shown = _read_cells(model, source)
    return shap.Explanation(
        values,
        base_values=np.repeat([baseline], len(values), axis=0),
        data=data,
        display_data=shown,
        feature_names=list(map(str, schema.labels)),
        output_names=list(map(str, name_outputs(model).names)) or None,
    )


def _read_cells(model: FittedModel, source: Source) -> tuple[Array, Array | None]:
    schema, read = model.schema, model.schema.reader(source)
    data = np.full((source.n_rows, schema.n_columns), np.nan)
    texts = {}
    for position in range(schema.n_columns):
        column = schema.column(position)
        if column.kind == "ignored":
            continue
        data[:, position] = read(position)
        if not isinstance(column, NumberColumn):
            texts[position] = _spell_cells(source, position, column)
    if not texts:
        return data, None
    shown = data.astype(object)
    for position, cells in texts.items():
        shown[:, position] = cells
    return data, shown


def _spell_cells(source: Source, position: int, column: Column) -> list[str]:
    values = source.read(position, column.is_categorical)
    cells = spell_values(values, lambda time: column.format_threshold(0, time))
    return ["missing" if cell is None else cell for cell in cells]
