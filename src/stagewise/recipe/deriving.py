"""Chooses the derived inputs that the members may use."""

from dataclasses import dataclass

import numpy as np

from stagewise.recipe.candidates import Candidates
from stagewise.recipe.scouting import Findings, Scout
from stagewise.recipe.styles import Style
from stagewise.recipe.trials import Inputs, Trial
from stagewise.training.constraints import Constraints

_MOST_OBLIQUE = 12


@dataclass(frozen=True)
class Palette:
    """All the inputs, and which of them only some styles may use."""

    inputs: Inputs
    oblique: range = range(0)
    linear: range = range(0)

    def barred(self, style: Style) -> set[int]:
        """Return the inputs that a style goes without."""
        return {*([] if style.oblique else self.oblique), *([] if style.linear else self.linear)}


def derive_inputs(
    inputs: Inputs, trial: Trial, scout: Scout, findings: Findings, room: int
) -> Palette:
    """Add the candidates that promise most, going by what a scout found on one trial.

    Lookups and oblique inputs together number no more than `room`.
    """
    gains = inputs.schema.credit_columns(findings.gains)
    candidates = Candidates(inputs, gains, Constraints(inputs.schema, scout.settings).admits)
    # Stumps are asked for to get a model without interactions.
    combines = scout.settings.max_depth != 1 and scout.settings.max_leaf_nodes != 2
    lookups = candidates.lookups(trial.data.examples.source_rows, findings.evidence, combines, room)
    most = min(_MOST_OBLIQUE, room - sum(lookup.n_inputs for lookup, _ in lookups))
    oblique, linear = (candidates.oblique(), candidates.linear()) if combines else ([], [])
    if len(oblique) > most:
        gains = scout.rank(inputs, trial, findings.early_scores, oblique)
        best = np.argsort(-gains, kind="stable")[:most]
        oblique = [oblique[place] for place in sorted(best)]
    extended = inputs.extended([*lookups, *((one, None) for one in oblique), *linear])
    end = extended.table.n_columns
    middle = end - len(linear)
    return Palette(extended, range(middle - len(oblique), middle), range(middle, end))
