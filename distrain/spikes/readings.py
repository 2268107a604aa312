"""What the guard is shown, and what it says."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Reading(NamedTuple):
    """One step, after the all-reduce. `sums` and `counts` hold each worker's share of the loss.

    `rate` is the largest learning rate of the update that would follow.
    """

    loss: float
    norm: float
    rows: int
    sums: Sequence[float]
    counts: Sequence[float]
    rate: float = 0.0

    def worker_losses(self) -> dict[int, float]:
        """Of the workers that had anything to count."""
        shares = enumerate(zip(self.sums, self.counts, strict=True))
        return {rank: total / count for rank, (total, count) in shares if count}

    def worst_worker(self) -> int:
        losses = self.worker_losses()
        return max(losses, key=lambda rank: losses[rank] if math.isfinite(losses[rank]) else math.inf, default=0)


class Alarm(NamedTuple):
    """A value that is past its limit. `signal` is "loss" or "grad_norm". A non-finite value has no `limit`."""

    signal: str
    value: float
    limit: float | None
    worker: int


def quantile(ordered: Sequence[float], share: float) -> float:
    """Linearly interpolated, of values that are already sorted."""
    place = share * (len(ordered) - 1)
    below = int(place)
    return ordered[below] + (ordered[min(below + 1, len(ordered) - 1)] - ordered[below]) * (place - below)
