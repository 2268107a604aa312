"""Experiment trackers, fed from the hub's merged values.

Each client runs in a process of its own, a feeder. In a thread it could hang the run at exit, take over its output,
or draw from the global `random` generator between a row's seeding and its augmentation.
"""

import contextlib
from collections.abc import Callable, Iterator

from distrain import extras
from distrain.checkpoint.store import Checkpoint
from distrain.config.sections.run import Config
from distrain.hub.hub import HubEvent
from distrain.hub.watcher import Watcher
from distrain.runs.attempt import Attempt
from distrain.storage import Location
from distrain.trackers.relay import Relay


def check(config: Config) -> None:
    """Refuses a tracker whose client is not installed."""
    for name in config.log.to:
        extras.require(name, f"log.to: {name}")


def catch_up(config: Config, checkpoint: Checkpoint | None, warn: Callable[[str], None]) -> None:
    """Gives the trackers what they lack of a run that has finished."""
    if config.log.to:
        with Relay(config, Location(str(config.dir)), checkpoint, warn) as relay:
            relay.emit({"kind": "ended", "status": "finished"})


def tracked(watcher: Watcher) -> Watcher:
    """The same watcher, which also feeds each attempt's `log.to`."""
    return _TrackedWatcher(watcher)


class _TrackedWatcher:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._relay: Relay | None = None

    @contextlib.contextmanager
    def showing(self, attempt: Attempt, device: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if attempt.config.log.to:
                self._relay = stack.enter_context(Relay(attempt.config, attempt.folder, attempt.checkpoint, self.warn))
                stack.callback(setattr, self, "_relay", None)
            with self._watcher.showing(attempt, device):
                yield

    def emit(self, event: HubEvent) -> None:
        if relay := self._relay:
            relay.emit(event)
        self._watcher.emit(event)

    def warn(self, message: str) -> None:
        self._watcher.warn(message)
