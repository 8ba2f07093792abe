"""The losses by the names that users give them, and how each is put together for a target."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from stagewise.losses.base import BaseLoss
from stagewise.losses.custom import Custom, Loss
from stagewise.losses.deviance import Gamma, Poisson, Tweedie
from stagewise.losses.exponential import Exponential
from stagewise.losses.hinge import Hinge
from stagewise.losses.logistic import LogLoss
from stagewise.losses.robust import AbsoluteError, Huber, Quantile
from stagewise.losses.rowwise import RowLoss
from stagewise.losses.squared import SquaredError
from stagewise.losses.stacks import OneVsRest, Quantiles, Stack

Kind = TypeVar("Kind", bound=BaseLoss)

_SQUARED = dict.fromkeys(["squared_error", "squared_loss", "ls"], SquaredError)
REGRESSION_LOSSES: dict[str, type[RowLoss]] = {
    **_SQUARED,
    "absolute_error": AbsoluteError,
    "huber": Huber,
    "quantile": Quantile,
    "poisson": Poisson,
    "gamma": Gamma,
    "tweedie": Tweedie,
}
CLASSIFICATION_LOSSES: dict[str, type[RowLoss]] = {
    "log_loss": LogLoss,
    "exponential": Exponential,
    "hinge": Hinge,
    **_SQUARED,
}


def make_loss(kind: type[Kind], options: Mapping[str, Any], output: int = 0) -> Kind:
    """Make a loss from the parameters that it reads. A list of values has one for each output."""
    values = {name: np.asarray(options[name]) for name in kind.parameters()}
    return kind(**{name: own.item(output if own.ndim else 0) for name, own in values.items()})


def regression_loss(loss: str | Loss, options: Mapping[str, Any], n_targets: int) -> RowLoss:
    """Return the loss for a vector of numbers, or for `n_targets` columns of them."""
    if isinstance(loss, Loss):
        return Stack([Custom(loss)] * n_targets) if n_targets else Custom(loss)
    kind = REGRESSION_LOSSES[loss]
    if kind is Quantile and np.ndim(levels := options["quantile"]):
        if n_targets:
            raise ValueError(
                f"A list of quantiles needs a single target, but y has {n_targets} columns. Fit a "
                "model for each column."
            )
        return Quantiles([make_loss(kind, options, output) for output in range(len(levels))])
    parts = [make_loss(kind, options, output) for output in range(n_targets or 1)]
    return Stack(parts) if n_targets else parts[0]


def classification_loss(loss: str | Loss, n_classes: int, n_labels: int) -> RowLoss:
    """Return the loss for a vector of classes, or for `n_labels` columns of two classes."""
    if n_labels:
        return Stack([classification_loss(loss, 2, 0)] * n_labels)
    if isinstance(loss, Loss):
        return Custom(loss, n_classes)
    kind = CLASSIFICATION_LOSSES[loss]
    return LogLoss(n_classes) if kind is LogLoss else OneVsRest(kind(), n_classes)
