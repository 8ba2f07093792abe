"""The columns that `stagewise predict` writes for each kind of model."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from stagewise.jit import Array
from stagewise.model.fitted import name_outputs


@dataclass(frozen=True)
class Answers:
    """A model, and what is asked of it."""

    model: Any
    n_trees: int | None
    coverage: float | None
    times: tuple[float, ...]

    def __post_init__(self) -> None:
        task = self.model._task
        if self.coverage is not None and task not in ("regression", "classification"):
            raise ValueError(f"--coverage is for regression and classification, not {task}.")
        if self.times and task != "survival":
            raise ValueError(f"--time is for survival, not {task}.")
        if self.n_trees is not None and (self.times or self.coverage is not None):
            raise ValueError("--coverage and --time use the best round, so leave --n-trees out.")

    def columns(self, rows: Any, known: dict[str, Any]) -> list[pl.Series]:
        """Return the columns for some rows, given their offsets and exposures."""
        model, (kind, outputs) = self.model, name_outputs(self.model._model)
        scores = model._scores(rows, self.n_trees, known.get("offset"), known.get("exposure"))
        if hasattr(model, "classes_"):
            return self._classify(rows, known, scores, outputs if kind == "label" else [])
        columns = _name_each("prediction", outputs, model._to_numbers(scores))
        if self.coverage is not None:
            bounds = model.predict_interval(rows, self.coverage, **known)
            for side, prefix in enumerate(["lower", "upper"]):
                columns += _name_each(prefix, outputs if kind == "target" else [], bounds[:, side])
        if self.times:
            names = [f"{time:.15g}" for time in self.times]
            columns += _name_each(
                "survival", names, model.predict_survival(rows, self.times, **known)
            )
        return columns

    def _classify(
        self, rows: Any, known: dict[str, Any], scores: Array, labels: list[Any]
    ) -> list[pl.Series]:
        model, names = self.model, labels or list(self.model.classes_)
        columns = _name_each("prediction", labels, model._choose_classes(scores))
        if hasattr(model, "predict_proba"):
            columns += _name_each("probability", names, model._to_numbers(scores))
        if self.coverage is not None:
            columns += _name_each("in_set", names, model.predict_set(rows, self.coverage, **known))
        return columns


def _name_each(prefix: str, names: list[Any], values: Array) -> list[pl.Series]:
    """Return a series for each named column of the values, or one if they have no names."""
    pairs = zip((f"{prefix}_{name}" for name in names), values.T, strict=True)
    return [
        pl.Series(title, own.tolist() if own.dtype.kind in "OM" else own)
        for title, own in (pairs if names else [(prefix, values)])
    ]
