"""What a warm start must leave unchanged."""

from stagewise.context import Target
from stagewise.estimators.arguments import FitArguments
from stagewise.model.fitted import FittedModel
from stagewise.params.settings import Settings


def require_continuable(earlier: FittedModel | None, automatic: bool) -> None:
    """Refuse to continue a blend, or to continue with one."""
    if earlier is not None and (automatic or "styles" in earlier.settings):
        raise ValueError(
            "warm_start adds rounds to a single model, so both fits need a number for "
            'n_estimators, not "auto". Set warm_start=False to fit a new model.'
        )


def require_same_task(
    earlier: FittedModel, settings: Settings, target: Target, given: FitArguments
) -> None:
    """Refuse to add trees that would mean something else than the earlier ones."""
    if settings.n_estimators < earlier.forest.n_rounds:
        raise ValueError(
            f"With warm_start, n_estimators counts all rounds, so it must be at least the "
            f"{earlier.forest.n_rounds} already fitted, not {settings.n_estimators}."
        )
    classes = [None if own is None else own.tolist() for own in (earlier.classes, target.classes)]
    for subject, before, now in (
        *((name, earlier.settings.get(name), value) for name, value in target.settings().items()),
        ("monotonic_cst", earlier.settings.get("monotonic_cst"), settings.monotonic_cst),
        ("interaction_cst", earlier.settings.get("interaction_cst"), settings.interaction_cst),
        ("classes", *classes),
        ("number of targets", earlier.n_targets or 1, target.n_targets or 1),
        ("use of an offset", earlier.needs_offset, given.offset is not None),
        ("use of an exposure", earlier.needs_exposure, given.exposure is not None),
    ):
        if before != now:
            raise ValueError(f"warm_start needs the same {subject}: {before!r}, not {now!r}.")
