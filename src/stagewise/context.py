"""One call of `fit` once its arguments are checked: what it predicts, from what, and how."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stagewise.callbacks import Callback
from stagewise.clock import Deadline
from stagewise.data.frames import as_frame
from stagewise.data.schema import Schema
from stagewise.data.schema_inference import ColumnRoles
from stagewise.data.source import is_frame, listed
from stagewise.data.targets import as_exposures, as_offsets
from stagewise.dataset import Dataset
from stagewise.folds import Fold
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.losses.choosing import losses_for
from stagewise.losses.custom import Loss
from stagewise.losses.elementary import portable_log
from stagewise.model.fitted import NAMED_COLUMNS, SCORING, FittedModel, OutOfFold
from stagewise.model.forest import Forest
from stagewise.params.declaration import Kind
from stagewise.params.settings import Settings
from stagewise.scoring.rounds import ScoredRows, Scoring
from stagewise.threads import Threads

CUSTOM_LOSS = Kind("an instance of a stagewise.Loss", lambda value: isinstance(value, Loss))


@dataclass(frozen=True)
class Target:
    """The form of `y`, and the loss that is fitted to it."""

    loss: BaseLoss
    loss_name: str
    classes: Array | None
    n_targets: int
    """The columns of the targets, or 0 where they are a vector."""
    names: tuple[str, ...]
    """Those of `y` or of its columns, if it had any."""

    @property
    def is_numeric(self) -> bool:
        """Whether `y` holds amounts under a built-in loss, so that its sum and range matter."""
        return self.classes is None and self.loss_name in losses_for("regression")

    def settings(self) -> dict[str, Any]:
        """Return the loss's name and parameters."""
        return {"loss": self.loss_name, **self.loss.options()}

    def require_form(self, values: Array, y: Any) -> None:
        """Refuse the values of a `y` that has other columns than the training rows had."""
        if (count := count_targets(values)) != self.n_targets:
            raise ValueError(
                f"y has {count or 1:,} columns, but had {self.n_targets or 1:,} in training."
            )
        if (names := name_targets(y)) != self.names and names and set(names) == set(self.names):
            raise ValueError(
                f"Put the columns of y in their order in training: {listed(self.names)}."
            )

    def read_offsets(self, offset: Any, exposure: Any, n_rows: int) -> Array | None:
        """Return the known part of each raw score, if any, in the shape `(outputs, rows)`."""
        # The same offset for every class would cancel out.
        may_share = self.classes is None or self.n_targets > 0
        offsets = as_offsets(offset, n_rows, self.loss.n_outputs, may_share)
        if exposure is None:
            return offsets
        if not self.loss.link.is_log_mean:
            raise ValueError(
                f"exposure multiplies a mean, so it needs a loss with a log link, such as "
                f"'poisson', not {self.loss_name!r}. Use offset or sample_weight instead."
            )
        logs = np.tile(portable_log(as_exposures(exposure, n_rows)), (self.loss.n_outputs, 1))
        return logs if offsets is None else offsets + logs


def count_targets(values: Array) -> int:
    """Return the columns of some targets, or 0 if they are a vector."""
    return values.shape[1] if values.ndim == 2 else 0


def name_targets(y: Any) -> tuple[str, ...]:
    """Return the name of a series or the names of a frame's columns, if they are text."""
    if isinstance(y, dict) or is_frame(y):
        names = tuple(y if isinstance(y, dict) else as_frame(y).columns)
    else:
        names = (getattr(y, "name", None),)
    return names if all(isinstance(name, str) and name for name in names) else ()


@dataclass(frozen=True)
class FitContext:
    """All that the user decided in one call of `fit`."""

    dataset: Dataset
    target: Target
    has_offset: bool
    has_exposure: bool
    has_groups: bool
    schema: Schema
    """What schema inference found, which owes nothing to the targets."""
    roles: ColumnRoles
    is_auto: bool
    """Whether to make the default model, rather than a single one."""
    effort: str
    derives_inputs: bool
    settings: Settings
    given: Set[str]
    """The parameters that were not left automatic."""
    time_column: int | None
    """The position of the one that the user named."""
    finds_time: bool
    """Whether the default model may look for one."""
    forecasts: bool
    """Whether the task lets it forecast by one, and size later rows' intervals or sets."""
    folds: list[Fold]
    """Those that `cv` asks for."""
    has_forward_folds: bool
    has_custom_folds: bool
    """Whether `cv` is a splitter or a list."""
    validation: Dataset | None
    unweighed: tuple[Dataset, Dataset | None]
    """The training and validation sets, with the user's weights but no class weights."""
    summary_rows: Dataset
    """A sample of the training rows, from which the summary for `drift` is made."""
    patience: int | str | None
    deadline: Deadline
    earlier: FittedModel | None
    """The model that a warm start continues."""
    callbacks: Sequence[Callback]
    verbose: Any
    as_estimator: Callable[[FittedModel, "FitContext", Threads], Any]
    """Makes a fitted copy of the estimator, for a callback."""
    scoring: Scoring | None = None
    named_columns: Mapping[str, str | list[str]] = field(default_factory=dict)
    """Those that hold weights, offsets, exposures or groups, by the argument's name."""

    @property
    def is_timed(self) -> bool:
        return self.deadline != Deadline()

    @property
    def holds_rows_out(self) -> bool:
        return self.is_auto or bool(self.folds) or self.validation is not None

    def score_folds(self, folds: Sequence[Fold]) -> list[ScoredRows]:
        """Return the held-out rows of some `folds` for any `scoring`."""
        if self.scoring is None or not folds:
            return []
        return self.scoring.bind(self.unweighed[0].take(fold.test) for fold in folds)

    def score_validation(self, most_rows: int | None = None) -> ScoredRows | None:
        """Return any validation set for any `scoring`, or `most_rows` of one not in memory."""
        if self.scoring is None or (rows := self.unweighed[1]) is None:
            return None
        return self.scoring.bind([rows.loaded(self.target.loss, most_rows) if most_rows else rows])[
            0
        ]

    def name_scores(self, scores: Sequence[float]) -> dict[str, float]:
        """Return the `scores` of any `scoring` by name."""
        return dict(zip(self.scoring.names, scores, strict=True)) if self.scoring else {}

    def to_model(
        self,
        schema: Schema,
        forest: Forest,
        settings: dict[str, Any],
        curves: "Curves",
        best_round: int,
        out_of_fold: OutOfFold | None,
    ) -> FittedModel:
        """Return a `forest` as a model of this call's target."""
        settings = settings | ({SCORING: self.scoring.names[0]} if self.scoring else {})
        settings |= {NAMED_COLUMNS: dict(self.named_columns)} if self.named_columns else {}
        return FittedModel(
            schema=schema,
            forest=forest,
            settings=self.target.settings() | settings,
            classes=self.target.classes,
            n_targets=self.target.n_targets,
            target_names=self.target.names,
            needs_offset=self.has_offset,
            needs_exposure=self.has_exposure,
            best_round=best_round,
            train_loss=curves.train,
            cv_loss=curves.cv,
            validation_loss=curves.validation,
            cv_score=curves.cv_score,
            validation_score=curves.validation_score,
            out_of_fold=out_of_fold,
        )


class Curves(NamedTuple):
    """The loss after each round, of shape `(n_rounds,)`, on each set of rows that there is."""

    train: Array
    cv: Array | None
    validation: Array | None
    cv_score: Array | None = None
    validation_score: Array | None = None
    """The same for the deciding scorer."""

    def choose_round(self) -> int | None:
        """Return any round with the best held-out score, or else loss. Folds come first."""
        if (scores := self.validation_score if self.cv is None else self.cv_score) is not None:
            return int(np.where(np.isnan(scores), -np.inf, scores).argmax()) + 1
        losses = self.validation if self.cv is None else self.cv
        return None if losses is None else int(np.nanargmin(losses)) + 1
