"""Random intercepts for groups, as in mixed-effects boosting (Sigrist, 2022).

Trees can single out a group by the columns that describe it, and learn its own level by heart. That
is of no use for a new group. So each training row gets its group's level as an offset, and the
trees learn only the rest. Held-out rows get none, just as new rows will not.
"""

import numpy as np

from stagewise.data.level_effects import LevelSample
from stagewise.dataset import TrainingData
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.model.forest import Forest
from stagewise.model.predict.predictor import Predictor
from stagewise.preprocessing.statistics import SIGNIFICANT, find_terms

_PILOT_ROUNDS = 2
"""Enough for what many groups have in common, and too few to learn each."""
_FEWEST_GROUPS, _LEAST_MIXED_SHARE = 30, 0.1


def estimate_group_effects(fold: TrainingData, loss: BaseLoss, pilot: Forest) -> Array | None:
    """Return each row's offset, of shape `(n_outputs, n_rows)`, or None if groups do not differ.

    An effect is the shrunken mean of what the first rounds of the fold's `pilot` leave of a group.
    """
    dataset, targets = fold.dataset, fold.dataset.targets
    _, firsts, groups = np.unique(dataset.unit_keys, return_index=True, return_inverse=True)
    within, by_chance = targets[firsts[groups]], np.random.default_rng(0).permutation(targets)
    # Where a group has one target, its effect would be all that there is to learn.
    is_mixed = np.mean(targets != within) > _LEAST_MIXED_SHARE * np.mean(targets != by_chance)
    if len(firsts) < _FEWEST_GROUPS or not is_mixed:
        return None
    n_rounds = min(_PILOT_ROUNDS, pilot.n_rounds)
    scores = Predictor(pilot).scores(fold.table.loaded(), dataset.offsets, n_rounds, 1)
    levels = LevelSample(groups, len(firsts), None)
    found = [levels.measure(terms) for terms in find_terms(loss, dataset, scores)]
    effects = np.array([one.effects[groups] * (one.z_score > SIGNIFICANT) for one in found])
    return effects if effects.any() else None
