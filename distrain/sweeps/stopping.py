"""The default scheduler's rule: it stops only trials that are far behind. benchmarks/schedulers measures it."""

import statistics
from bisect import bisect_right
from dataclasses import dataclass, field

GRACE = 0.25
MIN_OTHERS = 5


@dataclass
class _Progress:
    """A trial's best loss so far, at each of its validations."""

    length: int = 0
    steps: list[int] = field(default_factory=list)
    bests: list[float] = field(default_factory=list)

    def best_at(self, share: float) -> float | None:
        step = share * self.length
        return self.bests[bisect_right(self.steps, step) - 1] if self.steps[0] <= step <= self.steps[-1] else None


class LaggedMedian:
    """Stops a trial whose best is worse than the best that the median trial had reached in half the time.

    Time is the share of a trial's own length, since its curves follow that. Its warm-up does not count against it.
    """

    def __init__(self, grace: float = GRACE) -> None:
        self._grace = grace
        self._trials: dict[str, _Progress] = {}

    def stops(self, trial: str, step: int, length: int, loss: float, warmup: int = 0) -> bool:
        """Takes a validation. A lower `loss` is better."""
        own = self._trials.setdefault(trial, _Progress())
        own.length = length
        own.steps.append(step)
        own.bests.append(min([loss, *own.bests[-1:]]))
        if step < self._grace * length or step <= warmup:
            return False
        half = (step - warmup) / length / 2
        bests = [other.best_at(half) for other in self._trials.values() if other is not own]
        known = [best for best in bests if best is not None]
        return len(known) >= MIN_OTHERS and own.bests[-1] > statistics.median(known)
