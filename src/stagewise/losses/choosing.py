"""The losses by the names that users give them, and how each is put together for a target."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stagewise import losses
from stagewise.losses.base import BaseLoss, ScalarLoss
from stagewise.losses.custom import Custom, Loss, name_custom_loss
from stagewise.losses.robust import Quantile
from stagewise.losses.stacks import OneVsRest, Quantiles, Stack


def _find_named() -> Iterator[type[BaseLoss]]:
    for found in pkgutil.iter_modules(losses.__path__, f"{losses.__name__}."):
        for kind in vars(importlib.import_module(found.name)).values():
            if inspect.isclass(kind) and issubclass(kind, BaseLoss) and "names" in vars(kind):
                yield kind


def losses_for(task: str) -> dict[str, type[BaseLoss]]:
    """Return a task's losses by name."""
    kinds = sorted({kind for kind in _find_named() if task in kind.tasks}, key=lambda k: k.names)
    return {name: kind for kind in kinds for name in kind.names}


def name_loss(loss: str | Loss) -> str:
    """Return what a model calls the `loss` that it was given."""
    return loss if isinstance(loss, str) else name_custom_loss(loss)


def make_loss(
    kind: type[BaseLoss] | Loss, options: Mapping[str, Any], output: int = 0, n_classes: int = 0
) -> Any:
    """Make the loss of one `output` from `options`, in which a list has a value for each output."""
    if isinstance(kind, Loss):
        return Custom(kind, n_classes)
    given = {name: np.asarray(options[name]) for name in kind.parameters()}
    values = {name: value.item(output if value.ndim else 0) for name, value in given.items()}
    if not n_classes:
        return kind(**values)
    if issubclass(kind, ScalarLoss):
        return OneVsRest(kind(**values), n_classes)
    return kind(**values | {"n_classes": n_classes})


def stack_losses(
    kind: type[BaseLoss] | Loss, options: Mapping[str, Any], n_classes: int, n_targets: int
) -> BaseLoss:
    """Return the loss for a vector of numbers or of classes, or for `n_targets` such columns."""
    if kind is Quantile and np.ndim(levels := options["quantile"]):
        if n_targets:
            raise ValueError(
                f"A list of quantiles needs a single target, but y has {n_targets} columns. Fit a "
                "model for each column."
            )
        return Quantiles([make_loss(kind, options, output) for output in range(len(levels))])
    first = make_loss(kind, options, 0, n_classes)
    if not n_targets or not first.is_rowwise:  # The columns of other losses make one target.
        return first
    return Stack([first, *(make_loss(kind, options, at, n_classes) for at in range(1, n_targets))])
