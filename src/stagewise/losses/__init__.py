"""The losses, by the names that users give them."""

from stagewise.losses.base import Loss, Sample
from stagewise.losses.hinge import Hinge
from stagewise.losses.logistic import LogLoss
from stagewise.losses.squared import SquaredError

_SQUARED = dict.fromkeys(["squared_error", "squared_loss", "ls"], SquaredError)
REGRESSION_LOSSES: dict[str, type[Loss]] = {**_SQUARED}
CLASSIFICATION_LOSSES: dict[str, type[Loss]] = {"log_loss": LogLoss, "hinge": Hinge, **_SQUARED}

__all__ = ["CLASSIFICATION_LOSSES", "REGRESSION_LOSSES", "Loss", "Sample"]
