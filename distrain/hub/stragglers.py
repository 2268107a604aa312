"""Finds a worker that is steadily slower than the rest, for which all the others then wait."""

import statistics
from collections.abc import Sequence

from distrain.hub.messages import OwnTime
from distrain.runs.status import SlowWorker

WINDOW_SECONDS, WINDOW_STEPS = 2.0, 4  # at least
WINDOWS = 5  # in a row, to be named or to be cleared
TIMES = 1.3  # the others' median
SHARE = 0.1  # of a step's time, that the others must lose


class Stragglers:
    """Compares the workers' own times, window by window. `slow` is the one that has been slow for long, if any."""

    def __init__(self) -> None:
        self._sums: list[float] = []
        self._timed_steps = 0
        self._opened: tuple[int, float] | None = None
        self._slowest: list[SlowWorker | None] = []
        self.slow: SlowWorker | None = None

    def add(self, times: Sequence[OwnTime], step: int, seconds: float) -> None:
        """`times` are every worker's since the last call, and the run has now taken `seconds` for `step` steps."""
        if self._opened is None:
            self._sums, self._timed_steps, self._opened = [0.0] * len(times), 0, (step, seconds)
            return
        self._sums = [before + own.seconds for before, own in zip(self._sums, times, strict=True)]
        self._timed_steps += times[0].steps
        steps, elapsed = step - self._opened[0], seconds - self._opened[1]
        if len(times) > 1 and self._timed_steps >= WINDOW_STEPS and elapsed >= WINDOW_SECONDS:
            self._judge(self._find_slowest(times, elapsed / steps))
            self._sums, self._timed_steps, self._opened = [0.0] * len(times), 0, (step, seconds)

    def _find_slowest(self, times: Sequence[OwnTime], step_seconds: float) -> SlowWorker | None:
        *others, worst = sorted(self._sums)
        usual, rank = statistics.median(others), self._sums.index(worst)
        holds_them_up = (worst - usual) / self._timed_steps >= SHARE * step_seconds
        return (
            SlowWorker(rank, times[rank].host, worst / usual) if worst > TIMES * usual > 0 and holds_them_up else None
        )

    def _judge(self, slowest: SlowWorker | None) -> None:
        self._slowest = [*self._slowest[1 - WINDOWS :], slowest]
        ranks = {each and each.rank for each in self._slowest}
        if len(self._slowest) == WINDOWS and len(ranks) == 1:
            self.slow = slowest
