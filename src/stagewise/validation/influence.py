"""Each column's influence, as its permutation importance (Breiman, 2001) on held-out rows.

A column is shuffled among a fold's held-out rows, everything derived from it is worked out again,
and the rise in the loss is noted. Noise raises the loss as often as it lowers it, however much
gain it earned in training.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from stagewise.data.schema import Schema
from stagewise.dataset import Dataset, HeldOut
from stagewise.jit import Array
from stagewise.jit.hashing import derive_key, random_fractions
from stagewise.losses import BaseLoss
from stagewise.losses.base import RowLoss
from stagewise.model.forest import Forest, starting_scores
from stagewise.model.hybrids import HybridScorer
from stagewise.model.predict.predictor import Predictor
from stagewise.threads import Threads, blocks

_STANDARD_ERRORS, _STANDARD_ERRORS_OF_BEST, _BATCHES = 2.0, 3.5, 20
_FEWEST_ROWS, _CELLS, _SHARE_OF_ROWS, _MOST_ROWS = 500, 32_000, 0.1, 30_000
_FEWEST_ROWS_A_FOLD = 100
_FEWEST_ROWS_TO_TRIM, _WILD_SHARE = 20, 0.8


def held_out_influence(
    folds: Sequence[tuple[Schema, Forest, HeldOut]],
    predictors: Sequence[Predictor],
    loss: BaseLoss,
    n_rounds: int,
    threads: Threads,
) -> Array:
    """Return how much shuffling each column raises the held-out loss, in the shape `(columns,)`.

    `predictors` are those of the forests of `folds`, and each uses at most `n_rounds`. A rise that
    chance could explain counts as zero.
    """
    n_rows = sum(len(held_out.dataset) for _, _, held_out in folds)
    # Each row is scored once for each column, so a sample keeps this a small part of the fit.
    wanted = _FEWEST_ROWS + _CELLS / folds[0][0].n_columns + _SHARE_OF_ROWS * n_rows
    share, n_batches = min(wanted, _MOST_ROWS) / n_rows, math.ceil(_BATCHES / len(folds))

    def measure(number: int, worker: int) -> Array:
        schema, forest, held_out = folds[number]
        scorer = HybridScorer(schema, forest, predictors[number])
        return _measure_fold(scorer, _sample(held_out, loss, share), loss, n_rounds, n_batches)

    measured = np.array(threads.map(measure, range(len(folds))))
    weights = np.array([held_out.dataset.total_weight for _, _, held_out in folds])
    rises, errors = np.transpose(measured, (1, 2, 0)) * (weights / weights.sum())
    return _shrink(rises.sum(axis=1), np.hypot.reduce(errors, axis=1))


def _shrink(rises: Array, errors: Array) -> Array:
    """Shrink `rises` by the non-negative garrote, given their standard `errors`."""
    influence, chance = np.zeros(len(rises)), _STANDARD_ERRORS * errors
    # Influence is shown in percent, so the luckiest column of a useless model would get it all.
    if (rises > _STANDARD_ERRORS_OF_BEST * errors).any():
        clear = rises > chance
        influence[clear] = rises[clear] * (1 - (chance[clear] / rises[clear]) ** 2)
    return influence


def _sample(held_out: HeldOut, loss: BaseLoss, share: float) -> HeldOut:
    dataset, table = held_out
    chosen = dataset.sample(loss, max(math.ceil(share * len(dataset)), _FEWEST_ROWS_A_FOLD))
    return HeldOut(dataset.take(chosen), table.loaded().select(chosen))


def _measure_fold(
    scorer: HybridScorer, held_out: HeldOut, loss: BaseLoss, n_rounds: int, n_batches: int
) -> Array:
    """Return each column's rise in the mean loss and its standard error, as `(2, columns)`."""
    (dataset, table), schema, forest = held_out, scorer.schema, scorer.forest
    source = dataset.source  # It is read only for the columns of combined inputs.
    source = source.take(dataset.source_rows) if scorer.combined else source
    rows = scorer.encode(table.loaded(), source)
    shuffled = rows.take(_derange(len(dataset))[np.newaxis])
    all_trees = np.arange(forest.count_trees(min(n_rounds, forest.n_rounds)))
    scores = starting_scores(forest.intercept, len(dataset), dataset.offsets)
    scores += scorer.score_rows(all_trees, rows)
    find_terms = split_loss(dataset, loss, scores, n_batches)

    before, found = find_terms(scores), np.zeros((2, schema.n_columns))
    used = scorer.columns_of(scorer.features_in(all_trees))
    for block in blocks(len(used), max(1, scorer.block_size // len(dataset))):
        # Only the trees that depend on these columns are scored: as they are, and for each shuffle.
        columns = used[block]
        trees = scorer.trees_of(scorer.features_of(columns))
        known = np.arange(schema.n_columns)[:, np.newaxis] != np.append(-1, columns)
        sums = scorer.score(trees[trees < len(all_trees)], rows, shuffled, known)
        for place, column in enumerate(columns, 1):
            with np.errstate(all="ignore"):
                rises = find_terms(scores + (sums[:, place] - sums[:, 0])) - before
            rises = rises[np.isfinite(rises)]
            # The terms of a useless column are symmetric about zero, so the negative ones give its
            # error. The positive ones would penalise a column that matters greatly in a few rows.
            error = math.sqrt(2) * np.hypot.reduce(rises[rises < 0], initial=0)
            found[:, column] = rises.sum(), error
    return found


def split_loss(
    dataset: Dataset, loss: BaseLoss, scores: Array, n_batches: int
) -> Callable[[Array], Array]:
    """Return a function from raw scores to independent terms that add up to the mean loss.

    A term is one row's, or one of `n_batches` batches' if rows have no loss by themselves.
    """
    targets, weights = dataset.targets, dataset.weights.values
    shares = np.ones(len(dataset)) if weights is None else weights
    shares = shares / shares.sum()
    if isinstance(loss, RowLoss):
        # One wild target or weight would decide every column's figure.
        sizes = np.abs(loss.evaluate(targets, scores)[0] * shares)
        if len(sizes) >= _FEWEST_ROWS_TO_TRIM:
            shares[sizes > _WILD_SHARE * sizes.sum()] = 0
        return lambda scores: loss.evaluate(targets, scores)[0] * shares
    units = loss.groups(targets)
    numbers = np.arange(len(dataset)) if units is None else np.unique(units, False, True)[1]
    batches = [
        np.flatnonzero(numbers % n_batches == batch)
        for batch in range(min(n_batches, int(numbers.max()) + 1))
    ]
    bound = [
        (loss.bind(targets[rows], None if weights is None else weights[rows]), rows)
        for rows in batches
    ]
    totals, alone = np.array([shares[rows].sum() for rows in batches]), Threads(1)
    return lambda scores: (
        totals * [one.mean_loss(scores.take(rows, 1), alone) for one, rows in bound]
    )


def _derange(n_rows: int) -> Array:
    """Return a fixed random permutation that leaves no row in its place, unless it is alone."""
    order = np.argsort(random_fractions(derive_key("influence"), n_rows), kind="stable")
    partners = np.empty(n_rows, np.intp)
    partners[order] = np.roll(order, 1)
    return partners
