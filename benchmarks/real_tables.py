"""The public tables that the training benchmark fits."""

import gzip
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from cases import Data

_MINIATURE_ROWS = 2000


@dataclass(frozen=True)
class Indexed:
    """A table of `index.json`, as a pandas frame with categoricals. A quarter is held out."""

    folder: Path
    name: str
    is_miniature: bool = False

    @property
    def entry(self) -> dict[str, Any]:
        """What the index says of it."""
        return json.loads((self.folder / "index.json").read_text())[self.name]

    @property
    def classify(self) -> bool:
        """Whether the targets are classes."""
        return self.entry["task"] != "regression"

    def __str__(self) -> str:
        return f"{self.name}, {self.entry['rows'] * 3 // 4:,} × {self.entry['n_features']}"

    def miniature(self) -> "Indexed":
        """Return a few of its rows."""
        return replace(self, is_miniature=True)

    def make(self, seed: int) -> Data:
        """Read and shuffle the table."""
        table = pd.read_parquet(self.folder / self.entry["file"])
        table = table.sample(frac=1, random_state=seed, ignore_index=True)
        table = table[:_MINIATURE_ROWS] if self.is_miniature else table
        targets, n_test = table.pop(self.entry["target"]), len(table) // 4
        # XGBoost takes only classes that are numbered from zero, with none left out.
        targets = pd.factorize(targets[::-1])[0][::-1] if self.classify else targets.to_numpy()
        for name in table.select_dtypes(exclude="number"):
            table[name] = table[name].astype("string").fillna("missing").astype(str)
            table[name] = table[name].astype("category")
        return Data(table[n_test:], targets[n_test:], None, table[:n_test], targets[:n_test])


@dataclass(frozen=True)
class FashionMnist:
    """Zalando's pictures of clothes, as Debian's `dataset-fashion-mnist` installs them."""

    folder: Path
    is_miniature: bool = False
    classify = True

    def __str__(self) -> str:
        return "Fashion-MNIST, 60,000 × 784, 10 classes"

    def miniature(self) -> "FashionMnist":
        """Return a few of its rows."""
        return replace(self, is_miniature=True)

    def make(self, seed: int) -> Data:
        """Read the table, which comes with its own division."""
        return Data(*self._read("train"), None, *self._read("t10k"))

    def _read(self, part: str) -> tuple[Any, Any]:
        def read(kind: str, header: int) -> Any:
            content = gzip.decompress((self.folder / f"{part}-{kind}-ubyte.gz").read_bytes())
            return np.frombuffer(content, np.uint8, offset=header)

        rows = slice(_MINIATURE_ROWS if self.is_miniature else None)
        pixels, labels = read("images-idx3", 16).reshape(-1, 784), read("labels-idx1", 8)
        return pixels[rows].astype(np.float32), labels[rows].astype(int)
