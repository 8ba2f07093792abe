"""Trees as `CASE` expressions, for SQLite."""

from collections.abc import Callable, Iterator, Mapping

from stagewise.export.sql.query import Query
from stagewise.export.sql.splits import Splits, code_name
from stagewise.export.sql.sqlite import SQLite, unshared

_TREES_A_STEP = 100
"""A sum is as deep as it is long, and SQLite stops at a depth of 1,000."""
_DEEPEST_CASE = 8
"""SQLite's parser has room for about twice as many."""
_VALUE_WIDTH, _LARGEST_SHARED = 25, 255


def add_branches(query: Query, dialect: SQLite, splits: Splits, packed: Mapping[int, str]) -> None:
    """Add the trees to the raw scores, in the order that prediction does.

    `packed` has an expression for each input whose code has no column to itself.
    """
    if splits.forest.shares_trees:
        _add_shared(query, splits, packed)
    else:
        values, scores = splits.value.tolist(), splits.score_names
        writer = _Writer(splits, packed, lambda node: dialect.leaf(values[node]))
        for first in range(0, len(splits.roots), size := _TREES_A_STEP * len(scores)):
            trees = list(map(writer.tree, splits.roots[first : first + size].tolist()))
            query.add(
                {
                    score: "\n  + ".join([score, *trees[output :: len(scores)]])
                    for output, score in enumerate(scores)
                }
            )
    query.add({}, drop=splits.code_names)


def _add_shared(query: Query, splits: Splits, packed: Mapping[int, str]) -> None:
    """Descend each tree once for all classes. A leaf is text, which SQLite adds as a number."""
    layout = "'" + f"%{_VALUE_WIDTH}.17e" * splits.forest.n_outputs + "'"
    writer = _Writer(splits, packed, lambda node: layout % tuple(splits.value[node].tolist()))
    for first in range(0, len(splits.roots), _TREES_A_STEP):
        roots = splits.roots[first : first + _TREES_A_STEP].tolist()
        query.add(leaves := {f"leaf{at}": writer.tree(root) for at, root in enumerate(roots)})
        sums = {}
        for output, score in enumerate(splits.score_names):
            span = f"{1 + output * _VALUE_WIDTH}, {_VALUE_WIDTH}"
            sums[score] = " + ".join([score, *(f"substr({leaf}, {span})" for leaf in leaves)])
        query.add(sums, drop=leaves)


class _Writer:
    """Writes trees of any depth with little nesting.

    A `CASE` goes on down each split's larger side, and nests only the smaller.
    """

    def __init__(
        self, splits: Splits, packed: Mapping[int, str], leaf: Callable[[int], str]
    ) -> None:
        self._codes = {at: packed.get(at, code_name(at)) for at in splits.thresholds}
        self._leaf, self._left = leaf, splits.left.tolist()
        self._column, self._cut = splits.column.tolist(), splits.cut.tolist()
        self._missing_left, self._levels = splits.missing_left.tolist(), splits.left_levels.tolist()
        self._sizes = [1] * len(self._left)
        for node in reversed(range(len(self._left))):
            if left := self._left[node]:
                self._sizes[node] = self._sizes[left] + self._sizes[left + 1]

    def tree(self, node: int, room: int = _DEEPEST_CASE) -> str:
        """Return the value of the leaf that a row reaches from a node."""
        *others, (_, last) = self._branches(node, room)
        tests = " ".join(f"WHEN {' AND '.join(own)} THEN {value}" for own, value in others)
        return f"CASE {tests} ELSE {last} END" if others else last

    def _branches(self, node: int, room: int) -> Iterator[tuple[list[str], str]]:
        """Yield tests and a value. The first whose tests all hold wins, and the last has none."""
        while left := self._left[node]:
            is_left = self._sizes[left] <= self._sizes[left + 1]
            test, smaller = self._test(node, is_left), left + (not is_left)
            if room > 1:
                yield [test], self.tree(smaller, room - 1)
            else:
                yield from (([test, *own], value) for own, value in self._branches(smaller, room))
            node = left + is_left
        yield [], self._leaf(node)

    def _test(self, node: int, is_left: bool) -> str:
        code, number = self._codes[self._column[node]], self._levels[node] or self._cut[node]
        cut = number if number <= _LARGEST_SHARED else unshared(number)
        if self._levels[node]:
            return f"({cut}>>{code})&1={int(is_left)}"
        if self._missing_left[node]:
            return f"{code}<={cut}" if is_left else f"{code}>{cut}"
        return f"{code} {'' if is_left else 'NOT '}BETWEEN 1 AND {cut}"
