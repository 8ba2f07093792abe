"""Scouts one fold, to decide the styles, their settings and each fold's derived inputs."""

import sys
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from stagewise.auto.budget import count_room, is_cramped, plan_effort
from stagewise.auto.features import Choice
from stagewise.auto.fold_data import EncodedFold, FoldBuilder, FoldData, Judging
from stagewise.auto.pilot import Findings, Scout
from stagewise.auto.presets import Style, is_tiny
from stagewise.clock import Deadline
from stagewise.dataset import Dataset
from stagewise.params.settings import Settings
from stagewise.threads import Threads
from stagewise.validation.folds import Fold

_SCOUTING_SHARE, _RACING_SHARE = 0.2, 0.8


@dataclass(frozen=True)
class Brief:
    """What the user decided."""

    settings: Settings
    given: Set[str]
    """The parameters that were not left automatic."""
    patience: int | str | None
    judges: Sequence[Judging]
    """For each member of a style, its fold or the validation set."""
    refits: bool
    """Whether the folds only choose, and the model is then fitted afresh on all the rows."""
    derives_inputs: bool
    deadline: Deadline

    @property
    def has_folds(self) -> bool:
        return not isinstance(self.judges[0], Dataset)


@dataclass(frozen=True)
class RacePlan:
    """The styles to race, and what the fold that was scouted leaves for the others."""

    styles: list[tuple[Style, Settings]]
    n_rounds: int
    """The most that all the styles may take together."""
    deadline: Deadline
    is_rushed: bool
    """Whether a time limit has cost the plan anything."""
    folds: FoldBuilder
    scouted: tuple[int, EncodedFold]
    """That fold's number, and its rows."""
    findings: Findings
    choice: Choice
    """Its derived inputs."""
    scout: Scout | None
    """What chooses those of the other folds, unless they take the same."""

    def prepare_fold(self, number: int, threads: Threads) -> FoldData:
        """Return one judge's rows, with their derived inputs."""
        if number == self.scouted[0]:
            return self.folds.derive(self.scouted[1], self.choice, threads)
        fold, choice = self.folds.encode(number, threads), self.choice
        if self.scout is not None:
            scout = replace(self.scout, threads=threads, deadline=self.deadline)
            findings = scout.repeat(fold.sample, self.findings)
            choice = scout.choose(fold.sample, self.folds.sample, findings)
        return self.folds.derive(fold, choice, threads)


def plan_race(folds: FoldBuilder, brief: Brief, threads: Threads) -> RacePlan:
    """Scout the largest fold, and plan from what it shows."""
    settings, n_rows = brief.settings, len(folds.dataset)
    sizes = [len(judge.train) if isinstance(judge, Fold) else n_rows for judge in brief.judges]
    largest, scouting = sizes.index(max(sizes)), brief.deadline.share(_SCOUTING_SHARE)
    fold = folds.encode(largest, threads)
    assert fold.test is not None
    shape = n_rows, fold.rows.schema.n_inputs
    is_lean = not folds.dataset.is_in_memory and is_cramped(shape)
    room = count_room(shape[1]) if is_lean else sys.maxsize
    scout = Scout(folds.loss, settings, brief.given, threads, scouting, room)
    findings = scout.explore(fold.sample, fold.test, sizes[largest])
    is_late = scouting.has_passed
    derives = brief.derives_inputs and not is_late and not is_tiny(n_rows)
    choice = scout.choose(fold.sample, folds.sample, findings) if derives else Choice()
    deadline = brief.deadline.share(_RACING_SHARE / (1 + 0.5 * brief.refits))
    effort = plan_effort(
        shape,
        folds.loss,
        len(brief.judges),
        findings.distance,
        settings.learning_rate if "learning_rate" in brief.given else None,
        max(1.0, deadline.seconds_left / findings.seconds_per_tree),
    )
    styles = [
        (style, style.settle(settings, brief.given, n_rows, effort.rate, findings.noise))
        for style in effort.styles[: 1 if is_lean else None]  # Each bins the rows for itself.
    ]
    # Inputs that one fold chose would flatter the folds that hold its rows out.
    chooses_apart = derives and brief.has_folds and not effort.is_rushed
    return RacePlan(
        styles=styles,
        n_rounds=effort.rounds,
        deadline=deadline,
        is_rushed=is_late or effort.is_rushed,
        folds=folds,
        scouted=(largest, fold),
        findings=findings,
        choice=choice,
        scout=scout if chooses_apart else None,
    )
