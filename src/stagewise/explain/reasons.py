"""Reason codes: each row's largest SHAP values, with the cells that they come from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from stagewise.data.joining import take_values
from stagewise.data.schema import Schema
from stagewise.data.source import Source, listed
from stagewise.data.values import Levels, Numbers, Times, Values
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel, name_outputs
from stagewise.threads import blocks

_BLOCK_CELLS = 2**22


@dataclass(frozen=True)
class Question:
    """Which scores reasons are wanted for."""

    kind: str
    names: list[Any]
    """The model's classes, labels, targets or quantile levels, if it has any."""
    chosen: int | None
    """A position among the `names`. None is the predicted class, or else each output."""
    n_reasons: int
    is_lowering: bool

    @classmethod
    def of(cls, model: FittedModel, n_reasons: int, towards: Any, is_lowering: bool) -> "Question":
        """Find the class or other output that `towards` names."""
        (kind, names), chosen = name_outputs(model), None
        if model.classes is not None and not names:
            kind, names, chosen = "class", model.classes.tolist(), 1
        if towards is not None:
            if not names:
                raise ValueError(
                    "towards names a class or a target, but this model has one output."
                )
            if towards not in names:
                raise ValueError(f"towards must be one of {listed(names)}, not {towards!r}.")
            chosen = names.index(towards)
        return cls(kind, names, chosen, n_reasons, is_lowering)

    @property
    def follows_prediction(self) -> bool:
        return self.kind == "class" and self.chosen is None


def find_reasons(
    model: FittedModel,
    source: Source,
    question: Question,
    explain: Callable[[Source], Array],
    predicted: Array | None,
) -> pl.DataFrame:
    """Return a line for each reason of each row of a `source`.

    `explain` gives SHAP values of shape (n_rows, n_columns, n_outputs). `predicted` has the
    position of each row's class, if the `question` follows the prediction.
    """
    frames = []
    for rows, block in _split(source, _BLOCK_CELLS // (source.n_columns * model.forest.n_outputs)):
        values = explain(block)
        if question.kind == "class" and values.shape[2] == 1:
            values = np.concatenate([-values, values], axis=2)
        if predicted is not None:
            outputs = predicted[rows, np.newaxis]
        else:
            wanted = np.arange(values.shape[2]) if question.chosen is None else [question.chosen]
            outputs = np.tile(wanted, (block.n_rows, 1))
        lines = _tabulate(model.schema, block, question, values, outputs)
        frames.append(lines.with_columns(pl.col("row") + rows.start))
    return pl.concat(frames)


def _split(source: Source, size: int) -> Iterator[tuple[slice, Source]]:
    for whole, partition in source.iter_partitions():
        for rows in blocks(partition.n_rows, max(size, 1)):
            block = (
                partition if rows.stop - rows.start == partition.n_rows else partition.take(rows)
            )
            yield slice(whole.start + rows.start, whole.start + rows.stop), block.read_once()


def _tabulate(
    schema: Schema, source: Source, question: Question, values: Array, outputs: Array
) -> pl.DataFrame:
    """Rank the SHAP `values` of each row's `outputs`, which have shape (n_rows, n_wanted)."""
    values = values[np.arange(len(values))[:, np.newaxis], :, outputs]
    sizes = -values if question.is_lowering else values
    order = np.argsort(-sizes, kind="stable")[..., : question.n_reasons]
    rows, places, ranks = np.nonzero(np.take_along_axis(sizes, order, axis=2) > 0)
    columns = order[rows, places, ranks]
    lines = {"row": pl.Series(rows, dtype=pl.Int64)}
    if question.kind:
        lines[question.kind] = pl.Series(question.names, strict=False).gather(outputs[rows, places])
    lines |= {
        "rank": pl.Series(ranks + 1, dtype=pl.Int64),
        "column": pl.Series([str(schema.labels[at]) for at in columns.tolist()], dtype=pl.String),
        "value": pl.Series(_read_cells(schema, source, rows, columns), dtype=pl.String),
        "contribution": pl.Series(values[rows, places, columns]),
    }
    return pl.DataFrame(lines)


def _read_cells(schema: Schema, source: Source, rows: Array, columns: Array) -> list[str | None]:
    """Return the cell at each of some `rows` and `columns`, as text, or None if it is missing."""
    if not len(rows):
        return []
    if source.matrix is not None:
        return _spell_numbers(source.matrix[rows, columns])
    cells, order = np.empty(len(rows), object), np.argsort(columns, kind="stable")
    positions, starts = np.unique(columns[order], return_index=True)
    for position, places in zip(positions.tolist(), np.split(order, starts[1:]), strict=True):
        column = schema.column(position)
        values = take_values(source.read(position, column.is_categorical), rows[places])
        cells[places] = spell_values(values, lambda time, one=column: one.format_threshold(0, time))
    return cells.tolist()


def spell_values(values: Values, spell_time: Callable[..., str | None]) -> list[str | None]:
    """Return each cell as text, or None if it is missing."""
    match values:
        case Numbers():
            return _spell_numbers(values.values)
        case Times():
            return [spell_time(one) if one == one else None for one in values.microseconds.tolist()]
        case Levels():
            levels = (values.levels[code] if code >= 0 else None for code in values.codes.tolist())
            return [None if level is None else str(level) for level in levels]


def _spell_numbers(numbers: Array) -> list[str | None]:
    texts = np.where(np.ma.getmaskarray(numbers), "nan", np.asarray(numbers).astype(str)).tolist()
    return [None if text == "nan" else text.removesuffix(".0") for text in texts]
