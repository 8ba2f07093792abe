"""A split as two rules, in the user's names, levels and dates."""

import decimal
import itertools
import math
from typing import NamedTuple

import numpy as np

from stagewise.data.columns import CategoryColumn, Column, OrderedColumn
from stagewise.data.imported_columns import GroupedColumn, ZeroMissingColumn
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel

_BRIEF_DIGITS = 6


class Rule(NamedTuple):
    """What the rows on one side of a split have in common."""

    name: str
    relation: str
    """A comparison, `in`, `is` or `is not`."""
    operands: tuple[str, ...]
    also: tuple[str, ...] = ()
    """`missing` and `unseen`, where such values come this way too."""

    def __str__(self) -> str:
        joined = ", ".join(self.operands)
        operand = f"{{{joined}}}" if self.relation == "in" else joined
        return " or ".join([f"{self.name} {self.relation} {operand}", *self.also])


class RuleWriter:
    """Words a model's splits. Thresholds are exact unless `brief`, when long ones end in `…`."""

    def __init__(self, model: FittedModel, brief: bool = False) -> None:
        schema, self._forest, self._brief = model.schema, model.forest, brief
        self._names = schema.input_names()
        for number, position in enumerate(schema.input_columns().tolist()):
            if isinstance(schema.column(position), GroupedColumn):  # Its rules list its levels.
                self._names[number] = self._names[position]
        self._inputs = [
            (schema.column(origin) if isinstance(origin, int) else origin.shown_as, part)
            for origin, part in schema.input_origins()
        ]

    def threshold(self, node: int) -> float | int | None:
        """Return the number below which an input goes left, if the split has one."""
        number, cut = self._forest.column[node], self._forest.cut[node]
        if not cut or isinstance(self._inputs[number][0], CategoryColumn | OrderedColumn):
            return None
        return self._forest.thresholds[number][cut - 1].item()

    def rules(self, node: int) -> tuple[Rule, Rule]:
        """Return the rules of a split's left and right children."""
        number, missing_left = self._forest.column[node], self._forest.missing_left[node]
        name, (column, part) = self._names[number], self._inputs[number]
        if isinstance(column, CategoryColumn | GroupedColumn):
            bits = int(self._forest.left_levels[node]) or 1
            places = np.nan_to_num(column.entry_inputs[part] + 1).astype(np.int64)
            goes_left = (bits >> places & 1).astype(bool)
            return _level_rule(name, column, goes_left), _level_rule(name, column, ~goes_left)
        if isinstance(column, OrderedColumn):
            cut = self._forest.cut[node]
            bound = self._forest.thresholds[number][cut - 1] if cut else -math.inf
            return _rank_rules(name, column, bound, bool(missing_left))
        missing = ("missing", "zero") if isinstance(column, ZeroMissingColumn) else ("missing",)
        if (threshold := self.threshold(node)) is None:
            words = (" or ".join(missing),)
            return Rule(name, "is", words), Rule(name, "is not", words)
        text, inclusive = self._spell(threshold, column, part)
        return (
            Rule(name, "<=" if inclusive else "<", (text,), missing if missing_left else ()),
            Rule(name, ">" if inclusive else ">=", (text,), () if missing_left else missing),
        )

    def _spell(self, threshold: float, column: Column, part: int) -> tuple[str, bool]:
        """Return a bound, and whether that value itself goes left."""
        if (text := column.format_threshold(part, threshold)) is not None:
            return text, False
        if isinstance(threshold, int):
            return str(threshold), False
        return _spell_briefly(threshold) if self._brief else spell_exactly(threshold)


def _level_rule(name: str, column: Column, has_entry: Array) -> Rule:
    levels = tuple(map(repr, itertools.compress(column.levels, has_entry)))
    also = tuple(itertools.compress(("missing", "unseen"), has_entry[::-1]))
    return Rule(name, "in", levels, also) if levels else Rule(name, "is", also[:1], also[1:])


def _rank_rules(name: str, column: Column, bound: float, missing_left: bool) -> tuple[Rule, Rule]:
    """Word a split of an ordered category, in which the ranks below `bound` go left."""
    n_left, others = math.ceil(np.clip(bound, 0, len(column.levels))), ("missing", "unseen")
    if not n_left:
        return Rule(name, "is", others[:1], others[1:]), Rule(name, ">=", (repr(column.levels[0]),))
    last = (repr(column.levels[n_left - 1]),)
    return (
        Rule(name, "<=", last, others if missing_left else ()),
        Rule(name, ">", last, () if missing_left else others),
    )


def _spell_number(number: float) -> str:
    return repr(number).removesuffix(".0")


def spell_exactly(threshold: float) -> tuple[str, bool]:
    """Say `<= 0.3` for `< 0.30000000000000004`, which is the same rule."""
    exact, below = _spell_number(threshold), _spell_number(math.nextafter(threshold, -math.inf))
    return (below, True) if len(below) + 2 < len(exact) else (exact, False)


def _spell_briefly(threshold: float) -> tuple[str, bool]:
    text, inclusive = spell_exactly(threshold)
    if len(text) <= _BRIEF_DIGITS + 6:
        return text, inclusive
    # A midpoint of two short decimals is often a step or two from a short decimal itself.
    near = float(f"{threshold:.14g}")
    if len(_spell_number(near)) <= _BRIEF_DIGITS + 6:
        return _spell_number(near), near < threshold
    whole_digits = len(str(int(abs(threshold)))) if abs(threshold) < 1e15 else 0
    context = decimal.Context(max(_BRIEF_DIGITS - 1, whole_digits + 1), decimal.ROUND_DOWN)
    digits, letter, exponent = f"{context.create_decimal(text):g}".partition("e")
    return f"{digits}…{letter}{exponent}", inclusive
