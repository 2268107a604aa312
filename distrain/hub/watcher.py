"""Whatever follows a run as it goes."""

from contextlib import AbstractContextManager
from typing import Protocol

from distrain.hub.hub import HubEvent
from distrain.runs.attempt import Attempt


class Watcher(Protocol):
    def showing(self, attempt: Attempt, device: str) -> AbstractContextManager[None]:
        """Brackets one attempt. History after the attempt's checkpoint is about to be told again."""

    def emit(self, event: HubEvent) -> None:
        """The hub's news, and then `ended` with the attempt's `status`, unless the attempt raises."""

    def warn(self, message: str) -> None: ...
