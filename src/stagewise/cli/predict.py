"""`stagewise predict`."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click
import polars as pl

from stagewise import load
from stagewise.cli.flags import INPUT_FILE, OUTPUT_FILE, require_other_file, text_flags
from stagewise.cli.matching import Predictors, expected_names
from stagewise.cli.reading import TextOptions, open_data
from stagewise.data.columns import NUMBER
from stagewise.files import replacing


@click.command()
@click.argument("model_file", metavar="MODEL", type=INPUT_FILE)
@click.argument("data", type=INPUT_FILE)
@click.option("--out", type=OUTPUT_FILE, help="Write to this CSV or TSV file, not standard output.")
@click.option(
    "--id",
    "--keep",
    "ids",
    multiple=True,
    metavar="COLUMN",
    help="A column to carry through. Repeatable.",
)
@click.option("--offset", metavar="COLUMN", help="The offsets, if the model was fitted with some.")
@click.option("--n-trees", type=int, metavar="ROUNDS", help="Use only the first rounds.")
def predict(
    model_file: Path,
    data: Path,
    out: Path | None,
    ids: tuple[str, ...],
    offset: str | None,
    n_trees: int | None,
    **text_options: Any,
) -> None:
    """Write MODEL's prediction for each row of DATA, in order, with any class probabilities."""
    require_other_file(out, model_file, data)
    if out is not None and out.suffix.lower() in (".parquet", ".pq", ".xlsx", ".json"):
        raise ValueError(
            f"Predictions are written as text. Name the file .csv or .tsv, not {out.suffix}."
        )
    model, separator = load(model_file), "\t" if out and out.suffix.lower() == ".tsv" else ","
    schema, extra = model.schema_, [*ids, *([] if offset is None else [offset])]
    with (
        open_data(data, expected_names(schema) + extra, TextOptions(**text_options)) as file,
        _output(out) as stream,
    ):
        carried, offsets = file.find(ids), file.find(extra[len(ids) :])
        predictors = Predictors(schema, file, [*carried, *offsets])
        known = predictors.known | dict.fromkeys(offsets, NUMBER)
        for number, (typed, written) in enumerate(file.batches(list(known), known)):
            options = {"n_trees": n_trees, "offset": typed[offsets[0]] if offsets else None}
            columns = [
                *map(written.get_column, dict.fromkeys(carried)),
                *_predict(model, predictors.select(typed), options),
            ]
            text = _as_text_only(columns).write_csv(include_header=not number, separator=separator)
            stream.write(text.encode())


predict.params.extend(text_flags())


@contextlib.contextmanager
def _output(path: Path | None) -> Iterator[BinaryIO]:
    with contextlib.nullcontext(sys.stdout.buffer) if path is None else replacing(path) as stream:
        yield stream


def _predict(model: Any, rows: dict[Any, pl.Series], options: dict[str, Any]) -> list[pl.Series]:
    if not hasattr(model, "predict_proba"):
        return [_as_series("prediction", model.predict(rows, **options))]
    shares = model.predict_proba(rows, **options)
    columns = [
        pl.Series(f"probability_{label}", own)
        for label, own in zip(model.classes_, shares.T, strict=True)
    ]
    return [_as_series("prediction", model.classes_).gather(shares.argmax(axis=1)), *columns]


def _as_series(name: str, values: Any) -> pl.Series:
    return pl.Series(name, values.tolist() if values.dtype.kind in "OM" else values)


def _as_text_only(columns: list[pl.Series]) -> pl.DataFrame:
    """Put an apostrophe before any name or cell that a spreadsheet would run as a formula."""
    names = _defuse(pl.Series([column.name for column in columns]))
    if names.is_duplicated().any():
        raise ValueError(
            f"The output would have two columns named {names.filter(names.is_duplicated())[0]!r}."
        )
    is_text = (pl.String, pl.Categorical, pl.Enum)
    cells = [_defuse(one.cast(pl.String)) if one.dtype in is_text else one for one in columns]
    return pl.DataFrame(dict(zip(names, cells, strict=True)))


def _defuse(texts: pl.Series) -> pl.Series:
    is_number = texts.str.contains(r"^[+-]\d+([.,]\d+)?([eE][+-]?\d+)?$")
    risky = texts.str.contains(r"^(\s*[=+\-@]|[\t\r])") & ~is_number
    return pl.select(pl.when(risky).then("'" + texts).otherwise(texts)).to_series()
