"""Fits the default model, and lets it forecast if its table has a time column that matters."""

from dataclasses import replace
from typing import Any

import numpy as np

from stagewise.auto.fit import (
    Trainer,
    choose_folds,
    choosing_loss,
    clip_targets,
    fit_auto,
    needs_refit,
)
from stagewise.auto.fold_data import SAMPLE_ROWS, FoldBuilder
from stagewise.context import FitContext
from stagewise.data.calendar import ALL_PARTS
from stagewise.data.columns import DateColumn
from stagewise.data.schema import Schema
from stagewise.dataset import Dataset
from stagewise.folds import split_by_time
from stagewise.forecast.errors import add_future
from stagewise.forecast.planning import DatedSample, ForecastPlan, plan_forecast
from stagewise.forecast.relevance import find_time_inputs, time_matters
from stagewise.forecast.search import Freedom
from stagewise.forecast.stages import TrendTrainer, TwoStageTrainer
from stagewise.forecast.time_column import list_candidates, measure_timeline, read_times
from stagewise.model.fitted import FittedModel
from stagewise.threads import Threads

_WINDOWS = (0.6, 0.85), (0.78, 1.0), (0.92, 1.0)
"""What each forward fold holds out, as shares of the rows in time order."""
_FEWEST_ROWS, _PLANNING_SHARE = 40, 0.3


def fit_default(context: FitContext, threads: Threads) -> FittedModel:
    """Fit the default model. With a time column, forward validation first plans how."""
    context, notes = clip_targets(context)
    deadline, folds = context.deadline.share(_PLANNING_SHARE), choose_folds(context)
    if (sample := _find_time(context, folds.dataset)) is None:
        return fit_auto(Trainer(context, folds, threads), lambda model: model.noted(notes))
    schema = _with_all_parts(context.schema, sample.timeline.column)
    freedom = _find_freedom(context, folds, sample.timeline.column)
    planned = plan_forecast(
        replace(context, schema=schema, deadline=deadline), folds.loss, sample, freedom, threads
    )
    plan = planned.plan
    if plan.trend is None:  # The usual model has no use for more calendar parts.
        plan = replace(plan, schema=context.schema)
    context, folds = replace(context, schema=plan.schema), replace(folds, schema=plan.schema)
    has_stages = freedom.has_stages and plan.trend is not None
    trainer = (TwoStageTrainer if has_stages else TrendTrainer)(context, folds, threads, plan)
    notes |= {"forecast": _describe(plan)} | ({"cut_short": True} if planned.is_cut_short else {})
    timeline, errors = sample.timeline, planned.errors
    return fit_auto(
        trainer, lambda model: add_future(model.noted(notes), context, timeline, errors, threads)
    )


def _find_time(context: FitContext, dataset: Dataset) -> DatedSample | None:
    """Return a sample by the time column, if the user named one or one of the dates matters."""
    schema, named = context.schema, context.time_column
    has_column = named is not None or (context.finds_time and schema.columns_of(DateColumn))
    if not (context.forecasts and has_column) or len(dataset) < _FEWEST_ROWS:
        return None
    positions, loss = dataset.sample(context.target.loss, SAMPLE_ROWS), choosing_loss(context)
    rows = dataset.load(positions)
    columns = [named] if named is not None else _list_dates(schema, rows)
    for column in columns:
        timeline = measure_timeline(schema, column, dataset, rows)
        times = timeline.read(schema, rows)
        dated = np.flatnonzero((times >= -1) & (times <= 0))
        sample, times = rows.take(dated), times[dated]
        tried = replace(context, schema=_with_all_parts(schema, column))
        inputs = find_time_inputs(tried.schema, column, sample, times)
        folds = split_by_time(times, sample.units, _WINDOWS)
        if folds and (named is not None or time_matters(tried, loss, sample, times, inputs)):
            return DatedSample(
                timeline, positions[dated], sample, times, inputs, folds, len(dated) < len(rows)
            )
    return None


def _list_dates(schema: Schema, rows: Dataset) -> list[int]:
    positions = {schema.name(at): at for at in schema.columns_of(DateColumn)}
    dates = {name: read_times(schema, at, rows) for name, at in positions.items()}
    return [positions[name] for name in list_candidates(dates)]


def _with_all_parts(schema: Schema, position: int) -> Schema:
    if not isinstance(column := schema.column(position), DateColumn):
        return schema
    return replace(
        schema, special={**schema.special, position: replace(column, calendar=ALL_PARTS)}
    )


def _find_freedom(context: FitContext, folds: FoldBuilder, column: int) -> Freedom:
    """Return what the user's constraints and folds leave to a recipe."""
    settings = context.settings
    directions = settings.monotonic_cst or [0] * (column + 1)
    has_stumps = settings.max_depth == 1 or settings.max_leaf_nodes == 2
    interacts = not (has_stumps or settings.interaction_cst is not None or directions[column])
    # A trend that was fitted to all the rows would flatter folds in time order.
    is_random = not (context.has_custom_folds or needs_refit(context, folds))
    return Freedom(not directions[column], interacts, interacts and is_random)


def _describe(plan: ForecastPlan) -> dict[str, Any]:
    """Return what `params_` says of a plan."""
    recipe, schema = plan.recipe, plan.schema
    hidden = recipe.restrict(schema).hidden_inputs()
    names = schema.input_names()
    trend = "multiplicative" if recipe.is_multiplicative else "additive"
    series = [] if recipe.series is None else recipe.series.columns.tolist()
    return {
        "trend": trend if recipe.has_trend else None,
        "series": [str(schema.labels[at]) for at in series],
        "half_life": None if recipe.half_life == np.inf else recipe.half_life,
        "dropped_inputs": [names[at] for at in sorted(hidden)],
    }
