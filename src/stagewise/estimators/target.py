"""What a model predicts, and by which loss."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stagewise.data.frames import as_frame
from stagewise.data.source import is_frame, listed
from stagewise.data.targets import as_exposures, as_offsets
from stagewise.jit import Array
from stagewise.losses import BaseLoss
from stagewise.losses.choosing import losses_for
from stagewise.losses.custom import Loss
from stagewise.losses.elementary import portable_log
from stagewise.params.declaration import Kind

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
