"""Notices that a run has stopped moving, and works out which worker is holding it up."""

import math
from dataclasses import dataclass

from distrain.hub.messages import WAITING


@dataclass
class _Heard:
    at: float
    ticks: int
    doing: str


class Watchdog:
    """Its clock starts at the first tick: starting up may take as long as it needs."""

    def __init__(self, timeout: float, workers: int) -> None:
        self._timeout = timeout
        self._heard = {rank: _Heard(-math.inf, 0, "starting") for rank in range(workers)}
        self._moved: float | None = None

    def beat(self, rank: int, ticks: int, doing: str, now: float) -> None:
        if ticks != self._heard[rank].ticks:
            self._moved = now
        self._heard[rank] = _Heard(now, ticks, doing)

    def excuse(self, now: float) -> None:
        """The wait so far was not the workers' fault."""
        self._moved = now if self._moved is not None else None

    def culprits(self, now: float) -> dict[int, str]:
        """Empty unless the run hangs. A frozen process is silent; a stuck one is the one that is not waiting."""
        if self._moved is None or now - self._moved < self._timeout:
            return {}
        heard = sorted(self._heard.items())
        frozen = {rank: "is frozen or cut off" for rank, last in heard if now - last.at > self._timeout / 2}
        stuck = {rank: f"is stuck ({last.doing})" for rank, last in heard if last.doing != WAITING}
        return frozen or stuck or {rank: "is stuck in a backward pass or an all-reduce" for rank, _ in heard}
