"""Arithmetic on doubles that gives what IEEE 754 does.

PostgreSQL stops the query where a result overflows or underflows to zero, so each operation tests
for that first. The tests scale by powers of two, which is exact.
"""

import math
import sys
from collections.abc import Callable, Sequence
from fractions import Fraction

from stagewise.export.sql.postgresql.syntax import let, number
from stagewise.export.sql.syntax import in_groups

_EXP_RANGE = -745.1332191019411, 709.782712893384
"""The least and the greatest double whose exponential is neither zero nor infinite."""


_INFINITY = number(math.inf)


def exp(power: str) -> str:
    """Return the exponential."""
    low, high = map(number, _EXP_RANGE)
    cases = f"WHEN x < {low} THEN 0 WHEN x > {high} THEN {_INFINITY} ELSE exp(x)"
    return let(f"CASE {cases} END", x=power)


def add(first: str, second: str) -> str:
    """Add two doubles, which are evaluated several times."""
    half = f"({first} / 2 + {second} / 2)"
    return (
        f"CASE WHEN abs({first}) < 1 OR abs({second}) < 1 THEN {first} + {second} "
        f"WHEN abs{half} < {_two_to(1023)} THEN {first} + {second} ELSE {half} * {_INFINITY} END"
    )


def multiply(first: str, second: str) -> str:
    """Multiply two doubles that are not negative."""
    overflows = f"(a / {_two_to(512)}) * (b / {_two_to(512)}) >= 1"
    underflows = f"(a * {_two_to(537)}) * (b * {_two_to(538)}) <= 1"
    return let(
        f"CASE WHEN least(a, b) > 1 THEN CASE WHEN {overflows} THEN {_INFINITY} ELSE a * b END "
        f"WHEN greatest(a, b) < 1 AND least(a, b) < {_two_to(-500)} "
        f"THEN CASE WHEN {underflows} THEN 0 ELSE a * b END ELSE a * b END",
        a=first,
        b=second,
    )


def divide(above: str, below: str) -> str:
    """Divide by a double that is not zero. Both are evaluated several times."""
    overflows = f"abs({above}) >= abs({below}) * {_two_to(512)} * {_two_to(512)}"
    underflows = f"abs({above}) * {_two_to(537)} * {_two_to(538)} <= abs({below})"
    quotient, extreme = f"{above} / {below}", f"{above} * sign({below}) * {_INFINITY}"
    return (
        f"CASE WHEN abs({below}) < 1 THEN CASE WHEN {overflows} THEN {extreme} ELSE {quotient} END "
        f"WHEN abs({above}) < {_two_to(-51)} THEN CASE WHEN {underflows} THEN 0 ELSE {quotient} "
        f"END ELSE {quotient} END"
    )


def weighted_sum(weights: Sequence[float], terms: Sequence[str], bounds: Sequence[float]) -> str:
    """Add up `weights * terms` in order, where no term's magnitude is above its bound."""
    products = list(map(_scale, weights, terms, bounds))
    largest = sum(abs(weight) * bound for weight, bound in zip(weights, bounds, strict=True))
    if len(terms) == 1 or largest < sys.float_info.max / 2:
        return " + ".join(products)
    # Nested calls of `add` would grow exponentially.
    careful = (
        f"(WITH RECURSIVE totals(n, total) AS (SELECT 0, {number(0)} UNION ALL SELECT n + 1, "
        f"{add('total', 'products[n + 1]')} FROM totals WHERE n < {len(terms)}) "
        f"SELECT total FROM totals WHERE n = {len(terms)})"
    )
    names = [f"products[{at + 1}]" for at in range(len(terms))]
    size = in_groups(lambda some: f"greatest({', '.join(some)})", [f"abs({x})" for x in names])
    is_safe = f"{size} < {number(sys.float_info.max / 2 / len(terms))}"
    total = f"CASE WHEN {is_safe} THEN {' + '.join(names)} ELSE {careful} END"
    return let(total, products=f"ARRAY[{', '.join(products)}]")


def _scale(weight: float, term: str, bound: float) -> str:
    """Multiply by a constant, testing only for what that constant can bring about."""
    size, product, cases = abs(weight), f"{number(weight)} * {term}", []
    if 0 < size <= 0.5:
        least = _find_first(Fraction(1, 2**1075) / Fraction(size), lambda one: one * size > 0)
        cases.append(f"WHEN abs({term}) < {number(least)} THEN 0")
    if size > 1 and math.isinf(size * bound):
        beyond = _find_first(2**1024 / Fraction(size), lambda one: math.isinf(one * size))
        extreme = f"{term} * {number(math.copysign(math.inf, weight))}"
        cases.append(f"WHEN abs({term}) >= {number(beyond)} THEN {extreme}")
    return f"CASE {' '.join(cases)} ELSE {product} END" if cases else product


def _find_first(near: Fraction, holds: Callable[[float], bool]) -> float:
    """Return the least double for which a test `holds`, which is within a step or two of `near`."""
    found = float(near)
    while holds(found):
        found = math.nextafter(found, 0)
    while not holds(found):
        found = math.nextafter(found, math.inf)
    return found


def _two_to(power: int) -> str:
    return number(2.0**power)
