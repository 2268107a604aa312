"""A worker's calls to the hub actor, spaced so that it gets about as many from a thousand workers as from a hundred."""

from collections import deque
from typing import Any

from distrain.checkpoint.manifest import Saved
from distrain.hub.messages import Heartbeat, Report

HEARTBEAT_SECONDS = 0.5
MAX_BEATS = 200  # a second, from all workers: a call costs the hub far more than merging a report does
SMALL_GROUP = 32


class Outbox:
    """In a large group, reports wait for the next heartbeat. Nothing here waits for the hub: results are references."""

    def __init__(self, hub: Any, generation: int, rank: int, workers: int) -> None:
        self._hub, self._generation, self._rank, self._at_once = hub, generation, rank, workers <= SMALL_GROUP
        # Worker 0 moves the progress bar, and can vote to halt.
        self.pause = max(HEARTBEAT_SECONDS, workers / MAX_BEATS) if rank else HEARTBEAT_SECONDS
        self._queued: deque[Report] = deque()
        self._unacknowledged: deque[Any] = deque()

    def send(self, report: Report) -> None:
        if self._at_once:
            self._unacknowledged.append(self._hub.receive.remote(self._generation, report))
        else:
            self._queued.append(report)

    def ask(self, report: Report) -> Any:
        return self._hub.ask.remote(self._generation, [*_take_all(self._queued), report])

    def gather(self, topic: str, value: Any) -> Any:
        return self._hub.gather.remote(self._generation, topic, self._rank, value)

    def saved(self, words: list[Saved]) -> Any:
        return self._hub.saved.remote(self._generation, words)

    def beat(self, heartbeat: Heartbeat, output: list[tuple[str, str]]) -> list[Any]:
        """The hub's answer, and then those to the reports that were sent since the last beat."""
        sent = _take_all(self._unacknowledged)
        return [self._hub.beat.remote(self._generation, self._rank, heartbeat, output, _take_all(self._queued)), *sent]


def _take_all(items: deque[Any]) -> list[Any]:
    """Another thread may add or take meanwhile."""
    taken = []
    try:
        while True:
            taken.append(items.popleft())
    except IndexError:
        return taken
