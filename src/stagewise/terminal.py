"""Whether progress is worth showing."""

import sys


def is_watched() -> bool:
    """Say whether standard error goes to a terminal or a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
