"""Infers the task from the targets, the loss and the other flags."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from stagewise.estimators.loading import ESTIMATORS
from stagewise.params.declaration import parameters_of

MOST_NUMBERED_CLASSES = 10


def infer_task(targets: pl.DataFrame, n_rows: int, params: Mapping[str, Any]) -> str:
    """Return the one task that has these parameters, or else the one that suits the targets."""
    owners = [
        task
        for task, kind in ESTIMATORS.items()
        if params.keys() <= parameters_of(kind).keys()
        and ("loss" not in params or str(params["loss"]) in kind._losses)
    ]
    if len(owners) == 1:
        return owners[0]
    columns = targets.get_columns()
    for column in columns:
        if column.dtype.is_temporal():
            raise ValueError(
                f"The target {column.name!r} holds dates or times, not numbers or classes."
            )
    if not any(column.dtype.is_numeric() for column in columns):
        return "classification"
    if "loss" in params and "regression" in owners:
        return "regression"
    values = pl.concat(
        column.unique().cast(pl.Float64, strict=False) for column in columns
    ).unique()
    most = 2 if len(columns) > 1 else min(MOST_NUMBERED_CLASSES, max(2, n_rows // 2))
    return "classification" if len(values) <= most and (values % 1 == 0).all() else "regression"
