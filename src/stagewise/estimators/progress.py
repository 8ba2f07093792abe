"""The progress bar of a fit."""

import sys
import threading
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 2.0


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """A bar over the rounds. Unlike tqdm's own, it leaves no thread behind."""

    monitor_interval = 0

    def __init__(self, **options: Any) -> None:
        self._counting = threading.Lock()  # Folds count their rounds from several threads.
        super().__init__(**options)

    def count_rounds(
        self, n_rounds: int, train_loss: float | None, held_out_loss: float | None
    ) -> None:
        """Count some rounds, and show the latest losses."""
        if not self.disable:
            losses = {"loss": train_loss, "held-out loss": held_out_loss}
            shown = [f"{name} {loss:.5g}" for name, loss in losses.items() if loss is not None]
            with self._counting:
                self.set_postfix_str(", ".join(shown), refresh=False)
                self.update(n_rounds)


def progress_bar(n_rounds: int | None, verbose: Any) -> ProgressBar:
    """Return a bar that is shown as `verbose` says."""
    automatic = isinstance(verbose, str)
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return ProgressBar(
        total=n_rounds,
        desc="Boosting",
        unit="round",
        disable=not (watched if automatic else verbose),
        delay=_QUIET_SECONDS if automatic else 0.0,
        leave=not automatic,
    )
