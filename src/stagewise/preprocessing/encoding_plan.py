"""Chooses, on a sample in memory, which target statistics stand for each category of many levels.

A statistic sums one of three things over a level's rows:

- the residuals before any tree, which is the usual target encoding;
- those of a pilot model of the other columns, where stronger columns would hide the levels;
- those times a function of another column, where the levels differ in their slope on it.

In a column of text, the first two start from what the cell's words predict of the same residuals.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from stagewise.data.level_effects import LevelSample
from stagewise.data.table import Table
from stagewise.dataset import Dataset, TrainingData
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.preprocessing.pilot import Pilot, append_effects, fit_pilot
from stagewise.preprocessing.slope_search import SlopeSearch
from stagewise.preprocessing.statistics import (
    BEFORE_TREES,
    SIGNIFICANT,
    WHOLE_PILOT,
    Baseline,
    Category,
    EncodingPlan,
    Mean,
    Statistic,
    score_baseline,
)
from stagewise.preprocessing.words import Documents
from stagewise.threads import Threads

_SUGGESTIVE, _CLEAR_WORDS, _CLEAR_MEASURE = 2.0, 3.0, 6.0
"""In standard deviations above chance. That of a measure, over few bins, has a long tail."""
_CLEARER = 1.2
"""How much more significant the pilot's residuals must make a category, to be used."""
_MOST_MEANS, _MOST_PILOT_EFFECTS = 32, 4
_MOST_PILOTS, _STRONG, _SCORES_KEPT = 3, 0.3, 2**22


def plan_statistics(
    sample: TrainingData,
    codes: Sequence[Array],
    categories: Sequence[Category],
    loss: BaseLoss,
    threads: Threads,
) -> EncodingPlan:
    """Choose the statistics of some `categories`, given their `codes` in the `sample`.

    Either all are columns, or all are derived keys, which are spared the search for slopes.
    """
    dataset, are_columns = sample.dataset, categories[0].residuals is None
    pairs = zip(codes, categories, strict=True)
    levels = [LevelSample(found, len(one.counts), dataset.units) for found, one in pairs]
    start = dataset.starting_scores(sample.intercept)
    before = Baseline(BEFORE_TREES, start, dataset, loss)
    known = plain = [before.measure(levels[at], one.residuals) for at, one in enumerate(categories)]
    for _ in range(_MOST_PILOTS):
        effects = _list_effects(known) if are_columns else []
        inputs = append_effects(sample.table.loaded(), effects, codes)
        pilot = fit_pilot(replace(sample, table=inputs), effects, loss, threads)
        after = _read_pilot(pilot, inputs, dataset, loss)
        adjusted = [
            after(at).measure(levels[at], one.residuals) for at, one in enumerate(categories)
        ]
        # A category that was hidden may in turn hide another.
        if not (are_columns and len(categories) > 1 and any(map(_has_emerged, known, adjusted))):
            break
        known = adjusted
    slopes: list[list[Statistic]] = [[] for _ in categories]
    if are_columns:
        search = SlopeSearch(pilot, inputs, codes, categories, dataset.unit_keys)
        slopes = [search.find(at, levels[at], after(at), adjusted[at]) for at in range(len(codes))]
    plan = EncodingPlan(
        pilot, list(map(_choose, categories, plain, adjusted, slopes)), [()] * len(categories)
    )
    for at, category in enumerate(categories):
        if (rows := category.read_text(dataset.source, dataset, codes[at])) is not None:
            baselines = (before, plain[at]), (after(at), adjusted[at])
            plan.statistics[at], plan.measures[at] = _add_words(
                plan.statistics[at], Documents(rows), levels[at], baselines
            )
    return plan


def _add_words(
    statistics: list[Statistic],
    documents: Documents,
    levels: LevelSample,
    baselines: Sequence[tuple[Baseline, list[Mean]]],
) -> tuple[list[Statistic], tuple[str, ...]]:
    """Return a text's `statistics` with the word models that the sample supports, and measures."""
    if not len(documents):
        return statistics, ()
    means = [mean.statistic for _, some in baselines for mean in some]
    terms = [baseline.terms(at) for baseline, some in baselines for at in range(len(some))]
    names = documents.rows.column.measures
    measures = tuple(one for one in names if documents.test_measure(one, terms) > _CLEAR_MEASURE)
    models = documents.fit(terms)
    if max(model.z_score for model in models) < _CLEAR_WORDS:
        return statistics, measures
    kept = {(one.baseline, one.winsorizer.number): one for one in statistics if one.slope is None}
    for at in np.argsort([-model.z_score for model in models], kind="stable")[:_MOST_MEANS]:
        if models[at].z_score > _SUGGESTIVE:
            left = levels.measure(terms[at].beyond(models[at].score(documents.rows)))
            statistic = means[at]._replace(prior=left.prior, words=models[at])
            kept[statistic.baseline, statistic.winsorizer.number] = statistic
    return [*kept.values(), *(one for one in statistics if one.slope is not None)], measures


def _read_pilot(
    pilot: Pilot, inputs: Table, dataset: Dataset, loss: BaseLoss
) -> Callable[[int], Baseline]:
    """Return a function that gives the pilot's baseline for a category."""

    @lru_cache(1 + _SCORES_KEPT // (len(dataset) * loss.n_outputs))
    def read(baseline: int) -> Baseline:
        scores = score_baseline(pilot, baseline, inputs, dataset.offsets)
        return Baseline(baseline, scores, dataset, loss)

    return lambda category: read(category if pilot.reads(category) else WHOLE_PILOT)


def _strongest(means: list[Mean], most: int) -> list[Mean]:
    return sorted(means, key=lambda mean: -mean.z_score)[:most]


def _list_effects(candidates: list[list[Mean]]) -> list[tuple[int, Array]]:
    """Return the effects that a pilot is given: those of the levels that are mostly signal."""
    return [
        (category, mean.levels.effects * mean.levels.is_reliable)
        for category, means in enumerate(candidates)
        for mean in _strongest(means, _MOST_PILOT_EFFECTS)
        if mean.z_score > SIGNIFICANT and mean.levels.is_reliable.any()
    ]


def _has_emerged(before: list[Mean], after: list[Mean]) -> bool:
    return any(
        new.z_score > SIGNIFICANT and new.levels.explained > max(_STRONG, 2 * old.levels.explained)
        for old, new in zip(before, after, strict=True)
    )


def _choose(
    category: Category, plain: list[Mean], adjusted: list[Mean], slopes: list[Statistic]
) -> list[Statistic]:
    """Return a category's statistics: the means that the sample supports, and its slopes."""
    pairs = list(zip(plain, adjusted, strict=True))
    clearer = [
        new if new.z_score > _CLEARER * max(old.z_score, _SUGGESTIVE) else old for old, new in pairs
    ]
    if category.residuals is not None:
        return [mean.statistic for mean in clearer]
    [best] = _strongest(clearer, 1)
    if category.may_be_id and best.z_score <= SIGNIFICANT and not slopes:
        return []
    means = [mean for mean in clearer if mean is best or mean.z_score > _SUGGESTIVE]
    means += [
        old
        for old, new in zip(plain, clearer, strict=True)
        if old is not new and old.z_score > SIGNIFICANT
    ]
    return [mean.statistic for mean in _strongest(means, _MOST_MEANS)] + slopes
