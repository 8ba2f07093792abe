"""The error for an optional package that is not installed."""

import contextlib
from collections.abc import Iterator
from importlib import metadata


@contextlib.contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import into an error with the command that installs an extra's packages.

    It names the packages, since stagewise may have come from a checkout, a wheel or a git URL.
    """
    try:
        yield
    except ImportError as error:
        requirements = (line.partition(";") for line in metadata.requires("stagewise") or ())
        wanted = [f'"{name.strip()}"' for name, _, marker in requirements if extra in marker]
        raise ModuleNotFoundError(
            f"{purpose} needs stagewise's {extra} extra. Run: pip install {' '.join(wanted)}",
            name=error.name,
        ) from error
