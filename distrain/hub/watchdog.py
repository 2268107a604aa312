"""Notices that a run has stopped moving although its workers live, and works out which is holding it up."""

import math
from dataclasses import dataclass

from distrain.hub.messages import WAITING


@dataclass
class _LastHeartbeat:
    at: float
    ticks: int
    doing: str


class Watchdog:
    """Detects a hang from heartbeats. Its clock starts at the first tick, so starting up may take any time."""

    def __init__(self, timeout: float, workers: int) -> None:
        self._timeout = timeout
        self._last_heartbeats = {rank: _LastHeartbeat(-math.inf, 0, "starting") for rank in range(workers)}
        self._last_progress: float | None = None

    def beat(self, rank: int, ticks: int, doing: str, now: float) -> None:
        if ticks != self._last_heartbeats[rank].ticks:
            self._last_progress = now
        self._last_heartbeats[rank] = _LastHeartbeat(now, ticks, doing)

    def excuse(self, now: float) -> None:
        """Restart the clock, as the wait so far was not the workers' fault."""
        if self._last_progress is not None:
            self._last_progress = now

    def quiet_seconds(self, now: float) -> float:
        """Since any worker made progress. It is 0 until one has."""
        return 0.0 if self._last_progress is None else now - self._last_progress

    def culprits(self, now: float) -> dict[int, str] | None:
        """None unless the run hangs. Then the workers that are not just waiting, with where each is stuck, if any."""
        if self.quiet_seconds(now) < self._timeout:
            return None
        heartbeats = sorted(self._last_heartbeats.items())
        silent = {
            rank: "in a call that holds the GIL" for rank, last in heartbeats if now - last.at > self._timeout / 2
        }
        return silent or {rank: last.doing for rank, last in heartbeats if last.doing != WAITING}
