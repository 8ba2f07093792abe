"""One call of `fit`: from the user's arguments to the rows to boost, and on to a model."""

import dataclasses
from collections.abc import Callable, Hashable
from numbers import Integral
from typing import Any

import numpy as np

from stagewise.data.schema import Schema, fit_schema
from stagewise.data.source import Source
from stagewise.data.statistics import Evidence
from stagewise.data.table import Table
from stagewise.data.targets import as_numbers, as_offsets
from stagewise.data.weights import prepare_weights
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key
from stagewise.losses import Loss
from stagewise.model.fitted import FittedModel
from stagewise.model.prediction import starting_scores
from stagewise.params.boosting import BoostingParams
from stagewise.params.declaration import suggest
from stagewise.params.settings import resolve
from stagewise.training.boosting import Booster, TrainingData


@dataclasses.dataclass(frozen=True)
class Target:
    """A checked `y`, and the loss that will be fitted to it."""

    values: Array
    loss_name: str
    loss: Loss
    classes: Array | None = None


class Fit:
    """The checked inputs of a fit, which may continue an `earlier` model."""

    def __init__(
        self,
        params: BoostingParams,
        source: Source,
        read_target: Callable[[Array | slice], Target],
        sample_weight: Any,
        offset: Any,
        earlier: FittedModel | None,
    ) -> None:
        if (
            isinstance(params.max_features, Integral)
            and int(params.max_features) > source.n_columns
        ):
            raise ValueError(
                f"max_features is {params.max_features}, but X has only {source.n_columns} columns."
            )
        if sample_weight is not None:
            sample_weight = as_numbers("sample_weight", sample_weight, (source.n_rows,))
        weights, selection = prepare_weights(sample_weight, source.n_rows)
        rows = slice(None) if selection is None else selection
        self.target, self.earlier = read_target(rows), earlier
        loss, targets = self.target.loss, self.target.values
        offsets = as_offsets(offset, source.n_rows, loss.n_outputs)
        offsets = None if offsets is None else offsets[:, rows]
        self.settings = resolve(params, _choose_method(params, self.target), len(targets))
        if earlier is None:
            intercept = loss.intercept(targets, weights.values, offsets)
        else:
            self._require_same_task(earlier, offsets is not None)
            intercept = earlier.forest.intercept
            if not isinstance(params.random_state, Integral):
                self.settings = self.settings.replace(random_state=earlier.settings["random_state"])
        evidence = Evidence(
            lambda: -loss.evaluate(targets, starting_scores(intercept, len(targets), offsets))[1],
            weights.values,
            derive_key(self.settings.random_state, "levels"),
        )
        categorical = _find_categorical(params.categorical_features, source)
        self._schema, table = self._read(source, categorical, selection, evidence)
        self.data = TrainingData(table, targets, weights, offsets, intercept)

    def model(self, booster: Booster, target_name: str | None) -> FittedModel:
        """Return the model as far as it has been boosted."""
        earlier_losses = np.empty(0) if self.earlier is None else self.earlier.train_loss
        return FittedModel(
            schema=self._schema,
            forest=booster.forest(),
            settings={"loss": self.target.loss_name, **dataclasses.asdict(self.settings)},
            classes=self.target.classes,
            target_name=target_name,
            needs_offset=self.data.offsets is not None,
            train_loss=np.concatenate([earlier_losses, booster.losses]),
        )

    def _require_same_task(self, earlier: FittedModel, has_offset: bool) -> None:
        if self.settings.n_estimators < earlier.forest.n_rounds:
            raise ValueError(
                f"With warm_start, n_estimators counts all rounds, so it must be at least the "
                f"{earlier.forest.n_rounds} already fitted, not {self.settings.n_estimators}."
            )
        classes = [
            None if own is None else own.tolist() for own in (earlier.classes, self.target.classes)
        ]
        for subject, before, now in (
            ("loss", earlier.settings["loss"], self.target.loss_name),
            ("classes", *classes),
            ("use of an offset", earlier.needs_offset, has_offset),
        ):
            if before != now:
                raise ValueError(f"warm_start needs the same {subject}: {before!r}, not {now!r}.")

    def _read(
        self, source: Source, categorical: set[int], rows: Array | None, evidence: Evidence
    ) -> tuple[Schema, Table]:
        if self.earlier is None:
            return fit_schema(source, categorical, rows, evidence)
        return self.earlier.schema, self.earlier.schema.resume(source, rows, evidence)


def _choose_method(params: BoostingParams, target: Target) -> str:
    methods = target.loss.methods
    if params.method not in ("auto", *methods):
        usable = " or ".join(map(repr, methods))
        raise ValueError(f"loss={target.loss_name!r} needs method={usable}, not {params.method!r}.")
    return methods[0] if params.method == "auto" else params.method


def _find_categorical(given: Any, source: Source) -> set[int]:
    """Return the positions of the columns given by name, by position or as a mask."""
    if given is None or isinstance(given, str):
        return set()
    entries = list(given)
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if len(entries) != source.n_columns:
            raise ValueError(
                f"categorical_features is a mask of {len(entries)} columns, "
                f"but X has {source.n_columns}."
            )
        return set(np.flatnonzero(entries).tolist())
    positions: dict[Hashable, int] = {name: at for at, name in enumerate(source.names or ())}
    positions |= {at: at for at in range(source.n_columns) if at not in positions}
    for entry in entries:
        if entry not in positions:
            hint = suggest(entry, [name for name in positions if isinstance(name, str)])
            raise ValueError(
                f"categorical_features names {entry!r}, which is not a column of X.{hint}"
            )
    return {positions[entry] for entry in entries}
