"""Reads the labels that predictions are measured against."""

from typing import Any

import numpy as np

from stagewise.data.source import listed
from stagewise.data.targets import distinct_labels
from stagewise.jit import Array


def encode_together(labels: dict[str, Array]) -> tuple[list[Any], list[Array]]:
    """Return the sorted classes of some named arrays, and each array as positions among them.

    Equal labels, such as 1, 1.0 and True, are one class, spelt as in the first array that has it.
    """
    parts = [_factorize(values) for values in labels.values()]
    try:
        classes = sorted(dict.fromkeys(label for distinct, _ in parts for label in distinct))
    except TypeError as error:
        found = (
            f"{name} has {listed(part[0], 3)}" for name, part in zip(labels, parts, strict=True)
        )
        raise ValueError(
            f"The labels are of different types: {'; '.join(found)}. Convert them to one type."
        ) from error
    position = {label: at for at, label in enumerate(classes)}
    return classes, [np.array([position[one] for one in own])[codes] for own, codes in parts]


def _factorize(labels: Array) -> tuple[list[Any], Array]:
    if labels.dtype != object:
        distinct = distinct_labels(labels)
        codes = np.searchsorted(distinct, labels)
        # As Python values, times in nanoseconds would become integers.
        return list(distinct) if distinct.dtype.kind in "mM" else distinct.tolist(), codes
    seen: dict[Any, int] = {}
    codes = np.array([seen.setdefault(label, len(seen)) for label in labels])
    return [label.item() if isinstance(label, np.generic) else label for label in seen], codes
