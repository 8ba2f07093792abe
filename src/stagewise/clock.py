"""Time limits, which leave out the time that first use spends on compiling kernels."""

import math
import time
from dataclasses import dataclass
from typing import Self

from stagewise.jit.compiler import Kernel


def now() -> float:
    """Return seconds on a clock that stands still while kernels are compiled or loaded."""
    return time.monotonic() - Kernel.seconds_compiling


@dataclass(frozen=True)
class Deadline:
    """A moment on the clock of `now`."""

    moment: float = math.inf

    @classmethod
    def after(cls, seconds: float | None) -> Self:
        """Return the moment `seconds` from now, or one that never comes if `seconds` is None."""
        return cls() if seconds is None else cls(now() + seconds)

    @property
    def seconds_left(self) -> float:
        return self.moment - now()

    @property
    def has_passed(self) -> bool:
        return self.seconds_left <= 0

    def share(self, fraction: float) -> Self:
        """Return the moment when `fraction` of the remaining time will have passed."""
        return self.after(fraction * self.seconds_left)
