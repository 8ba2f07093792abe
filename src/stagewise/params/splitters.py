"""What stands in for `cv` after a model was saved with folds of the user's own."""

from dataclasses import dataclass
from typing import Any, NoReturn


@dataclass(frozen=True)
class UnsavedFolds:
    """The description of a splitter or list of folds, which a model file cannot hold."""

    description: str

    def split(self, *rows: Any) -> NoReturn:
        """Refuse, since any other folds might leak where these did not."""
        raise ValueError(
            f"This model was fitted with cv={self.description}, which its file cannot hold. "
            "Set cv again before fitting."
        )


def describe_folds(cv: Any) -> str:
    """Return what a model file says of a splitter or a list of folds."""
    if isinstance(cv, UnsavedFolds):
        return cv.description
    return f"{type(cv).__name__}(...)" if hasattr(cv, "split") else "[(train, test), ...]"
