"""Trees as lists, down which DuckDB walks.

DuckDB takes as long to plan one `CASE` as to run thousands, so a large forest cannot be written
as expressions. Here the expressions are few, and the trees are their data. Lists count from 1.
"""

import numpy as np

from stagewise.export.sql.duckdb import list_text, list_type, spell_list
from stagewise.export.sql.query import Query
from stagewise.export.sql.splits import Splits, code_name
from stagewise.jit import Array

_TEST_BITS = 32
_GOES_RIGHT = "{0} = 0 OR {0} > cut", "{0} > cut", "(cut >> {0}) & 1 = 0"
"""Where missing values go right, where they go left, and where `cut` is a set of levels."""


def add_walks(query: Query, splits: Splits) -> None:
    """Add the trees to the raw scores, in the order that prediction does."""
    if not len(splits.roots):
        return
    tests, test_of = _list_tests(splits)
    query.add({"goes_right": tests}, drop=splits.code_names)
    nodes = _pack_nodes(splits, test_of)
    amounts = splits.value[~splits.is_split].ravel()
    forest = _add_lists(query, {"nodes": nodes, "amounts": amounts})
    leaves = _walk(nodes[splits.roots], _find_depths(splits))
    query.add({"leaves": leaves, "amounts": "amounts"}, ["goes_right"], f"CROSS JOIN {forest}")

    scores = splits.score_names
    if splits.forest.shares_trees:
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


def _list_tests(splits: Splits) -> tuple[str, Array]:
    """Return a list of whether a row goes right at each distinct test, and each node's place."""
    nodes = np.flatnonzero(splits.is_split)
    levels = splits.left_levels[nodes]
    forms = np.where(levels > 0, 2, splits.missing_left[nodes])
    described = np.column_stack([splits.column[nodes], forms, levels + splits.cut[nodes]])
    distinct, places = np.unique(described, axis=0, return_inverse=True)
    groups, firsts = np.unique(distinct[:, :2], axis=0, return_index=True)
    parts = []
    for (of_input, form), cuts in zip(groups, np.split(distinct[:, 2], firsts)[1:], strict=True):
        test = _GOES_RIGHT[form].format(code_name(of_input))
        parts.append(f"list_transform({spell_list(cuts)}, lambda cut: {test})")
    test_of = np.zeros(len(splits.left), np.int64)
    test_of[nodes] = places.ravel() + 1
    return "list_concat(" + ",\n    ".join(parts or ["[false]"]) + ")", test_of


def _pack_nodes(splits: Splits, test_of: Array) -> Array:
    """Give a split the places of its left child and its test, and a leaf minus its values'."""
    leaves = (np.cumsum(~splits.is_split) - 1) * splits.value[0].size + 1
    return np.where(splits.is_split, ((splits.left + 1) << _TEST_BITS) + test_of, -leaves)


def _walk(roots: Array, depths: Array) -> str:
    """Return a list of the place of each tree's values for a row."""
    turn = f"CAST(goes_right[node & {2**_TEST_BITS - 1}] AS BIGINT)"
    step = f"CASE WHEN node < 0 THEN node ELSE nodes[(node >> {_TEST_BITS}) + {turn}] END"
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
    casts = ", ".join(f"CAST({name} AS {list_type(own)})" for name, own in lists.items())
    texts = ",\n".join(map(list_text, lists.values()))
    select = f"SELECT {casts} FROM (VALUES ({texts})) AS spelt({', '.join(lists)})"
    return query.add_constants(list(lists), select)


def _find_depths(splits: Splits) -> Array:
    depths, nodes = np.zeros(len(splits.roots), np.int64), splits.roots
    while len(nodes := nodes[splits.is_split[nodes]]):
        depths[np.searchsorted(splits.roots, nodes, side="right") - 1] += 1
        nodes = np.concatenate([splits.left[nodes], splits.left[nodes] + 1])
    return depths
