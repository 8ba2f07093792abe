"""Adds up the trees in PostgreSQL, whose arrays count from 1.

`CASE` expressions run fastest, but each takes time and memory to plan. A large forest is therefore
held in arrays, as in DuckDB, and a few expressions walk down all its trees.
"""

import numpy as np

from stagewise.export.sql.postgresql.syntax import IN_STEP, spell_array
from stagewise.export.sql.query import Query
from stagewise.export.sql.trees import (
    LEVEL_SET,
    MISSING_RIGHT,
    TEST_BITS,
    FlatForest,
    Tests,
    add_trees_as_cases,
    find_depths,
    group_tests,
    pack_nodes,
)
from stagewise.jit import Array

MOST_NODES_AS_CASES = 40_000
_MOST_TREES_AS_CASES, _MOST_LEVELS, _LEVEL_BITS = 3000, 24, 32
_NEXT_NODE = (
    f"nodes[(node >> {TEST_BITS}) + get_byte(goes_right, CAST(node & {2**TEST_BITS - 1} AS int4))"
    f" - {ord('0')}]"
)


def add_trees(query: Query, trees: FlatForest) -> None:
    """Add the trees to the raw scores, in the order that prediction does."""
    if not len(trees.roots):
        return
    is_small = len(trees.left) <= MOST_NODES_AS_CASES and len(trees.roots) <= _MOST_TREES_AS_CASES
    if is_small and not trees.forest.shares_trees:
        add_trees_as_cases(query, trees, {})
    else:
        _add_as_arrays(query, trees)


def _add_as_arrays(query: Query, trees: FlatForest) -> None:
    """Walk each output's trees in turn, or all trees once if their leaves hold every output."""
    groups, test_of = group_tests(trees)
    nodes, scores = pack_nodes(trees, test_of), trees.score_names
    digits = ",\n    ".join(["'0'", *map(_spell_turns, groups)])
    amounts = trees.value[~trees.is_split].ravel()
    # A sum begins with a leaf beyond the end of `amounts`, which stands for the score so far.
    n_walks = 1 if trees.forest.shares_trees else len(scores)
    roots = np.append(np.full(n_walks, -len(amounts) - 1), nodes[trees.roots])
    taken = f"generate_series(walk, {len(roots)}, {n_walks})"
    firsts = "unnest(roots)" if n_walks == 1 else f"roots[{taken}]"
    made = {
        "goes_right": f"convert_to(array_to_string(ARRAY[{digits}], ''), 'UTF8')",
        "roots": spell_array(roots, "int8"),
        "nodes": spell_array(nodes, "int8"),
        "amounts": spell_array(amounts),
        "starts": f"ARRAY[{', '.join(scores)}]",
    }
    query.add(made)
    totals = ", ".join(
        f"sum(coalesce(amounts[leaf + {at}], starts[walk + {at}]))"
        for at in range(len(scores) // n_walks)
    )
    sums = f"SELECT ARRAY[{totals}] FROM ({_walk(firsts, find_depths(trees))} OFFSET 0) AS leaves"
    query.add(
        {"sums": f"ARRAY(SELECT ({sums}) FROM generate_series(1, {n_walks}) AS walk {IN_STEP})"}
    )
    places = (f"[1][{at}]" if n_walks == 1 else f"[{at}][1]" for at in range(1, len(scores) + 1))
    query.add({score: f"sums{place}" for score, place in zip(scores, places, strict=True)})


def _spell_turns(tests: Tests) -> str:
    """Return text with a digit for each of some `tests`, which is 1 if the row goes right."""
    code, form, cuts = tests
    if form == LEVEL_SET:
        turns = 1 - (cuts >> np.arange(_LEVEL_BITS)[:, np.newaxis] & 1)
        listed = ",".join("".join(map(str, row)) for row in turns.tolist())
        return f"(CAST('{{{listed}}}' AS text[]))[{code} + 1]"
    n_right = f"width_bucket({code} - 1, {spell_array(cuts)})"
    if form == MISSING_RIGHT:
        n_right = f"CASE {code} WHEN 0 THEN {len(cuts)} ELSE {n_right} END"
    return f"rpad(repeat('1', {n_right}), {len(cuts)}, '0')"


def _walk(roots: str, depths: Array) -> str:
    """Select the place of each tree's values for a row, given the set of their `roots`."""
    rows = f"SELECT {roots} AS node"
    # A subquery takes every tree down one level. The few deeper ones go on by recursion, slowly.
    for _ in range(min(int(np.quantile(depths, 0.9, method="higher")), _MOST_LEVELS)):
        step = f"CASE WHEN node < 0 THEN node ELSE {_NEXT_NODE} END AS node"
        rows = f"SELECT {step}\nFROM ({rows} OFFSET 0) AS above"
    rest = (
        f"(WITH RECURSIVE path(node) AS (SELECT above.node UNION ALL SELECT {_NEXT_NODE} "
        "FROM path WHERE node >= 0) SELECT node FROM path WHERE node < 0)"
    )
    leaf = f"CAST(-CASE WHEN node < 0 THEN node ELSE {rest} END AS int4)"
    return f"SELECT {leaf} AS leaf\nFROM ({rows} OFFSET 0) AS above"
