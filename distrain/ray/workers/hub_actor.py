"""The hub as a Ray actor. The driver owns it, so it outlives any worker. It imports neither torch nor user code."""

import os
import threading
import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import ray

from distrain.checkpoint.manifest import Saved
from distrain.hub.hub import Hub, HubBackup, HubEvent
from distrain.hub.messages import Decision, Heartbeat, Report
from distrain.hub.watchdog import Watchdog
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import Outcome


@dataclass(frozen=True)
class PendingValidation:
    """A validation whose workers wait for the driver's answer. `decision` is what the hub alone would give."""

    index: int
    step: int
    rows_seen: int
    decision: Decision


@dataclass
class HubStatus:
    """The answer to a poll. `events` and any `backup` are new since the last one.

    `culprits` is None unless the run hangs. `rejoined` is the step from which a generation that took over has gone on.
    """

    pid: int = 0
    step: int = 0
    events: list[HubEvent] = field(default_factory=list)
    validation: PendingValidation | None = None
    culprits: dict[int, str] | None = None
    quiet_seconds: float = 0.0
    backup: HubBackup | None = None
    rejoined: int | None = None


class Instructions(NamedTuple):
    """The answer to a heartbeat, in the terms of `Link`."""

    halt: bool = False
    regroup: bool = False
    backed_up: int = 0


def start_hub(max_workers: int, **options: Any) -> Any:
    """Starts a hub with a thread for each worker to wait in, a few for the driver, and one for reports and heartbeats.

    A call to an asyncio actor costs it more than twice as much (Ray 2.61).
    """
    options |= {"num_cpus": 0, "max_concurrency": 2 * max_workers + 8, "concurrency_groups": {"inflow": 1}}
    options["enable_task_events"] = False
    actor: Any = ray.remote(**options)(HubActor)
    return actor.remote()


class HubActor:
    """Serves generation after generation of workers, and ignores all but the present one.

    One lock guards all of it, and is let go only to wait. A wait gives None if its generation ends first.
    """

    def __init__(self) -> None:
        self._status = HubStatus(os.getpid())
        self._wake_driver = threading.Event()
        self._lock = threading.Condition()
        self._hub: Hub | None = None
        self._generation = self._workers = 0
        self._gathered: dict[str, dict[int, Any]] = {}
        self._hang_timeout, self._watchdog = 0.0, Watchdog(0, 0)
        self._answers: dict[int, Decision] = {}
        self._steered = self._is_replaying = False
        self._instructions = Instructions()
        self._backup_sent: HubBackup | None = None

    def _emit(self, event: HubEvent) -> None:
        waiting = self._status.events
        if event["kind"] == "progress" and waiting and waiting[-1]["kind"] == "progress":
            waiting.pop()
        waiting.append(event)

    # For the driver

    def open(self, attempt: Attempt, steered: bool, **taking_over: Any) -> None:
        """If the attempt is `steered`, the driver answers its validations. `taking_over` are arguments of `Hub`."""
        with self._lock:
            self._hub = Hub(attempt, self._emit, **taking_over)
            self._hang_timeout, self._steered = attempt.config.cluster.hang_timeout, steered
            self._instructions = Instructions()

    def begin(self, generation: int, workers: int, takes_over: bool = False, after_failure: bool = False) -> None:
        with self._lock:
            assert self._hub
            if takes_over:
                self._hub.regroup(workers, after_failure)
            self._generation, self._workers, self._is_replaying = generation, workers, takes_over
            self._gathered, self._answers, self._status.validation, self._status.rejoined = {}, {}, None, None
            self._watchdog = Watchdog(self._hang_timeout, workers)
            self._instructions = self._instructions._replace(regroup=False)
            self._lock.notify_all()

    def poll(self, seconds: float, backed_up: int = 0) -> HubStatus:
        """Returns after `seconds`, or once there is something to act on. `backed_up` is by the driver's backup."""
        self._wake_driver.wait(seconds)
        with self._lock:
            self._wake_driver.clear()
            self._instructions, now = self._instructions._replace(backed_up=backed_up), time.monotonic()
            if self._status.validation:
                self._watchdog.excuse(now)
            status, self._status = self._status, replace(self._status, events=[])
            if hub := self._hub:
                status.step, status.culprits = hub.position.step, self._watchdog.culprits(now)
                status.quiet_seconds = self._watchdog.quiet_seconds(now)
                if hub.backup is not self._backup_sent:
                    status.backup = self._backup_sent = hub.backup
            return status

    def answer(self, index: int, decision: Decision) -> None:
        with self._lock:
            self._status.validation = None
            self._answers = {index: decision}  # every worker has had the one before, or this could not have been asked
            self._watchdog.excuse(time.monotonic())
            self._lock.notify_all()

    def instruct(self, **wishes: bool) -> None:
        """To `halt` or to `regroup`."""
        with self._lock:
            self._instructions = self._instructions._replace(**wishes)

    def finish(self, crashed: Heartbeat | None) -> Outcome | None:
        """Close the job's records. Returns the hub's own failure, if it had one."""
        with self._lock:
            hub, self._hub, self._generation = self._hub, None, 0
            self._status.validation = None
            self._lock.notify_all()
            self._wake_driver.set()
            if hub:
                hub.close(crashed)
            return hub.failure if hub else None

    # For the workers

    def _hub_for(self, generation: int) -> Hub | None:
        return self._hub if generation and generation == self._generation else None

    def gather(self, generation: int, topic: str, rank: int, value: Any) -> list[Any] | None:
        """Every worker's value, by rank."""
        with self._lock:
            if not self._hub_for(generation):
                return None
            values, workers = self._gathered.setdefault(topic, {}), self._workers
            values[rank] = value
            if len(values) == workers:
                self._lock.notify_all()
            self._lock.wait_for(lambda: len(values) == workers or generation != self._generation)
            return [values[rank] for rank in range(workers)] if len(values) == workers else None

    @ray.method(concurrency_group="inflow")
    def receive(self, generation: int, report: Report) -> None:
        with self._lock:
            self._receive(generation, [report])

    def ask(self, generation: int, reports: list[Report]) -> Decision | None:
        """Takes reports, and waits for the decision on the last."""
        with self._lock:
            self._receive(generation, reports)
            self._lock.wait_for(lambda: reports[-1].index in self._answers or generation != self._generation)
            return self._answers[reports[-1].index] if generation == self._generation else None

    def _receive(self, generation: int, reports: list[Report]) -> None:
        if not (hub := self._hub_for(generation)):
            return
        for report in reports:
            hub.receive(report)
        while hub.decisions:
            decision = hub.decisions.pop(index := min(hub.decisions))
            if self._is_replaying and decision.value is not None:  # a validation that no worker waits for
                continue
            if self._is_replaying:
                self._is_replaying, self._status.rejoined = False, hub.position.step
            if self._steered and decision.value is not None:
                position = hub.position
                self._status.validation = PendingValidation(index, position.step, position.rows_seen, decision)
                self._wake_driver.set()
            else:
                self.answer(index, replace(decision, halt=decision.halt or self._instructions.halt))

    def saved(self, generation: int, words: list[Saved]) -> bool:
        with self._lock:
            if hub := self._hub_for(generation):
                for saved in words:
                    hub.saved(saved)
            return True

    @ray.method(concurrency_group="inflow")
    def beat(
        self, generation: int, rank: int, heartbeat: Heartbeat, output: list[tuple[str, str]], reports: list[Report]
    ) -> Instructions:
        with self._lock:
            for stream, text in output:
                self._emit({"kind": "output", "stream": stream, "text": text})
            if not (hub := self._hub_for(generation)):
                return Instructions()
            self._receive(generation, reports)
            self._watchdog.beat(rank, heartbeat.ticks, heartbeat.doing, time.monotonic())
            if rank == 0:
                hub.beat(heartbeat)
            return self._instructions._replace(halt=self._instructions.halt or hub.failure is not None)
