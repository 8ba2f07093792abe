"""The raw scores before the first tree, and the result's columns after the last.

Those columns are named as `stagewise predict` names them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stagewise.data.cell_formats import TableFormat
from stagewise.data.columns import NUMBER
from stagewise.export.fields import Field
from stagewise.export.plan import Plan
from stagewise.export.sql.dialect import Dialect
from stagewise.export.sql.query import Query
from stagewise.export.sql.reading import read_numbers
from stagewise.export.sql.syntax import as_names, in_groups
from stagewise.export.sql.trees import score_name
from stagewise.losses.links import Functions
from stagewise.names import one_line

EXPOSURE = "exposure"
Titled = list[tuple[str, str]]


def start_scores(
    dialect: Dialect, plan: Plan, offset: str | Sequence[str] | None, exposure: str | None
) -> dict[str, str]:
    """Return the columns that a query's first step makes for the scores."""
    model, n_outputs = plan.model, plan.model.forest.n_outputs
    offsets, exposures = as_names("offset", offset), as_names("exposure", exposure)
    needs = ("offset", offsets, model.needs_offset), ("exposure", exposures, model.needs_exposure)
    for name, given, is_needed in needs:
        if is_needed and not given:
            raise ValueError(f"The model was fitted with an {name}. Name its column as the {name}.")
    if len(offsets) == 1 and plan.outputs.kind != "class":
        offsets *= n_outputs
    if len(offsets) not in (0, n_outputs):
        raise ValueError(
            f"offset must name a column for each of the model's {n_outputs:,} raw scores, but "
            f"names {len(offsets):,}."
        )
    if exposure is not None and not (plan.link.is_log_mean and len(exposures) == 1):
        raise ValueError(
            "exposure is one column that multiplies a mean, so it needs a regressor with a log "
            "link, such as 'poisson'."
        )

    def read(name: str, above: float, wanted: str) -> str:
        field = Field(name, NUMBER, name, TableFormat(model.schema.format.columns))
        value, (low, high) = read_numbers(dialect, field), map(dialect.number, (above, math.inf))
        wrong = dialect.refuse(name, wanted)
        return f"CASE WHEN {value} > {low} AND {value} < {high} THEN {value} ELSE {wrong} END"

    columns = {EXPOSURE: read(exposures[0], 0.0, "positive numbers")} if exposures else {}
    for output, intercept in enumerate(model.forest.intercept.tolist()):
        known = [read(name, -math.inf, "finite numbers") for name in offsets[output : output + 1]]
        columns[score_name(output)] = " + ".join([dialect.number(intercept), *known])
    return columns


def add_outputs(query: Query, plan: Plan, has_exposure: bool) -> Titled:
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
        numbers = [dialect.multiply(number, EXPOSURE) for number in numbers]
    return _name_each("prediction", names, numbers)


def _choose_between_two(
    dialect: Dialect, plan: Plan, scores: list[str], classes: list[str]
) -> Titled:
    labels, cut = plan.outputs.names, dialect.number(plan.cut) if plan.cut else "0"
    chosen = [f"CASE WHEN {one} > {cut} THEN {classes[1]} ELSE {classes[0]} END" for one in scores]
    predictions = _name_each("prediction", labels, chosen)
    if not plan.link.has_probabilities:
        return _name_each("score", labels, scores) + predictions
    odds = [_rescale(dialect, plan, score) for score in scores]
    if not labels:
        labels, odds = list(np.asarray(plan.model.classes)), [f"-{odds[0]}", odds[0]]
    probabilities = [_invert(dialect, plan, one) for one in odds]
    return _name_each("probability", labels, probabilities) + predictions


def _choose_among_many(query: Query, plan: Plan, scores: list[str], classes: list[str]) -> Titled:
    dialect, names = query.dialect, plan.outputs.names
    query.add({"best": in_groups(dialect.greatest, scores)})
    pairs = zip(scores, classes, strict=True)
    tests = " ".join(f"WHEN {score} = best THEN {label}" for score, label in pairs)
    query.add({"chosen": f"CASE {tests} END"})
    if not plan.link.has_probabilities:
        return [*_name_each("score", names, scores), ("prediction", "chosen")]
    if plan.link.is_multinomial:
        shares = [dialect.exp(dialect.subtract(score, "best")) for score in scores]
    else:  # The least double keeps the sum above zero, as in `predict_proba`.
        least = dialect.number(float(np.finfo(np.float64).tiny))
        odds = [_rescale(dialect, plan, score) for score in scores]
        shares = [f"{_invert(dialect, plan, one)} + {least}" for one in odds]
    query.add(dict(zip(scores, shares, strict=True)))
    query.add({"total": in_groups(lambda some: f"({' + '.join(some)})", scores)})
    probabilities = _name_each(
        "probability", names, [dialect.divide(one, "total") for one in scores]
    )
    return [*probabilities, ("prediction", "chosen")]


def _rescale(dialect: Dialect, plan: Plan, score: str) -> str:
    if (plan.link.scale, plan.shift) == (1, 0):
        return score
    scaled = dialect.weighted_sum([plan.link.scale], [score], [math.inf])
    return f"({scaled} + {dialect.number(plan.shift)})"


def _invert(dialect: Dialect, plan: Plan, score: str) -> str:
    def logistic(odds: str) -> str:
        return f"1 / (1 + {dialect.exp(f'-({odds})')})"

    return plan.link.inverse(score, Functions(dialect.exp, logistic))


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
