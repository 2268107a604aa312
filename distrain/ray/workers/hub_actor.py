"""The hub as a Ray actor. The driver owns it, so it outlives any worker. It imports neither torch nor user code."""

import pickle
import threading
import time
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from distrain.checkpoint.manifest import Saved
from distrain.hub.hub import Hub, HubEvent
from distrain.hub.messages import Decision, Heartbeat, Report
from distrain.hub.watchdog import Watchdog
from distrain.ray.workers.restart_policy import Exit
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import Outcome


@dataclass(frozen=True)
class WorkerInfo:
    """A worker, as it introduces itself.

    Its handle travels pickled: to unpickle it imports Ray Train, and the workers would wait while the hub did that.
    """

    host: str
    node: str
    pid: int
    pickled_actor: bytes

    @property
    def actor(self) -> Any:
        """Its handle, by which it can be killed."""
        return pickle.loads(self.pickled_actor)


@dataclass(frozen=True)
class WorkerResult:
    """How a worker's part in a job ended. One that raised brings its last `heartbeat`."""

    outcome: Outcome
    exit: Exit = Exit.RETURNED
    heartbeat: Heartbeat | None = None


@dataclass(frozen=True)
class PendingValidation:
    """A validation whose workers wait for the driver's answer. `decision` is what the hub alone would give."""

    index: int
    step: int
    rows_seen: int
    decision: Decision


@dataclass
class HubStatus:
    """The answer to a poll. `events` and `joined` are new since the last one, and `results` are in arrival order."""

    events: list[HubEvent] = field(default_factory=list)
    joined: dict[int, WorkerInfo] = field(default_factory=dict)
    results: dict[int, WorkerResult] = field(default_factory=dict)
    validation: PendingValidation | None = None
    culprits: dict[int, str] = field(default_factory=dict)


def start_hub(workers: int, **options: Any) -> Any:
    """Starts a hub with a thread for each worker to wait in, a few for the driver, and one for reports and heartbeats.

    A call to an asyncio actor costs it more than twice as much (Ray 2.61).
    """
    options |= {"num_cpus": 0, "max_concurrency": workers + 8, "concurrency_groups": {"inflow": 1}}
    options["enable_task_events"] = False
    actor: Any = ray.remote(**options)(HubActor)
    return actor.remote(workers)


class HubActor:
    """Serves one group of workers, job after job. One lock guards all of it, and is let go only to wait."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._status = HubStatus()
        self._wake_driver = threading.Event()
        self._lock = threading.Condition()
        self._address: tuple[str, int] | None = None
        self._gathered: dict[str, dict[int, Any]] = {}
        self._job: tuple[int, bytes] = (0, b"")
        self._hub: Hub | None = None
        self._watchdog = Watchdog(0, workers)
        self._answers: dict[int, Decision] = {}
        self._steered = self._halt = self._is_shut_down = False

    def _emit(self, event: HubEvent) -> None:
        waiting = self._status.events
        if event["kind"] == "progress" and waiting and waiting[-1]["kind"] == "progress":
            waiting.pop()
        waiting.append(event)

    # For the driver

    def begin(self, attempt: Attempt, job: bytes, steered: bool) -> None:
        """Hands the workers a job. If it is `steered`, the driver answers its validations."""
        with self._lock:
            results = self._status.results.items()
            failed_to_start = {rank: result for rank, result in results if result.exit is not Exit.RETURNED}
            self._status = HubStatus(events=self._status.events, joined=self._status.joined, results=failed_to_start)
            self._hub = Hub(attempt, self._emit)
            self._watchdog = Watchdog(attempt.config.cluster.hang_timeout, self._workers)
            self._job = (self._job[0] + 1, job)
            self._steered, self._halt, self._answers = steered, False, {}
            self._lock.notify_all()

    def poll(self, seconds: float) -> HubStatus:
        """Returns after `seconds`, or as soon as there is something to act on."""
        self._wake_driver.wait(seconds)
        with self._lock:
            self._wake_driver.clear()
            if self._status.validation:
                self._watchdog.excuse(time.monotonic())
            culprits = self._watchdog.culprits(time.monotonic())
            status, self._status = self._status, replace(self._status, events=[], joined={})
            return replace(status, results=dict(status.results), culprits=culprits)

    def answer(self, index: int, decision: Decision) -> None:
        with self._lock:
            self._status.validation = None
            self._answers = {index: decision}  # every worker has had the one before, or this could not have been asked
            self._watchdog.excuse(time.monotonic())
            self._lock.notify_all()

    def halt(self) -> None:
        with self._lock:
            self._halt = True

    def finish(self, crashed: Heartbeat | None) -> Outcome | None:
        """Close the job's records. Returns the hub's own failure, if it had one."""
        with self._lock:
            hub, self._hub = self._hub, None
            if hub:
                hub.close(crashed)
            return hub.failure if hub else None

    def shutdown(self) -> None:
        with self._lock:
            self._is_shut_down = True
            self._lock.notify_all()

    # For the workers

    def join(self, rank: int, worker: WorkerInfo, address: tuple[str, int] | None) -> tuple[str, int] | None:
        """Returns the rendezvous address, which worker 0 brings, or None if the group is being shut down."""
        with self._lock:
            self._status.joined[rank] = worker
            self._wake_driver.set()
            if address:
                self._address = address
                self._lock.notify_all()
            self._lock.wait_for(lambda: self._address or self._is_shut_down)
            return self._address

    def gather(self, topic: str, rank: int, value: Any) -> list[Any]:
        """Every worker's value, by rank."""
        with self._lock:
            values = self._gathered.setdefault(topic, {})
            values[rank] = value
            if len(values) == self._workers:
                self._lock.notify_all()
            self._lock.wait_for(lambda: len(values) == self._workers)
            return [values[rank] for rank in sorted(values)]

    def next_job(self, last: int) -> tuple[int, bytes] | None:
        with self._lock:
            self._lock.wait_for(lambda: self._job[0] > last or self._is_shut_down)
            return None if self._is_shut_down else self._job

    @ray.method(concurrency_group="inflow")
    def receive(self, report: Report) -> None:
        with self._lock:
            self._receive(report)

    def ask(self, reports: list[Report]) -> Decision:
        """Takes reports, of which the last is a validation's, and waits for the decision on it."""
        with self._lock:
            for report in reports:
                self._receive(report)
            self._lock.wait_for(lambda: report.index in self._answers)
            return self._answers[report.index]

    def _receive(self, report: Report) -> None:
        if not self._hub:
            return
        self._hub.receive(report)
        while self._hub.decisions:
            index, decision = self._hub.decisions.popitem()
            if self._steered and decision.value is not None:
                position = self._hub.position
                self._status.validation = PendingValidation(index, position.step, position.rows_seen, decision)
                self._wake_driver.set()
            else:
                self.answer(index, replace(decision, halt=decision.halt or self._halt))

    def saved(self, saved: Saved) -> None:
        with self._lock:
            if self._hub:
                self._hub.saved(saved)

    @ray.method(concurrency_group="inflow")
    def beat(
        self, job: int, rank: int, heartbeat: Heartbeat, output: list[tuple[str, str]], reports: list[Report]
    ) -> bool:
        """Returns whether the job should save and leave."""
        with self._lock:
            for stream, text in output:
                self._emit({"kind": "output", "stream": stream, "text": f"[worker {rank}] {text}"})
            if job != self._job[0] or not self._hub:
                return False
            for report in reports:
                self._receive(report)
            self._watchdog.beat(rank, heartbeat.ticks, heartbeat.doing, time.monotonic())
            if rank == 0:
                self._hub.beat(heartbeat)
            return self._halt or self._hub.failure is not None

    def done(self, rank: int, result: WorkerResult) -> None:
        with self._lock:
            self._status.results[rank] = result
            if result.exit is not Exit.RETURNED or len(self._status.results) == self._workers:
                self._wake_driver.set()
