"""The driver's side of the hub actor. It holds the hub's newest backup, from which it can start another."""

import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distrain.hub.hub import HubBackup, HubEvent
from distrain.hub.messages import Heartbeat
from distrain.ray.cluster.processes import is_running
from distrain.ray.workers.hub_actor import HubStatus, start_hub
from distrain.ray.workers.liveness import SILENT_SECONDS
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import Outcome

POLL_SECONDS = 0.25
MIN_TIMEOUT = 30.0


class HubHandle:
    """`status` is the answer to the last poll. While the hub is `lost`, which says how, calls do nothing."""

    def __init__(self, max_workers: int) -> None:
        self._max_workers = max_workers
        self._attempt: Attempt | None = None
        self._steered = False
        self._emit: Callable[[HubEvent], None] = lambda event: None
        self._backup: HubBackup | None = None
        self._lines_shown = 0
        self._start()

    def _start(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self.actor = start_hub(self._max_workers, scheduling_strategy=here)
        self.status, self.lost = HubStatus(), ""
        self._poll: Any = None
        self._polled_at = 0.0

    def open(self, attempt: Attempt, steered: bool, emit: Callable[[HubEvent], None]) -> None:
        self._attempt, self._steered, self._emit = attempt.without_code(), steered, emit
        self._backup, self._lines_shown = None, 0
        if not self.lost:
            self.call("open", self._attempt, steered)
        if self.lost:  # while it had no run
            self.kill()
            self._start()
            self.call("open", self._attempt, steered)

    def replace(self) -> None:
        """The workers must send again all the reports since its backup."""
        self.kill()
        self._start()
        self.call(
            "open", self._attempt, self._steered, replaces=True, backup=self._backup, lines_shown=self._lines_shown
        )

    def call(self, method: str, *arguments: Any, **named: Any) -> Any:
        """Waits for the answer, which is None if the hub is lost."""
        if self.lost:
            return None
        reference, began = getattr(self.actor, method).remote(*arguments, **named), time.monotonic()
        while not (self.lost or ray.wait([reference], timeout=1)[0]):
            self._note_silence(time.monotonic() - began)
        return None if self.lost else self._get(reference)

    def _get(self, reference: Any) -> Any:
        try:
            return ray.get(reference)
        except ray.exceptions.RayActorError:
            self.lost = "the hub died"
            return None

    def _note_silence(self, seconds: float) -> None:
        if not self.status.pid:  # it is starting
            return
        timeout = max(self._attempt.config.cluster.hang_timeout if self._attempt else 0, MIN_TIMEOUT)
        if seconds > timeout or (seconds > SILENT_SECONDS and not is_running(self.status.pid)):
            self.lost = "the hub does not answer"
            self.kill()

    def poll(self, waits: bool = True) -> list[Any]:
        """The reference of a poll that is under way, for whoever waits, unless the hub is lost."""
        if not (self._poll or self.lost):
            backed_up = self._backup.reports if self._backup else 0
            self._poll, self._polled_at = self.actor.poll.remote(POLL_SECONDS * waits, backed_up), time.monotonic()
        return [] if self.lost else [self._poll]

    def collect(self) -> None:
        """Takes the poll's answer, if it has come, and emits its events."""
        if self.lost or not self._poll:
            return
        if not ray.wait([self._poll], timeout=0)[0]:
            self._note_silence(time.monotonic() - self._polled_at)
            return
        status, self._poll = self._get(self._poll), None
        if status:
            self.status, self._backup = status, status.backup or self._backup
            for event in status.events:
                self._lines_shown += event["kind"] == "line"
                self._emit(event)

    def catch_up(self) -> None:
        """Afterwards `status` is newer than any call before."""
        for _ in range(2 if self._poll else 1):
            self.poll(waits=False)
            while self._poll and not self.lost:
                ray.wait([self._poll], timeout=1)
                self.collect()

    def finish(self, crashed: Heartbeat | None = None) -> Outcome | None:
        """Closes the attempt's records. Returns the hub's own failure, if it had one."""
        failure: Outcome | None = self.call("finish", crashed)
        self.catch_up()
        return failure

    def kill(self) -> None:
        ray.kill(self.actor)
