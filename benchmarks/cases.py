"""The tables that the training benchmark fits."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

TEST_ROWS = 200_000


@dataclass(frozen=True)
class Case:
    """A synthetic table. `classes` is 0 for regression."""

    rows: int
    columns: int
    classes: int = 2
    form: str = "float32"
    """An array's type, or "pandas" or "polars" for a frame of float64."""
    missing: float = 0.0
    weighted: bool = False

    def __str__(self) -> str:
        task = {0: "regression", 2: "binary"}.get(self.classes, f"{self.classes} classes")
        notes = [
            self.form if self.form != "float32" else "",
            f"{self.missing:.0%} missing" if self.missing else "",
            "weights" if self.weighted else "",
        ]
        return ", ".join(filter(None, [f"{self.rows:,} × {self.columns}", task, *notes]))

    def make(self, seed: int) -> tuple[Any, Any, Any, Any, Any]:
        """Return training rows, targets and weights, then test rows and targets."""
        random = np.random.default_rng(seed)
        n_rows = self.rows + min(
            TEST_ROWS, 20_000_000 // self.columns, 400_000 // (self.classes or 1)
        )
        values = random.standard_normal((n_rows, self.columns), dtype=np.float32)
        signals = [_signal(values, random) for _ in range(self.classes if self.classes > 2 else 1)]
        noisy = np.array(signals) + random.logistic(size=(len(signals), n_rows))
        targets = {0: noisy[0], 2: (noisy[0] > 0).astype(int)}.get(self.classes, noisy.argmax(0))
        values[:, 1::4] = np.exp(values[:, 1::4])  # Real columns are often skewed or few-valued.
        values[:, 2::8] = np.round(2 * values[:, 2::8])
        if self.missing:
            values[random.random(values.shape, dtype=np.float32) < self.missing] = np.nan
        weights = random.uniform(0.5, 2.0, self.rows) if self.weighted else None
        train, test = self._present(values[: self.rows]), self._present(values[self.rows :])
        return train, targets[: self.rows], weights, test, targets[self.rows :]

    def _present(self, values: Any) -> Any:
        if self.form.startswith("float"):
            return values.astype(self.form)
        columns = {f"x{index}": column.astype(float) for index, column in enumerate(values.T)}
        return __import__(self.form).DataFrame(columns)


def _signal(values: Any, random: np.random.Generator) -> Any:
    """Return a smooth function of up to 20 columns, with bends and interactions."""
    used = values[:, random.permutation(values.shape[1])[:20]]
    slopes = random.normal(size=used.shape[1]) / np.sqrt(used.shape[1])
    bends = np.sin(2 * used[:, 0]) + np.abs(used[:, 1]) - 0.8
    return used @ slopes + bends + 0.5 * used[:, 2] * (used[:, 3] + used[:, 0])


_TALL = Case(1_000_000, 28)
GROUPS = {
    "tall": [
        _TALL,
        Case(500_000, 20),
        Case(500_000, 50, classes=0, form="float64"),
        Case(2_000_000, 36, classes=0),
    ],
    "inputs": [
        replace(_TALL, rows=600_000, **change)
        for change in ({"form": "pandas"}, {"form": "polars"}, {"missing": 0.1}, {"weighted": True})
    ],
    "wide": [Case(100_000, 200), Case(10_000, 2_000)],
    "small": [Case(1_000, 5), Case(1_000, 30), Case(10_000, 28), Case(100_000, 28)],
    "multiclass": [Case(200_000, 28, classes=5), Case(20_000, 16, classes=26)],
}
