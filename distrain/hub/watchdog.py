"""Notices that a run has stopped moving, and works out which worker is holding it up."""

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

    def culprits(self, now: float) -> dict[int, str]:
        """The workers that hang the run, if any. A frozen one is silent; a stuck one is one that is not waiting."""
        if self._last_progress is None or now - self._last_progress < self._timeout:
            return {}
        heartbeats = sorted(self._last_heartbeats.items())
        frozen = {rank: "is frozen or cut off" for rank, last in heartbeats if now - last.at > self._timeout / 2}
        stuck = {rank: f"is stuck ({last.doing})" for rank, last in heartbeats if last.doing != WAITING}
        return frozen or stuck or {rank: "is stuck in a backward pass or an all-reduce" for rank, _ in heartbeats}
