"""The hub as a Ray actor. The driver owns it, so it outlives any worker. It imports neither torch nor user code."""

import threading
import time
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from distrain.checkpoint.manifest import Saved
from distrain.hub.hub import Hub, HubEvent
from distrain.hub.messages import Decision, Heartbeat, Report
from distrain.hub.watchdog import Watchdog
from distrain.runs.attempt import Attempt
from distrain.runs.outcome import Outcome


@dataclass(frozen=True)
class WorkerInfo:
    """A worker, as it introduces itself. `actor` is its handle, by which it can be killed."""

    host: str
    node: str
    pid: int
    actor: Any


@dataclass(frozen=True)
class WorkerResult:
    """How a worker's part in a job ended. A crash brings its `heartbeat`; `lost` means that a peer's death did it."""

    outcome: Outcome
    heartbeat: Heartbeat | None = None
    lost: bool = False


@dataclass(frozen=True)
class Question:
    """A validation whose workers wait for the driver's word."""

    index: int
    step: int
    rows_seen: int
    decision: Decision


@dataclass
class View:
    """What the driver is told each time it looks. `results` are in the order of their arrival."""

    event: list[HubEvent] = field(default_factory=list)
    members: dict[int, WorkerInfo] = field(default_factory=dict)
    results: dict[int, WorkerResult] = field(default_factory=dict)
    question: Question | None = None
    culprits: dict[int, str] = field(default_factory=dict)


def start_hub(workers: int, **options: Any) -> Any:
    """With a thread for each worker to wait in, a few for the driver, and one that takes all reports and heartbeats.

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
        self._view = View()
        self._for_driver = threading.Event()
        self._lock = threading.Condition()
        self._address: tuple[str, int] | None = None
        self._gathered: dict[str, dict[int, Any]] = {}
        self._job: tuple[int, bytes] = (0, b"")
        self._hub: Hub | None = None
        self._watchdog = Watchdog(0, workers)
        self._answers: dict[int, Decision] = {}
        self._steered = self._halt = self._dismissed = False

    def _emit(self, event: HubEvent) -> None:
        waiting = self._view.event
        if event["kind"] == "progress" and waiting and waiting[-1]["kind"] == "progress":
            waiting.pop()
        waiting.append(event)

    # For the driver

    def begin(self, attempt: Attempt, job: bytes, steered: bool) -> None:
        with self._lock:
            early = {
                rank: result for rank, result in self._view.results.items() if result.heartbeat
            }  # failed at its start
            self._view = View(event=self._view.event, members=self._view.members, results=early)
            self._hub = Hub(attempt, self._emit)
            self._watchdog = Watchdog(attempt.config.cluster.hang_timeout, self._workers)
            self._job, self._steered, self._halt, self._answers = (self._job[0] + 1, job), steered, False, {}
            self._lock.notify_all()

    def watch(self, seconds: float) -> View:
        """Returns after `seconds`, or as soon as there is something to act on."""
        self._for_driver.wait(seconds)
        with self._lock:
            self._for_driver.clear()
            if self._view.question:
                self._watchdog.excuse(time.monotonic())
            culprits = self._watchdog.culprits(time.monotonic())
            view, self._view = self._view, replace(self._view, event=[], members={})
            return replace(view, results=dict(view.results), culprits=culprits)

    def answer(self, index: int, decision: Decision) -> None:
        with self._lock:
            self._view.question = None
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

    def dismiss(self) -> None:
        with self._lock:
            self._dismissed = True
            self._lock.notify_all()

    # For the workers

    def join(self, rank: int, member: WorkerInfo, address: tuple[str, int] | None) -> tuple[str, int] | None:
        """Worker 0 brings the address at which all meet. None means that they are not wanted any more."""
        with self._lock:
            self._view.members[rank] = member
            self._for_driver.set()
            if address:
                self._address = address
                self._lock.notify_all()
            self._lock.wait_for(lambda: self._address or self._dismissed)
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
            self._lock.wait_for(lambda: self._job[0] > last or self._dismissed)
            return None if self._dismissed else self._job

    @ray.method(concurrency_group="inflow")
    def receive(self, report: Report) -> None:
        with self._lock:
            self._receive(report)

    def ask(self, reports: list[Report]) -> Decision:
        """The last of them is a validation's."""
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
                self._view.question = Question(index, position.step, position.rows_seen, decision)
                self._for_driver.set()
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
            self._view.results[rank] = result
            if result.heartbeat or len(self._view.results) == self._workers:
                self._for_driver.set()
