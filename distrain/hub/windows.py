"""Training means and sums over a stretch of steps."""

from typing import Any

from distrain.hub.messages import Report
from distrain.metrics.totals import Totals, rate_of
from distrain.schedule.progress import Position


class MetricWindow:
    """The workers' totals since some position, which become one line of history."""

    def __init__(self, rows: int = 0, seconds: float = 0.0) -> None:
        self.train, self._time, self._gpu_memory = Totals(), Totals(), 0.0
        self._rows, self._seconds = rows, seconds
        self._earlier_sums = Totals()

    def following(self, position: Position) -> "MetricWindow":
        """The window that opens where this one closes."""
        window = MetricWindow(position.rows_seen, position.seconds)
        window._earlier_sums = self._sums_since_start()
        return window

    def _sums_since_start(self) -> Totals:
        sums = self._earlier_sums.only_sums()
        sums.merge(self.train.only_sums())
        return sums

    def add(self, report: Report) -> None:
        self.train.merge(report.train)
        self._time.merge(report.time)
        self._gpu_memory = max(self._gpu_memory, report.gpu_memory)

    def line(self, position: Position) -> dict[str, Any]:
        seconds = position.seconds - self._seconds
        amounts = self.train.only_sums().means() | {"rows": position.rows_seen - self._rows}
        rates = {rate_of(name): amount / seconds if seconds > 0 else None for name, amount in amounts.items()}
        time = {"seconds": seconds, **rates, **self._time.means()}
        if self._gpu_memory:
            time["gpu_memory_gb"] = self._gpu_memory / 1e9
        where = {"phase": "train", "step": position.step, "epoch": position.epoch, "rows": position.rows_seen}
        line = where | {"metrics": self.train.means(), "counts": self.train.counts()}
        if sums := self._sums_since_start():
            line["totals"] = sums.means()
        return line | {"time": time}

    def state_dict(self) -> dict[str, Any]:
        totals = {"train": self.train.state_dict(), "time": self._time.state_dict()}
        if self._earlier_sums:
            totals["earlier_sums"] = self._earlier_sums.state_dict()
        return totals | {"gpu_memory": self._gpu_memory, "rows": self._rows, "seconds": self._seconds}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "MetricWindow":
        window = cls(state["rows"], state["seconds"])
        window.train, window._time = Totals.from_state_dict(state["train"]), Totals.from_state_dict(state["time"])
        window._gpu_memory = state["gpu_memory"]
        window._earlier_sums = Totals.from_state_dict(state.get("earlier_sums", {}))
        return window
