"""Watching a fit: callbacks, which may stop or save it, and the progress bar."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from stagewise.files import FilePath
from stagewise.terminal import is_watched


@dataclass(frozen=True)
class Progress:
    """What a callback is told after each round."""

    round: int
    """The rounds fitted so far, counting those before a warm start."""
    n_rounds: int | None
    """The rounds asked for, if any were. In the last call it equals `round`."""
    train_loss: float
    validation_loss: float | None
    """That of the validation set, or else of the folds."""
    snapshot: Callable[[], Any]
    """Returns a fitted copy of the estimator. It is good only during the call."""
    scores: Mapping[str, float] = field(default_factory=dict)
    """Each of `scoring` by name, in order: on the folds, or else on the validation set."""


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
        Save whenever this many rounds are added. By default, the model is saved once a minute.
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


_QUIET_SECONDS = 2.0


class ProgressBar:
    """A bar over some rounds, shown as `verbose` says. A hidden one does not even load tqdm."""

    def __init__(self, n_rounds: int | None, verbose: Any) -> None:
        automatic = isinstance(verbose, str)
        is_wanted = is_watched() if automatic else verbose
        self._bar = _open_bar(n_rounds, automatic) if is_wanted else None
        self._counting = threading.Lock()  # Folds count their rounds from several threads.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    @property
    def is_shown(self) -> bool:
        return self._bar is not None

    def count_round(self, train_loss: float | None, held_out_loss: float | None) -> None:
        """Count one more round, and show the latest losses."""
        if self._bar is not None:
            with self._counting:
                self.show(self._bar.n + 1, self._bar.total, train_loss, held_out_loss)

    def show(
        self, done: int, total: int, train_loss: float | None, held_out_loss: float | None
    ) -> None:
        """Move to `done` rounds out of a `total`, which may change."""
        if self._bar is not None:
            losses = {"loss": train_loss, "held-out loss": held_out_loss}
            shown = [f"{name} {loss:.5g}" for name, loss in losses.items() if loss is not None]
            self._bar.set_postfix_str(", ".join(shown), refresh=False)
            self._bar.total = total
            self._bar.update(done - self._bar.n)


def _open_bar(n_rounds: int | None, automatic: bool) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # The monitor is a thread that would outlive the fit.

    delay = _QUIET_SECONDS if automatic else 0.0
    return Bar(total=n_rounds, desc="Boosting", unit="round", delay=delay, leave=not automatic)
