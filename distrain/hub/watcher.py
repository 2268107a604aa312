"""The interface of whatever follows a run as it goes: the console, a sweep's table, the trackers."""

from contextlib import AbstractContextManager
from typing import Protocol

from distrain.hub.hub import HubEvent
from distrain.runs.attempt import Attempt


class Watcher(Protocol):
    def showing(self, attempt: Attempt, device: str) -> AbstractContextManager[None]:
        """A context around one attempt, in which the history after its checkpoint is emitted again."""

    def emit(self, event: HubEvent) -> None:
        """Takes the hub's events, and then `ended` with the attempt's `status`, unless the attempt raises."""

    def warn(self, message: str) -> None: ...
