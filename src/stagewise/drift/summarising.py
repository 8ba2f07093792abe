"""Summarises a sample of the training rows, which is the same wherever they are held.

No value is kept that fewer than five rows share: edges and limits are otherwise round numbers near
a quantile, and both leave out the four most extreme rows on each side.
"""

from dataclasses import replace

import numpy as np

from stagewise.context import FitContext
from stagewise.data.columns import DateColumn, IgnoredColumn
from stagewise.data.schema import Schema
from stagewise.data.source import Source
from stagewise.data.values import Level
from stagewise.dataset import Dataset, sample_rows
from stagewise.drift.counting import count_levels, count_numbers, has_levels, sort_columns
from stagewise.jit import Array
from stagewise.model.fitted import FittedModel
from stagewise.model.training_summary import MOST_EDGES, N_COUNTS, Histograms, TrainingSummary
from stagewise.version import __version__

_MOST_ROWS, _FEWEST_ROWS, _MOST_CELLS, _MOST_COLUMNS = 10_000, 3_000, 2**18, 1_000
_ROWS_PER_SAMPLED = 10
"""Between those bounds, the sample grows with the table, so it stays a small part of the fit."""
_FEWEST_SHARING, _ENOUGH_TO_REPLACE = 5, 500
_LIMIT_STEPS, _DATE_STEPS = 3, 30
"""The fewest rounding steps from the median to a limit. A date's limits are shown as a period."""
_DECILES, _QUANTILE_MARGIN = np.arange(1, 10) / 10, 0.005
_POWERS = np.array([float(f"1e{power}") for power in range(-300, 301)])
"""Read from text, since the last bits of a logarithm or a power depend on the processor."""


def draw_sample(dataset: Dataset, schema: Schema, n_outputs: int) -> Dataset:
    """Return the rows to summarise, in memory.

    They are drawn before training, so that a cluster that fails afterwards cannot cost the model.
    """
    size = _MOST_CELLS // (schema.n_columns - len(schema.columns_of(IgnoredColumn)) + n_outputs)
    size = max(min(size, len(dataset) // _ROWS_PER_SAMPLED, _MOST_ROWS), _FEWEST_ROWS)
    return dataset.load_sample(None, size)


def add_summary(model: FittedModel, context: FitContext, n_jobs: int | None) -> FittedModel:
    """Return a `model` with a summary of the rows that it was fitted to."""
    dataset, schema, positions = context.dataset, model.schema, _choose_columns(model)
    source = _read_sample(context.summary_rows).read_once()
    raw_scores = np.sort(model.score(source, None, model.best_round, n_jobs))
    ordered = np.vstack([sort_columns(schema, source, positions), raw_scores])
    steps = np.full((len(ordered), 1), _LIMIT_STEPS)
    steps[np.flatnonzero(np.isin(positions, list(schema.columns_of(DateColumn))))] = _DATE_STEPS
    both = _make_histograms(ordered, steps)
    histograms, scores = both.take(slice(len(positions))), both.take(slice(len(positions), None))
    categories = (at for at in positions.tolist() if has_levels(schema, at))
    levels = {at: _find_common_levels(schema, source, at) for at in categories}
    count_levels(schema, source, positions, levels, histograms.counts)
    held_out = _count_out_of_fold(model, dataset, scores, source.n_rows)
    summary = TrainingSummary(
        len(dataset), positions, levels, histograms, model.best_round, scores, held_out, __version__
    )
    return model.changed(training=summary)


def update_summary(model: FittedModel, context: FitContext, n_jobs: int | None) -> FittedModel:
    """Return an updated `model` with the histograms of the new rows, if those are enough.

    Its ranges and its count of rows take in both the old rows and the new.
    """
    if (old := model.training) is None:
        return model
    dataset, new = context.dataset, add_summary(model, context, n_jobs).training
    assert new is not None
    is_enough = len(dataset) >= min(_ENOUGH_TO_REPLACE, old.n_rows)
    kept, other = (new, old) if is_enough else (old, new)
    _, here, there = np.intersect1d(kept.positions, other.positions, return_indices=True)
    limits = kept.histograms.limits.copy()
    ends = np.stack([limits[here], other.histograms.limits[there]])
    ends[np.isinf(ends).all(axis=2)] = np.nan  # Too few values gave no range.
    joined = np.column_stack([np.fmin(*ends[..., 0]), np.fmax(*ends[..., 1])])
    limits[here] = np.where(np.isnan(joined), limits[here], joined)
    histograms = replace(kept.histograms, limits=limits)
    summary = replace(
        kept, n_rows=old.n_rows + len(dataset), histograms=histograms, version=new.version
    )
    return model.changed(training=summary)


def _read_sample(sample: Dataset) -> Source:
    source, rows = sample.source, sample.rows
    if rows is None:
        return source
    if not source.is_matrix:
        source = source.with_reader(source.read)  # The fit has read these columns already.
    return source.take(rows)


def _choose_columns(model: FittedModel) -> Array:
    """Return the columns that the model reads, or of very many those that gain most."""
    is_read = np.ones(model.schema.n_columns, bool)
    is_read[list(model.schema.columns_of(IgnoredColumn))] = False
    if np.count_nonzero(is_read) <= _MOST_COLUMNS:
        return np.flatnonzero(is_read)
    gains = model.column_gains(model.best_round)
    used = np.flatnonzero(is_read & (gains > 0))
    return np.sort(used[np.argsort(-gains[used], kind="stable")[:_MOST_COLUMNS]])


def _find_common_levels(schema: Schema, source: Source, position: int) -> tuple[Level, ...]:
    column = schema.column(position)
    entries = schema.reader(source)(position).astype(np.intp)
    sizes = np.bincount(entries, minlength=len(column.levels))[: len(column.levels)]
    shared = np.flatnonzero(sizes >= _FEWEST_SHARING)
    common = shared[np.argsort(-sizes[shared], kind="stable")[:MOST_EDGES]]
    return tuple(column.levels[at] for at in np.sort(common))


def _count_out_of_fold(
    model: FittedModel, dataset: Dataset, bands: Histograms, size: int
) -> Array | None:
    if (kept := model.out_of_fold) is None or not len(kept.rows):
        return None
    drawn = sample_rows(len(kept.rows), size, 0)
    scores = kept.scores[:, drawn]
    if dataset.offsets is not None:
        if not dataset.has_labels_here:
            return None
        scores = scores - dataset.offsets[:, dataset.find(kept.rows[drawn])]
    return count_numbers(np.sort(scores), bands)


def _make_histograms(ordered: Array, steps: Array) -> Histograms:
    """Choose bands for each row of an `ordered` matrix, and count its values in them."""
    n_present = np.array([row.searchsorted(np.nan) for row in ordered], np.intp).reshape(-1, 1)
    with np.errstate(invalid="ignore", over="ignore"):
        edges = _choose_edges(ordered, n_present)
        limits = _choose_limits(ordered, n_present, steps)
    are_few = n_present[:, 0] < 3 * _FEWEST_SHARING
    edges[are_few], limits[are_few] = np.nan, (-np.inf, np.inf)
    bands = Histograms(edges, limits, np.empty((0, N_COUNTS), np.int64))
    return replace(bands, counts=count_numbers(ordered, bands))


def _choose_edges(ordered: Array, n_present: Array) -> Array:
    """Return a round number near each decile, or twice a value that many rows share there."""
    margin = np.maximum(_FEWEST_SHARING // 2, (_QUANTILE_MARGIN * n_present).astype(np.intp))
    inset = margin + _FEWEST_SHARING - 1  # An edge next to an outlier would give it away.
    middles = np.clip((_DECILES * n_present).astype(np.intp), inset, n_present - 1 - inset)
    lows, highs = _pick(ordered, middles - margin), _pick(ordered, middles + margin)
    between = _round_down(highs, highs - lows)
    shared = np.where(lows == highs, lows, np.nan)
    edges = np.hstack([_distinct(np.where(lows == highs, lows, between)), _distinct(shared)])
    padding = np.full((len(edges), MOST_EDGES - edges.shape[1]), np.nan)
    return np.sort(np.hstack([edges, padding])) + 0.0  # Which makes -0 into 0.


def _choose_limits(ordered: Array, n_present: Array, steps: Array) -> Array:
    """Return the fifth lowest and highest values, rounded outwards unless five rows share them."""
    signs, last, inset = np.array([1, -1]), n_present - 1, _FEWEST_SHARING - 1
    ends = last * np.array([0, 1])
    extremes, inner = _pick(ordered, ends), _pick(ordered, ends + signs * inset)
    # Where most values are alike, their own size gives the precision.
    reach = np.abs(inner - _pick(ordered, last // 2))
    rounded = signs * _round_down(signs * inner, np.where(reach > 0, reach, np.abs(inner)) / steps)
    limits = np.where(extremes == inner, inner, rounded) + 0.0
    return np.where(np.isfinite(limits), limits, -signs * np.inf)


def _pick(ordered: Array, places: Array) -> Array:
    return np.take_along_axis(ordered, places.clip(0, ordered.shape[1] - 1), axis=1)


def _round_down(values: Array, precision: Array) -> Array:
    """Round to a multiple of the largest power of ten within `precision`."""
    places = (np.searchsorted(_POWERS, precision, "right") - 1).clip(0)
    step, inverse = _POWERS[places], _POWERS[::-1][places]
    # Only whole powers of ten are exact.
    return np.where(step < 1, np.floor(values * inverse) / inverse, np.floor(values / step) * step)


def _distinct(edges: Array) -> Array:
    """Replace by NaN those of each row's `edges` that are infinite or repeated."""
    edges = np.sort(np.where(np.isfinite(edges), edges, np.nan))
    return np.where(np.diff(edges, prepend=np.nan) == 0, np.nan, edges)
