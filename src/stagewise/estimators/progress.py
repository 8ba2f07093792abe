"""The progress bar of a fit."""

import sys
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 2.0


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """A bar over the rounds. Unlike tqdm's own, it leaves no thread behind."""

    monitor_interval = 0


def progress_bar(n_rounds: int, verbose: Any) -> ProgressBar:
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
