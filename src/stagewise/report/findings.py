"""An evaluation in plain words."""

import math
from typing import Any

import numpy as np

from stagewise.evaluation.classification import ClassifierEvaluation
from stagewise.evaluation.metrics import OutputsEvaluation, in_sentence
from stagewise.evaluation.printing import percent
from stagewise.evaluation.ranking import RankerEvaluation
from stagewise.evaluation.regression import RegressorEvaluation


def state_findings(result: Any) -> list[str]:
    """Return a few sentences on how good the `result` of an `evaluate` is."""
    if isinstance(result, ClassifierEvaluation):
        return _of_many_classes(result) if result.gains is None else _of_two_classes(result)
    if isinstance(result, RegressorEvaluation):
        return _of_numbers(result)
    if isinstance(result, RankerEvaluation):
        at = result.cutoff
        return [
            f"Its order of each query's first {at} rows earns {percent(result.ndcg[at])} of what "
            f"the best order would (NDCG@{at} {result.ndcg[at]:.3f}{_interval(result, at)}). "
            f"With no skill that is {percent(result.baseline[at])}."
        ]
    if isinstance(result, OutputsEvaluation):
        name = result.leading
        return [
            f"Averaged over its {len(result.by_output):,} outputs, the "
            f"{in_sentence(result.measures[name])} is {_against_no_skill(result, name)}."
        ]
    return [
        f"Of two rows, it names the one whose event comes first {percent(result.concordance)} of "
        f"the time ({_cite(result, 'concordance')}). With no skill that is "
        f"{percent(result.baseline['concordance'])}."
    ]


def _of_two_classes(result: ClassifierEvaluation) -> list[str]:
    label, gains = f"class {result.sought!r}", result.gains
    assert gains is not None
    assert result.mean_actual is not None
    assert result.mean_expected is not None
    share = f"{percent(result.mean_actual)} of the rows have {label}"
    if not math.isnan(result.mean_expected):
        share += f", and the model expected {percent(result.mean_expected)}"
    if math.isnan(result.auc):
        return [
            f"{share}. Rows of both classes are needed to measure how well it tells them apart."
        ]
    flags = f"It predicts {label} for no row."
    if result.flagged:
        found, right = (percent(result.estimates[name]) for name in ("recall", "precision"))
        flags = (
            f"It predicts {label} for {percent(result.flagged)} of the rows. That finds {found} of "
            f"the class, and {right} of those predictions are right."
        )
    return [
        f"{share}.",
        f"It scores a row of {label} above another row {percent(result.auc)} of the time "
        f"({_cite(result, 'auc')}). With no skill that is {percent(result.baseline['auc'])}.",
        f"The {percent(gains['flagged'][0], 0)} of rows that score highest hold "
        f"{percent(gains['captured'][0])} of the class.",
        flags,
    ]


def _of_many_classes(result: ClassifierEvaluation) -> list[str]:
    recalls = result.by_class["recall"]
    worst = int(np.nanargmin(recalls))
    return [
        f"It is right for {percent(result.accuracy)} of the rows "
        f"({_cite(result, 'accuracy')}). With no skill that is "
        f"{percent(result.baseline['accuracy'])}.",
        f"On average it finds {percent(result.mean_recall)} of a class's rows. It does worst on "
        f"{result.classes[worst]!r}, of which it finds {percent(recalls[worst])}.",
    ]


def _of_numbers(result: RegressorEvaluation) -> list[str]:
    if "share_below" in result.measures:
        return [
            f"{percent(result.share_below)} of the targets are at or below their predictions.",
            f"The pinball loss is {_against_no_skill(result, 'loss')}.",
        ]
    lines = [f"Its predictions are off on average by {_against_no_skill(result, 'mae')}."]
    if result.r2 > 0:
        lines.append(
            f"It removes {percent(result.r2)} of the no-skill squared error "
            f"({_cite(result, 'r2')})."
        )
    elif not math.isnan(result.r2):
        lines.append("Its squared error is no less than with no skill.")
    if result.measures[result.leading].endswith("deviance"):
        label = result.measures["loss"]
        lines = [*_compare_bands(result), f"The {label} is {_against_no_skill(result, 'loss')}."]
    if "actual_to_expected" in result.measures:
        lines.append(
            f"The actual total is {percent(result.actual_to_expected)} of what it expected "
            f"({_cite(result, 'actual_to_expected')})."
        )
    return [*lines, "No skill means the best constant for these rows, with any exposure or offset."]


def _compare_bands(result: RegressorEvaluation) -> list[str]:
    if len(sizes := np.array(result.bands["weight"])) < 2:
        return []
    means, shares = result.bands["actual"] / sizes, sizes / sizes.sum()
    size, mean = ("exposure", "rate") if result.has_exposure else ("rows", "mean")
    return [
        f"In the {percent(shares[-1], 0)} of the {size} that it predicts highest, the actual "
        f"{mean} is {spell_briefly(means[-1])}. In the lowest {percent(shares[0], 0)} it is "
        f"{spell_briefly(means[0])}."
    ]


def _against_no_skill(result: Any, name: str) -> str:
    value, baseline = spell_briefly(result.estimates[name]), spell_briefly(result.baseline[name])
    return f"{value}, against {baseline} with no skill"


def _cite(result: Any, name: str) -> str:
    label = in_sentence(result.measures[name])
    return f"{label} {result.estimates[name]:.3f}{_interval(result, name)}"


def _interval(result: Any, name: Any) -> str:
    low, high = result.interval[name]
    return "" if math.isnan(low) else f", 95% interval {low:.3f} to {high:.3f}"


def spell_briefly(value: float) -> str:
    """Write a number to four digits, or in full if it is large."""
    if math.isnan(value):
        return "undefined"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
