"""The steps from raw scores to the columns of the result, named as `stagewise predict` does."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from stagewise.export.plan import Plan
from stagewise.export.sql.dialect import Dialect, in_groups
from stagewise.export.sql.query import Query
from stagewise.export.sql.splits import score_name
from stagewise.export.sql.starts import EXPOSURE
from stagewise.losses.links import Functions
from stagewise.names import one_line

Titled = list[tuple[str, str]]


def add_answers(query: Query, plan: Plan, has_exposure: bool) -> Titled:
    """Apply the link, and return the title and expression of each column of the result."""
    dialect, (kind, names) = query.dialect, plan.outputs
    scores = [score_name(output) for output in range(plan.model.forest.n_outputs)]
    if plan.model.classes is not None:
        classes = [_spell_class(dialect, one) for one in plan.model.classes]
        if kind == "class":
            return _choose_among_many(query, plan, scores, classes)
        return _choose_between_two(dialect, plan, scores, classes)
    numbers = [_invert(dialect, plan, _rescale(dialect, plan, score)) for score in scores]
    if kind == "quantile":
        numbers = [dialect.ranked(numbers, rank) for rank in np.argsort(np.argsort(names)).tolist()]
    elif has_exposure:
        numbers = [f"{number} * {EXPOSURE}" for number in numbers]
    return _name_each("prediction", names, numbers)


def _choose_between_two(
    dialect: Dialect, plan: Plan, scores: list[str], classes: list[str]
) -> Titled:
    labels = plan.outputs.names
    chosen = [f"CASE WHEN {one} > 0 THEN {classes[1]} ELSE {classes[0]} END" for one in scores]
    predictions = _name_each("prediction", labels, chosen)
    if not plan.link.has_probabilities:
        return _name_each("score", labels, scores) + predictions
    odds = [_rescale(dialect, plan, score) for score in scores]
    if not labels:
        labels, odds = list(np.asarray(plan.model.classes)), [f"-{odds[0]}", odds[0]]
    return (
        _name_each("probability", labels, [_invert(dialect, plan, one) for one in odds])
        + predictions
    )


def _choose_among_many(query: Query, plan: Plan, scores: list[str], classes: list[str]) -> Titled:
    dialect, names = query.dialect, plan.outputs.names
    query.add({"best": in_groups(dialect.greatest, scores)})
    pairs = zip(scores, classes, strict=True)
    tests = " ".join(f"WHEN {score} = best THEN {label}" for score, label in pairs)
    query.add({"chosen": f"CASE {tests} END"})
    if not plan.link.has_probabilities:
        return [*_name_each("score", names, scores), ("prediction", "chosen")]
    if plan.link.is_multinomial:
        shares = [dialect.exp(f"{score} - best") for score in scores]
    else:  # The least double keeps the sum above zero, as in `predict_proba`.
        least = dialect.number(float(np.finfo(np.float64).tiny))
        shares = [
            f"{_invert(dialect, plan, _rescale(dialect, plan, one))} + {least}" for one in scores
        ]
    query.add(dict(zip(scores, shares, strict=True)))
    query.add({"total": in_groups(lambda some: f"({' + '.join(some)})", scores)})
    probabilities = _name_each("probability", names, [f"{score} / total" for score in scores])
    return [*probabilities, ("prediction", "chosen")]


def _rescale(dialect: Dialect, plan: Plan, score: str) -> str:
    if (plan.link.scale, plan.shift) == (1, 0):
        return score
    return f"({score} * {dialect.number(plan.link.scale)} + {dialect.number(plan.shift)})"


def _invert(dialect: Dialect, plan: Plan, score: str) -> str:
    return plan.link.inverse(score, Functions(dialect.exp, partial(_logistic, dialect)))


def _logistic(dialect: Dialect, odds: str) -> str:
    return f"1 / (1 + {dialect.exp(f'-({odds})')})"


def _spell_class(dialect: Dialect, label: Any) -> str:
    is_plain = isinstance(label, str | int | float | np.bool_ | np.integer | np.floating)
    if not is_plain or isinstance(label, np.timedelta64):
        raise ValueError(
            f"SQL can give classes that are text, numbers or booleans, but not {label!r}. Convert "
            "y, and fit again."
        )
    return dialect.literal(label.item() if isinstance(label, np.generic) else label)


def _name_each(prefix: str, names: Sequence[Any], columns: Sequence[str]) -> Titled:
    titles = [f"{prefix}_{name}".replace("\0", one_line("\0")) for name in names] or [prefix]
    return list(zip(titles, columns, strict=True))
