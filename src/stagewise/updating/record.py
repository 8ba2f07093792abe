"""What an update did, or why it did nothing."""

from dataclasses import dataclass, field

from stagewise.model.fitted import UPDATES, FittedModel


@dataclass(frozen=True)
class UpdateRecord:
    """What one call of `update` did. It prints as a few sentences."""

    n_rows: int
    reason: str | None = None
    """Why the model was left as it was, or None if it was updated."""
    loss_before: float | None = None
    loss_after: float | None = None
    """The mean loss of the held-out rows without the update and with it, if it was tried."""
    is_forward: bool = False
    """Whether those rows were later than the ones that were trained on."""
    first_round: int = 0
    n_rounds: int = 0
    """The first of the rounds that it added, and their number."""
    new_levels: dict[str, int] = field(default_factory=dict)
    """How many levels each category gained."""
    notes: list[str] = field(default_factory=list)

    @property
    def is_applied(self) -> bool:
        """Whether the model changed."""
        return self.reason is None

    def __str__(self) -> str:
        rows = f"{self.n_rows:,} new row{'s' * (self.n_rows != 1)}"
        lines = [f"Not updated with {rows}: {self.reason}."]
        if self.is_applied:
            last = self.first_round + self.n_rounds - 1
            lines = [f"Updated with {rows}, in rounds {self.first_round:,} to {last:,}."]
        if self.loss_before is not None:
            lines.append(
                f"Loss on {'later ' * self.is_forward}held-out rows: {self.loss_before:.4g} "
                f"without the update, {self.loss_after:.4g} with it."
            )
        if self.new_levels:
            counts = [f"{count:,} of {name!r}" for name, count in self.new_levels.items()]
            lines.append(f"New levels: {', '.join(counts)}.")
        return "\n".join([*lines, *self.notes])


def list_updates(model: FittedModel) -> list[UpdateRecord]:
    """Return the record of each update that changed a `model`, the earliest first."""
    return [UpdateRecord(**entry) for entry in model.settings.get(UPDATES, ())]
