"""Watching a fit, stopping it early, and saving it as it goes."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagewise.files import FilePath


@dataclass(frozen=True)
class Progress:
    """What a callback is told after each round."""

    round: int
    """The rounds fitted so far, counting those before a warm start."""
    n_rounds: int | None
    """The rounds asked for, if any were. In the last call it equals `round`."""
    train_loss: float
    validation_loss: float | None
    snapshot: Callable[[], Any]
    """Returns a fitted copy of the estimator. It is good only during the call."""


Callback = Callable[[Progress], bool | None]
"""Called after each round. Returning True ends the fit there."""


def wants_to_stop(callbacks: Sequence[Callback], progress: Progress) -> bool:
    """Call every callback, and say whether any asked to end the fit."""
    answers = [callback(progress) for callback in callbacks]
    return any(isinstance(answer, bool | np.bool_) and answer for answer in answers)


class Checkpoint:
    """A callback that saves the model as it grows, and after its last round.

    To go on after a crash: `stagewise.load(path).set_params(warm_start=True).fit(X, y)`.

    Parameters
    ----------
    path : str or path
        The file, which is replaced atomically each time.
    every : int, optional
        Save after every so many rounds. By default, the model is saved once a minute.
    """

    _SECONDS = 60.0

    def __init__(self, path: FilePath, every: int | None = None) -> None:
        if every is not None and every < 1:
            raise ValueError(f"every must be at least 1, not {every}.")
        self.path, self.every, self._saved_at = path, every, -math.inf
        self._round = 0

    def __call__(self, progress: Progress) -> None:
        """Save the model if that is due."""
        if self.every is None:
            due = time.monotonic() - self._saved_at >= self._SECONDS
        else:
            due = progress.round // self.every != self._round // self.every
        self._round = progress.round
        if due or progress.round == progress.n_rounds:
            progress.snapshot().save(self.path)
            self._saved_at = time.monotonic()
