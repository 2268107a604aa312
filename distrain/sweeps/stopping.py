"""The default scheduler's rule: it stops only trials that are far behind. benchmarks/schedulers measures it."""

import math
import statistics
from bisect import bisect_right

GRACE = 0.25
FEWEST_OTHERS = 5


class LaggedMedian:
    """Stops a trial whose best is worse than the best that the median trial had reached in half the time.

    Time is the share of a trial's own length, since its curves follow that. Its warm-up does not count against it.
    """

    def __init__(self, grace: float = GRACE) -> None:
        self._grace = grace
        self._bests: dict[str, list[tuple[float, float]]] = {}

    def stops(self, trial: str, share: float, loss: float, warmup: float = 0.0) -> bool:
        """Takes a validation, after `share` of the trial. A lower `loss` is better."""
        own = self._bests.setdefault(trial, [])
        best = min(loss, own[-1][1]) if own else loss
        own.append((share, best))
        if share < self._grace or share <= warmup:
            return False
        half = (share - warmup) / 2
        others = [each for name, each in self._bests.items() if name != trial and each[0][0] <= half <= each[-1][0]]
        bests_then = [each[bisect_right(each, (half, math.inf)) - 1][1] for each in others]
        return len(others) >= FEWEST_OTHERS and best > statistics.median(bests_then)
