"""The synthetic tables that the benchmarks fit."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

TEST_ROWS = 200_000
_SPARSE_SIGNAL_SHARE = 0.05


class Data(NamedTuple):
    """A table's training rows, and those that are held out."""

    rows: Any
    targets: Any
    weights: Any
    test_rows: Any
    test_targets: Any


@dataclass(frozen=True)
class Case:
    """A synthetic table. `classes` is 0 for regression."""

    rows: int
    columns: int
    classes: int = 2
    form: str = "float32"
    """An array's type, or "pandas" or "polars" for a frame of float64."""
    by_column: bool = False
    missing: float = 0.0
    weighted: bool = False
    values: int = 0
    """How many distinct values each column has, if few."""
    levels: int = 0
    """How many levels each third column has, if those are categories in a pandas frame."""
    density: float = 0.0
    """The share of cells that are stored, if the table is sparse."""

    @property
    def classify(self) -> bool:
        """Whether the targets are classes."""
        return self.classes > 0

    def __str__(self) -> str:
        task = {0: "regression", 2: "binary"}.get(self.classes, f"{self.classes} classes")
        notes = [
            self.form if self.form != "float32" else "",
            "column-major" if self.by_column else "",
            f"{self.missing:.0%} missing" if self.missing else "",
            "weights" if self.weighted else "",
            f"{self.values} values a column" if self.values else "",
            f"{self.levels:,} levels in each third column" if self.levels else "",
            f"sparse at {self.density:.1%}" if self.density else "",
        ]
        return ", ".join(filter(None, [f"{self.rows:,} × {self.columns:,}", task, *notes]))

    def miniature(self) -> "Case":
        """Return a small table of the same kind."""
        return replace(self, rows=2000, columns=min(self.columns, 200 if self.density else 30))

    def make(self, seed: int) -> Data:
        """Draw the table."""
        random = np.random.default_rng(seed)
        n_rows = self.rows + min(
            TEST_ROWS, max(20_000, 20_000_000 // self.columns), 400_000 // (self.classes or 1)
        )
        values, signals = (self._draw_sparse if self.density else self._draw)(n_rows, random)
        noisy = np.array(signals) + random.logistic(size=(len(signals), n_rows))
        targets = {0: noisy[0], 2: (noisy[0] > 0).astype(int)}.get(self.classes, noisy.argmax(0))
        if self.missing:
            values[random.random(values.shape, dtype=np.float32) < self.missing] = np.nan
        weights = random.uniform(0.5, 2.0, self.rows) if self.weighted else None
        train, test = self._present(values[: self.rows]), self._present(values[self.rows :])
        return Data(train, targets[: self.rows], weights, test, targets[self.rows :])

    def _draw(self, n_rows: int, random: np.random.Generator) -> tuple[Any, list[Any]]:
        values = random.standard_normal((n_rows, self.columns), dtype=np.float32)
        if self.values:
            values = np.floor(np.clip(values / 4 + 0.5, 0, 0.999) * self.values) * (4 / self.values)
            values -= 2
        codes = random.integers(self.levels, size=values[:, ::3].shape) if self.levels else None
        if self.levels:
            values[:, ::3] = random.normal(size=self.levels)[codes]
        signals = [_signal(values, random) for _ in range(self.classes if self.classes > 2 else 1)]
        values[:, 1::4] = np.exp(values[:, 1::4])  # Real columns are often skewed or few-valued.
        values[:, 2::8] = np.round(2 * values[:, 2::8])
        if self.levels:
            values[:, ::3] = codes
        return values, signals

    def _draw_sparse(self, n_rows: int, random: np.random.Generator) -> tuple[Any, list[Any]]:
        shape = n_rows, self.columns
        values = sparse.random_array(shape, density=self.density, dtype=np.float32, rng=random)
        slopes = random.normal(scale=5, size=(self.classes if self.classes > 2 else 1, shape[1]))
        slopes *= random.random(shape[1]) < _SPARSE_SIGNAL_SHARE
        return sparse.csr_matrix(values), [values @ slope for slope in slopes]

    def _present(self, values: Any) -> Any:
        if self.density:
            return values
        if self.form.startswith("float"):
            return values.astype(self.form, "F" if self.by_column else "C")
        library = __import__(self.form)
        columns = {f"x{index}": column.astype(float) for index, column in enumerate(values.T)}
        for name in list(columns)[::3] if self.levels else ():
            names = [f"level {number}" for number in range(self.levels)]
            columns[name] = library.Categorical.from_codes(columns[name].astype(int), names)
        return library.DataFrame(columns)


def _signal(values: Any, random: np.random.Generator) -> Any:
    """Return a smooth function of up to 20 columns, with bends and interactions."""
    used = values[:, random.permutation(values.shape[1])[:20]]
    slopes = random.normal(size=used.shape[1]) / np.sqrt(used.shape[1])
    bends = np.sin(2 * used[:, 0]) + np.abs(used[:, 1]) - 0.8
    return used @ slopes + bends + 0.5 * used[:, 2] * (used[:, 3] + used[:, 0])
