"""The kernel that computes derived inputs, for one row or many.

Each derived input is made of *terms*, a column's values clipped to their limits. The exports repeat
this arithmetic operation for operation, so its order must not change.
"""

from typing import NamedTuple

import numpy as np

from stagewise.jit import Array, Record, inline, kernel

BLOCK_ROWS = 512
"""Few enough for the columns of a block to stay in the cache from one sum to the next."""
VELTKAMP_FACTOR = 2.0**29 + 1
"""Veltkamp's splitting rounds to float32's 24 bits in double arithmetic, which SQL has too."""

PAIR_STRIDE = 2.0**26
"""A pair's key is this times its first id, plus its second. Each id is below this."""

SUM, RATIO, KEY, LOOKUP = range(4)
TERM = np.dtype([("column", "i8"), *((name, "f8") for name in ("low", "high", "weight", "fill"))])
_RANGES = "first_term", "n_terms", "first_input", "n_inputs", "first_key", "n_keys", "first_cell"
STEP = np.dtype(
    [("kind", "i8"), *((name, "i8") for name in _RANGES), ("width", "i8"), ("rounds_below", "f8")]
)
"""One `Derived`: where its parts lie in a `Packed`, and the `width` of a lookup's tables."""


class Packed(NamedTuple):
    """The arrays of several `Derived`, laid end to end."""

    steps: Array
    terms: Array
    keys: Array
    key_entries: Array
    """For each of `keys`, its entry in its lookup's tables."""
    cells: Array
    """The lookups' tables, row by row."""


@inline
def _clip(value: float, low: float, high: float) -> float:
    """Both comparisons fail for NaN, which therefore stays missing."""
    value = low if value < low else value
    return high if value > high else value


@inline
def _add_terms(terms: Array, columns: Array, start: int, totals: Array) -> None:
    for row in range(len(totals)):
        totals[row] = 0.0
    for at in range(len(terms)):
        term = terms[at]
        low, high, weight, fill = term.low, term.high, term.weight, term.fill
        values = columns[term.column][start:]
        for row in range(len(totals)):
            value = _clip(values[row], low, high)
            totals[row] += weight * (value if value == value else fill)


@inline
def _divide(above: Record, below: Record, columns: Array, start: int, ratios: Array) -> None:
    numerators, denominators = columns[above.column][start:], columns[below.column][start:]
    for row in range(len(ratios)):
        # Adding zero clears the sign of a negative zero.
        denominator = _clip(denominators[row], below.low, below.high) + 0.0
        ratios[row] = _clip(numerators[row], above.low, above.high) / denominator


@inline
def _is_id(value: float) -> bool:
    return 0 <= value < PAIR_STRIDE and value == np.floor(value)


@inline
def _pair_keys(first: Record, second: Record, columns: Array, start: int, keys: Array) -> None:
    """Give NaN for a number that is no id, since it could add up to another pair's key."""
    highs, lows = columns[first.column][start:], columns[second.column][start:]
    for row in range(len(keys)):
        high, low = highs[row], lows[row]
        keys[row] = high * PAIR_STRIDE + low if _is_id(high) and _is_id(low) else np.nan


@inline
def _round_keys(keys: Array, limit: float) -> None:
    for row in range(len(keys)):
        key = keys[row]
        scaled = key * VELTKAMP_FACTOR
        keys[row] = scaled - (scaled - key) if abs(key) < limit else key


@inline
def _find_entries(packed: Packed, step: Record, keys: Array, entries: Array) -> None:
    """Bisect for all rows together, so that their reads of memory overlap."""
    for row in range(len(keys)):
        entries[row] = step.first_key
    n_left = step.n_keys
    while n_left > 1:
        half = n_left >> 1
        for row in range(len(keys)):
            entries[row] += half * (packed.keys[np.uint64(entries[row] + half)] <= keys[row])
        n_left -= half
    for row in range(len(keys)):
        is_known = step.n_keys > 0 and packed.keys[entries[row]] == keys[row]
        entries[row] = packed.key_entries[entries[row]] if is_known else step.width - 1


@kernel
def compute_inputs(packed: Packed, columns: Array, inputs: Array, entries: Array) -> None:
    """Fill `inputs`, of shape (n_inputs, n_rows), from `columns`, of shape (n_columns, n_rows).

    `entries` is a buffer of `BLOCK_ROWS` integers.
    """
    for start in range(0, inputs.shape[1], BLOCK_ROWS):
        for at in range(len(packed.steps)):
            step = packed.steps[at]
            terms = packed.terms[step.first_term : step.first_term + step.n_terms]
            results = inputs[step.first_input][start : start + BLOCK_ROWS]
            if step.kind == RATIO:
                _divide(terms[0], terms[1], columns, start, results)
            elif step.kind >= KEY and step.n_terms == 2:
                _pair_keys(terms[0], terms[1], columns, start, results)
            else:
                _add_terms(terms, columns, start, results)
            if step.kind >= KEY:
                _round_keys(results, step.rounds_below)
            if step.kind == LOOKUP:
                _find_entries(packed, step, results, entries)
                for part in range(step.n_inputs):
                    table = packed.cells[step.first_cell + part * step.width :]
                    found = inputs[step.first_input + part][start:]
                    for row in range(len(results)):
                        found[row] = table[np.uint64(entries[row])]
