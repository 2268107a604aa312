"""Lightning's rule: each worker's loss against the mean of its own recent losses."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from distrain.config.sections.spike import Spike
from distrain.spikes.quantile import NORM_MARGIN, Signal
from distrain.spikes.readings import Alarm, Reading


class RunningMeanRule:
    """The rule that compares each worker's loss with its running mean.

    Every worker sees every worker's loss and keeps all the histories, so one vote needs no further exchange.
    """

    def __init__(self, options: Spike, workers: int) -> None:
        self._options = options
        self._sign = 1 if options.mode == "min" else -1
        self.warmup = 1 if options.warmup is None else options.warmup
        self._histories: list[deque[float]] = [deque(maxlen=options.window or 10) for _ in range(workers)]
        self._norm = Signal(NORM_MARGIN)  # raises no alarm: it is what `recover` clips a lone alarm to

    def _tolerance(self, mean: float) -> float:
        return max(abs(self._options.atol or 0), abs((self._options.rtol or 0) * mean))

    def _crossed(self, history: Sequence[float], value: float) -> float | None:
        """The limit that a value has crossed, if it is a spike."""
        if not (history and self._sign * (value - history[-1]) > 0):
            return None
        mean = math.fsum(history) / len(history)
        worse_by, tolerance = self._sign * (value - mean), self._tolerance(mean)
        return mean + self._sign * tolerance if worse_by > 0 and worse_by >= tolerance else None

    def loss_limit(self, rows: int) -> float:
        values = [value for history in self._histories for value in history]
        if not values:
            return self._sign * math.inf
        mean = math.fsum(values) / len(values)
        return mean + self._sign * self._tolerance(mean)

    def within(self, loss: float, limit: float) -> bool:
        return self._sign * loss <= self._sign * limit

    def norm_limit(self, rows: int) -> float:
        return self._norm.limit()

    def alarm(self, reading: Reading) -> Alarm | None:
        worst_first = sorted(reading.worker_losses().items(), key=lambda share: -self._sign * share[1])
        for rank, loss in worst_first:
            if (limit := self._crossed(self._histories[rank], loss)) is not None:
                return Alarm("loss", loss, limit, rank)
        return None

    def accept(self, reading: Reading) -> None:
        self._norm.add(reading.norm)
        for rank, loss in reading.worker_losses().items():
            if rank < len(self._histories):  # a streak may date from before a resize
                self._histories[rank].append(loss)

    def begin_streak(self, reading: Reading) -> None:
        """A value flagged on any worker is accepted on none."""

    def rebase(self, readings: list[Reading]) -> None:
        self._norm.replace([])
        for history in self._histories:
            history.clear()
        for reading in readings:
            self.accept(reading)

    def state_dict(self) -> dict[str, Any]:
        return {"losses": [list(history) for history in self._histories], "norm": list(self._norm.values)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._norm.replace(state["norm"])
        resized = len(state["losses"]) != len(self._histories)
        for rank, history in enumerate(self._histories):
            history.clear()
            history.extend(state["losses"][0 if resized else rank])
