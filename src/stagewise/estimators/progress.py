"""The progress bar of a fit."""

import sys
import threading
from typing import Any, Self

_QUIET_SECONDS = 2.0


class ProgressBar:
    """A bar over some rounds, shown as `verbose` says. A hidden one does not even load tqdm."""

    def __init__(self, n_rounds: int | None, verbose: Any) -> None:
        automatic = isinstance(verbose, str)
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._bar = _open_bar(n_rounds, automatic) if (watched if automatic else verbose) else None
        self._counting = threading.Lock()  # Folds count their rounds from several threads.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def count_round(self, train_loss: float | None, held_out_loss: float | None) -> None:
        """Count one more round, and show the latest losses."""
        if self._bar is not None:
            with self._counting:
                self.show(self._bar.n + 1, self._bar.total, train_loss, held_out_loss)

    def show(
        self, done: int, total: int, train_loss: float | None, held_out_loss: float | None
    ) -> None:
        """Move to so many rounds out of a total, which may change."""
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
