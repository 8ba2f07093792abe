"""Reads the files of `stagewise fit`: the training rows, and any validation rows like them."""

import contextlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import polars as pl

from stagewise.cli.io.batches import Batch, scan, select
from stagewise.cli.io.cells import unnamed
from stagewise.cli.io.reading import KnownFormats, Labelled, TextOptions, open_data
from stagewise.cli.matching import Predictors, open_for, respell_column, respell_labels
from stagewise.cli.parameters import read_parameters
from stagewise.cli.rows import Arguments, FileRows, LocalRows, Roles
from stagewise.data.cell_formats import TableFormat, TextFormat
from stagewise.model.fitted import FittedModel


@dataclass(frozen=True)
class TrainingFile:
    """The rows of DATA, how they were read, and the parameters with its spelling of names."""

    rows: FileRows
    params: dict[str, Any]
    format: TableFormat
    options: TextOptions
    roles: Roles
    predictors: list[str]
    first_batch: Batch

    def read_validation(self, path: Path, task: str, stack: contextlib.ExitStack) -> Arguments:
        """Read another file's columns as these were. Call it before the `rows` are divided."""
        others = {
            role: name
            for role, name in self.roles.others.items()
            if role != "groups" or task == "ranking"
        }
        roles = Roles(self.roles.targets, others)
        names = list(dict.fromkeys([*self.predictors, *roles.names]))
        namings = [list(map(str, self.format.columns))]
        file = stack.enter_context(open_data(path, names, self.options, namings))
        spelt = dict(zip(names, file.find(names), strict=True))
        found = file.read_labelled(
            list(spelt.values()), file.find(roles.targets), self._describe_formats(spelt)
        )
        _say_what_is_left_out(found, f"{file.name}: ")
        batches = [replace(one, read=partial(_read_as, spelt, one)) for one in found.batches]
        table = scan(names, batches)
        columns = roles.read_all(table)
        if task == "classification":
            classes = list({one for cells in self.rows.targets for one in unnamed(cells).unique()})
            labels = [respell_column(column, classes) for column in pl.DataFrame(columns["y"])]
            columns["y"] = pl.DataFrame(labels) if labels[1:] else labels[0]
        return {"X": table.select(self.predictors), **columns}

    def _describe_formats(self, spelt: dict[str, str]) -> KnownFormats:
        """Return this file's kinds and formats, under the names by which another has them."""
        kinds: dict[Any, str] = {}
        formats: dict[Any, Any] = {}
        for column in self.first_batch.read(list(spelt)):
            name = spelt[column.name]
            kinds[name] = _name_kind(column.dtype)
            if found := self.format.columns.get(column.name):
                formats[name] = found
            elif kinds[name] == "category":
                formats[name] = TextFormat(
                    na_is_missing="NA" not in unnamed(column).cast(pl.String, strict=False)
                )
        return KnownFormats(kinds, replace(self.format, columns=formats))


def _name_kind(dtype: pl.DataType) -> str:
    if dtype.is_numeric() or dtype == pl.Boolean:
        return "number"
    return "date" if dtype in (pl.Date, pl.Datetime) else "time" if dtype == pl.Time else "category"


def _read_as(spelt: dict[str, str], batch: Batch, names: list[str]) -> pl.DataFrame:
    rows = select(batch.read(wanted := [spelt[name] for name in names]), wanted)
    return pl.DataFrame(dict(zip(names, rows, strict=True)))


def _say_what_is_left_out(found: Labelled, prefix: str = "") -> None:
    for sentence in found.left_out.describe():
        click.echo(prefix + sentence, err=True)


def read_training(
    data: Path, flags: dict[str, Any], earlier: FittedModel | None, stack: contextlib.ExitStack
) -> TrainingFile:
    """Read DATA as the `flags` say, or as an `earlier` model did. `stack` keeps it open."""
    options = TextOptions.take(flags)
    roles, dropped, numeric = Roles.take(flags), flags.pop("drop"), flags.pop("numeric")
    named, address = [*roles.names, *dropped], flags.pop("scheduler")
    file = stack.enter_context(
        open_for(earlier, data, named, options) if earlier else open_data(data, named, options)
    )
    roles, text = roles.found_in(file), file.find(flags["categorical_features"])
    kinds: dict[Any, str] = dict.fromkeys(file.find(numeric), "number") | roles.kinds
    words = read_parameters({"text_features": flags["text_features"]}).get("text_features")
    words = file.find(words) if isinstance(words, list) else []
    kinds |= dict.fromkeys([*text, *words], "category")
    unused = [*file.find(dropped), *roles.names]
    predictors = [name for name in file.names if name not in unused]
    known = KnownFormats(kinds)
    if earlier:
        known = Predictors(earlier.schema, file, unused).known(kinds)
    flags["categorical_features"] = tuple(name for name in text if name in predictors)
    params, names = read_parameters(flags), list(dict.fromkeys([*predictors, *roles.names]))
    if words:
        params["text_features"] = [name for name in words if name in predictors]
    if (time := flags["time_column"]) is not None and time.lower() not in ("auto", "none"):
        [params["time_column"]] = file.find([time])  # A name, even if it spells a number.
    rows: FileRows
    if address is None:
        found = file.read_labelled(names, roles.targets, known)
        rows = LocalRows(scan(names, found.batches), predictors, roles)
    else:
        from stagewise.cli.scheduler import ClusterRows, connect, map_batches

        client = stack.enter_context(connect(address))
        found = file.read_labelled(names, roles.targets, known, partial(map_batches, client))
        rows = ClusterRows(client, found.batches, predictors, roles)
    _say_what_is_left_out(found)
    if isinstance(weights := params.get("class_weight"), dict):
        classes = respell_labels(list(weights), rows.targets[:, 0].unique().to_list())
        params["class_weight"] = dict(zip(classes, weights.values(), strict=True))
    return TrainingFile(
        rows, params, found.format, file.options, roles, predictors, found.batches[0]
    )
