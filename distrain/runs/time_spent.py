"""Where a run's time went. The fields are keys in status.json."""

from dataclasses import asdict, dataclass, replace


@dataclass(frozen=True)
class TimeSpent:
    """Seconds that did not go on training.

    The first three are part of the run's own clock, which stops between attempts and goes back with a checkpoint.
    """

    data: float = 0.0
    validating: float = 0.0
    saving: float = 0.0
    starting: float = 0.0
    healing: float = 0.0
    redone: float = 0.0

    def plus(self, **seconds: float) -> "TimeSpent":
        return replace(self, **{name: getattr(self, name) + max(more, 0.0) for name, more in seconds.items()})

    def going_back(self, reached: float, resumed: float) -> "TimeSpent":
        """The run's clock goes back from `reached` to `resumed`, and whatever filled that time has to be done again."""
        if reached <= resumed:
            return self
        kept = resumed / reached
        scaled = replace(self, data=self.data * kept, validating=self.validating * kept, saving=self.saving * kept)
        return scaled.plus(redone=reached - resumed)

    def with_training(self, clock: float) -> dict[str, float]:
        """Training is what is left of the run's own clock. All are 0 for a run of format 1, which kept no account."""
        rest = clock - self.data - self.validating - self.saving if self != TimeSpent() else 0.0
        return {"training": max(rest, 0.0), **asdict(self)}
