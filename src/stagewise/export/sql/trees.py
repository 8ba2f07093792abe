"""Adds up the trees: as `CASE` expressions in SQLite and PostgreSQL, and as lists in DuckDB.

DuckDB takes as long to plan one `CASE` as to run thousands, so there a few expressions walk down
trees that are held as data. Its lists count from 1.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from stagewise.export.sql.dialect import Dialect
from stagewise.export.sql.duckdb import list_text, list_type, spell_list
from stagewise.export.sql.query import Query
from stagewise.jit import Array
from stagewise.model.forest import Forest

_TREES_A_STEP = 100
"""A sum is as deep as it is long, and SQLite stops at a depth of 1,000."""
_DEEPEST_CASE = 8
"""SQLite's parser allows about twice as many."""
_VALUE_WIDTH, _LARGEST_SHARED = 25, 255
TEST_BITS = 32
MISSING_RIGHT, MISSING_LEFT, LEVEL_SET = range(3)
_GOES_RIGHT = "{0} = 0 OR {0} > cut", "{0} > cut", "(cut >> {0}) & 1 = 0"
"""For each of those forms of test."""


def code_name(input_number: int) -> str:
    """Name the column of an input's codes: 0 if missing, else 1 plus the thresholds reached."""
    return f"c{input_number}"


def score_name(output: int) -> str:
    """Name the column of an output's raw scores."""
    return f"score{output}"


class FlatForest:
    """A forest's first rounds, with nodes numbered throughout and no unused threshold."""

    def __init__(self, forest: Forest, n_rounds: int) -> None:
        starts = forest.tree_starts[: forest.count_trees(n_rounds) + 1]
        nodes = slice(starts[-1])
        self.forest, self.roots = forest, starts[:-1]
        self.column, self.value = forest.column[nodes], forest.value[nodes]
        self.missing_left, self.left_levels = forest.missing_left[nodes], forest.left_levels[nodes]
        self.is_split = self.column >= 0
        self.left = (forest.left[nodes] + np.repeat(self.roots, np.diff(starts))) * self.is_split
        self.cut = np.zeros(starts[-1], np.int64)
        """A code from 1 to this goes left."""
        self.thresholds: dict[int, Array] = {}
        """Those of each input that is split."""
        order = np.flatnonzero(self.is_split)
        order = order[np.argsort(self.column[order], kind="stable")]
        inputs, firsts = np.unique(self.column[order], return_index=True)
        for input_number, group in zip(inputs.tolist(), np.split(order, firsts)[1:], strict=True):
            cuts = forest.cut[group] * (self.left_levels[group] == 0)
            used = np.union1d(cuts, [0])
            self.cut[group] = np.searchsorted(used, cuts)
            self.thresholds[input_number] = forest.thresholds[input_number][used[1:] - 1]
        self.code_names = list(map(code_name, self.thresholds))
        self.score_names = list(map(score_name, range(forest.n_outputs)))


def add_trees_as_cases(query: Query, trees: FlatForest, packed: Mapping[int, str]) -> None:
    """Add the trees to the raw scores, in the order that prediction does.

    `packed` has an expression for each input whose code has no column to itself.
    """
    if trees.forest.shares_trees:
        _add_shared(query, trees, packed)
    else:
        dialect, values, scores = query.dialect, trees.value.tolist(), trees.score_names
        writer = _CaseWriter(dialect, trees, packed, lambda node: dialect.leaf(values[node]))
        for first in range(0, len(trees.roots), size := _TREES_A_STEP * len(scores)):
            cases = list(map(writer.tree, trees.roots[first : first + size].tolist()))
            terms = {score: [score, *cases[at :: len(scores)]] for at, score in enumerate(scores)}
            query.add({score: "\n  + ".join(some) for score, some in terms.items()})
    query.add({}, drop=trees.code_names)


def _add_shared(query: Query, trees: FlatForest, packed: Mapping[int, str]) -> None:
    """Descend each tree once for all classes. A leaf is text, which SQLite adds as a number."""
    layout = "'" + f"%{_VALUE_WIDTH}.17e" * trees.forest.n_outputs + "'"
    writer = _CaseWriter(
        query.dialect, trees, packed, lambda node: layout % tuple(trees.value[node].tolist())
    )
    for first in range(0, len(trees.roots), _TREES_A_STEP):
        roots = trees.roots[first : first + _TREES_A_STEP].tolist()
        query.add(leaves := {f"leaf{at}": writer.tree(root) for at, root in enumerate(roots)})
        sums = {}
        for output, score in enumerate(trees.score_names):
            span = f"{1 + output * _VALUE_WIDTH}, {_VALUE_WIDTH}"
            sums[score] = " + ".join([score, *(f"substr({leaf}, {span})" for leaf in leaves)])
        query.add(sums, drop=leaves)


class _CaseWriter:
    """Writes trees of any depth with little nesting.

    A `CASE` goes on down each split's larger side, and nests only the smaller.
    """

    def __init__(
        self,
        dialect: Dialect,
        trees: FlatForest,
        packed: Mapping[int, str],
        leaf: Callable[[int], str],
    ) -> None:
        self._unshared = dialect.unshared
        self._codes = {at: packed.get(at, code_name(at)) for at in trees.thresholds}
        self._leaf, self._left = leaf, trees.left.tolist()
        self._column, self._cut = trees.column.tolist(), trees.cut.tolist()
        self._missing_left, self._levels = trees.missing_left.tolist(), trees.left_levels.tolist()
        self._sizes = [1] * len(self._left)
        for node in reversed(range(len(self._left))):
            if left := self._left[node]:
                self._sizes[node] = self._sizes[left] + self._sizes[left + 1]

    def tree(self, node: int, depth: int = _DEEPEST_CASE) -> str:
        """Return the leaf value that a row reaches from `node`, nested at most `depth` deep."""
        *others, (_, last) = self._list_cases(node, depth)
        tests = " ".join(f"WHEN {' AND '.join(path)} THEN {value}" for path, value in others)
        return f"CASE {tests} ELSE {last} END" if others else last

    def _list_cases(self, node: int, depth: int) -> Iterator[tuple[list[str], str]]:
        """Yield tests and a value. The first whose tests all hold wins, and the last has none."""
        while left := self._left[node]:
            is_left = self._sizes[left] <= self._sizes[left + 1]
            test, smaller = self._test(node, is_left), left + (not is_left)
            if depth > 1:
                yield [test], self.tree(smaller, depth - 1)
            else:
                for path, value in self._list_cases(smaller, depth):
                    yield [test, *path], value
            node = left + is_left
        yield [], self._leaf(node)

    def _test(self, node: int, is_left: bool) -> str:
        code, number = self._codes[self._column[node]], self._levels[node] or self._cut[node]
        cut = number if number <= _LARGEST_SHARED else self._unshared(number)
        if self._levels[node]:
            return f"({cut}>>{code})&1={int(is_left)}"
        if self._missing_left[node]:
            return f"{code}<={cut}" if is_left else f"{code}>{cut}"
        return f"{code} {'' if is_left else 'NOT '}BETWEEN 1 AND {cut}"


def add_trees_as_lists(query: Query, trees: FlatForest) -> None:
    """Add the trees to the raw scores, in the order that prediction does."""
    if not len(trees.roots):
        return
    groups, test_of = group_tests(trees)
    query.add({"goes_right": _list_tests(groups)}, drop=trees.code_names)
    nodes = pack_nodes(trees, test_of)
    amounts = trees.value[~trees.is_split].ravel()
    forest = _add_lists(query, {"nodes": nodes, "amounts": amounts})
    leaves = _walk(nodes[trees.roots], find_depths(trees))
    query.add({"leaves": leaves, "amounts": "amounts"}, ["goes_right"], f"CROSS JOIN {forest}")

    scores = trees.score_names
    if trees.forest.shares_trees:
        added = "list_transform(leaves, lambda leaf: amounts[leaf + output - 1])"
    else:
        added = f"list_transform(leaves[output:-1:{len(scores)}], lambda leaf: amounts[leaf])"
    query.add({"starts": f"[{', '.join(scores)}]"}, drop=scores)
    # In DuckDB 1.4.0 and 1.4.1, an inner lambda sees `output` only if no other call is around it.
    by_output = f"list_transform(range(1, {len(scores) + 1}), lambda output: {added})"
    total = "list_sum(list_prepend(starts[output], terms))"
    sums = f"list_transform({by_output}, lambda terms, output: {total})"
    query.add({"sums": sums}, drop=["leaves", "amounts", "starts"])
    query.add({score: f"sums[{at + 1}]" for at, score in enumerate(scores)}, drop=["sums"])


class Tests(NamedTuple):
    """The distinct tests of one form on one input."""

    code: str
    form: int
    cuts: Array
    """Ascending. Each is the last code that goes left, or the bits of the levels that do."""


def group_tests(trees: FlatForest) -> tuple[list[Tests], Array]:
    """Return the distinct tests, and the place of each node's among them all."""
    nodes = np.flatnonzero(trees.is_split)
    levels = trees.left_levels[nodes]
    forms = np.where(levels > 0, LEVEL_SET, trees.missing_left[nodes])
    described = np.column_stack([trees.column[nodes], forms, levels + trees.cut[nodes]])
    distinct, places = np.unique(described, axis=0, return_inverse=True)
    groups, firsts = np.unique(distinct[:, :2], axis=0, return_index=True)
    pairs = zip(groups.tolist(), np.split(distinct[:, 2], firsts)[1:], strict=True)
    test_of = np.zeros(len(trees.left), np.int64)
    test_of[nodes] = places.ravel() + 1
    return [Tests(code_name(number), form, cuts) for (number, form), cuts in pairs], test_of


def _list_tests(groups: list[Tests]) -> str:
    """Return a list of whether a row goes right at each test."""
    parts = [
        f"list_transform({spell_list(cuts)}, lambda cut: {_GOES_RIGHT[form].format(code)})"
        for code, form, cuts in groups
    ]
    return "list_concat(" + ",\n    ".join(parts or ["[false]"]) + ")"


def pack_nodes(trees: FlatForest, test_of: Array) -> Array:
    """Give a split the places of its left child and its test, and a leaf minus its values'."""
    leaves = (np.cumsum(~trees.is_split) - 1) * trees.value[0].size + 1
    return np.where(trees.is_split, ((trees.left + 1) << TEST_BITS) + test_of, -leaves)


def _walk(roots: Array, depths: Array) -> str:
    """Return a list of the place of each tree's values for a row."""
    turn = f"CAST(goes_right[node & {2**TEST_BITS - 1}] AS BIGINT)"
    step = f"CASE WHEN node < 0 THEN node ELSE nodes[(node >> {TEST_BITS}) + {turn}] END"
    # Trees go by depth, because DuckDB 1.4 confuses rows when it reduces lists of unequal length.
    groups = ",\n    ".join(
        f"list_transform({spell_list(roots[depths == depth])}, "
        f"lambda root: -list_reduce(range({depth}), lambda node, level: {step}, root))"
        for depth in np.unique(depths)
    )
    places = np.argsort(np.argsort(depths, kind="stable")) + 1
    return f"list_select(list_concat({groups}), {spell_list(places)})"


def _add_lists(query: Query, lists: dict[str, Array]) -> str:
    """Add a table of one row that holds some long lists, and return its name."""
    # The planner would copy each entry of a constant list, but it leaves a table's text alone.
    casts = ", ".join(f"CAST({name} AS {list_type(one)})" for name, one in lists.items())
    texts = ",\n".join(map(list_text, lists.values()))
    select = f"SELECT {casts} FROM (VALUES ({texts})) AS spelt({', '.join(lists)})"
    return query.add_constants(list(lists), select)


def find_depths(trees: FlatForest) -> Array:
    """Return the number of splits on each tree's longest path."""
    depths, nodes = np.zeros(len(trees.roots), np.int64), trees.roots
    while len(nodes := nodes[trees.is_split[nodes]]):
        depths[np.searchsorted(trees.roots, nodes, side="right") - 1] += 1
        nodes = np.concatenate([trees.left[nodes], trees.left[nodes] + 1])
    return depths
