"""The default rule: limits from the quantiles of the recent loss and gradient norm."""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable
from typing import Any

from distrain.spikes.readings import Alarm, Reading, quantile

WINDOW = 128
WARMUP = 32
LOSS_MARGIN = 1.15
NORM_MARGIN = 2.0


class Signal:
    """The last `window` values of one signal. Its limit is at least `margin` times their 97.5th percentile."""

    def __init__(self, margin: float, window: int = WINDOW, least: int = WARMUP) -> None:
        self._margin, self._window, self._least = margin, window, min(max(least, 1), window, WARMUP)
        self.values: deque[float] = deque()
        self._ordered: list[float] = []

    def add(self, value: float) -> None:
        if len(self.values) == self._window:
            del self._ordered[bisect_left(self._ordered, self.values.popleft())]
        self.values.append(value)
        insort(self._ordered, value)

    def replace(self, values: Iterable[float]) -> None:
        self.values = deque(list(values)[-self._window :])
        self._ordered = sorted(self.values)

    def median(self) -> float:
        return quantile(self._ordered, 0.5)

    def surely_calm(self, value: float) -> bool:
        """True of most values, and cheaper than working out the limit, which is never below the 97.5th percentile."""
        return not self._ordered or value <= self._ordered[int(0.975 * (len(self._ordered) - 1))]

    @property
    def has_limit(self) -> bool:
        return len(self._ordered) >= self._least and self.median() != 0

    def limit(self) -> float:
        """Infinite while there is too little to go on."""
        if not self.has_limit:
            return math.inf
        q50, q90, q97 = (quantile(self._ordered, share) for share in (0.5, 0.9, 0.975))
        if self._ordered[0] < 0:
            return max(q50 + 5 * (q90 - q50), q97 + (self._margin - 1) * abs(q97))
        return max(q50 * math.pow(min(q90 / q50, 1e80), 3.5), self._margin * q97)


class QuantileRule:
    """The default rule for alarms.

    Judges only all-reduced numbers, so its verdict does not depend on the number of workers.
    """

    def __init__(self, window: int | None = None, warmup: int | None = None) -> None:
        self._window, self.warmup = window or WINDOW, WARMUP if warmup is None else warmup
        self._loss = Signal(LOSS_MARGIN, self._window, self.warmup)
        self._norm = Signal(NORM_MARGIN, self._window, self.warmup)
        self._max_rows, self._remembered_for = 0, 0

    def _noise(self, rows: int) -> float:
        """A mean over fewer rows than the history's is noisier: in a short last step, or when `accumulate` falls."""
        return math.sqrt(max(self._max_rows / rows, 1))

    @property
    def has_loss_limit(self) -> bool:
        return self._loss.has_limit

    def loss_limit(self, rows: int) -> float:
        limit = self._loss.limit()
        return limit if limit == math.inf else limit + (limit - self._loss.median()) * (self._noise(rows) - 1)

    def within(self, loss: float, limit: float) -> bool:
        return loss <= limit

    def norm_limit(self, rows: int) -> float:
        return self._norm.limit() * self._noise(rows)

    def alarm(self, reading: Reading) -> Alarm | None:
        if not self._loss.surely_calm(reading.loss) and reading.loss > (limit := self.loss_limit(reading.rows)):
            return Alarm("loss", reading.loss, limit, reading.worst_worker())
        if not self._norm.surely_calm(reading.norm) and reading.norm > (limit := self.norm_limit(reading.rows)):
            return Alarm("grad_norm", reading.norm, limit, reading.worst_worker())
        return None

    def accept(self, reading: Reading) -> None:
        self._loss.add(reading.loss)
        self._norm.add(reading.norm)
        self._remembered_for -= 1
        if reading.rows >= self._max_rows or self._remembered_for < 0:
            self._max_rows, self._remembered_for = reading.rows, self._window

    def begin_streak(self, reading: Reading) -> None:
        """A streak's first value enters the history, so that lone heavy batches widen the limit over time."""
        self.accept(reading)

    def rebase(self, readings: list[Reading]) -> None:
        self._loss.replace(reading.loss for reading in readings)
        self._norm.replace(reading.norm for reading in readings)
        self._max_rows, self._remembered_for = max(reading.rows for reading in readings), self._window

    def state_dict(self) -> dict[str, Any]:
        rows = [self._max_rows, self._remembered_for]
        return {"loss": list(self._loss.values), "norm": list(self._norm.values), "rows": rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loss.replace(state["loss"])
        self._norm.replace(state["norm"])
        self._max_rows, self._remembered_for = state["rows"]
